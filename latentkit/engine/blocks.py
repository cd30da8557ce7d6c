"""The one way over the data: windows for the threads, and within a window, blocks that fit the cache.

A window has the same shape whatever the number of rows, and the count of real rows is a traced value. So a new row
count compiles nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from latentkit.data.dataset import MAX_BLOCK, Dataset, allocate, span
from latentkit.engine.batch import Batch
from latentkit.engine.hoist import hoist
from latentkit.engine.runtime import N_THREADS

THREADED_SECONDS = 8e-4  # below this, handing a pass to threads costs more than it saves


@jax.tree_util.register_static
@dataclass(frozen=True)
class Block:
    rows: int


class Window(NamedTuple):
    batch: Batch
    start: Any  # its position in the data
    n: Any  # its real rows, which come first
    block: Block


class Cost(NamedTuple):
    """The work in a pass, judged from the model's size alone, so that no decision depends on a clock."""

    n_values: int  # in the parameters
    n_components: int

    def seconds(self, n_rows: int) -> float:
        """Roughly, on one core."""
        return n_rows * (4 + 1.2 * self.n_components + 0.03 * self.n_values) * 1e-9

    def block(self, n_columns: int, small: bool) -> Block:
        """Rows whose working arrays fill about half a megabyte. Small data takes short blocks, to pad less."""
        width = self.n_values / self.n_components / 2 + 2 * self.n_components
        rows = 2 ** int(math.log2(max(1, 2**16 / width)))
        # Products with d x d matrices need long blocks; without them, very wide rows do better in short ones.
        least = 32 if n_columns > 256 and width < 4 * n_columns else 256
        return Block(256 if small else min(max(rows, least), MAX_BLOCK))


def windows(
    data: Dataset, block: Block, cost: Cost, labels: np.ndarray | None = None, most_rows: int | None = None
) -> list[Window]:
    """Views of the data that hold equal numbers of blocks: one if the work is slight, else some for each thread."""
    size = min(span(data.x.shape[1]), most_rows or math.inf)
    n_blocks = -(-data.n // block.rows)
    count = -(-n_blocks // (int(size) // block.rows))
    if count > 1 or cost.seconds(data.n) > THREADED_SECONDS:
        count = min(-(-count // N_THREADS) * N_THREADS, n_blocks)
    edges = [i * n_blocks // count * block.rows for i in range(count)] + [data.n]
    result = []
    for start, stop in itertools.pairwise(edges):
        rows = slice(start, start + int(size))
        weights = _ones(int(size), data.x.dtype) if data.weights_buffer is None else data.weights_buffer[rows]
        batch = Batch.of(data.x_buffer[rows], weights, None if labels is None else labels[rows])
        result.append(Window(batch, np.uint32(start), np.int32(stop - start), block))
    if jax.default_backend() == "cpu":  # where a call reads NumPy's memory in place
        return result
    with jax.enable_x64(True):
        return jax.device_put(result)


@functools.lru_cache(maxsize=16)
def _ones(size: int, dtype: np.dtype) -> np.ndarray:
    ones = allocate((size,), dtype, size)[:size]
    ones[:] = 1
    return ones


def sum_blocks(function: Callable[[Batch], Any], window: Window) -> Any:
    """The sum of `function` over the window's blocks, in float64."""
    per_block, shapes, uses_weights = hoist(function, _take(window, 0))
    if not uses_weights:
        raise ValueError(
            "The model's e_step never uses batch.weights. Blocks are padded with rows of weight zero, "
            "so every sum over rows must be weighted."
        )

    def add(index: Any, total: Any) -> Any:
        return jax.tree.map(lambda old, new: old + new.astype(old.dtype), total, per_block(_take(window, index)))

    return lax.fori_loop(0, _count(window), add, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes))


def map_blocks(function: Callable[[Batch], Any], window: Window) -> Any:
    """`function`'s values for each row of the window. Those past its real rows mean nothing."""
    per_block, shapes, _ = hoist(function, _take(window, 0))

    def write(index: Any, out: Any) -> Any:
        def place(old: Any, new: Any) -> Any:
            return lax.dynamic_update_slice_in_dim(old, new, index * window.block.rows, 0, allow_negative_indices=False)

        return jax.tree.map(place, out, per_block(_take(window, index)))

    empty = jax.tree.map(lambda leaf: jnp.zeros((len(window.batch.x), *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.fori_loop(0, _count(window), write, empty)


def _count(window: Window) -> Any:
    return lax.div(window.n + (window.block.rows - 1), np.int32(window.block.rows))


def _take(window: Window, index: Any) -> Batch:
    rows = window.block.rows
    start = index * rows
    batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, rows, allow_negative_indices=False), window.batch)
    weights = jnp.where(start + lax.iota(np.int32, rows) < window.n, batch.weights, 0)
    return batch._replace(weights=weights, start=window.start + jnp.asarray(start, np.uint32))
