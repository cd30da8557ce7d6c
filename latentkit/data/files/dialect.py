"""How a delimited file is laid out, judged by its first lines."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from latentkit._util.checks import counted
from latentkit.data.files.header import Head, Row, is_comment
from latentkit.data.files.numerals import is_number
from latentkit.data.files.options import ReadOptions

DELIMITERS = ",;\t| "  # the space stands for any run of spaces and tabs
HEAD_LINES, HEAD_CHARACTERS, MOST_HEAD_LINES = 200, 2**16, 10_000
MIN_EVEN_SHARE = 0.7  # the share of lines that a delimiter must split alike to be considered
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)


def records(lines: Iterable[str], delimiter: str, quotes: bool | None) -> Iterator[tuple[int, Row]]:
    """Yield the number of each record's last line, and its cells. A quoted cell may hold line breaks."""
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
    quoting = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error:  # a quotation mark that is never closed, which the parser itself will report
        return


def first_lines(file: Iterable[str]) -> list[str]:
    """Read enough lines to reach well into the table. Comments and blank lines do not count towards the limit."""
    lines, n_lines, n_characters = [], 0, 0
    for line in itertools.islice(file, MOST_HEAD_LINES):
        lines.append(line)
        if line.strip() and not is_comment([line]):
            n_lines, n_characters = n_lines + 1, n_characters + len(line)
        if n_lines >= HEAD_LINES or (n_lines >= 8 and n_characters > HEAD_CHARACTERS):
            break
    return lines


class DelimiterScore(NamedTuple):
    """How well a delimiter splits the lines. The fields are compared in order, and the greatest score wins."""

    names_every_column: bool
    share_of_numeric_columns: float
    share_of_even_lines: float


class Dialect:
    """The first lines as one delimiter splits them. `start` is the count of the file's lines above them."""

    def __init__(self, lines: list[str], start: int, delimiter: str, options: ReadOptions) -> None:
        self.lines, self.start, self.delimiter, self.options = lines, start, delimiter, options
        # A quotation mark in a comment opens nothing.
        unquoted = (line.replace('"', "'") if line.startswith("# ") else line for line in lines)
        found = list(records(unquoted, delimiter, options.quotes))
        self.ends = [0, *(end for end, _ in found)]
        rows = [row for _, row in found]
        self.head = Head(rows, options.na_values)
        self.position = self._header_position(self.head)
        if options.header is not False and (shifted := self._with_row_names()) is not None:
            self.head, self.position = shifted, self._header_position(shifted)
        self.row_names = self.head.rows[self.position : self.position + 1] != rows[self.position : self.position + 1]

    def _header_position(self, head: Head) -> int:
        if self.options.skip is None:
            return head.header_position(self.options.header is not False)
        return next((i for i, row in enumerate(head.rows) if any(row) or len(row) > 1), 0)

    def _with_row_names(self) -> Head | None:
        """The first rows with an empty cell put before the header, if each row begins with a name; else None.

        R's `write.table` writes such files: the column of row names has no cell in the header.
        """
        head, width = self.head, self.head.width
        if self.named and len(head.rows[self.position]) == width:
            return None
        rows = [["", *row] if len(row) == width - 1 and any(row) and not is_comment(row) else row for row in head.rows]
        shifted = Head(rows, self.options.na_values)
        position = self._header_position(shifted)
        below = [row for row in head.rows[position + 1 :] if any(row)]
        if not below or rows[position] == head.rows[position] or shifted.is_data(position):
            return None
        regular = all(len(row) == width for row in below[:-1]) and any(row[-1] for row in below)
        # Without quotation marks, a comma or a semicolon too many is more likely a fault.
        usual = self.delimiter in " \t" or self._quoted(position + 1)
        names = {row[0] for row in below if not re.fullmatch(r"-?\d*[.,]\d+", row[0]) or self._quoted(position + 1)}
        return shifted if regular and usual and len(names) == len(below) else None

    def _quoted(self, row: int) -> bool:
        return self.lines[self.ends[row]].startswith('"')

    @property
    def named(self) -> bool:
        """Whether a row of names was found, or else nothing had to be passed over."""
        rows = self.head.rows
        return self.position < len(rows) and not (self.head.is_data(self.position) and self.n_titles)

    @property
    def n_titles(self) -> int:
        return sum(any(row) and not is_comment(row) for row in self.head.rows[: self.position])

    @cached_property
    def names(self) -> Row:
        """The header's cells, or without a header the first row's."""
        row = self.head.rows[self.position] if self.head.rows else []
        return row[1:] if self.delimiter == " " and row[:1] == ["#"] and len(row) > self.head.width else row

    @property
    def header_line(self) -> int:
        """The line number of the header, counted from 1 in the whole file."""
        return self.start + self.ends[self.position] + 1

    @property
    def lines_above_rows(self) -> int:
        rows = self.head.rows
        filled = [i for i in range(self.position, len(rows)) if any(rows[i]) or len(rows[i]) > 1]
        header = filled[: self.options.n_header_rows]
        return self.start + self.ends[header[-1] + 1 if header else self.position]

    @cached_property
    def score(self) -> DelimiterScore | None:
        """The delimiter's score, or None if it does not split the lines into a table."""
        head = self.head
        rows = [row for row in head.rows[self.position :] if any(row)]
        if head.width < 2 or not rows or abs(len(self.names) - head.width) > 1:
            return None
        even = sum(len(row) == head.width for row in rows[1:]) / max(len(rows) - 1, 1)
        # Words with spaces between them are more likely one column, such as "strongly agree", unless they are many.
        many_labels = len(head.labelled) == len(self.names) == head.width > 2
        if even < MIN_EVEN_SHARE or (
            self.delimiter == " " and not (head.numeric or self._quoted(self.position) or many_labels)
        ):
            return None
        return DelimiterScore(
            self.named and len(self.names) >= len(head.used), len(head.numeric) / max(len(head.used), 1), even
        )


