"""The rows that a model's methods see."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class Batch(NamedTuple):
    """A block of rows. Padding is a real row at weight zero, so every sum must use `weights`.

    `labels` holds a known component a row, with -1 for unknown. The fields after it are None for a model of
    independent, unconditioned rows.
    """

    x: Float[Array, "n d"]
    weights: Float[Array, " n"]
    labels: Int[Array, " n"] | None = None
    covariates: Float[Array, "n c"] | None = None
    extras: dict[str, Array] | None = None
    groups: Int[Array, " n"] | None = None
