"""A source, read and checked as a model needs it, with a sample of the whole in memory."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from latentkit.data.dataset import Census, Dataset, Drawn, concatenated
from latentkit.data.intake import refuse_lost_precision
from latentkit.data.order import may_tell_time
from latentkit.data.schema import Labels, Schema
from latentkit.data.tables import is_table
from latentkit.engine.chains.contract import Chain
from latentkit.engine.contract import Model, Units
from latentkit.reading import Given, label_columns, read, refuse_unsuitable
from latentkit.seeding import generator
from latentkit.streams.parts import Parts, as_files, changed, is_dask, parts_of
from latentkit.streams.pieces import Piece, by_row, naming
from latentkit.streams.readers import Files
from latentkit.streams.survey import Survey, source_of, without_lazy

R = TypeVar("R")
SAMPLE_CELLS, SAMPLE_ROWS = 2**22, (2**13, 2**17)
LEAST_UNITS, STRETCH = 32, 512


class Part(NamedTuple):
    name: str
    data: Dataset


class Recipe(NamedTuple):
    """How a piece becomes a dataset."""

    model: Model
    columns: Any
    dtype: Any
    labels: dict[int, Labels]
    lags: int
    known: Schema

    def __call__(self, number: int, piece: Piece) -> Part:
        with naming(piece.name):
            source, given = source_of(piece, self.columns), Given(**piece.keywords)
            data = read(self.model, source, self.dtype, self.labels, given, self.lags, self.known)
            if number == 0 and data.n:
                refuse_lost_precision(data, source)
        return Part(piece.name, data)


class Facts(NamedTuple):
    """Of some parts."""

    census: Census
    marks: dict[int, tuple[str, int, int]]  # for each: its name, its rows in the input and a checksum
    drawn: list[Dataset]
    extremes: Dataset

    def __add__(self, other: Any) -> "Facts":
        extremes = _extremes(concatenated([self.extremes, other.extremes]))
        return Facts(self.census + other.census, self.marks | other.marks, self.drawn + other.drawn, extremes)


def _checksum(data: Dataset) -> int:
    arrays = jax.tree.leaves([data.x, data.weights_buffer is not None and data.weights, data.conditions, data.edges])
    words = (np.ravel(each).view(f"u{np.asarray(each).itemsize}") for each in arrays)
    order = zlib.crc32(data.x[:: 1 + data.n // 1024].tobytes())  # which a sum does not see
    return (order + sum(int(each.sum(dtype=np.uint64)) for each in words)) % 2**64


def _extremes(data: Dataset) -> Dataset:
    """The rows with a column's least or greatest value, and one with each symbol, which a sample may well miss."""
    (covariates, *_, observed, known), rows = data.conditions, [np.empty(0, int)]
    if data.n:
        for values in [each for each in (data.x, covariates, observed) if each is not None]:
            rows += [values.argmin(axis=0), values.argmax(axis=0)]
        coded = [data.x[:, j] for j, alphabet in enumerate(data.schema.alphabets) if alphabet]
        rows += [np.unique(each, return_index=True)[1] for each in [*coded, *([] if known is None else [known])]]
    rows = np.unique(np.concatenate(rows))
    return data.take(Drawn(rows, data.weights[rows], None if data.edges is None else np.ones_like(rows))).trimmed()


def _facts(models: list[Model], share: float, seed: int, number: int, part: Part) -> Facts:
    data = units = part.data
    with naming(part.name):
        for model in models if data.n else ():
            refuse_unsuitable(model.bind(data.schema), data, data.schema)
    if share < 1 and isinstance(models[0], Chain) and getattr(models[0], "allowed", None) is None and data.n:
        units = data.cut(STRETCH)
    chosen = np.flatnonzero(generator(seed, 5, number).random(len(units.lengths)) < share)
    drawn = data.take(units.of_units(chosen)).reweighted(1 / share).trimmed()
    return Facts(data.census, {number: (part.name, data.origin.n, _checksum(data))}, [drawn], _extremes(data))


def _checked(marks: dict[int, tuple[str, int, int]] | None, masked: bool, number: int, part: Part) -> Dataset:
    if marks is not None and marks.get(number) != (part.name, part.data.origin.n, _checksum(part.data)):
        raise changed(" or ".join(dict.fromkeys([marks.get(number, part)[0], part.name])))
    return part.data.masked if masked else part.data


def _counted(job: Any, prepare: Any, number: int, part: Part) -> tuple[int, Any]:
    data = prepare(number, part)
    return 1, job(number, data) if data.n else None


def _both(combine: Any, first: tuple[int, Any], second: tuple[int, Any]) -> tuple[int, Any]:
    results = [result for _, result in (first, second) if result is not None]
    return first[0] + second[0], functools.reduce(combine, results) if results else None


