"""Standard errors from the observed information, or from its sandwich with the units' scores."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Layout, Packed
from latentkit._util.threads import parallel_map, serial_blas
from latentkit.core.batch import Batch
from latentkit.core.latent_model import assigns_hard
from latentkit.core.model import Model, defines
from latentkit.core.module import title
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Params
from latentkit.core.records import BOUNDARY, UNIDENTIFIED, Units
from latentkit.data.dataset import Dataset
from latentkit.engine.preparation import is_built_in
from latentkit.engine.problem import Problem
from latentkit.execution import rows
from latentkit.execution.blocks import sum_blocks
from latentkit.execution.executor import InMemory, add
from latentkit.execution.windows import Cost, Window
from latentkit.results.record import Record
from latentkit.uncertainty.chart import Chart
from latentkit.uncertainty.errors import StandardErrors
from latentkit.uncertainty.fitted import FittedProblem, as_fitted

FLAT = 1e-6  # a unit-free direction with less curvature per row than this is not identified
EPSILON = np.finfo(float).eps
LEAST_UNITS = 10  # the fewest groups or sequences for a sandwich
SCORES = 2**22  # the most scores in memory at once


@serial_blas
def standard_errors(fit: Record, given: Any, sandwich: bool | None, keywords: Mapping[str, Any]) -> StandardErrors:
    """Implements `Fit.standard_errors`. `given` is the data that was fitted."""
    data = as_fitted(fit, given, keywords, bool(sandwich))
    if sandwich is None:
        sandwich = fit.survey
    if (by_gradient := fit.model.hints().gradient_based) or assigns_hard(fit.model):
        cause = "is fitted by gradient steps" if by_gradient else "makes hard assignments"
        raise ValueError(f"{fit.name} {cause}, so it has no observed information. Use fit.bootstrap.")
    if fit.survey and not sandwich:
        raise ValueError("With survey weights, only the sandwich gives valid errors.")
    if sandwich and 0 < (n_groups := data.counts.n_groups) < LEAST_UNITS:
        raise ValueError(f"A sandwich needs at least {LEAST_UNITS} groups or sequences, got {n_groups}.")
    fitted = FittedProblem(fit, data, compress=True)
    fitted.polish()
    chart = Chart.at(fitted.problem, fitted.x)
    gradient, information = _information(fitted.problem, chart)
    values, axes = np.linalg.eigh(information)
    identified = values > max(FLAT * data.total_weight, 1e-13 * values.max(initial=0))
    # Each column is a step of one standard error along an axis.
    steps = chart.tangents @ axes / np.sqrt(np.where(identified, values, data.total_weight))
    # At an optimum the score is zero, or small at a boundary. Off a simplex its square is the number of rows.
    score = (gradient @ axes)[identified] / np.sqrt(values[identified])
    if not is_built_in(fit.model) and score @ score > max(data.counts.n_units / 2, LEAST_UNITS):
        raise ValueError(
            f"The objective of {fit.name} is not at a maximum in every direction that its M-step can take, as when "
            "probabilities are not held to a sum of 1. Declare its constraints, or use fit.bootstrap."
        )

    # Central differences use a hundredth of a standard error, or more if that would be lost in rounding error.
    far = np.abs(fitted.x[chart.tangents.any(axis=1)]) * chart.units[chart.tangents.any(axis=1)]
    step = np.clip(1e3 * EPSILON * far.max(initial=0) * data.total_weight**0.5, 0.01, 1)
    centre = fitted.estimates(fitted.x)
    ends = [
        np.array([fitted.estimates(fitted.x + side * step * s) for s in steps.T]).reshape(-1, len(centre))
        for side in (1, -1)
    ]
    slopes = (ends[0] - ends[1]) / (2 * step)
    curvatures = (ends[0] + ends[1] - 2 * centre) / (2 * step**2)
    errors, unidentified = (np.linalg.norm(slopes[which], axis=0) for which in (identified, ~identified))
    rounding = 8 * EPSILON * np.abs(centre) / step
    notes = fitted.notes(errors + unidentified, rounding)
    # At a probability or a rate of zero, a step either way moves the estimate the same way.
    one_sided = np.abs(curvatures.sum(axis=0)) > 2 * (errors + unidentified) + rounding / step
    notes[(notes == "") & one_sided] = BOUNDARY
    notes[(notes == "") & (unidentified > 0.01 * errors)] = UNIDENTIFIED
    notes[(notes == BOUNDARY) & (fitted.estimates(fitted.x * (1 + 1e-3 * chart.idle)) != centre)] = UNIDENTIFIED
    if sandwich:
        covariance = _score_covariance(fitted, steps[:, identified])
        errors = np.sqrt(np.maximum((covariance @ slopes[identified] * slopes[identified]).sum(axis=0), 0))
    return StandardErrors.of(fit.estimates, errors, notes, "sandwich" if sandwich else "observed information")


def _along(
    layout: Layout, gradient: Callable[[Params], Params], x: AnyArray, direction: AnyArray
) -> tuple[jax.Array, jax.Array]:
    """A gradient, and its derivative along a direction, both as vectors."""
    return jax.jvp(lambda at: layout.ravel(gradient(layout.unravel(at)), jnp), (x,), (direction,))


def _curvature_of_rows(window: Window, setup: Packed, x: AnyArray, direction: AnyArray) -> tuple[jax.Array, jax.Array]:
    model, _, layout = setup.unpack()
    return sum_blocks(lambda batch: _along(layout, lambda params: model.gradient(params, batch), x, direction), window)


def _curvature_of_prior(setup: Packed, x: AnyArray, direction: AnyArray) -> tuple[jax.Array, jax.Array]:
    model, _, layout = setup.unpack()
    return _along(layout, jax.grad(lambda params: jnp.asarray(model.log_prior(params), float)), x, direction)


def _curvatures(setup: Packed, x: np.ndarray, directions: list[np.ndarray], chunk: InMemory) -> np.ndarray:
    """One chunk's gradient and Hessian-vector product for every direction, so that a stream is read only once.

    The first direction runs alone, to compile the program for the others.
    """

    def along(direction: np.ndarray) -> np.ndarray:
        return np.array(chunk.sum(_curvature_of_rows, setup, x, direction))

    return np.array([along(directions[0]), *parallel_map(along, directions[1:])])


def _information(problem: Problem, chart: Chart) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the observed information in the chart's directions."""
    if not (directions := list(chart.tangents.T)):
        return np.zeros(0), np.zeros((0, 0))
    found = problem.executor.fold(partial(_curvatures, problem.setup, chart.x, directions), add)
    found = add(found, np.array([compiled(_curvature_of_prior, True)(problem.setup, chart.x, d) for d in directions]))
    found = np.where(chart.tangents.any(axis=1), found, 0)
    hessian = found[:, 1] @ chart.tangents + chart.constraint_hessian(found[0, 0])
    if not np.isfinite(hessian).all():
        raise ValueError(f"The second derivatives of {title(problem.model)} are not finite here. Use fit.bootstrap.")
    return found[0, 0] @ chart.tangents, -(hessian + hessian.T) / 2


