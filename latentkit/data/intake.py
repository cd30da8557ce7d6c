"""Copying a source into a dataset, once: labels are coded, groups are brought together and values are checked."""

import functools
import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import counted
from latentkit._util.threads import parallel_map
from latentkit.data.buffers import allocate, buffered, edges_of, slabs
from latentkit.data.conditions import Conditions
from latentkit.data.dataset import Dataset, Origin, spare_rows
from latentkit.data.files.options import MISSING
from latentkit.data.gaps import stand_in
from latentkit.data.schema import Alphabet, Labels, Schema, Symbol, as_symbol, encode, factorise
from latentkit.data.tables import Source, as_numbers

SLABS_PER_TASK = 8  # a thread takes this many at once, so that two threads seldom touch the same huge page


class Groups(NamedTuple):
    """The input's groups, numbered in order of first appearance."""

    lengths: np.ndarray
    codes: np.ndarray | None = None  # each row's group, or -1; None when the groups simply follow one another
    column: str | None = None  # the column that holds the ids
    ids: list[Symbol] | None = None

    def of_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths) if self.codes is None else self.codes


def as_groups(source: Source, groups: Any, lengths: Any) -> Groups | None:
    n = source.shape[0]
    list_lengths = source.place.lengths
    if sum(given is not None for given in (groups, lengths, list_lengths)) > 1:
        raise ValueError("Give the sequences in one way only: as a list, by groups or by lengths.")
    if groups is not None:
        if isinstance(groups, list | tuple) and len(groups) < n and all(map(source.column_of, groups)):
            raise ValueError(f"groups takes one column, got {groups!r}. Join them into one id.")
        codes, ids = factorise(source.per_row("groups", groups, numeric=False))
        _refuse_missing_id(source, codes, ids)
        together = codes[0] == 0 and (codes[1:] >= codes[:-1]).all()
        sizes = np.bincount(codes + 1, minlength=len(ids) + 1)[1:]
        return Groups(sizes, None if together else codes, source.column_of(groups), ids)
    if lengths is not None:
        lengths = np.atleast_1d(as_numbers(lengths, "lengths"))
        if lengths.ndim > 1 or not ((lengths >= 1) & (lengths == np.floor(lengths))).all():
            raise ValueError(f"lengths must be a list of whole numbers of at least 1, got {lengths}.")
        if lengths.sum() != n:
            raise ValueError(f"The lengths sum to {lengths.sum():,.0f}, but the data has {counted(n, 'row')}.")
        return Groups(lengths.astype(int))
    return None if list_lengths is None else Groups(list_lengths)


def _refuse_missing_id(source: Source, codes: np.ndarray, ids: list[Symbol]) -> None:
    """Raise for a marker such as NA among numeric ids. Among words it is an ordinary id, as for Namibia."""
    if not ids or not isinstance(ids[0], str):
        return
    na_values = [each for each in MISSING[1:] if each in ids]
    if na_values and all(each in na_values or str(each).replace(".", "").isdecimal() for each in ids):
        row = int((codes == ids.index(na_values[0])).argmax())
        raise ValueError(
            f"The group of {source.place(row)} is missing ({na_values[0]}). Correct that row, or leave it out."
        )


def as_weights(source: Source, weights: Any, groups: Groups | None) -> np.ndarray:
    """Return one weight per row, given one per row or one per group."""
    if groups is None:
        return source.per_row("weights", weights)
    if groups.ids is not None and hasattr(weights, "items") and len(weights) == len(groups.ids) < source.shape[0]:
        by_id = {as_symbol(key): value for key, value in weights.items()}  # a dict, or a series with an index
        absent = [name for name in groups.ids if name not in by_id]
        if absent:
            raise ValueError(f"weights is keyed by group, and has no entry for {absent[0]!r}.")
        weights = [by_id[name] for name in groups.ids]
    weights = np.atleast_1d(source.values("weights", weights))
    if weights.shape == source.shape[:1]:
        return weights
    if weights.shape != groups.lengths.shape:
        raise ValueError(
            f"weights needs a value for each of the {counted(len(groups.lengths), 'group')}, or for each of the "
            f"{source.shape[0]:,} rows; got shape {weights.shape}."
        )
    return weights[groups.of_rows()]


