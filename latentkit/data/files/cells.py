"""The cells of a column that a parser took for text, and which of them could be numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentkit.data.files import numerals
from latentkit.data.files.options import ReadOptions
from latentkit.data.summary import SAMPLE, spread
from latentkit.data.tables import Frame, is_nested

# These are missing in any letter case, but only among numbers: elsewhere "None" is a label.
NO_NUMBER = ("na", "n/a", "nan", "none", "null", ".")
TRUTH_VALUES = {"true": "1", "false": "0"}
_NOT_A_WORD = re.compile(rf"[\W\d]|.*\s$|{numerals.SIGN} ?\d|(?i:na|n/a|nan|none|null|true|false)$")


def as_text(column: Frame, na_values: Sequence[str]) -> Frame:
    """The column as text, without the ".0" that programs add to whole numbers when one of them is missing."""
    codes, cells = pd.factorize(column)
    texts = pd.Series(cells).astype(str).str.strip().str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    return _expanded(texts.mask(texts.isin(["", *na_values])), codes)


def _expanded(cells: Frame, codes: np.ndarray) -> Any:
    return pd.api.extensions.take(cells.array, codes, allow_fill=True)


def may_hold_numbers(column: Frame) -> bool:
    """Whether a column is worth parsing. It is not if it holds dates or lists, or a sample shows only plain words."""
    if isinstance(column.dtype, pd.CategoricalDtype) or is_nested(column):
        return False
    sample = column.array if len(column) <= SAMPLE else column.array.take(spread(len(column), SAMPLE))
    cells = [cell for cell in sample.unique().tolist() if not pd.isna(cell)]
    if cells and all(isinstance(cell, str) and not _NOT_A_WORD.match(cell) for cell in cells):
        return False
    return pd.api.types.infer_dtype(column) in ("string", "mixed", "mixed-integer", "boolean", "decimal")


class TextColumn:
    """The distinct cells of a column of text, and which of them are numbers under each decimal mark.

    Attributes:
        codes: for each row, the position of its cell among the distinct ones, or -1 if it is missing.
        text: each distinct cell, stripped. The attributes down to `needing` also have one entry per distinct cell.
        bare: the text without any currency or per cent sign.
        signed: whether it had such a sign.
        numbers: whether it is a number under some decimal mark.
        words: whether it is neither a number nor missing.
        ambiguous: whether its value depends on the decimal mark, as that of 1,234 does.
        fits: for each mark, whether it is a number under that mark.
        needing: for each mark, whether it is a number under that mark only.
        needs: the set of the marks that some cell needs.
        numeric: whether the column has numbers and no words.
    """

    def __init__(self, column: Frame, options: ReadOptions) -> None:
        self.codes, distinct = pd.factorize(column)
        cells = pd.Series(distinct)
        text = cells.astype(str).str.strip().str.replace(r'^"(.*)"$', r"\1", regex=True)
        self.text = text = text.mask(text.isin(options.na_values))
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
        self.ambiguous = self.fits["."] & self.fits[","] & self.bare.str.contains("[.,]")
        self.needing = {mark: self.fits[mark] & ~self.fits[other] for mark, other in numerals.OTHER_MARK.items()}
        self.needs = {mark for mark, cells in self.needing.items() if cells.any()}

    def first(self, chosen: Frame) -> str:
        return self.text[chosen].iloc[0]

    def in_every_row(self, cells: Frame) -> Any:
        """Expand one value per distinct cell to one value per row."""
        return _expanded(cells, self.codes)
