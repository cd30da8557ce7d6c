"""Tables of mixed columns."""

import functools
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit._util.checks import listed
from latentkit.core import emission
from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.family import Family, as_family
from latentkit.core.module import Module, replace
from latentkit.core.parameters import Params, Stats
from latentkit.core.records import Context, Hints, Inputs, Moments
from latentkit.data.schema import Expected, Schema


class Independent(Composite, Family):
    """A family for each set of columns, with the sets independent within a component.

    Args:
        families: a dict of families. Each key is a column's name or position, or a tuple of them.

    Estimates:
        Those of each family, prefixed by its key, as in "age.means" or "height+weight.covariances".

    Example:
        >>> family = lk.Independent({("height", "weight"): lk.Gaussian(), "eyes": lk.Categorical()})
    """

    keys: tuple[tuple[str | int, ...], ...] = eqx.field(static=True)
    members: tuple[Family, ...]
    positions: tuple[tuple[int, ...], ...] = eqx.field(default=(), init=False, repr=False, static=True)

    def __init__(self, families: Mapping[Any, Any]) -> None:
        if not isinstance(families, Mapping) or not families:
            raise ValueError(
                f"Independent takes a dict of families by column, such as {{'age': ...}}; got {families!r}."
            )
        keys = [tuple(key) if isinstance(key, tuple | range) else (key,) for key in families]
        self.keys = tuple(tuple(int(c) if isinstance(c, numbers.Integral) else str(c) for c in key) for key in keys)
        self.members = tuple(map(as_family, families.values()))
        columns = [column for key in self.keys for column in key]
        if not all(self.keys) or len(set(columns)) < len(columns):
            raise ValueError(f"Each column needs exactly one family, but the keys are {listed(families)}.")

    @property
    def families(self) -> dict[Any, Family]:
        return {key[0] if len(key) == 1 else key: family for key, family in zip(self.keys, self.members, strict=True)}

    def __repr__(self) -> str:
        return f"Independent({self.families!r})"

    @property
    def measure(self) -> str | None:
        """If the families differ, this names the continuous columns. Likelihoods compare only if those are the same."""
        measures = {family.measure for family in self.members}
        if None in measures:
            return None
        if len(measures) == 1:
            return measures.pop()
        continuous = [key for key, family in zip(self.keys, self.members, strict=True) if family.measure != "discrete"]
        return f"continuous in {listed(sorted(str(column) for key in continuous for column in key))}"

    def children(self) -> dict[str, Child]:
        # Before it is prepared, only the number of each family's columns is known.
        positions = self.positions or [tuple(range(len(key))) for key in self.keys]
        names = ["+".join(map(str, key)) for key in self.keys]
        each = zip(names, self.members, positions, strict=True)
        return {name: Child(family, f"{name}.", columns=columns) for name, family, columns in each}

    def with_children(self, modules: Sequence[Module]) -> Self:
        return replace(self, members=tuple(modules))

    def split(self, params: tuple[Params, ...]) -> list[Params]:
        return list(params)

    def join(self, params: tuple[Params, ...], parts: Sequence[Params]) -> tuple[Params, ...]:
        return tuple(parts)

    def inputs(self) -> Inputs:
        def expected(schema: Schema) -> list[Expected]:
            found: dict[int, Expected] = {}
            for family, columns in zip(self.members, self._positions(schema), strict=True):
                found |= zip(columns, family.inputs().expected(schema.take(columns)), strict=True)
            return [found[column] for column in range(schema.n_columns)]

        columns = [column for key in self.keys for column in key]
        names = tuple(map(str, columns)) if all(isinstance(column, str) for column in columns) else None
        return super().inputs()._replace(values=expected, columns=names, n_columns=len(columns))

    def hints(self) -> Hints:
        """Smoothing widens a continuous component by the distance to the others, so a mixed table gets little."""
        hints = super().hints()
        return hints._replace(init_smoothing=hints.init_smoothing * (1 if self.measure == "discrete" else 1e-3))

    def prepare(self, context: Context) -> Self:
        return super(Independent, replace(self, positions=self._positions(context.schema))).prepare(context)

    def _positions(self, schema: Schema) -> tuple[tuple[int, ...], ...]:
        positions = tuple(tuple(map(schema.position, key)) for key in self.keys)
        counts = np.bincount(np.concatenate(positions), minlength=schema.n_columns)
        if len(wrong := np.flatnonzero(counts != 1).tolist()):
            raise ValueError(
                f"Independent has {counts[wrong[0]]} families for column {schema.name(wrong[0])}, and needs one."
            )
        return positions

    def _each(self, *values: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """Each family, with its columns and its own entry in each of `values`."""
        return zip(self.members, map(list, self.positions), *values, strict=True)

    def init(self, batch: Batch, n_components: int) -> tuple[Params, ...]:
        return tuple(family.init(batch.of_columns(columns), n_components) for family, columns in self._each())

    def log_prob(self, params: tuple[Params, ...], batch: Batch) -> Float[Array, "k n"]:
        parts = [emission.log_prob(family, own, batch.of_columns(at)) for family, at, own in self._each(params)]
        return functools.reduce(operator.add, parts)

    def statistics(self, params: tuple[Params, ...], batch: Batch, resp: Float[Array, "k n"]) -> tuple[Stats, ...]:
        each = self._each(params)
        return tuple(emission.statistics(family, own, batch.of_columns(at), resp) for family, at, own in each)

    def m_step(self, params: tuple[Params, ...], stats: tuple[Stats, ...]) -> tuple[Params, ...]:
        return tuple(family.m_step(own, sums) for family, _, own, sums in self._each(params, stats))

    def conditional_values(self, params: tuple[Params, ...], batch: Batch, key: PRNGKeyArray | None) -> tuple[Any, ...]:
        keys = [None] * len(params) if key is None else list(jax.random.split(key, len(params)))
        each = self._each(params, keys)
        return tuple(family.conditional_values(own, batch.of_columns(at), own_key) for family, at, own, own_key in each)

    def impute(
        self, params: tuple[Params, ...], values: Any, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        each = self._each(params, values)
        return self._in_order([family.impute(own, part, resp, rng) for family, _, own, part in each])

    def _in_order(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The families' arrays, joined on the last axis in column order. One with a value per symbol stays together."""
        places = [at if len(at) == part.shape[-1] else at[:1] * part.shape[-1] for _, at, part in self._each(parts)]
        shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        joined = np.concatenate([np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], axis=-1)
        return joined[..., np.argsort(np.concatenate(places), kind="stable")]

    def conditional_params(self, params: tuple[Params, ...], batch: Batch) -> tuple[Any, ...]:
        return tuple(
            family.conditional_params(own, batch.of_columns(columns)) for family, columns, own in self._each(params)
        )

    def moments(self, params: tuple[Params, ...], conditions: Any) -> Moments | None:
        each = self._each(params, conditions or [None] * len(params))
        parts = [part for family, _, own, given in each if (part := family.moments(own, given)) is not None]
        return Moments(*map(self._in_order, zip(*parts, strict=True))) if len(parts) == len(params) else None

    def sample_given(
        self, params: tuple[Params, ...], rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        return self._in_order(
            [
                family.sample_given(own, rng, labels, given, None if history is None else history[:, columns])
                for family, columns, own, given in self._each(params, conditions or [None] * len(params))
            ]
        )
