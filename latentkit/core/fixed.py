"""Arithmetic for estimates that are fixed. An array of fixed values has NaN where an entry is free."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit.core.numerics import AnyArray, divide, matmul


def count_fixed(*fixed: np.ndarray | None) -> int:
    """The number of entries that are not free."""
    return sum(int(np.count_nonzero(~np.isnan(values))) for values in fixed if values is not None)


def overwrite(values: AnyArray, fixed: AnyArray | None) -> AnyArray:
    """`values` with the fixed entries put in. That is the M-step wherever no entry's optimum depends on another."""
    return values if fixed is None else jnp.where(jnp.isnan(fixed), values, fixed)


def _row_totals(values: AnyArray) -> AnyArray:
    return values.sum(-1, keepdims=True)


def share_remainder(
    probabilities: AnyArray, fixed: AnyArray | None, total: Callable[[AnyArray], AnyArray] = _row_totals
) -> AnyArray:
    """The M-step for probabilities: the free ones keep their ratios, and share what the fixed ones leave."""
    if fixed is None:
        return probabilities
    free = jnp.where(jnp.isnan(fixed), probabilities, 0)
    free = jnp.where(total(free) > 0, free, jnp.isnan(fixed))
    return overwrite(divide(free, total(free), 0) * jnp.maximum(1 - total(jnp.nan_to_num(fixed)), 0), fixed)


def project(
    values: Float[Array, " p"], spread: Float[Array, "p p"], rows: Float[Array, "c p"], fixed: Float[Array, " c"]
) -> Float[Array, " p"]:
    """The point at which rows @ point equals `fixed`, and that is nearest to `values` under the covariance `spread`.

    If `values` maximises a quadratic whose inverse curvature is `spread`, it is the maximum under that constraint.
    """
    free = jnp.isnan(fixed)
    rows = jnp.where(free[:, None], 0, rows)
    pull = matmul(spread, rows.T)
    system = matmul(rows, pull)
    units = divide(1, jnp.sqrt(jnp.diagonal(system)), 0)
    system = system * jnp.outer(units, units) + jnp.diag(jnp.where(units == 0, 1, 1e-15))
    gaps = jnp.where(free, 0, jnp.nan_to_num(fixed) - matmul(rows, values))
    return values + matmul(pull, units * jnp.linalg.solve(system, units * gaps))
