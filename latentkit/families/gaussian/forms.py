"""Forms in which to compute Gaussian log densities and moments. They agree to rounding and differ in speed.

A component is held as its mean m and a whitener U, with precision P = U'U: lower triangular, or the inverse standard
deviations for axis-aligned structures. Then log p(x) = log|U| - d log(2 pi) / 2 - |U (x - m)|^2 / 2.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.core.numerics import AnyArray, matmul, take
from latentkit.core.parameters import Stats

# An expanded quadratic loses epsilon R^2 for a component R standard deviations from the origin. These limits on R^2
# keep the log density within about 1e-10 in float64 and 1e-3 in float32.
FARTHEST = {np.dtype(np.float64): 1e6, np.dtype(np.float32): 5e3}


class GaussianParams(NamedTuple):
    means: AnyArray  # k x d
    whiteners: AnyArray  # k x d x d, or k x d when axis-aligned


class MomentSums(NamedTuple):
    """Sums of r, r (x - origin) and r (x - origin)(x - origin)'; only the last one's diagonal when axis-aligned."""

    origin: AnyArray
    mass: AnyArray
    first: AnyArray
    second: AnyArray


class Form(Protocol):
    def __init__(self, params: GaussianParams, dtype: Any) -> None: ...
    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]: ...
    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> Stats: ...
    def moments(self, stats: Stats) -> MomentSums: ...


def diagonal(matrices: AnyArray) -> AnyArray:
    """The diagonals (k x d) of matrices (k x d x d). Values that are diagonals already pass through."""
    if matrices.ndim == 2:
        return matrices
    return (matrices * np.eye(matrices.shape[-1], dtype=matrices.dtype)[None]).sum(2)


def inverted(triangles: np.ndarray) -> np.ndarray:
    # LU finds nothing to pivot in an upper triangle, so this is back-substitution and keeps its accuracy.
    return np.linalg.inv(triangles.mT).mT


def precision_diagonal(whiteners: AnyArray) -> AnyArray:
    return whiteners**2 if whiteners.ndim == 2 else (whiteners**2).sum(axis=1)


def log_constant(params: GaussianParams) -> Float[Array, " k"]:
    """Each component's log density at its mean."""
    return jnp.log(jnp.abs(diagonal(params.whiteners))).sum(axis=1) - params.means.shape[1] * math.log(2 * math.pi) / 2


class Centred:
    """Each component measures the rows from its own mean. Always accurate, and the fastest for few wide components."""

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        means, whiteners = params
        self.aligned = whiteners.ndim == 2
        self.params, self.dtype = params, dtype
        # The mean rounded to the data's dtype, and the whitened error of that rounding.
        self.origin = means.astype(dtype)
        self.leftover = self._whiten(whiteners, (means - self.origin)[:, :, None]).astype(dtype)
        self.constant = log_constant(params)

    def _whiten(self, whiteners: AnyArray, offsets: Float[Array, "k d n"]) -> Float[Array, "k d n"]:
        return whiteners[:, :, None] * offsets if self.aligned else matmul(whiteners, offsets)

    def _offsets(self, x: Float[Array, "n d"]) -> Float[Array, "k d n"]:
        return x.T[None] - self.origin[:, :, None]

    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]:
        white = self._whiten(self.params.whiteners.astype(self.dtype), self._offsets(x)) - self.leftover
        return self.constant.astype(self.dtype)[:, None] - (white**2).sum(axis=1) / 2

    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> tuple[Array, Array, Array]:
        offsets = self._offsets(x)
        weighted = offsets * resp[:, None]
        second = (weighted * offsets).sum(axis=2) if self.aligned else matmul(weighted, offsets.mT)
        return resp.sum(axis=1), weighted.sum(axis=2), second

    def moments(self, stats: Stats) -> MomentSums:
        return MomentSums(self.origin, *stats)


