"""Pytrees in the forms that compiled calls handle fastest."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from latentkit.core.numerics import AnyArray


def leaves_by_path(tree: Any, root: str) -> dict[str, np.ndarray]:
    return {root + jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """Converts between a pytree of arrays and one vector. It works on NumPy and on JAX arrays."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, tree: Any) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves), tuple(leaf.dtype for leaf in leaves))

    def __reduce__(self) -> tuple[Any, ...]:
        """The structure of a module does not survive pickling, but a tree of that structure does."""
        return Layout.of, (jax.tree.unflatten(self.structure, map(jax.ShapeDtypeStruct, self.shapes, self.dtypes)),)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def ravel(self, tree: Any, xp: ModuleType, source: str = "A method") -> AnyArray:
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(xp.shape(leaf) for leaf in leaves)
        if (structure, shapes) != (self.structure, self.shapes):
            old, new = (jax.tree.unflatten(*pair) for pair in ((self.structure, self.shapes), (structure, shapes)))
            raise ValueError(f"{source} changed the parameters' shapes from {old} to {new}. Return what init returns.")
        return xp.concatenate([xp.asarray(leaf, dtype=float).ravel() for leaf in leaves])

    def unravel(self, vector: AnyArray) -> Any:
        leaves, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            leaves.append(vector[start : start + math.prod(shape)].reshape(shape).astype(dtype))
            start += math.prod(shape)
        return jax.tree.unflatten(self.structure, leaves)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Skeleton:
    structure: Any
    constants: tuple[tuple[type, Any] | None, ...]  # None marks an array; the type tells 1 from 1.0


class Packed(NamedTuple):
    """Any pytree as an argument of `jax.jit`: its arrays are traced and all else is static. Flattened only once."""

    arrays: list[Any]
    skeleton: _Skeleton

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        constants = tuple(None if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        return cls([leaf for leaf in leaves if eqx.is_array(leaf)], _Skeleton(structure, constants))

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed.of, (self.unpack(),)

    def unpack(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if constant is None else constant[1] for constant in self.skeleton.constants]
        return jax.tree.unflatten(self.skeleton.structure, leaves)
