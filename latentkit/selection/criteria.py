"""The criteria by which fits are compared."""

import copy
import itertools
import math
import operator
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import listed
from latentkit._util.progress import Progress
from latentkit._util.threads import parallel_map
from latentkit.core.latent_model import with_classes
from latentkit.core.model import Model, defines, model_name
from latentkit.core.numerics import possible
from latentkit.data.dataset import Dataset
from latentkit.data.moments import Covariance
from latentkit.engine.online import OnlineEM
from latentkit.execution import remote
from latentkit.fitting.fitter import Fitter
from latentkit.fitting.options import Options
from latentkit.results.predictor import predictor_of
from latentkit.results.record import Record, in_time, internal
from latentkit.selection.silhouette import as_codes, mean_silhouettes
from latentkit.streams.sources import unmapped
from latentkit.streams.stream import stream_of

PENALISED = ("bic", "icl", "aic")  # lower is better for these, and higher for the others
CRITERIA = (*PENALISED, "silhouette", "cv")
FOLDS = 5
_SENDING = threading.Lock()


class Score(NamedTuple):
    """One candidate's value of a criterion, or the reason why it has none."""

    value: float | None
    reason: str = ""  # why there is no value
    standard_error: float | None = None  # when the value is an estimate


def title_of(name: str) -> str:
    return name.upper() if name in PENALISED else name.replace("_", "-").replace("cv", "held-out log-likelihood")


def penalised(fit: Record, criterion: str) -> Score:
    if (value := getattr(fit, criterion)) is not None:
        return Score(value)
    needs = "a model with an n_params method" if fit.n_params is None else "a model with components, and 2 rows"
    return Score(None, f"{criterion.upper()} needs {needs}.")


def rank_key(fit: Record | None, value: float | None, criterion: str) -> tuple[int, float]:
    """A sort key: sound fits first, from the best; then unsound ones; then those with no score; then failures."""
    if fit is None or value is None:
        return (3 if fit is None else 2), math.inf
    tier = 0 if fit.sound else 1
    return tier, (value if criterion in PENALISED else -value)


def _in_fold(seed: int, fold: int, chunk: int, n_units: int) -> np.ndarray:
    """Which units of a chunk are held out. Each chunk deals its units to the folds in turn, from another fold."""
    rng = np.random.default_rng([seed, chunk] if chunk else seed)
    return (rng.permutation(n_units) + chunk) % FOLDS == fold


def _outside_fold(seed: int, fold: int, chunk: int, n_units: int) -> np.ndarray:
    return ~_in_fold(seed, fold, chunk, n_units)


def _log_likelihood(fit: Record, chunk: int, data: Dataset) -> float:
    log_prob = predictor_of(fit).map(type(fit.model).log_prob, data)
    return float(log_prob.astype(np.float64) @ data.weights)


