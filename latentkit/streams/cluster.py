"""Chunks that are held by the workers of a Dask cluster. They stay there: only jobs and their results travel."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from dask.delayed import delayed

from latentkit._util.threads import on_one_thread
from latentkit.execution.remote import Shipped, current_client, wait_for_a_worker
from latentkit.streams.chunks import Chunks, Job, is_dask
from latentkit.streams.pieces import Piece, Span, assembled, mapped, with_keywords

__all__ = ["Cluster", "computed", "current_client"]
R = TypeVar("R")
Bundle = list[tuple[int, Any]]  # chunks, each with its number


def _delayed(data: Any, keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return a delayed piece for each partition, and the keywords that are not Dask collections.

    The keywords that are Dask collections go into the pieces.
    """

    def blocks(collection: Any) -> list[Any]:
        if hasattr(collection, "rechunk"):
            rows = {0: data.chunks[0]} if hasattr(data, "chunks") and collection.chunks[0] != data.chunks[0] else {}
            collection = collection.rechunk(rows | dict.fromkeys(range(1, collection.ndim), -1))
        found = list(np.ravel(collection.to_delayed()) if hasattr(collection, "rechunk") else collection.to_delayed())
        if len(found) != (data.numblocks[0] if hasattr(data, "numblocks") else data.npartitions):
            raise ValueError("The Dask collections must have the same partitions. Or use columns of one dataframe.")
        return found

    extras = keywords.get("extras") or {}
    lazy = {name: blocks(values) for name, values in keywords.items() if is_dask(values)}
    lazy_extras = {name: blocks(values) for name, values in extras.items() if is_dask(values)}
    rest = {
        name: values for name, values in keywords.items() if name not in lazy and (name != "extras" or not lazy_extras)
    }
    pieces = []
    for i, block in enumerate(blocks(data)):
        own: dict[str, Any] = {name: values[i] for name, values in lazy.items()}
        if lazy_extras:
            own["extras"] = {**extras, **{name: values[i] for name, values in lazy_extras.items()}}
        pieces.append(delayed(_piece)(i, block, own))
    return pieces, rest


def _piece(number: int, data: Any, keywords: dict[str, Any]) -> Piece:
    return Piece(f"partition {number}", data, keywords)


def computed(data: Any, keywords: Mapping[str, Any]) -> tuple[Callable[[], Iterator[Piece]], dict[str, Any]]:
    """A function that computes the partitions in turn, for use with no cluster, and the remaining keywords."""
    pieces, rest = _delayed(data, keywords)
    return lambda: (_result(piece.compute, f"partition {i}") for i, piece in enumerate(pieces)), rest


def _result(get: Callable[[], R], name: str) -> R:
    try:
        return get()
    except Exception as error:
        raise ValueError(f"Cannot compute {name}: {type(error).__name__}: {error}") from error


class Cluster(Chunks):
    """Chunks on a Dask cluster.

    Each future is a bundle: a list of (number, chunk). If a worker dies, Dask recomputes its bundles.
    """

    def __init__(self, client: Any, bundles: list[Any]) -> None:
        self.client, self.bundles = client, bundles

    @classmethod
    def of(cls, client: Any, data: Any, keywords: Mapping[str, Any]) -> "Cluster":
        lazy, rest = _delayed(data, keywords)
        wait_for_a_worker(client)
        pieces = client.compute(lazy)
        counts = [_result(each.result, f"partition {i}") for i, each in enumerate(client.map(_length, pieces))]
        bundles, offset = [], 0
        for piece, count in zip(pieces, counts, strict=True):
            if count:
                own = with_keywords(Piece("", range(count), {}), rest, offset).keywords
                bundles.append(
                    client.submit(_bundle, len(bundles), piece, Shipped(mapped(own, np.asarray)), pure=False)
                )
            offset += count
        return cls(client, bundles)

    def _each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self.client.map(function, self.bundles, pure=False, shipped=Shipped(arguments))

    def fold(self, job: Job[R], combine: Callable[[R, R], R]) -> R | None:
        results = self.client.gather(self._each(_fold, job, combine))
        return functools.reduce(combine, results) if results else None

    def regrouped(self, spans: list[Span]) -> Chunks:
        inputs = ([self.bundles[number] for number, _, _ in span] for span in spans)
        each = enumerate(zip(spans, inputs, strict=True))
        return Cluster(
            self.client, [self.client.submit(_assembled, i, Shipped(span), *own, pure=False) for i, (span, own) in each]
        )

    def map(self, job: Job[Any]) -> Chunks:
        """Apply `job` to each chunk, on the worker that holds it.

        The results are bundled, one bundle per thread, so that the number of tasks in a pass does not grow with the
        data.
        """
        from distributed import wait

        wait(self.bundles)
        homes = self.client.who_has(self.bundles)
        threads = self.client.nthreads()
        held = defaultdict(list)
        for bundle in self.bundles:
            held[min(homes.get(bundle.key) or [""])].append(bundle)
        shares = [
            (worker, own[i :: threads.get(worker, 1)])
            for worker, own in held.items()
            for i in range(min(threads.get(worker, 1), len(own)))
        ]
        options = {"allow_other_workers": True, "pure": False}
        return Cluster(
            self.client, [self.client.submit(_made, Shipped(job), *own, workers=[w], **options) for w, own in shares]
        )

    def joined(self, job: Job[np.ndarray]) -> Any:
        import dask.array as da

        results = self._each(_only, job)
        kinds = self.client.gather(self.client.map(_shape_and_dtype, results))
        return da.concatenate(
            [da.from_delayed(delayed(each), *kind) for each, kind in zip(results, kinds, strict=True)]
        )  # pyright: ignore

    def __iter__(self) -> Iterator[Any]:
        return (chunk for bundle in self.bundles for _, chunk in bundle.result())


def _length(piece: Piece) -> int:
    return len(piece.data)


def _shape_and_dtype(values: np.ndarray) -> tuple[tuple[int, ...], np.dtype]:
    return values.shape, values.dtype


def _bundle(number: int, piece: Piece, keywords: Shipped) -> list[tuple[int, Piece]]:
    return [(number, piece._replace(keywords=keywords.value | piece.keywords))]


def _assembled(number: int, span: Shipped, *bundles: Bundle) -> list[tuple[int, Piece]]:
    return [(number, assembled(span.value, *(bundle[0][1] for bundle in bundles)))]


@on_one_thread
def _made(job: Shipped, *bundles: Bundle) -> list[tuple[int, Any]]:
    return [(number, job.value(number, chunk)) for number, chunk in itertools.chain(*bundles)]


@on_one_thread
def _fold(bundle: Bundle, shipped: Shipped) -> Any:
    job, combine = shipped.value
    return functools.reduce(combine, itertools.starmap(job, bundle))


@on_one_thread
def _only(bundle: Bundle, shipped: Shipped) -> np.ndarray:
    return shipped.value[0](*bundle[0])
