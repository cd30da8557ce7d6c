"""Checking that a table's dates and times agree with the order of its rows, which is taken as the order of steps."""

import datetime
import re
import warnings
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from latentkit.data import identifiers
from latentkit.data.tables import Source, TableSource

_MONTH = r"[A-Za-z]{3,9}\.?"
_LIKE_A_DATE = (
    rf"(\d{{4}}([-/.M]\d|-?Q[1-4])|\d\d?[-/.](\d\d?[-/.]\d\d|\d{{4}}\b)|(\d\d?[- ]?)?{_MONTH}[- ]?(\d\d?,? )?\d\d).*"
)
# Date formats that pandas does not guess, as Stata, SAS, Excel and statistical offices write them.
_FORMATS = ["%d%b%Y", "%d%b%Y %H:%M:%S", "%d%b%Y:%H:%M:%S", "%d-%b-%y", "%b-%y", "%m/%Y", "%YM%m", "%YQ%m", "%Y-Q%m"]
_FORMATS += [f"{date} %I:%M{seconds} %p" for date in ("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y") for seconds in ("", ":%S")]
_NAMED_LIKE_TIME = r"(?i)t|time|timestamp|date|year|day|week|step|wave|visit|trial"


class Kind(IntEnum):
    """How certain it is that a column holds times, from the least certain to the most."""

    COUNT = auto()
    NAMED = auto()  # a count or other distinct numbers, under a name such as "time"
    DATE = auto()


class Clock(NamedTuple):
    """A column, or an index, that may tell the time."""

    name: str  # for messages
    cells: np.ndarray
    readings: list[np.ndarray]  # as floats, with NaN for missing. A date such as 01/02/2021 reads two ways
    kind: Kind


def refuse_out_of_order(source: Source, groups: np.ndarray) -> None:
    """Raise if time goes backwards within a group.

    Only the clocks of the most certain kind count, and it is enough that one of them is in order.
    """
    if not isinstance(source, TableSource) or source.notes.keep_order:
        return
    if not groups.any() and any(_is_sorted_iso(source.table.get_column(label)) for label in source.labels.values()):
        return
    clocks = list(_clocks(source, groups))
    clocks = [clock for clock in clocks if clock.kind == max(each.kind for each in clocks)]
    faults = [[_first_step_back(times, groups) for times in clock.readings] for clock in clocks]
    if not clocks or any(None in each for each in faults):
        return
    name, cells, *_ = clocks[0]
    before, after = max(filter(None, faults[0]))
    raise ValueError(
        f"The steps are out of order: {name} goes back from {cells[before]} to {cells[after]} at "
        f"{source.place(after)}. Sort the rows by it or, if there are several sequences, give the groups. If the rows "
        "are in the right order, drop it from the table, or read the file with --keep-order or keep_order=True."
    )


def may_tell_time(name: str, cells: np.ndarray) -> bool:
    """Whether a column may hold times, judged by a file's first rows, before the groups are known."""
    if cells.dtype.kind in "fiu":
        return bool(re.fullmatch(_NAMED_LIKE_TIME, name)) or identifiers.is_whole(cells[cells == cells])
    return bool(_date_readings(cells))


def _is_sorted_iso(column: Any) -> bool:
    """Whether a column holds rising dates such as 2021-03-01. Comparing them as text is far quicker than parsing."""
    import narwhals as nw

    if column.dtype != nw.String or column.null_count() or not re.match(r"\d{4}-\d\d-\d\d", str(column[0])):
        return False
    return bool(column[0] != column[-1] and (column[1:] >= column[:-1]).all())


def _clocks(source: TableSource, groups: np.ndarray) -> Iterator[Clock]:
    """Yield the columns and indexes that may hold times and vary within a group. Ids and row numbers do not count."""
    names = [name for name in source.labels if name not in source.names and not identifiers.named_like_an_id(name)]
    candidates = [(f"the column {name!r}", name, source.raw(name)) for name in names]
    for title, name, cells in [*candidates, *_indexes(source.table.to_native())]:
        numeric = cells.dtype.kind in "fiu"
        kind = _kind_of_numbers(name, cells, groups) if numeric else Kind.DATE
        if kind is not None:
            readings = [cells.astype(float)] if numeric else _date_readings(cells)
            if readings and np.nan_to_num(identifiers.steps_within(readings[0], groups)).any():
                yield Clock(title, cells, readings, kind)


