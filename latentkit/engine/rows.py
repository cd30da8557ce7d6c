"""A model's answers for each row: densities, labels and posteriors."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from latentkit.data.dataset import MAX_BLOCK, Dataset
from latentkit.engine.batch import Batch
from latentkit.engine.blocks import Block, Cost, Window, map_blocks, windows
from latentkit.engine.contract import Discrete, Model, Params
from latentkit.engine.rules import Posterior, mode, one_hot
from latentkit.engine.runtime import compiled, parallel_map
from latentkit.engine.trees import Packed

Question = Callable[[Any, Params, Batch], Any]
R = TypeVar("R")


class Rows(NamedTuple):
    log_prob: Any
    best: Any  # log p(row, label)
    label: Any = None  # the most probable component
    runner_up: Any = None  # the next most probable component
    margin: Any = None  # the log odds between the two


def score(model: Discrete, params: Params, batch: Batch) -> Rows:
    log_joint = model.log_joint(params, batch)
    return Rows(Posterior()(log_joint, batch).value, log_joint.max(axis=0))


def describe(model: Discrete, params: Params, batch: Batch) -> Rows:
    log_joint = model.log_joint(params, batch)
    best, label = mode(log_joint)
    second, runner_up = mode(jnp.where(one_hot(label, log_joint) > 0, -jnp.inf, log_joint))
    return Rows(Posterior()(log_joint, batch).value, best, label, runner_up, best - second)


def log_prob(model: Model, params: Params, batch: Batch) -> Any:
    return model.log_prob(params, batch)


def label(model: Discrete, params: Params, batch: Batch) -> Any:
    """The most probable component, or -1 where no component gives the row a finite log density."""
    best, labels = mode(model.log_joint(params, batch))
    return jnp.where(jnp.isfinite(best), labels, -1)


def posterior(model: Discrete, params: Params, batch: Batch) -> Any:
    return model.rule(model.log_joint(params, batch), batch).resp.T


def distances(model: Any, params: Params, batch: Batch) -> Any:
    return model.distances(params, batch).T


@compiled
def _ask(question: Packed, params: Params, window: Window) -> Any:
    function, model = question.unpack()
    return map_blocks(lambda batch: function(model, params, batch), window)


def ask(
    question: Packed, params: Params, data: Dataset, block: Block, cost: Cost, digest: Callable[[slice, Any], R]
) -> list[R]:
    """`digest` of each stretch of rows and its answers, so that the answers for all rows need never be held at once.

    `question` packs a `Question` with its model.
    """
    # A call's outputs are as long as its window, however few rows are real.
    most_rows = MAX_BLOCK * min(max(64 // cost.n_components, 1), 8)
    parts = windows(data, block, cost, most_rows=most_rows)

    def answer(window: Window) -> R:
        start, n = int(window.start), int(window.n)
        answers = jax.tree.map(lambda values: np.asarray(values)[:n], _ask(question, params, window))
        return digest(slice(start, start + n), answers)

    return parallel_map(answer, parts)
