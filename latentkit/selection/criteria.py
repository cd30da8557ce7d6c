"""The criteria by which fits are compared."""

import copy
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentkit import remote
from latentkit.checks import listed
from latentkit.data.dataset import Dataset
from latentkit.data.moments import Covariance
from latentkit.engine.contract import Discrete, Model, possible
from latentkit.engine.online import OnlineEM
from latentkit.fitting import Fitter
from latentkit.options import Options
from latentkit.progress import Progress
from latentkit.report import model_name
from latentkit.result import Fit
from latentkit.selection.silhouette import as_codes, mean_silhouettes
from latentkit.streams.parts import unmapped
from latentkit.threads import parallel_map

PENALISED = ("bic", "icl", "aic")  # lower is better for these, and higher for the others
CRITERIA = (*PENALISED, "silhouette", "cv")
FOLDS = 5
_SENDING = threading.Lock()


class Score(NamedTuple):
    value: float | None
    reason: str = ""  # why there is no value
    standard_error: float | None = None  # when the value is an estimate


def title_of(name: str) -> str:
    return name.upper() if name in PENALISED else name.replace("_", "-").replace("cv", "held-out log-likelihood")


def penalised(fit: Fit, criterion: str) -> Score:
    if (value := getattr(fit, criterion)) is not None:
        return Score(value)
    needs = "a model with an n_params method" if fit.n_params is None else "a model with components, and 2 rows"
    return Score(None, f"{criterion.upper()} needs {needs}.")


