"""Detecting rows of totals, subtotals and means, which would pass for far outliers.

They are recognised by their values. A row is a total if it equals the sum of the rows between it and an end of the
table, and that is too unlikely to be chance. Each further subtotal, counted from the one before, adds evidence.
"""

import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latentkit.data.tables import Frame

LAST_ROWS = 6  # the rows at the end that are searched for means, and for the word "total"
# The rows at each end and the far rows are examined one by one, in this many columns. The other rows are summed.
END_ROWS, MOST_FAR_ROWS, MOST_COLUMNS = 1000, 100, 12
ROUNDING_ROWS = 100  # the rows that are examined to see how a column is rounded
FAR = 20  # a value is far if it is this many times its column's typical size
MOST_SUBTOTALS, LEAST_FOR_A_MEAN = 4, 5
UNLIKELY = 1e-5  # a coincidence with a smaller chance than this is not believed
USUAL_PLACE = 1e-3  # multiplies the chance if a far row stands at an end, or has a label unlike the others'
PARTIAL = 300  # multiplies the chance if some of the row's numbers are not sums
# A sum of many like terms is several times the largest, so a last row that equals it is no chance outlier.
SURE_RATIO, FAR_RATIO = 8, 1.5  # of a sum to its largest term: enough to be sure, and enough to count as far
MOST_CANDIDATES = 20  # the rows whose chance is computed
_WORDS = re.compile(
    r"(?i)((grand |sub-?)?(totals?|totale|totaal)|sums?|summe|overall|(ins)?gesamt|итого|合计|合計|总计"
    r"|means?|averages?|mittelwert|durchschnitt|moyenne|promedio):?"
)


class _Rows(NamedTuple):
    """A condensed table, rows by columns. One row that holds their sums replaces each long run of ordinary rows."""

    values: np.ndarray  # 0 where missing
    counts: np.ndarray  # the number of cells that were summed into each value
    positions: np.ndarray  # each row's position in the table, or -1 for a summed run

    def take(self, rows: slice) -> "_Rows":
        return _Rows(*(each[rows] for each in self))


