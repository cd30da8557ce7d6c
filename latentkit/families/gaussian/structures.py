"""The 14 covariance structures (Celeux and Govaert, 1995), as one procedure.

Covariance k is volume_k D_k A_k D_k' with |A_k| = 1. A code's letters say whether volume, shape A and orientation D
are Equal, Variable or the Identity. With S_k a component's scatter over its mass and s_k its share of the rows, the
M-step minimises sum_k s_k (log|C_k| + tr S_k C_k^-1) over the covariances C_k: choose the axes, then alternate

    shape  = unit(S_k), or unit(sum_k s_k S_k / volume_k) when equal,    unit(M) = M / |M|^(1/d)
    volume = tr(S_k shape^-1) / d, or its mean by s_k when equal.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.core.module import Node
from latentkit.core.numerics import AnyArray, matmul
from latentkit.families.gaussian.forms import diagonal

COVARIANCES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}

Matrices = Float[Array, "k d d"]
PerComponent = Float[Array, " k"]
Flag = bool | AnyArray  # a Python boolean, or a boolean array of shape ()


class Structure(Node):
    """A structure's code as flags. Python booleans compile only their own case; with arrays, one program serves all."""

    own_volume: Flag
    own_shape: Flag
    own_axes: Flag
    spherical: Flag
    aligned: bool

    @classmethod
    def of(cls, code: str) -> "Structure":
        volume, shape, axes = ALIASES.get(code, code)
        return cls(volume == "V", shape == "V", axes == "V", shape == "I", axes == "I")

    def shared(self) -> "Structure":
        """The same structure with its flags as arrays."""
        flags = self.own_volume, self.own_shape, self.own_axes, self.spherical
        return Structure(*map(np.array, flags), aligned=self.aligned)

    def n_params(self, k: int, d: int) -> int:
        shape = 0 if self.spherical else (d - 1) * (k if self.own_shape else 1)
        axes = 0 if self.aligned else d * (d - 1) // 2 * (k if self.own_axes else 1)
        return (k if self.own_volume else 1) + shape + axes

    def least_rows(self, d: int) -> int:
        """The number of rows that a component needs to estimate its own part of the covariance."""
        if d > 1 and not self.aligned and (self.own_axes or self.own_shape):
            return d + 1
        return min(d + 1, 3) if self.own_volume or (self.own_shape and d > 1) else 1

    def covariances(self, scatter: Array, shares: PerComponent, previous: Array) -> Array:
        """The M-step. `previous` holds the last whiteners; `scatter` is diagonals alone when the axes are fixed."""
        solver = _Solver(self, scatter, shares, previous)
        if self.aligned:
            return solver.on_fixed_axes(scatter)
        return _branch(
            self.own_shape == self.own_axes,
            solver.whole_matrices,
            lambda: _branch(self.own_axes, solver.own_axes, solver.common_axes),
        )


