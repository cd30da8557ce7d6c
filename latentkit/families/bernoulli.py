"""Yes-or-no answers."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.core import simplex
from latentkit.core.batch import Batch
from latentkit.core.constraints import Interval
from latentkit.core.family import Family
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, matmul
from latentkit.core.parameters import COLUMN, COMPONENT, Param, Stored
from latentkit.core.records import Context, Hints, Inputs, Moments
from latentkit.data.schema import Support

Roots = Float[Array, "k d 2"]  # the square roots of the probabilities of 0 and of 1
YES_OR_NO = Support("Bernoulli values must be 0 or 1; for other labels use Categorical.", lambda x: x * (1 - x) == 0)


class Bernoulli(Family):
    """Independent columns of 0 and 1: log p(x) = x log(p) + (1 - x) log(1 - p).

    Estimates:
        probabilities: the probability of a 1; components by columns.

    Example:
        >>> model = lk.Mixture(lk.Bernoulli(), 2)
    """

    n_columns: int = eqx.field(default=0, init=False, repr=False)
    measure, missing_cells = "discrete", True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def parameters(self) -> dict[str, Param]:
        roots = Stored(to_estimate=_probabilities, from_estimate=_roots)
        return {"probabilities": Param((COMPONENT, COLUMN), Interval(), stored=roots, fixable=True)}

    def inputs(self) -> Inputs:
        return Inputs(YES_OR_NO)

    def hints(self) -> Hints:
        return Hints(
            init_smoothing=0.1,
            sort_key=_probabilities,
            standardised=lambda roots: 2 * np.abs(roots).reshape(len(roots), -1),
            n_outcomes=2**self.n_columns,
        )

    def prepare(self, context: Context) -> Self:
        return replace(self, n_columns=context.schema.n_columns)

    def init(self, batch: Batch, n_components: int) -> Roots:
        return _roots(batch.column_means(batch.x, n_components).clip(1e-9, 1 - 1e-9))

    def log_prob(self, params: Roots, batch: Batch) -> Float[Array, "k n"]:
        x, logs = batch.seen(jnp.asarray(batch.x)), simplex.log_probabilities(params)
        log_no, log_yes = logs[:, :, 0], logs[:, :, 1]
        log_no, log_yes, log_odds = (values.astype(x.dtype) for values in (log_no, log_yes, log_yes - log_no))
        return lax.cond(
            log_no.min() > -40,  # nearer to a probability of 1, the terms of the shorter form cancel
            lambda: matmul(log_odds, x.T) + batch.over_columns(log_no),
            lambda: matmul(log_no, batch.seen(1 - x).T) + matmul(log_yes, x.T),
        )

    def statistics(self, params: Roots, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Array]:
        return batch.counts(resp), matmul(resp, batch.seen(batch.x))

    def m_step(self, params: Roots, stats: tuple[Array, Array]) -> Roots:
        """p[k] = sum_n resp[k, n] x[n] / sum_n resp[k, n]."""
        mass, ones = stats
        return self.impose(simplex.from_counts(jnp.stack([jnp.maximum(mass - ones, 0), ones], axis=2), params))

    def moments(self, params: np.ndarray, conditions: Any) -> Moments:
        probabilities = _probabilities(params)
        return Moments(probabilities, probabilities * (1 - probabilities))

    def sample(self, params: np.ndarray, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return rng.binomial(1, _probabilities(params)[labels]).astype(float)


def _probabilities(roots: AnyArray) -> AnyArray:
    return simplex.probabilities(roots)[:, :, 1]


def _roots(probabilities: AnyArray) -> AnyArray:
    """The square roots of 1 - p and of p, on a new last axis."""
    return (probabilities[:, :, None] * np.array([[[-1.0, 1.0]]]) + np.array([[[1.0, 0.0]]])) ** 0.5
