"""The options for reading a file. Where one is None, the file itself is consulted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latentkit.checks import one_of, whole_number

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "#N/A", "<NA>", "NULL", "null")


@dataclass(frozen=True)
class ReadOptions:
    """`read_table` describes them."""

    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: Any = ()
    encoding: str | None = None
    skip: int | None = None
    footer: int | None = None
    header: bool | None = None
    header_rows: int | None = None
    quotes: bool | None = None
    sheet: str | None = None
    text: Any = ()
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
        """A point or a comma between thousands leaves only the other one."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @property
    def n_header_rows(self) -> int:
        return 0 if self.header is False else self.header_rows or 1

    @cached_property
    def further_marks(self) -> list[str]:
        return as_texts(self.missing)

    @cached_property
    def marks(self) -> list[str]:
        """All that stand for a missing value."""
        return [*MISSING, *self.further_marks]

    @cached_property
    def text_columns(self) -> set[str]:
        """In lower case."""
        return {name.casefold() for name in as_texts(self.text)}


def as_texts(values: Any) -> list[str]:
    """Of one value, of several, or of None."""
    return [str(each).strip() for each in np.ravel(np.array(values, object)) if each is not None]
