"""`read_table`, and the steps by which a file of any format becomes tables."""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from latentkit._util.typesetting import printable
from latentkit.data.files import binary, delimited, folders, rows, sheets, statistical
from latentkit.data.files.cells import as_text
from latentkit.data.files.notation import Notation
from latentkit.data.files.options import ReadOptions
from latentkit.data.files.totals import Totals
from latentkit.data.notes import Notes
from latentkit.data.tables import Frame

TYPED = (".npy", *binary.PARQUET, *binary.PICTURES, *statistical.STATISTICAL)  # no titles or totals
UNREAD = (".xls", ".xlsb", ".ods", ".npz", ".zip", ".tif", ".tiff", ".rds", ".rdata", ".feather", ".json", ".jsonl")


def read_table(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    missing: Sequence[str | float] | str | float = (),
    encoding: str | None = None,
    skip: int | None = None,
    footer: int | None = None,
    header: bool | None = None,
    header_rows: int | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
    text: Sequence[str] | str = (),
    keep_order: bool = False,
) -> Frame:
    """Read a file, or a folder of files, into a pandas table.

    It reads delimited text (also compressed), xlsx, Parquet, npy, Stata, SPSS and SAS files, and pictures. How the
    file is written is worked out from the file, and one line on the logger "latentkit" says what was assumed. Where
    that is ambiguous, an error names the option to give.

    Args:
        path: a file, or a folder of files with the same columns.
        delimiter: the character between fields, where " " means any run of spaces. By default it is detected.
        decimal: the decimal mark, "." or ",". By default it is detected.
        thousands: the mark between thousands: ",", ".", " " or "'". By default it is detected.
        missing: more markers for a missing value, such as "?" or -999. By default only an empty cell, NA, N/A, NaN,
            NULL and the like are missing.
        encoding: such as "cp1252". By default it is detected.
        skip: the number of lines above the header. By default, titles and comments are detected and skipped.
        footer: the number of lines to drop at the end. By default none is dropped, and a row that looks like a total
            is an error. With 0, such rows are kept.
        header: whether the first line names the columns. By default it does, and it is an error if it looks like data.
        header_rows: the number of rows in the header, of which the first gives the names. By default it is 1, and a
            header that seems to go on is an error.
        quotes: False if quotation marks are ordinary characters, and True if they surely enclose cells. By default
            they enclose cells, and one that seems to join rows is an error.
        sheet: the name of the sheet to read. By default, the workbook's only sheet that is not empty.
        text: the columns that stay as they were written, such as ids like 007 or the label NA. By default, none.
        keep_order: take the rows as the steps of a sequence in the order given, whatever their dates say. By default
            (False), dates that go backwards are an error when a model of sequences is fitted.

    Returns:
        A `pandas.DataFrame`, indexed from 0. A picture gives one row per pixel, with columns red, green and blue.

    Raises:
        FileNotFoundError: if `path` does not exist.
        ValueError: if the file is damaged, empty or ambiguous, or an option does not apply to its format.

    Example:
        >>> with open("birds.csv", "w") as file:
        ...     print("species;mass", "tit;18,5", "robin;?", "wren;9,5", sep="\\n", file=file)
        >>> lk.read_table("birds.csv", decimal=",", missing="?")["mass"].tolist()
        [18.5, nan, 9.5]
    """
    options = ReadOptions(**{name: value for name, value in locals().items() if name != "path"})
    files = table_files(Path(path), options)
    tables = [table for file in files for table in file.tables() if not table.empty]
    if not tables:
        raise ValueError(f"{path} has no rows.")
    if any(set(table) != set(tables[0]) for table in tables):
        raise ValueError(f"The files in {path} do not all have the same columns.")
    table = (pd.concat(tables) if len(tables) > 1 else tables[0]).reset_index(drop=True)
    assumed = files[0].notation.assumed
    replace(Notes.of(tables[0]), assumed=assumed).attach(table)
    announce(path, assumed)
    return table


def announce(path: str | os.PathLike[str], assumed: Sequence[str]) -> None:
    if assumed:
        logging.getLogger("latentkit").warning(printable(f"Read {path}, assuming that {'; '.join(assumed)}."))


def table_files(path: Path, options: ReadOptions) -> list["TableFile"]:
    """A `TableFile` for the file, or one for each file of the folder. They share one `Notation`."""
    notation = Notation(options)
    if not path.is_dir():
        return [TableFile(path, notation)]
    paths = folders.table_files(path)
    partitions = pd.DataFrame(folders.partitions(path, paths), dtype="str")
    numbers = [name for name in partitions if name.casefold() not in options.text_columns]
    partitions = Notation(ReadOptions(missing=options.missing)).convert(partitions, numbers)
    return [
        TableFile(each, notation, {name: partitions[name].array[i : i + 1] for name in partitions})
        for i, each in enumerate(paths)
        if each.stat().st_size  # Spark writes an empty file for an empty part
    ]


