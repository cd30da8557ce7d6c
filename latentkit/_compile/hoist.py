"""Take out of the loop over blocks whatever does not depend on the block.

XLA does not do this on the CPU. Without it, a model that factorises its parameters in the E-step would do so again for
every block, and features that both halves of an E-step need would be built twice.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], Any]:
    """Compute now the part of `function` that does not depend on its arguments.

    Returns a function that computes the rest, and the shapes of its result.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr = _without_repeats(closed)
    varying, once, each = set(jaxpr.invars), [], []
    for equation in jaxpr.eqns:
        if equation.effects or varying.intersection(_variables(equation.invars)):
            varying.update(equation.outvars)
            each.append(equation)
        else:
            once.append(equation)
    used = dict.fromkeys(_variables([*(atom for equation in each for atom in equation.invars), *jaxpr.outvars]))
    carried = [variable for variable in used if variable not in varying]
    before = jaxpr.replace(invars=[], outvars=carried, eqns=once, effects=frozenset())
    values = jaxpr_as_fun(ClosedJaxpr(before, closed.consts))()
    rest = jaxpr_as_fun(ClosedJaxpr(jaxpr.replace(constvars=carried, eqns=each), values))

    def per_block(*arguments: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(shapes), rest(*jax.tree.leaves(arguments)))

    return per_block, shapes


def _without_repeats(closed: ClosedJaxpr) -> Jaxpr:
    """The same computation, in which equal operations on equal values are done once."""
    first: dict[Any, Any] = {}
    alias = {
        variable: first.setdefault(_contents(value), variable)
        for variable, value in zip(closed.jaxpr.constvars, closed.consts, strict=True)
        if not isinstance(value, jax.Array)
    }

    def renamed(atoms: Iterable[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else alias.get(atom, atom) for atom in atoms]

    equations = []
    for equation in closed.jaxpr.eqns:
        equation = equation.replace(invars=renamed(equation.invars))
        inputs = tuple(
            (_contents(atom.val), atom.aval) if isinstance(atom, Literal) else atom for atom in equation.invars
        )
        outputs = tuple(map(type, equation.outvars))  # an output that nothing reads has a type of its own
        earlier = first.setdefault((equation.primitive, inputs, outputs, *equation.params.items()), equation)
        if earlier is equation or equation.effects:
            equations.append(equation)
        else:
            alias.update(zip(equation.outvars, earlier.outvars, strict=True))
    return closed.jaxpr.replace(eqns=equations, outvars=renamed(closed.jaxpr.outvars))


def _contents(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
