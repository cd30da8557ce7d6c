"""The layout of a batch's sequences as lanes: stretches of rows that advance in step, which is what vectorises."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from latentkit.core.batch import SHORT, Batch, Extent
from latentkit.core.numerics import AnyArray, take
from latentkit.latent.markov.arithmetic import FEW, Arithmetic


class LanePlan(NamedTuple):
    lanes: int = 1
    steps: int = 256  # in a slice
    cut: bool = False  # whether a lane may begin inside a sequence

    @classmethod
    def of(cls, batch: Batch, k: int, arithmetic: Arithmetic) -> "LanePlan":
        """Lanes hold whole sequences if there are many. Otherwise they cut the sequences, or there is just one lane."""
        if k > FEW and batch.extent and batch.extent.lanes and k <= arithmetic.max_states_in_lanes:
            return cls(batch.extent.lanes, 32 if k <= 32 else 8)
        if k > arithmetic.max_states_to_cut:
            return cls(1, 256 if k <= 64 else 64)
        if len(batch.x) < 2 * SHORT:
            return cls(16, 8, True)
        return cls(128 if k <= FEW else 64, 32, True)


class Slice(NamedTuple):
    """Some steps of every lane, flattened with the step as the outer axis."""

    batch: Batch
    previous: Batch  # the row before each; any real row where there is none
    rows: Int[Array, " n"]  # positions in the whole batch; past its end for padding
    first: Bool[Array, "t l"]  # whether a sequence begins here. Padding is sequences of one row, at weight zero


class Lanes:
    def __init__(self, batch: Batch, plan: LanePlan) -> None:
        self.batch = batch
        self.count, self.steps, self.cut = plan
        size = len(batch.x)
        self.extent = extent = batch.extent or Extent(0, size)
        self.first, self.stop = extent.first, extent.stop
        n, lanes = self.stop - self.first, np.arange(self.count, dtype=np.int32)
        if self.cut or self.count == 1:
            self.max_slices, self.n_slices = (-(-rows // (self.count * self.steps)) for rows in (size, n))
            if size >= 2 * SHORT:  # lanes that lie a power of two apart would evict each other from the cache
                self.max_slices, self.n_slices = self.max_slices | 1, self.n_slices | 1
            self.starts = self.first + lanes * (self.n_slices * self.steps)
            self.stops = jnp.full(self.count, self.stop, np.int32)
        else:
            assert batch.groups is not None and batch.start is not None
            targets = self.first + lanes * (n // self.count)
            self.starts = take(batch.groups, targets) - batch.start.astype(np.int32)
            self.stops = jnp.append(self.starts[1:], self.stop)
            self.max_slices = 2 * size // (self.count * self.steps) + 6
            self.n_slices = -(-(self.stops - self.starts).max() // self.steps)

    def slice(self, index: AnyArray) -> Slice:
        rows = self.starts[None] + (index * self.steps + np.arange(-1, self.steps, dtype=np.int32))[:, None]
        real = rows[1:] < self.stops[None]
        safe = jnp.clip(rows, self.first, self.stop - 1)
        first = ~real | (rows[1:] == self.first)
        if self.batch.groups is not None:
            groups = take(self.batch.groups, safe)
            first = first | (groups[1:] != groups[:-1])
        whole = self.batch._replace(groups=None)
        batch, previous = (whole.select(partial(take, rows=each.ravel())) for each in (safe[1:], safe[:-1]))
        weights = jnp.where(real.ravel(), jnp.ones_like(batch.weights) if self.extent.unweighted else batch.weights, 0)
        return Slice(batch._replace(weights=weights), previous, jnp.where(real, rows[1:], len(whole.x)).ravel(), first)

    def loop(self, body: Any, carry: Any) -> Any:
        """Loop over the slices. Without an extent their number is fixed, so that the loop can be differentiated."""
        return lax.fori_loop(0, self.n_slices, lambda index, carry: body(jnp.int32(index), carry), carry)
