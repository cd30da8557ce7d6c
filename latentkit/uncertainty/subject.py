"""A fit, together again with the data that it was fitted to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit.checks import known_keywords
from latentkit.data.dataset import Dataset
from latentkit.data.moments import Covariance
from latentkit.data.tables import Source, is_table
from latentkit.engine.contract import BOUNDARY
from latentkit.engine.problem import Start
from latentkit.engine.run import Run
from latentkit.fitting import Fitter
from latentkit.options import Options
from latentkit.predictor import DataKeywords
from latentkit.result import Fit
from latentkit.streams.parts import is_stream, unmapped
from latentkit.uncertainty.errors import CONSTANT, flattened

KEYWORDS = (*DataKeywords.__annotations__, "weights", "survey_weights")
MOST_PASSES = 1000


def remembered(fit: Fit, data: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords, and for a table the columns that it gave the fit."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if fit.survey and "weights" in given:
        given["survey_weights"] = given.pop("weights")
    known: dict[str, Any] = {"columns": fit.picked and fit.picked.positions}
    if is_table(data) or isinstance(data, Source | Covariance):
        extras = {name: column for name, column in fit.extras.items() if column}
        known = {"columns": fit.columns, "covariates": fit.covariates, "extras": extras or None}
        known["groups"] = None if "lengths" in given or isinstance(data, list) else fit.groups
        if not given.keys() & {"weights", "survey_weights"}:
            known["survey_weights" if fit.survey else "weights"] = fit.weights
    return known | given


def refuse_other_units(fit: Fit, data: Dataset, options: Options) -> None:
    if fit.n_groups not in (None, data.census.n_groups):
        raise ValueError(f"The fit had {fit.n_groups:,} groups or sequences. Pass the same groups= or lengths=.")
    if fit.survey != (options.survey_weights is not None):
        raise ValueError(f"The fit had {'' if fit.survey else 'no '}survey_weights. Pass the weights that it had.")


def as_fitted(fit: Fit, data: Any, keywords: Mapping[str, Any], by_unit: bool) -> Dataset:
    """The data as the fit read it. `by_unit` says that the method looks at single rows."""
    known_keywords(keywords, KEYWORDS)
    if is_stream(data := unmapped(data)):
        raise ValueError("Standard errors, the bootstrap and tests need the data in memory.")
    if by_unit and isinstance(data, Covariance):
        raise ValueError("A covariance matrix has no rows to resample or to score. Use plain standard errors.")
    options = Options.of(remembered(fit, data, keywords) | {"init": fit, "keep_codes": True}, [fit.model])
    (rows,) = options.datasets([fit.model], data)
    refuse_other_units(fit, rows, options)
    return rows


class Subject:
    """`x` is the fit's optimum, taken nearly to rounding if it is smooth, as a vector of `problem`."""

    def __init__(self, fit: Fit, data: Dataset, condense: bool) -> None:
        if fit.log_likelihood is None or not fit.sound:
            why = "has no log-likelihood" if fit.log_likelihood is None else f"has the status {fit.status}"
            raise ValueError(f"This fit {why}, so its uncertainty cannot be measured.")
        self.fit, self.data = fit, data
        fitter = Fitter(fit.model, data, Options.of({"init": fit, **fit.terms}, [fit.model]), condense=condense)
        self.problem, self.tol = fitter.problem, fitter.tol
        run = Run(self.problem, Start(fitter.start.x)).advance(0, 0)
        self.x, self.objective = run.x, run.objective
        slack = (1e-8 if fit.dtype == "float64" else 1e-5) * (abs(run.objective) + data.total_weight)
        if abs(run.objective - (fit.objective or 0)) > slack + 1e-3 * bool(fit.prior):
            raise ValueError(
                f"The objective is {run.objective:,.3f} on this data, and the fit's is {fit.objective:,.3f}. Pass the "
                "data that was fitted, with the same weights, groups and labels. A fit by HardEM is not supported."
            )

    def polish(self) -> None:
        run = Run(self.problem, Start(self.x)).advance(MOST_PASSES, 1e-13 * self.data.total_weight)
        if run.objective > self.objective + 0.5:
            raise ValueError(
                f"The fit is {run.objective - self.objective:.3g} below its optimum, and standard errors hold only "
                "there. Go on with lk.fit(..., init=fit) first."
            )
        self.x = run.x

    def estimates(self, x: np.ndarray) -> np.ndarray:
        return flattened(self.problem.model.estimates(self.problem.params(x)))

    def notes(self, spread: np.ndarray, rounding: np.ndarray) -> np.ndarray:
        """Of the estimates that nothing moves, those that a blank model has too are constants."""
        problem, values = self.problem, self.estimates(self.x)
        blank, still = self.estimates(problem.template), spread <= rounding
        held = {name: problem.fixed.get(name, np.full(v.shape, np.nan)) for name, v in self.fit.estimates.items()}
        constant = (still & np.isclose(values, blank, rtol=1e-9, atol=0)) | ~np.isnan(flattened(held))
        # A probability that EM is taking to 0 or 1 never quite gets there.
        still |= (np.abs(blank - 0.5) < 0.5) & (np.minimum(np.abs(values), np.abs(1 - values)) + spread < 1e-10 * blank)
        marks = problem.model.marks(problem.params(self.x))
        marks = flattened({name: _like(np.asarray(marks.get(name, "")), v) for name, v in held.items()})
        return np.select([constant, marks != "", still], [CONSTANT, marks, BOUNDARY], "").astype(object)


def _like(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(like.shape) if values.size == like.size else np.broadcast_to(values, like.shape)
