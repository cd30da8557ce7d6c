"""How a file writes its numbers: its decimal mark, its thousands, its signs and its missing values."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentkit.data.files import numerals
from latentkit.data.files.cells import TextColumn, may_hold_numbers
from latentkit.data.files.options import ReadOptions
from latentkit.data.summary import SAMPLE
from latentkit.data.tables import NOT_A_NUMBER, WHICH_COMMA, Frame, is_nested

BEFORE_A_POINT = "^[-+( ]*[$\u00a3\u00a5]"  # where amounts begin with these signs, the point is the decimal mark


class _StaysText(Exception):
    """A column cannot be read as numbers. The arguments are the cell at fault, and what to do about it."""


class Notation:
    """Converts text to numbers, and remembers the notation that it has seen.

    What one column, one piece of a file or one file of a folder shows about the notation applies to the others too.
    """

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.assumed: list[str] = []  # what was assumed about the notation and the layout, to tell the user
        self.shown: set[str] = set()  # the decimal marks that some column needs
        self.delimiter: str | None = None  # of the text that is being read
        self.parsed_with: str | None = None  # the decimal mark that its parser was given
        self.signs: dict[str, str] = {}  # the currency or per cent sign of each numeric column; "" for none
        self.decimals: dict[str, str] = {}  # the decimal mark of each column that has had a fraction
        self.faults: dict[str, list[str]] = {}  # of the latest table, as `Notes` has them

    def assume(self, phrase: str) -> None:
        if phrase not in self.assumed:
            self.assumed.append(phrase)

    @property
    def decimal(self) -> str | None:
        """The mark that was given, or the only one that the file has shown."""
        return self.options.decimal_mark or (min(self.shown) if len(self.shown) == 1 else None)

    def convert(self, table: Frame, names: Sequence[str]) -> Frame:
        """Convert each named column to numbers if all its cells are numbers, and mask the missing values."""
        dtypes = dict(table.dtypes)
        self.faults = {}
        texts = [name for name in names if dtypes[name].kind == "O" and may_hold_numbers(table[name])]
        columns = {name: TextColumn(table[name], self.options) for name in texts}
        for column in columns.values():
            if column.numeric and len(column.needs) == 1:
                self.shown |= column.needs
        for name in names:
            if name in columns:
                table[name] = columns[name].in_every_row(self._converted_if_clear(columns[name], name))
            elif isinstance(dtypes[name], pd.CategoricalDtype):
                table[name] = self._without_na_categories(table[name])
            elif dtypes[name].kind == "O" and not (self.parsed_with or is_nested(table[name])):
                table[name] = table[name].mask(table[name].isin(self.options.na_values))  # as read_csv does
            elif self.parsed_with and dtypes[name].kind in "iuf":
                self._check_parsed(np.asarray(table[name].array[:SAMPLE]), name, self.parsed_with)
        na_values = self._numeric_na_values()
        for name, dtype in table.dtypes.items():
            if dtype.kind == "b":
                self.assume("True and False count as 1 and 0")
            elif na_values.size and dtype.kind in "iuf":
                table[name] = table[name].mask(_is_na_value(table[name], na_values))
        return table

    def written(self, name: str, cell: Any) -> Any:
        """A number as text that would be read rightly among the others of that column. Other cells pass through."""
        if not isinstance(cell, float) or cell != cell:
            return cell
        mark = self.decimals.get(name) or self.decimal or "."
        return str(cell).replace(".", mark) + ("%" if self.signs.get(name) == "%" else "")

    def _numeric_na_values(self) -> np.ndarray:
        texts = (each.replace(",", ".") if self.decimal == "," else each for each in self.options.extra_na_values)
        return np.array([float(each) for each in texts if re.fullmatch(numerals.PLAIN, each)])

    def _without_na_categories(self, column: Frame) -> Frame:
        """Remove the categories that the user declared missing. The defaults stay: a category "NA" is deliberate."""
        categories = column.cat.categories
        if categories.dtype.kind in "iuf":
            return column.cat.remove_categories(categories[_is_na_value(categories, self._numeric_na_values())])
        marked = categories.astype(str).str.strip().isin(["", *self.options.extra_na_values])
        return column.cat.remove_categories(categories[marked])

    def _check_parsed(self, values: np.ndarray, name: str, mark: str) -> None:
        """Raise if the numbers that pandas parsed conflict with the notation of the rest of the data."""
        values = values[np.isfinite(values) & (values != 0)]
        if len(values):
            self._record_sign(name, "")
        if len(fractions := values[values != np.rint(values)]):
            if mark == "." and self.shown == {","} and self.options.decimal_mark is None:
                sizes = np.abs(fractions)
                if sizes.min() >= 1 and sizes.max() < 1000 and np.allclose(sizes, sizes.round(3), rtol=1e-12, atol=0):
                    raise _ambiguous(name, f"{fractions[0]:.3f}")
            self._record_decimal(name, mark)

    def _record_decimal(self, name: str, mark: str) -> None:
        if self.options.decimal_mark is None:
            if self.decimals.setdefault(name, mark) != mark:
                raise ValueError(
                    f"Column {name!r} has the decimal mark {self.decimals[name]!r} in one part of the data and "
                    f"{mark!r} in a later one, so it is not clear how either is meant. Give the decimal mark."
                )
            if mark == ",":
                self.assume("the comma is the decimal mark")

    def _record_sign(self, name: str, sign: str) -> None:
        """Record a column's sign, and raise if it has changed.

        An amount without a sign is taken to be in the same currency, but 0.5 beside 12% is unclear.
        """
        earlier = self.signs.get(name, sign)
        both = {earlier, sign}
        if len(both) > 1 and ("%" in both or "" not in both):
            found = " in one part of the data and ".join(each or "no sign" for each in (earlier, sign))
            raise ValueError(f"Column {name!r} has {found} in a later one. Convert them all to one unit.")
        self.signs[name] = sign or earlier

    def _converted_if_clear(self, column: TextColumn, name: str) -> Frame:
        try:
            return self._converted(column, name)
        except _StaysText as fault:
            self.faults[name.casefold()] = list(fault.args)
            return column.text

    def _converted(self, column: TextColumn, name: str) -> Frame:
        if not column.numeric:
            if column.numbers.sum() > column.words.sum():
                raise _StaysText(column.first(column.words), NOT_A_NUMBER)
            return column.text
        if column.truth_values[column.numbers].all():
            truth = (column.bare == "1").astype("boolean").where(column.numbers)
            return truth if truth.hasnans or (column.codes < 0).any() else truth.astype(bool)
        mark, sign = self._decimal_of(column, name), self._sign_of(column)
        self._record_sign(name, sign)
        if sign:
            self.assume(f"a number with {sign} is read without that sign")
        fits, plain = column.fits[mark], column.bare
        for grouping in [numerals.OTHER_MARK[mark], " ", "'"]:
            if (grouped := fits & plain.str.contains(grouping, regex=False)).any():
                plain = plain.mask(grouped, plain.str.replace(grouping, ""))
                if self.options.thousands is None:
                    self.assume(f"{grouping!r} marks thousands")
        if column.needs or column.ambiguous.any():
            self._record_decimal(name, mark)
        plain = plain.str.replace(",", ".")
        whole = column.numbers.all() and plain.str.fullmatch(r"-?\d{1,18}").all()
        return plain.astype(np.int64) if whole else plain.where(column.numbers).astype(float)

    def _decimal_of(self, column: TextColumn, name: str) -> str:
        """A column's decimal mark: the one given, or else the one it needs, or else the one other columns show."""
        if (given := self.options.decimal_mark) is not None:
            # Beside decimal commas 2.5 is clear, but it puts in doubt whether the point in 1.234 marks thousands.
            if given == "," and "." in column.needs and self.options.thousands is None:
                _refuse_ambiguous_point(column, name)
            if (odd := column.numbers & ~column.fits[given] & ~column.plain).any():
                raise _StaysText(column.first(odd), f"It does not suit the decimal mark {given!r}. {NOT_A_NUMBER}")
            return given
        if len(column.needs) == 2:
            example = column.first(column.needing["."])
            remedy = f"The column also holds {example!r}. Correct one or, if both are decimals, give decimal ','."
            raise _StaysText(column.first(column.needing[","]), remedy)
        if column.needs == {","} and self.delimiter == "," and "." in self.shown:
            remedy = "Other columns have decimal points, so it may be a list. If it is a decimal, give decimal ','."
            raise _StaysText(column.first(column.needing[","]), remedy)
        if column.needs or not column.ambiguous.any():
            return min(column.needs, default=".")
        return self._decimal_of_ambiguous(column, name)

    def _decimal_of_ambiguous(self, column: TextColumn, name: str) -> str:
        """The decimal mark of a column whose cells are all numbers under either mark."""
        points = column.bare[column.ambiguous].str.contains(".", regex=False).all()
        marks = {self.decimals.get(name), self.decimal} - {None}
        # A point that marks thousands is too rare between commas to be believed for another column's sake.
        if len(marks) == 1 and not (points and marks == {","} and self.delimiter in (",", None)):
            return str(marks.pop())
        if not self.shown and column.text[column.ambiguous].str.contains(BEFORE_A_POINT).all():
            return "."
        grouped = column.signed.any() or column.bare.str.fullmatch(r"-?\d{3}").any()  # as 987 beside 1.234 suggests
        if points and not (self.shown or self.delimiter == ";" or grouped):
            return "."
        _refuse_ambiguous_point(column, name)
        raise _StaysText(column.first(column.ambiguous), WHICH_COMMA)

    def _sign_of(self, column: TextColumn) -> str:
        """The currency or per cent sign that the column's cells have, or "" for none."""
        if not column.signed.any():
            return ""
        sign = re.findall(numerals.SIGN, column.first(column.signed))[0]
        if (other := column.signed & ~column.text.str.contains(sign, regex=False)).any():
            raise _StaysText(column.first(other), f"Other cells have {sign!r}. Convert them all to one unit.")
        unsigned = column.numbers & ~column.signed & ~column.text.isin(["0", *self.options.extra_na_values])
        if sign == "%" and unsigned.any():
            remedy = f"Other cells of the column, such as {column.first(unsigned)!r}, lack the sign. Write them alike."
            raise _StaysText(column.first(column.signed), remedy)
        return sign


def _refuse_ambiguous_point(column: TextColumn, name: str) -> None:
    """Raise for a cell such as 1.234. If it were left as text, `float` would still accept it later."""
    if (points := column.ambiguous & column.bare.str.contains(".", regex=False)).any():
        raise _ambiguous(name, column.first(points))


def _ambiguous(name: str, cell: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds {cell!r}, which is ambiguous. If the point marks thousands, give thousands '.'; if it "
        "is the decimal mark, give decimal '.'."
    )


def _is_na_value(values: Frame, na_values: np.ndarray) -> np.ndarray | Frame:
    """Which values are among `na_values`. They are compared in the column's dtype: -999.9 differs in float32."""
    if values.dtype.kind == "f" and values.dtype.itemsize < 8:
        with np.errstate(over="ignore"):
            return np.isin(values.to_numpy(), na_values.astype(f"f{values.dtype.itemsize}"))
    return values.isin(na_values)
