"""A fast path for per-row results on a plain array of independent rows. It skips the full reader and its copy.

The result is None if any row is not valid. The caller then uses the full reader, which says what is wrong.
"""

import threading
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit._util.threads import N_THREADS, parallel_map
from latentkit.core.batch import Batch, Extent
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Params
from latentkit.data.buffers import allocate, span
from latentkit.execution import rows
from latentkit.execution.windows import Block, Cost, Window, between_blocks, pad_blocks

TINY_BLOCK, SMALL_BLOCK = 4, 128  # a few rows are padded to one of these sizes, and taken as a single block
Check = Callable[[np.ndarray], bool]


def _map_array(
    function: Packed, params: Params, x: AnyArray, n: AnyArray = None, block: Block | None = None
) -> AnyArray:
    """The window is made here, since each further argument of a compiled call costs as much as hundreds of rows."""
    row_function, model = function.unpack()
    batch = Batch(x, jnp.ones(len(x), x.dtype))
    if block is None:
        return row_function(model, params, batch)
    window = Window(batch._replace(start=np.uint32(0), extent=Extent(np.int32(0), n)), block)
    return rows.map_window(function, params, window)


def map_array(
    function: Packed, params: Params, x: np.ndarray, dtype: DTypeLike, cost: Cost, is_valid: Check
) -> np.ndarray | None:
    n, d = x.shape
    if n > SMALL_BLOCK:
        return _in_pieces(function, params, x, dtype, cost, is_valid)
    block = np.empty((SMALL_BLOCK if n > TINY_BLOCK else TINY_BLOCK, d), dtype)
    block[:n], block[n:] = x, x[-1]
    if not is_valid(block):
        return None
    values = np.asarray(compiled(_map_array, True)(function, params, block))[:n]
    return values.astype(rows.widened(values.dtype))


def _in_pieces(
    function: Packed, params: Params, x: np.ndarray, dtype: DTypeLike, cost: Cost, is_valid: Check
) -> np.ndarray | None:
    """Each thread copies piece after piece into one buffer, which stays in the cache."""
    n, d = x.shape
    out = rows.Gathered(n)
    failed = threading.Event()
    size = min(span(d), cost.max_output_rows)
    step = cost.block_rows(d, small=True)
    edges = between_blocks(n, step, size, cost)
    block = Block(step, True)

    def share(first: int) -> None:
        buffer = allocate((size, d), dtype, 0)
        for start, stop in zip(edges[first::N_THREADS], edges[first + 1 :: N_THREADS], strict=False):
            count = stop - start
            buffer[:count] = x[start:stop]
            pad_blocks(Batch(buffer, None), count, step)  # pyright: ignore[reportArgumentType]
            if failed.is_set() or not is_valid(buffer[:count]):
                return failed.set()
            found = compiled(_map_array, True)(function, params, buffer, np.int32(count), block)
            out.write(slice(start, stop), np.asarray(found)[:count])

    parallel_map(share, range(min(len(edges) - 1, N_THREADS)))
    return None if failed.is_set() else out.arrays
