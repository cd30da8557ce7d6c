"""Looping over a window in blocks that fit the cache and that split no group."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from latentkit._compile.hoist import hoist
from latentkit.core.batch import Batch
from latentkit.core.numerics import take
from latentkit.execution.windows import Window


def sum_blocks(function: Callable[[Batch], Any], window: Window) -> Any:
    """The sum of `function` over the window's blocks, in float64."""
    if window.block.rows is None:
        return function(window.batch)
    per_block, shapes = hoist(function, _block(window, 0))

    def add(index: jax.Array, total: Any) -> Any:
        return jax.tree.map(lambda old, new: old + new.astype(old.dtype), total, per_block(_block(window, index)))

    return lax.fori_loop(0, _count(window), add, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes))


def map_blocks(function: Callable[[Batch], Any], window: Window) -> Any:
    """`function`'s values for each row of the window. Those outside its extent mean nothing."""
    if (rows := window.block.rows) is None:
        return function(window.batch)
    per_block, shapes = hoist(function, _block(window, 0))

    def write(index: jax.Array, out: Any) -> Any:
        def place(old: jax.Array, new: jax.Array) -> jax.Array:  # the next block overwrites this one's padding
            start = index * rows if window.edges is None else window.edges[index]
            return lax.dynamic_update_slice_in_dim(old, new, start, 0, allow_negative_indices=False)

        return jax.tree.map(place, out, per_block(_block(window, index)))

    size = len(window.batch.x) + (0 if window.edges is None else rows)
    empty = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.fori_loop(0, _count(window), write, empty)


def _count(window: Window) -> jax.Array:
    if window.edges is not None:
        return jnp.sum(window.edges < window.extent.stop, dtype=np.int32)
    assert window.block.rows is not None
    return lax.div(window.extent.stop + (window.block.rows - 1), np.int32(window.block.rows))


def _block(window: Window, index: int | jax.Array) -> Batch:
    rows, origin = window.block.rows, window.batch.start
    assert rows is not None and origin is not None
    positions = lax.iota(np.int32, rows)
    if window.edges is None:
        start, stop = index * rows, window.extent.stop
        batch = window.batch.select(lambda a: lax.dynamic_slice_in_dim(a, start, rows, allow_negative_indices=False))
    else:
        start, stop = window.edges[index], window.edges[index + 1]
        batch = window.batch.select(lambda a: take(a, jnp.minimum(start + positions, stop - 1)))
        # Each row of padding is a group of its own.
        groups = jnp.where(start + positions < stop, batch.groups - (origin.astype(np.int32) + start), positions)
        batch = batch._replace(groups=groups)
    weights = jnp.where(start + positions < stop, batch.weights, 0)
    return batch._replace(weights=weights, start=origin + jnp.asarray(start, np.uint32))
