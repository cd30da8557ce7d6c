"""Signatures that show the keywords which many functions share, although those are declared only once."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from latentkit.fitting.options import Options

F = TypeVar("F", bound=Callable[..., Any])
_DEFAULTS = {each.name: None if each.default is MISSING else each.default for each in fields(Options)}


def showing_keywords(function: F) -> F:
    """Replace `**keywords: Unpack[...]` by each keyword and its default, for `help` and `inspect.signature`."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    (declared,) = typing.get_args(rest.annotation)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS[name], annotation=annotation)
        for name, annotation in declared.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*named, *keywords])  # pyright: ignore[reportFunctionMemberAccess]
    return function
