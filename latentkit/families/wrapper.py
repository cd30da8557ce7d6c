"""What every part that is built on one family leaves to that family."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit.data.schema import Expected, Schema
from latentkit.data.summary import Summary
from latentkit.engine.contract import Estimates, Family, Params, Part, replace


def _delegated(name: str) -> Any:
    return property(lambda self: getattr(self.family, name))


class Wrapper(Part):
    family: eqx.AbstractVar[Family]
    measure, euclidean = _delegated("measure"), _delegated("euclidean")
    blur, n_parts = _delegated("blur"), _delegated("n_parts")

    def chosen_columns(self) -> list[str] | None:
        return self.family.chosen_columns()

    def expects(self, schema: Schema, estimates: Mapping[str, Any] | None = None) -> list[Expected]:
        return self.family.expects(schema, estimates)

    def bind(self, schema: Schema) -> Self:
        return replace(self, family=self.family.bind(schema))

    def prepare(self, summary: Summary) -> Self:
        return replace(self, family=self.family.prepare(summary))

    def shared(self) -> Self:
        return replace(self, family=self.family.shared())

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        return self.family.coordinates(x)

    def n_columns(self, estimates: Mapping[str, Any]) -> int | None:
        return self.family.n_columns(estimates)

    def column_axes(self) -> dict[str, tuple[int, ...]]:
        return self.family.column_axes()

    def axis_labels(self, estimates: Estimates, names: Sequence[str]) -> dict[str, dict[int, np.ndarray]]:
        return self.family.axis_labels(estimates, names)


def weighted_scales(family: Family, params: Params, roots: Float[Array, " k"]) -> Params:
    """A component's parameters matter by the square root of its share of the rows, as in the Fisher information."""
    return jax.tree.map(lambda leaf: leaf * jnp.expand_dims(roots, range(1, leaf.ndim)), family.scales(params))
