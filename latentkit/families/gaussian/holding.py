"""The constraint on normal covariances, and means and covariances that are fixed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit.core.constraints import Constraint
from latentkit.core.fixed import count_fixed, overwrite, project
from latentkit.core.numerics import AnyArray, matmul
from latentkit.families.gaussian import requirements
from latentkit.families.gaussian.forms import GaussianParams, inverted
from latentkit.families.gaussian.structures import Structure


@dataclass(frozen=True, eq=False)
class Structured(Constraint):
    """Covariances with one of the 14 structures. Factorising them shows whether they are positive definite."""

    structure: Structure
    symmetric = True

    def n_free(self, shape: tuple[int, ...], fixed: np.ndarray | None) -> int:
        count = self.structure.n_params(math.prod(shape[:-2]), shape[-1])
        if fixed is None:
            return count
        entries = np.diagonal(fixed, axis1=-2, axis2=-1) if self.structure.aligned else fixed
        return count - round(count * count_fixed(entries) / entries.size)


def as_params(fixed: Mapping[str, Any], structure: Structure) -> GaussianParams:
    """The fixed means and whiteners. Each is None if all of its entries are free."""
    covariances = fixed.get("covariances")
    return GaussianParams(fixed.get("means"), None if covariances is None else _whiteners(covariances, structure))


def _whiteners(covariances: np.ndarray, structure: Structure) -> np.ndarray:
    """The whiteners of fixed covariances. A covariance may stay free only if it shares nothing with a fixed one."""
    k, d, _ = covariances.shape
    free = np.isnan(covariances)
    if structure.aligned:
        if np.nan_to_num(covariances * (1 - np.eye(d))).any():
            raise ValueError("The fixed covariances must be diagonal, as the model's structure is.")
        free = np.diagonal(free, axis1=1, axis2=2)
    free = free.reshape(k, -1)
    whole: AnyArray = ~free.any(axis=1)
    by_entry = structure.aligned and structure.own_volume and structure.own_shape
    nothing_shared = structure.n_params(k, d) == k * structure.n_params(1, d)
    if not (by_entry or whole.all() or (nothing_shared and (whole | free.all(axis=1)).all())):
        raise ValueError(
            "Under this structure, covariances can be fixed only as whole matrices"
            + ("." if nothing_shared else ", and all at once, since the components share them.")
        )
    filled = np.where(np.isnan(covariances), np.eye(d), covariances)
    if not by_entry and not requirements.conforms(structure, filled[whole]):
        raise ValueError("The fixed covariances do not have the model's structure.")
    if structure.aligned:
        return np.where(free, np.nan, requirements.variances(filled) ** -0.5)
    return np.where(whole[:, None, None], inverted(requirements.roots(filled)), np.nan)


def covariances_of(whiteners: AnyArray) -> Float[Array, "k d d"]:
    identity = np.eye(whiteners.shape[1])[None]
    if whiteners.ndim == 2:
        return identity / whiteners[:, None] ** 2
    roots = jnp.linalg.inv(whiteners)
    return matmul(roots, roots.mT)


def best_means(means: Float[Array, "k d"], whiteners: AnyArray, fixed: AnyArray) -> Float[Array, "k d"]:
    """The likeliest means, given the covariances. Free coordinates move by their regression on the fixed ones."""
    if whiteners.ndim == 3:
        means = jax.vmap(project, (0, 0, None, 0))(means, covariances_of(whiteners), jnp.eye(means.shape[1]), fixed)
    return overwrite(means, fixed)
