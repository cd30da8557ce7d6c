"""Cutting the data into windows for the threads, and sizing the blocks within them.

A window has one of a few shapes whatever the number of rows, and which of its rows are real is a traced value. So a
new row count, or a new mix of group sizes, compiles nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from latentkit._compile.runtime import accelerated
from latentkit._util.threads import N_THREADS
from latentkit.core.batch import MANY, SHORT, Batch, Extent
from latentkit.core.latent_model import with_classes
from latentkit.core.model import Model
from latentkit.core.numerics import AnyArray
from latentkit.core.records import Units
from latentkit.data.buffers import ALIGNED, MAX_BLOCK, allocate, grouped_span, power_of_two, span
from latentkit.data.dataset import Dataset

THREADED_SECONDS = 8e-4  # below this, handing a pass to threads costs more than it saves
MOST_LANES = 1024  # the most sequences that an accelerator takes side by side


@jax.tree_util.register_static
@dataclass(frozen=True)
class Block:
    rows: int | None  # None for sequences, which a chain's recursions take whole
    fast_compile: bool  # whether compiling sooner matters more than the greatest speed


class Window(NamedTuple):
    batch: Batch  # its `start` and `extent` say where it lies in the data and which rows are real
    block: Block
    edges: AnyArray = None  # the boundaries between blocks of whole groups

    @property
    def extent(self) -> Extent:
        assert self.batch.extent is not None
        return self.batch.extent

    def idle(self) -> "Window":
        """A window with no real rows, whose shape is that of small data, so that it shares that program."""
        batch = self.batch
        if self.block.rows is None:
            batch = batch._replace(groups=_ones(SHORT + ALIGNED, np.dtype(np.int32)))
            batch = batch.select(lambda values: values[: SHORT + ALIGNED])
        return self._replace(batch=batch._replace(start=self.batch.start, extent=Extent(np.int32(0), np.int32(0))))


class Cost(NamedTuple):
    """The work in a pass, judged from the model's size alone, so that no decision depends on a clock."""

    n_values: int  # the number of values in the parameters
    n_components: int
    units: Units
    incomplete: bool = False
    sequence_cost: Callable[[float, int], float] | None = None

    @classmethod
    def of(cls, model: Model, n_values: int, capacity: int | None = None) -> "Cost":
        classes = with_classes(model)
        sequence_cost = model.hints().sequence_cost if model.units is Units.SEQUENCES else None
        # A model of sequences that does not walk along them by itself gets blocks of whole groups like any other.
        units = Units.GROUPS if model.units is Units.SEQUENCES and sequence_cost is None else model.units
        return cls(n_values, capacity or (classes.n_components if classes else 1), units, False, sequence_cost)

    def of_data(self, data: Dataset) -> "Cost":
        return self._replace(incomplete=data.incomplete)

    def seconds(self, n_rows: int) -> float:
        """The rough time of a pass on one core."""
        nanoseconds = 4 + 1.2 * self.n_components + 0.03 * self.n_values  # per row
        if self.incomplete:
            nanoseconds += 0.15 * self.n_values
        if self.units is Units.SEQUENCES and self.sequence_cost is not None:
            nanoseconds = self.sequence_cost(nanoseconds, self.n_components)
        return n_rows * nanoseconds * 1e-9

    def is_cheap(self, n_rows: int) -> bool:
        """Whether a pass is too short to be worth sharing among threads."""
        return self.seconds(n_rows) <= THREADED_SECONDS

    def width(self, n_columns: int) -> int:
        """The number of values per row in the working arrays."""
        return int(self.n_values / self.n_components / 2 + 2 * self.n_components + 2 * n_columns)

    @property
    def max_output_rows(self) -> int:
        """The most rows in a window that gives per-row results, which fill it however few rows are real."""
        return MAX_BLOCK * min(max(2 ** (64 // self.n_components).bit_length() // 2, 1), 8)

    def block_rows(self, d: int, small: bool) -> int:
        """The rows per block, so that its working arrays fill about 0.5 MB. Small data gets fewer, to pad less."""
        width = self.width(d)
        # Products with d x d matrices need long blocks; without them, very wide rows do better in short ones.
        least = 32 if d > 256 and width < 66 * d else 256
        if small:
            return least
        return min(max(2 ** int(math.log2(max(1, 2**16 / width))), least), MAX_BLOCK)

    def block(self, data: Dataset, small: bool | None = None) -> Block:
        if self.units is Units.SEQUENCES:
            return Block(None, True)
        small = self.is_cheap(data.n) if small is None else small
        rows = self.block_rows(data.x.shape[1], small)
        return Block(rows if data.edges is None else max(rows, power_of_two(data.lengths.max())), small)


def windows(data: Dataset, block: Block, cost: Cost, most_rows: int | None = None, **buffers: Any) -> list[Window]:
    """Views of the data and of further per-row `buffers`: one if the work is cheap, or else some for each thread."""
    d = data.x.shape[1]
    if data.edges is None:
        assert block.rows is not None
        size = min(span(d), most_rows or span(d))
        edges, spare = between_blocks(data.n, block.rows, size, cost), 0
    else:
        longest = int(data.lengths.max())
        size = grouped_span(d, longest) - ALIGNED
        if most_rows is not None:
            size = min(size, max(16 * most_rows, power_of_two(longest)))
        size = SHORT if data.n <= SHORT else size
        edges, spare = _between_groups(data.edges, size, cost), ALIGNED
        one_long_sequence = block.rows is None and size > SHORT and len(data.lengths) == 1
        buffers["groups"] = None if one_long_sequence else data.groups_buffer
    hints = {}
    if block.rows is None and size > SHORT:  # each hint needs its own program, which pays only on large data
        room = int(np.diff(edges).max() // data.lengths.max())
        if room < MANY:
            lanes = 0
        elif accelerated():
            lanes = min(power_of_two(room + 1) // 2, MOST_LANES)
        else:
            lanes = MANY
        hints = {"lanes": lanes, "unweighted": data.weights_buffer is None}
    whole = Batch(data.x_buffer, data.weights_buffer, **buffers, **data.condition_buffers._asdict())  # pyright: ignore
    if data.edges is None and block.rows is not None:
        pad_blocks(whole, data.n, block.rows)
    leaves, structure = jax.tree.flatten(whole)
    result = []
    for first, stop in itertools.pairwise(edges):
        start = first - first % ALIGNED
        batch = jax.tree.unflatten(structure, [buffer[start : start + size + spare] for buffer in leaves])
        batch = batch._replace(
            weights=_ones(size + spare, batch.x.dtype) if batch.weights is None else batch.weights,
            start=np.uint32(start),
            extent=Extent(np.int32(first - start), np.int32(stop - start), **hints),
        )
        block_edges = None
        if data.edges is not None and block.rows is not None:
            block_edges = (_packed(data.edges, first, stop, block.rows, size) - start).astype(np.int32)
        result.append(Window(batch, block, block_edges))
    return result


def pad_blocks(batch: Batch, n: int, rows: int) -> None:
    """Repeat the last of `n` independent rows, in place, to the end of its block.

    The spare rows after that may hold any values. Blocks of groups, and chains, read no spare rows.
    """
    for buffer in jax.tree.leaves(batch._replace(start=None, extent=None)):
        buffer[n : n + -n % rows] = buffer[n - 1]


def _count(n: int, size: int, cost: Cost) -> int:
    count = -(-n // size)
    return count if count == 1 and cost.is_cheap(n) else -(-count // N_THREADS) * N_THREADS


def between_blocks(n: int, rows: int, size: int, cost: Cost) -> list[int]:
    """Edges that give each window an equal number of blocks."""
    n_blocks = -(-n // rows)
    count = min(_count(n, size, cost), n_blocks)
    return [i * n_blocks // count * rows for i in range(count)] + [n]


def _between_groups(groups: np.ndarray, size: int, cost: Cost) -> list[int]:
    """Edges that split no group, and give the windows about equal numbers of rows."""
    n, edges = int(groups[-1]), [0]
    count = 1 if n <= SHORT else _count(n, size, cost)
    while edges[-1] < n:
        left = max(count + 1 - len(edges), -(-(n - edges[-1]) // size))
        share = np.searchsorted(groups, edges[-1] + -(-(n - edges[-1]) // left))
        edges.append(int(groups[min(share, np.searchsorted(groups, edges[-1] + size, side="right") - 1)]))
    return edges


def _packed(groups: np.ndarray, first: int, stop: int, rows: int, size: int) -> np.ndarray:
    """The edges of blocks of whole groups. Any two neighbours hold more than `rows`, which bounds their number."""
    edges = [first]
    while edges[-1] < stop:
        edges.append(int(groups[np.searchsorted(groups, min(edges[-1] + rows, stop), side="right") - 1]))
    return np.pad(edges, (0, 2 * size // rows + 3 - len(edges)), mode="edge")


@functools.lru_cache(maxsize=8)
def _ones(size: int, dtype: np.dtype) -> np.ndarray:
    ones = allocate((size,), dtype, 0)
    ones[:] = 1
    return ones
