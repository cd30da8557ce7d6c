"""`Dataset`, which holds the checked rows in memory, and the samples and folds that are taken from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from latentkit._util.checks import listed
from latentkit.data.buffers import buffered, edges_of, gathered, grouped_span, ranges, slabs, span
from latentkit.data.conditions import Conditions, after_lags
from latentkit.data.gaps import by_pattern
from latentkit.data.moments import matching_rows, moments
from latentkit.data.schema import Expected, Schema, Support
from latentkit.data.summary import SAMPLE, Summary, spread
from latentkit.data.tables import ColumnPositions, Places

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

R = TypeVar("R")
MIN_ROWS_TO_MERGE = 512  # with fewer rows, it does not pay to look for duplicates
MAX_DISTINCT_SHARE = 0.75  # nor does it if a larger share of a sample is distinct


class Origin(NamedTuple):
    """Where a dataset's rows were in the input."""

    n: int  # rows in the input
    rows: np.ndarray | None = None  # each row's position there; None when they are all there, in order
    groups: np.ndarray | None = None  # each group's position among the input's groups
    n_groups: int = 0
    column: str | None = None  # the column that holds the group ids
    extras: tuple[str | None, ...] = ()  # the column that each extra came from
    n_empty: int = 0
    picked: ColumnPositions | None = None
    place: Places = Places()
    weights: str | None = None  # the column that holds the weights
    na_values: tuple[str, ...] = ()  # the user's markers for a missing value, if the data came from a file


class RowSelection(NamedTuple):
    """Some rows of a dataset, with weights and groups of their own."""

    rows: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray | None = None


class Counts(NamedTuple):
    """The counts that a fit reports. They add up over the chunks of a stream."""

    n_rows: int
    total_weight: float
    n_groups: int
    n_empty: int
    n_missing: float
    n_labelled: int
    incomplete: bool

    @property
    def n_units(self) -> int:
        return self.n_groups or self.n_rows

    def __add__(self, other: Any) -> "Counts":
        counts = [ours + theirs for ours, theirs in zip(self, other, strict=True)]
        return Counts(*counts)._replace(incomplete=bool(counts[-1]))


def _cached_dataset(make: Callable[[Any], "Dataset"]) -> Any:
    """A cached property whose value may be the dataset itself.

    That value is not cached: it would make a reference cycle, and only the garbage collector could free the rows.
    """

    def get(self: "Dataset") -> "Dataset":
        found = vars(self).get(make.__name__)
        if found is None:
            found = make(self)
            if found is not self:
                vars(self)[make.__name__] = found
        return found

    return property(get, doc=make.__doc__)


