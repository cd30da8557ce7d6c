"""The options for reading a file. One that is None is worked out from the file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latentkit._util.checks import one_of, whole_number

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "#N/A", "<NA>", "NULL", "null")


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_table`, which describes each of them."""

    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: Sequence[str | float] | str | float = ()
    encoding: str | None = None
    skip: int | None = None
    footer: int | None = None
    header: bool | None = None
    header_rows: int | None = None
    quotes: bool | None = None
    sheet: str | None = None
    text: Sequence[str] | str = ()
    keep_order: bool = False

    def __post_init__(self) -> None:
        for name, least in {"skip": 0, "footer": 0, "header_rows": 1}.items():
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least)
        if self.header is False and self.header_rows is not None:
            raise ValueError("header_rows counts the rows of a header, and header says that there is none.")
        if self.decimal is not None:
            one_of("decimal", self.decimal, [".", ","])
        if self.thousands is not None:
            one_of("thousands", self.thousands, list(",. '"))
            if self.thousands == self.decimal:
                raise ValueError(f"thousands and decimal are both {self.decimal!r}. Give the other mark as decimal.")

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that was given, or that `thousands` implies. It is None if neither settles it."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @property
    def n_header_rows(self) -> int:
        if self.header is False:
            return 0
        return self.header_rows or 1

    @cached_property
    def extra_na_values(self) -> list[str]:
        return as_texts(self.missing)

    @cached_property
    def na_values(self) -> list[str]:
        """Every text that stands for a missing value: the defaults and the user's own."""
        return [*MISSING, *self.extra_na_values]

    @cached_property
    def text_columns(self) -> set[str]:
        """The names of the columns that stay text, in lower case."""
        return {name.casefold() for name in as_texts(self.text)}


def as_texts(values: Any) -> list[str]:
    """A list of stripped strings, from one value, several values or None."""
    return [str(each).strip() for each in np.ravel(np.array(values, object)) if each is not None]
