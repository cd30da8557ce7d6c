"""Forms in which to compute Gaussian log densities and moments. They agree to rounding and differ in speed.

A component is held as its mean m and a whitener U, with precision P = U'U: lower triangular, or the inverse standard
deviations for axis-aligned structures. Then log p(x) = log|U| - d log(2 pi) / 2 - |U (x - m)|^2 / 2.
"""

import math
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# An expanded quadratic loses epsilon R^2 for a component R standard deviations from the origin. These limits on R^2
# keep the log density within about 1e-10 in float64 and 1e-3 in float32.
FARTHEST = {np.dtype(np.float64): 1e6, np.dtype(np.float32): 5e3}


class GaussianParams(NamedTuple):
    means: Any  # k x d
    whiteners: Any  # k x d x d, or k x d when axis-aligned


class Moments(NamedTuple):
    """Sums of r, r (x - origin) and r (x - origin)(x - origin)'; only the last one's diagonal when axis-aligned."""

    origin: Any
    mass: Any
    first: Any
    second: Any


class Form(Protocol):
    def __init__(self, params: GaussianParams, dtype: Any) -> None: ...
    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]: ...
    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> Any: ...
    def moments(self, stats: Any) -> Moments: ...


def matmul(a: Any, b: Any) -> Array:
    """A product at full precision, also where the device's default for float32 is less."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def diagonal(matrices: Any) -> Any:
    """k x d from k x d x d. Values that are diagonals already pass through."""
    return (
        matrices if matrices.ndim == 2 else (matrices * np.eye(matrices.shape[-1], dtype=matrices.dtype)[None]).sum(2)
    )


def precision_diagonal(whiteners: Any) -> Any:
    return whiteners**2 if whiteners.ndim == 2 else (whiteners**2).sum(axis=1)


class Centred:
    """Each component measures the rows from its own mean. Always accurate, and the fastest for few wide components."""

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        means, whiteners = params
        self.aligned = whiteners.ndim == 2
        self.params, self.dtype = params, dtype
        # The mean to the data's precision, and what that leaves over.
        self.origin = means.astype(dtype)
        self.leftover = self._whiten(whiteners, (means - self.origin)[:, :, None]).astype(dtype)
        log_det = jnp.log(jnp.abs(diagonal(whiteners))).sum(axis=1)
        self.constant = log_det - means.shape[1] * math.log(2 * math.pi) / 2

    def _whiten(self, whiteners: Any, offsets: Float[Array, "k d n"]) -> Float[Array, "k d n"]:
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

    def moments(self, stats: Any) -> Moments:
        return Moments(self.origin, *stats)


class Expanded:
    """Two matrix products a block, on the features 1, z and the distinct products z_i z_j of z = x - origin.

    Log densities are natural parameters times features, and statistics are responsibilities times features. When a
    component lies too far from the common origin, both are computed in the centred form instead.
    """

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        means, whiteners = params
        d = means.shape[1]
        self.centred, self.dtype = Centred(params, dtype), dtype
        precisions = precision_diagonal(whiteners)
        self.origin = ((precisions * means).sum(axis=0) / precisions.sum(axis=0)).astype(dtype)
        self.offsets = means - self.origin[None]
        # 1 / U_jj^2 is a conditional variance; against P_jj it shows the cancellation within a thin component.
        reach = precisions * (self.offsets**2 + 1 / diagonal(whiteners) ** 2)
        self.safe = (reach**2).sum(axis=1).max() < FARTHEST[np.dtype(dtype)] ** 2
        self.i, self.j = (np.arange(d), np.arange(d)) if self.centred.aligned else np.triu_indices(d)

    def _features(self, z: Float[Array, "d n"]) -> Float[Array, "f n"]:
        ones = jnp.ones_like(z[:1])
        if self.centred.aligned:
            return jnp.concatenate([ones, z, z * z])
        z, (i, j) = jnp.concatenate([ones, z]), np.triu_indices(len(z) + 1)
        return _rows(z, i) * _rows(z, j)

    def _natural(self) -> Float[Array, "k f"]:
        whiteners = self.centred.params.whiteners
        if self.centred.aligned:
            linear, quadratic = whiteners**2 * self.offsets, -(whiteners**2) / 2
        else:
            precision = matmul(whiteners.mT, whiteners)
            linear = (precision * self.offsets[:, None]).sum(axis=2)
            quadratic = self._upper(precision) * np.where(self.i == self.j, -0.5, -1.0)[None]
        constant = self.centred.constant - (linear * self.offsets).sum(axis=1) / 2
        return jnp.concatenate([constant[:, None], linear, quadratic], axis=1)

    def _upper(self, matrices: Array) -> Array:
        return _rows(matrices.reshape(len(matrices), -1).T, self.i * matrices.shape[1] + self.j).T

    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]:
        natural, features = self._natural(), self._features(x.T - self.origin[:, None])
        rounded = natural.astype(self.dtype)
        lost = None
        if natural.dtype != rounded.dtype:
            # Rounding shifts all of a component's rows alike, which would add up over rows. Put that shift back.
            lost = ((natural - rounded) * self._features(self.offsets.T).T).sum(axis=1).astype(self.dtype)

        def expanded() -> Array:
            return matmul(rounded, features) if lost is None else matmul(rounded, features) + lost[:, None]

        return lax.cond(self.safe, expanded, lambda: self.centred.log_prob(x))

    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> Float[Array, "k f"]:
        features = self._features(x.T - self.origin[:, None])

        def centred() -> Array:
            mass, first, second = self.centred.statistics(x, resp)
            return jnp.concatenate([mass[:, None], first, second if self.centred.aligned else self._upper(second)], 1)

        return lax.cond(self.safe, lambda: matmul(resp, features.T), centred)

    def moments(self, stats: Float[Array, "k f"]) -> Moments:
        d = len(self.origin)
        second = stats[:, d + 1 :]
        if not self.centred.aligned:
            position = np.empty((d, d), np.int32)
            position[self.i, self.j] = position[self.j, self.i] = np.arange(len(self.i))
            second = _rows(second.T, position.ravel()).T.reshape(-1, d, d)
        origin = jnp.where(self.safe, self.origin[None], self.centred.origin)
        return Moments(origin, stats[:, 0], stats[:, 1 : d + 1], second)


class Tied:
    """One covariance for all components: whiten each row once and pool the scatter, so that K adds no d^2 work.

    With c = sum_k r_k m_k a row's expected centre, sum_k r_k (x - m_k)(x - m_k)' is (x - c)(x - c)' plus
    sum_kl r_k r_l (m_k - m_l)(m_k - m_l)' / 2. Neither part cancels, however far apart the means are.
    """

    def __init__(self, params: GaussianParams, dtype: Any) -> None:
        self.centred, self.dtype = Centred(params, dtype), dtype
        self.whitener = params.whiteners[0]

    def log_prob(self, x: Float[Array, "n d"]) -> Float[Array, "k n"]:
        origin = self.centred.origin[0]
        white = matmul(self.whitener.astype(self.dtype), x.T - origin[:, None])
        means = matmul(self.centred.params.means - origin[None], self.whitener.T).astype(self.dtype)
        return self.centred.constant.astype(self.dtype)[:, None] - ((white[None] - means[:, :, None]) ** 2).sum(1) / 2

    def statistics(self, x: Float[Array, "n d"], resp: Float[Array, "k n"]) -> tuple[Array, Array, Array]:
        weights = resp.sum(axis=0)
        shares = resp / jnp.where(weights > 0, weights, 1)[None]
        origins = self.centred.origin
        residuals = (x - origins[:1]) - matmul(shares.T, origins - origins[:1])
        return matmul(resp, shares.T), matmul(resp, residuals), matmul(residuals.T * weights[None], residuals)

    def moments(self, stats: Any) -> Moments:
        overlap, first, pooled = stats
        origins = self.centred.origin.astype(overlap.dtype)
        mass, apart = overlap.sum(axis=1), origins[None] - origins[:, None]
        first = first + (overlap[:, :, None] * apart).sum(axis=1)
        pairs = apart.reshape(-1, origins.shape[1])
        pooled = pooled + matmul(pairs.T * overlap.reshape(1, -1), pairs) / 2
        # Only the pooled scatter matters, so each component is given its share of it.
        shifts = first / jnp.where(mass > 0, mass, 1)[:, None]
        scatter = (pooled - matmul(first.T, shifts)) / mass.sum()
        return Moments(origins, mass, first, mass[:, None, None] * scatter[None] + first[:, :, None] * shifts[:, None])


def general(params: GaussianParams, dtype: Any) -> Form:
    """The faster of the forms that suit any structure."""
    k, d = params.means.shape
    return (Centred if params.whiteners.ndim == 3 and d > min(12 * k, 128) else Expanded)(params, dtype)


def _rows(matrix: Array, positions: np.ndarray) -> Array:
    return matrix.at[positions.astype(np.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)