def spare_rows(n_columns: int, edges: np.ndarray | None) -> int:
    return span(n_columns) if edges is None else grouped_span(n_columns, np.diff(edges).max(initial=1))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked rows with positive weights.

    A missing cell holds a placeholder value, and `conditions.observed` marks the real ones. The rows of a group are
    adjacent and share one weight. Each buffer has spare rows after the first `n`.
    """

    x_buffer: np.ndarray
    weights_buffer: np.ndarray | None  # None when every weight is 1
    n: int
    schema: Schema
    edges: np.ndarray | None = None  # group i is rows edges[i] to edges[i + 1]
    origin: Origin = field(default_factory=lambda: Origin(0))
    condition_buffers: Conditions = field(default_factory=Conditions)

    @property
    def x(self) -> np.ndarray:
        return self.x_buffer[: self.n]

    @cached_property
    def weights(self) -> np.ndarray:
        if self.weights_buffer is None:
            return np.broadcast_to(np.ones((), self.x_buffer.dtype), self.n)
        return self.weights_buffer[: self.n]

    @cached_property
    def conditions(self) -> Conditions:
        return self.condition_buffers.map(lambda buffer: buffer[: self.n])

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of rows in each independent unit, which is a group or else a single row."""
        return np.broadcast_to(1, self.n) if self.edges is None else np.diff(self.edges)

    @cached_property
    def groups_buffer(self) -> np.ndarray:
        """For each row, the first row of its group."""
        assert self.edges is not None
        return self.row_buffer(np.repeat(self.edges[:-1].astype(np.int32), self.lengths), np.int32)

    @property
    def incomplete(self) -> bool:
        return self.condition_buffers.observed is not None

    @property
    def with_nan(self) -> np.ndarray:
        """The rows, with NaN in the missing cells."""
        return np.where(self.conditions.observed, self.x, np.nan) if self.incomplete else self.x

    @cached_property
    def n_missing(self) -> float:
        """The weighted count of missing cells."""
        return float(self.weights.astype(float) @ (~self.conditions.observed).sum(axis=1)) if self.incomplete else 0

    @cached_property
    def total_weight(self) -> float:
        """The sum of the weights of the rows that have at least one observed value."""
        weights = self.weights[self.conditions.observed.any(axis=1)] if self.incomplete else self.weights
        total = float(len(weights) if self.weights_buffer is None else weights.sum(dtype=np.float64))
        return float(round(total)) if abs(total - round(total)) < np.finfo(self.x.dtype).eps * 4 * total else total

    @property
    def counts(self) -> Counts:
        n_groups = 0 if self.edges is None else len(self.lengths)
        known = self.conditions.known
        n_labelled = 0 if known is None else int(np.count_nonzero(known >= 0))
        return Counts(
            self.n, self.total_weight, n_groups, self.origin.n_empty, self.n_missing, n_labelled, self.incomplete
        )

    def fold(self, job: Callable[[int, "Dataset"], R], combine: Callable[[R, R], R]) -> R:
        """Call `job(number, chunk)` on each chunk and combine the results. Data in memory is a single chunk."""
        return job(0, self)

    def with_units(self, choose: Callable[[int, int], np.ndarray]) -> "Dataset":
        """Keep only some units. `choose(chunk_number, n_units)` returns a mask of those to keep."""
        return self.subset(choose(0, len(self.lengths)))

    @_cached_dataset
    def masked(self) -> "Dataset":
        """The dataset with a mask even if it is complete, so that its statistics add to those of incomplete rows."""
        if self.incomplete:
            return self
        return replace(
            self,
            condition_buffers=self.condition_buffers._replace(
                observed=self.row_buffer(np.ones(self.x.shape, bool), bool)
            ),
        )

    def trimmed(self) -> "Dataset":
        """A copy without spare rows, for keeping many small datasets. A pass needs them; `concatenated` adds them."""
        conditions = self.conditions.map(np.array)
        return replace(self, x_buffer=self.x.copy(), weights_buffer=self.weights.copy(), condition_buffers=conditions)

    def reweighted(self, factor: float) -> "Dataset":
        return replace(self, weights_buffer=self.row_buffer(self.weights * factor, self.x.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the real rows. The buffers are allocated again on loading."""
        return _rebuilt, (
            self.x,
            None if self.weights_buffer is None else self.weights,
            self.conditions,
            self.schema,
            self.edges,
            self.origin,
        )

    @property
    def n_effective(self) -> float:
        """The sample size. Weights count as repeats, but small weights never take it below the number of rows."""
        return max(self.total_weight, self.n)

    @cached_property
    def summary(self) -> Summary:
        return Summary(self.x, self.schema, self.conditions, self.weights)

    def row_buffer(self, values: np.ndarray, dtype: "DTypeLike") -> np.ndarray:
        """Copy one value per row into a buffer with as many spare rows as `x_buffer`."""
        return buffered(values, dtype, spare_rows(self.schema.n_columns, self.edges))

    def take(self, drawn: RowSelection) -> "Dataset":
        edges = None if drawn.lengths is None else edges_of(drawn.lengths)
        spare = spare_rows(self.schema.n_columns, edges)
        dtype = self.x_buffer.dtype
        weights = None if (drawn.weights == 1).all() else buffered(drawn.weights, dtype, spare)
        rows = drawn.rows if self.origin.rows is None else self.origin.rows[drawn.rows]
        origin = self.origin._replace(rows=rows, groups=None)
        x = gathered(self.x, drawn.rows, spare)
        conditions = self.conditions.map(lambda values: gathered(values, drawn.rows, spare))
        return Dataset(x, weights, len(rows), self.schema, edges, origin, conditions)

    def lagged(self, lags: int) -> "Dataset":
        """The rows that follow at least `lags` others in their sequence, with those others as `conditions.lags`."""
        rows, lengths = after_lags(self.lengths, lags)
        data = self.take(RowSelection(rows, self.weights[rows], lengths[lengths > 0]))
        earlier = data.row_buffer(self.x[rows[:, None] - np.arange(1, lags + 1)], self.x.dtype)
        if self.incomplete:
            needed = np.unique(rows[:, None] - np.arange(1, lags + 1))
            missing = np.argwhere(~self.conditions.observed[needed])
            if len(missing):
                row, column = missing[0].tolist()
                raise ValueError(
                    f"The value in {self.place(int(needed[row]), column)} is missing, and later rows need it as a "
                    "lag. Split the sequence there."
                )
        assert self.origin.groups is not None
        origin = data.origin._replace(groups=self.origin.groups[lengths > 0])
        return replace(data, origin=origin, condition_buffers=data.condition_buffers._replace(lags=earlier))

    def repeated(self, n: int, lags: int) -> "Dataset":
        """A dataset of `n` rows, made by cycling through these. Its lagged values are all zero."""
        data = self if n == self.n else self.take(RowSelection(np.arange(n) % self.n, np.ones(n)))
        zeros = data.row_buffer(np.zeros((n, lags, self.schema.n_columns)), self.x.dtype) if lags else None
        return replace(data, origin=Origin(n), condition_buffers=data.condition_buffers._replace(lags=zeros))

    def plot_sample(self, in_time: bool) -> "Dataset":
        """A sample that is small enough to keep and plot: the first rows if order matters, else evenly spread ones."""
        return self._first_rows if in_time else self.ungrouped._spread_rows

    @property
    def _max_sample_rows(self) -> int:
        return min(SAMPLE, max(256, 2**18 // self.schema.n_columns))

    @_cached_dataset
    def anchors(self) -> "Dataset":
        """A random sample of units that is small enough to keep, and represents the whole data."""
        if self.n <= 2 * SAMPLE:
            return _rebuilt(*self.__reduce__()[1]) if type(self) is not Dataset else self
        units = self if self.edges is None or self.lengths.max() <= SAMPLE else self.cut(256)
        return self.take(units.draw(np.random.default_rng(0), 2 * self._max_sample_rows))

    @_cached_dataset
    def _first_rows(self) -> "Dataset":
        n = self._max_sample_rows
        if self.edges is None or self.n <= n:
            return self
        return self.take(RowSelection(np.arange(n), self.weights[:n], np.diff(np.r_[self.edges[self.edges < n], n])))

    @_cached_dataset
    def _spread_rows(self) -> "Dataset":
        if self.n <= SAMPLE:
            return self
        rows = np.unique(spread(self.n, self._max_sample_rows))
        return self.take(RowSelection(rows, self.weights[rows]))

    def placeholder(self) -> "Dataset":
        """One row of zeros with the same layout."""
        edges = None if self.edges is None else np.arange(2)
        spare = spare_rows(self.schema.n_columns, edges)

        def zeros(like: np.ndarray) -> np.ndarray:
            return buffered(np.zeros((1, *like.shape[1:])), like.dtype, spare)

        return Dataset(zeros(self.x), None, 1, self.schema, edges, self.origin, self.conditions.map(zeros))

    def subset(self, chosen: np.ndarray) -> "Dataset":
        """The units for which `chosen` is true."""
        return self.take(self.of_units(np.flatnonzero(chosen)))

    def of_units(self, units: np.ndarray) -> RowSelection:
        rows = units if self.edges is None else ranges(self.edges[units], self.lengths[units])
        return RowSelection(rows, self.weights[rows], None if self.edges is None else self.lengths[units])

    def cut(self, longest: int) -> "Dataset":
        """The same rows, with each long group cut into equal stretches of at most `longest` rows."""
        assert self.edges is not None
        counts = -(-self.lengths // longest)
        within = ranges(np.zeros_like(counts), counts) * np.repeat(self.lengths, counts) // np.repeat(counts, counts)
        return replace(self, edges=np.append(np.repeat(self.edges[:-1], counts) + within, self.n))

    @property
    def ungrouped(self) -> "Dataset":
        return self if self.edges is None else self._rows

    @cached_property
    def _rows(self) -> "Dataset":
        return replace(self, edges=None)

    def draw(self, rng: np.random.Generator, size: int) -> RowSelection:
        """A random sample of units with about `size` rows. A unit's weight is how often it was drawn."""
        n_units = len(self.lengths)
        count = max(1, size * n_units // self.n)
        if self.weights_buffer is None:
            units = np.sort(rng.choice(n_units, count, replace=False, shuffle=False))
            counts = np.ones(count)
        else:
            ends = np.cumsum(self.weights if self.edges is None else self.weights[self.edges[:-1]], dtype=np.float64)
            units, counts = np.unique(np.searchsorted(ends, rng.random(count) * ends[-1]), return_counts=True)
        if self.edges is None:
            return RowSelection(units, counts)
        lengths = self.lengths[units]
        return RowSelection(ranges(self.edges[units], lengths), np.repeat(counts, lengths), lengths)

    @cached_property
    def distinct(self) -> "Dataset | None":
        """Each distinct row once, weighted by its count; None if that saves too little to pay for finding them."""
        covariates, extras, lags, observed, known = self.conditions
        sampled = self.summary.sampled
        if self.n < MIN_ROWS_TO_MERGE or any(values is not None for values in (covariates, extras, lags)):
            return None
        parts = [part.reshape(self.n, -1) for part in (self.x, observed, known) if part is not None]

        def keys_of(rows: slice | np.ndarray) -> Any:
            return sum(part[rows] @ _hash_coefficients(i, part.shape[1]) for i, part in enumerate(parts))

        if len(np.unique(keys_of(sampled))) > MAX_DISTINCT_SHARE * len(self.summary.sample):
            return None
        import pandas as pd

        codes, keys = pd.factorize(keys_of(slice(None)))
        rows = np.empty(len(keys), int)
        rows[codes] = np.arange(self.n)
        if not all((part[slab] == part[rows[codes[slab]]]).all() for part in parts for slab in slabs(*part.shape)):
            return None  # two rows shared a key
        weights = np.bincount(codes, None if self.weights_buffer is None else self.weights)
        exact = weights.max() < 1 / np.finfo(self.x.dtype).eps and weights.sum() >= self.n
        return self.take(RowSelection(rows, weights)) if exact else None

    @_cached_dataset
    def by_pattern(self) -> "Dataset":
        """The independent rows, reordered so that those with equally many missing cells share blocks."""
        if not self.incomplete:
            return self
        rows = by_pattern(self.conditions.observed)
        return self.take(RowSelection(rows, self.weights[rows]))

    @cached_property
    def same_moments(self) -> "Dataset | None":
        """Fewer rows with the same total weight, means and covariances; None if there are few already."""
        d = self.schema.n_columns
        if self.n <= 2 * d or self.incomplete:
            return None
        means, covariance = moments(self.x, None if self.weights_buffer is None else self.weights)
        constant = self.summary.constant  # these columns must stay exactly constant, despite rounding
        rows = np.where(constant, self.x[0], matching_rows(means, covariance))
        weights = buffered(np.full(2 * d, self.total_weight / (2 * d)), float, span(d))
        return Dataset(buffered(rows, float, span(d)), weights, 2 * d, self.schema)

    def place(self, row: int, column: int | None = None) -> str:
        """How error messages refer to a row or a cell, by its position in the user's input."""
        return self.origin.place(row if self.origin.rows is None else int(self.origin.rows[row]), column)

    def format_row(self, row: int) -> str:
        """A row's values, for a message."""
        return listed(map(repr, self.schema.decode(self.x[[row]])[0].tolist()), 6)

    def refuse_incomplete(self, what: str) -> None:
        if self.incomplete:
            place = self.place(*map(int, np.argwhere(~self.conditions.observed)[0]))
            raise ValueError(f"{what} needs distances between complete rows, and the value in {place} is missing.")

    def refuse_outside(self, expected: Sequence[Expected]) -> None:
        """Raise for the first value that its column's support does not allow."""
        for support in dict.fromkeys(each for each in expected if isinstance(each, Support)):
            columns = [j for j, each in enumerate(expected) if each == support]
            for slab in slabs(*self.x.shape):
                values = self.x[slab] if len(columns) == len(expected) else self.x[slab, columns]
                allowed = support.allows(values)
                if self.incomplete:
                    allowed = allowed | ~self.conditions.observed[slab, columns]
                if not allowed.all():
                    row, column = np.argwhere(~allowed)[0].tolist()
                    place = self.place(slab.start + row, columns[column])
                    raise ValueError(f"The value in {place} is {values[row, column]:.15g}. {support.rule}")

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Given one value per row of the input, select the values for the rows of this dataset."""
        return values if self.origin.rows is None else values[self.origin.rows]

    def restore(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Put one value per row back in the input's order, with `fill` for the rows that were left out."""
        if self.origin.rows is None:
            return values
        full = np.full((self.origin.n, *values.shape[1:]), fill, values.dtype)
        full[self.origin.rows] = values
        return full

    def restore_groups(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Put one value per group back in the input's order, with `fill` for the groups that were left out."""
        full = np.full((self.origin.n_groups, *values.shape[1:]), fill, values.dtype)
        full[self.origin.groups] = values
        return full


def _rebuilt(
    x: np.ndarray,
    weights: np.ndarray | None,
    conditions: Conditions,
    schema: Schema,
    edges: np.ndarray | None,
    origin: Origin,
) -> Dataset:
    spare = spare_rows(x.shape[1], edges)
    weights = None if weights is None else buffered(weights, x.dtype, spare)
    beside = conditions.map(lambda values: buffered(values, values.dtype, spare))
    return Dataset(buffered(x, x.dtype, spare), weights, len(x), schema, edges, origin, beside)


def concatenated(parts: Sequence[Dataset]) -> Dataset:
    """Join datasets with the same schema end to end. The result does not record where its rows came from."""
    import jax

    parts = [part.masked for part in parts] if any(part.incomplete for part in parts) else parts
    beside = [part.conditions for part in parts]
    if any(each.known is not None for each in beside):
        unknown = (each._replace(known=np.full(part.n, -1, np.int32)) for each, part in zip(beside, parts, strict=True))
        beside = [other if each.known is None else each for each, other in zip(beside, unknown, strict=True)]
    rows = ((part.x, part.weights, each) for part, each in zip(parts, beside, strict=True))
    x, weights, conditions = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows)
    edges = None if parts[0].edges is None else edges_of(np.concatenate([part.lengths for part in parts]))
    return _rebuilt(x, weights if (weights != 1).any() else None, conditions, parts[0].schema, edges, Origin(len(x)))


def _hash_coefficients(seed: int, n_columns: int) -> np.ndarray:
    """Coefficients under which different rows of whole numbers almost surely get different sums."""
    return np.random.default_rng(seed).uniform(1, 2, n_columns)
