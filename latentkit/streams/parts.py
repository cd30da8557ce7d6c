"""The one way over a source's parts, wherever they are."""

import contextlib
import functools
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from latentkit.checks import OutsideError
from latentkit.streams import readers
from latentkit.streams.pieces import Piece, Span, assembled, with_keywords
from latentkit.threads import N_THREADS, parallel_map, stop_if_cancelled

R = TypeVar("R")
Job = Callable[[int, Any], R]  # of a part's number and the part


class Parts(ABC):
    """Pieces, or what has been made of them."""

    can_change = False  # between passes

    @abstractmethod
    def fold(self, job: Job[R], combine: Callable[[R, R], R]) -> R | None:
        """The results for all parts, combined in an order that does not depend on timing. None if there are none."""

    @abstractmethod
    def regrouped(self, spans: list[Span]) -> "Parts": ...

    @abstractmethod
    def made(self, job: Job[Any]) -> "Parts":
        """With `job` applied to each."""

    @abstractmethod
    def joined(self, job: Job[np.ndarray]) -> Any:
        """The results end to end, as the kind of array that suits the source."""

    def reread(self) -> "Parts":
        """For the passes after those that found the data sound."""
        return self

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...


class Local(Parts):
    """Parts that are read in turn, and worked on by a thread a core. No more are in memory than there are threads."""

    can_change = True

    def __init__(self, read: Callable[[], Iterator[Any]], make: Job[Any] = lambda _, part: part) -> None:
        self.read, self.make = read, make

    def __iter__(self) -> Iterator[Any]:
        return (self.make(*pair) for pair in enumerate(self.read()))

    def fold(self, job: Job[R], combine: Callable[[R, R], R]) -> R | None:
        parts, reading, adding = enumerate(self.read()), threading.Lock(), threading.Lock()
        waiting, totals, added = {}, [], 0

        def work(_: int) -> None:
            nonlocal added
            while True:
                stop_if_cancelled()
                with reading:
                    if (pair := next(parts, None)) is None:
                        return
                result = job(pair[0], self.make(*pair))
                with adding:
                    waiting[pair[0]] = result
                    while added in waiting:
                        totals[:], added = [functools.reduce(combine, [*totals, waiting.pop(added)])], added + 1

        parallel_map(work, range(N_THREADS))
        return totals[0] if totals else None

    def regrouped(self, spans: list[Span]) -> Parts:
        def read() -> Iterator[Piece]:
            pieces, held = enumerate(self.read()), {}
            for span in spans:
                held = {number: piece for number, piece in held.items() if number >= span[0][0]}
                while span[-1][0] not in held:
                    if (pair := next(pieces, None)) is None:
                        return
                    held[pair[0]] = pair[1]
                for number, _, stop in span:
                    if len(held[number].data) < stop:
                        raise changed(held[number].name)
                last = held[span[-1][0]]
                whole = span is spans[-1]  # the end shows any rows that were added
                span = [*span[:-1], (*span[-1][:2], len(last.data))] if whole else span
                yield assembled(span, *(held[number] for number, _, _ in span))
            yield from (piece for _, piece in pieces)

        return Local(read)

    def made(self, job: Job[Any]) -> Parts:
        return Local(self.read, lambda number, part: job(number, self.make(number, part)))

    def reread(self) -> Parts:
        def read() -> Iterator[Any]:
            with _read_before():
                yield from self.read()

        return Local(read, _read_before()(self.make))

    def joined(self, job: Job[np.ndarray]) -> np.ndarray:
        if (results := self.fold(lambda *pair: [job(*pair)], list.__iadd__)) is None:
            raise ValueError("The data is empty.")
        return np.concatenate(results)


class DataChangedError(ValueError, OutsideError):
    """It is bad input, and also a fault of the source and not of the model that met it."""


@contextlib.contextmanager
def _read_before() -> Iterator[None]:
    try:
        yield
    except DataChangedError:
        raise
    except (ValueError, OSError) as error:
        raise DataChangedError(f"The data changed between passes, or can no longer be read. {error}") from error


def changed(name: str) -> DataChangedError:
    return DataChangedError(
        f"The data in {name} changed between passes. Every pass must read the same rows: copy files that are still "
        "being written, and let a function yield the same batches each time."
    )


def is_dask(data: Any) -> bool:
    return "dask" in sys.modules and hasattr(data, "__dask_graph__")


def is_stream(data: Any) -> bool:
    """A memory map is one only if it is large, since joblib makes a map of any array over 1 MB."""
    if isinstance(data, np.ndarray):
        mapped = isinstance(data, np.memmap) and data.filename is not None
        return mapped and 0 < data.ndim < 3 and data.nbytes > readers.LARGE
    if isinstance(data, Iterator):
        raise ValueError(
            "An iterator can be read only once, and EM takes many passes. Pass a function that makes it afresh, or "
            "fit with algorithm=lk.OnlineEM()."
        )
    return isinstance(data, str | os.PathLike) or (callable(data) and not hasattr(data, "shape")) or is_dask(data)


def unmapped(data: Any) -> Any:
    """A memory map of any size as a plain array, for work that needs all the rows at once."""
    return np.asarray(data) if isinstance(data, np.memmap) else data


def as_files(data: Any) -> Any:
    return readers.scan(data) if isinstance(data, str | os.PathLike) else data


def parts_of(data: Any, keywords: Mapping[str, Any], needed: list[str] | None = None) -> Parts:
    """The pieces of a stream, each with its share of `keywords`. A file need only give the `needed` columns."""
    if is_dask(data):
        from latentkit.streams import cluster

        if client := cluster.current_client():
            return cluster.Cluster.of(client, data, keywords)
        pieces, keywords = cluster.computed(data, keywords)
    elif isinstance(data := as_files(data), readers.Files):
        pieces = data if needed is None else replace(data, columns=tuple(needed))
    elif isinstance(data, np.ndarray):
        pieces = functools.partial(readers.of_array, data, str(getattr(data, "filename", "the array")))
    else:
        pieces = functools.partial(readers.of_function, data)

    def read() -> Iterator[Piece]:
        offset = 0
        for piece in pieces():
            if len(piece.data):
                yield with_keywords(piece, keywords, offset)
            offset += len(piece.data)

    return Local(read)
