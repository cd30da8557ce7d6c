"""Turning the usual mistakes in traced code into errors that point at the user's own line."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax

_REMEDIES = {
    jax.errors.TracerArrayConversionError: "passes a traced value to NumPy. Use jax.numpy there",
    jax.errors.TracerBoolConversionError: "uses a traced value in a Python if, while, and or or. Use jnp.where there",
    jax.errors.NonConcreteBooleanIndexError: "selects by a traced mask, which changes a shape. Multiply by it",
    jax.errors.TracerIntegerConversionError: "needs a Python int of a traced value. Take sizes from shapes",
    jax.errors.ConcretizationTypeError: "needs the Python value of a traced array. Keep it an array",
}
_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(jax.__file__).parents[1]), sysconfig.get_path("stdlib"))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except tuple(_REMEDIES) as error:
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame.f_code, line) for frame, line in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)]
        if not own:
            raise
        code, line = own[-1]
        remedy = next(text for kind, text in _REMEDIES.items() if isinstance(error, kind))
        raise ValueError(
            f"{code.co_qualname} ({code.co_filename}, line {line}) {remedy}. JAX compiles this method; to run it on "
            "plain values, use lk.testing.step_through."
        ) from error
