"""Checks of a table's rows: blank rows, and headers that are absent, repeated or several rows long."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from latentkit.data.files.delimited import LAYOUT
from latentkit.data.files.header import are_years
from latentkit.data.files.numerals import is_number
from latentkit.data.tables import Frame

FIRST_ROWS = 1000  # the rows by which a column is judged
MOST_COLUMNS = 64  # the columns that are examined
MOST_HEADER_ROWS = 5
RARE = 1e-3  # a row whose new labels have less than this chance of arising is taken for part of the header


def refuse_doubtful_header(table: Frame, path: Path, missing: Sequence[str]) -> None:
    """Raise if the header looks like data. If the file has no header, its first row would otherwise be lost."""
    names = {name: re.sub(r"^Unnamed: \d+$|(?<=\D)\.\d+$", "", name) for name in table}
    if len(names) > 1 and not any(list(names.values())[1:]):
        raise ValueError(f"The header of {path} names only one of its {len(names)} columns. {LAYOUT}")
    if _numbered_columns(table) or are_years([name for name in table if is_number(name)]):
        return
    like = {
        name: bool(re.fullmatch(r"[-+\d.,eE]*\d|(?i:true|false)", cell)) or is_number(cell) or cell in missing
        for name, cell in names.items()
    }
    kinds = dict(table.dtypes)
    found = (name for name in table if kinds[name].kind in "fiub" and table[name].first_valid_index() is not None)
    numeric = list(itertools.islice(found, MOST_COLUMNS))
    repeated = len(names) > 1 and all(
        like[name] or cell in table[name][:FIRST_ROWS].array for name, cell in names.items()
    )
    numeric_columns_are_named = any(map(names.get, numeric))
    looks_like_data = all(map(like.get, numeric)) if numeric_columns_are_named else repeated
    if all(like.values()) or looks_like_data:
        raise ValueError(
            f"The first line of {path} has no column names. Say whether it is a header: --header or --no-header, "
            "or header= in Python."
        )


def _numbered_columns(table: Frame) -> bool:
    """Whether the names are 0, 1, 2 and so on, as for an array, above columns that hold no whole numbers."""
    if list(table) != list(map(str, range(table.shape[1]))) or any(dtype.kind != "f" for dtype in table.dtypes):
        return False
    return len(table) >= 10 and bool(((table[:FIRST_ROWS] % 1 == 0).mean() < 0.05).all())


def refuse_header_rows(table: Frame, path: Path) -> None:
    """Raise if the header seems to go on, as when an export gives units or a survey's questions below the names."""
    top = table.iloc[:FIRST_ROWS, :MOST_COLUMNS]
    text = [top[name].tolist() for name, dtype in top.dtypes.items() if dtype.kind == "O"]
    if not any(isinstance(cells[0], str) and cells[0] not in cells[MOST_HEADER_ROWS:] for cells in text):
        return
    columns = [_Column(top[name]) for name in top]
    count = 0
    while count < min(MOST_HEADER_ROWS, len(top) - 2) and _is_header_row(count, columns):
        count += 1
    if count:
        cell = next(column.cells[0] for column in columns if column.regular and column.is_new_text(0))
        raise ValueError(
            f"The header of {path} seems to go on for {count + 1} rows: below the names it has {cell!r}. Give "
            f"header_rows {count + 1} to take the names from the first of them, or skip to pass over a title. If "
            "that row is data, give header_rows 1."
        )


class _Column:
    """The top of a column. It is `regular` if, below its first rows, it holds only numbers or recurring labels."""

    def __init__(self, column: Frame) -> None:
        self.cells = [
            None if absent else str(cell) for cell, absent in zip(column.tolist(), column.isna(), strict=True)
        ]
        self.counts = Counter(self.cells)
        below = [cell for cell in self.cells[min(MOST_HEADER_ROWS, len(column) // 2) :] if cell is not None]
        self.numeric = bool(below) and (column.dtype.kind in "iuf" or all(map(is_number, set(below))))
        # The Good-Turing estimate of the chance that one more row has a new label.
        self.novelty = (1 + sum(self.counts[cell] == 1 for cell in below)) / (1 + len(below))
        self.regular = self.numeric or (self.novelty < 0.2 and len(set(below)) > 1)

    def is_new_text(self, row: int) -> bool:
        """Whether the cell in that row is text that does not occur below the first few rows."""
        cell = self.cells[row]
        if cell is None or is_number(cell) or re.fullmatch(r"\W*|#.*[!?]", cell):  # as ? and #DIV/0! are no names
            return False
        return self.counts[cell] == self.cells[: min(MOST_HEADER_ROWS, len(self.cells) // 2)].count(cell)


def _is_header_row(row: int, columns: list[_Column]) -> bool:
    filled = [column for column in columns if column.regular and column.cells[row] is not None]
    with_new_text = [column for column in filled if column.is_new_text(row)]
    if not with_new_text or len(with_new_text) < 0.8 * len(filled):
        return False
    numeric = any(column.numeric for column in with_new_text)
    # A gap in a column that every other row fills, such as the respondent's id, is as unusual as a new label.
    gaps = [1 / len(column.cells) for column in columns if column.cells[row] is None and column.counts[None] == 1]
    chances = [column.novelty for column in with_new_text] + gaps[:1]
    return numeric or (len(chances) > 1 and math.prod(chances) < RARE)


def refuse_repeated_header(table: Frame, path: Path) -> None:
    """Raise if a row repeats the header, as in files that were joined. It would pass for one more label."""
    if table.shape[1] > 1 and all(dtype.kind == "O" for dtype in table.dtypes):
        named = [name for name in table if not name.startswith("Unnamed: ")]
        rows = table
        for name in named:
            rows = rows[rows[name] == name]
        if named and len(rows):
            raise ValueError(f"Row {rows.index[0] + 1} of {path} repeats the header. Remove it.")


def without_blank_rows(table: Frame, last: bool) -> Frame:
    """Drop the empty rows that cannot be missing steps of a sequence.

    Those are the ones at the end of the `last` table, or all of them if each other row has a name or a time.
    """
    floats_last = sorted(table.dtypes.items(), key=lambda pair: pair[1].kind == "f")
    if not all(table[name].hasnans for name, _ in floats_last):
        return table
    rest = table.dropna(how="all")
    full = (rest[name] for name in rest if not rest[name].hasnans and rest.shape[1] > 1)
    named = any(
        each.is_unique and (each.dtype.kind in "OM" or (len(each) > 9 and each.is_monotonic_increasing))
        for each in full
    )
    if named or (last and rest.empty):
        return rest
    return table.loc[: rest.index[-1]] if last else table
