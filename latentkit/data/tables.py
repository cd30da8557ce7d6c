"""Arrays and dataframes, seen as named columns without copying them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.data.buffers import slabs
from latentkit.data.notes import Notes

Frame = Any  # a pandas table or series. pandas declares no types, and those inferred from its code are mostly wrong
WHICH_COMMA = "If that is a decimal comma, read the file with decimal ','; if not, with thousands ','."
NOT_A_NUMBER = (
    "Correct that cell, or give it as missing when reading the file; or name the columns to model, or use the "
    "Categorical family for labels."
)


class ColumnPositions(NamedTuple):
    """The columns that were chosen from an array, and how many it had."""

    positions: list[int]
    out_of: int


class Places(NamedTuple):
    """Describes a row or a cell of the input for error messages, as in "row 7, column 'age'"."""

    columns: tuple[str, ...] | None = None
    first_row: int = 0
    lengths: np.ndarray | None = None  # of the sequences, if the input was a list of them

    def __call__(self, row: int, column: int | None = None) -> str:
        where = f"row {row + self.first_row}"
        if self.lengths is not None:
            item = int(np.searchsorted(np.cumsum(self.lengths), row, side="right"))
            where = f"sequence {item}, row {row - self.lengths[:item].sum()}"
        return where if column is None else f"{where}, column {column_name(self.columns, column)}"


class Source(ABC):
    """The columns to model, and the other values that go with their rows."""

    shape: tuple[int, int]
    place: Places
    picked: ColumnPositions | None = None
    notes: Notes = Notes()

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.place.columns

    @abstractmethod
    def cells(self, column: int) -> np.ndarray:
        """A modelled column, of any type."""

    @abstractmethod
    def numbers(self, column: int) -> np.ndarray:
        """A modelled column, as numbers."""

    @abstractmethod
    def named(self, name: str) -> np.ndarray:
        """A column of numbers, modelled or not."""

    @abstractmethod
    def raw(self, name: str) -> np.ndarray:
        """A column of any type, modelled or not."""

    def other_columns(self, names: Sequence[str]) -> "Source":
        raise ValueError(f"{names[0]!r} names a column, but the data is an array. Pass the values themselves.")

    def column_of(self, values: Any) -> str | None:
        """The table's column, if any, that `values` names or was taken from."""
        return None

    def writer(self, out: np.ndarray, coded: Mapping[int, np.ndarray]) -> Callable[[slice], None]:
        """A function that copies a stretch of rows into `out`. The `coded` columns replace the source's own."""
        columns = [coded[j] if j in coded else self.numbers(j) for j in range(self.shape[1])]

        def write(rows: slice) -> None:
            for position, column in enumerate(columns):
                out[rows, position] = column[rows]

        return write

    def slabs(self) -> list[slice]:
        """The slices of rows to copy at a time. Shorter ones would copy a wide table only a few cells at a time."""
        return list(slabs(*self.shape, least=256))

    def matrix(self) -> np.ndarray:
        """The columns as rows of float64."""
        out = np.empty(self.shape)
        write = self.writer(out, {})
        for rows in self.slabs():
            write(rows)
        return out

    def values(self, name: str, values: Any) -> np.ndarray:
        """`values` as numbers. A string names a column."""
        return self.named(values) if isinstance(values, str) else as_numbers(values, name)

    def per_row(self, name: str, values: Any, numeric: bool = True) -> np.ndarray:
        """`values` as one value per row. A string names a column."""
        lengths = self.place.lengths
        if lengths is not None and isinstance(values, list | tuple) and len(values) == len(lengths) < self.shape[0]:
            values = np.concatenate([np.ravel(as_cells(each)) for each in values])  # a list, like the data
        if numeric:
            values = self.values(name, values)
        else:
            values = self.raw(values) if isinstance(values, str) else as_cells(values)
        if values.shape != self.shape[:1]:
            raise ValueError(f"{name} needs one value for each of the {self.shape[0]} rows, got shape {values.shape}.")
        return values

    def _parse(self, column: str, cells: Sequence[Any]) -> np.ndarray:
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = np.nan if cell is None else float(cell)
            except (TypeError, ValueError):
                comma = isinstance(cell, str) and re.fullmatch(r"\s*-?\d+,\d+\s*", cell)
                raise self._not_a_number(column, cell, row, WHICH_COMMA if comma else NOT_A_NUMBER) from None
        return values

    def _not_a_number(self, column: str, cell: Any, row: int, remedy: str) -> ValueError:
        return ValueError(f"Column {column} holds {cell!r} in {self.place(row)}, which is not a number. {remedy}")


