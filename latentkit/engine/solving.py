"""The fit loop as a pure function, for use inside the user's own JAX program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from latentkit.checks import whole_number
from latentkit.engine import loop
from latentkit.engine.algorithms import EM, Algorithm, Squarem
from latentkit.engine.batch import Batch
from latentkit.engine.contract import Model, Params
from latentkit.engine.lapack import call_guarded
from latentkit.engine.loop import Gauges, Limits, Setup, State
from latentkit.engine.trees import Layout, Packed
from latentkit.forking import refuse_if_forked


class Solution(NamedTuple):
    params: Params
    objective: Any
    n_passes: Any
    converged: Any
    failed: Any  # the objective fell or was not finite; `params` are from before that


def solve(
    model: Model,
    params: Params,
    batch: Batch | Any,
    *,
    algorithm: Algorithm | None = None,
    max_passes: int = 1000,
    tol: float = 1e-4,
    seed: Any = 0,
) -> Solution:
    """One run from `params` on a `Batch`, or on an array of rows by columns, under `jit`, `vmap` or `lax.map`.

    With `tol=0` it takes exactly `max_passes` steps, of plain EM by default, and `grad` can go through it. Otherwise
    the default is `Squarem()`. There is no search and no check of the data or of collapse, and the precision is JAX's.
    """
    refuse_if_forked()
    batch = (batch if isinstance(batch, Batch) else Batch.of(batch)).select(jnp.asarray)
    if batch.x.ndim != 2:
        raise ValueError(f"solve needs rows by columns, got shape {batch.x.shape}. For many data sets, use jax.vmap.")
    fixed, params = (
        isinstance(tol, int | float) and tol == 0,
        jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, params),
    )
    setup = Packed.of(Setup(model, algorithm or (EM() if fixed else Squarem()), Layout.of(params)))
    if fixed:
        max_passes = whole_number("max_passes", max_passes, 0)
        return call_guarded(lambda: _solve(setup, params, batch, max_passes, 0, seed, fixed=True))

    def run(*arguments: Any) -> Solution:
        return call_guarded(lambda: _solve(*arguments))

    # Runs that stop at their own times are done in turn on a CPU. In step, each would wait for the slowest.
    return (sequential_vmap(run) if jax.default_backend() == "cpu" else run)(
        setup, params, batch, max_passes, tol, seed
    )


def _solve(
    packed: Packed, params: Params, batch: Batch, max_passes: Any, tol: Any, seed: Any, *, fixed: bool = False
) -> Solution:
    setup, epsilon = packed.unpack(), jnp.finfo(jnp.result_type(batch.x, float)).eps
    model, limits = setup.model, Limits(max_passes, tol, epsilon, batch.weights.sum(), 0, jnp.asarray(seed))

    def one_pass(state: State) -> State:
        rule = loop.rule_at(setup, Gauges(*state.gauges).passes + 1, limits)
        evaluation = loop.e_step(model, setup.layout.unravel(state.trial), batch, rule)
        new = loop.advance(setup, state._replace(evaluation=evaluation), limits)
        return new._replace(evaluation=(None, None), gauges=lax.stop_gradient(new.gauges))

    def running(state: State) -> Any:
        gauges = Gauges(*state.gauges)
        return (gauges.status == loop.RUNNING) & (gauges.passes < max_passes)

    x = setup.layout.ravel(params, jnp)
    memory = jax.tree.map(jnp.asarray, setup.algorithm.init(x))
    state = State(x, x, x, (None, None), memory, jnp.array(Gauges(loop.LANDING), float))
    if fixed:
        length = max_passes + 1
        state = lax.scan(
            lambda old, _: (lax.cond(running(old), one_pass, lambda same: same, old), None), state, length=length
        )[0]
    else:
        state = lax.while_loop(running, one_pass, state)
    gauges, params = Gauges(*state.gauges), setup.layout.unravel(state.x)
    objective = gauges.objective
    if fixed:  # once more, so that it has a gradient
        objective = loop.e_step(model, params, batch, loop.rule_at(setup, gauges.passes, limits))[1] + model.log_prior(
            params
        )
    return Solution(
        params, objective, gauges.passes.astype(int), gauges.status == loop.CONVERGED, gauges.status > loop.CONVERGED
    )
