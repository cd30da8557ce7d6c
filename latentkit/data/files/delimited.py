"""Delimited text, parsed by pandas. Every line must have as many fields as the header, and none may be lost."""

import contextlib
import csv
import io
import itertools
import lzma
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from latentkit._util.checks import counted
from latentkit._util.writing import FORMULA
from latentkit.data.files import numerals
from latentkit.data.files.decoding import encoding_of, opened
from latentkit.data.files.dialect import dialect_of, first_lines, records
from latentkit.data.files.notation import Notation
from latentkit.data.files.options import ReadOptions
from latentkit.data.tables import Frame

LAYOUT = "For a title above the header give skip, and for a note below footer; or give the delimiter or decimal mark."


def read(path: Path, options: ReadOptions, notation: Notation, cells: int | None, verbatim: bool) -> Iterator[Frame]:
    """Yield the file as one table, or as tables of about `cells` cells. With `verbatim`, every cell stays text."""
    encoding = options.encoding
    try:
        if encoding is None:
            encoding = encoding_of(path)
            if encoding != "utf-8":
                notation.assume(f"the encoding is {encoding}")
        yield from _DelimitedFile(path, encoding, options, notation).tables(cells, verbatim)
    except (UnicodeError, LookupError) as error:
        message = f"as {encoding} text ({error}). Give its encoding, such as cp1252 or utf-16."
        raise ValueError(f"Cannot read {path} {message}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    except pd.errors.EmptyDataError:
        raise ValueError(f"{path} has no rows.") from None


class _DelimitedFile:
    def __init__(self, path: Path, encoding: str, options: ReadOptions, notation: Notation) -> None:
        self.path, self.encoding, self.options, self.notation = path, encoding, options, notation
        with self._open(options.skip or 0) as file:
            lines = first_lines(file)
            self.line_end = getattr(file, "newlines", None)
        if any("\0" in line for line in lines):
            raise UnicodeError("it holds zero bytes")
        self.dialect = dialect_of(path, lines, options, notation.assume)
        self.delimiter, self.names = self.dialect.delimiter, self.dialect.names
        self.lines_unseen = 0  # the lines that pandas did not see, and so does not count in its messages
        if not self.names:
            raise pd.errors.EmptyDataError

    def _open(self, skip: int) -> IO[str]:
        """Open the file as text, without its footer and its first `skip` lines."""
        file = opened(self.path, "rt", self.encoding)
        try:
            if self.options.footer:
                with file:
                    file = io.StringIO("\n".join(file.read().rstrip().split("\n")[: -self.options.footer]))
            for _ in itertools.islice(iter(file.readline, ""), skip):
                pass
        except BaseException:
            file.close()
            raise
        return file

    def tables(self, cells: int | None, verbatim: bool) -> Iterator[Frame]:
        n_rows, padded = 0, False
        with contextlib.closing(self._parsed(cells, verbatim)) as tables:
            while (table := self._next(tables)) is not None:
                padded = padded or table.iloc[:, -1].hasnans
                if self.options.quotes is None:
                    self._refuse_swallowed_lines(table)
                n_rows += len(table)
                yield _unguarded(table, self.names)
        # pandas pads a short line with missing cells, which would hide a truncated file, or a cell that was left out.
        suspect = padded and len(self.names) > 1 and not self._has_all_delimiters(n_rows)
        if suspect and (fault := self._faulty_line(short_only=True)):
            raise ValueError(f"Cannot read {self.path}: {fault}. {LAYOUT}")

    def _parsed(self, cells: int | None, verbatim: bool) -> Any:
        keywords = self._keywords(verbatim)
        if not cells:
            try:
                with self._rows() as source:
                    table = pd.read_csv(**source, **keywords)
            except pd.errors.DtypeWarning:  # it took the same column for numbers in one stretch and text in another
                with self._rows() as source:
                    table = pd.read_csv(**source, **keywords, low_memory=False)
            yield table
            return
        size = max(256, cells // len(self.names))
        with self._rows() as source:
            tables: Any = pd.read_csv(**source, **keywords, low_memory=False, chunksize=size)
            with tables:
                yield from tables

    @contextlib.contextmanager
    def _rows(self) -> Iterator[dict[str, Any]]:
        """The keywords that tell `pd.read_csv` where the rows are.

        It reads a path on all cores, but skips the right number of lines only if those are plain.
        """
        above = self.dialect.lines_above_rows
        plain = self.encoding == "utf-8" and self.line_end in ("\n", "\r\n") and not self.dialect.start
        if plain and not self.options.footer and not any(line.count('"') % 2 for line in self.dialect.lines[:above]):
            yield {"filepath_or_buffer": self.path, "skiprows": above}
        else:
            self.lines_unseen = above
            with self._open(above) as file:
                yield {"filepath_or_buffer": file}

    def _keywords(self, verbatim: bool) -> dict[str, Any]:
        """The keywords for parsing.

        pandas parses plain numbers, and leaves as text any column that it might misread, for `Notation` to convert.
        """
        options, columns = self.options, range(len(self.names))
        decimal, ambiguous = self._decimal_mark()
        names = self.names if options.n_header_rows else map(str, columns)
        text = [j for j, name in enumerate(names) if name.casefold() in options.text_columns]
        na_values: Any = [] if verbatim else options.na_values
        if text and not verbatim:
            na_values = {j: ["", *options.extra_na_values] if j in text else options.na_values for j in columns}
        return {
            "sep": r"\s+" if self.delimiter == " " else self.delimiter,
            "skipinitialspace": any(f"{self.delimiter} " in line for line in self.dialect.lines),
            # With one column, a blank line is a missing value, and in a sequence its place matters.
            "skip_blank_lines": len(columns) > 1,
            "quoting": csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL,
            "header": None,
            "names": columns,
            "index_col": False,
            "decimal": decimal,
            "keep_default_na": False,
            "na_values": na_values,
            "dtype": str if verbatim else (dict.fromkeys([*text, *ambiguous], str) or None),
        }

    def _decimal_mark(self) -> tuple[str, list[int]]:
        """The decimal mark to give pandas, and the columns with ambiguous cells, such as 1.234, to leave as text."""
        head, notation = self.dialect.head, self.notation
        ambiguous = {}
        rows = head.rows[self.dialect.position + self.options.n_header_rows :]
        for j, column in enumerate(itertools.zip_longest(*rows, fillvalue="")):
            if notation.shown and j >= len(head.columns):  # the first columns of a wide table are enough
                break
            if j >= len(head.columns) or j in head.numeric:
                if len(marks := numerals.evidence(column)) == 1:
                    notation.shown |= marks
                elif marks:
                    ambiguous[j] = column
        # Semicolons go with decimal commas, so a point that comes later should be looked at.
        likely = notation.decimal or ("," if self.delimiter == ";" and not notation.shown else ".")
        mark = "." if likely == self.delimiter else likely
        notation.delimiter, notation.parsed_with = self.delimiter, mark
        if notation.decimal == mark:
            return mark, []
        if notation.decimal or notation.shown or mark == ",":
            return mark, list(ambiguous)
        # Nothing speaks against decimal points, unless a column also has numbers without one.
        return mark, [j for j, column in ambiguous.items() if any(re.fullmatch(r"-?\d{3}", cell) for cell in column)]

    def _next(self, tables: Iterator[Frame]) -> Frame:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", pd.errors.ParserWarning)  # its only sign that it cut lines short
                warnings.simplefilter("error", pd.errors.DtypeWarning)
                return next(tables, None)
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            cause = str(error).rpartition("error: ")[2]
            if unclosed := re.match(r"EOF inside string starting at row (\d+)", cause):
                raise self._stray_quote(
                    f"is not closed, near line {self.lines_unseen + int(unclosed[1]) + 1}"
                ) from None
            raise ValueError(f"Cannot read {self.path}: {self._faulty_line() or cause}. {LAYOUT}") from None

    def _records(self) -> Iterator[tuple[int, int, Sequence[str]]]:
        """Yield the number of the first line, the number of the last line and the cells of each row."""
        last = above = self.dialect.lines_above_rows
        with self._open(above) as file:
            for end, cells in records(file, self.delimiter, self.options.quotes):
                yield last + 1, above + end, cells
                last = above + end

    def _faulty_line(self, short_only: bool = False) -> str | None:
        """Describe the first line with the wrong number of fields, if there is one.

        The header may end in a delimiter that the other lines lack, and the other way round.
        """
        width = len(self.names)
        for first, last, cells in self._records():
            short = len(cells) < (width if self.names[-1] else width - 1)
            long = any(cells[width:]) or len(cells) > width + 1
            if any(cells) and (short or (long and not short_only)):
                if first < last:
                    raise self._stray_quote(f"joins the lines {first} to {last}")
                return (
                    f"line {last} has {counted(len(cells), 'field')}, and line {self.dialect.header_line} has {width}"
                )
        return None

    def _has_all_delimiters(self, n_rows: int) -> bool:
        """Whether a quick count of the delimiters outside quotation marks shows that no line is short."""
        options = self.options
        if self.delimiter == " " or self.encoding != "utf-8" or options.footer or options.quotes is False:
            return False
        if self.dialect.header_line > 1 or self.dialect.row_names:
            return False
        count, quoted = 0, False
        with opened(self.path, "rb") as file:
            for block in iter(lambda: file.read(2**18), b""):
                codes = np.frombuffer(block, np.uint8)
                found = codes == ord(self.delimiter)
                if quoted or b'"' in block:
                    inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
                    found, quoted = found & ~inside, bool(inside[-1])
                count += int(np.count_nonzero(found))
        return count == (n_rows + options.n_header_rows) * (len(self.names) - 1)

    def _refuse_swallowed_lines(self, table: Frame) -> None:
        """Raise if two stray quotation marks, such as inch marks, have made whole lines into one cell."""
        for j, name in enumerate(self.names):
            if self._holds_rows(name, j, table):
                raise self._stray_quote("in the header joins several lines")
        for j in _text_columns(table):
            for row, cell in table[j][table[j].str.contains("\n", regex=False)].items():
                if self._holds_rows(cell, j, table):
                    raise self._stray_quote(f"in row {row + 1} joins several lines into the cell {cell[:60]!r}")

    def _holds_rows(self, cell: str, column: int, table: Frame) -> bool:
        """Whether the lines of a cell, with the cells before and after it, would be whole rows of the table."""
        if "\n" not in cell:
            return False
        width = len(self.names)
        separator = None if self.delimiter == " " else self.delimiter
        first, *middle, last = re.split(r"\r?\n", cell)
        rows = [line.split(separator) for line in [first, *filter(str.strip, middle), last]]
        rows[0] = [""] * column + rows[0]
        rows[-1] = rows[-1] + [""] * (width - column - 1)
        if any(len(row) != width for row in rows):
            return False
        numeric = [j for j in table if table[j].dtype.kind in "iuf"]
        found = [row[j].strip() for row in rows for j in numeric if row[j].strip() not in self.options.na_values]
        if found:
            return 2 * sum(map(numerals.is_number, found)) >= len(found)
        return width > 2 or not numeric

    def _stray_quote(self, what: str) -> ValueError:
        return ValueError(
            f"Cannot read {self.path}: a quotation mark {what}. If such marks are ordinary characters there, give "
            "--no-quotes, or quotes=False in Python. If they are meant to enclose cells, give --quotes, or quotes=True."
        )


def _text_columns(table: Frame) -> list[Any]:
    return [name for name, dtype in table.dtypes.items() if isinstance(dtype, pd.StringDtype)]


def _unguarded(table: Frame, names: Sequence[str]) -> Frame:
    """Name the columns, and remove the apostrophes that stop a spreadsheet from taking text for a formula."""
    guard = rf"^'({FORMULA})"
    for j in _text_columns(table):
        if table[j].str.startswith("'").any():
            table[j] = table[j].str.replace(guard, r"\1", regex=True)
    return table.set_axis([re.sub(guard, r"\1", name) for name in names], axis=1)