class Banded(Centred):
    """The centred form for hundreds of columns. It goes band by band and so skips a quarter of each product."""

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        super().__init__(params, dtype)
        d = params.means.shape[1]
        self.bands = [(0, d // 2), (d // 2, d)]  # more bands save more arithmetic, but no more time

    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]:
        offsets, whiteners = self._offsets(x), self.params.whiteners.astype(self.dtype)
        parts = (matmul(whiteners[:, a:b, :b], offsets[:, :b]) - self.leftover[:, a:b] for a, b in self.bands)
        return self.constant.astype(self.dtype)[:, None] - sum((white**2).sum(axis=1) for white in parts) / 2

    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> tuple[Array, Array, Stats]:
        offsets = self._offsets(x)
        second = [matmul(offsets[:, :b], (offsets[:, a:b] * resp[:, None]).mT) for a, b in self.bands]
        return resp.sum(axis=1), (offsets * resp[:, None]).sum(axis=2), second

    def moments(self, stats: Stats) -> MomentSums:
        mass, first, bands = stats
        d = first.shape[1]
        upper = jnp.concatenate([jnp.pad(band, ((0, 0), (0, d - band.shape[1]), (0, 0))) for band in bands], axis=2)
        return MomentSums(self.origin, mass, first, jnp.where(np.tri(d, dtype=bool)[None], upper.mT, upper))


class Expanded(ABC):
    """Two matrix products per block, on the features z and z_i z_j of z = x - origin.

    Log densities are natural parameters times features, and statistics are responsibilities times features. When a
    component lies too far from the common origin, both are computed in the centred form instead.
    """

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        means, self.whiteners = params
        self.centred = Centred(params, dtype)
        self.dtype, self.d = dtype, means.shape[1]
        precisions = precision_diagonal(self.whiteners)
        self.origin = ((precisions * means).sum(axis=0) / precisions.sum(axis=0)).astype(dtype)
        self.offsets = means - self.origin[None]
        # 1 / U_jj^2 is a conditional variance; against P_jj it shows the cancellation within a thin component.
        reach = precisions * (self.offsets**2 + 1 / diagonal(self.whiteners) ** 2)
        self.safe = (reach**2).sum(axis=1).max() < FARTHEST[np.dtype(dtype)] ** 2

    @abstractmethod
    def _features(self, z: Float[Array, "n d"]) -> Array:
        """The features, in whichever orientation makes the two products fastest."""

    @abstractmethod
    def _natural(self) -> tuple[Float[Array, "k d"], Float[Array, "k q"]]:
        """The coefficients of the linear and of the quadratic features."""

    @abstractmethod
    def _apply(self, natural: Float[Array, "k f"], features: Array) -> Float[Array, "k n"]: ...

    @abstractmethod
    def _sum(self, resp: Float[Array, "k n"], features: Array) -> Array: ...

    @abstractmethod
    def _pack(self, first: Array, second: Array) -> Array:
        """Moments, arranged as `_sum` gives them."""

    @abstractmethod
    def _unpack(self, sums: Array) -> tuple[Array, Array]: ...

    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]:
        linear, quadratic = self._natural()
        features = self._features(x - self.origin[None])
        natural = jnp.concatenate([linear, quadratic], axis=1)
        constant = self.centred.constant - (linear * self.offsets).sum(axis=1) / 2
        rounded = natural.astype(self.dtype)
        varying = lax.cond(self.safe, lambda: self._apply(rounded, features), lambda: self.centred.log_prob(x))
        if natural.dtype == rounded.dtype:
            return varying + jnp.where(self.safe, constant, 0)[:, None]
        # Rounding the parameters shifts all of a component's rows alike, which would add up over rows. Undo that.
        constant = constant + jnp.diagonal(self._apply(natural - rounded, self._features(self.offsets)))
        constant = jnp.where(self.safe, constant, 0)[:, None]
        return varying + constant.astype(self.dtype) + (constant - constant.astype(self.dtype)).astype(self.dtype)

    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> tuple[Array, Array]:
        features = self._features(x - self.origin[None])
        return resp.sum(axis=1), lax.cond(
            self.safe, lambda: self._sum(resp, features), lambda: self._pack(*self.centred.statistics(x, resp)[1:])
        )

    def moments(self, stats: Stats) -> MomentSums:
        mass, sums = stats
        return MomentSums(jnp.where(self.safe, self.origin[None], self.centred.origin), mass, *self._unpack(sums))


class ExpandedDiagonal(Expanded):
    def _features(self, z: Float[Array, "n d"]) -> Float[Array, "n f"]:
        return jnp.concatenate([z, z * z], axis=1)

    def _natural(self) -> tuple[Array, Array]:
        return self.whiteners**2 * self.offsets, -(self.whiteners**2) / 2

    def _apply(self, natural: Array, features: Array) -> Array:
        return matmul(natural, features.T)

    def _sum(self, resp: Array, features: Array) -> Float[Array, "k f"]:
        return matmul(resp, features)

    def _pack(self, first: Array, second: Array) -> Array:
        return jnp.concatenate([first, second], axis=1)

    def _unpack(self, sums: Array) -> tuple[Array, Array]:
        return sums[:, : self.d], sums[:, self.d :]


