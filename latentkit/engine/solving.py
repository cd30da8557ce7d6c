"""The fit loop as a pure function, for use inside the user's own JAX program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from latentkit._compile.lapack import call_guarded
from latentkit._compile.trees import Layout, Packed
from latentkit._util.checks import whole_number
from latentkit._util.forking import refuse_if_forked
from latentkit.core.batch import Batch
from latentkit.core.model import Model
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Params
from latentkit.engine import loop
from latentkit.engine.algorithms import EM, Algorithm, Squarem, refuse_unused_rule
from latentkit.engine.loop import Convergence, Limits, Setup, State
from latentkit.engine.online import OnlineEM


class Solution(NamedTuple):
    """What `solve` returns.

    Attributes:
        params: the last parameters that were accepted.
        objective: the objective at those parameters.
        n_passes: the number of M-steps.
        converged: whether the estimate of the remaining gain fell below `tol`.
        failed: whether the objective fell or was not finite. If so, `params` are from before that.
    """

    params: Params
    objective: jax.Array
    n_passes: jax.Array
    converged: jax.Array
    failed: jax.Array


def solve(
    model: Model,
    params: Params,
    batch: Batch | AnyArray,
    *,
    algorithm: Algorithm | None = None,
    max_passes: int = 1000,
    tol: float = 1e-4,
    seed: int | AnyArray = 0,
) -> Solution:
    """Run EM once from given parameters, as a pure function that works under `jit`, `vmap` and `lax.map`.

    There is no search, and no check of the data or of collapse. The precision is JAX's own, which is float32 by
    default.

    Args:
        model: the model. If it must know its columns, as for labels or covariates, use `fit.model` from a fit.
        params: the starting parameters, such as `fit.params` or the result of `model.init`.
        batch: an array of rows by columns, or a `Batch`.
        algorithm: by default `Squarem()`, or `EM()` if `tol` is 0.
        max_passes: the most M-steps.
        tol: stop when the objective is estimated to be this near its limit. With 0, the run takes exactly `max_passes`
            steps unless it fails, and `grad` can go through it.
        seed: the seed of an algorithm that draws at random.

    Returns:
        A named tuple of `params`, `objective`, `n_passes`, `converged` and `failed`. The last says that the objective
            fell or was not finite, and then `params` are from before that.

    Example:
        >>> x = jnp.array([[0.0], [1.0], [2.0], [9.0], [10.0], [12.0]])
        >>> model = lk.GaussianMixture(2)
        >>> params = model.init(jax.random.key(0), lk.Batch.of(x))
        >>> int(lk.solve(model, params, x, max_passes=5, tol=0).n_passes)
        5
    """
    refuse_if_forked()
    if isinstance(algorithm, OnlineEM):
        raise ValueError("solve sees all its rows at once, so it cannot run OnlineEM. Use fit, or fit.update.")
    refuse_unused_rule(algorithm or EM(), model)
    batch = (batch if isinstance(batch, Batch) else Batch.of(batch)).select(jnp.asarray)
    if batch.x.ndim != 2:
        raise ValueError(f"solve needs rows by columns, got shape {batch.x.shape}. For many data sets, use jax.vmap.")
    fixed_length = isinstance(tol, int | float) and tol == 0
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, params)
    if algorithm is None:
        algorithm = EM() if fixed_length else Squarem()
    setup = Packed.of(Setup(model, algorithm, Layout.of(params)))
    if fixed_length:
        max_passes = whole_number("max_passes", max_passes, 0)
        return call_guarded(lambda: _solve(setup, params, batch, max_passes, 0, seed, fixed_length=True))

    def run(*arguments: Any) -> Solution:
        return call_guarded(lambda: _solve(*arguments))

    # On a CPU, `vmap` takes the runs in turn. In lockstep, each would have to wait for the slowest.
    runner = sequential_vmap(run) if jax.default_backend() == "cpu" else run
    return runner(setup, params, batch, max_passes, tol, seed)


def _solve(
    packed: Packed,
    params: Params,
    batch: Batch,
    max_passes: AnyArray,
    tol: AnyArray,
    seed: AnyArray,
    *,
    fixed_length: bool = False,
) -> Solution:
    setup = packed.unpack()
    model = setup.model
    epsilon = jnp.finfo(jnp.result_type(batch.x, float)).eps
    limits = Limits(max_passes, tol, epsilon, batch.weights.sum(), 0, jnp.asarray(seed))

    def one_pass(state: State) -> State:
        rule = loop.rule_at(setup, Convergence(*state.convergence).passes + 1, limits)
        evaluation = loop.e_step(model, setup.layout.unravel(state.trial), batch, rule)
        new = loop.advance(setup, state._replace(evaluation=evaluation), limits)
        return new._replace(evaluation=(None, None), convergence=lax.stop_gradient(new.convergence))

    def running(state: State) -> jax.Array:
        convergence = Convergence(*state.convergence)
        return (convergence.status == loop.RUNNING) & (convergence.passes < max_passes)

    x = setup.layout.ravel(params, jnp)
    memory = jax.tree.map(jnp.asarray, setup.algorithm.init(x))
    state = State(x, x, x, (None, None), memory, jnp.array(Convergence(loop.STABILISE), float))
    if fixed_length:
        length = max_passes + 1
        state = lax.scan(
            lambda old, _: (lax.cond(running(old), one_pass, lambda same: same, old), None), state, length=length
        )[0]
    else:
        state = lax.while_loop(running, one_pass, state)
    convergence, params = Convergence(*state.convergence), setup.layout.unravel(state.x)
    objective = convergence.objective
    if fixed_length:  # evaluate the objective once more, so that it has a gradient
        rule = loop.rule_at(setup, convergence.passes, limits)
        objective = loop.e_step(model, params, batch, rule)[1] + model.log_prior(params)
    return Solution(
        params,
        objective,
        convergence.passes.astype(int),
        convergence.status == loop.CONVERGED,
        convergence.status > loop.CONVERGED,
    )
