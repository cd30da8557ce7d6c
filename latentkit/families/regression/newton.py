"""One Newton step per pass, for coefficients with no closed-form M-step. The engine shortens a step that overshoots."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Scalar

from latentkit.core.batch import Batch
from latentkit.core.numerics import AnyArray, divide, matmul
from latentkit.core.rules import Posterior
from latentkit.families.regression.design import Design


class Coefficients(NamedTuple):
    values: AnyArray  # ... x m x f
    # Their largest standard error at the last step, divided by their size. It does not enter the density.
    relative_error: AnyArray

    def shortened(self, old: "Coefficients", size: Scalar | float) -> "Coefficients":
        return self._replace(values=old.values + size * (self.values - old.values))

    def metric(self) -> "Coefficients":
        """The larger a coefficient has grown, the less a change in it matters."""
        return Coefficients(1 / (2 + jnp.abs(self.values)), jnp.zeros_like(self.relative_error))

    def undetermined(self) -> np.ndarray:
        """The components whose likelihood is flat, as it is when it keeps rising towards infinite coefficients."""
        return np.flatnonzero(np.reshape(self.relative_error, (np.size(self.relative_error), -1)).max(axis=1) > 2)


class Curvature(NamedTuple):
    mass: AnyArray
    gradient: AnyArray  # m x f
    information: AnyArray  # mf x mf: minus the Hessian


def inverse(information: Float[Array, "p p"], free: Bool[Array, " p"], min_damping: AnyArray) -> Float[Array, "p p"]:
    """The inverse over the `free` entries. Damping keeps the step finite, and does not move the optimum."""
    both, identity = free[:, None] & free[None], np.eye(len(free), dtype=information.dtype)
    damping = min_damping + 1e3 * jnp.finfo(information.dtype).eps * jnp.diagonal(information).max()
    root = lax.linalg.cholesky(jnp.where(both, information + damping * identity, identity), symmetrize_input=False)
    half = lax.linalg.triangular_solve(root, jnp.asarray(identity), left_side=True, lower=True)
    return jnp.where(both, matmul(half.T, half), 0)


def step(
    values: Float[Array, "m f"], stats: Curvature, free: Bool[Array, "m f"], design: Design, fixed: AnyArray
) -> Coefficients:
    """One Newton step, whose length is capped.

    With whitened features, a step's length is the typical change in a log rate or log odds, whatever the units.
    """
    covariance = inverse(stats.information, free.ravel(), 1e-13 * stats.mass + 1e-30)
    change = matmul(covariance, stats.gradient.ravel()).reshape(values.shape)
    if fixed is not None:
        change = design.constrained(change, 0 * fixed, covariance)
        covariance = jax.vmap(
            lambda column: design.constrained(column.reshape(values.shape), 0 * fixed, covariance).ravel()
        )(covariance)
    size = jnp.maximum(jnp.abs(values).max(), 5)
    change = change * jnp.minimum(divide(size, jnp.abs(change).max(), 1), 1)
    return Coefficients(values + change, jnp.sqrt(jnp.abs(jnp.diagonal(covariance)).max()) / size)


def log_softmax(logits: Float[Array, "m n"], batch: Batch) -> Float[Array, "m n"]:
    return logits - Posterior()(logits, batch).value[None]


def softmax_curvature(probabilities: Float[Array, "m n"], counts: Float[Array, "m n"], features: Array) -> Curvature:
    """The derivatives of sum(counts log probabilities) in the coefficients of every class but the first."""
    totals = counts.sum(axis=0, keepdims=True)
    m, f = len(probabilities) - 1, len(features)
    weighted = (probabilities[1:, None] * features[None]).reshape(m * f, -1)
    diagonal_blocks = (
        matmul(weighted * totals, features.T).reshape(m, f, 1, f) * np.eye(m, dtype=weighted.dtype)[:, None, :, None]
    )
    information = diagonal_blocks.reshape(m * f, m * f) - matmul(weighted * totals, weighted.T)
    return Curvature(totals.sum(), matmul(counts[1:] - totals * probabilities[1:], features.T), information)
