"""A distribution whose M-step is a function of its mean sufficient statistics."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit._util.checks import listed
from latentkit.core.batch import Batch
from latentkit.core.constraints import as_constraint
from latentkit.core.module import replace, title
from latentkit.core.numerics import divide, matmul
from latentkit.core.parameters import COMPONENT, Param, Params
from latentkit.core.records import Context
from latentkit.data.summary import SAMPLE
from latentkit.families.distribution.adapter import Adapter, copies


class ClosedForm(Adapter):
    # The standard deviation of one row's influence on each parameter.
    spreads: Params = eqx.field(default=None, init=False, repr=False)
    rank: int | None = eqx.field(default=None, init=False, repr=False)  # the free parameters of a component

    def parameters(self) -> dict[str, Param]:
        constraints = self.distribution.constraints.items()
        return {name: Param((COMPONENT, ...), as_constraint(name, given)) for name, given in constraints}

    def values(self, params: Params, xp: Any) -> Params:
        return params

    def _statistics(self, x: Float[Array, "n d"]) -> Any:
        """The sufficient statistics of each row, with the row as the last axis."""
        return jax.tree.map(lambda leaf: leaf.astype(float), jax.vmap(self.distribution.statistics, 1, -1)(x.T))

    def _from_mean(self, mean: Any) -> Params:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), self.distribution.from_mean(mean))

    def _influence(self, x: Float[Array, "n d"]) -> tuple[Params, Params]:
        """The fit to the rows, and each row's influence on it."""
        statistics = self._statistics(x)
        mean = jax.tree.map(lambda leaf: leaf.mean(axis=-1), statistics)
        params, linear = jax.linearize(self._from_mean, mean)
        return params, jax.vmap(linear, -1)(
            jax.tree.map(lambda leaf, centre: leaf - centre[..., None], statistics, mean)
        )

    def prepare(self, context: Context) -> Self:
        """Count the free parameters: the directions in which rows can move the fit, whatever constraints it keeps.

        If the sample is too small or too sparse to show them all, every entry is counted, except those that a simplex
        or a symmetric matrix makes redundant.
        """
        if (summary := context.summary) is None:
            return self
        rows = Batch.of(summary.sample)
        params, influences = self.on_rows(ClosedForm._influence, rows)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
            for leaf in jax.tree.leaves(self.on_rows(ClosedForm._statistics, rows)):
                if len(wrong := np.nonzero(~np.isfinite(leaf))[-1]):
                    row = wrong[0]
                    raise ValueError(
                        f"{title(self)}.statistics is not finite for the row ({listed(rows.x[row].tolist(), 6)}). "
                        "Leave out the rows that the distribution cannot give."
                    )
        influences = jax.tree.map(lambda leaf: np.where(np.isfinite(leaf), leaf, 0), influences)
        spreads = jax.tree.map(lambda leaf: np.where(leaf.any(axis=0), leaf.std(axis=0), np.inf), influences)
        scaled = [
            (a / b).reshape(SAMPLE, -1) for a, b in zip(*map(jax.tree.leaves, (influences, spreads)), strict=True)
        ]
        rank = int(np.linalg.matrix_rank(np.hstack(scaled), rtol=1e-6))
        all_moved = all(np.count_nonzero(each, axis=0).min() > 0 for each in scaled)
        reliable = all_moved and 2 * rank < summary.distinct_rows(2 * rank + 1)
        counted = rank if reliable else max(rank, sum(map(_free_numbers, jax.tree.leaves(params))))
        return replace(self, spreads=spreads, rank=self.distribution.n_params(params) or counted)

    def init(self, batch: Batch, n_components: int) -> Params:
        return copies(self.on_rows(ClosedForm._influence, batch)[0], n_components)

    def statistics(self, params: Params, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Any]:
        def total(leaf: Array) -> Array:
            return matmul(resp.astype(float), leaf.reshape(-1, len(batch.x)).T).reshape(len(resp), *leaf.shape[:-1])

        return resp.sum(axis=1), jax.tree.map(total, self._statistics(jnp.asarray(batch.x, float)))

    def m_step(self, params: Params, stats: tuple[Array, Any]) -> Params:
        def one(old: Params, mass: Scalar, totals: Any) -> Params:
            new = self._from_mean(jax.tree.map(lambda total: divide(total, mass, 1), totals))
            return jax.tree.map(lambda a, b: jnp.where(mass > 0, a, b), new, old)

        return jax.vmap(one)(params, *stats)

    def metric(self, params: Params) -> Params:
        if self.spreads is None:
            return super().metric(params)
        return jax.tree.map(
            lambda leaf, spread: jnp.broadcast_to(1 / spread + 1e-300, leaf.shape), params, self.spreads
        )

    def n_params(self, params: Params) -> int | None:
        return None if self.rank is None else self.rank * len(jax.tree.leaves(params)[0])


def _free_numbers(values: np.ndarray) -> int:
    if values.ndim and values.shape[-1] > 1 and np.allclose(values.sum(axis=-1), 1, rtol=1e-9, atol=0):
        return values.size - values.size // values.shape[-1]
    symmetric = values.ndim == 2 and values.shape == values.T.shape and np.allclose(values, values.T, rtol=1e-9, atol=0)
    return math.comb(len(values) + 1, 2) if symmetric else values.size
