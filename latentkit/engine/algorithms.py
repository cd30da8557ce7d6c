"""Algorithms propose the next parameters, which they see as one vector. The loop makes sure of ascent."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar

from latentkit._util.checks import whole_number
from latentkit.core.latent_model import with_classes
from latentkit.core.model import Model
from latentkit.core.module import Node, title
from latentkit.core.numerics import AnyArray
from latentkit.core.rules import Draw, Either, Mode, Rule, Tempered

Vector = Float[Array, " p"]
Flag = Bool[Array, ""]

MIN_JUMP_LENGTH = 1.25  # a step length near 1 gains nothing over plain steps, which can stop sooner
FIRST_IMPLICIT_LIMIT = 16  # the first limit on t, the number of EM steps that an implicit step stands for
MAX_SECANT_VALUES = 2**21  # the most values in the stored points, so a huge model keeps no secants


class Step(NamedTuple):
    """What an algorithm is told after each pass. Below, F is the EM map: an E-step and then an M-step.

    Attributes:
        x: the current parameters.
        mapped: F(x).
        scales: how much a unit change in each entry matters.
        plain: whether x is F of the point before it.
        rejected: whether the last jump lowered the objective, so that x did not move.
    """

    x: Vector
    mapped: Vector
    scales: Vector
    plain: Flag
    rejected: Flag

    @property
    def change(self) -> Vector:
        """F(x) - x, and 0 where both are infinite."""
        return difference(self.mapped, self.x)

    def norm(self, change: Vector) -> Scalar:
        return jnp.sqrt(jnp.sum(jnp.where(change == 0, 0, change * self.scales) ** 2))


class Algorithm(Node):
    """The base class of algorithms. It is plain EM unless a method is overridden.

    Override `propose` to extrapolate, `init` to keep values between passes, and `rule` to change how the E-step assigns
    rows to components. Settings are declared as fields, as in a dataclass. `propose` and `rule` are compiled, so write
    them with `jax.numpy`.

    Attributes:
        warm_up: the number of passes at a fresh start during which the objective may fall. It is 0 by default.

    Example:
        >>> class Overshoot(lk.Algorithm):
        ...     def propose(self, memory, step):  # after each plain step, jump three times as far as EM would
        ...         return memory, step.x + 3 * step.change, step.plain
        >>> algorithm = Overshoot()  # then lk.fit(model, data, algorithm=algorithm)
    """

    @property
    def warm_up(self) -> int:
        """The number of passes at a fresh start during which the objective may fall and the fit cannot end."""
        return 0

    def rule(self, usual: Rule, passes: Scalar, key: Callable[[], PRNGKeyArray]) -> Rule:
        """Choose how the E-step assigns rows to components.

        Args:
            usual: the model's own rule.
            passes: the number of M-steps so far.
            key: a function that gives a random key, which differs in each pass.
        """
        return usual

    def init(self, x: np.ndarray) -> Any:
        """The memory that `propose` first receives, for the starting parameters `x`. It is any pytree of arrays."""
        return ()

    def propose(self, memory: Any, step: Step) -> tuple[Any, Vector, Flag]:
        """Propose a point to jump to, instead of moving to `step.mapped`.

        The point may lie outside the model. The loop takes one EM step from it and keeps the result only if the
        objective has not fallen.

        Args:
            memory: what `init` or the last call returned.
            step: the current parameters `step.x`, the EM step `step.change`, and the flags `step.plain` and
                `step.rejected`.

        Returns:
            The new memory, the point, and whether to jump to it.
        """
        return memory, step.mapped, jnp.array(False)


def refuse_unused_rule(algorithm: Algorithm, model: Model) -> None:
    """Refuse an algorithm with its own assignment rule if the model has no classes, since it would be plain EM."""
    if type(algorithm).rule is not Algorithm.rule and with_classes(model) is None:
        raise ValueError(f"{type(algorithm).__name__} needs a model with components; {title(model)} has none.")


class EM(Algorithm):
    """Plain EM (Dempster, Laird and Rubin, 1977): the E-step and the M-step in turn, with no acceleration.

    It has no settings. The default, `Squarem`, usually needs fewer passes.

    Example:
        >>> algorithm = lk.EM()  # then lk.fit(model, data, algorithm=algorithm)
    """


class HardEM(Algorithm):
    """Classification EM (Celeux and Govaert, 1992): each row goes wholly to its most probable component.

    It maximises the joint likelihood of the rows and their labels. It has no settings, and needs a model with
    components.

    Example:
        >>> algorithm = lk.HardEM()  # then lk.fit(model, data, algorithm=algorithm)
    """

    def rule(self, usual: Rule, passes: Scalar, key: Callable[[], PRNGKeyArray]) -> Rule:
        return Mode()


class AnnealedEM(Algorithm):
    """Deterministic annealing (Ueda and Nakano, 1998), and then plain EM.

    Responsibilities are proportional to p(row, component)^(1 / T), while T falls geometrically from `temperature`
    to 1 over `passes` passes. It needs a model with components.

    Args:
        temperature: the first value of T, at least 1. A higher one makes the responsibilities more even.
        passes: the number of passes before plain EM begins.

    Example:
        >>> algorithm = lk.AnnealedEM(temperature=3.0, passes=30)  # then lk.fit(model, data, algorithm=algorithm)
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

    Each row's component is drawn from its posterior, which lets the fit wander out of poor optima. It needs a model
    with components.

    Args:
        passes: the number of passes with random draws, during which the objective may fall.

    Example:
        >>> algorithm = lk.StochasticEM(passes=100)  # then lk.fit(model, data, algorithm=algorithm)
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
    points: AnyArray  # the last few accepted points, newest first; NaN before there are that many
    steps: AnyArray  # the EM step from each
    limits: AnyArray  # the longest squared step allowed, and the longest implicit one
    at_limit: AnyArray  # for each of the two, whether the last jump was of that kind and at its limit


