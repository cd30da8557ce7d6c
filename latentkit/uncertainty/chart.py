"""The directions in which the parameters are free to move, found from the M-step alone.

Whatever the statistics, an M-step gives parameters that obey every constraint. So near an optimum, the M-step of the
statistics plus a change is a chart of the model: its derivative spans the free directions, and its second derivative
is the curvature of the constraints.

An M-step may rely on how its statistics agree with one another, as when it divides counts by a total that it summed
apart from them. A change breaks that, so the result is put back on the constraints that the model declares.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from latentkit._compile.rewriting import with_bounded_loops
from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit.core.composite import normalised
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Stats
from latentkit.engine.problem import Problem

MOST_VALUES = 8192  # the most values in the parameters


def _m_step(setup: Packed, x: AnyArray, stats: Stats, change: AnyArray) -> jax.Array:
    model, _, layout = setup.unpack()
    flat, unravel = ravel_pytree(stats)
    return layout.ravel(normalised(model, model.m_step(layout.unravel(x), unravel(flat + change))), jnp)


def _jacobian(setup: Packed, x: AnyArray, stats: Stats, sizes: AnyArray) -> tuple[jax.Array, jax.Array]:
    model, _, layout = setup.unpack()
    slopes = jax.jacfwd(lambda change: _m_step(setup, x, stats, sizes * change))(jnp.zeros_like(sizes))
    return slopes, layout.ravel(model.metric(layout.unravel(x)), jnp)


def _constraint_hessian(setup: Packed, x: AnyArray, stats: Stats, changes: AnyArray, normal: AnyArray) -> jax.Array:
    def height(point: jax.Array) -> jax.Array:
        new = with_bounded_loops(lambda change: _m_step(setup, x, stats, change), changes @ point)
        return jnp.where(normal == 0, 0, new) @ normal

    return jax.hessian(height)(jnp.zeros(changes.shape[1]))


def _flat(stats: Stats) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(stats)]).astype(float)


class Chart(NamedTuple):
    problem: Problem
    x: np.ndarray
    stats: Stats
    tangents: np.ndarray  # values by directions; orthonormal once multiplied by the `units`
    changes: np.ndarray  # the change in the statistics that gives each tangent
    units: np.ndarray
    idle: np.ndarray  # the values that do not enter the objective

    @classmethod
    def at(cls, problem: Problem, x: np.ndarray) -> "Chart":
        if len(x) > MOST_VALUES:
            raise ValueError(
                f"The parameters hold {len(x):,} values, past the limit of {MOST_VALUES:,}. Use bootstrap."
            )
        stats = jax.tree.map(lambda leaf: np.asarray(leaf, float), problem.at(x)[0])
        flat = _flat(stats)
        sizes = np.abs(flat)
        metric = np.asarray(compiled(_jacobian, True)(problem.setup, x, stats, sizes)[1])
        # A statistic that is centred is 0 here, so its size is judged by how it varies nearby.
        steps = np.where((metric == 1).all() | (metric == 0), np.abs(x), 1 / np.where(metric == 0, 1, metric))
        for draw in np.random.default_rng(0).standard_normal((3, len(x))):
            moved = _flat(problem.at(x + 1e-4 * np.nan_to_num(steps, posinf=0) * draw * (x != 0))[0])
            sizes = np.fmax(sizes, np.abs(moved - flat) * 1e4)
        slopes = np.asarray(compiled(_jacobian, True)(problem.setup, x, stats, sizes)[0])
        slopes = np.where(np.isfinite(slopes), slopes, 0)  # such as the slope of a square root at 0, which stays 0
        reach = np.linalg.norm(slopes, axis=1)
        units = 1 / np.where(reach > 0, reach, np.inf) if (metric == 1).all() else np.nan_to_num(metric, posinf=0)
        _, values, axes = np.linalg.svd(units[:, None] * slopes, full_matrices=False)
        free = values > 1e-9 * min(values[0], 1e3)
        mix = axes[free].T / values[free]
        return cls(problem, x, stats, slopes @ mix * (units > 0)[:, None], sizes[:, None] * mix, units, metric == 0)

    def constraint_hessian(self, gradient: np.ndarray) -> np.ndarray:
        """The constraints' term of the Hessian: the part of the gradient normal to them, times their curvature."""
        normal = gradient * (self.units > 0) - self.units**2 * (self.tangents @ (gradient @ self.tangents))
        normal = np.where(self.tangents.any(axis=1), normal, 0)
        return np.asarray(
            compiled(_constraint_hessian, True)(self.problem.setup, self.x, self.stats, self.changes, normal)
        )
