"""Checked rows, held once, in a buffer that compiled code can read in place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from latentkit.data.summary import Summary
from latentkit.data.tables import Picked, Source

MAX_BLOCK = 2048  # rows; every block size divides it


def span(n_columns: int) -> int:
    """Rows in the window that one compiled call sees: about 2 MB, whatever the number of rows."""
    return max(4, 128 // n_columns) * MAX_BLOCK


def allocate(shape: tuple[int, ...], dtype: Any, n_columns: int) -> np.ndarray:
    """Room for `shape[0]` rows and one more window, on the 64-byte boundary that XLA needs to read without a copy.

    The spare window is never touched past the last block, so it takes no physical memory.
    """
    shape = (shape[0] + span(n_columns), *shape[1:])
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)


def pad(buffer: np.ndarray, n: int) -> np.ndarray:
    """Repeat the last of `n` real rows up to the end of its block."""
    buffer[n : n + -n % MAX_BLOCK] = buffer[n - 1]
    return buffer


@dataclass(frozen=True, eq=False)
class Dataset:
    """Complete, finite rows with positive weights."""

    x_buffer: np.ndarray
    weights_buffer: np.ndarray | None  # None when every weight is 1
    n: int
    columns: tuple[str, ...] | None = None
    kept: np.ndarray | None = None  # which input rows these are; None when all of them
    n_empty: int = 0
    picked: Picked | None = None

    @classmethod
    def of(cls, x: np.ndarray, weights: np.ndarray | None = None) -> "Dataset":
        """A copy of rows that are already checked."""
        n, d = x.shape
        buffer = allocate(x.shape, x.dtype, d)
        buffer[:n] = x
        return cls(pad(buffer, n), None if weights is None else beside(weights, x.dtype, d), n)

    @property
    def x(self) -> np.ndarray:
        return self.x_buffer[: self.n]

    @property
    def weights(self) -> np.ndarray:
        if self.weights_buffer is None:
            return np.broadcast_to(np.ones((), self.x_buffer.dtype), self.n)
        return self.weights_buffer[: self.n]

    @cached_property
    def total_weight(self) -> float:
        return float(self.n if self.weights_buffer is None else self.weights.sum(dtype=np.float64))

    @property
    def n_effective(self) -> float:
        """The rows that stand behind the data: weights count as repeats, but small ones remove no row."""
        return max(self.total_weight, self.n)

    @cached_property
    def summary(self) -> Summary:
        return Summary(self.x, self.columns)

    def subset(self, chosen: np.ndarray) -> "Dataset":
        weights = None if self.weights_buffer is None else self.weights[chosen]
        return replace(Dataset.of(self.x[chosen], weights), columns=self.columns)

    def draw(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of a random sample, and how often each was drawn."""
        if self.weights_buffer is None:
            return np.sort(rng.choice(self.n, size, replace=False, shuffle=False)), np.ones(size)
        ends = np.cumsum(self.weights, dtype=np.float64)
        return np.unique(np.searchsorted(ends, rng.random(size) * ends[-1]), return_counts=True)

    def refuse_lost_precision(self, source: Source) -> None:
        """Raise if narrowing the source to this dtype has rounded a column's variation away."""
        if self.x.dtype == np.float64:
            return
        sample = self.summary.sample
        coarse = self.summary.epsilon * np.abs(sample).max(axis=0) > 0.01 * sample.std(axis=0)
        rows = np.arange(min(self.n, 64)) if self.kept is None else np.flatnonzero(self.kept)[:64]
        for column in np.flatnonzero(coarse).tolist():
            given = np.array([source.value(row, column) for row in rows.tolist()])
            if np.ptp(given) > 0 and (given != self.x[: len(rows), column]).any():
                raise ValueError(
                    f"{self.x.dtype} cannot hold {self.summary.names(np.array([column]))}: its values, near "
                    f"{given[0]:g}, are too large for their spread. Subtract that offset, or use dtype='float64'."
                )

    def restore(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """A value for each input row, with `fill` for those that were left out."""
        if self.kept is None:
            return values
        full = np.empty((len(self.kept), *values.shape[1:]), values.dtype)
        full[self.kept], full[~self.kept] = values, fill
        return full


def beside(values: np.ndarray, dtype: Any, n_columns: int) -> np.ndarray:
    """A value a row, laid out like the rows' own buffer."""
    buffer = allocate(values.shape, dtype, n_columns)
    buffer[: len(values)] = values
    return pad(buffer, len(values))


def as_dataset(source: Source, weights: np.ndarray | None, dtype: np.dtype) -> Dataset:
    """Copy and check the source. Rows with no values, or with weight zero, are left out."""
    n, d = source.shape
    buffer = allocate((n, d), dtype, d)
    with np.errstate(over="ignore"):  # a value that overflows the dtype is named below
        source.copy_to(buffer[:n])
    limit = float(np.sqrt(np.finfo(dtype).max)) / 1e3  # sums of squares must not overflow
    kept = None
    for rows in _slabs(n, d):
        slab = buffer[rows]
        if not (-limit < slab.min() and slab.max() < limit):  # false for NaN too
            kept = np.ones(n, bool) if kept is None else kept
            kept[rows] = ~np.isnan(slab).all(axis=1)
            _refuse_bad_cells(source, kept[rows, None] & ~(np.abs(slab) < limit), rows.start, dtype)
    n_empty = 0 if kept is None else n - int(kept.sum())
    if weights is not None:
        check_weights(weights, kept, source)
        if not (weights > 0).all():
            kept = weights > 0 if kept is None else kept & (weights > 0)
    if kept is not None:
        n = _compact(buffer, kept)
    if weights is not None and n:
        weights = beside(weights if kept is None else weights[kept], dtype, d)
    return Dataset(pad(buffer, n), weights if n else None, n, source.columns, kept, n_empty, source.picked)


def _slabs(n: int, d: int) -> Iterator[slice]:
    step = max(1, 2**16 // d)
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


def _refuse_bad_cells(source: Source, bad: np.ndarray, first_row: int, dtype: np.dtype) -> None:
    if not bad.any():
        return
    row, column = (int(i) for i in np.argwhere(bad)[0])
    value, place = source.value(first_row + row, column), source.place(first_row + row, column)
    if np.isnan(value):
        raise ValueError(
            f"The value in {place} is missing (NaN). Only complete rows can be used: "
            "drop or fill the incomplete rows, or leave that column out."
        )
    if np.isinf(value):
        raise ValueError(f"The value in {place} is {value}. Every value must be finite.")
    raise ValueError(f"The value in {place} is {value:g}, too large to square in {dtype}. Change that column's units.")


def check_weights(weights: np.ndarray, kept: np.ndarray | None, source: Source) -> None:
    bad = ~(np.isfinite(weights) & (weights >= 0))
    rows: Sequence[int] = np.flatnonzero(bad if kept is None else bad & kept)[:1].tolist()
    if rows:
        raise ValueError(
            f"The weight of {source.place(rows[0])} is {weights[rows[0]]}. Weights must be finite and not negative."
        )


def _compact(buffer: np.ndarray, kept: np.ndarray) -> int:
    """Move the kept rows to the front, in place, and count them."""
    end = 0
    for rows in _slabs(len(kept), buffer.shape[1]):
        moved = buffer[rows][kept[rows]]
        buffer[end : end + len(moved)] = moved
        end += len(moved)
    return end