class ExpandedFull(Expanded):
    """The quadratic features are the upper triangle of z z', which halves the work."""

    def _features(self, z: Float[Array, "n d"]) -> Float[Array, "f n"]:
        i, j = np.triu_indices(self.d)
        rows = jnp.concatenate([z.T, jnp.ones((1, len(z)), z.dtype)])
        return take(rows, np.r_[: self.d, i]) * take(rows, np.r_[np.full(self.d, self.d), j])

    def _natural(self) -> tuple[Array, Array]:
        precision = matmul(self.whiteners.mT, self.whiteners)
        linear = (precision * self.offsets[:, None]).sum(axis=2)
        return linear, self._upper(precision * (np.eye(self.d)[None] / 2 - 1)).T

    def _upper(self, matrices: Float[Array, "k d d"]) -> Float[Array, "q k"]:
        i, j = np.triu_indices(self.d)
        return take(matrices.reshape(len(matrices), -1).T, i * self.d + j)

    def _apply(self, natural: Array, features: Array) -> Array:
        return matmul(natural, features)

    def _sum(self, resp: Array, features: Array) -> Float[Array, "f k"]:
        return matmul(features, resp.T)

    def _pack(self, first: Array, second: Array) -> Array:
        return jnp.concatenate([first.T, self._upper(second)])

    def _unpack(self, sums: Array) -> tuple[Array, Array]:
        i, j = np.triu_indices(self.d)
        position = np.empty((self.d, self.d), int)
        position[i, j] = position[j, i] = self.d + np.arange(len(i))
        return sums[: self.d].T, take(sums, position.ravel()).T.reshape(-1, self.d, self.d)


class Tied:
    """One covariance for all components: whiten each row once and pool the scatter, so that K adds no d^2 work.

    With c = sum_k r_k m_k a row's expected centre, sum_k r_k (x - m_k)(x - m_k)' is (x - c)(x - c)' plus
    sum_kl r_k r_l (m_k - m_l)(m_k - m_l)' / 2. Neither part cancels, however far apart the means are.
    """

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        self.centred, self.dtype = Centred(params, dtype), dtype
        self.whitener = params.whiteners[0]

    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]:
        origin = self.centred.origin[:1]
        means = matmul(self.centred.params.means - origin, self.whitener.T)
        standard = ExpandedDiagonal(GaussianParams(means, jnp.ones_like(means)), self.dtype)
        log_det = jnp.log(jnp.abs(jnp.diagonal(self.whitener))).sum().astype(self.dtype)
        return standard.log_prob(matmul(x - origin, self.whitener.T.astype(self.dtype))) + log_det

    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> tuple[Array, Array, Array]:
        weights = resp.sum(axis=0, keepdims=True)
        shares = resp / jnp.where(weights > 0, weights, 1)
        origins = self.centred.origin.T
        residuals = (x.T - origins[:, :1]) - matmul(origins - origins[:, :1], shares)
        return matmul(resp, shares.T), matmul(resp, residuals.T), matmul(residuals * weights, residuals.T)

    def moments(self, stats: Stats) -> MomentSums:
        overlap, first, pooled = stats
        origins = self.centred.origin.astype(overlap.dtype)
        mass = overlap.sum(axis=1)
        differences = origins[None] - origins[:, None]
        first = first + (overlap[:, :, None] * differences).sum(axis=1)
        pairs = differences.reshape(-1, origins.shape[1])
        pooled = pooled + matmul(pairs.T * overlap.reshape(1, -1), pairs) / 2
        # Only the pooled scatter matters, so each component is given its share of it.
        shifts = first / jnp.where(mass > 0, mass, 1)[:, None]
        scatter = (pooled - matmul(first.T, shifts)) / mass.sum()
        return MomentSums(
            origins, mass, first, mass[:, None, None] * scatter[None] + first[:, :, None] * shifts[:, None]
        )


def general(params: GaussianParams, dtype: Any) -> Form:
    """The faster of the forms that suit any structure."""
    k, d = params.means.shape
    if params.whiteners.ndim == 2:
        return ExpandedDiagonal(params, dtype)
    if d > 256:
        return Banded(params, dtype)
    if d > min(12 * k, 128):
        return Centred(params, dtype)
    return ExpandedFull(params, dtype)