class Empty(Enum):
    """Which rows with no values are kept. In a sequence, leaving one out would join its neighbours."""

    NONE = auto()
    INNER = auto()  # those that are followed, in their group, by a row with values
    ALL = auto()  # those, and any others whose covariates and extras are complete


def as_dataset(
    source: Source,
    dtype: np.dtype,
    weights: np.ndarray | None = None,
    groups: Groups | None = None,
    labels: Mapping[int, Labels] | None = None,
    empty: Empty = Empty.NONE,
    conditions: Conditions | None = None,
) -> Dataset:
    """Copy and check a source. Rows of weight zero are left out, and so are empty rows unless `empty` keeps them."""
    conditions = conditions or Conditions()
    n, d = source.shape
    place = source.place
    coded: dict[int, np.ndarray] = {}
    alphabets: list[Alphabet | None] = [None] * d
    for j, (alphabet,) in (labels or {}).items():
        coded[j], alphabets[j] = encode(source.cells(j), alphabet, lambda row, j=j: place(row, j))
    spare = spare_rows(d, None if groups is None else edges_of(groups.lengths))
    buffer = allocate((n, d), dtype, spare)
    observed = None if _copy_is_complete(source, buffer[:n], coded) else stand_in(buffer[:n], list(coded))
    filled = None if observed is None else _kept_rows(np.asarray(observed.any(axis=1)), groups, conditions, empty)
    kept = filled
    origin = Origin(n, n_empty=0 if filled is None else n - int(filled.sum()))
    if weights is not None:
        check_weights(weights, filled, source)
        if not (weights > 0).all():
            kept = weights > 0 if filled is None else filled & (weights > 0)
    rows = None if kept is None else np.flatnonzero(kept)
    edges = None
    if groups is not None:
        _check_groups(source, groups, filled, weights)
        lengths = groups.lengths if rows is None else np.bincount(groups.of_rows()[rows])
        if groups.codes is not None:
            order = np.argsort(groups.codes if rows is None else groups.codes[rows], kind="stable")
            rows = order if rows is None else rows[order]
        edges = edges_of(lengths[lengths > 0])
        origin = origin._replace(groups=np.flatnonzero(lengths), n_groups=len(groups.lengths), column=groups.column)
    if rows is not None:
        n = len(rows)
        weights = None if weights is None else weights[rows]
        # Rows that keep their order move forward in place, a slab at a time.
        same_order = groups is None or groups.codes is None
        for slab in slabs(n, d) if same_order else [slice(n)]:
            buffer[slab] = buffer[rows[slab]]
    weights = buffered(weights, dtype, spare) if weights is not None and n else None
    origin = origin._replace(rows=rows, picked=source.picked, place=place, na_values=tuple(source.notes.missing))
    if observed is not None and not (observed if rows is None else observed[rows]).all():
        conditions = conditions._replace(observed=observed)
    beside = conditions.map(lambda v: buffered(v if rows is None else v[rows], v.dtype, spare))
    return Dataset(buffer, weights, n, Schema(source.columns, tuple(alphabets)), edges, origin, beside)


@functools.cache
def _largest(dtype: np.dtype) -> float:
    """The limit on a value, so that sums of squares do not overflow."""
    return math.sqrt(np.finfo(dtype).max) / 1e3


def in_range(x: np.ndarray) -> bool:
    """Whether every value is small enough to square and sum. NaN is not."""
    return bool(-_largest(x.dtype) < x.min() and x.max() < _largest(x.dtype))


