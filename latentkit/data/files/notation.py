"""Columns that a parser took for text: spaces, marks for missing values, and numbers in other notations."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentkit.data.files import numerals
from latentkit.data.files.options import ReadOptions
from latentkit.data.summary import SAMPLE, spread
from latentkit.data.tables import NOT_A_NUMBER, WHICH_COMMA, Frame, is_nested

NO_NUMBER = ("na", "n/a", "nan", "none", "null")  # in any case, but only among numbers: elsewhere "None" is a label
TRUTH_VALUES = {"true": "1", "false": "0"}


def as_text(column: Frame, marks: Sequence[str]) -> Frame:
    """Without the .0 that a writer adds to whole numbers if one of them is missing."""
    codes, cells = pd.factorize(column)
    texts = pd.Series(cells).astype(str).str.strip().str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    return _expanded(texts.mask(texts.isin(["", *marks])), codes)


def _expanded(cells: Frame, codes: np.ndarray) -> Any:
    return pd.api.extensions.take(cells.array, codes, allow_fill=True)


class _TextColumn:
    """The distinct cells of a column, and which of them are numbers under each decimal mark."""

    def __init__(self, column: Frame, options: ReadOptions) -> None:
        self.codes, distinct = pd.factorize(column)
        cells = pd.Series(distinct)
        text = cells.astype(str).str.strip().str.replace(r'^"(.*)"$', r"\1", regex=True)
        self.text = text = text.mask(text.isin(options.marks))
        for typeset, typed in numerals.TYPESET.items():
            text = text.str.replace(typeset, typed)
        bare = text.str.replace(numerals.SIGN_AT_AN_END, r"\1\2", regex=True)
        self.signed = (bare != text) & text.notna()
        if self.signed.any():
            bare = bare.mask(self.signed, bare.str.replace(numerals.IN_BRACKETS, r"-\1", regex=True))
        lower = text.str.lower()
        self.truth_values = lower.isin(list(TRUTH_VALUES))
        self.bare = bare.mask(self.truth_values, lower[self.truth_values].map(TRUTH_VALUES))
        # The numbers of a spreadsheet are not in any notation.
        self.written = cells.map(lambda cell: isinstance(cell, str)) if cells.dtype == object else text.notna()
        self.fits = {
            mark: self.written & self.bare.str.fullmatch(numerals.number_pattern(mark, options.thousands))
            for mark in ".,"
        }
        self.plain = self.bare.str.fullmatch(numerals.PLAIN)
        self.numbers = self.fits["."] | self.fits[","] | self.plain
        self.words = text.notna() & ~self.numbers & ~lower.isin(NO_NUMBER)
        self.numeric = bool(self.numbers.any() and not self.words.any())
        self.doubtful = self.fits["."] & self.fits[","] & self.bare.str.contains("[.,]")
        self.needing = {mark: self.fits[mark] & ~self.fits[other] for mark, other in numerals.OTHER_MARK.items()}
        self.needs = {mark for mark, cells in self.needing.items() if cells.any()}

    def first(self, chosen: Frame) -> str:
        return self.text[chosen].iloc[0]


class _StaysText(Exception):
    """Its arguments are the cell that is at fault, and what to do about it."""


class Notation:
    """How one file writes its numbers. What a column or a piece of the file shows is kept for the others."""

    def __init__(self, options: ReadOptions, assume: Callable[[str], None]) -> None:
        self.options, self.assume = options, assume
        self.shown: set[str] = set()  # the decimal marks that some column needs
        self.semicolons = False  # between the fields, as is usual where the point marks thousands
        self.signs: dict[str, str] = {}  # of the columns that have one
        self.decimals: dict[str, str] = {}  # of the columns that have shown theirs
        self.faults: dict[str, list[str]] = {}  # as `Notes` has them

    @property
    def decimal(self) -> str | None:
        """The mark that was given, or the only one that the file has shown."""
        return self.options.decimal_mark or (min(self.shown) if len(self.shown) == 1 else None)

    def tidied(self, table: Frame, names: Sequence[str]) -> Frame:
        """Those columns as numbers wherever every cell is one, and without the marks for missing values."""
        for name in names:
            if isinstance(table[name].dtype, pd.CategoricalDtype):
                table[name] = self._without_marked_categories(table[name])
        columns = {name: _TextColumn(table[name], self.options) for name in names if _may_change(table[name])}
        for column in columns.values():
            self.shown |= column.needs if column.numeric and len(column.needs) == 1 else set()
        self.faults = {}
        for name, column in columns.items():
            try:
                cells = self._converted(column, name)
            except _StaysText as fault:
                cells, self.faults[name.casefold()] = column.text, list(fault.args)
            table[name] = _expanded(cells, column.codes)
        marks = self._numeric_marks()
        for name in names:
            kind = table[name].dtype.kind
            if kind == "b":
                self.assume("True and False count as 1 and 0")
            elif marks.size and kind in "iuf":
                table[name] = table[name].mask(_marked(table[name], marks))
        return table

    def written(self, name: str, cell: Any) -> Any:
        """A number as text that would be read rightly among the others of that column. Other cells pass through."""
        if not isinstance(cell, float) or cell != cell:
            return cell
        mark = self.decimals.get(name) or self.decimal or "."
        return str(cell).replace(".", mark) + ("%" if self.signs.get(name) == "%" else "")

    def _numeric_marks(self) -> np.ndarray:
        marks = (mark.replace(",", ".") if self.decimal == "," else mark for mark in self.options.further_marks)
        return np.array([float(mark) for mark in marks if re.fullmatch(numerals.PLAIN, mark)])

    def _without_marked_categories(self, column: Frame) -> Frame:
        """Only the marks that were given: whoever made "NA" a category meant it."""
        categories = column.cat.categories
        if categories.dtype.kind in "iuf":
            return column.cat.remove_categories(categories[_marked(categories, self._numeric_marks())])
        marked = categories.astype(str).str.strip().isin(["", *self.options.further_marks])
        return column.cat.remove_categories(categories[marked])

    def _converted(self, column: _TextColumn, name: str) -> Frame:
        if not column.numeric:
            if column.numbers.sum() > column.words.sum():
                raise _StaysText(column.first(column.words), NOT_A_NUMBER)
            return column.text
        if column.truth_values[column.numbers].all():
            truth = (column.bare == "1").astype("boolean").where(column.numbers)
            return truth if truth.hasnans or (column.codes < 0).any() else truth.astype(bool)
        mark = self._decimal_of(column, name)
        self._drop_sign(column, name)
        fits, plain = column.fits[mark], column.bare
        for grouping in [numerals.OTHER_MARK[mark], " ", "'"]:
            if (grouped := fits & plain.str.contains(grouping, regex=False)).any():
                plain = plain.mask(grouped, plain.str.replace(grouping, ""))
                if self.options.thousands is None:
                    self.assume(f"{grouping!r} marks thousands")
        if column.needs == {mark}:
            self.decimals[name] = mark
        if mark == "," and (fits & plain.str.contains(",")).any():
            plain = plain.str.replace(",", ".")
            self.assume_decimal_commas()
        whole = column.numbers.all() and plain.str.fullmatch(r"-?\d{1,18}").all()
        return plain.astype(np.int64) if whole else plain.where(column.numbers).astype(float)

    def assume_decimal_commas(self) -> None:
        if self.options.decimal_mark is None:
            self.assume("the comma is the decimal mark")

    def _decimal_of(self, column: _TextColumn, name: str) -> str:
        """The one that was given, or else that the column needs, or else that the other columns show."""
        if (given := self.options.decimal_mark) is not None:
            # Beside decimal commas 2.5 is clear, but it puts in doubt whether the point in 1.234 marks thousands.
            if given == "," and "." in column.needs and self.options.thousands is None:
                _refuse_doubtful_point(column, name)
            if (odd := column.numbers & ~column.fits[given] & ~column.plain).any():
                raise _StaysText(column.first(odd), f"It does not suit the decimal mark {given!r}. {NOT_A_NUMBER}")
            return given
        if len(column.needs) == 2:
            example = column.first(column.needing["."])
            remedy = (
                f"The column also holds {example!r}. Correct one of them or, if both are decimals, give decimal ','."
            )
            raise _StaysText(column.first(column.needing[","]), remedy)
        if column.needs or not column.doubtful.any():
            return min(column.needs or ".")
        if mark := self.decimals.get(name) or self.decimal:
            return mark
        if self.semicolons or self.shown or column.bare[column.doubtful].str.contains(",").any():
            _refuse_doubtful_point(column, name)
            raise _StaysText(column.first(column.doubtful), WHICH_COMMA)
        return "."

    def _drop_sign(self, column: _TextColumn, name: str) -> None:
        """A column may have one sign. An amount without it is in the same currency, but 0.5 beside 12% is unclear."""
        signs = column.text[column.signed].str.extract(f"({numerals.SIGN})", expand=False)
        if len(signs):
            sign = self.signs.setdefault(name, signs.iloc[0])
            if (other := signs != sign).any():
                remedy = f"Other cells of the column have {sign!r}. Convert them all to one unit."
                raise _StaysText(column.first(other.index[other]), remedy)
            self.assume(f"a number with {sign} is read without that sign")
        unsigned = column.numbers & ~column.signed & ~column.text.isin(["0", *self.options.further_marks])
        if self.signs.get(name) == "%" and unsigned.any():
            remedy = f"Other cells of the column, such as {column.first(unsigned)!r}, lack the sign. Write them alike."
            raise _StaysText(column.first(column.signed if len(signs) else unsigned), remedy)


def _refuse_doubtful_point(column: _TextColumn, name: str) -> None:
    """Left as text, such a cell would still pass for a number."""
    if (points := column.doubtful & column.bare.str.contains(".", regex=False)).any():
        raise ValueError(
            f"Column {name!r} holds {column.first(points)!r}, which is ambiguous. If the point marks thousands, give "
            "thousands '.'; if it is the decimal mark, give decimal '.'."
        )


def _may_change(column: Frame) -> bool:
    """A large column in which a sample shows only words is left alone."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if len(column) > SAMPLE:
        cells = [str(cell).lower() for cell in column.iloc[spread(len(column), SAMPLE)].dropna().unique()]
        numeric = rf"[\W\d]|(?i:{numerals.SIGN}) ?\d|(?:{'|'.join([*NO_NUMBER, *TRUTH_VALUES])})$"
        if cells and not any(re.match(numeric, cell) for cell in cells):
            return False
    kinds = ("string", "mixed", "mixed-integer", "boolean", "decimal")
    return not is_nested(column) and pd.api.types.infer_dtype(column) in kinds


def _marked(values: Frame, marks: np.ndarray) -> Any:
    """A mark such as -999.9 has another value in float32 than in float64."""
    if values.dtype.kind == "f" and values.dtype.itemsize < 8:
        with np.errstate(over="ignore"):
            return np.isin(values.to_numpy(), marks.astype(f"f{values.dtype.itemsize}"))
    return values.isin(marks)
