"""Where a table begins among the first rows of a file or a sheet, below any title and comments."""

from collections import Counter
from collections.abc import Collection, Sequence

from latentkit.data.files.numerals import is_number

Row = Sequence[str]  # its cells, without spaces around them

MOST_TITLE_ROWS = 50  # not counting comments and blank rows
MOST_COLUMNS = 64  # that are looked at


def is_comment(row: Row) -> bool:
    return bool(row) and row[0].startswith(("#", "//")) and row[0] != "#N/A"


class Head:
    """The first rows of a file. The later half of them is taken to show what a row of the table is like."""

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
        self.numeric = [j for j in self.used if 2 * sum(map(is_number, self.columns[j])) > len(self.columns[j])]
        self.labelled = [j for j in self.used if 2 * len(set(self.columns[j])) <= len(self.columns[j])]

    def header_position(self, named: bool = True) -> int:
        """Of the header, or with `named` False of the first row. Nothing that may be data is passed over."""
        filled = [i for i, row in enumerate(self.rows) if any(row)]
        first_data = next((i for i in filled if self.is_data(i)), len(self.rows))
        above = [i for i in filled if i < first_data]
        if named and (found := self._names_among(above)) is not None:
            return found
        if named and above and is_comment(last := self.rows[above[-1]]) and self._spans(last[last[0] == "#" :], last):
            first_data = above.pop()  # the names stand in the last comment, as NumPy writes them
        others = (i for i in above if not (is_comment(self.rows[i]) or self._is_title(self.rows[i])))
        position = next(others, first_data)
        return position if position < len(self.rows) else filled[0] if filled else 0

    def is_data(self, i: int) -> bool:
        """Whether the row has numbers where the table has them or, in a table of labels, a label of its column."""
        row = self.rows[i]
        if is_comment(row) and (row[0] == "#" or row[0].startswith("# ") or not self._spans(row)):
            return False
        if not self.numeric:
            below = self.rows[i + 1 :]
            recurs = (any(other[j : j + 1] == row[j : j + 1] for other in below) for j in self._filled(row))
            return self._spans(row) and any(recurs)
        cells = [row[j] for j in self._filled(row) if j in self.numeric]
        return self._spans(row) and 2 * sum(map(is_number, cells)) > len(cells)

    def _names_among(self, above: list[int]) -> int | None:
        """The first row that could name the columns, or a later one that a blank row sets apart from the title."""
        found = [i for i in above if self._could_name(self.rows[i])]
        set_apart = [i for i in found if i and not any(self.rows[i - 1])]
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
        filled = self._filled(row)
        if is_comment(row) or not self._spans(row) or 2 * len(filled) <= len(self.used):
            return False
        distinct = len({row[j] for j in filled}) >= min(2, len(filled))
        return distinct and not any(is_number(row[j]) for j in filled if j in self.numeric)

    def _is_title(self, row: Row) -> bool:
        return bool(self.numeric) and len(row) == 1 < len(self.used) and not is_number(row[0])

    def _filled(self, row: Row) -> list[int]:
        return [j for j in self.used if j < len(row) and row[j] not in self.missing]

    def _spans(self, *versions: Row) -> bool:
        """Whether any version of a row has the table's width, but for empty cells at its end or the table's."""
        needed = self.width - (not any(row[-1] for row in self.body))
        return any(len(row) >= needed and not any(row[self.width :]) for row in versions)


def _mostly_numbers(row: Row) -> bool:
    cells = [cell for cell in row if cell]
    return 2 * sum(map(is_number, cells)) > len(cells)