class _Solver:
    def __init__(self, structure: Structure, scatter: Array, shares: PerComponent, previous: Array) -> None:
        self.structure, self.scatter, self.shares, self.previous = structure, scatter, shares, previous
        self.k, self.d = scatter.shape[:2]
        # Inner iterations begin at the last answer, so they cannot do worse than it, and two per M-step are enough.
        # Equal covariances, as at a start, are a cold start instead: then iterate to convergence.
        self.cold = (previous == previous[:1]).all()
        self.volumes = jnp.exp(-2 * jnp.log(jnp.abs(diagonal(previous))).mean(axis=1))
        # Volumes of their own and a common shape depend on each other. `^ True` negates booleans and arrays alike.
        self.coupled = structure.own_volume & (structure.own_shape ^ True) & (structure.spherical ^ True)

    def _pool(self, values: Array, weights: PerComponent) -> Array:
        return (values * jnp.expand_dims(weights, range(1, values.ndim))).sum(axis=0, keepdims=True)

    def _shapes(self, scatter: Array, volumes: PerComponent) -> Array:
        return _pick(self.structure.own_shape, scatter, self._pool(scatter, self.shares / volumes))

    def _volumes(self, traces: PerComponent) -> PerComponent:
        volumes = traces / self.d
        return jnp.broadcast_to(_pick(self.structure.own_volume, volumes, self._pool(volumes, self.shares)), (self.k,))

    def _on_diagonals(
        self, spreads: Float[Array, "k d"], volumes: PerComponent
    ) -> tuple[PerComponent, Float[Array, "k d"]]:
        shapes = _pick(self.structure.spherical, jnp.ones_like(spreads), self._shapes(spreads, volumes))
        shapes = shapes * jnp.exp(-jnp.log(shapes).mean(axis=1, keepdims=True))
        volumes = self._volumes((spreads / shapes).sum(axis=1))
        return volumes, volumes[:, None] * shapes

    def _iterate(self, step: Callable[..., tuple[Array, ...]], needed: Flag, *carry: Array) -> tuple[Array, ...]:
        """Repeat `step` on (volumes, *carry). After each one, the loss is the mean log volume plus a constant."""
        if needed is False:
            return step(self.volumes, *carry)
        max_iterations = int(np.clip(2e7 / (self.k * self.d**3), 20, 1000))
        limit = jnp.where(needed, jnp.where(self.cold, max_iterations, 2), 1)

        def body(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count, _, *old = state
            new = step(*old)
            gain = jnp.sum(self.shares * jnp.log(old[0] / new[0]))
            return count + 1, (count + 1 < limit) & ((count == 0) | (gain > 1e-15)), *new

        return lax.while_loop(lambda state: state[1], body, (0, True, self.volumes, *carry))[2:]

    def on_fixed_axes(self, spreads: Float[Array, "k d"]) -> Float[Array, "k d"]:
        return self._iterate(lambda volumes, _: self._on_diagonals(spreads, volumes), self.coupled, spreads)[1]

    def whole_matrices(self) -> Matrices:
        """Shape and orientation both equal or both variable. No eigenvalues are needed, so units do not matter."""
        own_volume, own_shape = self.structure.own_volume, self.structure.own_shape
        if isinstance(own_volume, bool) and own_volume == own_shape:  # the volumes cancel
            return jnp.broadcast_to(
                _pick(own_shape, self.scatter, self._pool(self.scatter, self.shares)), self.scatter.shape
            )

        def step(volumes: PerComponent, _: Matrices) -> tuple[PerComponent, Matrices]:
            shapes = jnp.broadcast_to(self._shapes(self.scatter, volumes), self.scatter.shape)
            inverse_root = whiten(shapes)
            scale = jnp.exp(2 * jnp.log(diagonal(inverse_root)).mean(axis=1))
            volumes = self._volumes((matmul(inverse_root, self.scatter) * inverse_root).sum(axis=(1, 2)) / scale)
            return volumes, (volumes * scale)[:, None, None] * shapes

        return self._iterate(step, self.coupled, self.scatter)[1]

    def own_axes(self) -> Matrices:
        """Each component takes its scatter's eigenvectors, and the sorted eigenvalues share a shape."""
        axes = lax.linalg.eigh(self.scatter, symmetrize_input=False)[0]
        spreads = (matmul(self.scatter, axes) * axes).sum(axis=1)  # keeps small eigenvalues better than eigh does
        return matmul(axes * self.on_fixed_axes(spreads)[:, None], axes.mT)

    def common_axes(self) -> Matrices:
        """Sweeps of plane rotations, each exact for its pair of axes, which unequal units do not slow down."""
        partners = _round_robin(self.d)
        sign = np.sign(partners - np.arange(self.d)).astype(float)

        def step(volumes: PerComponent, variances: Array, axes: Array, rotated: Matrices) -> tuple[Array, ...]:
            weights = self.shares[:, None] / variances

            def rotate(index: Any, carry: tuple[Array, Matrices]) -> tuple[Array, Matrices]:
                axes, rotated = carry
                partner, side = jnp.asarray(partners)[index], jnp.asarray(sign)[index]
                swap = (partner[:, None] == np.arange(self.d)[None]).astype(rotated.dtype)

                def other(values: Array, axis: int) -> Array:
                    return jnp.take(values, partner, axis=axis, mode="clip")

                # In the angle t of a pair, the loss is p cos 2t + q sin 2t plus a constant.
                contrast, spreads = weights - other(weights, 1), diagonal(rotated)
                p = (contrast * (spreads - other(spreads, 1))).sum(axis=0) / 2
                q = (contrast * (rotated * swap[None]).sum(axis=2)).sum(axis=0)
                angle = jnp.where((p == 0) & (q == 0), 0, side * jnp.arctan2(-side * q, -p) / 2)
                cos, sin = jnp.cos(angle), jnp.sin(angle)
                rotated = rotated * cos[None, None] + other(rotated, 2) * sin[None, None]
                rotated = rotated * cos[None, :, None] + other(rotated, 1) * sin[None, :, None]
                return axes * cos[None] + other(axes, 1) * sin[None], rotated

            axes, rotated = lax.fori_loop(0, len(partners), rotate, (axes, rotated))
            return *self._on_diagonals(diagonal(rotated), volumes), axes, rotated

        # The last covariances have common eigenvectors; a blend with uneven weights has them too, and no ties.
        precisions = matmul(self.previous.mT, self.previous)
        blend = self._pool(precisions, self.shares * self.volumes * np.sqrt(np.arange(2.0, self.k + 2)))
        axes = lax.linalg.eigh(jnp.where(self.cold, self._pool(self.scatter, self.shares), blend))[0]
        rotated = matmul(axes.mT, matmul(self.scatter, axes))
        _, variances = self._on_diagonals(diagonal(rotated), self.volumes)
        _, variances, axes, _ = self._iterate(step, True, variances, axes[0], rotated)
        return matmul(axes[None] * variances[:, None], axes.T[None])


def whiten(covariances: Array) -> Array:
    """U with U'U the inverse of each covariance; NaN where one is not positive definite."""
    if covariances.ndim == 2:
        return lax.rsqrt(covariances)
    roots = lax.linalg.cholesky(covariances, symmetrize_input=False)
    identity = jnp.broadcast_to(np.eye(roots.shape[-1], dtype=roots.dtype), roots.shape)
    return lax.linalg.triangular_solve(roots, identity, left_side=True, lower=True)


def _round_robin(d: int) -> np.ndarray:
    """Rounds x d partners in which every two axes meet once. An axis that sits a round out is its own partner."""
    rounds = d - 1 + d % 2
    partners = (2 * np.arange(rounds)[:, None] - np.arange(rounds)[None]) % rounds
    if d % 2 == 0:
        partners = np.c_[np.where(partners == np.arange(rounds), rounds, partners), np.arange(rounds)]
    return partners.astype(np.int32)


def _pick(flag: Flag, chosen: Array, otherwise: Array) -> Array:
    if isinstance(flag, bool):
        return chosen if flag else otherwise
    return jnp.where(flag, chosen, otherwise)


def _branch(flag: Flag, chosen: Callable[[], Array], otherwise: Callable[[], Array]) -> Array:
    if isinstance(flag, bool):
        return chosen() if flag else otherwise()
    return lax.cond(flag, chosen, otherwise)
