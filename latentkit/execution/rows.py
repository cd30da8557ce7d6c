"""A model's results for each row: densities, labels and posteriors."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit._util.threads import parallel_map
from latentkit.core.batch import Batch
from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Params
from latentkit.core.rules import Posterior, mode, one_hot
from latentkit.data.dataset import Dataset
from latentkit.execution.blocks import map_blocks
from latentkit.execution.windows import Block, Cost, Window, windows
from latentkit.partitions.moves import Assignments

R = TypeVar("R")


class RowScores(NamedTuple):
    log_prob: AnyArray
    best: AnyArray  # log p(row, label)
    label: AnyArray = None  # the most probable component
    runner_up: AnyArray = None  # the next most probable component
    margin: AnyArray = None  # the log odds between the two

    @property
    def assignments(self) -> Assignments:
        return Assignments(self.label, self.runner_up, self.margin)


def score(model: LatentVariableModel, params: Params, batch: Batch) -> RowScores:
    def answer(log_joint: Float[Array, "k n"], rows: Batch) -> RowScores:
        return RowScores(Posterior()(log_joint, rows).value, model.hard_log_prob(params, rows, log_joint))

    return model.by_row(params, batch, answer)


def describe(model: LatentVariableModel, params: Params, batch: Batch) -> RowScores:
    def answer(log_joint: Float[Array, "k n"], rows: Batch) -> RowScores:
        best, label = mode(log_joint)
        second, runner_up = mode(jnp.where(one_hot(label, log_joint) > 0, -jnp.inf, log_joint))
        return RowScores(
            Posterior()(log_joint, rows).value,
            model.hard_log_prob(params, rows, log_joint),
            label,
            runner_up,
            best - second,
        )

    return model.by_row(params, batch, answer)


def joint(model: LatentVariableModel, params: Params, batch: Batch) -> Float[Array, "n k"]:
    return model.log_joint(params, batch).T


def map_window(function: Packed, params: Params, window: Window) -> Any:
    row_function, model, *arguments = function.unpack()
    return map_blocks(lambda batch: row_function(model, params, batch, *arguments), window)


def map_rows(
    function: Packed, params: Params, data: Dataset, block: Block, cost: Cost, summarise: Callable[[slice, Any], R]
) -> list[R]:
    """Call `summarise` on each stretch of rows and its results, so that all the results are never in memory at once.

    `function` packs a function of (model, params, batch, ...), the model, and any further arguments.
    """

    def answer(window: Window) -> R:
        start, first, stop = map(int, (window.batch.start, window.extent.first, window.extent.stop))  # pyright: ignore
        results = compiled(map_window, block.fast_compile)(function, params, window)
        results = jax.tree.map(lambda values: np.asarray(values)[first:stop], results)
        return summarise(slice(start + first, start + stop), results)

    return parallel_map(answer, windows(data, block, cost, cost.max_output_rows))


class Gathered:
    """The results for `n` rows, which threads write a stretch at a time."""

    def __init__(self, n: int) -> None:
        self.n, self._lock = n, threading.Lock()
        self.arrays: Any = None

    def write(self, where: slice, results: Any) -> None:
        with self._lock:
            if self.arrays is None:
                self.arrays = jax.tree.map(lambda v: np.empty((self.n, *v.shape[1:]), widened(v.dtype)), results)
        jax.tree.map(lambda out, values: out.__setitem__(where, values), self.arrays, results)


def widened(dtype: np.dtype) -> type[int] | np.dtype:
    """The dtype that users get: labels become NumPy's default integers."""
    return int if dtype.kind == "i" else dtype


def collect(function: Packed, params: Params, data: Dataset, cost: Cost) -> Any:
    """The results for all rows: an array, or a pytree of them."""
    if not data.n:  # only their shape is wanted
        return jax.tree.map(lambda values: values[:0], collect(function, params, data.placeholder(), cost))
    out = Gathered(data.n)
    map_rows(function, params, data, cost.block(data), cost, out.write)
    return out.arrays
