"""Algorithms: where to evaluate next. They see the parameters as one vector and leave ascent to the loop."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

Vector = Float[Array, " p"]
Flag = Bool[Array, ""]


class Step(NamedTuple):
    """Where the fit stands. With F the EM map, `mapped` is F(x)."""

    x: Vector
    mapped: Vector
    scales: Vector  # how much a unit change in each entry matters
    plain: Flag  # x is F of the point before it
    rejected: Flag  # the last jump lowered the objective, so x did not move

    def norm(self, change: Vector) -> Scalar:
        return jnp.sqrt(jnp.sum(jnp.where(change == 0, 0, change * self.scales) ** 2))


class Algorithm(eqx.Module):
    """Plain EM, unless a method is overridden."""

    def init(self, x: np.ndarray) -> Any:
        """The first memory: a pytree of arrays."""
        return ()

    def propose(self, memory: Any, step: Step) -> tuple[Any, Vector, Flag]:
        """The new memory, a point, and whether to jump to it instead of moving to `step.mapped`.

        The point may lie outside the model. The loop takes one EM step from it and keeps the result only if the
        objective has not fallen.
        """
        return memory, step.mapped, jnp.array(False)


class EM(Algorithm):
    """The E-step and the M-step, in turn."""


class SquaremMemory(NamedTuple):
    previous: Any
    limit: Any  # the longest step allowed
    at_limit: Any  # whether the last step was that long


class Squarem(Algorithm):
    """Squared extrapolation (Varadhan and Roland, 2008).

    With r = F(x) - x and v = F(F(x)) - 2 F(x) + x, jump to x + 2 a r + a^2 v, where a = |r| / |v| within [1, limit].
    The limit grows fourfold when a step of that length succeeds, and shrinks when one fails.
    """

    def init(self, x: np.ndarray) -> SquaremMemory:
        return SquaremMemory(x, np.ones((), x.dtype), np.zeros((), bool))

    def propose(self, memory: SquaremMemory, step: Step) -> tuple[SquaremMemory, Vector, Flag]:
        factor = jnp.where(step.rejected, 1 / 4, 4)
        limit = jnp.where(memory.at_limit, jnp.maximum(memory.limit * factor, 1), memory.limit)
        r = difference(step.x, memory.previous)
        v = difference(step.mapped, step.x) - r
        length = jnp.minimum(step.norm(r) / step.norm(v), limit)
        point = memory.previous + 2 * length * r + length**2 * v
        # A length near 1 gains nothing over plain steps, which can stop sooner.
        jump = step.plain & (length > 1.25)
        return SquaremMemory(step.x, limit, step.plain & (length == limit)), point, jump


def difference(new: Vector, old: Vector) -> Vector:
    """new - old, and 0 where an entry is infinite, as the log of a zero probability is."""
    change = new - old
    return jnp.where(jnp.isfinite(change), change, 0)
