"""Which kinds of data are streamed, and how each kind is cut into pieces."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from latentkit.streams import readers
from latentkit.streams.chunks import Chunks, Local, is_dask
from latentkit.streams.pieces import Piece, with_keywords


def is_stream(data: Any) -> bool:
    """Whether the data is read anew in every pass.

    A memory map is streamed only if it is large, since joblib makes a map of any array over 1 MB.
    """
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


def chunks_of(data: Any, keywords: Mapping[str, Any], needed: list[str] | None = None) -> Chunks:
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