def is_nested(column: Frame) -> bool:
    """Whether the cells of a pandas series are lists or records, as Parquet allows."""
    from pandas.api.types import is_list_like

    return column.dtype == object and any(map(is_list_like, column.dropna()[:1]))


def column_name(columns: Sequence[str] | None, column: int) -> str:
    return str(column) if columns is None else repr(columns[column])


def as_source(data: Any, columns: Any = None, besides: Sequence[Any] = ()) -> Source:
    """Wrap the chosen `columns` of an array, a table or a list of either as a `Source`.

    By default they are all but those in `besides`, which holds names, or series taken from the table.
    """
    if isinstance(columns, str | int):
        columns = [columns]
    if isinstance(data, Source):
        return data
    data, lengths = _joined(data)
    source = TableSource(data, columns, besides) if is_table(data) else ArraySource(data, columns)
    source.place = source.place._replace(lengths=lengths)
    if 0 in source.shape:
        raise ValueError(f"The data is empty: it has {source.shape[0]} rows and {source.shape[1]} columns to model.")
    return source


def is_table(data: Any) -> bool:
    """Whether `data` is a dataframe or a series, or a list of them."""
    if isinstance(data, list | tuple):
        return bool(data) and not isinstance(data[0], list | tuple) and is_table(data[0])
    if data is None or isinstance(data, (np.ndarray, str, int, float)):
        return False
    from narwhals.dependencies import is_into_dataframe, is_into_series

    return is_into_dataframe(data) or is_into_series(data)


def _joined(data: Any) -> tuple[Any, np.ndarray | None]:
    """A list of sequences as one array or table, with their lengths. Anything else passes through."""
    if getattr(data, "ndim", None) == 3:
        return data.reshape(data.shape[0] * data.shape[1], data.shape[2]), np.full(len(data), data.shape[1])
    if not isinstance(data, list | tuple) or not data or np.isscalar(data[0]) or getattr(data[0], "ndim", 1) == 0:
        return data, None
    try:
        lengths = np.array([len(item) for item in data])
    except TypeError:
        return data, None
    if isinstance(data[0], list | tuple) and np.ptp(lengths) == 0 and np.ndim(data[0]) == 1:  # rows
        return data, None
    if not lengths.all():
        raise ValueError(f"Sequence {lengths.argmin()} is empty.")
    if all(map(is_table, data)):
        import pandas as pd

        tables = [_frame(item) for item in data]
        if np.ndim(data[0]) == 1:  # series need not have the same name
            tables = [t.rename({t.columns[0]: tables[0].columns[0]}) for t in tables]
        _refuse_unlike([sorted(map(str, table.columns)) for table in tables], "the columns")
        joined = {name: np.concatenate([t.get_column(name).to_numpy() for t in tables]) for name in tables[0].columns}
        indexes: list[Any] = [item.index for item in data if isinstance(item, pd.DataFrame | pd.Series)]
        index = indexes[0].append(indexes[1:]) if len(indexes) == len(data) else None  # it may hold the steps' dates
        table = pd.DataFrame(joined, index, copy=False)
        Notes.of(data[0]).attach(table)
        return table, lengths
    arrays = [_array(item, f"Sequence {i}") for i, item in enumerate(data)]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    _refuse_unlike([array.shape[1:] for array in arrays], "rows of shape")
    return np.concatenate(arrays), lengths


def _refuse_unlike(kinds: list[Any], what: str) -> None:
    for i, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(f"Sequence {i} has {what} {kind}, but sequence 0 has {what} {kinds[0]}.")


class ArraySource(Source):
    def __init__(self, data: Any, columns: Sequence[Any] | None) -> None:
        array = _array(data, "The data")
        if array.ndim not in (1, 2):
            raise ValueError(f"The data must be rows by columns, or one column; got shape {array.shape}.")
        self.array = array[:, None] if array.ndim == 1 else array
        n, d = self.array.shape
        for column in () if columns is None else columns:
            if not isinstance(column, int | np.integer) or not 0 <= column < d:
                raise ValueError(f"An array's columns are chosen by position, 0 to {d - 1}; got {column!r}.")
        self.positions = list(range(d) if columns is None else map(int, columns))
        self.picked = None if columns is None else ColumnPositions(self.positions, d)
        self.shape = (n, len(self.positions))
        self.place = Places()

    def writer(self, out: np.ndarray, coded: Mapping[int, np.ndarray]) -> Callable[[slice], None]:
        if self.picked or coded or self.array.dtype.kind not in "biuf":
            return super().writer(out, coded)
        return lambda rows: np.copyto(out[rows], self.array[rows])

    def cells(self, column: int) -> np.ndarray:
        return self.array[:, self.positions[column]]

    def numbers(self, column: int) -> np.ndarray:
        cells = self.cells(column)
        return cells if cells.dtype.kind in "biuf" else self._parse(str(column), cells.tolist())

    def named(self, name: str) -> np.ndarray:
        return self.other_columns([name]).numbers(0)

    raw = named