class Squarem(Algorithm):
    """The default algorithm: squared extrapolation (Varadhan and Roland, 2008), with multisecant steps if EM is slow.

    Let F be the EM map. With r = F(x) - x and v = F(F(x)) - 2 F(x) + x, the squared step goes to x + 2 a r + a^2 v,
    where a = |r| / |v|. One length a cannot suit several slow directions at once. So when a exceeds 2, the last
    `memory` EM steps give a linear model of g = F(x) - x, as in Anderson mixing, and the jump is the implicit step
    d = t g(x + d) of that model. It stands for about t EM steps in every direction. Both a and t have limits, which
    grow fourfold when a step of that length succeeds and shrink when one fails.

    Args:
        memory: the number of earlier EM steps in the linear model, from 0 to 20. 0 gives the original method.

    Example:
        >>> algorithm = lk.Squarem(memory=0)  # then lk.fit(model, data, algorithm=algorithm)
    """

    memory: int = 6

    def __check_init__(self) -> None:
        whole_number("memory", self.memory, 0, 20)

    def init(self, x: np.ndarray) -> SquaremMemory:
        shape = (max(1, min(self.memory, MAX_SECANT_VALUES // len(x))), len(x))
        limits = np.array([1.0, FIRST_IMPLICIT_LIMIT])
        return SquaremMemory(np.full(shape, np.nan), np.zeros(shape), limits, np.zeros(2, bool))

    def propose(self, memory: SquaremMemory, step: Step) -> tuple[SquaremMemory, Vector, Flag]:
        limits = jnp.where(memory.at_limit, memory.limits * jnp.where(step.rejected, 1 / 4, 4), memory.limits)
        limits = jnp.clip(limits, np.array([1.0, 2]), 1e6)
        change = step.change
        r, v = memory.steps[0], change - memory.steps[0]
        wanted = step.norm(r) / step.norm(v)
        length = jnp.minimum(wanted, limits[0])
        point = step.x + (2 * length - 1) * r + length**2 * v  # the docstring's x is step.x - r
        reach = jnp.zeros(())  # t, if the step is implicit
        if len(memory.points) > 1:
            point, reach = lax.cond(
                step.plain & ((wanted > 2) | (limits[1] > FIRST_IMPLICIT_LIMIT)),
                lambda: _implicit_step(memory, step, change, limits[1], point),
                lambda: (point, reach),
            )
        implicit = reach > 0
        jump = step.plain & (implicit | (length > MIN_JUMP_LENGTH))
        limits = limits.at[1].set(jnp.where(implicit, reach, limits[1]))
        at_limit = jnp.stack([step.plain & ~implicit & (length == limits[0]), implicit])
        points, steps = (
            jnp.where(step.rejected, old, jnp.concatenate([new[None], old[:-1]]))
            for old, new in ((memory.points, step.x), (memory.steps, change))
        )
        return SquaremMemory(points, steps, limits, at_limit), point, jump


def _implicit_step(
    memory: SquaremMemory, step: Step, change: Vector, limit: Scalar, otherwise: Vector
) -> tuple[Vector, Scalar]:
    """The end of the implicit step, and its t: the longest of limit, limit / 2, ... that leads uphill.

    If no step is worth a jump, the result is `otherwise` and 0.
    """
    m = len(memory.points)
    dx = difference(memory.points, step.x[None])
    dg = jnp.where((dx != 0).any(axis=1, keepdims=True), memory.steps - change[None], 0)
    basis = jnp.concatenate([dx, dg, change[None]])
    scaled = jnp.where(basis == 0, 0, basis * step.scales[None])
    gram = scaled @ scaled.T
    reaches = limit * 0.5 ** np.arange(8)

    # For each t, the least-squares mix c of the secants in change + c (dg - dx / t) = 0.
    select_dx = np.eye(m + 1, 2 * m + 1) * (np.arange(m + 1) < m)[:, None]
    select_dg = np.eye(m + 1, 2 * m + 1, m)
    rows = select_dg[None] - select_dx[None] / reaches[:, None, None]
    diagonal = np.eye(m, m + 1)[None]
    system = (rows @ gram @ rows.mT)[:, :m] * (1 + 1e-10 * diagonal) + 1e-300 * diagonal
    for i in range(m):  # Gauss-Jordan elimination, which for so small a system is faster than a call to LAPACK
        pivot = system[:, i : i + 1] / system[:, i : i + 1, i : i + 1]
        system = jnp.where((np.arange(m) == i)[None, :, None], pivot, system - system[:, :, i : i + 1] * pivot)
    mixes = jnp.concatenate([-system[:, :, m], -system[:, :, m], jnp.ones((len(reaches), 1))], axis=1)

    products = mixes @ gram
    best = jnp.argmax(products[:, -1] > 0)
    stretch = jnp.sqrt(products[best] @ mixes[best] / gram[-1, -1])  # the length, relative to the EM step
    worth = (products[best, -1] > 0) & (stretch > 2)
    reach = jnp.minimum(reaches[best], 256 * stretch)
    return jnp.where(worth, step.x + mixes[best] @ basis, otherwise), jnp.where(worth, reach, 0)


def difference(new: Vector, old: Vector) -> Vector:
    """new - old, and 0 where an entry is infinite, as the log of a zero probability is."""
    change = new - old
    return jnp.where(jnp.isfinite(change), change, 0)
