"""Faster or differentiable replacements for some JAX operations. They apply to users' models and built-in ones."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from latentkit._compile import lapack
from latentkit._compile.jaxprs import call_rewritten, replaced_by, rewrite
from latentkit.core.numerics import log, log_gamma

ROUNDS = 32  # the most iterations of a while loop that is made differentiable
MANY = 256  # the number of values from which a vectorised function is faster
SHORT_SUM = 32  # the most terms in a sum that is written out


def _log(x: jax.Array) -> jax.Array:
    return jnp.where((x > 0) & (x < np.inf), log(x), jnp.where(x == 0, -np.inf, jnp.where(x > 0, x, np.nan)))


def _log1p(x: jax.Array) -> jax.Array:
    """The second term restores what the rounding of 1 + x lost."""
    whole = lax.optimization_barrier(1 + x)
    return _log(whole) + jnp.where((whole > 0) & (whole < 2), (x - (whole - 1)) / whole, 0)


def _lgamma(x: jax.Array) -> jax.Array:
    return lax.cond(((x > 0) & (x < 1e300)).all(), log_gamma, lax.lgamma, x)


# In float64 the CPU backend does not vectorise these, and they would cost more than the rest of most E-steps.
FUNCTIONS = {"log": _log, "log1p": _log1p, "lgamma": _lgamma}


def rewritten(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The program with its slow or unsafe CPU operations replaced. Results agree to rounding error."""
    return rewrite(closed, _for_the_cpu) if jax.default_backend() == "cpu" else closed


def with_short_sums_written_out(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with each short sum written as a chain of additions.

    Once it is mapped over rows, such a chain fuses with its terms, and a reduction does not.
    """

    def written_out(equation: JaxprEqn) -> JaxprEqn:
        terms: Any = equation.invars[0].aval if equation.primitive.name == "reduce_sum" else None
        if terms is None or not 0 < terms.size <= SHORT_SUM or len(equation.params["axes"]) < terms.ndim:
            return equation
        return replaced_by(lambda values: functools.reduce(jnp.add, values.ravel()), equation)

    return call_rewritten(written_out, function, *arguments)


def with_bounded_loops(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with each while loop cut off after `ROUNDS`, so that `grad` can go through it."""

    def bounded(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name != "while":
            return equation
        test, body = (jaxpr_as_fun(equation.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
        first, second = np.cumsum([equation.params["cond_nconsts"], equation.params["body_nconsts"]]).tolist()

        def scanned(*values: Any) -> Any:
            def step(carry: list[Any], _: None) -> tuple[list[Any], None]:
                continues = test(*values[:first], *carry)[0]
                if continues.ndim:  # mapped loops, each with its own end
                    new = body(*values[first:second], *carry)
                    return [
                        jnp.where(jnp.expand_dims(continues, range(continues.ndim, a.ndim)), a, b)
                        for a, b in zip(new, carry, strict=True)
                    ], None
                return lax.cond(continues, lambda: body(*values[first:second], *carry), lambda: carry), None

            return lax.scan(step, list(values[second:]), length=ROUNDS)[0]

        return replaced_by(scanned, equation)

    return call_rewritten(bounded, function, *arguments)


def _for_the_cpu(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name not in FUNCTIONS:
        return lapack.unbatched(equation)
    value: Any = equation.invars[0].aval
    slow = value.dtype == np.float64 and value.size >= MANY
    return replaced_by(FUNCTIONS[equation.primitive.name], equation) if slow else equation
