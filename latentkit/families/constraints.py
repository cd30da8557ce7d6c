"""Constraints on parameters, each as a smooth map from a vector of free numbers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Constraint(NamedTuple):
    """Both maps take `xp`, NumPy or jax.numpy, and work on one component's parameter."""

    constrain: Callable[[Any, Any, tuple[int, ...]], Any]  # from the free vector, to that shape
    free: Callable[[Any, Any], Any]  # not finite for a value that breaks the constraint
    longest_step: float = 2.0  # in the free numbers, which are logs unless they are the values themselves


def _simplex(xp: Any, free: Any, shape: tuple[int, ...]) -> Any:
    logits = xp.concatenate([xp.zeros((*shape[:-1], 1)), free.reshape(*shape[:-1], shape[-1] - 1)], axis=-1)
    odds = xp.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def _log_odds(xp: Any, values: Any) -> Any:
    sums_to_one = xp.abs(values.sum(axis=-1, keepdims=True) - 1) < 1e-3
    return xp.where(sums_to_one, xp.log(values[..., 1:]) - xp.log(values[..., :1]), np.nan).ravel()


def _from_root(xp: Any, free: Any, shape: tuple[int, ...]) -> Any:
    """diag(s) L L' diag(s), with ones on the diagonal of L, so that no free number has units."""
    d, positions = shape[0], np.zeros(shape, int)
    positions[np.tril_indices(d, -1)] = np.arange(d, len(free))
    root = xp.exp(free[:d])[:, None] * (free[positions] * np.tri(d, k=-1) + np.eye(d))
    return root @ root.T


def _to_root(xp: Any, matrix: Any) -> Any:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"A positive definite parameter must be a square matrix, got shape {matrix.shape}.")
    if xp is np and not (np.allclose(matrix, matrix.T) and np.linalg.eigvalsh(matrix)[0] > 0):
        return np.full(math.comb(len(matrix) + 1, 2), np.nan)
    root = xp.linalg.cholesky(matrix)
    scales = xp.diagonal(root)
    return xp.concatenate([xp.log(scales), (root / scales[:, None])[np.tril_indices(len(matrix), -1)]])


CONSTRAINTS = {
    "real": Constraint(lambda xp, free, shape: free.reshape(shape), lambda xp, values: values.ravel(), jnp.inf),
    "positive": Constraint(lambda xp, free, shape: xp.exp(free).reshape(shape), lambda xp, v: xp.log(v).ravel()),
    "unit": Constraint(
        lambda xp, free, shape: xp.exp(-xp.logaddexp(0, -free)).reshape(shape),
        lambda xp, values: (xp.log(values) - xp.log1p(-values)).ravel(),
    ),
    "simplex": Constraint(_simplex, _log_odds),
    "positive definite": Constraint(_from_root, _to_root),
}
