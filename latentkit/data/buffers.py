"""Buffers that compiled code can read in place, one window of fixed shape at a time."""

import math
import mmap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

MAX_BLOCK = 2048  # rows; every size of a block of independent rows divides it
ALIGNED = 16  # a view that starts at a multiple of this many rows is on a 64-byte boundary


def span(n_columns: int) -> int:
    """The number of independent rows that one compiled call sees. They take about 2 MB, however large the data."""
    return max(4, 128 // n_columns) * MAX_BLOCK


def grouped_span(n_columns: int, longest: int) -> int:
    """The number of rows in a window of whole groups.

    It is one of a few sizes, and has room for the longest group and its alignment.
    """
    return max(power_of_two(min(max(2**22 // n_columns, 2**15), 2**19)), power_of_two(longest)) + ALIGNED


def power_of_two(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()


def allocate(shape: tuple[int, ...], dtype: "DTypeLike", spare: int) -> np.ndarray:
    """Allocate `shape[0] + spare` rows, on the 64-byte boundary that XLA needs to read them without a copy.

    The spare rows let the last window have its full shape. Those that are never touched take no physical memory.
    """
    shape = (shape[0] + spare, *shape[1:])
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)


def buffered(values: np.ndarray, dtype: "DTypeLike", spare: int) -> np.ndarray:
    """A copy of `values` in a buffer."""
    buffer = allocate(values.shape, dtype, spare)
    buffer[: len(values)] = values
    return buffer


def gathered(values: np.ndarray, rows: np.ndarray, spare: int) -> np.ndarray:
    """`values[rows]` in a buffer, with no copy in between."""
    buffer = allocate((len(rows), *values.shape[1:]), values.dtype, spare)
    np.take(values, rows, axis=0, out=buffer[: len(rows)], mode="clip")  # "raise" would go through a copy
    return buffer


def slabs(n: int, n_columns: int, least: int = 1) -> Iterator[slice]:
    """Cut `n` rows into slabs: slices that are small enough to fit in the CPU's cache."""
    step = max(least, 2**16 // n_columns)
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


def mapped_slabs(array: np.ndarray, step: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a memory map in slabs of `step` rows, each with the position of its first row.

    Pages that have been read are released, or they would count as the process's memory. A copy-on-write map may hold
    changes, so its pages are kept.
    """
    shared = getattr(array, "mode", "c") != "c"
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    for number, start in enumerate(range(0, len(array), step)):
        if number % 8 == 0 and shared and isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            base.madvise(mmap.MADV_DONTNEED)
        yield start, np.asarray(array[start : start + step])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each start and length."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def edges_of(lengths: np.ndarray) -> np.ndarray:
    """The boundaries of consecutive groups with these lengths, from 0 to their sum."""
    return np.concatenate([[0], np.cumsum(lengths)])
