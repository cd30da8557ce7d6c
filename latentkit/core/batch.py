"""The rows that a model's methods see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentkit.core.numerics import matmul, namespace
from latentkit.data.dataset import Dataset

SHORT = 2**13  # rows of sequences that count as small data
MANY = 32  # lanes, from which whole sequences are shared out among them and none is cut


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Extent:
    """The rows of a window that are real. A chain reads no others, so that its cost does not depend on the window."""

    first: Any
    stop: Any
    lanes: int = jax.tree.static(default=0)  # if many, no sequence holds more than one of so many shares of those rows
    unweighted: bool = jax.tree.static(default=False)  # whether every weight is 1


class Batch(NamedTuple):
    """A block of rows. Padding is a real row at weight zero, so every sum must use `weights`.

    Attributes:
        x: the modelled values, as rows by columns.
        weights: one for each row.
        covariates: rows by covariates, if there are any.
        extras: a dict of other values for each row, if there are any.
        groups: for each row, the position of its group's first row. The rows of a group are together and in order.
        lags: rows by lags by columns, with the rows before each one, the latest first.
        observed: a mask like `x`, or None if no cell is missing. Where it is False, `x` holds an arbitrary valid value.
        known: the component that the user's `labels` give each row, or -1.
        init_labels: at a start, the component that each row is given, or -1.
        init_subcomponents: likewise, where each component is a mixture.
        start: the position of the first row in the data.
        extent: for a whole window, which of its rows are real.

    Example:
        >>> lk.Batch.of(np.array([[1.0], [3.0]])).weights.tolist()
        [1.0, 1.0]
    """

    x: Float[Array, "n d"]
    weights: Float[Array, " n"]
    covariates: Float[Array, "n c"] | None = None
    extras: dict[str, Array] | None = None
    groups: Int[Array, " n"] | None = None
    lags: Float[Array, "n p d"] | None = None
    observed: Bool[Array, "n d"] | None = None
    known: Int[Array, " n"] | None = None
    init_labels: Int[Array, " n"] | None = None
    init_subcomponents: Int[Array, " n"] | None = None
    start: Int[Array, ""] | None = None
    extent: Extent | None = None

    @classmethod
    def of(cls, x: Any, weights: Any = None, **fields: Any) -> "Batch":
        """A batch of NumPy or JAX arrays. Whole numbers become floats, and the weights are 1 unless given."""
        x = x if x.dtype.kind == "f" else x * 1.0
        weights = np.ones(len(x), x.dtype) if weights is None else weights
        return cls(**{"x": x, "weights": weights, **fields})

    @classmethod
    def from_rows(cls, data: Dataset, rows: Any = slice(None)) -> "Batch":
        """A batch of NumPy arrays, for the methods that are not traced."""
        return cls.of(data.x[rows], data.weights[rows], **data.conditions.map(lambda values: values[rows])._asdict())

    def group_sums(self, values: Any) -> Array:
        """For each row, the sum of `values` over the rows of its group. Without groups, each row is alone."""
        if self.groups is None:
            return values
        return jax.ops.segment_sum(values, self.groups, len(self.x))[self.groups]

    def seen(self, values: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """`values`, with zeros in the missing cells."""
        return values if self.observed is None else jnp.where(self.observed, values, 0)

    def counts(self, resp: Float[Array, "k n"]) -> Float[Array, "k #d"]:  # noqa: F821
        """The sum of `resp` over the rows that have each column; one column for all if none is missing."""
        return (
            resp.sum(axis=1, keepdims=True) if self.observed is None else matmul(resp, self.observed.astype(resp.dtype))
        )

    def over_columns(self, terms: Float[Array, "k d"]) -> Float[Array, "k #n"]:  # noqa: F821
        """The sum of `terms` over the columns that each row has; one column for all rows if none is missing."""
        observed = self.observed
        return terms.sum(axis=1, keepdims=True) if observed is None else matmul(terms, observed.T.astype(terms.dtype))

    def key(self, seed: Any) -> Any:
        """A key that is this block's own, or None without a seed."""
        return (
            None if seed is None else jax.random.fold_in(jax.random.key(seed), 0 if self.start is None else self.start)
        )

    def weighted_sum(self, values: Float[Array, " n"]) -> Array:
        """The sum over the rows, in the widest float that JAX has enabled."""
        return jnp.sum(values.astype(float) * self.weights.astype(float))

    def column_means(self, values: Any, n_components: int) -> Any:
        """The weighted mean of each column of `values`, once for each component. NumPy arrays give a NumPy array."""
        means = (self.weights @ values / self.weights.sum())[None].astype(float)
        return namespace(values).repeat(means, n_components, axis=0)

    def of_columns(self, columns: Sequence[int] | None) -> "Batch":
        """The same rows with only some of the modelled columns, or with None all of them."""
        if columns is None:
            return self
        x, lags, observed = (v if v is None else v[..., np.array(columns)] for v in (self.x, self.lags, self.observed))
        return self._replace(x=x, lags=lags, observed=observed)

    def select(self, rows: Callable[[Any], Any]) -> "Batch":
        """The batch with `rows` applied to every array that has a value for each row."""
        return jax.tree.map(rows, self._replace(start=None, extent=None))