def dialect_of(path: Path, lines: list[str], options: ReadOptions, assume: Callable[[str], None]) -> Dialect:
    """Work out the delimiter and the header's position from `lines`, the first lines after the skipped ones."""
    start = options.skip or 0
    delimiter = "\t" if options.delimiter == r"\t" else options.delimiter
    if lines and (stated := _SEP_LINE.fullmatch(lines[0])):
        assume(f"the first line gives the delimiter as {stated[1]!r}")
        lines, start = lines[1:], start + 1
        delimiter = delimiter or stated[1]
    if delimiter and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise ValueError(f"The delimiter must be one character, and no quotation mark; got {delimiter!r}.")
    dialect = Dialect(lines, start, delimiter, options) if delimiter else _likeliest(path, lines, start, options)
    if dialect.delimiter == " " and not delimiter:
        assume("spaces separate the columns")
    if options.skip is None and any(map(any, dialect.head.rows[: dialect.position])):
        assume(f"the table begins after {counted(dialect.header_line - 1, 'line')} of titles or comments")
    if dialect.row_names:
        assume("each row begins with its name")
    return dialect


def _likeliest(path: Path, lines: list[str], start: int, options: ReadOptions) -> Dialect:
    filled = [line.strip() for line in lines if line.strip() and not is_comment([line])]
    unquoted = re.sub(r'"[^"]*"|(?<=,)\t+', "", "".join(line for line in lines if not is_comment([line])))
    present = [each for each in DELIMITERS if each in unquoted]
    numbers = list(filter(is_number, filled)) if any(map(is_number, filled[-10:])) else []
    titled = bool(numbers) and not is_number(filled[0]) and options.header is not False
    if titled or options.decimal_mark == ",":
        # In a file of one column, a writer need not quote 1,5 or 1 234.
        present = [each for each in present if any(each in line for line in set(filled) - set(numbers))]
    found = [Dialect(lines, start, each, options) for each in present]
    scores = [each.score for each in found if each.score]
    best = [each for each in found if each.score and each.score == max(scores)]
    best = [each for each in best if each.delimiter != " "] or best
    if not best:  # the table has one column, or a fault that the parser will name
        header = next((line for line in unquoted.split("\n") if line.strip()), "")
        absent = next((each for each in ",;\t|" if each not in unquoted), ",")
        usual = max((each for each in present if each != " "), key=header.count, default=absent)
        return Dialect(lines, start, usual, options)
    if len(best) > 1 and best[0].delimiter == "," and best[1].delimiter in ";\t" and not options.decimal_mark:
        raise ValueError(f"Both ',' and {best[1].delimiter!r} could split the lines of {path}. Give the delimiter.")
    if best[0].delimiter == " " and len(numbers) == len(filled) - 1:
        raise ValueError(
            f"The spaces in {path}, as in {numbers[0]!r}, could separate columns or mark thousands. Give the "
            "delimiter: ' ' for columns, or ';' for a single one."
        )
    return max(best, key=lambda each: (each.delimiter != options.decimal_mark, each.head.width))
