"""The fit loop, as a pure state machine over passes. It keeps the objective from falling, and decides when to stop.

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

from latentkit._compile.trees import Layout
from latentkit.core.batch import Batch
from latentkit.core.latent_model import with_classes
from latentkit.core.model import Model
from latentkit.core.module import title
from latentkit.core.numerics import AnyArray, possible
from latentkit.core.parameters import Params, Stats
from latentkit.core.rules import Rule
from latentkit.engine.algorithms import Algorithm, Step
from latentkit.execution.blocks import sum_blocks
from latentkit.execution.windows import Window

BURST = 256  # the most passes in one compiled call
PATIENCE = 12  # the fit has converged after this many passes with no gain above rounding error

# The stopping rule, which `_estimate_remaining_gain` explains.
CLEAR_GAIN = 16  # a gain is taken as measured if it exceeds this many rounding errors
MAX_RATE_FACTOR = 1e6  # the rate factor of the slowest convergence that is allowed for
UNKNOWN_RATE_FACTOR = 1e3  # used while the steps are not shrinking
RATE_FACTOR_DECAY = 0.8  # the share of an earlier rate factor that still counts after a step
SAFETY_FACTOR = 4  # multiplies the estimate of the remaining gain
HARD_RATE_FACTOR = 5.0  # for hard assignments; with the safety factor, it gives twenty times the last gain
HARD_MAX_RATIO = 4  # for hard assignments, that factor applies while the squared step grows by less than this
EXTRAPOLATION_DECAY = 0.7  # the largest share of a jump's gain that still counts after a step
SLOW_RATE_FACTOR = 3  # at this rate factor a recent jump's gain counts once, and at others in proportion
MAX_EXTRAPOLATIONS = 10  # the most times that it counts


class Status(StrEnum):
    """How a fit ended. Each member equals its name in lower case, such as "converged"."""

    MAX_PASSES = "max_passes"
    CONVERGED = "converged"
    DECREASED = "decreased"
    NON_FINITE = "non_finite"
    COLLAPSED = "collapsed"


STATUSES = list(Status)
RUNNING, CONVERGED, DECREASED, NON_FINITE = range(4)

# The phase says what the trial is.
PLAIN = 0  # the EM step from the current fit
JUMP = 1  # an extrapolated point, which may lie outside the model
STABILISE = 2  # the EM step from such a point
SHORT = 3  # a generalised M-step from the current fit, shortened


class Convergence(NamedTuple):
    """The loop's scalars. They travel as one vector, which keeps each call cheap."""

    phase: AnyArray
    status: AnyArray = RUNNING
    passes: AnyArray = -1  # M-steps whose result has been evaluated; evaluating the start makes it 0
    objective: AnyArray = -np.inf
    step_length: AnyArray = np.inf  # of the EM step from the current fit
    curvature: AnyArray = np.inf  # the gain of an EM step, divided by its squared length
    rate_factor: AnyArray = 0.0  # the remaining gain, divided by the gain of the last step
    remaining: AnyArray = np.inf  # the estimate of the remaining gain; infinite if there is none
    last_rise: AnyArray = -np.inf  # the objective when it last rose by more than rounding error
    idle: AnyArray = 0  # the number of passes since then
    size: AnyArray = 1.0  # the trial's fraction of a whole generalised M-step
    extrapolation_gain: AnyArray = 0.0  # the largest recent gain of a jump


class Limits(NamedTuple):
    until: AnyArray  # stop when `passes` reaches this
    tol: AnyArray
    epsilon: AnyArray  # the machine epsilon of the data's dtype
    total_weight: AnyArray
    head_start: AnyArray  # added to the pass count that the algorithm sees, to skip its warm-up
    seed: AnyArray


class State(NamedTuple):
    x: AnyArray  # the current fit: the last point accepted
    mapped: AnyArray  # the EM step from it
    trial: AnyArray
    evaluation: tuple[Stats, AnyArray]  # the statistics and the objective of the trial
    memory: Any  # the algorithm's own pytree
    convergence: AnyArray


class Setup(NamedTuple):
    model: Model
    algorithm: Algorithm
    layout: Layout


