"""A config with its models built and its data read. Whatever can be checked without fitting is checked here."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from latentkit._util.checks import one_of, whole_number
from latentkit.api.result import Fit
from latentkit.core.model import Model, model_name
from latentkit.core.prior import Prior
from latentkit.data.dataset import Dataset
from latentkit.data.tables import Frame
from latentkit.experiment import baselines, sweeps
from latentkit.experiment.config import Config, Settings, Spec
from latentkit.experiment.registry import Registry, call_text, located
from latentkit.experiment.sources import DataSource, TableCache
from latentkit.fitting.options import Options
from latentkit.models.kmeans import KMeans
from latentkit.selection.criteria import CRITERIA, Candidates
from latentkit.uncertainty.errors import Bootstrap, StandardErrors, flattened


class Trial(NamedTuple):
    """One data set and one seed, with either all models under one variant of the settings or all baselines."""

    data: int  # a position in `config.data`
    seed: int
    settings: int | None  # a position in `config.fit`, or None for the baselines
    ids: range  # the numbers of its fits


class Plan:
    def __init__(self, config: Config, cache: TableCache | None = None) -> None:
        if not (config.models or config.baselines):
            raise ValueError("The config needs [[models]] or [[baselines]].")
        fits_per_seed = len(config.fit) * len(config.models) + len(config.baselines)
        self.size = len(config.data) * len(config.seeds) * fits_per_seed
        sweeps.refuse_past_limit(self.size, "The config")
        if "ari" in config.criteria:
            raise ValueError(
                "'ari' is no criterion, since it needs the answer. Give data.truth, and it is in the table."
            )
        criteria = [one_of("criteria", name, CRITERIA) for name in config.criteria or [None]]
        if not config.models:
            criteria = []
        if config.baselines:
            criteria.append("silhouette")
        criteria = list(dict.fromkeys(criteria))
        seeds = [whole_number("seeds", seed, 0, 2**53) for seed in config.seeds]
        cache = cache or TableCache()
        self.registry = registry = Registry(config.root)
        self.models = [registry.model(spec, "models") for spec in config.models]
        self.baselines = [baselines.build(registry, spec) for spec in config.baselines]
        self.keywords = list(map(self._keywords, config.fit))
        self.sources = [DataSource(data, self.models, registry, cache, seeds[0]) for data in config.data]
        self.config = replace(config, criteria=criteria, data=[source.settings for source in self.sources])
        if config.errors in ("bootstrap", "parametric") and any(source.stream for source in self.sources):
            raise ValueError("The bootstrap needs the data in memory, and this data is streamed. Ask for information.")
        self._label(config)
        self._errors: dict[tuple[int, bytes], StandardErrors | Bootstrap | str] = {}
        self._scanned: dict[Trial, Candidates] = {}  # kept for streams, where making one takes two passes

    def _keywords(self, settings: Settings) -> dict[str, Any]:
        keywords = {name: value for name, value in asdict(settings).items() if name != "name"}
        keywords["algorithm"] = self.registry.algorithm(settings.algorithm)
        if isinstance(settings.prior, dict):
            keywords["prior"] = self.registry.build({**settings.prior, "name": "Prior"}, "fit.prior", lambda _: Prior)
        with located("fit"):
            Options.of(keywords, self.models)
        return keywords

    def _label(self, config: Config) -> None:
        """Choose the names that the results use, and make a column for each setting that is swept."""
        data, fit = ([{**asdict(each), "name": None} for each in variants] for variants in (config.data, config.fit))
        names = [each.name or (Path(each.file).name if each.file else "simulation") for each in config.data]
        self.data_names = sweeps.labels(names, data)
        self.settings_names = sweeps.labels([each.name or "" for each in config.fit], fit)
        self.model_names = list(map(_name, self.models, config.models))
        self.model_names = _distinct(self.model_names, config.models)
        self.baseline_names = _distinct(list(map(call_text, config.baselines)), config.baselines)
        self.swept = {
            "data": [_prefixed("data", each) for each in sweeps.varying(data)],
            "fit": [_prefixed("fit", each) for each in sweeps.varying(fit)],
            "model": [_prefixed("model", each) for each in sweeps.varying([*config.models, *config.baselines])],
        }

    def trials(self) -> Iterator[Trial]:
        config = self.config
        variants: list[int | None] = list(range(len(config.fit))) if self.models else []
        if self.baselines:
            variants.append(None)
        first = 0
        for data, seed, settings in itertools.product(range(len(config.data)), config.seeds, variants):
            count = len(self.baselines if settings is None else self.models)
            yield Trial(data, seed, settings, range(first, first + count))
            first += count

    def check(self) -> None:
        """Read each variant of the data as the models and the criteria will, so that errors come before any fit."""
        for trial in self.trials():
            if trial.seed == self.config.seeds[0]:
                with located(f"the data {self.data_names[trial.data]!r}"):
                    table = self.sources[trial.data].table(trial.seed)
                    self.sources[trial.data].truth(table)
                    if trial.settings is None:
                        self.points(trial, table)
                    else:
                        _check_constraints(self.candidates(trial, table))

    def candidates(self, trial: Trial, table: Frame) -> Candidates:
        assert trial.settings is not None
        source = self.sources[trial.data]
        keywords = self.keywords[trial.settings] | source.keywords | {"keep_codes": source.keeps_codes}
        options = Options.of(keywords | {"seed": trial.seed}, self.models)
        candidates = self._scanned.get(trial) or Candidates.of(
            self.models, source.modelled(table), options, self.config.criteria
        )
        self._scanned = {trial: candidates} if source.stream else {}
        return candidates

    def errors(self, data: int, fit: Fit) -> StandardErrors | Bootstrap | str | None:
        """The standard errors that the config asks for, of a fit for the first seed, or the reason there are none."""
        key = data, flattened(fit.estimates).tobytes()
        if self.config.errors and key not in self._errors:
            try:
                self._errors[key] = self.sources[data].errors(fit, self.config.errors, self.config.seeds[0])
            except (ValueError, NotImplementedError) as error:
                self._errors[key] = f"No standard errors: {error}"
        return self._errors.get(key)

    def points(self, trial: Trial, table: Frame) -> Dataset:
        """The data for the baselines: the modelled columns and the weights, read as they would be for K-means."""
        source = self.sources[trial.data]
        models = [KMeans(1)]
        if source.settings.n_obs is not None or source.stream:
            raise ValueError("Baselines need rows in memory, and a covariance matrix or a stream has none.")
        weights = {name: source.keywords[name] for name in ("weights", "survey_weights")}
        (data,) = Options.of(weights | {"keep_codes": source.keeps_codes}, models).datasets(
            models, source.table_source(table)
        )
        data.refuse_incomplete("A baseline")
        return data


def _check_constraints(candidates: Candidates) -> None:
    """Raise an error if none of the models accepts the config's start, fixed values, labels or prior."""
    options = candidates.options
    first_error = None
    if options.given_estimates or options.fixed or options.prior or options.labels is not None:
        for model, data in zip(candidates.models, candidates.datasets, strict=True):
            try:
                candidates.fitter(model, data)
                return
            except ValueError as error:
                first_error = first_error or error
    if first_error:
        raise first_error


def _name(model: Model, spec: Spec) -> str:
    return call_text(spec) if ":" in spec["name"] else model_name(model)


def _distinct(names: list[str], specs: list[Spec]) -> list[str]:
    """Make equal names distinct, by spelling out the arguments and, if that is not enough, the paths of plug-ins."""
    for paths in (False, True):
        counts = collections.Counter(names)
        names = [call_text(spec, paths) if counts[name] > 1 else name for name, spec in zip(names, specs, strict=True)]
    return names


def _prefixed(section: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings under names such as "fit.tol", without those that always have a column in the results."""
    own = ("name", "n_components", "covariance", "n_clusters") if section == "model" else ()
    return {f"{section}.{name}": value for name, value in settings.items() if name not in own}
