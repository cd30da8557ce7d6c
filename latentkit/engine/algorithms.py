"""Algorithms: where to evaluate next. They see the parameters as one vector and leave ascent to the loop."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar

from latentkit.checks import whole_number
from latentkit.engine.rules import Draw, Either, Mode, Rule, Tempered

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

    @property
    def warm_up(self) -> int:
        """The passes at a fresh start during which the objective may fall and the fit cannot end."""
        return 0

    def rule(self, usual: Rule, passes: Scalar, key: Callable[[], PRNGKeyArray]) -> Rule:
        """How a discrete model's E-step assigns the rows, after `passes` M-steps. `key()` is new for each pass."""
        return usual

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


class HardEM(Algorithm):
    """Classification EM (Celeux and Govaert, 1992): each row goes wholly to its most probable component.

    It ascends the likelihood of the rows together with their labels.
    """

    def rule(self, usual: Rule, passes: Scalar, key: Callable[[], PRNGKeyArray]) -> Rule:
        return Mode()


class AnnealedEM(Algorithm):
    """Deterministic annealing (Ueda and Nakano, 1998), and then plain EM.

    Responsibilities are proportional to p(row, component)^(1 / T), while T falls geometrically from `temperature`
    to 1 over `passes` passes.
    """

    temperature: float = 2.0
    passes: int = 20

    def __check_init__(self) -> None:
        whole_number("passes", self.passes, 1)
        if not (isinstance(self.temperature, numbers.Real) and 1 <= self.temperature < np.inf):
            raise ValueError(f"temperature must be a number of at least 1, got {self.temperature!r}.")

    @property
    def warm_up(self) -> int:
        return self.passes

    def rule(self, usual: Rule, passes: Scalar, key: Callable[[], PRNGKeyArray]) -> Rule:
        return Either(passes < self.passes, Tempered(self.temperature ** (passes / self.passes - 1)), usual)


class StochasticEM(Algorithm):
    """Stochastic EM (Celeux and Diebolt, 1985) for `passes` passes, and then plain EM.

    Each row's component is drawn from its posterior, which lets the fit wander out of poor optima.
    """

    passes: int = 50

    def __check_init__(self) -> None:
        whole_number("passes", self.passes, 1)

    @property
    def warm_up(self) -> int:
        return self.passes

    def rule(self, usual: Rule, passes: Scalar, key: Callable[[], PRNGKeyArray]) -> Rule:
        return Either(passes < self.passes, Draw(key()), usual)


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
