"""Arithmetic that models share, in the forms that compile to fast and safe code."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

NEVER = -1e30  # stands for the log of zero where an infinity would turn a product or a difference into NaN
AnyArray = Any  # of NumPy or of JAX, for code that serves both


def namespace(values: AnyArray) -> Any:
    """NumPy for its own arrays, so that work outside compiled code compiles nothing, and otherwise `jax.numpy`."""
    return np if isinstance(values, np.ndarray | np.generic) else jnp


def matmul(a: Any, b: Any) -> Array:
    """A product at full precision, also where the device's default for float32 is less."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def take(values: Any, rows: Any) -> Array:
    """`values[rows]`, for rows that are known to exist."""
    return jnp.asarray(values).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def divide(top: Any, bottom: Any, fallback: Any) -> Array:
    """top / bottom, and `fallback` where bottom is 0."""
    return jnp.where(bottom == 0, fallback, top / jnp.where(bottom == 0, 1, bottom))


def root(values: AnyArray) -> AnyArray:
    """The square root, with the derivative 0 at zero, where a probability or a rate stays."""
    if namespace(values) is np:
        return np.sqrt(values)
    return jnp.where(values == 0, 0, jnp.sqrt(jnp.where(values == 0, 1, values)))


def possible(log_prob: AnyArray) -> AnyArray:
    """Whether a log probability stands for more than zero."""
    return log_prob > NEVER / 2


def narrow_log(values: Array) -> Array:
    """log(values) for values within float32's range.

    XLA vectorises float32 `log` and float64 `exp`, but not float64 `log`, which would cost more than the rest of a
    small E-step. So take the float32 answer and add the series for what is left, which is exact to rounding.
    """
    if values.dtype != jnp.float64:
        return jnp.log(values)
    rough = lax.stop_gradient(jnp.log(values.astype(jnp.float32)).astype(values.dtype))
    rest = values * jnp.exp(-rough) - 1
    return rough + rest * (1 - rest / 2)


@jax.custom_jvp
def log(values: Array) -> Array:
    """The same for any finite values that are not negative. The log of zero is NEVER."""
    if values.dtype != jnp.float64:
        return jnp.maximum(jnp.log(values), NEVER)
    bits = lax.bitcast_convert_type(values, np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa m between the root of a half and the root of two
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    z = (mantissa - 1) / (mantissa + 1)
    series = jnp.zeros_like(z)
    for power in range(19, 0, -2):  # log m = 2 artanh z
        series = series * (z * z) + 2 / power
    return jnp.where(values > 0, exponent.astype(np.int32) * math.log(2) + z * series, values + NEVER)


@log.defjvp
def _log_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log(primals[0]), divide(tangents[0], primals[0], 0)


def log_gamma(values: Array) -> Array:
    """For positive values, by Stirling's series. Small ones are first raised by 8, with Gamma(x + 1) = x Gamma(x)."""
    small = values < 8
    large, factors = jnp.where(small, values + 8, values), math.prod(values + i for i in range(8))
    series = jnp.zeros_like(values)
    for coefficient in (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = series / large**2 + coefficient
    stirling = (large - 0.5) * log(large) - large + math.log(2 * math.pi) / 2 + series / large
    return stirling - log(jnp.where(small, factors, 1))


def small_inverses(matrices: Array) -> tuple[Array, Array]:
    """The inverses and log determinants of many small positive definite matrices, which lie along the last axes.

    The sweep operator works on all of them at once, where LAPACK would be called for each.
    """
    size, rest = len(matrices), range(1, matrices.ndim - 1)

    def sweep(i: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        matrices, log_det = carry
        row = lax.dynamic_index_in_dim(matrices, i, 0, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, i, 0, allow_negative_indices=False)
        here = jnp.expand_dims(jnp.arange(size) == i, rest)
        row = jnp.where(here, -1, row)
        swept = jnp.where(here[None] | here[:, None], 0, matrices) - row[None] * (row * (1 / pivot))[:, None]
        return swept, log_det + jnp.log(pivot[0])

    swept, log_det = lax.fori_loop(0, size, sweep, (matrices, jnp.zeros(matrices.shape[2:], matrices.dtype)))
    return -swept, log_det
