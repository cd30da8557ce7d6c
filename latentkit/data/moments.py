"""A few rows with given means and covariances, which is all that a linear Gaussian model sees of its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latentkit._util.checks import whole_number
from latentkit.data.buffers import slabs
from latentkit.data.tables import Source, as_numbers, as_source


class Covariance:
    """A covariance or correlation matrix, to pass as the data when the rows themselves are not available.

    It suits models that depend on the data only through its means and covariances, such as factor analysis.

    Args:
        matrix: a symmetric, positive semi-definite array or table. It is used as it is, whether its divisor was
            `n` or `n - 1`.
        n: the number of rows that it was computed from, at least 2.
        means: one mean per variable, in order, or by name in a dict or a series. By default they are all 0.
        columns: the names of the variables. By default, those of the table's columns, if `matrix` is a table.

    Attributes:
        matrix: the matrix as a float64 array, variables x variables.
        n: the number of rows.
        means: an array with one mean per variable.
        columns: a tuple of names, or None.

    Raises:
        ValueError: if the matrix is not square, complete, symmetric and positive semi-definite, or if `means` or
            `columns` does not match it.

    Example:
        >>> correlations = [[1, 0.72, 0.63], [0.72, 1, 0.56], [0.63, 0.56, 1]]
        >>> fit = lk.fit(lk.FactorAnalysis(1), lk.Covariance(correlations, n=200))
        >>> np.abs(fit.estimates["loadings"]).round(1).ravel().tolist()
        [0.9, 0.8, 0.7]
    """

    def __init__(self, matrix: Any, n: int, *, means: Any = None, columns: Sequence[str] | None = None) -> None:
        source = as_source(matrix)
        d = source.shape[1]
        self.n = whole_number("n", n, 2)
        self.matrix = source.matrix()
        self.columns = source.columns if columns is None else tuple(columns)
        if source.shape[0] != d or not np.isfinite(self.matrix).all():
            raise ValueError(f"A covariance matrix must be square and have every entry, got shape {source.shape}.")
        if self.columns and hasattr(means, "items"):  # a dict, or a series with an index
            by_name = {str(name): value for name, value in means.items()}
            means = [by_name.get(name, np.nan) for name in self.columns]
        self.means = np.zeros(d) if means is None else as_numbers(means, "means")
        if self.means.shape != (d,) or not np.isfinite(self.means).all() or len(self.columns or range(d)) != d:
            raise ValueError(f"means and columns need a value for each of the {d} variables.")
        correlations = as_correlations(self.matrix)[1]
        asymmetric = np.argwhere(np.abs(correlations - correlations.T) > 1e-6)
        if len(asymmetric):
            i, j = asymmetric[0]
            raise ValueError(f"The matrix is not symmetric: its entries ({i}, {j}) and ({j}, {i}) differ.")
        if (least := np.linalg.eigvalsh(correlations)[0]) < -1e-8:
            raise ValueError(f"No data has this matrix: as correlations, it has the negative eigenvalue {least:.3g}.")

    @property
    def weights(self) -> np.ndarray:
        """The weights of the 2d rows of `source`, which sum to `n`."""
        return np.full(2 * len(self.means), self.n / (2 * len(self.means)))

    def source(self, columns: Any) -> Source:
        """The chosen columns of 2d artificial rows that have these means and covariances."""
        import pandas as pd

        rows = matching_rows(self.means, self.matrix)
        return as_source(rows if self.columns is None else pd.DataFrame(rows, columns=list(self.columns)), columns)


def moments(x: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The means and the covariance, in one pass about a point that is near the means."""
    n, d = x.shape
    total = n if weights is None else weights.sum(dtype=float)
    origin = x[:: 1 + n // 256].mean(axis=0, dtype=float)
    first, second = np.zeros(d), np.zeros((d, d))
    for slab in slabs(n, min(d, 128)):
        roots = np.ones(len(x[slab])) if weights is None else np.sqrt(weights[slab], dtype=float)
        rows = x[slab] - origin if weights is None else (x[slab] - origin) * roots[:, None]
        first, second = first + roots @ rows, second + rows.T @ rows
    return origin + first / total, second / total - np.outer(first, first) / total**2


def as_correlations(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviations and the correlations. A constant column has zeros in both."""
    spreads = np.sqrt(np.abs(np.diagonal(covariance)))
    divisors = np.where(spreads > 0, spreads, 1)
    return spreads, covariance / np.outer(divisors, divisors)


def matching_rows(means: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """2d rows with these moments: the means, plus and minus the rows of a symmetric root."""
    spreads, correlations = as_correlations(covariance)
    values, vectors = np.linalg.eigh(correlations)
    root = vectors * np.sqrt(len(means) * np.maximum(values, 0)) @ vectors.T * spreads
    return means + np.vstack([root, -root])
