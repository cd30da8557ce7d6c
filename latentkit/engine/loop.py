"""The fit loop, as a pure state machine over passes. It keeps the promise of ascent and decides when to stop.

A pass evaluates the `trial` parameters on all rows. `advance` takes its statistics and objective, decides whether the
trial becomes the fit, and names the next trial. The same function runs inside `lax.while_loop` when one core holds the
data, and between threaded passes when it does not.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit.engine.algorithms import Algorithm, Step
from latentkit.engine.batch import Batch
from latentkit.engine.blocks import sum_blocks
from latentkit.engine.contract import Discrete, Model, Params, Stats, possible
from latentkit.engine.rules import Rule
from latentkit.engine.trees import Layout
from latentkit.engine.windows import Window

BURST = 256  # the most passes in one compiled call
PATIENCE = 12  # passes without a gain above rounding, after which no more can be had


class Status(StrEnum):
    """How a fit ended. Each member equals its name as a string."""

    MAX_PASSES = "max_passes"
    CONVERGED = "converged"
    DECREASED = "decreased"
    NON_FINITE = "non_finite"
    COLLAPSED = "collapsed"


STATUSES = list(Status)
RUNNING, CONVERGED, DECREASED, NON_FINITE = range(4)

# What the trial is: the EM step from the fit; a point that may lie outside the model; the EM step from such a point; or
# a generalised M-step from the fit, shortened.
PLAIN, JUMP, LANDING, SHORT = range(4)


class Gauges(NamedTuple):
    """The loop's scalars. They travel as one vector, which keeps each call cheap."""

    phase: Any
    status: Any = RUNNING
    passes: Any = -1  # M-steps whose result has been evaluated; evaluating the start makes it 0
    objective: Any = -np.inf
    move: Any = np.inf  # the length of the EM step from the fit
    curvature: Any = np.inf  # the gain of an EM step over its squared length
    slowness: Any = 0.0  # the gain that remains over the gain of the last step
    remaining: Any = np.inf  # that gain; infinite when it cannot be told
    anchor: Any = -np.inf  # the objective when it last rose by more than rounding
    idle: Any = 0  # passes since then
    size: Any = 1.0  # of the trial, as a share of a whole generalised M-step
    leap: Any = 0.0  # the largest recent gain of a jump


class Limits(NamedTuple):
    until: Any  # stop when `passes` reaches this
    tol: Any
    epsilon: Any  # of the data's dtype
    total_weight: Any
    head_start: Any  # passes that the algorithm is told have gone by, to skip its warm-up
    seed: Any


class State(NamedTuple):
    x: Any  # the fit: the last point accepted
    mapped: Any  # the EM step from it
    trial: Any
    evaluation: tuple[Stats, Any]  # of the trial
    memory: Any
    gauges: Any


class Setup(NamedTuple):
    model: Model
    algorithm: Algorithm
    layout: Layout


def rule_at(setup: Setup, passes: Any, limits: Limits) -> Rule | None:
    """The algorithm's rule for the E-step that follows that many M-steps. None if the model is not discrete."""
    if not isinstance(setup.model, Discrete):
        return None

    def key() -> Any:
        return jax.random.fold_in(jax.random.key(limits.seed.astype(np.uint32)), passes.astype(np.uint32))

    return setup.algorithm.rule(setup.model.rule, passes + limits.head_start, key)


def evaluate(setup: Setup, x: Any, window: Window, rule: Rule | None) -> tuple[Stats, Any]:
    """The statistics and the objective at `x`, summed over the window."""
    params = setup.layout.unravel(x)
    return sum_blocks(lambda batch: e_step(setup.model, params, batch, rule), window)


def e_step(model: Model, params: Params, batch: Batch, rule: Rule | None) -> tuple[Stats, Any]:
    result = model.e_step(params, batch, **({} if rule is None else {"rule": rule}))
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(f"{model.title}.e_step must return a pair: (statistics, objective).")
    if jnp.ndim(result[1]) != 0:
        raise ValueError(
            f"{model.title}.e_step returned an objective of shape {jnp.shape(result[1])}. "
            "Return its weighted sum over the rows."
        )
    return jax.tree.map(jnp.asarray, result)


