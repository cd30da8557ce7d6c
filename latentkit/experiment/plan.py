"""A config with its parts built and its data read. Whatever can be checked without fitting is checked here."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from latentkit.checks import one_of, whole_number
from latentkit.data.dataset import Dataset
from latentkit.engine.contract import Model
from latentkit.experiment import baselines, sweeps
from latentkit.experiment.config import Config, Settings, Spec
from latentkit.experiment.parts import Parts, call_text, located
from latentkit.experiment.sources import Files, Supply
from latentkit.models.kmeans import KMeans
from latentkit.options import Options
from latentkit.prior import Prior
from latentkit.report import model_name
from latentkit.result import Fit
from latentkit.selection.criteria import CRITERIA, Judge
from latentkit.uncertainty.errors import flattened


class Trial(NamedTuple):
    """All the models under one variant of the settings, or else all the baselines, on one data set."""

    data: int
    seed: int
    settings: int | None
    ids: range  # of its fits


class Plan:
    def __init__(self, config: Config, files: Files | None = None) -> None:
        if not (config.models or config.baselines):
            raise ValueError("The config needs [[models]] or [[baselines]].")
        each = len(config.fit) * len(config.models) + len(config.baselines)
        self.size = len(config.data) * len(config.seeds) * each
        sweeps.refuse_past_limit(self.size, "The config")
        if "ari" in config.criteria:
            raise ValueError(
                "'ari' is no criterion, since it needs the answer. Give data.truth, and it is in the table."
            )
        criteria = [one_of("criteria", name, CRITERIA) for name in config.criteria or [None]]
        criteria = list(dict.fromkeys(criteria * bool(config.models) + ["silhouette"] * bool(config.baselines)))
        seeds, files = [whole_number("seeds", seed, 0, 2**53) for seed in config.seeds], files or Files()
        self.parts = parts = Parts(config.root)
        self.models = [parts.model(spec, "models") for spec in config.models]
        self.baselines = [baselines.build(parts, spec) for spec in config.baselines]
        self.keywords = list(map(self._keywords, config.fit))
        self.supplies = [Supply(data, self.models, parts, files, seeds[0]) for data in config.data]
        self.config = replace(config, criteria=criteria, data=[supply.settings for supply in self.supplies])
        if config.errors and any(supply.stream for supply in self.supplies):
            raise ValueError("Standard errors need the data in memory, and this data is streamed.")
        self._label(config)
        self._errors: dict[tuple[int, bytes], Any] = {}
        self._surveyed: dict[Trial, Judge] = {}  # for streams, where making one takes two passes

    def _keywords(self, settings: Settings) -> dict[str, Any]:
        keywords = {name: value for name, value in asdict(settings).items() if name != "name"}
        keywords["algorithm"] = self.parts.algorithm(settings.algorithm)
        if isinstance(settings.prior, dict):
            keywords["prior"] = self.parts.build({**settings.prior, "name": "Prior"}, "fit.prior", lambda _: Prior)
        with located("fit"):
            Options.of(keywords, self.models)
        return keywords

    def _label(self, config: Config) -> None:
        """Names for the results, and a column for each setting that is swept."""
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
        config, first = self.config, 0
        variants = [*range(len(config.fit) if self.models else 0), *[None] * bool(self.baselines)]
        for data, seed, settings in itertools.product(range(len(config.data)), config.seeds, variants):
            count = len(self.baselines if settings is None else self.models)
            yield Trial(data, seed, settings, range(first, first + count))
            first += count

    def check(self) -> None:
        """Read each variant of the data as the models and the criteria will."""
        for trial in self.trials():
            if trial.seed == self.config.seeds[0]:
                with located(f"the data {self.data_names[trial.data]!r}"):
                    table = self.supplies[trial.data].table(trial.seed)
                    self.supplies[trial.data].truth(table)
                    self.points(trial, table) if trial.settings is None else _check_terms(self.judge(trial, table))

    def judge(self, trial: Trial, table: Any) -> Judge:
        assert trial.settings is not None
        supply = self.supplies[trial.data]
        keywords = self.keywords[trial.settings] | supply.keywords | {"keep_codes": supply.keeps_codes}
        options = Options.of(keywords | {"seed": trial.seed}, self.models)
        judge = self._surveyed.get(trial) or Judge.of(
            self.models, supply.modelled(table), options, self.config.criteria
        )
        self._surveyed = {trial: judge} if supply.stream else {}
        return judge

    def errors(self, data: int, fit: Fit) -> Any:
        """Those that the config asks for, of a fit for the first seed; or why there are none."""
        key = data, flattened(fit.estimates).tobytes()
        if self.config.errors and key not in self._errors:
            try:
                self._errors[key] = self.supplies[data].errors(fit, self.config.errors, self.config.seeds[0])
            except (ValueError, NotImplementedError) as error:
                self._errors[key] = f"No standard errors: {error}"
        return self._errors.get(key)

    def points(self, trial: Trial, table: Any) -> Dataset:
        """The rows as baselines see them: the modelled columns and the weights, as K-means would."""
        supply, models = self.supplies[trial.data], [KMeans(1)]
        if supply.settings.n_obs is not None or supply.stream:
            raise ValueError("Baselines need rows in memory, and a covariance matrix or a stream has none.")
        weights = {name: supply.keywords[name] for name in ("weights", "survey_weights")}
        (data,) = Options.of(weights | {"keep_codes": supply.keeps_codes}, models).datasets(
            models, supply.source(table)
        )
        data.refuse_incomplete("A baseline")
        return data


def _check_terms(judge: Judge) -> None:
    """A given start, held values, labels or a prior that none of the models can take is a mistake in the config."""
    options, first = judge.options, None
    if options.given_estimates or options.fixed or options.prior or options.labels is not None:
        for model, data in zip(judge.models, judge.datasets, strict=True):
            try:
                judge.fitter(model, data)
                return
            except ValueError as error:
                first = first or error
    if first:
        raise first


def _name(model: Model, spec: Spec) -> str:
    return call_text(spec) if ":" in spec["name"] else model_name(model)


def _distinct(names: list[str], specs: list[Spec]) -> list[str]:
    """Where names are the same, spell out the arguments, and then the paths of plug-ins."""
    for paths in (False, True):
        counts = collections.Counter(names)
        names = [call_text(spec, paths) if counts[name] > 1 else name for name, spec in zip(names, specs, strict=True)]
    return names


def _prefixed(section: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Those that have no column of their own anyway."""
    own = ("name", "n_components", "covariance", "n_clusters") if section == "model" else ()
    return {f"{section}.{name}": value for name, value in settings.items() if name not in own}