def _scores(model: Model, pair: tuple[Params, Params], batch: Batch) -> jax.Array:
    """The derivative of each row's term of the objective. Within a group, only their sum has a meaning."""

    def row_objectives(params: Params) -> jax.Array:
        if defines(model, "log_prob"):
            return model.log_prob(params, batch)
        return jax.grad(lambda weights: model.e_step(params, batch._replace(weights=weights))[1])(batch.weights)

    return jax.jvp(row_objectives, pair[:1], pair[1:])[1]


def _score_covariance(fitted: FittedProblem, directions: np.ndarray) -> np.ndarray:
    """The sum of the outer products of the units' scores. Groups are the units even if the model ignores them."""
    problem = fitted.problem
    function = Packed.of((_scores, problem.setup.unpack().model))
    params = problem.layout.unravel(fitted.x)
    pairs = [(params, problem.layout.unravel(direction)) for direction in directions.T]
    by_row = problem.model.units is Units.ROWS
    power = 2 if fitted.fit.survey else 1
    return fitted.data.fold(partial(_squared_scores, function, pairs, problem.cost, by_row, power), add)


def _squared_scores(
    function: Packed,
    pairs: list[tuple[Params, Params]],
    cost: Cost,
    by_row: bool,
    power: int,
    number: int,
    data: Dataset,
) -> np.ndarray:
    """That sum for one chunk. Each pair holds the parameters and a direction. Weights are raised to `power`."""
    total, n_units = np.zeros((len(pairs), len(pairs))), len(data.lengths)
    for units in np.array_split(np.arange(n_units), min(n_units, 1 + data.n * len(total) // SCORES)):
        some, scores = data.take(data.of_units(units)), []
        starts = np.arange(some.n) if some.edges is None else some.edges[:-1]
        own = some.ungrouped if by_row else some
        for pair in pairs:
            found = rows.collect(function, pair, own, cost.of_data(own))
            scores.append(found if some.edges is None else np.add.reduceat(found, starts))
        scores = np.reshape(scores, (-1, len(starts)))
        total += (scores * some.weights[starts] ** power) @ scores.T
    return total
