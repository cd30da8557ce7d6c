"""Three ways to add and multiply probabilities. The recursions are written once, on any of them."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.core.numerics import log, matmul, narrow_log

FEW = 4  # up to this many states, a written-out sum fuses with its neighbours and beats a matrix product


def fold(operation: Any, values: Array, axis: int = 0) -> Array:
    """A reduction over the states. Written out, a short one fuses with whatever computes its terms."""
    if values.shape[axis] > 16 or values.shape[-1] == 1:
        return {jnp.add: jnp.sum, jnp.maximum: jnp.max}[operation](values, axis)
    return functools.reduce(operation, (lax.index_in_dim(values, i, axis, False) for i in range(values.shape[axis])))


class Arithmetic(ABC):
    """A semiring for the recursions. Arrays have the state on their first axis."""

    max_states_to_cut: (
        int  # up to this many states it pays to cut a sequence into lanes, though a step then costs K times more
    )
    max_states_in_lanes = math.inf  # up to this many states it pays to have lanes at all
    one: float
    times: Any
    over: Any

    @abstractmethod
    def lift(self, logs: Array) -> Array:
        """Convert logarithms to this arithmetic's representation."""

    @abstractmethod
    def log(self, values: Array) -> Array: ...

    @abstractmethod
    def total(self, values: Array, axis: int = 0) -> Array: ...

    def log_product(self, values: Array) -> Array:
        """The log of the product over the first axis."""
        return self.log(values).sum(axis=0)

    def push(self, matrix: Float[Array, "i j ..."], values: Float[Array, "i ..."]) -> Float[Array, "j ..."]:
        """The sum over i of matrix[i, j] values[i]. A third axis of the matrix runs over the lanes."""
        matrix = jnp.expand_dims(matrix, range(2, values.ndim + 3 - matrix.ndim))
        return self.total(self.times(matrix, values[:, None]))

    def pairs(self, before: Float[Array, "k n"], matrix: Array, after: Float[Array, "k n"], weights: Array) -> Array:
        """weights before[i] matrix[i, j] after[j] as plain numbers, summed over rows unless each has its own matrix."""
        terms = self.times(self.times(before[:, None], jnp.atleast_3d(matrix)), after[None])
        terms = self.plain(jnp.minimum(terms, self.one)) * weights[None, None]
        return terms if matrix.ndim == 3 else terms.sum(axis=2)

    @abstractmethod
    def plain(self, values: Array) -> Array:
        """Convert from this arithmetic's representation to plain probabilities."""

    def lift_transitions(self, logs: Array) -> Array:
        """`lift`, for transition and initial probabilities."""
        return self.lift(logs)


class Logs(Arithmetic):
    """Exact whatever the probabilities, at the price of an exponential for every pair of states."""

    max_states_to_cut, max_states_in_lanes = 8, 16
    one, times, over = 0.0, staticmethod(jnp.add), staticmethod(jnp.subtract)

    def lift(self, logs: Array) -> Array:
        return logs

    def log(self, values: Array) -> Array:
        return values

    def total(self, values: Array, axis: int = 0) -> Array:
        top = lax.stop_gradient(values.max(axis))
        return top + narrow_log(jnp.exp(values - jnp.expand_dims(top, axis)).sum(axis))

    def plain(self, values: Array) -> Array:
        return jnp.exp(values)


class Maxima(Logs):
    """The most probable path in place of the sum over paths."""

    def total(self, values: Array, axis: int = 0) -> Array:
        return fold(jnp.maximum, values, axis)

    def push(self, matrix: Float[Array, "i j ..."], values: Float[Array, "i ..."]) -> Float[Array, "j ..."]:
        if values.shape[-1] == 1 or matrix.ndim == 3:
            return super().push(matrix, values)
        terms = (jnp.expand_dims(row, range(1, values.ndim)) + v[None] for row, v in zip(matrix, values, strict=True))
        return functools.reduce(jnp.maximum, terms)  # written out, it needs no array for all pairs


class Scaled(Arithmetic):
    """Plain numbers, rescaled at every step.

    No transition is given a probability under `min_transition`. Then whatever underflows in a step is smaller than the
    rounding of what each state receives from the most probable one. So the answer is exact for the chain with those
    transitions raised.
    """

    max_states_to_cut = 16
    one, times, over = 1.0, staticmethod(jnp.multiply), staticmethod(jnp.divide)

    @staticmethod
    def min_transition(dtype: Any) -> float:
        limits = np.finfo(dtype)
        return 4 * float(np.sqrt(limits.tiny / limits.eps))

    def lift(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def lift_transitions(self, logs: Array) -> Array:
        return jnp.maximum(jnp.exp(logs), self.min_transition(logs.dtype))

    def log(self, values: Array) -> Array:
        return log(values)

    def total(self, values: Array, axis: int = 0) -> Array:
        return fold(jnp.add, values, axis)

    def log_product(self, values: Array) -> Array:
        """Exponents add and mantissas multiply, which leaves one log."""
        if values.dtype != np.float64:
            return super().log_product(values)
        exponents = (lax.bitcast_convert_type(lax.stop_gradient(values), np.int64) >> 52) - 1023
        mantissas = values * lax.bitcast_convert_type((1023 - exponents) << 52, np.float64)
        return exponents.sum(axis=0) * math.log(2) + log(mantissas.prod(axis=0))

    def push(self, matrix: Float[Array, "i j ..."], values: Float[Array, "i ..."]) -> Float[Array, "j ..."]:
        if len(matrix) <= FEW or matrix.ndim == 3:
            return super().push(matrix, values)
        transposed = lax.optimization_barrier(matrix.T)  # a transpose that is folded into the product makes it slow
        return matmul(transposed, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def pairs(self, before: Float[Array, "k n"], matrix: Array, after: Float[Array, "k n"], weights: Array) -> Array:
        if matrix.ndim == 3:
            return super().pairs(before, matrix, after, weights)
        return matrix * matmul(before * weights[None], after.T)

    def plain(self, values: Array) -> Array:
        return values
