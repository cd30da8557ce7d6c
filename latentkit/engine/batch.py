"""The rows that a model's methods see."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int


class Batch(NamedTuple):
    """A block of rows. Padding is a real row at weight zero, so every sum must use `weights`.

    `labels` holds a known component a row, with -1 for unknown, and `start` is the position of the first row in the
    data. The fields after those are None for a model of independent, unconditioned rows.
    """

    x: Float[Array, "n d"]
    weights: Float[Array, " n"]
    labels: Int[Array, " n"] | None = None
    start: Int[Array, ""] | None = None
    covariates: Float[Array, "n c"] | None = None
    extras: dict[str, Array] | None = None
    groups: Int[Array, " n"] | None = None

    @classmethod
    def of(cls, x: Any, weights: Any = None, labels: Any = None) -> "Batch":
        """A batch of NumPy or JAX arrays. The weights are 1 unless given."""
        return cls._make((x, np.ones(len(x), x.dtype) if weights is None else weights, labels, None, None, None, None))
