"""Running a function over data, wherever it is: in memory, on several devices, in a stream or on a cluster.

Data is a series of chunks; data in memory is a single chunk. Each chunk is cut into windows, which threads or devices
share, and each window into blocks. Sums are always added in the same order, so the result does not depend on timing.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from latentkit._compile.runtime import accelerated, compiled, on_device
from latentkit._util.threads import N_THREADS, parallel_map, stop_if_cancelled
from latentkit.core.records import Units
from latentkit.data.dataset import Dataset
from latentkit.execution.devices import Shards
from latentkit.execution.windows import Block, Cost, Window, windows

R = TypeVar("R")


class ChunkSource(Protocol):
    """Data that is not in memory, and that is read one chunk at a time."""

    offsets: np.ndarray  # the position in the input of each chunk's first row, and then the number of rows

    def fold(self, job: Callable[[int, Dataset], R], combine: Callable[[R, R], R]) -> R: ...


def add(first: Any, second: Any) -> Any:
    """The sum of two pytrees of arrays."""
    stop_if_cancelled()
    with np.errstate(invalid="ignore", over="ignore"):  # the loop reports a sum that is not finite
        return jax.tree.map(lambda a, b: np.asarray(a + b), first, second)


class Executor(ABC):
    """Runs functions over all the rows. They must be picklable, since they may run on a cluster."""

    @abstractmethod
    def fold(self, job: Callable[["InMemory"], R], combine: Callable[[R, R], R]) -> R:
        """The results of `job` for all the chunks, combined."""

    @abstractmethod
    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The sum over all windows of `function(window, *arguments)`, which is compiled."""

    @abstractmethod
    def with_partition(self, labels: np.ndarray, subcomponents: np.ndarray | None) -> "Executor":
        """The same rows with a start's label for each, which their batches then carry."""


class InMemory(Executor):
    """Rows in memory. Their windows go to one thread for each core, or are sharded over the local devices."""

    def __init__(self, data: Dataset, block: Block, cost: Cost, **beside: np.ndarray) -> None:
        self.data, self.block, self.cost = data, block, cost
        buffers = {name: data.row_buffer(values, np.int32) for name, values in beside.items()}
        self.windows = windows(data, block, cost, None, **buffers)
        self._sharded = len(self.windows) > 1 and (accelerated() or jax.local_device_count() > 1)
        if accelerated() and not self._sharded:
            self.windows = on_device(self.windows)

    def fold(self, job: Callable[["InMemory"], R], combine: Callable[[R, R], R]) -> R:
        return job(self)

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._sharded:
            return self._shards.sum(function, *arguments)
        one = compiled(function, self.block.fast_compile)
        if len(self.windows) == 1:
            return one(self.windows[0], *arguments)

        def total(share: list[Window]) -> Any:
            return functools.reduce(add, (jax.tree.map(np.asarray, one(each, *arguments)) for each in share))

        shares = [self.windows[thread::N_THREADS] for thread in range(min(N_THREADS, len(self.windows)))]
        return functools.reduce(add, parallel_map(total, shares))

    def with_partition(self, labels: np.ndarray, subcomponents: np.ndarray | None) -> "InMemory":
        nested = {} if subcomponents is None else {"init_subcomponents": subcomponents}
        return InMemory(self.data, self.block, self.cost, init_labels=labels, **nested)

    @functools.cached_property
    def _shards(self) -> Shards:
        return Shards.of(self.windows, self.cost, accelerated())


class _ChunkPlan(NamedTuple):
    """The settings that every chunk needs, so that all are cut into windows alike."""

    cost: Cost
    fast_compile: bool
    labels: np.ndarray | None = None  # a start's label for each row of the input
    offsets: np.ndarray | None = None

    def run(self, job: Callable[[InMemory], R], number: int, data: Dataset) -> R:
        beside = {}
        if self.labels is not None and self.offsets is not None:
            beside["init_labels"] = data.gather(self.labels[self.offsets[number] : self.offsets[number + 1]])
        if self.cost.units is Units.ROWS:
            data = data.ungrouped if beside else data.ungrouped.by_pattern
        return job(InMemory(data, self.cost.block(data, self.fast_compile), self.cost, **beside))


class InChunks(Executor):
    """A stream, or a collection on a cluster. Each chunk is in memory only while it is being processed."""

    def __init__(self, chunks: ChunkSource, cost: Cost, fast_compile: bool, labels: np.ndarray | None = None) -> None:
        self.chunks = chunks
        self._plan = _ChunkPlan(cost, fast_compile, labels, None if labels is None else chunks.offsets)

    def fold(self, job: Callable[[InMemory], R], combine: Callable[[R, R], R]) -> R:
        return self.chunks.fold(functools.partial(self._plan.run, job), combine)

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        on_host = [np.asarray(each) if isinstance(each, jax.Array) else each for each in arguments]
        return self.fold(functools.partial(_sum_of_chunk, function, on_host), add)

    def with_partition(self, labels: np.ndarray, subcomponents: np.ndarray | None) -> "InChunks":
        assert subcomponents is None
        return InChunks(self.chunks, self._plan.cost, self._plan.fast_compile, labels)


def _sum_of_chunk(function: Callable[..., Any], arguments: list[Any], chunk: InMemory) -> Any:
    return jax.tree.map(np.asarray, chunk.sum(function, *arguments))
