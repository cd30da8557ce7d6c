"""What a model may ask about the data before fitting."""

from functools import cached_property
from typing import Any

import numpy as np

from latentkit._util.checks import listed
from latentkit.data.buffers import slabs
from latentkit.data.conditions import Conditions
from latentkit.data.schema import Schema

SAMPLE = 2048  # the rows by which a column is judged
GOLDEN_FRACTION = 0.6180339887498949  # the fractional part of the golden ratio


def spread(n: int, size: int) -> np.ndarray:
    """Choose `size` positions among `n` rows.

    Multiples of the golden ratio spread evenly, and follow no period that the rows may have.
    """
    return (np.arange(size) * GOLDEN_FRACTION % 1 * n).astype(int)


class Summary:
    """Facts about the columns, each computed on first use.

    Most are judged from a sample, but whatever would be an error is confirmed on all rows. Missing cells hold roughly
    the median of their column, and `conditions.observed` marks the others.
    """

    def __init__(self, x: np.ndarray, schema: Schema, conditions: Conditions, weights: np.ndarray) -> None:
        self.x, self.schema, self.conditions, self.weights = x, schema, conditions, weights
        self.n_rows, self.n_columns = x.shape
        self.epsilon = float(np.finfo(x.dtype).eps)
        self._parts: dict[tuple[int, ...], Summary] = {}

    def names(self, columns: np.ndarray) -> str:
        """The columns as a message names them: "column 2", or "columns 'a', 'b'"."""
        return ("column " if len(columns) == 1 else "columns ") + listed(map(self.schema.name, columns))

    def take(self, columns: tuple[int, ...]) -> "Summary":
        """The summary of some of the columns."""
        if columns not in self._parts:
            self._parts[columns] = Summary(
                self.x[:, columns], self.schema.take(columns), self.conditions.of_columns(list(columns)), self.weights
            )
        return self._parts[columns]

    @cached_property
    def sampled(self) -> slice | np.ndarray:
        size = max(SAMPLE, 2 * self.n_columns)
        return slice(None) if self.n_rows <= size else spread(self.n_rows, size)

    @cached_property
    def sample(self) -> np.ndarray:
        return self.x[self.sampled].astype(np.float64, copy=False)

    @cached_property
    def gaps(self) -> np.ndarray:
        """Each column's smallest gap between two values of the sample; 0 for a constant column."""
        gaps = _smallest_gaps(self.sample.T)
        for column in np.flatnonzero(gaps == 0):
            gaps[column] = _smallest_gaps(self.x[None, :, column])[0]
        return gaps

    @cached_property
    def constant(self) -> np.ndarray:
        return self.spreads == 0

    @cached_property
    def spreads(self) -> np.ndarray:
        """Each column's standard deviation in the sample; positive unless the column is constant."""
        first, second = np.zeros((2, self.n_columns))
        for slab in slabs(*self.sample.shape):
            offsets = self.sample[slab] - self.sample[0]
            first, second = first + offsets.sum(axis=0), second + np.einsum("nd,nd->d", offsets, offsets)
        spreads = np.sqrt(np.maximum(second / len(self.sample) - (first / len(self.sample)) ** 2, 0))
        for column in np.flatnonzero(spreads == 0):
            spreads[column] = np.ptp(self.x[:, column]) / np.sqrt(self.n_rows)
        return spreads

    @cached_property
    def total_weight(self) -> float:
        observed = self.conditions.observed
        return float(
            self.weights.sum(dtype=float) if observed is None else self.weights[observed.any(axis=1)].sum(dtype=float)
        )

    def moments(self, diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
        """The weighted means and the covariance, or its diagonal, of the observed cells, with the divisor n - 1."""
        observed, weights = self.conditions.observed, self.weights.astype(float)
        seen = np.broadcast_to(True, self.x.shape) if observed is None else observed
        parts = list(slabs(self.n_rows, min(self.n_columns, 128)))
        counts = sum(weights[slab] @ seen[slab] for slab in parts)
        means = self.x[0] + sum(weights[slab] @ ((self.x[slab] - self.x[0]) * seen[slab]) for slab in parts) / counts
        divisors = np.sqrt(counts * (1 - 1 / max(self.total_weight, self.n_rows, 2)))
        rows = ((self.x[slab] - means) * seen[slab] * np.sqrt(weights[slab, None]) / divisors for slab in parts)
        return means, np.asarray(sum((each**2).sum(axis=0) if diagonal else each.T @ each for each in rows))

    @cached_property
    def never_together(self) -> np.ndarray:
        """A pair of columns that are never observed in the same row, or an empty array if there is none."""
        observed = self.conditions.observed
        if observed is None:
            return np.empty(0, int)
        for rows in (observed[self.sampled], observed):
            counts = sum(rows[slab].T.astype(np.float32) @ rows[slab] for slab in slabs(len(rows), 32))
            if np.all(counts):
                break
            if rows is observed:
                return np.argwhere(counts == 0)[0]
        return np.empty(0, int)

    def distinct_rows(self, enough: int) -> int:
        """The number of distinct rows, counted no further than `enough`."""
        seen: set[bytes] = set()
        start, step = 0, 2 * enough
        while start < self.n_rows and len(seen) < enough:
            rows = np.add(self.x[start : start + step], 0.0, order="C")  # makes -0.0 and 0.0 the same bytes
            seen.update(rows.view(f"V{rows[0].nbytes}").ravel().tolist())
            start, step = start + step, min(4 * step, 2**16)
        return min(len(seen), enough)

    @cached_property
    def dependent(self) -> np.ndarray:
        """Columns that a linear equation ties together, up to floating-point rounding.

        The yardstick is rounding, not the total variance: tight groups far apart along a line are not dependent.
        """
        if (observed := self.conditions.observed) is not None:  # only complete rows can show it
            x = self.x[observed.all(axis=1)]
            if len(x) <= 2 * self.n_columns:
                return np.empty(0, int)
            complete = Summary(x, self.schema, Conditions(), np.ones(len(x)))
            return np.empty(0, int) if complete.constant.any() else complete.dependent
        resolution = self.epsilon * np.maximum(np.abs(self.sample).max(axis=0), self.gaps)
        centre = self.sample.mean(axis=0)
        limit = 16 * np.sqrt(self.n_columns)
        scaled = (self.sample - centre) / self.spreads
        least_eigenvalue = np.linalg.eigvalsh(scaled.T @ scaled / len(scaled))[0]
        if least_eigenvalue > 1e-10 + np.max(limit * resolution / self.spreads) ** 2:
            return np.empty(0, int)
        # A column of ones lets the equation have a constant, free of the rounding in `centre`.
        triangle: Any = np.empty((0, self.n_columns + 1))
        for start in range(0, self.n_rows, 2**14):
            rows = (self.x[start : start + 2**14] - centre) / resolution
            triangle = np.linalg.qr(np.vstack([triangle, np.c_[np.ones(len(rows)), rows]]), mode="r")
        _, sizes, directions = np.linalg.svd(triangle[1:, 1:])
        if sizes[-1] > limit * np.sqrt(self.n_rows):
            return np.empty(0, int)
        share = np.abs(directions[-1]) * self.spreads / resolution
        return np.flatnonzero(share > 1e-4 * share.max())


def _smallest_gaps(columns: np.ndarray) -> np.ndarray:
    steps = np.diff(np.sort(np.ascontiguousarray(columns), axis=1), axis=1)
    gaps = np.where(steps > 0, steps, np.inf).min(axis=1, initial=np.inf)
    return np.where(np.isfinite(gaps), gaps, 0.0)