def _copy_is_complete(source: Source, x: np.ndarray, coded: Mapping[int, np.ndarray]) -> bool:
    """Fill `x`, and say whether no cell is missing. Each slab is checked while it is still in the cache."""
    write = source.writer(x, coded)
    all_slabs = source.slabs()

    def copy_and_check(rows: slice) -> bool:
        write(rows)
        return in_range(x[rows])

    def copy_and_list_faulty(first: int) -> list[slice]:
        with np.errstate(over="ignore"):  # a value that overflows the dtype is named below
            return [rows for rows in all_slabs[first : first + SLABS_PER_TASK] if not copy_and_check(rows)]

    found = [
        rows for some in parallel_map(copy_and_list_faulty, range(0, len(all_slabs), SLABS_PER_TASK)) for rows in some
    ]
    for rows in found:
        if (large := np.abs(x[rows]) >= _largest(x.dtype)).any():
            row, column = np.argwhere(large)[0].tolist()
            value = float(source.numbers(column)[rows.start + row])
            raise ValueError(f"The value in {source.place(rows.start + row, column)} is {_fault(value, x.dtype)}")
    return not found


def _kept_rows(filled: np.ndarray, groups: Groups | None, conditions: Conditions, empty: Empty) -> np.ndarray | None:
    """A mask of the rows to keep, or None to keep them all. `filled` marks the rows with an observed value."""
    if empty is not Empty.NONE:
        codes = np.arange(len(filled)) if groups is None else groups.of_rows()
        kept = filled
        if empty is Empty.ALL:
            inputs = [v for v in (conditions.covariates, *(conditions.extras or {}).values()) if v is not None]
            kept = filled | np.all([np.isfinite(v).reshape(len(v), -1).all(axis=1) for v in inputs], axis=0)
        last = np.full(codes.max() + 2, -1)
        last[codes[kept]] = np.flatnonzero(kept)
        filled = filled | ((np.arange(len(codes)) <= last[codes]) & (codes >= 0))
    return None if filled.all() else filled


def _fault(value: float, dtype: np.dtype) -> str:
    if np.isinf(value):
        return f"{value}. Every value must be finite."
    return f"{value:g}, too large to square in {dtype}. Change that column's units."


def check_weights(weights: np.ndarray, filled: np.ndarray | None, source: Source) -> None:
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if filled is not None:
        bad = bad & filled
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"The weight of {source.place(row)} is {weights[row]}. Weights must be finite and not negative."
        )


def _check_groups(source: Source, groups: Groups, filled: np.ndarray | None, weights: np.ndarray | None) -> None:
    if filled is None and weights is None and groups.codes is None:
        return
    codes = groups.of_rows()
    rows = np.arange(len(codes)) if filled is None else np.flatnonzero(filled)
    ungrouped = rows[codes[rows] < 0]
    if len(ungrouped):
        raise ValueError(f"The group of {source.place(int(ungrouped[0]))} is missing.")
    last = np.full(len(groups.lengths) + 1, -1)
    last[codes[rows]] = rows
    if weights is not None:
        unequal = rows[weights[rows] != weights[last[codes[rows]]]]
        if len(unequal):
            row = int(unequal[0])
            other = int(last[codes[row]])
            raise ValueError(
                f"A group or sequence has one weight, but {source.place(row)} has {weights[row]:g} and "
                f"{source.place(other)} has {weights[other]:g}."
            )


def refuse_lost_precision(data: Dataset, source: Source) -> None:
    """Raise if narrowing the source to the dataset's dtype has rounded a column's variation away."""
    if data.x.dtype == np.float64:
        return
    sample = data.summary.sample
    coarse = data.summary.epsilon * np.abs(sample).max(axis=0) > 0.01 * sample.std(axis=0)
    for column in np.flatnonzero(coarse).tolist():
        given = data.x[:64, column] if data.schema.alphabets[column] else data.gather(source.numbers(column))[:64]
        seen = ~np.isnan(given)
        if seen.any() and np.ptp(given[seen]) and (given != data.x[:64, column])[seen].any():
            raise ValueError(
                f"{data.x.dtype} cannot hold {data.summary.names(np.array([column]))}: its values, near "
                f"{given[seen][0]:g}, are too large for their spread. Subtract that offset, or use dtype='float64'."
            )