class Stream:
    """Every pass over it confirms that it reads what the first one did."""

    def __init__(self, parts: Parts, facts: Facts, share: float) -> None:
        self.parts, self.census, self.share = parts.reread(), facts.census, share
        self.marks = dict(sorted(facts.marks.items()))
        self.stand_ins = [facts.drawn[i] for i in np.argsort(list(facts.marks))]  # each part's rows in the sample
        self.offsets = np.cumsum([0, *(rows for _, rows, _ in self.marks.values())])
        self._prepare = partial(_checked, self.marks if parts.can_change else None, self.census.incomplete)

    def fold(self, job: Callable[[int, Dataset], R], combine: Callable[[R, R], R]) -> R:
        count, result = self.parts.fold(partial(_counted, job, self._prepare), partial(_both, combine)) or (0, None)
        self._refuse_short(count)
        return result  # pyright: ignore[reportReturnType]

    def __iter__(self) -> Iterator[Dataset]:
        count = 0
        for count, part in enumerate(self.parts, 1):
            yield self._prepare(count - 1, part)
        self._refuse_short(count)

    def _refuse_short(self, count: int) -> None:
        if count < len(self.marks):
            raise changed(self.marks[count][0])


@dataclass(frozen=True, eq=False)
class Streamed(Dataset):
    """A sample of a stream, weighted to stand for all of it."""

    stream: Any = None

    @property
    def census(self) -> Census:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.stream.census


def chosen_columns(data: Any, columns: Any, given: Given, model: Model) -> tuple[Any, list[str] | None, Piece]:
    """The columns to model, all that must be read, and the first piece. Of a file, ids and text are left out."""
    keywords = given._asdict()
    if is_dask(data):  # only its layout
        first = Piece(
            "partition 0", np.zeros((1, *data.shape[1:])) if hasattr(data, "chunks") else data._meta_nonempty, {}
        )
    else:
        first = next(iter(parts_of(data, {})), None)
    if first is None:
        raise ValueError("The data is empty.")
    if not is_table(first.data):
        return columns, None, first
    names = [each for each in Given(**without_lazy(keywords)).columns() if isinstance(each, str)]
    columns = [columns] if isinstance(columns, str) else columns if columns is not None else model.chosen_columns()
    if columns is None and isinstance(data, Files):
        from latentkit.data.columns import Wanted, choose_columns

        roles = dict.fromkeys(names, "") | ({given.groups: "groups"} if isinstance(given.groups, str) else {})
        columns = choose_columns(data.preview(), None, roles, Wanted.by([model]), data.path)[0]
    own = {name: values for name, values in without_lazy(keywords).items() if not by_row(values)}
    columns = source_of(first._replace(keywords=own | first.keywords), columns).columns
    if isinstance(data, Files) and (model.units is Units.SEQUENCES or model.lags):
        names += [name for name, column in first.data.items() if may_tell_time(name, column.to_numpy())]
    return columns, [*(columns or ()), *names], first


def streamed(
    models: list[Model], data: Any, columns: Any, given: Given, dtype: Any, lags: int, known: Schema | None, seed: int
) -> Streamed:
    """For models that read the data alike. It takes two passes: a survey, and then the checks and the sample."""
    model, data = models[0], as_files(data)
    data = data.with_text(given.groups) if isinstance(data, Files) and isinstance(given.groups, str) else data
    columns, needed, first = chosen_columns(data, columns, given, model)
    keywords = given._asdict()
    parts, source = parts_of(data, keywords, needed), source_of(first, columns)
    labels = label_columns(model, source, known, tuple(given.extras or first.keywords.get("extras") or ()))
    survey = Survey.of(parts, columns, [j for j, each in labels.items() if each.alphabet is None], keywords)
    labels = {j: Labels(each.alphabet or survey.alphabet(j)) for j, each in labels.items()}
    ordered = model.units is Units.SEQUENCES or lags > 0
    if (ordered or model.units is Units.GROUPS) and (spans := survey.spans(ordered)):
        parts = parts.regrouped(spans)
    known = (known or Schema.of(None, 0))._replace(classes=(known and known.classes) or survey.alphabet("labels"))
    if known.covariates is None and hasattr(covariates := first.keywords.get("covariates"), "columns"):
        known = known._replace(covariates=tuple(map(str, getattr(covariates, "columns", ()))))
    parts = parts.made(Recipe(model, columns, dtype, labels, lags, known))

    size, n_groups = (
        np.clip(SAMPLE_CELLS // source.shape[1], *SAMPLE_ROWS),
        sum(len(k.ids) for k in survey.looks if k.ids is not None),
    )
    cut = isinstance(model, Chain) and getattr(model, "allowed", None) is None
    share = min(1.0, max(size / survey.n, 0 if cut or not (ordered or n_groups) else LEAST_UNITS / max(n_groups, 1)))
    facts = parts.fold(partial(_facts, models, share, seed), Facts.__add__)
    if facts is None or not facts.census.n_rows:
        raise ValueError("No row is left to fit: every row is empty or has weight zero.")
    stream = Stream(parts, facts, share)
    sample = concatenated([*stream.stand_ins, *[facts.extremes] * bool(share < 1)])
    sample = sample.masked if facts.census.incomplete else sample
    if not math.isclose(factor := facts.census.total_weight / sample.total_weight, 1):
        sample, stream.stand_ins = (
            sample.reweighted(factor),
            [each.reweighted(factor).trimmed() for each in stream.stand_ins],
        )
    origin = facts.drawn[0].origin._replace(n=survey.n, rows=None, groups=None, n_empty=0)
    sample = replace(sample, origin=origin)
    return Streamed(**{each.name: getattr(sample, each.name) for each in fields(Dataset)}, stream=stream)