class TableFile:
    """One file, read as tables that are indexed by the rows' positions in it.

    `constants` are the columns that come from the names of its folders, such as year=2020.
    """

    def __init__(self, path: Path, notation: Notation, constants: Mapping[str, Frame] | None = None) -> None:
        self.path, self.kind = path, path.suffix.lower()
        self.constants = constants or {}
        self.notation, self.options = notation, notation.options
        self._value_labels: dict[str, statistical.ValueLabels] = {}
        if not path.exists():
            raise FileNotFoundError(f"There is no file {path}.")
        if not path.is_file():
            raise ValueError(f"{path} is a folder, a pipe or a device, and here a file is needed.")
        if self.kind in UNREAD:
            raise ValueError(f"Cannot read {path}: that format is not read. Save it as .xlsx, .csv, .parquet or .npy.")
        self._refuse_unused_options()

    def _refuse_unused_options(self) -> None:
        options = self.options
        typed, workbook = self.kind in TYPED, self.kind in sheets.SHEETS
        unused = {"sheet": options.sheet is not None and not workbook}
        if typed or workbook:
            unused |= {"delimiter": bool(options.delimiter), "quotes": options.quotes is not None}
            takes_encoding = self.kind in statistical.STATISTICAL and self.kind != ".dta"
            unused["encoding"] = options.encoding not in (None, "utf-8") and not takes_encoding
        if typed:
            unused |= {"skip": bool(options.skip), "footer": bool(options.footer)}
            unused |= {"header": options.header is not None, "header_rows": options.header_rows is not None}
        refused = [name for name, is_unused in unused.items() if is_unused]
        if refused:
            raise ValueError(f"The option {refused[0]} does not apply to {self.path}.")

    def tables(self, cells: int | None = None, columns: Sequence[str] | None = None) -> Iterator[Frame]:
        """Yield the file's checked tables.

        With `cells`, a Parquet, npy or text file comes in tables of about that size. With `columns`, the other columns
        may be left out.
        """
        options, typed = self.options, self.kind in TYPED
        totals = None if typed or options.footer == 0 else Totals(self.path, options.footer or 0)
        parsed = itertools.chain(self._parsed(cells, columns, verbatim=False), [None])
        for number, (table, following) in enumerate(itertools.pairwise(parsed)):
            table = self._converted(table)
            table = table if typed else rows.without_blank_rows(table, following is None)
            if not (typed or table.empty or options.header is False):
                rows.refuse_repeated_header(table, self.path)
                if number == 0 and options.header is None:
                    rows.refuse_doubtful_header(table, self.path, options.na_values)
                if number == 0 and options.header_rows is None:
                    rows.refuse_header_rows(table, self.path)
            if totals:
                totals.add(table, following is None)
            table = table.assign(
                **{name: cell.repeat(len(table)) for name, cell in self.constants.items() if name not in table}
            )
            codes = self._apply_value_labels(table)
            Notes(options.extra_na_values, [], self.notation.faults, codes, options.keep_order).attach(table)
            yield table

    def as_written(self) -> Frame:
        """All rows, with no cell interpreted."""
        return next(self._parsed(None, None, verbatim=True))

    def _converted(self, table: Frame) -> Frame:
        numbers = [name for name in table if name.casefold() not in self.options.text_columns]
        if self.kind in sheets.SHEETS:
            table[numbers] = table[numbers].infer_objects()
        for name in table.columns.difference(numbers):
            table[name] = as_text(table[name], self.options.extra_na_values)
        return self.notation.convert(table, numbers)

    def _apply_value_labels(self, table: Frame) -> dict[str, dict[str, float]]:
        """Replace codes by their value labels, in place, and return the code of each label, by column."""
        found = {}
        for name, labels in self._value_labels.items():
            table[name], codes = statistical.labelled(table[name], labels, self.options.extra_na_values)
            if codes is not None:
                found[name.casefold()] = codes
                self.notation.assume("value labels stand for their codes, in the columns where every value has one")
        return found

    def _parsed(self, cells: int | None, columns: Sequence[str] | None, verbatim: bool) -> Iterator[Frame]:
        path, options = self.path, self.options
        self.notation.delimiter = self.notation.parsed_with = None
        tables: Iterable[Frame]
        if self.kind in binary.PARQUET:
            tables = binary.parquet(path, cells, columns, exact=verbatim or bool(options.text_columns))
        elif self.kind == ".npy":
            tables = binary.array(path, cells)
        elif self.kind in binary.PICTURES:
            tables = [binary.pixels(path)]
        elif self.kind in statistical.STATISTICAL:
            table, self._value_labels = statistical.read(path, options.encoding)
            tables = [table]
        elif self.kind in sheets.SHEETS:
            tables = [sheets.sheet(path, options, self.notation.assume)]
        else:
            tables = delimited.read(path, options, self.notation, cells, verbatim)
        for table in tables:
            table.columns = self._distinct_names(
                table.columns if options.header is not False else range(table.shape[1])
            )
            yield table

    def _distinct_names(self, given: Iterable[Any]) -> list[str]:
        """A second column called x becomes x.1, unless another has that name."""
        names = [re.sub(r"^Unnamed: \d+$", "", str(name)).strip() or f"Unnamed: {j}" for j, name in enumerate(given)]
        taken, seen = set(names), Counter[str]()
        for j, name in enumerate(names):
            if seen[name]:
                names[j] = next(new for i in itertools.count(seen[name]) if (new := f"{name}.{i}") not in taken)
                taken.add(names[j])
                self.notation.assume("a column with the name of an earlier one gets .1, .2 and so on after it")
            seen[name] += 1
        return names
