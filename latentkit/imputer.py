"""Filling in missing cells from a model."""

from typing import Any, Unpack

import numpy as np

from latentkit.checks import whole_number
from latentkit.data.buffers import slabs
from latentkit.data.dataset import Dataset, Drawn
from latentkit.data.tables import is_table
from latentkit.engine.chains.contract import Chain
from latentkit.engine.contract import Discrete
from latentkit.families import simplex
from latentkit.predictor import DataKeywords, Predictor
from latentkit.seeding import generator


class Imputer(Predictor):
    def impute(self, data: Any, *, draws: int | None = None, seed: int = 0, **keywords: Unpack[DataKeywords]) -> Any:
        """A copy of `data` in which each missing cell has its mean, given the rest of its row or sequence.

        A missing label gets its most probable symbol. With `draws`, the result is a list of that many copies, whose
        missing cells are drawn jointly from that distribution.
        """
        dataset, rng = (
            self.read(data, keep_empty=True, **keywords),
            generator(seed, 1),
        )
        if dataset.n + self.model.lags * len(dataset.lengths) < dataset.origin.n:
            row = np.setdiff1d(np.arange(dataset.origin.n), dataset.gather(np.arange(dataset.origin.n)))[-1]
            raise ValueError(
                f"The data's {dataset.origin.place(int(row))} lacks the covariates or the group to impute it."
            )
        source = self.source_of(data, **keywords)
        generators = [None] if draws is None else [rng] * whole_number("draws", draws, 1)
        chances = self._components(dataset) if dataset.incomplete else None
        copies = [_like(data, source, dataset, self._filled(dataset, chances, each)) for each in generators]
        return copies[0] if draws is None else copies

    def _components(self, dataset: Dataset) -> np.ndarray | None:
        return self.checked(type(self.model).posterior, dataset) if isinstance(self.model, Discrete) else None

    def _filled(self, dataset: Dataset, chances: np.ndarray | None, rng: np.random.Generator | None) -> np.ndarray:
        """The model's values for the incomplete rows, a stretch at a time."""
        model, x = self.model, dataset.x.astype(float)
        if not dataset.incomplete:
            return x

        def seed() -> Any:
            return None if rng is None else np.uint32(rng.integers(2**32))

        labels = None
        if chances is not None and rng is not None:
            labels = (
                self.checked(Chain.draw_path, dataset, seed())
                if isinstance(model, Chain)
                else simplex.draw(chances, rng)
            )
        incomplete, k = (
            np.flatnonzero(~dataset.conditions.observed.all(axis=1)),
            1 if chances is None else chances.shape[1],
        )
        for slab in slabs(len(incomplete), -(-k * model.n_parts * self.n_columns // 64)):
            rows = incomplete[slab]
            part = dataset.take(Drawn(rows, np.ones(len(rows))))
            resp = None if chances is None else chances[rows] if labels is None else np.eye(k)[labels[rows]]
            x[rows] = model.impute(
                self.params, self.answers(type(model).completions, part, seed(), by_row=True), resp, rng
            )
        return x


def _like(data: Any, source: Any, dataset: Dataset, x: np.ndarray) -> Any:
    """The input with only its missing cells changed. A list of sequences gives a list."""
    if (lengths := source.place.lengths) is not None:
        ends = np.cumsum(lengths)
        parts = [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    else:
        data, parts = [data], [slice(None)]
    missing = ~dataset.restore(dataset.conditions.observed if dataset.incomplete else np.ones(x.shape, bool), True)
    values = dataset.restore(dataset.schema.decode(x), 0)
    copies = [
        (_table if is_table(item) else _array)(item, source, values[rows], missing[rows])
        for item, rows in zip(data, parts, strict=True)
    ]
    return copies[0] if lengths is None else np.array(copies) if isinstance(data, np.ndarray) else copies


def _array(data: Any, source: Any, values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    dtype = object if values.dtype == object else np.result_type(np.float32, getattr(data, "dtype", float))
    copy = np.array(data, dtype)
    rows, columns = np.nonzero(missing)
    copy.reshape(len(copy), -1)[rows, np.array(source.positions)[columns]] = values[missing]
    return copy


def _table(data: Any, source: Any, values: np.ndarray, missing: np.ndarray) -> Any:
    import narwhals as nw

    given = nw.from_native(data, eager_only=True, allow_series=True)
    table = given.to_frame() if isinstance(given, nw.Series) else given
    for j in np.flatnonzero(missing.any(axis=0)):
        name = table.columns[0] if table.shape[1] == 1 else source.labels[source.names[j]]
        old, fills = table.get_column(name), values[missing[:, j], j].tolist()
        # A mean lies between value labels, so such a column goes back to its codes.
        codes = {} if isinstance(fills[0], str) else source.notes.codes.get(str(name).casefold())
        old = (
            nw.new_series(name, list(map(codes.get, old.to_list())), nw.Float64, backend=table.implementation)
            if codes
            else old
        )
        cells = np.where(missing[:, j], values[:, j], np.array(old.to_list(), object))
        cells = cells.tolist() if any(isinstance(cell, str) for cell in cells) else cells.astype(float)
        new = nw.new_series(name, cells, backend=table.implementation)
        table = table.with_columns(new.cast(old.dtype) if _holds(old.dtype, fills) else new)
    return (table.get_column(table.columns[0]) if isinstance(given, nw.Series) else table).to_native()


def _holds(dtype: Any, values: list[Any]) -> bool:
    """Whether a column can keep its type."""
    import narwhals as nw

    if isinstance(dtype, nw.Enum):
        return set(values) <= set(dtype.categories)
    if dtype == nw.Boolean or dtype.is_integer():
        return all(value in (0, 1) if dtype == nw.Boolean else value in range(128) for value in values)
    return dtype.is_float() or (dtype == nw.Categorical and isinstance(values[0], str))
