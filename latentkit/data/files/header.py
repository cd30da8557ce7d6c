"""Where a table begins among the first rows of a file or a sheet, below any title and comments."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from latentkit.data.files.numerals import is_number

Row = Sequence[str]  # its cells, without spaces around them

MOST_TITLE_ROWS = 50  # not counting comments and blank rows
MOST_COLUMNS, MOST_CELLS = 64, 15  # how many columns, and cells of each, are examined for numbers


def is_comment(row: Row) -> bool:
    """Whether the row begins with # or //. A spreadsheet's errors, such as #N/A and #DIV/0!, are not comments."""
    return bool(row) and row[0].startswith(("#", "//")) and not re.match(r"#N/A|#[A-Z/0]+[!?]", row[0])


def are_years(cells: Row) -> bool:
    """Whether three or more cells count years evenly, as they do in the header of a wide table and in no other row."""
    if len(cells) < 3 or not all(re.fullmatch(r"(1[89]|20)\d\d", cell) for cell in cells):
        return False
    steps = {int(later) - int(earlier) for earlier, later in pairwise(cells)}
    return len(steps) == 1 and steps != {0}


class Head:
    """The first rows of a file. The later half of them is taken to show what a row of the table is like.

    `used`, `numeric` and `labelled` list the columns that hold any values, mostly numbers, and recurring labels.
    """

    def __init__(self, rows: Sequence[Row], missing: Collection[str]) -> None:
        self.rows, self.missing = rows, set(missing)
        filled = [row for row in rows if any(row)]
        filled = [row for row in filled if not is_comment(row)] or filled
        later = filled[len(filled) // 2 :]
        self.width = Counter(map(len, later)).most_common(1)[0][0] if later else 0
        self.body = [row for row in later if len(row) == self.width]
        columns = zip(*(row[:MOST_COLUMNS] for row in self.body), strict=True)
        self.columns = [[cell for cell in column if cell not in self.missing] for column in columns]
        self.used = [j for j, column in enumerate(self.columns) if column]
        self.numeric = [j for j in self.used if _mostly_numbers(self.columns[j][-MOST_CELLS:])]
        self.labelled = [j for j in self.used if 2 * len(set(self.columns[j])) <= len(self.columns[j])]

    def header_position(self, named: bool = True) -> int:
        """The position of the header, or of the first row if `named` is False. No row that may be data is skipped."""
        filled = [i for i, row in enumerate(self.rows) if any(row)]
        first_data = next((i for i in filled if self.is_data(i)), len(self.rows))
        above = [i for i in filled if i < first_data]
        if named and (found := self._names_among(above)) is not None:
            return found
        if named and above and self._is_commented_header(self.rows[above[-1]]):
            first_data = above.pop()
        others = (i for i in above if not (is_comment(self.rows[i]) or self._is_title(i, first_data, named)))
        position = next(others, first_data)
        return position if position < len(self.rows) else min(filled, default=0)

    def is_data(self, i: int) -> bool:
        """Whether the row has numbers where the table has them or, if it has no cell there, a label of its column."""
        row = self.rows[i]
        if not self._spans(row) or row[0] == "#" or row[0].startswith("# "):
            return False
        if cells := self._among_numbers(row):
            return 2 * sum(map(is_number, cells)) > len(cells) and not are_years(cells)
        below = self.rows[i + 1 :]
        return any(other[j : j + 1] == row[j : j + 1] for j in self._filled(row) for other in below)

    def _names_among(self, above: list[int]) -> int | None:
        """The first row that could name the columns, or a later one that a blank row sets apart from the title."""
        found = [i for i in above if self._could_name(self.rows[i])]
        set_apart = list(filter(self._is_set_apart, found))
        if not found:
            return None
        position = set_apart[-1] if self.numeric and set_apart else found[0]
        skipped = [self.rows[i] for i in above if i < position and not is_comment(self.rows[i])]
        # Among free text, a header looks like any other row.
        recognisable = self.numeric or self.labelled or position in set_apart or not skipped
        if recognisable and len(skipped) <= MOST_TITLE_ROWS and not any(map(_mostly_numbers, skipped)):
            return position
        return above[0]

    def _could_name(self, row: Row) -> bool:
        filled, among_numbers = self._filled(row), self._among_numbers(row)
        if is_comment(row) or not self._spans(row) or 2 * len(filled) <= len(self.used):
            return False
        if self.numeric and not (
            are_years(among_numbers) or (among_numbers and not any(map(is_number, among_numbers)))
        ):
            return False
        return len({row[j] for j in filled}) >= min(2, len(filled))

    def _is_set_apart(self, i: int) -> bool:
        """Whether a row of distinct names follows a blank one, in a file that is not simply double-spaced."""
        names = [cell for cell in self.rows[i] if cell]
        spaced = not any(map(any, self.rows[i + 1 : i + 4 : 2]))
        return i > 0 and not any(self.rows[i - 1]) and not spaced and len(set(names)) == len(names)

    def _is_commented_header(self, row: Row) -> bool:
        """Whether a comment holds the names, as NumPy writes them. Between spaces, the # is a cell of its own."""
        return is_comment(row) and (self._spans(row) or (row[0] == "#" and self._spans(row[1:])))

    def _is_title(self, i: int, first_data: int, named: bool) -> bool:
        """Whether row `i` is a title, in a table with no header.

        A title is a single cell, or a few cells if a blank row comes after it.
        """
        row = self.rows[i]
        if not self.numeric or _mostly_numbers(row):
            return False
        few = named and 2 * sum(map(bool, row)) <= len(self.used) and not all(map(any, self.rows[i:first_data]))
        return few or len(row) == 1 < len(self.used)

    def _among_numbers(self, row: Row) -> list[str]:
        """The row's cells in the numeric columns, except the missing ones."""
        return [row[j] for j in self._filled(row) if j in self.numeric]

    def _filled(self, row: Row) -> list[int]:
        return [j for j in self.used if j < len(row) and row[j] not in self.missing]

    def _spans(self, row: Row) -> bool:
        """Whether a row has the table's width, but for empty cells at its end or the table's."""
        needed = self.width if any(other[-1] for other in self.body) else self.width - 1
        return len(row) >= max(needed, 1) and not any(row[self.width :])


def _mostly_numbers(row: Row) -> bool:
    cells = [cell for cell in row if cell]
    return 2 * sum(map(is_number, cells)) > len(cells)
