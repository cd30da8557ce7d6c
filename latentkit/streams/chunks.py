"""One interface for passing over the chunks of a stream, whether they are read here or held on a cluster."""

import contextlib
import functools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from latentkit._util.checks import OutsideError
from latentkit._util.threads import N_THREADS, parallel_map, stop_if_cancelled
from latentkit.streams.pieces import Piece, Span, assembled

R = TypeVar("R")
Job = Callable[[int, Any], R]  # called with a chunk's number and the chunk


class Chunks(ABC):
    """The numbered chunks of a stream: the source's pieces, or what has been computed from them."""

    can_change = False  # whether the data can change between passes

    @abstractmethod
    def fold(self, job: Job[R], combine: Callable[[R, R], R]) -> R | None:
        """Call `job` on every chunk and combine the results in a fixed order. Return None if there are no chunks."""

    @abstractmethod
    def regrouped(self, spans: list[Span]) -> "Chunks":
        """The same rows, cut into one piece per span."""

    @abstractmethod
    def map(self, job: Job[Any]) -> "Chunks":
        """The chunks that result from applying `job` to each of these."""

    @abstractmethod
    def joined(self, job: Job[np.ndarray]) -> Any:
        """Concatenate the results of `job` for all chunks, as the kind of array that suits the source."""

    def reread(self) -> "Chunks":
        """The same chunks for later passes. The data has passed its checks, so an error now means that it changed."""
        return self

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...


class Local(Chunks):
    """Chunks that are read in turn, and processed by one thread per core. Each thread holds one at a time."""

    can_change = True

    def __init__(self, read: Callable[[], Iterator[Any]], make: Job[Any] = lambda _, chunk: chunk) -> None:
        self.read, self.make = read, make

    def __iter__(self) -> Iterator[Any]:
        return (self.make(*pair) for pair in enumerate(self.read()))

    def fold(self, job: Job[R], combine: Callable[[R, R], R]) -> R | None:
        chunks = enumerate(self.read())
        reading, adding = threading.Lock(), threading.Lock()
        waiting = {}  # results that are ready before their turn, by number
        totals = []  # the running total, once there is one
        added = 0

        def work(_: int) -> None:
            nonlocal added
            while True:
                stop_if_cancelled()
                with reading:
                    if (pair := next(chunks, None)) is None:
                        return
                result = job(pair[0], self.make(*pair))
                with adding:
                    waiting[pair[0]] = result
                    while added in waiting:
                        totals[:] = [functools.reduce(combine, [*totals, waiting.pop(added)])]
                        added += 1

        parallel_map(work, range(N_THREADS))
        return totals[0] if totals else None

    def regrouped(self, spans: list[Span]) -> Chunks:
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
                if span is spans[-1]:  # read to the very end, so that any rows that were added are noticed
                    number, start, _ = span[-1]
                    span = [*span[:-1], (number, start, len(last.data))]
                yield assembled(span, *(held[number] for number, _, _ in span))
            yield from (piece for _, piece in pieces)

        return Local(read)

    def map(self, job: Job[Any]) -> Chunks:
        return Local(self.read, lambda number, chunk: job(number, self.make(number, chunk)))

    def reread(self) -> Chunks:
        def read() -> Iterator[Any]:
            with _read_before():
                yield from self.read()

        return Local(read, _read_before()(self.make))

    def joined(self, job: Job[np.ndarray]) -> np.ndarray:
        if (results := self.fold(lambda *pair: [job(*pair)], list.__iadd__)) is None:
            raise ValueError("The data is empty.")
        return np.concatenate(results)


class DataChangedError(ValueError, OutsideError):
    """The data changed between passes. That is bad input, and the fault of the source rather than of the model."""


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
