"""The rows that a model's methods see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from latentkit.data.dataset import Dataset

SHORT = 2**13  # rows of sequences that count as small data
MANY = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Extent:
    """The rows of a window that are real. A chain reads no others, so that its cost does not depend on the window."""

    first: Any
    stop: Any
    many: bool = jax.tree.static(default=False)  # whether no sequence holds more than 1 / MANY of those rows
    unweighted: bool = jax.tree.static(default=False)  # whether every weight is 1


class Batch(NamedTuple):
    """A block of rows. Padding is a real row at weight zero, so every sum must use `weights`.

    The rows of a group are together and in order. `groups` gives each row the position of its group's first row.
    """

    x: Float[Array, "n d"]
    weights: Float[Array, " n"]
    labels: Int[Array, " n"] | None = None  # a known component a row, with -1 for unknown
    start: Int[Array, ""] | None = None  # the position of the first row in the data
    covariates: Float[Array, "n c"] | None = None
    extras: dict[str, Array] | None = None
    groups: Int[Array, " n"] | None = None
    lags: Float[Array, "n p d"] | None = None  # the rows before this one, latest first
    parts: Int[Array, " n"] | None = None  # at a start, a part of that component, where components are mixtures
    extent: Extent | None = None

    @classmethod
    def of(cls, x: Any, weights: Any = None, **fields: Any) -> "Batch":
        """A batch of NumPy or JAX arrays. Whole numbers become floats, and the weights are 1 unless given."""
        x = x if x.dtype.kind == "f" else x * 1.0
        weights = np.ones(len(x), x.dtype) if weights is None else weights
        return cls(**{"x": x, "weights": weights, **fields})

    @classmethod
    def from_rows(cls, data: Dataset, rows: Any = slice(None)) -> "Batch":
        """Of NumPy arrays, for the methods that are not traced."""
        return cls.of(data.x[rows], data.weights[rows], **data.conditions.map(lambda values: values[rows])._asdict())

    def group_sums(self, values: Any) -> Array:
        """For each row, the sum of `values` over the rows of its group. Without groups, each row is alone."""
        if self.groups is None:
            return values
        return jax.ops.segment_sum(values, self.groups, len(self.x))[self.groups]

    def select(self, rows: Callable[[Any], Any]) -> "Batch":
        """The batch with `rows` applied to every array that has a value a row."""
        return jax.tree.map(rows, self._replace(start=None, extent=None))
