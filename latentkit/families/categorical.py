"""Labels: numbers or text with no order."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit._util.checks import listed
from latentkit.core import simplex
from latentkit.core.batch import Batch
from latentkit.core.constraints import Simplex
from latentkit.core.family import Family
from latentkit.core.fixed import share_remainder
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, divide, log, matmul, root, take
from latentkit.core.parameters import COMPONENT, Axis, Estimates, Over, Param
from latentkit.core.records import Context, Hints, Inputs, Moments
from latentkit.core.rules import add_by_label
from latentkit.data.schema import Alphabet, Expected, Labels, Schema, as_alphabet

Roots = Float[Array, "k s"]  # the square roots of the probabilities of the symbols, one column after another
MAX_INDICATORS = 24  # up to this many symbols per column, a product with indicators is faster than a look-up


class Categorical(Family):
    """Independent columns of labels. In a mixture, that is latent class analysis.

    Args:
        alphabet: the symbols, in order. Give one sequence for all columns, or a dict of sequences by column name or
            position. By default, a column's alphabet is its distinct values, sorted.

    Estimates:
        probabilities: components by columns by symbols, padded with zeros. With one column, components by symbols.

    Example:
        >>> model = lk.Mixture(lk.Categorical(alphabet=["no", "perhaps", "yes"]), 3)
    """

    declared: Alphabet | None = eqx.field(static=True)  # for all columns
    by_column: tuple[tuple[Any, Alphabet], ...] = eqx.field(static=True)
    alphabets: tuple[Alphabet, ...] = eqx.field(default=(), init=False, repr=False, static=True)
    sizes: tuple[int, ...] = eqx.field(default=(), init=False, repr=False, static=True)
    measure, missing_cells = "discrete", True

    def __init__(self, alphabet: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None) -> None:
        if isinstance(alphabet, set | frozenset) or not isinstance(alphabet, Iterable | None):
            raise ValueError(f"alphabet must list the symbols in order, such as range(4) or 'ACGT'; got {alphabet!r}.")
        keyed = alphabet if isinstance(alphabet, Mapping) else {}
        self.by_column = tuple((column, as_alphabet(symbols)) for column, symbols in keyed.items())
        self.declared = None if alphabet is None or alphabet is keyed else as_alphabet(alphabet)

    @property
    def alphabet(self) -> Alphabet | dict[Any, Alphabet] | None:
        return dict(self.by_column) if self.by_column else self.declared

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def parameters(self) -> dict[str, Param]:
        levels, constraint = Axis(Over.LEVELS), Simplex()
        if self.sizes:
            symbols = np.full((len(self.sizes), max(self.sizes)), None, object)
            symbols[self._columns, self._codes] = np.array([s for each in self.alphabets for s in each], object)
            levels = Axis(Over.LEVELS, max(self.sizes), symbols)
            constraint = Simplex(np.arange(max(self.sizes)) < np.array(self.sizes)[:, None])
        axes = COMPONENT, Axis(Over.COLUMNS, optional=True), levels
        return {"probabilities": Param(axes, constraint, fixable=True)}

    def inputs(self) -> Inputs:
        def expected(schema: Schema) -> list[Expected]:
            declared = {schema.position(column): symbols for column, symbols in self.by_column}
            return [Labels(declared.get(j, self.declared)) for j in range(schema.n_columns)]

        return Inputs(expected)

    def hints(self) -> Hints:
        return Hints(
            self._coordinates,
            init_smoothing=0.1,
            sort_key=lambda roots: -np.abs(roots),  # the component that favours the first symbol comes first
            standardised=lambda roots: 2 * np.abs(roots),
            n_outcomes=math.prod(self.sizes),
        )

    def prepare(self, context: Context) -> Self:
        alphabets = context.schema.alphabets
        return replace(self, alphabets=alphabets, sizes=tuple(len(each or ()) for each in alphabets))

    def _flat(self, padded: AnyArray) -> AnyArray:
        """From the shape of the estimate to that of the parameters, which have one column's symbols after another's."""
        return padded.reshape(len(padded), len(self.sizes), -1)[:, self._columns, self._codes]

    @property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes[:-1]], dtype=np.int32)

    @property
    def _columns(self) -> np.ndarray:
        """The column of each symbol."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    @property
    def _codes(self) -> np.ndarray:
        """Each symbol's position in its alphabet."""
        return np.arange(sum(self.sizes)) - self._offsets[self._columns]

    def _coordinates(self, batch: Batch) -> np.ndarray:
        """The rows as indicators of their symbols. In a long alphabet, each symbol is a fixed random point instead."""
        rng = np.random.default_rng(0)
        points = (np.eye(m) if m <= MAX_INDICATORS else rng.standard_normal((m, MAX_INDICATORS)) for m in self.sizes)
        return np.hstack([table[codes] for table, codes in zip(points, batch.x.T.astype(int), strict=True)])

    def init(self, batch: Batch, n_components: int) -> Roots:
        return np.tile(np.repeat(self.sizes, self.sizes) ** -0.5, (n_components, 1))  # pyright: ignore[reportReturnType]

    def _indicators(self, batch: Batch) -> Float[Array, "s n"] | None:
        if sum(self.sizes) > MAX_INDICATORS * len(self.sizes):
            return None
        x = jnp.asarray(batch.x) if batch.observed is None else jnp.where(batch.observed, batch.x, -1)
        return (take(x.T, self._columns) == self._codes.astype(x.dtype)[:, None]).astype(x.dtype)

    def _symbols(self, batch: Batch) -> Array:
        """Each cell's position among the symbols of all columns. A missing cell gets the position after the last."""
        symbols = jnp.asarray(batch.x).astype(np.int32) + self._offsets[None]
        return symbols if batch.observed is None else jnp.where(batch.observed, symbols, sum(self.sizes))

    def _totals(self, values: Array) -> Array:
        """For each symbol, the sum over its column's symbols."""
        return (
            jnp.zeros((len(values), len(self.sizes)), values.dtype).at[:, self._columns].add(values)[:, self._columns]
        )

    def log_prob(self, params: Roots, batch: Batch) -> Float[Array, "k n"]:
        squares = jnp.asarray(params, float) ** 2
        logs = log(squares / self._totals(squares)).astype(jnp.result_type(batch.x))
        if (indicators := self._indicators(batch)) is not None:
            return matmul(logs, indicators)
        return take(jnp.pad(logs.T, ((0, 1), (0, 0))), self._symbols(batch)).sum(axis=1).T

    def statistics(self, params: Roots, batch: Batch, resp: Float[Array, "k n"]) -> Float[Array, "s k"]:
        if (indicators := self._indicators(batch)) is not None:
            return matmul(indicators, resp.T)
        symbols = self._symbols(batch).T.ravel()
        shares = jnp.tile(resp.T, (len(self.sizes), 1))
        sums = jnp.zeros((params.shape[1] + 1, len(resp)), resp.dtype)
        return add_by_label(sums, shares, jnp.ones_like(shares[:, 0]), symbols)[:-1]

    def m_step(self, params: Roots, stats: Float[Array, "s k"]) -> Roots:
        """p[k, s] is symbol s's share of the responsibilities of component k, within its column."""
        return self.impose(root(divide(stats.T, self._totals(stats.T), params**2)))

    def impose(self, params: Roots) -> Roots:
        fixed = self.fixed.get("probabilities")
        return params if fixed is None else root(share_remainder(params**2, self._flat(fixed), self._totals))

    def impute(self, params: np.ndarray, values: Any, resp: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        if rng is not None:
            return super().impute(params, values, resp, rng)
        return np.stack(
            [(resp @ roots**2).argmax(axis=1) for roots in np.split(params, self._offsets[1:], axis=1)], axis=1
        )

    def moments(self, params: np.ndarray, conditions: Any) -> Moments:
        """The mean and the variance of each symbol's indicator."""
        return Moments(params**2, params**2 * (1 - params**2))

    def sample(self, params: np.ndarray, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        x = np.empty((len(labels), len(self.sizes)))
        for k in np.unique(labels):
            rows = np.flatnonzero(labels == k)
            for j, roots in enumerate(np.split(params[k], self._offsets[1:])):
                x[rows, j] = rng.choice(len(roots), len(rows), p=simplex.probabilities(roots))
        return x

    def estimates(self, params: np.ndarray) -> Estimates:
        roots = np.zeros((len(params), len(self.sizes), max(self.sizes)))
        roots[:, self._columns, self._codes] = params
        return {"probabilities": simplex.probabilities(roots[:, 0] if len(self.sizes) == 1 else roots)}

    def from_estimates(self, estimates: Estimates, like: np.ndarray) -> np.ndarray:
        roots = simplex.roots_of(estimates["probabilities"])
        if np.count_nonzero(kept := self._flat(roots)) < np.count_nonzero(roots):
            raise ValueError(
                f"The probabilities must be 0 past each alphabet's end; the sizes are {listed(self.sizes)}."
            )
        return kept