class TableSource(Source):
    def __init__(self, data: Any, columns: Sequence[Any] | None, besides: Sequence[Any], first_row: int = 0) -> None:
        self.table, self.notes = _frame(data), Notes.of(data)
        self.labels = {str(label): label for label in self.table.columns}
        others = set(map(self.column_of, besides))
        self.names = [n for n in self.labels if n not in others] if columns is None else list(map(str, columns))
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise ValueError(f"The column {min(repeated)!r} is listed twice.")
        self._refuse_absent(self.names)
        self.shape = (len(self.table), len(self.names))
        self.place = Places(tuple(self.names), first_row)

    def cells(self, column: int) -> np.ndarray:
        return self.raw(self.names[column])

    def numbers(self, column: int) -> np.ndarray:
        return self.named(self.names[column])

    def named(self, name: str) -> np.ndarray:
        import narwhals as nw

        series = self._series(name)
        if series.dtype.is_float() or series.dtype.is_integer():
            values = series.to_numpy()
            return values if values.dtype.kind in "fiu" else series.cast(nw.Float64).to_numpy()
        if series.dtype.is_numeric() or series.dtype == nw.Boolean:
            return series.cast(nw.Float64).to_numpy()
        cells: list[Any] = [
            None if null else cell for cell, null in zip(series.to_list(), series.is_null(), strict=True)
        ]
        if codes := self.notes.codes.get(name.casefold()):
            cells = [codes.get(str(cell), cell) for cell in cells]
        if fault := self.notes.faults.get(name.casefold()):
            cell, remedy = fault
            if cell in cells:
                raise self._not_a_number(repr(name), cell, cells.index(cell), remedy)
        return self._parse(repr(name), cells)

    def raw(self, name: str) -> np.ndarray:
        return self._series(name).to_numpy()

    def column_of(self, values: Any) -> str | None:
        if isinstance(values, str):
            return values if values in self.labels else None
        name = str(getattr(values, "name", None))
        column = self._series(name).to_native() if name in self.labels else None
        return name if column is not None and type(values) is type(column) and column.equals(values) else None

    def other_columns(self, names: Sequence[str]) -> Source:
        other = TableSource(self.table, names, ())
        other.place = self.place._replace(columns=other.columns)
        other.notes = self.notes
        return other

    def _series(self, name: str) -> Any:
        self._refuse_absent([name])
        return self.table.get_column(self.labels[name])

    def _refuse_absent(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.labels:
                raise ValueError(
                    f"The data has no column {name!r}.{suggest(name, self.labels)} "
                    f"Its columns are {listed(map(repr, self.labels))}."
                )


def _frame(data: Any) -> Any:
    import narwhals as nw

    try:
        table = nw.from_native(data, eager_only=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"The table's columns need distinct names. {error}") from None
    table = table.to_frame() if isinstance(table, nw.Series) else table
    labels: dict[str, Any] = {}
    for label in table.columns:
        if (other := labels.setdefault(str(label), label)) is not label:
            raise ValueError(f"The table's columns need distinct names, and {other!r} and {label!r} read the same.")
    return table


def _array(values: Any, name: str) -> np.ndarray:
    """An array of numbers or of labels."""
    if isinstance(values, str | bytes) or hasattr(values, "__fspath__"):
        raise ValueError(f"{name} must be an array or a table, got the path {values!r}. Read it with lk.read_table.")
    if hasattr(values, "__dask_graph__"):
        raise ValueError(f"{name} is a Dask collection, and here it must be in memory. Use .compute().")
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix. Convert it with .toarray().")
    if hasattr(values, "collect") or isinstance(values, dict):
        raise ValueError(f"{name} is a {type(values).__name__}. Make it a dataframe, by .collect() or pd.DataFrame().")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan) if values.dtype.kind in "biuf" else as_cells(values)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmMV":
            raise TypeError(f"its dtype is {array.dtype}")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}.") from None
    # NumPy turns the numbers of a mixed list into text, NaN included.
    return np.array(values, object) if array.dtype.kind == "U" and array is not values else array


def as_cells(values: Any) -> np.ndarray:
    """Ids or labels as an array, with None where they are masked.

    A list becomes an array of objects, since NumPy would turn the numbers of a mixed list into text.
    """
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    return np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)


def as_numbers(values: Any, name: str) -> np.ndarray:
    array = _array(values, name)
    try:
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}.") from None
