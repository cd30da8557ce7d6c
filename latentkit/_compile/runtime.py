"""Compilation, with no change to any global setting."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun, subjaxprs

from latentkit._compile.rewriting import rewritten
from latentkit._compile.tracer_errors import explained
from latentkit._util.forking import refuse_if_forked

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")

# These only make things faster, and XLA does not promise to keep them. One that it refuses is left out.
COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
    "xla_cpu_multi_thread_eigen": False,  # latentkit runs its own threads, one per window
    "xla_backend_optimization_level": 1,  # compiles sooner, and these small kernels run no slower
}
# JAX 0.10 still has its earlier code generator, which compiles in half the time. Some large passes then run slower.
FAST_COMPILE_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


class _Programs:
    """The compiled programs that are alive.

    Each takes up to a few thousand memory maps, Linux allows a process 65,530, and past that the compiler crashes. So
    when the programs together pass a budget, counted in operations, all are dropped and compile again on next use.
    """

    BUDGET = 60_000

    def __init__(self) -> None:
        self.by_function: dict[tuple[Callable[..., Any], bool], Callable[..., Any]] = {}
        self.size = 0
        self.refused: set[str] = set()  # compiler options

    def get(self, function: Callable[P, R], fast_compile: bool) -> Callable[P, R]:
        if self.size > self.BUDGET:
            self.by_function, self.size = {}, 0
        key = function, fast_compile
        return self.by_function.get(key) or self.by_function.setdefault(key, self._jit(*key))

    def _jit(self, function: Callable[P, R], fast_compile: bool) -> Callable[P, R]:
        @functools.wraps(function)
        def precise(*args: P.args, **kwargs: P.kwargs) -> R:
            with jax.default_matmul_precision("highest"), explained():
                closed, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
                self.size += _operations(closed.jaxpr)
                return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewritten(closed))())

        options = COMPILER_OPTIONS | (FAST_COMPILE_OPTIONS if fast_compile else {})
        return jax.jit(precise, compiler_options={name: options[name] for name in options if name not in self.refused})

    def drop_refused_options(self, error: Exception) -> bool:
        """Whether the error names any of the compiler options. If so, programs are made without them from now on."""
        named = {name for name in COMPILER_OPTIONS | FAST_COMPILE_OPTIONS if name in str(error)}
        if named:
            self.refused, self.by_function = self.refused | named, {}
        return bool(named)


def _operations(jaxpr: Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_operations, subjaxprs(jaxpr)))


_programs = _Programs()


def compiled(function: Callable[P, R], fast_compile: bool = False) -> Callable[P, R]:
    """Like `jax.jit`, but during each call float64 is enabled and float32 products use their full precision."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        refuse_if_forked()
        with jax.enable_x64(True):
            for _ in COMPILER_OPTIONS | FAST_COMPILE_OPTIONS:  # XLA names one refused option at a time
                try:
                    return _programs.get(function, fast_compile)(*args, **kwargs)
                except jax.errors.JaxRuntimeError as error:
                    if not _programs.drop_refused_options(error):
                        raise
            return _programs.get(function, fast_compile)(*args, **kwargs)

    return call


def on_device(tree: A) -> A:
    refuse_if_forked()
    with jax.enable_x64(True):
        return jax.device_put(tree)


def accelerated() -> bool:
    return jax.default_backend() != "cpu"
