"""Pieces: runs of rows as a source delivers them. Where one ends and the next begins has no meaning for the model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentkit.data.conditions import is_names
from latentkit.data.tables import is_table

CELLS = 2**20  # the size of a piece, where this package does the cutting
Span = list[tuple[int, int, int]]  # rows of consecutive pieces, each as (piece number, start, stop)


class Piece(NamedTuple):
    name: str  # for messages
    data: Any  # an array or a table
    keywords: dict[str, Any]  # the data keywords, such as weights, for these rows
    first_row: int = 0  # the number that messages give to its first row


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Prefix the message of any `ValueError` with the name of the piece."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None


def rows_in(n_columns: int) -> int:
    """The number of rows in a piece: a power of two that gives at most `CELLS` cells, but at least 256."""
    return max(256, 1 << ((CELLS // max(n_columns, 1)).bit_length() - 1))


def by_row(values: Any) -> bool:
    """Whether a keyword's value has an entry for each row, and is not a name or a constant."""
    return bool(getattr(values, "shape", None) or isinstance(values, list | tuple)) and not is_names(values)


def mapped(keywords: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """The keywords, with `function` applied to each value that has one entry per row, among the extras too."""

    def apply(values: Any) -> Any:
        if isinstance(values, dict):
            return mapped(values, function)
        return function(values) if by_row(values) else values

    return {name: apply(values) for name, values in keywords.items()}


def cut(values: Any, start: int, stop: int) -> Any:
    return getattr(values, "iloc", values)[start:stop]


def with_keywords(piece: Piece, keywords: Mapping[str, Any], offset: int) -> Piece:
    """The piece, which begins at row `offset` of the whole, with its share of the whole's keywords."""
    n, keywords = len(piece.data), dict(keywords)
    lengths = keywords.pop("lengths", None)
    own = mapped(keywords, lambda values: cut(values, offset, offset + n))
    if lengths is not None:
        own["groups"] = np.searchsorted(np.cumsum(lengths), offset + np.arange(n), side="right")
    twice = [name for name in piece.keywords if own.get(name) is not None and name != "groups"]
    if twice:
        raise ValueError(f"{twice[0]} is given both as a keyword and by {piece.name}. Leave one out.")
    return piece._replace(keywords={name: v for name, v in own.items() if v is not None} | piece.keywords)


def assembled(span: Span, *pieces: Piece) -> Piece:
    """Join the rows that `span` selects from `pieces` into one piece."""

    def joined(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: joined([each[name] for each in values]) for name in values[0]}
        if not by_row(values[0]):
            return values[0]
        parts = [cut(each, start, stop) for each, (_, start, stop) in zip(values, span, strict=True)]
        if len(parts) == 1:
            return parts[0]
        if not is_table(parts[0]):
            return np.concatenate(parts)
        import narwhals as nw
        import pandas as pd

        return pd.concat([nw.from_native(each, allow_series=True).to_pandas() for each in parts], ignore_index=True)

    name = " and ".join(dict.fromkeys([pieces[0].name, pieces[-1].name]))
    data = joined([piece.data for piece in pieces])
    keywords = joined([piece.keywords for piece in pieces])
    return Piece(name, data, keywords, pieces[0].first_row + span[0][1])
