"""A stream: data that is read and checked for a model in every pass, with a sample of the whole kept in memory."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np

from latentkit._util.seeding import generator
from latentkit.core.model import Model
from latentkit.core.records import Context, Units
from latentkit.data.dataset import Counts, Dataset, RowSelection, concatenated
from latentkit.data.intake import refuse_lost_precision
from latentkit.data.order import may_tell_time
from latentkit.data.schema import Labels, Schema
from latentkit.data.tables import is_table
from latentkit.reading.rows import Given, label_columns, read, refuse_unsuitable
from latentkit.streams.chunks import Chunks, Job, changed, is_dask
from latentkit.streams.pieces import Piece, by_row, naming
from latentkit.streams.readers import Files
from latentkit.streams.scanning import Scan, source_of, without_lazy
from latentkit.streams.sources import as_files, chunks_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

R = TypeVar("R")
SAMPLE_CELLS = 2**22  # the size that the sample aims for
SAMPLE_ROWS = (2**13, 2**17)  # the bounds on its number of rows
LEAST_UNITS = 32  # the groups that it should hold at least, if they may not be cut
STRETCH = 512  # the rows in a stretch of a sequence, if it may be cut
Checksums = dict[int, tuple[str, int, int]]  # by chunk number: its name, its rows in the input and a checksum


class Chunk(NamedTuple):
    name: str
    data: Dataset


class ChunkReader(NamedTuple):
    """Turns a piece into a chunk: a dataset that was read as the model needs it."""

    model: Model
    columns: Any
    dtype: "DTypeLike"
    labels: dict[int, Labels]
    lags: int
    known: Schema

    def __call__(self, number: int, piece: Piece) -> Chunk:
        with naming(piece.name):
            source, given = source_of(piece, self.columns), Given(**piece.keywords)
            data = read(self.model, source, self.dtype, self.labels, given, self.lags, self.known)
            if number == 0 and data.n:
                refuse_lost_precision(data, source)
        return Chunk(piece.name, data)


class ScanResult(NamedTuple):
    """What the checking pass found in one or more chunks. The results of different chunks add up."""

    counts: Counts
    checksums: Checksums
    drawn: list[Dataset]  # each chunk's contribution to the sample
    extremes: Dataset

    def __add__(self, other: Any) -> "ScanResult":
        extremes = _extremes(concatenated([self.extremes, other.extremes]))
        return ScanResult(
            self.counts + other.counts, self.checksums | other.checksums, self.drawn + other.drawn, extremes
        )


def _checksum(data: Dataset) -> int:
    weights = None if data.weights_buffer is None else data.weights
    arrays = jax.tree.leaves([data.x, weights, data.conditions, data.edges])
    words = (np.ravel(each).view(f"u{np.asarray(each).itemsize}") for each in arrays)
    order = zlib.crc32(data.x[:: 1 + data.n // 1024].tobytes())  # a sum alone would miss a change of order
    return (order + sum(int(each.sum(dtype=np.uint64)) for each in words)) % 2**64


def _extremes(data: Dataset) -> Dataset:
    """The rows with a column's least or greatest value, and one with each symbol, which a sample may well miss."""
    covariates, *_, observed, known = data.conditions
    rows = [np.empty(0, int)]
    if data.n:
        for values in [each for each in (data.x, covariates, observed) if each is not None]:
            rows += [values.argmin(axis=0), values.argmax(axis=0)]
        coded = [data.x[:, j] for j, alphabet in enumerate(data.schema.alphabets) if alphabet]
        if known is not None:
            coded.append(known)
        rows += [np.unique(each, return_index=True)[1] for each in coded]
    rows = np.unique(np.concatenate(rows))
    return data.take(
        RowSelection(rows, data.weights[rows], None if data.edges is None else np.ones_like(rows))
    ).trimmed()


def _scan(models: list[Model], may_cut: bool, share: float, seed: int, number: int, chunk: Chunk) -> ScanResult:
    """Check one chunk for each model, count its rows, and draw a `share` of its units for the sample."""
    data = units = chunk.data
    if data.n:
        with naming(chunk.name):
            for model in models:
                refuse_unsuitable(model.prepare(Context(data.schema)), data, data.schema)
    if share < 1 and may_cut and data.n:
        units = data.cut(STRETCH)
    chosen = np.flatnonzero(generator(seed, 5, number).random(len(units.lengths)) < share)
    drawn = data.take(units.of_units(chosen)).reweighted(1 / share).trimmed()
    return ScanResult(data.counts, {number: (chunk.name, data.origin.n, _checksum(data))}, [drawn], _extremes(data))


