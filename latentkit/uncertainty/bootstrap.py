"""The bootstrap: each draw is fitted from the original estimates, and its components are matched to theirs."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit._util.checks import one_of, whole_number
from latentkit._util.progress import Progress
from latentkit._util.seeding import generator
from latentkit._util.threads import parallel_map, serial_blas
from latentkit.core.description import described, runs_by_component
from latentkit.core.latent_model import LatentVariableModel, assigns_hard
from latentkit.core.parameters import Estimates
from latentkit.core.records import Units
from latentkit.data.dataset import Dataset
from latentkit.engine.problem import Start
from latentkit.engine.run import EMRun
from latentkit.fitting.fitter import FitWarning
from latentkit.results.matching import factors_matched, order_for
from latentkit.results.record import Record
from latentkit.streams.sources import is_stream, unmapped
from latentkit.uncertainty import draws
from latentkit.uncertainty.errors import CONSTANT, Bootstrap, StandardErrors, flattened, unflattened
from latentkit.uncertainty.fitted import FittedProblem, as_fitted

MAX_DRAWS, MOST_VALUES = 1_000_000, 2**28
MOST_PASSES = 10_000
TOLERATED_FAILURES = 0.025  # the share of draws that may fail without a warning
DRAW_TOL = 1e-4  # the gain that may remain in a draw, which leaves it about a hundredth of a standard error short


def _matched(fitted: FittedProblem, points: list[np.ndarray]) -> np.ndarray:
    """The estimates of each draw, one draw per row. Switched components are matched by the rows that they hold."""
    problem, model, fit = fitted.problem, fitted.problem.model, fitted.fit
    drawn = [model.estimates(problem.params(x)) for x in points]
    classes = problem.classes
    if classes and not problem.named and classes.latent.strategy(problem.params(fitted.x).latent).exchangeable:
        few = problem.on(problem.data.anchors)

        def memberships(x: np.ndarray) -> np.ndarray:
            joint = few.joint(x)
            odds = np.exp(joint - np.nan_to_num(joint.max(axis=1, keepdims=True), neginf=0))
            return odds / np.maximum(odds.sum(axis=1, keepdims=True), 1)

        original = memberships(fitted.x).T * few.data.weights  # even if unused, so that no later call compiles
        for i in _possibly_switched(classes, drawn, fit.estimates):
            order = order_for(original @ memberships(points[i]))
            drawn[i] = model.estimates(classes.take(problem.params(points[i]), order))
    return np.array([flattened(factors_matched(model, each, fit.estimates, problem.fixed)) for each in drawn])


def _possibly_switched(model: LatentVariableModel, drawn: list[Estimates], original: Estimates) -> list[int]:
    """The draws in which some component has gone a third of the way to another, in units of the draws' spread."""
    k, parameters = model.n_components, described(model, original)
    names = [name for name, values in original.items() if runs_by_component(model, parameters[name], values)]
    if not names:
        return list(range(len(drawn)))
    ours, *others = (np.hstack([each[name].reshape(k, -1) for name in names]) for each in (original, *drawn))
    moves = np.abs(np.array(others) - ours)
    units = np.median(moves, axis=0).max(axis=0)
    units = np.where(units > 0, units, np.inf)
    apart = np.array(
        [np.delete(np.linalg.norm((ours - own) / units, axis=1), i).min(initial=np.inf) for i, own in enumerate(ours)]
    )
    return np.flatnonzero((3 * np.linalg.norm(moves / units, axis=2) >= apart).any(axis=1)).tolist()


def _n_varying_covariates(data: Dataset) -> int:
    covariates = data.conditions.covariates
    return 0 if covariates is None else int((covariates != covariates[0]).any(axis=0).sum())


@serial_blas
def bootstrap(
    fit: Record, given: Any, n_draws: int, kind: str, seed: int, show: bool | None, keywords: Mapping[str, Any]
) -> Bootstrap:
    """Implements `Fit.bootstrap`. `given` is the data that was fitted."""
    if is_stream(given := unmapped(given)):
        raise ValueError("The bootstrap needs the data in memory. Use fit.standard_errors, which reads streams.")
    data = as_fitted(fit, given, keywords, by_unit=True)
    n_draws = whole_number("n_draws", n_draws, 2, MAX_DRAWS)
    kind = one_of("kind", kind, ["weights", "parametric"])
    if (size := n_draws * len(flattened(fit.estimates))) > MOST_VALUES:
        raise ValueError(f"The draws would hold {size:,} values, past the limit of {MOST_VALUES:,}. Ask for fewer.")
    draw = draws.resampler(data, fit.survey) if kind == "weights" else draws.simulator(fit, data)
    fitted = FittedProblem(fit, data, compress=False)
    seed = whole_number("seed", seed, 0)
    done = itertools.count(1)
    problem, model = fitted.problem, fitted.problem.model
    n_varying = _n_varying_covariates(data)
    tol = fitted.tol if assigns_hard(model) or problem.hints.gradient_based else DRAW_TOL

    def one(number: int) -> np.ndarray | None:
        rows = draw(generator(seed, 2, number))
        if _n_varying_covariates(rows) < n_varying:  # the coefficient of a constant covariate would seem certain
            return None
        if model.units is Units.ROWS:
            rows = problem.hints.compress(rows.ungrouped).by_pattern
        run = EMRun(problem.on(rows), Start(fitted.x)).advance(MOST_PASSES, tol)
        progress("bootstrap", next(done), n_draws)
        return run.x if run.sound(data.n_effective) else None

    with Progress(show) as progress:
        kept = [x for x in [one(0), *parallel_map(one, range(1, n_draws))] if x is not None]
    if len(kept) < 2:
        raise ValueError("Nearly every draw collapsed or failed. The fit has too many components for this data.")
    if (failed := n_draws - len(kept)) > TOLERATED_FAILURES * n_draws:
        message = f"{failed} of {n_draws} draws collapsed or failed and were left out, so the errors may be too small."
        warnings.warn(message, FitWarning, stacklevel=4)
    values = _matched(fitted, kept)
    notes = fitted.notes(np.ptp(values, axis=0), 64 * np.finfo(float).eps * np.abs(values).max(axis=0))
    method = f"{len(kept):,} {'resampled' if kind == 'weights' else 'parametric'} bootstrap draws"
    errors = StandardErrors.of(fit.estimates, values.std(axis=0, ddof=1), notes, method)
    return Bootstrap(
        unflattened(fit.estimates, np.where(notes == CONSTANT, values[:1], values)), errors, len(kept), failed
    )
