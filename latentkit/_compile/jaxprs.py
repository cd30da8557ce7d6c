"""Rewriting a traced JAX program, one equation at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

RewriteRule = Callable[[JaxprEqn], JaxprEqn]  # it returns the equation itself if it does not apply


def call_rewritten(rule: RewriteRule, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with each of its equations rewritten by the rule."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jaxpr_as_fun(rewrite(closed, rule))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def rewrite(value: Any, rule: RewriteRule) -> Any:
    """`value` with every equation inside it rewritten, the innermost first; the same object if nothing changes."""
    if isinstance(value, JaxprEqn):
        params = {name: rewrite(each, rule) for name, each in value.params.items()}
        return rule(value if _same(params.values(), value.params.values()) else value.replace(params=params))
    if isinstance(value, Jaxpr):
        equations = [rewrite(equation, rule) for equation in value.eqns]
        return value if _same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        jaxpr = rewrite(value.jaxpr, rule)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, tuple | list):  # `cond` keeps its programs in a plain tuple, and `solve` in a named one
        parts = [rewrite(part, rule) for part in value]
        return value if _same(parts, value) else getattr(value, "_make", type(value))(parts)
    return value


def replaced_by(function: Callable[..., Any], equation: JaxprEqn) -> JaxprEqn:
    """An equation with the same inputs and outputs, which calls `function`."""
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