@dataclass(frozen=True, eq=False)
class Candidates:
    """The data and the settings of a sweep, which scoring may need again."""

    models: list[Model]
    datasets: list[Dataset]  # the same rows, as each model reads them
    options: Options
    from_moments: bool = False  # whether the rows only stand for a covariance matrix

    @classmethod
    def of(cls, models: list[Model], data: Any, options: Options, criteria: Sequence[str]) -> "Candidates":
        if options.checkpoint is not None:
            raise ValueError("checkpoint serves one fit. For a sweep that resumes, use lk.run.")
        if "silhouette" in criteria:
            data = unmapped(data)
        datasets = options.datasets(models, data)
        candidates = cls(models, datasets, options, isinstance(data, Covariance))
        for name in criteria:
            candidates.check(name)
        return candidates

    @property
    def streams(self) -> bool:
        return stream_of(self.datasets[0]) is not None

    @property
    def client(self) -> Any:
        """The Dask client that the fits are spread over, or None. A stream spreads its own passes instead."""
        return None if self.streams else remote.current_client()

    @cached_property
    def _remote(self) -> remote.Remote:
        return remote.Remote(self.client, replace(self))

    def fit(self, i: int, quick: bool, checkpoint: str | os.PathLike[str] | None = None) -> Record:
        model, data = self.models[i], self.datasets[i]
        if self.client is None:
            options = copy.copy(self.options)
            options.checkpoint = None if isinstance(options.algorithm, OnlineEM) else checkpoint
            return replace(self, options=options).fitter(model, data).fit(quick)
        with _SENDING:
            sent = self._remote
        fit = sent.call("fit", i, quick)
        return replace(fit, _internal=internal(fit)._replace(plot_sample=data.plot_sample(in_time(fit))))

    def fitter(self, model: Model, data: Dataset) -> Fitter:
        largest = max((each.n_components for each in map(with_classes, self.models) if each), default=None)
        return Fitter(model, data, self.options, largest)

    def check(self, criterion: str) -> None:
        """Refuse a criterion whose values for these models would not be on one scale."""
        data = min(self.datasets, key=lambda each: each.counts.n_units)
        for model, other in zip(self.models, self.datasets, strict=True):
            if sorted(other.schema.names or ()) != sorted(data.schema.names or ()):
                raise ValueError(
                    f"{criterion} cannot compare models of different columns: {model_name(model)} models "
                    f"{listed(other.schema.names or ())}, and another {listed(data.schema.names or ())}."
                )
        if criterion == "silhouette" and self.streams:
            raise ValueError("A silhouette needs the data in memory. Use bic, icl, aic or cv, or pass a sample.")
        if criterion == "silhouette":
            data.refuse_incomplete("A silhouette")
            if any(any(each.schema.alphabets) for each in self.datasets):
                raise ValueError("A silhouette needs distances, and columns of labels have none. Use bic or cv.")
            return
        by_measure = {model.measure: model for model in self.models if model.measure}
        if len(by_measure) > 1:
            pair = " with ".join(f"{model_name(model)} ({name})" for name, model in by_measure.items())
            raise ValueError(
                f"{criterion} cannot compare {pair}: "
                "a density depends on the data's units and a probability does not. Use silhouette."
            )
        unknown = [model for model in self.models if not defines(model, "log_prob")]
        if unknown and (criterion == "cv" or len(set(map(type, self.models))) > 1):
            raise ValueError(
                f"{criterion} cannot compare these models: {model_name(unknown[0])} has no log_prob method, so its "
                "objective is not known to be a log-likelihood."
            )
        if criterion == "cv" and self.from_moments:
            raise ValueError("cv needs rows to hold out, and a covariance matrix has none. Use bic.")
        if criterion == "cv" and not self.options.searches:
            raise ValueError("cv cannot use a given init, which may have seen the held-out rows. Leave init out.")
        if criterion == "cv" and data.counts.n_rows < 2 * FOLDS:
            raise ValueError(f"cv needs at least {2 * FOLDS} rows, got {data.counts.n_rows}.")
        if criterion == "cv" and data.counts.n_units < FOLDS:
            raise ValueError(
                f"cv holds out whole groups or sequences and needs at least {FOLDS}, got {data.counts.n_units}. "
                "Cut a long sequence into stretches with lengths=, or use bic."
            )
        total, n = data.total_weight, data.n
        weighted = data.weights_buffer is not None and not self.from_moments
        if criterion in PENALISED and weighted and total < max(2, n / 10):
            raise ValueError(
                f"The weights of the {n:,} rows sum to {total:.3g}, and {criterion} takes that as the number of "
                "observations. Scale them to sum to the number of observations."
            )

    def scores(self, criterion: str, fits: Sequence[Record | None], progress: Progress) -> list[Score]:
        """A score for each fit; an empty one where there is no fit."""
        fitted = [(fit, data) for fit, data in zip(fits, self.datasets, strict=True) if fit is not None]
        if criterion in PENALISED:
            found = [penalised(fit, criterion) for fit, _ in fitted]
        elif criterion == "silhouette":
            found = self._silhouettes(fitted, progress)
        else:
            found = self._held_out(fitted, progress)
        scores = iter(found)
        return [Score(None) if fit is None else next(scores) for fit in fits]

    def _silhouettes(self, fits: list[tuple[Record, Dataset]], progress: Progress) -> list[Score]:
        progress("silhouettes")
        first = self.datasets[0]
        weights = first.weights.astype(np.float64)
        scores, labellings = {}, {}
        for i, (fit, data) in enumerate(fits):
            try:
                if not with_classes(fit.model):
                    raise ValueError("A silhouette needs a model that gives labels.")
                labellings[i] = as_codes(predictor_of(fit).map(type(fit.model).predict, data), weights)
            except ValueError as error:
                scores[i] = Score(None, str(error))
        means = mean_silhouettes(first.x, weights, list(labellings.values()), self.options.seed) if labellings else []
        for i, mean in zip(labellings, means, strict=True):
            scores[i] = Score(mean.value, standard_error=None if mean.exact else mean.standard_error)
        return [scores[i] for i in range(len(fits))]

    def _held_out(self, fits: list[tuple[Record, Dataset]], progress: Progress) -> list[Score]:
        """Each unit's log density under a fit to the other folds, summed. All candidates get the same folds."""
        scores = [Score(0.0)] * len(fits)
        done = itertools.count(1)
        for fold in range(FOLDS):
            kept, held_out = (partial(choose, self.options.seed, fold) for choose in (_outside_fold, _in_fold))
            split = {data: (data.with_units(kept), data.with_units(held_out)) for data in {data for _, data in fits}}

            def add(job: tuple[Record, Dataset, Dataset, Score]) -> Score:
                whole, train, test, score = job
                progress("cross-validating", next(done), FOLDS * len(fits))
                if score.value is None:
                    return score
                try:
                    fit = self.fitter(whole.model, train).fit()
                except ValueError as error:
                    return Score(None, f"On a fold: {error}")
                if not fit.sound:
                    return Score(None, f"On a fold: {fit.message}")
                return Score(score.value + test.fold(partial(_log_likelihood, fit), operator.add))

            scores = parallel_map(
                add, [(fit, *split[data], score) for (fit, data), score in zip(fits, scores, strict=True)]
            )
        impossible = Score(
            None,
            "A held-out row has no probability, as when a symbol occurs in only one fold. Use bic instead.",
        )
        return [score if score.value is None or possible(score.value) else impossible for score in scores]