@dataclass(frozen=True, eq=False)
class Judge:
    """The data and the settings of a sweep, which scoring may need again."""

    models: list[Model]
    datasets: list[Dataset]  # the same rows, as each model reads them
    options: Options
    from_moments: bool = False  # whether the rows only stand for a covariance matrix

    @classmethod
    def of(cls, models: list[Model], data: Any, options: Options, criteria: Sequence[str]) -> "Judge":
        if options.checkpoint is not None:
            raise ValueError("checkpoint serves one fit. For a sweep that resumes, use lk.run.")
        data = data if set(criteria) <= set(PENALISED) else unmapped(data)
        judge = cls(models, options.datasets(models, data), options, isinstance(data, Covariance))
        for name in criteria:
            judge.check(name)
        return judge

    @property
    def streams(self) -> bool:
        return hasattr(self.datasets[0], "stream")

    @property
    def client(self) -> Any:
        """Of the cluster that the fits are spread over. The passes over a stream spread themselves."""
        return None if self.streams else remote.current_client()

    @cached_property
    def _remote(self) -> remote.Remote:
        return remote.Remote(self.client, replace(self))

    def fit(self, i: int, quick: bool, checkpoint: Any = None) -> Fit:
        model, data = self.models[i], self.datasets[i]
        if self.client is None:
            options = copy.copy(self.options)
            options.checkpoint = None if isinstance(options.algorithm, OnlineEM) else checkpoint
            return replace(self, options=options).fitter(model, data).fit(quick)
        with _SENDING:
            judge = self._remote
        fit = judge.call("fit", i, quick)
        return replace(fit, glimpse=data.glimpse(fit.in_time))

    def fitter(self, model: Model, data: Dataset) -> Fitter:
        largest = max((other.n_components for other in self.models if isinstance(other, Discrete)), default=None)
        return Fitter(model, data, self.options, largest)

    def check(self, criterion: str) -> None:
        """Refuse a criterion whose values for these models would not be on one scale."""
        data = min(self.datasets, key=lambda each: len(each.lengths))
        for model, other in zip(self.models, self.datasets, strict=True):
            if sorted(other.schema.names or ()) != sorted(data.schema.names or ()):
                raise ValueError(
                    f"{criterion} cannot compare models of different columns: {model_name(model)} models "
                    f"{listed(other.schema.names or ())}, and another {listed(data.schema.names or ())}."
                )
        if criterion not in PENALISED and self.streams:
            raise ValueError(f"{criterion} needs the data in memory. Use bic, icl or aic, or pass a sample.")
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
        unknown = [model for model in self.models if type(model).log_prob is Model.log_prob]
        if unknown and (criterion == "cv" or len(set(map(type, self.models))) > 1):
            raise ValueError(
                f"{criterion} cannot compare these models: {model_name(unknown[0])} has no log_prob method, so its "
                "objective is not known to be a log-likelihood."
            )
        if criterion == "cv" and self.from_moments:
            raise ValueError("cv needs rows to hold out, and a covariance matrix has none. Use bic.")
        if criterion == "cv" and not self.options.searches:
            raise ValueError("cv cannot use a given init, which may have seen the held-out rows. Leave init out.")
        if criterion == "cv" and data.n < 2 * FOLDS:
            raise ValueError(f"cv needs at least {2 * FOLDS} rows, got {data.n}.")
        if criterion == "cv" and len(data.lengths) < FOLDS:
            raise ValueError(
                f"cv holds out whole groups or sequences and needs at least {FOLDS}, got {len(data.lengths)}. "
                "Cut a long sequence into stretches with lengths=, or use bic."
            )
        total, n = data.total_weight, data.n
        if (
            criterion in PENALISED
            and data.weights_buffer is not None
            and not self.from_moments
            and total < max(2, n / 10)
        ):
            raise ValueError(
                f"The weights of the {n:,} rows sum to {total:.3g}, and {criterion} takes that as the number of "
                "observations. Scale them to sum to the number of observations."
            )

    def scores(self, criterion: str, fits: Sequence[Fit | None], progress: Progress) -> list[Score]:
        """A score for each fit; an empty one where there is no fit."""
        fitted = [(fit, data) for fit, data in zip(fits, self.datasets, strict=True) if fit is not None]
        if criterion in PENALISED:
            found = [penalised(fit, criterion) for fit, _ in fitted]
        else:
            found = (self._silhouettes if criterion == "silhouette" else self._held_out)(fitted, progress)
        scores = iter(found)
        return [Score(None) if fit is None else next(scores) for fit in fits]

    def _silhouettes(self, fits: list[tuple[Fit, Dataset]], progress: Progress) -> list[Score]:
        progress("silhouettes")
        first = self.datasets[0]
        weights, scores, labellings = first.weights.astype(np.float64), {}, {}
        for i, (fit, data) in enumerate(fits):
            try:
                if not isinstance(fit.model, Discrete):
                    raise ValueError("A silhouette needs a model that gives labels.")
                labellings[i] = as_codes(fit.answers(type(fit.model).predict, data), weights)
            except ValueError as error:
                scores[i] = Score(None, str(error))
        means = mean_silhouettes(first.x, weights, list(labellings.values()), self.options.seed) if labellings else []
        for i, mean in zip(labellings, means, strict=True):
            scores[i] = Score(mean.value, standard_error=None if mean.exact else mean.standard_error)
        return [scores[i] for i in range(len(fits))]

    def _held_out(self, fits: list[tuple[Fit, Dataset]], progress: Progress) -> list[Score]:
        """Each unit's log density under a fit to the other folds, summed. All candidates get the same folds."""
        scores, done = [Score(0.0)] * len(fits), itertools.count(1)
        folds = np.random.default_rng(self.options.seed).permutation(len(self.datasets[0].lengths)) % FOLDS
        for fold in range(FOLDS):
            split = {data: (data.subset(folds != fold), data.subset(folds == fold)) for data in set(self.datasets)}

            def add(job: tuple[Fit, Dataset, Dataset, Score]) -> Score:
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
                log_prob = fit.answers(type(fit.model).log_prob, test)
                return Score(score.value + float(log_prob.astype(np.float64) @ test.weights))

            scores = parallel_map(
                add, [(fit, *split[data], score) for (fit, data), score in zip(fits, scores, strict=True)]
            )
        impossible = Score(
            None,
            "A held-out row has no probability, as when a symbol occurs in only one fold. Use bic instead.",
        )
        return [score if score.value is None or possible(score.value) else impossible for score in scores]
