"""Compressing a stream to a few rows in memory, for a model whose objective needs no more."""

from functools import partial

from latentkit.core.model import Model
from latentkit.data.dataset import Dataset, concatenated
from latentkit.streams.stream import Stream


def compressed(model: Model, sample: Dataset, stream: Stream) -> Dataset | None:
    """Rows that give the same objective as the whole stream, or None if the model cannot make do with few."""
    if _compressed_chunk(model, 0, sample).n > sample.n // 8:
        return None
    return stream.fold(partial(_compressed_chunk, model), partial(_joined, model, sample.n))


def _compressed_chunk(model: Model, number: int, data: Dataset) -> Dataset:
    return model.hints().compress(data.ungrouped)


def _joined(model: Model, most: int, first: Dataset | None, second: Dataset | None) -> Dataset | None:
    if first is None or second is None:
        return None
    both = model.hints().compress(concatenated([first, second]))
    return both if both.n <= most else None
