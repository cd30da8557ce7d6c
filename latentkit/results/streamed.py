"""A fit's results for each row of data that may not be in memory."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentkit.core.records import Units
from latentkit.data.files.numerals import is_number
from latentkit.data.files.options import MISSING, as_texts
from latentkit.results.new_data import modelled_columns
from latentkit.results.record import Record, in_time, input_columns, internal, is_conditional
from latentkit.streams.chunks import Chunks
from latentkit.streams.pieces import Piece, naming
from latentkit.streams.readers import Files
from latentkit.streams.scanning import Scan, without_lazy
from latentkit.streams.sources import as_files, chunks_of, is_stream

Method = Callable[[Record, Any, Mapping[str, Any]], np.ndarray]  # of a fit, data in memory and its keywords


def read_like(fit: Record, files: Files, others: Sequence[str | None] = ()) -> Files:
    """To be read with the fit's marks for missing values, and its spellings of the columns and of the `others`.

    A column whose labels would be taken for numbers or for missing values, as 10% and NA would, is read as text.
    """
    na_values = list(dict.fromkeys([*internal(fit).na_values, *as_texts(files.options.get("missing"))]))
    names = [*(fit.columns or ()), *input_columns(fit), fit.groups, *others, *files.spellings]
    options = files.options | ({"missing": na_values} if na_values else {})
    alphabets = zip(fit.columns or (), fit.alphabets or (), strict=False)
    text = [name for name, alphabet in alphabets if any(map(_needs_text, alphabet or ()))]
    return replace(files, options=options, spellings=tuple(filter(None, names))).with_text(*text)


def _needs_text(symbol: Any) -> bool:
    return isinstance(symbol, str) and (symbol in MISSING or is_number(symbol))


def pieces_for(fit: Record, data: Any, keywords: Mapping[str, Any]) -> Chunks:
    """The data in pieces that split none of the fit's units."""
    keywords, data = dict(keywords), as_files(data)
    columns = keywords.pop("columns", None)
    if isinstance(data, Files):
        data = read_like(fit, data)
    if keywords.get("groups") is None and keywords.get("lengths") is None:
        keywords["groups"] = fit.groups
    if isinstance(data, Files) and isinstance(keywords.get("groups"), str):
        data = data.with_text(keywords["groups"])
    chunks, ordered, by_group = chunks_of(data, keywords), in_time(fit), fit.model.units is Units.GROUPS
    grouped = keywords.get("groups") is not None or keywords.get("lengths") is not None
    if ordered or (by_group and grouped) or without_lazy(keywords).keys() - {"groups"}:
        spans = Scan.of(chunks, columns, (), keywords).spans(ordered)
        chunks = chunks.regrouped(spans) if spans and (ordered or by_group) else chunks
    return chunks


def _of_piece(method: Method, fit: Record, columns: Any, number: int, piece: Piece) -> np.ndarray:
    with naming(piece.name):
        keywords = {"columns": columns, **piece.keywords}
        try:
            source = modelled_columns(fit, piece.data, keywords)
        except ValueError:  # a table of covariates alone may be enough, and otherwise the method says what is wrong
            return method(fit, piece.data, keywords)
        source.place = source.place._replace(first_row=piece.first_row)
        return method(fit, source if fit.columns or not is_conditional(fit) else piece.data, keywords)


def by_piece(method: Method, fit: Record, data: Any, keywords: Mapping[str, Any]) -> Iterator[np.ndarray]:
    """The method's result for each piece in turn. Data in memory is one piece."""
    if not is_stream(data):
        return iter([method(fit, data, keywords)])
    pieces = enumerate(pieces_for(fit, data, keywords))
    return (_of_piece(method, fit, keywords.get("columns"), number, piece) for number, piece in pieces)


def for_all_rows(method: Method, fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    """The method's results end to end. For a collection on a cluster, they are a Dask array."""
    if not is_stream(data):
        return method(fit, data, keywords)
    return pieces_for(fit, data, keywords).joined(functools.partial(_of_piece, method, fit, keywords.get("columns")))
