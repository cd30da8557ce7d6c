"""The parts of a factor analyser's EM step that are needed only for missing cells and fixed estimates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentkit.core.numerics import AnyArray, matmul, small_inverses


class FactorPosterior(NamedTuple):
    """The posterior of the factors, given each row's observed cells."""

    scores: Float[Array, "k n q"]
    covariances: Float[Array, "q q k n"]
    log_det: Float[Array, "k n"]  # the log determinants of the inverse covariances


def posterior(
    loadings: AnyArray, noise: AnyArray, offsets: Float[Array, "k n d"], observed: Bool[Array, "n d"]
) -> FactorPosterior:
    """The precision is I + the sum of l l' / noise over the observed columns. `offsets` are zero in the others."""
    k, q, d = loadings.shape
    weighted = loadings / noise[:, None]
    terms = (weighted.swapaxes(0, 1)[:, None] * loadings.swapaxes(0, 1)[None]).reshape(-1, d)
    precisions = matmul(terms, observed.T.astype(float)).reshape(q, q, k, -1) + np.eye(q)[:, :, None, None]
    covariances, log_det = small_inverses(precisions)
    projections = matmul(weighted, offsets.mT).swapaxes(0, 1)
    return FactorPosterior((covariances * projections[None]).sum(axis=1).transpose(1, 2, 0), covariances, log_det)


def missing_sums(
    loadings: AnyArray,
    noise: AnyArray,
    regression: AnyArray,
    covariance_sums: Float[Array, "k q q d"],
    counts: Float[Array, "k d"],
) -> tuple[Array, Array, Array]:
    """What the uncertainty of the missing cells adds to the sums of z z', z e' and e^2 for complete rows.

    `covariance_sums` sums the factors' covariance V over the rows that lack each column, and `counts` counts those
    rows. With C the covariance of a row's missing cells and R the regression of z on a whole row, column j of R C is
    V l_j.
    """
    across = (covariance_sums * loadings[:, None]).sum(axis=2)
    scatter = matmul(across, regression.mT)
    cross = across - matmul(scatter, loadings)
    return scatter, cross, counts * noise - (cross * loadings).sum(axis=1)


def constrained(second: Float[Array, "k p p"], cross: Float[Array, "k p d"], free: Bool[Array, "k p d"]) -> Array:
    """For each column, the least-squares change in those of its mean and loadings that are free."""

    def one(second: Array, cross: Array, free: Array) -> Array:
        restricted = jnp.where(free[None] & free[:, None], second[:, :, None], np.eye(len(free))[:, :, None])
        inverses, _ = small_inverses(restricted)
        return (inverses * jnp.where(free, cross, 0)[None]).sum(axis=1)

    return jax.vmap(one)(second, cross, free)


def free_loadings(loadings: Float[np.ndarray, "q d"], fixed: np.ndarray) -> int:
    """The number of loadings that are not fixed, minus the number of rotations that leave the fixed ones unchanged."""
    q, free = len(loadings), np.isnan(fixed)
    generic = np.where(
        free, np.random.default_rng(0).standard_normal(fixed.shape), fixed / (np.abs(loadings).max(0) + 1e-300)
    )
    generators = [np.outer(a, b) - np.outer(b, a) for i, a in enumerate(np.eye(q)) for b in np.eye(q)[:i]]
    n_ruled_out = (
        np.linalg.matrix_rank([(generator @ generic)[~free] for generator in generators])
        if generators and not free.all()
        else 0
    )
    return int(free.sum() - len(generators) + n_ruled_out)
