"""Probabilities held as their square roots.

Distance between roots is the Fisher metric, a zero stays exactly zero, and any real vector is valid once normalised. So
acceleration can extrapolate freely, and cannot throw a small probability so far down that EM never brings it back.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentkit.core.numerics import AnyArray, divide, log, root


def probabilities(roots: Any) -> Any:
    """Along the last axis, for NumPy or JAX arrays."""
    return roots**2 / (roots**2).sum(axis=-1, keepdims=True)


def log_probabilities(roots: Any) -> Array:
    return log(probabilities(jnp.asarray(roots, float)))


def from_counts(counts: Array, previous: Any) -> Array:
    """The M-step. Any probabilities are optimal where nothing was counted, so there the previous ones stay."""
    return root(divide(counts, counts.sum(axis=-1, keepdims=True), probabilities(previous)))


def roots_of(values: AnyArray) -> AnyArray:
    """The inverse of `probabilities`."""
    return root(values / values.sum(axis=-1, keepdims=True))


def draw(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A position from each row of probabilities."""
    ends = rows.cumsum(axis=1)
    return (ends <= rng.random((len(ends), 1)) * ends[:, -1:]).sum(axis=1)
