"""A fit's answers for data that is not in memory."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentkit.data.files.numerals import is_number
from latentkit.data.files.options import MISSING, as_texts
from latentkit.engine.contract import Units
from latentkit.streams.parts import Parts, as_files, parts_of
from latentkit.streams.pieces import Piece, naming
from latentkit.streams.readers import Files
from latentkit.streams.survey import Survey, without_lazy


def read_like(fit: Any, files: Files, others: Sequence[str | None] = ()) -> Files:
    """To be read with the fit's marks for missing values, and its spellings of the columns and of the `others`.

    A column whose labels would be taken for numbers or for missing values, as 10% and NA would, is read as text.
    """
    marks = list(dict.fromkeys([*fit.marks, *as_texts(files.options.get("missing"))]))
    names = [*(fit.columns or ()), *fit.inputs, fit.groups, *others, *files.spellings]
    options = files.options | ({"missing": marks} if marks else {})
    alphabets = zip(fit.columns or (), fit.alphabets or (), strict=False)
    text = [name for name, alphabet in alphabets if any(map(_needs_text, alphabet or ()))]
    return replace(files, options=options, spellings=tuple(filter(None, names))).with_text(*text)


def _needs_text(symbol: Any) -> bool:
    return isinstance(symbol, str) and (symbol in MISSING or is_number(symbol))


def pieces_for(fit: Any, data: Any, keywords: Mapping[str, Any]) -> Parts:
    """In pieces that split none of the fit's units."""
    keywords, data = dict(keywords), as_files(data)
    columns = keywords.pop("columns", None)
    if isinstance(data, Files):
        data = read_like(fit, data)
    if keywords.get("groups") is None and keywords.get("lengths") is None:
        keywords["groups"] = fit.groups
    if isinstance(data, Files) and isinstance(keywords.get("groups"), str):
        data = data.with_text(keywords["groups"])
    parts = parts_of(data, keywords)
    grouped = keywords.get("groups") is not None or keywords.get("lengths") is not None
    if fit.in_time or (fit.model.units is Units.GROUPS and grouped) or without_lazy(keywords).keys() - {"groups"}:
        spans = Survey.of(parts, columns, (), keywords).spans(fit.in_time)
        parts = parts.regrouped(spans) if spans and (fit.in_time or fit.model.units is Units.GROUPS) else parts
    return parts


def answer(method: Callable[..., Any], fit: Any, columns: Any, _: int, piece: Piece) -> Any:
    with naming(piece.name):
        keywords: dict[str, Any] = {"columns": columns, **piece.keywords}
        try:
            data = fit.source_of(piece.data, **keywords)
        except ValueError:  # a table of covariates alone may be enough, and otherwise the method says what is wrong
            return method(fit, piece.data, **keywords)
        data.place = data.place._replace(first_row=piece.first_row)
        return method(fit, data if fit.columns or not fit.conditional else piece.data, **keywords)


def each(method: Callable[..., Any], fit: Any, data: Any, keywords: Mapping[str, Any]) -> Iterator[Any]:
    job = functools.partial(answer, method, fit, keywords.get("columns"))
    return (job(*pair) for pair in enumerate(pieces_for(fit, data, keywords)))


def joined(method: Callable[..., np.ndarray], fit: Any, data: Any, keywords: Mapping[str, Any]) -> Any:
    return pieces_for(fit, data, keywords).joined(functools.partial(answer, method, fit, keywords.get("columns")))
