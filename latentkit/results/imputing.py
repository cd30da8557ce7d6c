"""Filling in missing cells from a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit._util.checks import whole_number
from latentkit._util.seeding import generator
from latentkit.core import simplex
from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.model import Imputing, lacks
from latentkit.data.buffers import slabs
from latentkit.data.dataset import Dataset, RowSelection
from latentkit.data.tables import is_table
from latentkit.results.new_data import modelled_columns, read_data
from latentkit.results.predictor import predictor_of
from latentkit.results.record import Record, inputs_of
from latentkit.results.sequences import chain_of, drawn_path


def impute(fit: Record, data: Any, draws: int | None, seed: int, keywords: Mapping[str, Any]) -> Any:
    """A copy of `data` with conditional means in its missing cells, or a list of copies with `draws` in them."""
    dataset, rng = read_data(fit, data, keywords, keep_empty=True), generator(seed, 1)
    origin = dataset.origin
    if dataset.n + inputs_of(fit).lags * len(dataset.lengths) < origin.n:
        row = np.setdiff1d(np.arange(origin.n), dataset.gather(np.arange(origin.n)))[-1]
        raise ValueError(f"The data's {origin.place(int(row))} lacks the covariates or the group to impute it.")
    source, posterior = modelled_columns(fit, data, keywords), None
    generators = [None] if draws is None else [rng] * whole_number("draws", draws, 1)
    if dataset.incomplete and isinstance(fit.model, LatentVariableModel):
        posterior = predictor_of(fit).map_possible(type(fit.model).posterior, dataset)
    copies = [_like(data, source, dataset, _filled(fit, dataset, posterior, each)) for each in generators]
    return copies[0] if draws is None else copies


def _filled(fit: Record, dataset: Dataset, posterior: np.ndarray | None, rng: np.random.Generator | None) -> np.ndarray:
    """The model's values for the incomplete rows, a stretch at a time."""
    model, predictor, x = fit.model, predictor_of(fit), dataset.x.astype(float)
    if not dataset.incomplete:
        return x
    if not isinstance(model, Imputing):
        raise lacks(model, "impute")

    def seed() -> np.uint32 | None:
        return None if rng is None else np.uint32(rng.integers(2**32))

    labels = None
    if posterior is not None and rng is not None:
        in_sequence = chain_of(fit.model) is not None
        labels = predictor.map_possible(drawn_path, dataset, seed()) if in_sequence else simplex.draw(posterior, rng)
    incomplete = np.flatnonzero(~dataset.conditions.observed.all(axis=1))
    k = 1 if posterior is None else posterior.shape[1]
    for slab in slabs(len(incomplete), -(-k * fit.model.hints().n_subcomponents * fit.n_columns // 64)):
        rows = incomplete[slab]
        part = dataset.take(RowSelection(rows, np.ones(len(rows))))
        resp = None if posterior is None else posterior[rows] if labels is None else np.eye(k)[labels[rows]]
        values = predictor.map(type(model).conditional_values, part, seed(), by_row=True)
        x[rows] = model.impute(fit.params, values, resp, rng)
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
