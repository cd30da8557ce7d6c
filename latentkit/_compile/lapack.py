"""A way round a deadlock in the batched linear algebra of jaxlib 0.10.0 to 0.11.0, on the CPU.

Those versions hand the matrices of a large batch to XLA's thread pool and block until they are done, often from a
thread of that same pool. With a call on every core, every thread can end up waiting. A single matrix is factorised in
place, so large batches become loops. A user's own rules for derivatives are traced too late to be reached.

This file can go once the oldest supported JAX is 0.11.1.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, subjaxprs
from jax.interpreters import ad, batching, mlir
from jaxlib.version import __version_info__ as jaxlib_version

from latentkit._compile.jaxprs import call_rewritten, replaced_by

DEADLOCKS = jaxlib_version < (0, 11, 1)
SMALL = 10_000  # the number of matrices times their size cubed; jaxlib splits no batch this small
ROUTINES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "qr"),
    *("schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}


def unbatched(equation: JaxprEqn) -> JaxprEqn:
    """A rewrite rule that turns a large batch of matrices into a loop. The program's shapes must be final."""
    if DEADLOCKS and equation.primitive.name in ROUTINES and _large_batch([atom.aval for atom in equation.invars]):
        return replaced_by(partial(_in_turn, routine=_routine(equation)), equation)
    return equation


def call_guarded(function: Callable[[], Any]) -> Any:
    """Call `function` safely inside a user's program, where `vmap` may later turn any single matrix into a batch."""
    return call_rewritten(_deferred, function) if DEADLOCKS and jax.default_backend() == "cpu" else function()


def _routine(equation: JaxprEqn) -> partial[Any]:
    return partial(equation.primitive.bind, **equation.params)


def _large_batch(arrays: Sequence[Any]) -> tuple[int, ...]:
    """The shape of the batch if jaxlib might split it, and otherwise ()."""
    shape = max((array.shape for array in arrays), key=len)
    work = max(array.size for array in arrays) * max(shape[-2:])
    return shape[:-2] if math.prod(shape[:-2]) > 1 and work > SMALL else ()


def _in_turn(*arrays: jax.Array, routine: Callable[..., Any]) -> list[jax.Array]:
    if not (batch := _large_batch(arrays)):
        return jax.tree.leaves(routine(*arrays))
    flattened = [array.reshape(math.prod(batch), *array.shape[len(batch) :]) for array in arrays]
    results = jax.tree.leaves(lax.map(lambda matrices: routine(*matrices), flattened))
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


# This primitive stands for a routine through `vmap` and `grad`, and becomes a loop or not when it is compiled.
_guarded = Primitive("guarded_lapack")
_guarded.multiple_results = True


def _deferred(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name == "custom_jvp_call" and _has_guarded(equation.params["call_jaxpr"].jaxpr):
        return replaced_by(_with_guarded_derivative(equation), equation)
    if equation.primitive.name not in ROUTINES:
        return equation
    return equation.replace(primitive=_guarded, params={"routine": _routine(equation)})


def _has_guarded(jaxpr: Jaxpr) -> bool:
    return any(each.primitive is _guarded for each in jaxpr.eqns) or any(map(_has_guarded, subjaxprs(jaxpr)))


def _with_guarded_derivative(equation: JaxprEqn) -> Callable[..., Any]:
    """Guard the custom derivative of a function such as `det`, which is traced only when it is needed."""

    def function(*arrays: Any) -> Any:
        return equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(equation.params))

    guarded = jax.custom_jvp(function)
    guarded.defjvp(lambda arrays, tangents: call_guarded(lambda: jax.jvp(function, arrays, tangents)))
    return guarded


def _shapes(*arrays: Any, routine: Callable[..., Any]) -> Any:
    return jax.make_jaxpr(routine)(*arrays).out_avals


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, routine: Callable[..., Any]) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    results = _guarded.bind(*(batching.bdim_at_front(array, axis, size) for array, axis in pairs), routine=routine)
    return results, [0] * len(results)


def _derivative(arrays: Sequence[Any], tangents: Sequence[Any], *, routine: Callable[..., Any]) -> Any:
    """The routine's own derivative, whose routines are guarded in turn."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> list[Any]:
        given = dict(zip(moving, values, strict=True))
        return jax.tree.leaves(routine(*(given.get(i, array) for i, array in enumerate(arrays))))

    return call_guarded(lambda: jax.jvp(of_moving, [arrays[i] for i in moving], [tangents[i] for i in moving]))


def _transposed(cotangents: Sequence[Any], *arrays: Any, routine: Callable[..., Any]) -> Any:
    """The transpose of a routine. The only linear ones are solves, whose last argument is the right-hand side."""
    *matrices, side = arrays
    transpose = jax.linear_transpose(partial(routine, *matrices), side.aval)
    return [*[None] * len(matrices), *call_guarded(lambda: transpose(ad.instantiate_zeros(cotangents[0])))]


_guarded.def_impl(_in_turn)
_guarded.def_abstract_eval(_shapes)
mlir.register_lowering(_guarded, mlir.lower_fun(_in_turn))
batching.primitive_batchers[_guarded] = _batched
ad.primitive_jvps[_guarded] = _derivative
ad.primitive_transposes[_guarded] = _transposed
