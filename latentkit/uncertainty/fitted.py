"""A fit joined with the data that it was fitted to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit._util.checks import known_keywords
from latentkit.core.description import described
from latentkit.core.records import BOUNDARY
from latentkit.data.dataset import Dataset
from latentkit.data.moments import Covariance
from latentkit.data.tables import Source, is_table
from latentkit.engine.problem import Start
from latentkit.engine.run import EMRun
from latentkit.fitting.fitter import Fitter
from latentkit.fitting.options import Options
from latentkit.reading.rows import WeightedKeywords
from latentkit.results.record import Record, fixed_and_prior, internal
from latentkit.results.streamed import read_like
from latentkit.streams.readers import Files
from latentkit.streams.sources import as_files, is_stream
from latentkit.uncertainty.errors import CONSTANT, flattened

MOST_PASSES = 1000


def remembered(fit: Record, data: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keywords, completed with the columns that the fit took from its table."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if fit.survey and "weights" in given:
        given["survey_weights"] = given.pop("weights")
    picked = internal(fit).picked
    known: dict[str, Any] = {"columns": picked.positions if picked else None}
    if is_table(data) or isinstance(data, Source | Covariance) or (fit.columns and is_stream(data)):
        extras = {name: column for name, column in fit.extras.items() if column}
        known = {"columns": fit.columns, "covariates": fit.covariates, "extras": extras or None}
        known["groups"] = None if "lengths" in given or isinstance(data, list) else fit.groups
        if not given.keys() & {"weights", "survey_weights"}:
            known["survey_weights" if fit.survey else "weights"] = fit.weights
    return known | given


def refuse_other_units(fit: Record, data: Dataset, options: Options) -> None:
    if fit.n_groups not in (None, data.counts.n_groups):
        raise ValueError(f"The fit had {fit.n_groups:,} groups or sequences. Pass the same groups= or lengths=.")
    if fit.survey != (options.survey_weights is not None):
        raise ValueError(f"The fit had {'' if fit.survey else 'no '}survey_weights. Pass the weights that it had.")


def as_fitted(fit: Record, data: Any, keywords: Mapping[str, Any], by_unit: bool) -> Dataset:
    """The data as the fit read it. `by_unit` says that the method looks at single rows or groups."""
    known_keywords(keywords, WeightedKeywords.__annotations__)
    if isinstance(data := as_files(data), Files):
        data = read_like(fit, data)
    if by_unit and isinstance(data, Covariance):
        raise ValueError("A covariance matrix has no rows to resample or to score. Use plain standard errors.")
    options = Options.of(remembered(fit, data, keywords) | {"init": fit, "keep_codes": True}, [fit.model])
    (rows,) = options.datasets([fit.model], data)
    refuse_other_units(fit, rows, options)
    return rows


class FittedProblem:
    """A fit as a `Problem` on its data. `x` holds its parameters as a vector of that problem."""

    def __init__(self, fit: Record, data: Dataset, compress: bool) -> None:
        if fit.log_likelihood is None or not fit.sound:
            why = "has no log-likelihood" if fit.log_likelihood is None else f"has the status {fit.status}"
            raise ValueError(f"This fit {why}, so its uncertainty cannot be measured.")
        self.fit, self.data = fit, data
        fitter = Fitter(
            fit.model, data, Options.of({"init": fit, **fixed_and_prior(fit)}, [fit.model]), compress=compress
        )
        self.problem, self.tol = fitter.whole, fitter.tol
        run = EMRun(self.problem, Start(fitter.start.x)).advance(0, 0)
        self.x, self.objective = run.x, run.objective
        slack = (1e-8 if fit.dtype == "float64" else 1e-5) * (abs(run.objective) + data.total_weight)
        if fit.prior:
            slack += 1e-3
        if abs(run.objective - (fit.objective or 0)) > slack:
            raise ValueError(
                f"The objective is {run.objective:,.3f} on this data, and the fit's is {fit.objective:,.3f}. Pass the "
                "data that was fitted, with the same weights, groups and labels. A fit by HardEM is not supported."
            )

    def polish(self) -> None:
        """Move `x` to the optimum, nearly to rounding error. Refuse a fit that was far from it."""
        run = EMRun(self.problem, Start(self.x)).advance(MOST_PASSES, 1e-13 * self.data.total_weight)
        if run.objective > self.objective + 0.5:
            raise ValueError(
                f"The fit is {run.objective - self.objective:.3g} below its optimum, and standard errors hold only "
                "there. Go on with lk.fit(..., init=fit) first."
            )
        self.x = run.x

    def estimates(self, x: np.ndarray) -> np.ndarray:
        return flattened(self.problem.model.estimates(self.problem.params(x)))

    def notes(self, spread: np.ndarray, rounding: np.ndarray) -> np.ndarray:
        """For each estimate, why it has no standard error, or "". `spread` is how far anything can move it."""
        problem = self.problem
        values, neutral = self.estimates(self.x), self.estimates(problem.template)
        params = problem.params(self.x)
        still = spread <= rounding
        estimates = problem.model.estimates(params)
        fixed = {name: problem.fixed.get(name, np.full(own.shape, np.nan)) for name, own in estimates.items()}
        # Of the estimates that nothing moves, those that are the same before any fit are constants of the model.
        constant = (still & np.isclose(values, neutral, rtol=1e-9, atol=0)) | ~np.isnan(flattened(fixed))
        # An estimate that EM is taking to a limit, such as a probability going to 0, never quite gets there.
        parameters = described(problem.model, estimates)
        distances = {name: parameters[name].constraint.distance_to_boundary(own) for name, own in estimates.items()}
        still |= flattened(distances) + spread < 1e-10 * np.abs(neutral)
        flags = problem.model.diagnose(params).flags
        flags = flattened({name: _like(np.asarray(flags.get(name, "")), own) for name, own in estimates.items()})
        return np.select([constant, flags != "", still], [CONSTANT, flags, BOUNDARY], "").astype(object)


def _like(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(like.shape) if values.size == like.size else np.broadcast_to(values, like.shape)
