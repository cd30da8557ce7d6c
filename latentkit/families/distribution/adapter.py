"""A distribution for one row and one component, mapped over all of them."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit._compile.rewriting import with_short_sums_written_out
from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit.core.batch import Batch
from latentkit.core.family import Family
from latentkit.core.module import title
from latentkit.core.numerics import NEVER
from latentkit.core.parameters import Params
from latentkit.core.records import Collapse, Hints, Inputs, Moments
from latentkit.data.summary import SAMPLE, Summary

MAX_PROBED_COLUMNS = 256  # with more columns than this, the search for spikes is skipped


class Adapter(Family):
    """The family that applies a `Distribution` to all rows and components."""

    distribution: Any  # a `Distribution`

    def __repr__(self) -> str:
        return repr(self.distribution)

    @property
    def __wrapped__(self) -> Any:
        return self.distribution

    @property
    def measure(self) -> str | None:
        return self.distribution.measure

    def inputs(self) -> Inputs:
        return Inputs()

    def hints(self) -> Hints:
        return Hints(init_smoothing=1e-6)

    @abstractmethod
    def values(self, params: Params, xp: Any) -> Params:
        """One component's parameters, as the distribution takes them."""

    def rows_log_prob(self, params: Params, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        log_prob = jax.vmap(partial(with_short_sums_written_out, self.distribution.log_prob), (None, 1))(
            self.values(params, jnp), jnp.asarray(x).T
        )
        if log_prob.size != len(x):
            raise ValueError(
                f"{title(self)}.log_prob must give one number for a row, got shape {log_prob.shape[1:]}. Sum it."
            )
        return log_prob.reshape(len(x))

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, "k n"]:
        return jnp.maximum(jax.vmap(self.rows_log_prob, (0, None))(params, batch.x), NEVER).astype(
            jnp.result_type(batch.x)
        )

    def each(self, params: Params) -> list[Params]:
        """The parameters of each component, as the distribution takes them."""
        count = len(jax.tree.leaves(params)[0])
        return [self.values(jax.tree.map(lambda leaf, k=k: leaf[k], params), np) for k in range(count)]

    def collapse(self, params: Params, mass: np.ndarray, summary: Summary) -> Collapse | None:
        """A component needs more rows than it has parameters per column, or it can usually fit them exactly."""
        least = math.ceil((self.n_params(params) or 0) / len(mass) / summary.n_columns) + 1
        k = int(mass.argmin())
        if mass[k] < least - 0.1:
            return Collapse(k, f"holds {mass[k]:.1f} rows and needs at least {least}")
        if self.measure == "discrete" or len(mass) == 1 or summary.n_columns > MAX_PROBED_COLUMNS:
            return None
        spikes = self.on_rows(Adapter._spikes, Batch.of(summary.sample), params, summary.gaps)
        if spikes.any():
            k = int(spikes.any(axis=1).argmax())
            columns = summary.names(np.flatnonzero(spikes[k]))
            return Collapse(k, f"sits on tied values: it is thinner than the rounding of {columns}")
        return None

    def _spikes(self, x: Float[Array, "n d"], params: Params, gaps: Float[Array, " d"]) -> Array:
        """Whether the density falls steeply on both sides of its highest row, as components by columns.

        Half a gap away, the log density of a normal with the variance of the rounding has fallen by 1.5. A log
        probability that stays under 1 and falls at once, as that of a count does, is not taken for a density.
        """

        def one(own: Params) -> Array:
            log_prob = jnp.nan_to_num(self.rows_log_prob(own, x), nan=NEVER)
            steps = np.array([-0.5, 0.5, -1e-12, 1e-12])[:, None, None] * jnp.diag(gaps)[None]
            steps = jnp.sign(steps) * jnp.maximum(jnp.abs(steps), 4e-16 * jnp.abs(x[log_prob.argmax()])[None, None])
            near = self.rows_log_prob(own, x[log_prob.argmax()][None] + steps.reshape(-1, len(gaps)))
            falls = log_prob.max() - jnp.nan_to_num(near, nan=NEVER).reshape(2, 2, -1).max(axis=1)
            return (falls[0] > 1.5) & ((falls[1] < jnp.minimum(falls[0] / 100, 1)) | (log_prob.max() > 1))

        return jax.vmap(one)(params)

    def sample(self, params: Params, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        each = self.each(params)
        rows = [np.ravel(self.distribution.sample(each[label], rng)) for label in labels.tolist() or [0]]
        return np.array(rows, float)[: len(labels)]

    def moments(self, params: Params, conditions: Any) -> Moments | None:
        pairs = [pair for each in self.each(params) if (pair := self.distribution.moments(each)) is not None]
        if not pairs:
            return None
        stacked = np.array([np.broadcast_arrays(*map(np.ravel, pair)) for pair in pairs], float)
        return Moments(*stacked.swapaxes(0, 1))

    def on_rows(self, method: Callable[..., Any], batch: Batch, *arguments: Any) -> Any:
        """Call `method(self, x, *arguments)`. NumPy rows are repeated up to one size, so that it compiles once."""
        if not isinstance(batch.x, np.ndarray):
            return method(self, batch.x, *arguments)
        rows = batch.x[np.arange(SAMPLE) % len(batch.x)].astype(float)
        return jax.tree.map(np.asarray, compiled(_call, True)(Packed.of((method, self)), rows, *arguments))


def _call(packed: Packed, *arguments: Any) -> Any:
    method, family = packed.unpack()
    return method(family, *arguments)


def copies(params: Params, count: int) -> Params:
    return jax.tree.map(lambda leaf: leaf[None].repeat(count, axis=0), params)