def _checked(checksums: Checksums | None, masked: bool, number: int, chunk: Chunk) -> Dataset:
    """The chunk's dataset, after confirming that it has not changed since the checksums were taken."""
    if checksums is not None and checksums.get(number) != (chunk.name, chunk.data.origin.n, _checksum(chunk.data)):
        raise changed(" or ".join(dict.fromkeys([checksums.get(number, chunk)[0], chunk.name])))
    return chunk.data.masked if masked else chunk.data


def _counted(job: Callable[[int, Dataset], Any], prepare: Job[Dataset], number: int, chunk: Chunk) -> tuple[int, Any]:
    """A count of 1, so that a pass can tell if chunks went missing, and the job's result (None for no rows)."""
    data = prepare(number, chunk)
    return 1, job(number, data) if data.n else None


def _combine_counted(
    combine: Callable[[Any, Any], Any], first: tuple[int, Any], second: tuple[int, Any]
) -> tuple[int, Any]:
    results = [result for _, result in (first, second) if result is not None]
    return first[0] + second[0], functools.reduce(combine, results) if results else None


class Stream:
    """The checked chunks of a stream. Every pass over it confirms that it reads what the first one did."""

    def __init__(self, chunks: Chunks, scan: ScanResult, share: float, seed: int, may_cut: bool) -> None:
        self.chunks, self.counts, self.share = chunks.reread(), scan.counts, share
        self.seed, self.may_cut = seed, may_cut  # how the sample was drawn
        self.checksums = dict(sorted(scan.checksums.items()))
        self.chunk_samples = [scan.drawn[i] for i in np.argsort(list(scan.checksums))]  # each chunk's sampled rows
        self.offsets = np.cumsum([0, *(rows for _, rows, _ in self.checksums.values())])
        self.prepare = partial(_checked, self.checksums if chunks.can_change else None, self.counts.incomplete)

    def fold(self, job: Callable[[int, Dataset], R], combine: Callable[[R, R], R]) -> R:
        count, result = self.chunks.fold(partial(_counted, job, self.prepare), partial(_combine_counted, combine)) or (
            0,
            None,
        )
        self._refuse_short(count)
        return result  # pyright: ignore[reportReturnType]

    def __iter__(self) -> Iterator[Dataset]:
        count = 0
        for count, chunk in enumerate(self.chunks, 1):
            yield self.prepare(count - 1, chunk)
        self._refuse_short(count)

    def _refuse_short(self, count: int) -> None:
        if count < len(self.checksums):
            raise changed(self.checksums[count][0])


@dataclass(frozen=True, eq=False)
class Streamed(Dataset):
    """A sample of a stream, weighted to represent all of it. `fold` and `counts` cover the whole stream."""

    stream: Any = None

    @property
    def counts(self) -> Counts:
        return self.stream.counts

    def fold(self, job: Callable[[int, Dataset], R], combine: Callable[[R, R], R]) -> R:
        return self.stream.fold(job, combine)

    def with_units(self, choose: Callable[[int, int], np.ndarray]) -> "Streamed":
        stream = self.stream
        chunks = stream.chunks.map(partial(_chosen, stream.prepare, choose))
        return _sampled(chunks, [], stream.share, stream.seed, self.origin.n, stream.may_cut)


def _chosen(prepare: Job[Dataset], choose: Callable[[int, int], np.ndarray], number: int, chunk: Chunk) -> Chunk:
    data = prepare(number, chunk)
    return Chunk(chunk.name, data.subset(choose(number, len(data.lengths))))


def stream_of(data: Dataset) -> Stream | None:
    """The stream that the rows are a sample of, if they are one."""
    return data.stream if isinstance(data, Streamed) else None


