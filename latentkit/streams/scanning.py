"""The first pass over a stream: each piece's number of rows, its symbols, and whether a group runs on into the next."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import listed
from latentkit.data.schema import Alphabet, Symbol, as_symbol, encode, factorise
from latentkit.data.tables import Source, as_source
from latentkit.reading.rows import Given
from latentkit.streams.chunks import Chunks, is_dask
from latentkit.streams.pieces import Piece, Span, by_row, naming

MOST_CELLS = 2**27  # the limit on pieces that are joined to keep a group whole


class ChunkInfo(NamedTuple):
    """What the first pass learns about one piece."""

    name: str
    n: int
    n_columns: int
    form: list[str]  # array or table, and the keywords that come with it; all pieces must agree
    symbols: dict[int | str, set[Symbol]]  # by column, and for "labels"
    ids: np.ndarray | None  # a hash of each group's id
    ends: tuple[Any, Any] = (None, None)  # the ids of the first row and of the last
    head: int = 0  # the number of rows at the start that share the first id


def source_of(piece: Piece, columns: Any) -> Source:
    source = as_source(piece.data, columns, Given(**piece.keywords).columns())
    source.place = source.place._replace(first_row=piece.first_row)
    return source


def _form(piece: Piece, source: Source) -> list[str]:
    covariates, extras = (piece.keywords.get(name) for name in ("covariates", "extras"))
    parts = [*piece.keywords, *(extras or ()), *getattr(covariates, "columns", ())]
    return ["a table" if source.columns else "an array", *sorted(map(str, parts))]


def _describe(columns: Any, labelled: Sequence[int], _: int, piece: Piece) -> list[ChunkInfo]:
    with naming(piece.name):
        source = source_of(piece, columns)
        symbols = {}
        for j in labelled:
            symbols[j] = set(factorise(source.cells(j))[1])
        if (labels := piece.keywords.get("labels")) is not None:
            found = set(factorise(source.per_row("labels", labels, numeric=False))[1]) - {-1, "-1"}
            symbols["labels"] = found if any(isinstance(each, str) for each in found) else set()
        if (groups := piece.keywords.get("groups")) is None:
            return [ChunkInfo(piece.name, *source.shape, _form(piece, source), symbols, None)]
        codes, ids = factorise(source.per_row("groups", groups, numeric=False))
    import pandas as pd

    hashes = pd.util.hash_array(np.array(list(map(repr, ids)), object))  # pyright: ignore
    ends = tuple(as_symbol(ids[code]) if code >= 0 else None for code in codes[[0, -1]])
    head = int(np.append(codes != codes[0], True).argmax())
    return [ChunkInfo(piece.name, *source.shape, _form(piece, source), symbols, hashes, (ends[0], ends[1]), head)]


def without_lazy(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are neither None nor Dask collections."""
    given = {name: values for name, values in keywords.items() if values is not None and not is_dask(values)}
    return {name: without_lazy(values) if isinstance(values, dict) else values for name, values in given.items()}


class Scan(NamedTuple):
    """What the first pass learns about the whole stream."""

    chunks: list[ChunkInfo]

    @classmethod
    def of(cls, chunks: Chunks, columns: Any, labelled: Sequence[int], keywords: Mapping[str, Any]) -> "Scan":
        scan = cls(chunks.fold(partial(_describe, columns, labelled), list.__iadd__) or [])
        if not scan.n:
            raise ValueError("The data is empty.")
        for chunk in scan.chunks:
            if chunk.n_columns != scan.chunks[0].n_columns:
                raise ValueError(
                    f"There are {chunk.n_columns} columns in {chunk.name}, and {scan.chunks[0].n_columns} before it."
                )
            if chunk.form != scan.chunks[0].form:
                raise ValueError(
                    f"Every batch must give the same things, but {chunk.name} gives {listed(chunk.form)}, and the "
                    f"first gives {listed(scan.chunks[0].form)}."
                )
        keywords = without_lazy(keywords)
        for name, values in {**keywords, **(keywords.get("extras") or {})}.items():
            if name == "lengths":
                count = np.sum(values)
            elif name != "extras" and by_row(values):
                count = len(values)
            else:
                continue
            if count != scan.n:
                raise ValueError(f"{name} must cover each of the {scan.n:,} rows, and covers {count:,}.")
        return scan

    @property
    def n(self) -> int:
        return sum(chunk.n for chunk in self.chunks)

    def alphabet(self, key: int | str) -> Alphabet | None:
        symbols = set().union(*(chunk.symbols.get(key, ()) for chunk in self.chunks))
        cells = np.array(sorted(symbols, key=repr), object)

        def place(row: int) -> str:
            return next(chunk.name for chunk in self.chunks if cells[row] in chunk.symbols[key])

        return encode(cells, None, place)[1] if symbols else None

    def spans(self, ordered: bool) -> list[Span] | None:
        """How to recut the pieces so that no group is split, or None if none is split now.

        If there are no groups and the rows are `ordered`, they all form one group.
        """
        spans: list[Span] = []
        for number, (before, chunk) in enumerate(zip([None, *self.chunks], self.chunks, strict=False)):
            # `head` counts the rows that continue the last group of the piece before.
            if before is None:
                head = 0
            elif chunk.ids is None:
                head = chunk.n if ordered else 0
            else:
                head = chunk.head if before.ends[1] == chunk.ends[0] else 0
            if head:
                spans[-1].append((number, 0, head))
            if head < chunk.n:
                spans.append([(number, head, chunk.n)])
        self._refuse_scattered(spans)
        for span in spans:
            if len(span) > 1 and sum(stop - start for _, start, stop in span) * self.chunks[0].n_columns > MOST_CELLS:
                raise ValueError(
                    f"A sequence or group must fit in memory, and the one that begins in "
                    f"{self.chunks[span[0][0]].name} has more than {MOST_CELLS:,} cells. "
                    "Cut it with groups= or lengths=."
                )
        return spans if any(len(span) > 1 for span in spans) else None

    def _refuse_scattered(self, spans: list[Span]) -> None:
        """Raise if the same group id appears in more than one span."""
        starts = [(self.chunks[span[0][0]], span[0][1] > 0) for span in spans]
        ids = [chunk.ids[int(cut) :] for chunk, cut in starts if chunk.ids is not None]
        if ids:
            owners = np.repeat(range(len(ids)), list(map(len, ids)))
            joined = np.concatenate(ids)
            order = np.argsort(joined, kind="stable")
            repeats = np.flatnonzero(np.diff(joined[order]) == 0)
            if len(repeats):
                i = repeats[0]
                first, second = (starts[owners[order[each]]][0].name for each in (i, i + 1))
                raise ValueError(
                    f"A group has rows in {first} and again, after other groups, in {second}. Data that is not in "
                    "memory must be sorted by group."
                )
