"""Checks of the shape annotations while the tests run. Importing this first turns them on.

Methods take NumPy arrays as well as JAX's, so here an `Array` is anything with a shape and a dtype.
 Other annotations are left to pyright.
"""

import functools
import inspect
from typing import Any

import jaxtyping

jaxtyping.Array = Any
PACKAGES = ["latentkit.core", "latentkit.families", "latentkit.latent", "latentkit.models"]


def _is_shape(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def check(function):
    """For jaxtyping, which holds the axes' lengths for the duration of a call."""
    signature = inspect.signature(function)
    shapes = {name: each.annotation for name, each in signature.parameters.items() if _is_shape(each.annotation)}
    returns = signature.return_annotation if _is_shape(signature.return_annotation) else None
    if not shapes and returns is None:
        return function

    @functools.wraps(function)
    def checked(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        for name in [name for name in shapes if name in given]:
            if not isinstance(given[name], shapes[name]):
                raise TypeError(f"{name} is no {shapes[name]}")
        result = function(*arguments, **keywords)
        if returns is not None and not isinstance(result, returns):
            raise TypeError(f"the result is no {returns}")
        return result

    return checked


jaxtyping.install_import_hook(PACKAGES, "shapes.check")
