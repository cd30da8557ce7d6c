"""Counts."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.core.batch import Batch
from latentkit.core.constraints import Positive
from latentkit.core.family import Family
from latentkit.core.numerics import divide, log, log_gamma, matmul, root, take
from latentkit.core.parameters import COLUMN, COMPONENT, Param, Stored
from latentkit.core.records import Hints, Inputs, Moments
from latentkit.data.schema import Support

COUNTS = Support("A count must be a whole number, 0 or more.", lambda x: (x >= 0) & (x == np.floor(x)))
_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(64)])


class Poisson(Family):
    """Independent counts: log p(x) = x log(rate) - rate - log x!.

    The parameters are the rates' square roots, in which the Fisher information is constant. The terms grow with x and
    cancel, so they are always worked out in the widest float.

    Estimates:
        rates: components by columns.

    Example:
        >>> lk.fit(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11]).estimates["rates"].shape
        (2, 1)
    """

    measure, missing_cells = "discrete", True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def parameters(self) -> dict[str, Param]:
        roots = Stored(to_estimate=lambda values: values**2, from_estimate=root)
        return {"rates": Param((COMPONENT, COLUMN), Positive(or_zero=True), stored=roots, fixable=True)}

    def inputs(self) -> Inputs:
        return Inputs(COUNTS)

    def hints(self) -> Hints:
        return Hints(lambda batch: np.sqrt(batch.x), init_smoothing=1e-3, standardised=lambda roots: 2 * np.abs(roots))

    def init(self, batch: Batch, n_components: int) -> Float[Array, "k d"]:
        return batch.column_means(batch.x, n_components) ** 0.5

    def log_prob(self, params: Float[Array, "k d"], batch: Batch) -> Float[Array, "k n"]:
        rates, x = jnp.asarray(params, float) ** 2, batch.seen(jnp.asarray(batch.x, float)).T
        log_prob = matmul(log(rates), x) - batch.over_columns(rates) - log_factorial(x).sum(axis=0)[None]
        return log_prob.astype(jnp.result_type(batch.x))

    def statistics(self, params: Float[Array, "k d"], batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Array]:
        return batch.counts(resp), matmul(resp, batch.seen(batch.x))

    def m_step(self, params: Float[Array, "k d"], stats: tuple[Array, Array]) -> Float[Array, "k d"]:
        """rate[k] = sum_n resp[k, n] x[n] / sum_n resp[k, n]. A component with no mass keeps its rate."""
        mass, total = stats
        return self.impose(root(divide(total, mass, params**2)))

    def moments(self, params: np.ndarray, conditions: Any) -> Moments:
        return Moments(params**2, params**2)

    def sample(self, params: np.ndarray, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return rng.poisson(params[labels] ** 2).astype(float)


def log_factorial(counts: Array) -> Array:
    """log(counts!). Small counts are looked up in a table, which is exact and the fastest."""
    small = take(_LOG_FACTORIALS.astype(counts.dtype), jnp.clip(counts, 0, len(_LOG_FACTORIALS) - 1).astype(np.int32))
    return lax.cond(
        counts.max() < len(_LOG_FACTORIALS),
        lambda: small,
        lambda: jnp.where(counts < len(_LOG_FACTORIALS), small, log_gamma(counts + 1)),
    )
