"""Three ways to add and multiply probabilities. The recursions are written once, on any of them."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.engine.numerics import log, matmul, narrow_log

FEW = 4  # states; up to here, a written-out sum fuses with its neighbours and beats a matrix product


class Arithmetic(ABC):
    """Arrays have the state on their first axis."""

    most_cut: int  # states up to which it pays to cut a sequence into lanes, which costs K times a step
    most_abreast = math.inf  # and up to which lanes pay at all
    one: float
    times: Any
    over: Any

    @abstractmethod
    def lift(self, logs: Array) -> Array:
        """Values, from their logs."""

    @abstractmethod
    def log(self, values: Array) -> Array: ...

    @abstractmethod
    def total(self, values: Array) -> Array:
        """The sum over the first axis."""

    def push(self, matrix: Float[Array, "i j"], values: Float[Array, "i ..."]) -> Float[Array, "j ..."]:
        """The sum over i of matrix[i, j] values[i]."""
        return self.total(self.times(jnp.expand_dims(matrix, range(2, values.ndim + 1)), values[:, None]))

    def lift_moves(self, logs: Array) -> Array:
        """`lift`, for transition and initial probabilities."""
        return self.lift(logs)


class Logs(Arithmetic):
    """Exact whatever the probabilities, at the price of an exponential for every pair of states."""

    most_cut, most_abreast = 8, 16
    one, times, over = 0.0, staticmethod(jnp.add), staticmethod(jnp.subtract)

    def lift(self, logs: Array) -> Array:
        return logs

    def log(self, values: Array) -> Array:
        return values

    def total(self, values: Array) -> Array:
        top = lax.stop_gradient(values.max(axis=0))
        return top + narrow_log(jnp.exp(values - top[None]).sum(axis=0))

    def pairs(self, before: Float[Array, "k n"], matrix: Array, after: Float[Array, "k n"], weights: Array) -> Array:
        """The weighted sum over rows of before[i] matrix[i, j] after[j], as plain numbers."""
        logs = before[:, None] + matrix[:, :, None] + after[None]
        return (jnp.exp(jnp.minimum(logs, 0)) * weights[None, None]).sum(axis=2)

    def plain(self, values: Array) -> Array:
        return jnp.exp(values)


class Maxima(Logs):
    """The most probable path in place of the sum over paths."""

    def total(self, values: Array) -> Array:
        return values.max(axis=0)

    def push(self, matrix: Float[Array, "i j"], values: Float[Array, "i ..."]) -> Float[Array, "j ..."]:
        if values.shape[-1] == 1:
            return super().push(matrix, values)
        terms = (jnp.expand_dims(row, range(1, values.ndim)) + v[None] for row, v in zip(matrix, values, strict=True))
        return functools.reduce(jnp.maximum, terms)  # written out, it needs no array for all pairs


class Scaled(Arithmetic):
    """Plain numbers, rescaled at every step.

    No move is given a probability under `least`. Then whatever underflows in a step is below the rounding of what each
    state receives from the leading one, so the answer is exact for the chain with those moves raised.
    """

    most_cut = 16
    one, times, over = 1.0, staticmethod(jnp.multiply), staticmethod(jnp.divide)

    @staticmethod
    def least(dtype: Any) -> float:
        limits = np.finfo(dtype)
        return 4 * float(np.sqrt(limits.tiny / limits.eps))

    def lift(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def lift_moves(self, logs: Array) -> Array:
        return jnp.maximum(jnp.exp(logs), self.least(logs.dtype))

    def log(self, values: Array) -> Array:
        return log(values)

    def total(self, values: Array) -> Array:
        return sum(values[1:], values[0]) if len(values) <= FEW else values.sum(axis=0)

    def push(self, matrix: Float[Array, "i j"], values: Float[Array, "i ..."]) -> Float[Array, "j ..."]:
        if len(matrix) <= FEW:
            return super().push(matrix, values)
        return matmul(matrix.T, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def pairs(self, before: Float[Array, "k n"], matrix: Array, after: Float[Array, "k n"], weights: Array) -> Array:
        return matrix * matmul(before * weights[None], after.T)

    def plain(self, values: Array) -> Array:
        return values