def rule_at(setup: Setup, passes: AnyArray, limits: Limits) -> Rule | None:
    """The algorithm's rule for the E-step that follows that many M-steps. None if the model has no classes."""
    if (model := with_classes(setup.model)) is None:
        return None

    def key() -> Array:
        return jax.random.fold_in(jax.random.key(limits.seed.astype(np.uint32)), passes.astype(np.uint32))

    return setup.algorithm.rule(model.rule, passes + limits.head_start, key)


def evaluate(setup: Setup, x: AnyArray, window: Window, rule: Rule | None) -> tuple[Stats, Array]:
    """The statistics and the objective at `x`, summed over the window."""
    params = setup.layout.unravel(x)
    return sum_blocks(lambda batch: e_step(setup.model, params, batch, rule), window)


def e_step(model: Model, params: Params, batch: Batch, rule: Rule | None) -> tuple[Stats, Array]:
    keywords = {} if rule is None else {"rule": rule}
    result = model.e_step(params, batch, **keywords)
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(f"{title(model)}.e_step must return a pair: (statistics, objective).")
    if jnp.ndim(result[1]) != 0:
        raise ValueError(
            f"{title(model)}.e_step returned an objective of shape {jnp.shape(result[1])}. "
            "Return its weighted sum over the rows."
        )
    return jax.tree.map(jnp.asarray, result)


def advance(setup: Setup, state: State, limits: Limits) -> State:
    """Accept or reject the trial according to its evaluation, and choose the next trial."""
    model, algorithm, layout = setup
    old = Convergence(*state.convergence)
    stats, objective = state.evaluation
    params = layout.unravel(state.trial)
    objective += model.log_prior(params)
    from_trial = layout.ravel(model.m_step(params, stats), jnp, f"{title(model)}.m_step")

    plain, jumping = old.phase == PLAIN, old.phase == JUMP
    stepping = plain | (old.phase == SHORT)
    must_ascend = stepping & (model.exact | (old.size == 0))  # if the model is correct
    size = jnp.abs(objective) + limits.total_weight
    rounding = 4 * limits.epsilon * size
    # An EM step counts as a decrease only well beyond rounding error. A jump gets no such allowance.
    slack = jnp.where(must_ascend, limits.epsilon**0.6 * size, rounding)
    gain = objective - old.objective
    warming = algorithm.warm_up > 0 and old.passes + limits.head_start < algorithm.warm_up
    accepted = ~jumping & jnp.isfinite(objective) & ((gain >= -slack) | warming)

    # A generalised first M-step may overshoot too, so its starting point is kept.
    leaving = jumping & jnp.isinf(old.objective) & (not model.exact)
    accepted &= possible(objective) | must_ascend | (old.phase == STABILISE)
    x = jnp.where(accepted | leaving, state.trial, state.x)
    mapped = jnp.where(accepted | leaving, from_trial, state.mapped)
    step = Step(x, mapped, layout.ravel(model.metric(layout.unravel(x)), jnp), plain & accepted, ~accepted)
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
        phase=jnp.where(jumping, jnp.where(leaving, SHORT, STABILISE), jnp.where(jump, JUMP, phase)),
        size=share,
        passes=old.passes + 1,
        objective=jnp.where(accepted, objective, old.objective),
        step_length=step.norm(step.change),
    )
    rule = rule_at(setup, old.passes, limits)
    new = _estimate_remaining_gain(old, new, plain & accepted, rounding, rule is None or rule.smooth)
    if algorithm.warm_up:  # measures of convergence mean nothing during the warm-up
        fresh = Convergence(
            new.phase, passes=new.passes, objective=new.objective, step_length=new.step_length, size=new.size
        )
        new = jax.tree.map(lambda a, b: jnp.where(warming, a, b), fresh, new)
    failed = ~accepted & ~jumping & (must_ascend | (jnp.isinf(old.objective) & ~stepping))
    failure = jnp.where(jnp.isfinite(objective), DECREASED, NON_FINITE)
    # A fit that has long gained nothing has converged, even if its steps are still being shortened.
    stuck = stepping & accepted & (new.idle >= 4 * PATIENCE) & (limits.tol > 0)
    converged = ((new.remaining < limits.tol) | stuck) & ~jnp.isnan(mapped).any()
    new = new._replace(status=jnp.where(failed, failure, jnp.where(converged, CONVERGED, RUNNING)))
    return State(x, mapped, trial, state.evaluation, memory, jnp.stack([jnp.asarray(g, float) for g in new]))