class Totals:
    """Looks for rows of totals in a file's tables, which are added in turn. It keeps only a summary of each."""

    def __init__(self, path: Path, footer: int) -> None:
        self.path, self.footer = path, footer
        self.names: list[str] = []
        self.kept: list[_Rows] = []
        self.n_rows = 0

    def add(self, table: Frame, last: bool) -> None:
        """Take in the next table. After the last one, raise if any row holds the sums or the means of others."""
        if not self.n_rows:
            step = 1 + len(table) // END_ROWS
            numeric = (name for name, dtype in table.dtypes.items() if dtype.kind in "iuf")
            self.names = list(itertools.islice((name for name in numeric if table[name][::step].any()), MOST_COLUMNS))
        if self.names and len(table):
            self.kept.append(self._condensed(table, last))
        self.n_rows += len(table)
        if last and self.n_rows > 2 and (position := self._summary_row(table)) is not None:
            raise ValueError(self._message(position, table))

    def _condensed(self, table: Frame, last: bool) -> _Rows:
        n = len(table)
        columns = [_numbers(table.get(name), n) for name in self.names]
        single = np.zeros(n, bool)
        single[: max(END_ROWS - self.n_rows, 0)] = True
        single[max(n - END_ROWS, 0) if last else n :] = True
        if n > END_ROWS:
            for column in columns:
                limit = FAR * np.abs(np.nan_to_num(column[:: n // END_ROWS])).mean()
                single[np.flatnonzero((column > limit) | (column < -limit))[:MOST_FAR_ROWS]] = True
        starts = np.flatnonzero(single | np.r_[True, single[:-1]])
        values, counts = np.empty((2, len(starts), len(columns)))
        for j, column in enumerate(columns):
            seen = np.isfinite(column)
            whole = seen.all()
            values[:, j] = np.add.reduceat(column if whole else np.where(seen, column, 0), starts)
            counts[:, j] = np.diff(starts, append=n) if whole else np.add.reduceat(seen, starts, dtype=int)
        return _Rows(values, counts, np.where(single[starts], self.n_rows + starts, -1))

    def _summary_row(self, table: Frame) -> int | None:
        """The position of a row of totals or means, or None if there is none."""
        first = self.n_rows - len(table)
        ends = range(max(len(table) - LAST_ROWS, 0), len(table))
        text = [table[name] for name, dtype in table.dtypes.items() if dtype.kind == "O"]
        for row, column in itertools.product(ends, text):
            if isinstance(cell := column.iloc[row], str) and _is_summary_label(cell, column):
                return first + row
        if not self.kept:
            return None
        with np.errstate(all="ignore"):
            rows = _Rows(*map(np.concatenate, zip(*self.kept, strict=True)))
            chances = _Chances(rows)
            # Subtotals may stand below or above their rows, and a grand total may stand before them all.
            for order in (slice(None), slice(None, None, -1), slice(1, None), slice(-2, None, -1)):
                if (position := chances.first_sum(rows.take(order))) is not None:
                    return position
            for row in ends:
                chance = chances.of_means(rows, len(rows.values) - len(table) + row)
                if chance == 1:
                    continue
                if _stands_out(table[-END_ROWS:], row - len(table)):
                    chance *= USUAL_PLACE
                elif not _is_rounded(rows.values[row - len(table)]):  # it may be an empty row that was imputed
                    continue
                if chance < UNLIKELY / LAST_ROWS:
                    return first + row
        return None

    def _message(self, position: int, table: Frame) -> str:
        count = self.n_rows - position
        row = position - (self.n_rows - len(table))
        labels = [repr(cell) for cell in table.iloc[row] if isinstance(cell, str)] if row >= 0 else []
        where = "The last row" if count == 1 else f"Row {position + 1}"
        remedy = f"Give footer {self.footer + count} to leave it out" if count <= LAST_ROWS else "Remove all such rows"
        return (
            f"{where} of {self.path}{f' ({labels[-1]})' if labels else ''} looks like the sums or the means of other "
            f"rows. {remedy}, or give footer 0 to keep every row."
        )


def _numbers(column: Frame, n: int) -> np.ndarray:
    if column is None or column.dtype.kind not in "iuf":
        return np.full(n, np.nan)
    return column.to_numpy(float)


def _is_summary_label(cell: str, column: Frame) -> bool:
    """Whether a cell is a word such as "total". One that recurs may be an ordinary label, unless it says subtotal."""
    return bool(_WORDS.fullmatch(cell)) and (cell.lower().startswith("sub") or (column == cell).sum() == 1)


def _stands_out(table: Frame, row: int) -> bool:
    """Whether the row lacks a cell that all above it have, or has a label of its own where theirs recur."""
    for _, column in table.items():
        above = column.iloc[:row]
        if not above.hasnans and column.isna().iloc[row]:
            return True
        own_label = column.dtype.kind == "O" and not (above == column.iloc[row]).any()
        if own_label and (above.duplicated(keep=False).all() or above.astype(str).str.isdecimal().all()):
            return True
    return False


class _Chances:
    """How likely an ordinary cell is to have a given value, by a Cauchy distribution, whose tails are generous."""

    def __init__(self, rows: _Rows) -> None:
        self.columns = [
            values[(counts > 0) & (rows.positions >= 0)]
            for values, counts in zip(rows.values.T, rows.counts.T, strict=True)
        ]
        self.centres = np.array([np.median(column) if len(column) else 0.0 for column in self.columns])
        self.steps = _last_digits(rows.values[rows.positions >= 0][:ROUNDING_ROWS]).min(axis=0)
        self.scales = np.array(
            [
                np.abs(column - centre).sum() / max(len(column), 1)
                for column, centre in zip(self.columns, self.centres, strict=True)
            ]
        )

    def of_cell(self, j: int, value: float, tolerance: float) -> float:
        scale = max(self.scales[j], self.steps[j])
        distance = abs(value - self.centres[j]) / scale
        n_others = np.count_nonzero(np.abs(self.columns[j] - value) <= tolerance) - 1
        if distance < 3 and n_others > max(1, 0.02 * len(self.columns[j])):
            return 1.0  # a common value shows nothing, however many columns have it
        return min(1.0, 2 * tolerance / (math.pi * scale * (1 + distance**2)))

    def first_sum(self, rows: _Rows) -> int | None:
        """The position of the first row that sums those above it, if that and any further subtotals are unlikely."""
        chance, first = 1.0, None
        for _ in range(MOST_SUBTOTALS):
            own, row = self._likeliest_sum(rows)
            if own > 0.1:
                return None
            chance = chance * own
            if first is None:
                first = int(rows.positions[row])
            if chance < UNLIKELY:
                return first
            rows = rows.take(slice(row + 1, None))
        return None

    def _likeliest_sum(self, rows: _Rows) -> tuple[float, int]:
        """Find the row that most surely sums those above it. Return the chance of a coincidence, and the row."""
        values, counts, positions = rows
        sums = np.cumsum(values, axis=0) - values
        terms = counts * (values != 0)
        terms = np.cumsum(terms, axis=0) - terms
        # The terms may have been rounded after they were summed.
        tolerances = np.maximum(self.steps * np.sqrt(terms) / 2, 1e-4 * np.abs(values))
        equal = (np.abs(values - sums) <= tolerances) & (terms >= 2) & (values != 0) & (positions >= 0)[:, None]
        equal[1:-1] &= (values[1:-1] - values[:-2]) * (values[2:] - values[1:-1]) <= 0  # not a trend, as 1, 2, 3, 4
        best = 1.0, 0
        for row in np.argsort(-equal.sum(axis=1), kind="stable")[:MOST_CANDIDATES].tolist():
            columns = np.flatnonzero(equal[row]).tolist()
            if not columns:
                break
            largest = np.abs(values[:row][positions[:row] >= 0]).max(axis=0, initial=0)
            ratios = (np.abs(values[row]) / largest)[columns]
            at_the_end = row >= len(values) - LAST_ROWS
            if at_the_end and ratios.max() > SURE_RATIO:
                return 0.0, row
            chance = math.prod(self.of_cell(j, values[row, j], tolerances[row, j]) for j in _unrelated(values, columns))
            # Any of the columns might have agreed, and any of the rows.
            n_others = np.count_nonzero(~equal[row] & (values[row] != 0) & (self.scales > 0))
            chance *= math.comb(len(columns) + n_others, n_others) * (PARTIAL if n_others else 1)
            usual = at_the_end and not n_others and ratios.min() > FAR_RATIO and terms[row, columns].min() > 2
            best = min(best, (chance * (USUAL_PLACE if usual else row), row))
        return best

    def of_means(self, rows: _Rows, row: int) -> float:
        """The chance that each number of the row equals the mean of those above by coincidence; 1 if it does not."""
        if row < LEAST_FOR_A_MEAN:
            return 1.0
        values, columns = rows.values[row], np.flatnonzero(rows.counts[row]).tolist()
        means = rows.values[:row].sum(axis=0) / rows.counts[:row].sum(axis=0)
        tolerances = np.maximum(_last_digits(values) / 2, 1e-9 * np.abs(values))
        if not (np.abs(values - means) <= tolerances)[columns].all():
            return 1.0
        return math.prod(self.of_cell(j, values[j], tolerances[j]) for j in _unrelated(rows.values, columns))


def _is_rounded(values: np.ndarray) -> bool:
    """Whether the values have fewer digits than a program writes, but are not whole, as a design's centre is."""
    return bool(1e-9 < _last_digits(values).min() < 0.1)


def _unrelated(values: np.ndarray, columns: list[int]) -> list[int]:
    """The columns that are not a multiple of an earlier one. A multiple, such as a price's tax, adds no evidence."""
    shares = values[:, columns] / np.abs(values[:, columns]).sum(axis=0)
    same = (np.isclose(shares[:, :i], shares[:, i, None], rtol=0.01, atol=0).all(axis=0) for i in range(len(columns)))
    return [j for j, repeats in zip(columns, same, strict=True) if not repeats.any()]


def _last_digits(values: np.ndarray) -> np.ndarray:
    """For each value, the power of ten, 1 at most, to which it is rounded."""
    scaled = values[..., None] * 10.0 ** np.arange(12)
    whole = np.abs(scaled - np.rint(scaled)) <= 1e-14 * np.abs(scaled)
    return np.where(whole.any(axis=-1), 10.0 ** -whole.argmax(axis=-1), 1e-12 * np.abs(values))