def _kind_of_numbers(name: str, cells: np.ndarray, groups: np.ndarray) -> Kind | None:
    seen = np.isfinite(cells)
    values = cells[seen]
    named = re.fullmatch(_NAMED_LIKE_TIME, name)
    if not len(values):
        return None
    if identifiers.is_date(values):
        return Kind.DATE
    if identifiers.is_time_index(values, groups[seen] if groups.any() else None):
        return Kind.NAMED if named else Kind.COUNT
    return Kind.NAMED if named and len(values) >= identifiers.LEAST_ROWS and identifiers.is_distinct(values) else None


def _indexes(table: Any) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the title, name and values of each level of a pandas index.

    A numeric level counts only if it has a name, since sorting a table by time leaves its row numbers shuffled.
    """
    index: Any = getattr(table, "index", None)
    if not hasattr(index, "nlevels"):
        return
    for level in map(index.get_level_values, range(index.nlevels)):
        named = level.name is not None and not identifiers.named_like_an_id(str(level.name))
        if named or level.dtype.kind not in "fiu":
            yield f"the index {level.name!r}" if named else "the index", str(level.name), level.to_numpy()


def _date_readings(cells: np.ndarray) -> list[np.ndarray]:
    """The ways in which all the cells can be read as dates; none if they are not dates."""
    import pandas as pd

    column: Any = pd.Series(cells[:1000]).dropna()
    first = column.iloc[0] if len(column) else None
    if isinstance(first, pd.Period):
        return [_as_floats(pd.PeriodIndex(cells).to_timestamp())]
    if isinstance(first, datetime.timedelta):
        return [_as_floats(pd.to_timedelta(cells, errors="coerce"))]
    if isinstance(first, datetime.date):
        return [_as_floats(pd.to_datetime(cells, utc=True, errors="coerce"))]
    if not (isinstance(first, str) and re.fullmatch(_LIKE_A_DATE, first.strip())):
        return []
    readings = (_as_floats(pd.to_datetime(cells, format=each, utc=True, errors="coerce")) for each in _formats(first))
    return [times for times in readings if np.isnan(times).sum() <= pd.isna(cells).sum() + len(cells) // 20]


def _formats(cell: str) -> list[str]:
    """The date formats that the cell may have, such as one with the day first and one with the month first."""
    from pandas.tseries.api import guess_datetime_format

    if re.match(r"\d{4}-\d\d", cell):
        return ["ISO8601"]
    # pandas guesses no format for a year of two digits.
    longer, shortened = re.subn(r"^(\d\d?[-/.]\d\d?[-/.])(\d\d)\b", r"\g<1>20\2", cell)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns when the day cannot be where it was asked to look
        found = [guess_datetime_format(longer, dayfirst=first) for first in (False, not cell[:4].isdecimal())]
    found = [each.replace("%Y", "%y") if shortened else each for each in found if each and "%y" in each.lower()]
    return list(dict.fromkeys([*found, *(each for each in _FORMATS if _parses(cell, each))]))


def _parses(cell: str, pattern: str) -> bool:
    try:
        return bool(datetime.datetime.strptime(cell, pattern))
    except ValueError:
        return False


def _as_floats(times: Any) -> np.ndarray:
    return np.where(times.isna(), np.nan, times.asi8)


def _first_step_back(times: np.ndarray, groups: np.ndarray) -> tuple[int, int] | None:
    """Two rows that follow one another in a group, of which the second is the earlier."""
    rows = np.flatnonzero(~np.isnan(times))
    rows = rows[np.argsort(groups[rows], kind="stable")]
    back = np.flatnonzero((np.diff(times[rows]) < 0) & (np.diff(groups[rows]) == 0))
    return (int(rows[back[0]]), int(rows[back[0] + 1])) if len(back) else None