def _estimate_remaining_gain(
    old: Convergence, new: Convergence, stepped: Array, rounding: Array, smooth: bool
) -> Convergence:
    """Estimate how much more the objective can gain. `stepped` says whether a plain EM step was just accepted.

    Near an optimum, EM's steps shrink by a ratio rho and its gains by rho^2, so a gain g leaves g rho^2 / (1 - rho^2).
    The rate factor is rho^2 / (1 - rho^2). Just after a jump the fast directions hide the slow ones, so the largest
    recent factor is used. On a plateau even that says little, so a slow fit also goes on while its jumps keep gaining.
    A gain that is lost in rounding error is inferred from the length of the step. Hard assignments (not `smooth`)
    shrink by no steady ratio, so for them the remaining gain is taken to be twenty times the last.
    """
    gain = new.objective - old.objective
    clear = gain > CLEAR_GAIN * rounding
    curvature = jnp.where(stepped & clear, gain / old.step_length**2, old.curvature)
    last_gain = jnp.where(clear, gain, jnp.fmin(curvature * old.step_length**2, jnp.abs(gain) + rounding))
    ratio = (new.step_length / old.step_length) ** 2
    estimate = jnp.where(ratio < 1, jnp.minimum(ratio / (1 - ratio), MAX_RATE_FACTOR), UNKNOWN_RATE_FACTOR)
    rate_factor = jnp.where(stepped, jnp.maximum(estimate, RATE_FACTOR_DECAY * old.rate_factor), old.rate_factor)
    if not smooth:
        rate_factor = jnp.where(ratio < HARD_MAX_RATIO, HARD_RATE_FACTOR, UNKNOWN_RATE_FACTOR)
    rose = new.objective > old.last_rise + rounding
    idle = jnp.where(rose, 0, old.idle + 1)
    new = new._replace(
        curvature=curvature, rate_factor=rate_factor, last_rise=jnp.where(rose, new.objective, old.last_rise), idle=idle
    )
    extrapolation_gain = jnp.where(
        stepped,
        jnp.fmin(EXTRAPOLATION_DECAY, ratio) * old.extrapolation_gain,
        jnp.fmax(old.extrapolation_gain, jnp.where(jnp.isfinite(gain) & clear, gain, 0)),
    )
    from_steps = last_gain * (SAFETY_FACTOR * rate_factor + 1)
    from_jumps = extrapolation_gain * jnp.minimum(rate_factor / SLOW_RATE_FACTOR, MAX_EXTRAPOLATIONS)
    remaining = jnp.maximum(from_steps, from_jumps)
    # A next step that is negligible even if it were the first of a very slow series needs no pass to confirm it.
    remaining = jnp.minimum(remaining, last_gain * MAX_RATE_FACTOR * ratio)
    remaining = jnp.where((new.step_length == 0) | (idle >= PATIENCE), 0, jnp.nan_to_num(remaining, nan=np.inf))
    return new._replace(remaining=jnp.where(stepped, remaining, np.inf), extrapolation_gain=extrapolation_gain)


def burst(setup: Setup, state: State, window: Window, limits: Limits) -> tuple[State, Float[Array, " burst"]]:
    """Advance at least once, and until the fit ends or reaches `limits.until`. Also gives each pass's objective."""

    def running(carry: tuple[State, Array, AnyArray]) -> Array:
        state, _, count = carry
        convergence = Convergence(*state.convergence)
        return (count == 0) | ((convergence.status == RUNNING) & (convergence.passes < limits.until) & (count < BURST))

    def one_pass(carry: tuple[State, Array, AnyArray]) -> tuple[State, Array, AnyArray]:
        state, history, count = carry
        state = advance(setup, state, limits)
        history = lax.dynamic_update_index_in_dim(history, Convergence(*state.convergence).objective, count, 0)
        rule = rule_at(setup, Convergence(*state.convergence).passes + 1, limits)
        return state._replace(evaluation=evaluate(setup, state.trial, window, rule)), history, count + 1

    state, history, _ = lax.while_loop(running, one_pass, (state, jnp.zeros(BURST), np.uint32(0)))
    return state, history