def advance(setup: Setup, state: State, limits: Limits) -> State:
    """Judge the trial by its evaluation and choose the next one."""
    model, algorithm, layout = setup
    old = Gauges(*state.gauges)
    stats, objective = state.evaluation
    params = layout.unravel(state.trial)
    objective += model.log_prior(params)
    from_trial = layout.ravel(model.m_step(params, stats), jnp, f"{model.title}.m_step")

    plain, jumping = old.phase == PLAIN, old.phase == JUMP
    stepping = plain | (old.phase == SHORT)
    sure = stepping & (model.exact | (old.size == 0))  # of ascent, if the model is right
    size = jnp.abs(objective) + limits.total_weight
    rounding = 4 * limits.epsilon * size
    # An EM step is accused of falling only well beyond rounding. A jump gets no such benefit of the doubt.
    slack = jnp.where(sure, limits.epsilon**0.6 * size, rounding)
    gain = objective - old.objective
    warming = algorithm.warm_up > 0 and old.passes + limits.head_start < algorithm.warm_up
    accepted = ~jumping & jnp.isfinite(objective) & ((gain >= -slack) | warming)

    # A generalised first M-step may overshoot too, so the point that it leaves from is kept.
    leaving = jumping & jnp.isinf(old.objective) & (not model.exact)
    accepted &= possible(objective) | sure | (old.phase == LANDING)
    x = jnp.where(accepted | leaving, state.trial, state.x)
    mapped = jnp.where(accepted | leaving, from_trial, state.mapped)
    step = Step(x, mapped, layout.ravel(model.scales(layout.unravel(x)), jnp), plain & accepted, ~accepted)
    memory, point, jump = algorithm.propose(state.memory, step)
    memory = jax.tree.map(lambda kept, new: jnp.where(jumping, kept, new).astype(kept.dtype), state.memory, memory)
    onward, phase, share = mapped, PLAIN, old.size
    if not model.exact:
        shorter = jnp.where(share > 0.01, share / 4, 0)
        share = jnp.where(stepping, jnp.where(accepted, jnp.clip(2 * share, 1 / 64, 1), shorter), share)
        shortened = layout.ravel(model.shorten(layout.unravel(x), layout.unravel(mapped), share), jnp)
        onward, phase = jnp.where(share < 1, shortened, mapped), jnp.where(share < 1, SHORT, PLAIN)
    # What does not enter the objective, such as an optimiser's state, is not extrapolated.
    trial = jnp.where(jumping, from_trial, jnp.where(jump, jnp.where(step.scales == 0, mapped, point), onward))

    new = old._replace(
        phase=jnp.where(jumping, jnp.where(leaving, SHORT, LANDING), jnp.where(jump, JUMP, phase)),
        size=share,
        passes=old.passes + 1,
        objective=jnp.where(accepted, objective, old.objective),
        move=step.norm(step.change),
    )
    rule = rule_at(setup, old.passes, limits)
    new = _watch(old, new, plain & accepted, rounding, rule is None or rule.smooth)
    if algorithm.warm_up:  # what was learnt of convergence meanwhile means nothing
        fresh = Gauges(new.phase, passes=new.passes, objective=new.objective, move=new.move, size=new.size)
        new = jax.tree.map(lambda a, b: jnp.where(warming, a, b), fresh, new)
    failed = ~accepted & ~jumping & (sure | (jnp.isinf(old.objective) & ~stepping))
    failure = jnp.where(jnp.isfinite(objective), DECREASED, NON_FINITE)
    stuck = stepping & accepted & (new.idle >= 4 * PATIENCE) & (limits.tol > 0)  # though steps are still shortened
    converged = ((new.remaining < limits.tol) | stuck) & ~jnp.isnan(mapped).any()
    new = new._replace(status=jnp.where(failed, failure, jnp.where(converged, CONVERGED, RUNNING)))
    return State(x, mapped, trial, state.evaluation, memory, jnp.stack([jnp.asarray(g, float) for g in new]))


def _watch(old: Gauges, new: Gauges, stepped: Any, rounding: Any, smooth: bool) -> Gauges:
    """Estimate the gain that remains.

    Near an optimum, EM's steps shrink by a ratio rho and its gains by rho^2, so a gain g leaves g rho^2 / (1 - rho^2).
    Just after a jump the fast directions hide the slow ones, so the slowest recent estimate is the one that counts.
    On a plateau even those say little, so a slow fit also goes on while its jumps keep gaining.
    Where rounding drowns the gain, it is inferred from the length of the step. Hard assignments shrink by no steady
    ratio, so there the gain that remains is taken to be twenty times the last.
    """
    gain = new.objective - old.objective
    clear = gain > 16 * rounding
    curvature = jnp.where(stepped & clear, gain / old.move**2, old.curvature)
    last_gain = jnp.where(clear, gain, jnp.fmin(curvature * old.move**2, jnp.abs(gain) + rounding))
    ratio = (new.move / old.move) ** 2
    estimate = jnp.where(ratio < 1, jnp.minimum(ratio / (1 - ratio), 1e6), 1e3)
    slowness = jnp.where(stepped, jnp.maximum(estimate, 0.8 * old.slowness), old.slowness)
    slowness = slowness if smooth else jnp.where(ratio < 4, 5.0, 1e3)
    rose = new.objective > old.anchor + rounding
    idle = jnp.where(rose, 0, old.idle + 1)
    new = new._replace(
        curvature=curvature, slowness=slowness, anchor=jnp.where(rose, new.objective, old.anchor), idle=idle
    )
    leap = jnp.where(
        stepped, jnp.fmin(0.7, ratio) * old.leap, jnp.fmax(old.leap, jnp.where(jnp.isfinite(gain) & clear, gain, 0))
    )
    remaining = jnp.maximum(last_gain * (4 * slowness + 1), leap * jnp.minimum(slowness / 3, 10))
    # A next step that is negligible even if it were the first of a very slow series needs no pass to confirm it.
    remaining = jnp.minimum(remaining, last_gain * 1e6 * ratio)
    remaining = jnp.where((new.move == 0) | (idle >= PATIENCE), 0, jnp.nan_to_num(remaining, nan=np.inf))
    return new._replace(remaining=jnp.where(stepped, remaining, np.inf), leap=leap)


def burst(setup: Setup, state: State, window: Window, limits: Limits) -> tuple[State, Float[Array, " burst"]]:
    """Advance at least once, and until the fit ends or reaches `limits.until`. Also gives each pass's objective."""

    def running(carry: tuple[State, Any, Any]) -> Any:
        state, _, count = carry
        gauges = Gauges(*state.gauges)
        return (count == 0) | ((gauges.status == RUNNING) & (gauges.passes < limits.until) & (count < BURST))

    def one_pass(carry: tuple[State, Any, Any]) -> tuple[State, Any, Any]:
        state, history, count = carry
        state = advance(setup, state, limits)
        history = lax.dynamic_update_index_in_dim(history, Gauges(*state.gauges).objective, count, 0)
        rule = rule_at(setup, Gauges(*state.gauges).passes + 1, limits)
        return state._replace(evaluation=evaluate(setup, state.trial, window, rule)), history, count + 1

    state, history, _ = lax.while_loop(running, one_pass, (state, jnp.zeros(BURST), np.uint32(0)))
    return state, history
