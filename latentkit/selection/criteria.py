"""The criteria by which fits are compared."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentkit.data.dataset import Dataset
from latentkit.engine import rows
from latentkit.engine.contract import Discrete, Model
from latentkit.engine.runtime import parallel_map
from latentkit.fitting import Fitter
from latentkit.options import Options
from latentkit.progress import Progress
from latentkit.report import model_name
from latentkit.result import Fit
from latentkit.selection.silhouette import as_codes, mean_silhouettes

PENALISED = ("bic", "icl", "aic")  # lower is better for these, and higher for the others
CRITERIA = (*PENALISED, "silhouette", "cv")
FOLDS = 5


class Score(NamedTuple):
    value: float | None
    reason: str = ""  # why there is no value
    standard_error: float | None = None  # when the value is an estimate


def penalised(fit: Fit, criterion: str) -> Score:
    if (value := getattr(fit, criterion)) is not None:
        return Score(value)
    needs = "a model with an n_params method" if fit.n_params is None else "a model with components, and 2 rows"
    return Score(None, f"{criterion.upper()} needs {needs}.")


@dataclass(frozen=True, eq=False)
class Judge:
    """The data and the settings of a sweep, which scoring may need again."""

    models: list[Model]
    data: Dataset
    options: Options

    def fitter(self, model: Model, data: Dataset) -> Fitter:
        largest = max((other.n_components for other in self.models if isinstance(other, Discrete)), default=None)
        return Fitter(model, data, self.options, largest)

    def check(self, criterion: str) -> None:
        """Refuse a criterion whose values for these models would not be on one scale."""
        if criterion == "silhouette":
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
        if criterion == "cv" and not self.options.searches:
            raise ValueError("cv cannot use a given init, which may have seen the held-out rows. Leave init out.")
        if criterion == "cv" and self.data.n < 2 * FOLDS:
            raise ValueError(f"cv needs at least {2 * FOLDS} rows, got {self.data.n}.")
        total, n = self.data.total_weight, self.data.n
        if criterion in PENALISED and self.data.weights_buffer is not None and total < max(2, n / 10):
            raise ValueError(
                f"The weights of the {n:,} rows sum to {total:.3g}, and {criterion} takes that as the number of "
                "observations. Scale them to sum to the number of observations."
            )

    def scores(self, criterion: str, fits: Sequence[Fit | None], progress: Progress) -> list[Score]:
        """A score for each fit; an empty one where there is no fit."""
        fitted = [fit for fit in fits if fit is not None]
        if criterion in PENALISED:
            found = [penalised(fit, criterion) for fit in fitted]
        else:
            found = (self._silhouettes if criterion == "silhouette" else self._held_out)(fitted, progress)
        scores = iter(found)
        return [Score(None) if fit is None else next(scores) for fit in fits]

    def _silhouettes(self, fits: list[Fit], progress: Progress) -> list[Score]:
        progress("silhouettes")
        weights, scores, labellings = self.data.weights.astype(np.float64), {}, {}
        for i, fit in enumerate(fits):
            try:
                if not isinstance(fit.model, Discrete):
                    raise ValueError("A silhouette needs a model that gives labels.")
                labellings[i] = as_codes(fit.answers(rows.label, self.data, np.array(0)), weights)
            except ValueError as error:
                scores[i] = Score(None, str(error))
        means = (
            mean_silhouettes(self.data.x, weights, list(labellings.values()), self.options.seed) if labellings else []
        )
        for i, mean in zip(labellings, means, strict=True):
            scores[i] = Score(mean.value, standard_error=None if mean.exact else mean.standard_error)
        return [scores[i] for i in range(len(fits))]

    def _held_out(self, fits: list[Fit], progress: Progress) -> list[Score]:
        """Each row's log density under a fit to the other folds, summed. All candidates get the same folds."""
        data, scores, done = self.data, [Score(0.0)] * len(fits), itertools.count(1)
        folds = np.random.default_rng(self.options.seed).permutation(data.n) % FOLDS
        for fold in range(FOLDS):
            train, test = data.subset(folds != fold), data.subset(folds == fold)

            def add(pair: tuple[Fit, Score], train: Dataset = train, test: Dataset = test) -> Score:
                whole, score = pair
                progress("cross-validating", next(done), FOLDS * len(fits))
                if score.value is None:
                    return score
                try:
                    fit = self.fitter(whole.model, train).fit()
                except ValueError as error:
                    return Score(None, f"On a fold: {error}")
                if not fit.sound:
                    return Score(None, f"On a fold: {fit.message}")
                log_prob = fit.answers(rows.log_prob, test, np.array(0.0))
                return Score(score.value + float(log_prob.astype(np.float64) @ test.weights))

            scores = parallel_map(add, list(zip(fits, scores, strict=True)))
        impossible = Score(None, "A held-out row has no finite log density.")
        return [score if score.value is None or np.isfinite(score.value) else impossible for score in scores]
