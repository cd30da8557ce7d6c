"""Checks of single arguments, with errors that name the value and the way out."""

import difflib
import errno
import numbers
from collections.abc import Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Any

import numpy as np


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int, if it is one within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name}={value} is past the limit of {most:,}.")
    return int(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """`value`, if it is among `choices`."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known.{suggest(value, choices)} Choose from {listed(choices, 20)}.")
    return value


def known_keywords(keywords: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    if unknown := set(keywords) - set(known):
        name = next(iter(unknown))
        raise TypeError(f"There is no keyword {name!r}.{suggest(name, known)} The keywords are {listed(known, 20)}.")


class OutsideError(OSError):
    """The cluster or the source of the data failed, and not the model that was being fitted."""


def is_outside_fault(error: BaseException) -> bool:
    """Whether the machine, the data's source or the cluster failed, rather than the model.

    Such a failure must stop a comparison of models. Otherwise another model would win by default.
    """
    if isinstance(error, OutsideError | TimeoutError | ConnectionError | MemoryError | CancelledError):
        return True
    if isinstance(error, OSError):
        return error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ESTALE)
    return "RESOURCE_EXHAUSTED" in str(error)  # XLA's way to run out of memory


def suggest(value: Any, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing."""
    folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(value).casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def listed(items: Iterable[Any], most: int = 12) -> str:
    """The items joined by commas, cut short when there are many."""
    items = [str(item) for item in items]
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def sentences(*parts: str | None) -> str | None:
    """Join the sentences that are not empty, each once. Return None if there are none."""
    return " ".join(dict.fromkeys(filter(None, parts))) or None


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def estimate(estimates: Mapping[str, Any], name: str, shape: tuple[int | None, ...], copy: bool = True) -> np.ndarray:
    """The finite float64 array stored under `name`. None in `shape` stands for any length."""
    if name not in estimates:
        raise ValueError(f"The estimates have no {name!r}; they have {listed(map(repr, estimates)) or 'no entries'}.")
    try:
        value = np.array(estimates[name], dtype=np.float64, copy=True if copy else None)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The estimate {name!r} is not an array of numbers: {error}") from None
    if value.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, value.shape, strict=True)):
        wanted = " x ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"The estimate {name!r} must have shape {wanted}, got {value.shape}.")
    if not value.size or not np.isfinite(value).all():
        raise ValueError(f"The estimate {name!r} is empty or holds a value that is not finite.")
    return value