def chosen_columns(data: Any, columns: Any, given: Given, model: Model) -> tuple[Any, list[str] | None, Piece]:
    """Return the columns to model, all the columns that must be read, and the first piece.

    By default, a file's columns of ids and text are left out.
    """
    keywords = given._asdict()
    if is_dask(data):  # only its layout
        layout = np.zeros((1, *data.shape[1:])) if hasattr(data, "chunks") else data._meta_nonempty
        first = Piece("partition 0", layout, {})
    else:
        first = next(iter(chunks_of(data, {})), None)
    if first is None:
        raise ValueError("The data is empty.")
    if not is_table(first.data):
        return columns, None, first
    names = [each for each in Given(**without_lazy(keywords)).columns() if isinstance(each, str)]
    if isinstance(columns, str):
        columns = [columns]
    elif columns is None:
        columns = model.inputs().columns
    if columns is None and isinstance(data, Files):
        from latentkit.data.columns import ColumnKind, choose_columns

        roles = dict.fromkeys(names, "")
        if isinstance(given.groups, str):
            roles[given.groups] = "groups"
        columns = choose_columns(data.preview(), None, roles, ColumnKind.by([model]), data.path)[0]
    own = {name: values for name, values in without_lazy(keywords).items() if not by_row(values)}
    columns = source_of(first._replace(keywords=own | first.keywords), columns).columns
    if isinstance(data, Files) and (model.units is Units.SEQUENCES or model.inputs().lags):
        names += [name for name, column in first.data.items() if may_tell_time(name, column.to_numpy())]
    return columns, [*(columns or ()), *names], first


def streamed(
    models: list[Model],
    data: Any,
    columns: Any,
    given: Given,
    dtype: "DTypeLike",
    lags: int,
    known: Schema | None,
    seed: int,
) -> Streamed:
    """Open a stream for models that all read the data in the same way.

    That takes two passes: one to find the sizes, symbols and groups, and one to check the rows and draw the sample.
    No chunk splits a group, even for models of independent rows, since errors and folds go by group.
    """
    model, data = models[0], as_files(data)
    if isinstance(data, Files) and isinstance(given.groups, str):
        data = data.with_text(given.groups)
    columns, needed, first = chosen_columns(data, columns, given, model)
    keywords = given._asdict()
    chunks = chunks_of(data, keywords, needed)
    source = source_of(first, columns)
    labels = label_columns(model, source, known, tuple(given.extras or first.keywords.get("extras") or ()))
    first_pass = Scan.of(chunks, columns, [j for j, each in labels.items() if each.alphabet is None], keywords)
    labels = {j: Labels(each.alphabet or first_pass.alphabet(j)) for j, each in labels.items()}
    ordered = model.units is Units.SEQUENCES or lags > 0
    if spans := first_pass.spans(ordered):
        chunks = chunks.regrouped(spans)
    if known is None:
        known = Schema.of(None, 0)
    if not known.classes:
        known = known._replace(classes=first_pass.alphabet("labels"))
    if known.covariates is None and hasattr(covariates := first.keywords.get("covariates"), "columns"):
        known = known._replace(covariates=tuple(map(str, getattr(covariates, "columns", ()))))
    chunks = chunks.map(ChunkReader(model, columns, dtype, labels, lags, known))

    size = np.clip(SAMPLE_CELLS // source.shape[1], *SAMPLE_ROWS)
    n_groups = sum(len(chunk.ids) for chunk in first_pass.chunks if chunk.ids is not None)
    may_cut = model.hints().may_cut_sequences
    share = size / first_pass.n
    if not may_cut and (ordered or n_groups):
        share = max(share, LEAST_UNITS / max(n_groups, 1))
    return _sampled(chunks, models, min(1.0, share), seed, first_pass.n, may_cut)


def _sampled(chunks: Chunks, models: list[Model], share: float, seed: int, n: int, may_cut: bool) -> Streamed:
    """The pass that checks the `n` rows for each model, counts them, and draws a `share` of them."""
    scan = chunks.fold(partial(_scan, models, may_cut, share, seed), ScanResult.__add__)
    if scan is None or not scan.counts.n_rows:
        raise ValueError("No row is left to fit: every row is empty or has weight zero.")
    stream = Stream(chunks, scan, share, seed, may_cut)
    sample = concatenated([*stream.chunk_samples, scan.extremes] if share < 1 else stream.chunk_samples)
    sample = sample.masked if scan.counts.incomplete else sample
    factor = scan.counts.total_weight / sample.total_weight
    if not math.isclose(factor, 1):
        sample = sample.reweighted(factor)
        stream.chunk_samples = [each.reweighted(factor).trimmed() for each in stream.chunk_samples]
    origin = scan.drawn[0].origin._replace(n=n, rows=None, groups=None, n_empty=0)
    sample = replace(sample, origin=origin)
    return Streamed(**{each.name: getattr(sample, each.name) for each in fields(Dataset)}, stream=stream)
