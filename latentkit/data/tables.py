"""Arrays and dataframes, seen as named columns of numbers without copying them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from latentkit.checks import listed, suggest


class Picked(NamedTuple):
    """The columns that were chosen from an array, and how many it had."""

    positions: list[int]
    out_of: int


class Source(ABC):
    """The columns to model, and the other values that go with their rows."""

    shape: tuple[int, int]
    columns: tuple[str, ...] | None
    picked: Picked | None = None
    first_row = 0  # what messages call the first row

    @abstractmethod
    def copy_to(self, out: np.ndarray) -> None: ...

    @abstractmethod
    def value(self, row: int, column: int) -> float: ...

    @abstractmethod
    def named(self, name: str) -> np.ndarray:
        """A column of numbers, modelled or not."""

    @abstractmethod
    def raw(self, name: str) -> np.ndarray:
        """A column of any type."""

    def place(self, row: int, column: int | None = None) -> str:
        where = f"row {row + self.first_row}"
        return where if column is None else f"{where}, column {column_name(self.columns, column)}"

    def per_row(self, name: str, values: Any) -> np.ndarray:
        """`values` as one number a row. A string names a column."""
        values = self.named(values) if isinstance(values, str) else _numbers(values, name)
        if values.shape != self.shape[:1]:
            raise ValueError(f"{name} needs one value for each of the {self.shape[0]} rows, got shape {values.shape}.")
        return values


def column_name(columns: Sequence[str] | None, column: int) -> str:
    return str(column) if columns is None else repr(columns[column])


def as_source(data: Any, columns: Any = None, besides: Sequence[Any] = ()) -> Source:
    """The `columns` of an array or a table; by default all of them but those named in `besides`."""
    if isinstance(columns, str | int):
        columns = [columns]
    if isinstance(data, Source):
        return data
    if is_table(data):
        source = TableSource(data, columns, [name for name in besides if isinstance(name, str)])
    else:
        source = ArraySource(data, columns)
    if 0 in source.shape:
        raise ValueError(f"The data is empty: it has {source.shape[0]} rows and {source.shape[1]} columns to model.")
    return source


def is_table(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return False
    from narwhals.dependencies import is_into_dataframe, is_into_series

    return is_into_dataframe(data) or is_into_series(data)


class ArraySource(Source):
    def __init__(self, data: Any, columns: Sequence[Any] | None) -> None:
        array = _numbers(data, "The data")
        if array.ndim not in (1, 2):
            raise ValueError(f"The data must be rows by columns, or one column; got shape {array.shape}.")
        self.array = array[:, None] if array.ndim == 1 else array
        n, d = self.array.shape
        for column in () if columns is None else columns:
            if not isinstance(column, int | np.integer) or not 0 <= column < d:
                raise ValueError(f"An array's columns are chosen by position, 0 to {d - 1}; got {column!r}.")
        self.positions = None if columns is None else list(map(int, columns))
        self.picked = None if self.positions is None else Picked(self.positions, d)
        self.shape = (n, d if self.positions is None else len(self.positions))
        self.columns = None

    def copy_to(self, out: np.ndarray) -> None:
        if self.positions is None:
            out[:] = self.array
        else:
            _interleave([self.array[:, position] for position in self.positions], out)

    def value(self, row: int, column: int) -> float:
        return float(self.array[row, column if self.positions is None else self.positions[column]])

    def named(self, name: str) -> np.ndarray:
        raise ValueError(f"{name!r} names a column, but the data is an array. Pass the values themselves.")

    raw = named


class TableSource(Source):
    def __init__(self, data: Any, columns: Sequence[Any] | None, besides: Sequence[str], first_row: int = 0) -> None:
        import narwhals as nw

        try:
            table = nw.from_native(data, eager_only=True, allow_series=True)
        except nw.exceptions.DuplicateError as error:
            raise ValueError(f"The table's columns need distinct names. {error}") from None
        self.table = table.to_frame() if isinstance(table, nw.Series) else table
        self.first_row = first_row
        self.labels = {str(label): label for label in self.table.columns}
        names = [name for name in self.labels if name not in besides] if columns is None else list(map(str, columns))
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"The column {min(repeated)!r} is listed twice.")
        self.columns = tuple(names)
        self.shape = (len(self.table), len(names))
        self.arrays = [self.named(name) for name in names]

    def copy_to(self, out: np.ndarray) -> None:
        _interleave(self.arrays, out)

    def value(self, row: int, column: int) -> float:
        return float(self.arrays[column][row])

    def named(self, name: str) -> np.ndarray:
        import narwhals as nw

        series = self._series(name)
        if series.dtype.is_float() or series.dtype.is_integer():
            values = series.to_numpy()
            return values if values.dtype.kind in "fiu" else series.cast(nw.Float64).to_numpy()
        if series.dtype.is_numeric() or series.dtype == nw.Boolean:
            return series.cast(nw.Float64).to_numpy()
        cells = [None if null else cell for cell, null in zip(series.to_list(), series.is_null(), strict=True)]
        return self._parse(name, cells)

    def raw(self, name: str) -> np.ndarray:
        return self._series(name).to_numpy()

    def _series(self, name: str) -> Any:
        if name not in self.labels:
            raise ValueError(
                f"The data has no column {name!r}.{suggest(name, self.labels)} "
                f"Its columns are {listed(map(repr, self.labels))}."
            )
        return self.table.get_column(self.labels[name])

    def _parse(self, name: str, cells: list[Any]) -> np.ndarray:
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = np.nan if cell is None else float(cell)
            except (TypeError, ValueError):
                comma = isinstance(cell, str) and re.fullmatch(r"\s*-?\d+,\d+\s*", cell)
                remedy = (
                    "If that is a decimal comma, read the file with decimal ','; if not, remove it." if comma else ""
                )
                raise ValueError(
                    f"Column {name!r} holds {cell!r} in {self.place(row)}, which is not a number. "
                    + (remedy or "Correct that cell, or name the columns to model.")
                ) from None
        return values


def _interleave(columns: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Write columns into rows, a slab at a time so that the strided writes stay in the cache."""
    step = max(256, 2**16 // len(columns))
    for start in range(0, len(out), step):
        for position, column in enumerate(columns):
            out[start : start + step, position] = column[start : start + step]


def _numbers(values: Any, name: str) -> np.ndarray:
    if isinstance(values, str | bytes) or hasattr(values, "__fspath__"):
        raise ValueError(f"{name} must be an array or a table, got the path {values!r}. Read it with lk.read_table.")
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix. Convert it with .toarray().")
    if hasattr(values, "collect") or isinstance(values, dict):
        raise ValueError(f"{name} is a {type(values).__name__}. Make it a dataframe, by .collect() or pd.DataFrame().")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its dtype is {array.dtype}")
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}.") from None
