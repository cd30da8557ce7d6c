"""Excel's workbooks. Each cell keeps its own type, and an error such as #DIV/0! is text."""

import contextlib
import itertools
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from latentkit._util.checks import counted, listed, one_of
from latentkit.data.files.binary import opening
from latentkit.data.files.dialect import HEAD_LINES
from latentkit.data.files.header import Head
from latentkit.data.files.options import ReadOptions
from latentkit.data.tables import Frame

SHEETS = (".xlsx", ".xlsm")
# openpyxl's fast reader reports none of these, so they are looked up in the XML.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([^"]+)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_RECALCULATE = re.compile(rb'fullCalcOnLoad="(?:1|true)"')


def sheet(path: Path, options: ReadOptions, assume: Callable[[str], None]) -> Frame:
    with opening(path):
        found = _sheets(path, options.sheet, values=True)
        tables = {title: _of_cells(rows).iloc[options.skip or 0 :] for title, (rows, _) in found.items()}
        tables = {title: table.dropna(axis=1, how="all") for title, table in tables.items()}
        filled = [title for title, table in tables.items() if not table.empty]
        if len(filled) != 1:
            raise ValueError(
                f"it has the sheets {listed(map(repr, filled))}. Give sheet." if filled else "it has no rows."
            )
        (title,) = filled
        table = tables[title]
        rows, xml = found[title]
        table = table.loc[_first_row(table, options, assume) : table.last_valid_index()]
        table = table.iloc[: max(len(table) - (options.footer or 0), 0)]
        names = table.iloc[0].fillna("") if len(table) else table.columns
        body = table.iloc[options.n_header_rows :].copy()
        if _FORMULA.search(xml):
            _refuse_uncalculated(path, title, rows, body.index)
        for merged in _MERGED.findall(xml):
            _fill_merged(body, merged.decode(), assume)
    used = body.notna().any() | (names != "")  # a title may stand in a column of its own
    return body.set_axis(list(names), axis=1).loc[:, used.to_numpy()].reset_index(drop=True)


def _sheets(path: Path, name: str | None, values: bool) -> dict[str, tuple[list[Any], bytes]]:
    """For each sheet, or only the named one, its rows of cells and its XML."""
    import openpyxl

    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=values)) as book:
        sheets: dict[str, Any] = {each.title: each for each in book.worksheets}
        found = {}
        for title in [one_of("sheet", name, sheets)] if name else sheets:
            sheets[title].reset_dimensions()  # some writers state them wrongly
            with sheets[title]._get_source() as source:
                found[title] = list(sheets[title].rows), source.read()
        return found


def _of_cells(rows: list[Any]) -> Frame:
    """A table of the cells' values, whose index and columns are positions in the sheet, counted from 0."""
    values = [[None if cell.value == "" else cell.value for cell in row] for row in rows]
    return pd.DataFrame(list(itertools.zip_longest(*values)), dtype=object).T


def _first_row(table: Frame, options: ReadOptions, assume: Callable[[str], None]) -> int:
    first = table.first_valid_index()
    if options.skip is not None:
        return first
    top = table.loc[first : table.last_valid_index()].iloc[:HEAD_LINES].to_numpy().tolist()
    head = Head([["" if cell is None else str(cell).strip() for cell in row] for row in top], options.na_values)
    if position := head.header_position(options.header is not False):
        assume(f"the table begins after {counted(first + position, 'row')} of titles or comments")
    return first + position


def _refuse_uncalculated(path: Path, title: str, values: list[Any], rows: Iterable[int]) -> None:
    """Raise for a formula that was never calculated.

    A program that cannot calculate stores no value for it, or stores 0 and asks Excel to recalculate.
    """
    formulas = _sheets(path, title, values=False)[title][0]
    with zipfile.ZipFile(path) as archive:
        flagged = any(_RECALCULATE.search(archive.read(name)) for name in archive.namelist() if "workbook.xml" in name)
    for row in rows:
        for value, formula in zip(values[row], formulas[row], strict=True):
            unknown = (value.value is None and value.data_type == "n") or (flagged and value.value == 0)
            if formula.data_type == "f" and unknown:
                raise ValueError(
                    f"the formula in {formula.coordinate} has no value, since it was never calculated. Open the file "
                    "in a spreadsheet, recalculate it and save it again."
                )


def _fill_merged(body: Frame, merged: str, assume: Callable[[str], None]) -> None:
    """Copy the value of a merged range into each of its rows. The file stores it only in the first cell."""
    from openpyxl.utils import range_boundaries

    left, top, right, bottom = ((bound or 1) - 1 for bound in range_boundaries(merged))
    cells = body.loc[top:bottom, left:right]
    if cells.isna().all(axis=None):
        return
    if body.loc[:, left:right].drop(index=cells.index).notna().any().sum() > 1:
        raise ValueError(
            f"the cells {merged} are merged across columns, so it is not clear to which of them the value belongs. "
            "Unmerge them or, for a note below the table, give footer."
        )
    if len(cells) > 1:
        body.loc[top:bottom, left] = cells.iloc[0, 0]
        assume("the value of a merged cell holds for each of its rows")
