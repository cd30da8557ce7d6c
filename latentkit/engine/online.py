"""Online EM: an M-step after every batch, as in the stepwise EM of Cappe and Moulines (2009).

Statistics are often centred on the parameters, or are a gradient at them, so old ones cannot be added to new ones.
Instead a weighted sample of rows, called the anchors, represents all the rows, and its statistics are computed afresh
at each point. In a step, a batch replaces the anchors that represented it. The change that this makes to the M-step is
kept as an offset to the anchors' own M-step. So a model needs no methods beyond its E-step and M-step.

`OnlineState.step` is that step. `online_pass` applies it to data that can be read again; there the anchors are drawn
from all the data, so that the order of the rows does no harm. `with_batch` applies it to rows that have just arrived.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit._util.checks import whole_number
from latentkit.core.numerics import AnyArray, possible
from latentkit.core.parameters import Stats
from latentkit.core.records import Units
from latentkit.data.dataset import Dataset, RowSelection, concatenated
from latentkit.engine.algorithms import Algorithm
from latentkit.engine.problem import Problem

ANCHORS = 4096  # the least target for the number of anchor rows
SLACK = 0.1  # how far a step may lower the anchors' objective, per row
N_ATTEMPTS = 8  # the number of tries at a valid point, each with less of the offset


class OnlineEM(Algorithm):
    """Online EM (Cappe and Moulines, 2009): an M-step after every batch of rows, so one pass comes near the optimum.

    It is meant for data on which a pass is slow. With it, `fit` also accepts an iterator of batches that can be read
    only once. It does not support `checkpoint`, or labels as `init`.

    Args:
        batch_size: the number of rows between M-steps.

    Example:
        >>> algorithm = lk.OnlineEM(batch_size=50_000)  # then lk.fit(model, data, algorithm=algorithm)
    """

    batch_size: int = 2**18

    def __check_init__(self) -> None:
        whole_number("batch_size", self.batch_size, 1)


def _m_step(setup: Packed, x: AnyArray, stats: Stats) -> jax.Array:
    model, _, layout = setup.unpack()
    return layout.ravel(model.m_step(layout.unravel(x), stats), jnp)


def _after_m_step(problem: Problem, x: np.ndarray, stats: Stats) -> np.ndarray:
    return np.asarray(compiled(_m_step, True)(problem.setup, x, stats))


def _linear_combination(*terms: tuple[float, Stats]) -> Stats:
    """The sum of statistics, each times its factor."""
    factors, trees = zip(*terms, strict=True)
    return jax.tree.map(lambda *leaves: sum(f * np.asarray(v) for f, v in zip(factors, leaves, strict=True)), *trees)


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """first - second, and 0 where either is infinite, as the log of a probability may be."""
    return np.subtract(first, second, out=np.zeros_like(first), where=np.isfinite(first) & np.isfinite(second))


def _sums(anchors: Problem, data: Dataset, x: np.ndarray, factor: float = 1.0) -> tuple[Stats, float]:
    """The statistics and the objective of other rows, in a form that adds to those of the anchors."""
    data = data.masked if anchors.data.incomplete else data
    data = data.ungrouped if anchors.cost.units is Units.ROWS else data
    return _linear_combination((factor, anchors.on(data).at(x)))


class OnlineState(NamedTuple):
    anchors: Problem
    x: np.ndarray
    offset: np.ndarray  # what the real rows add to the anchors' M-step
    stats: Stats  # the anchors' statistics at x
    objective: float  # the anchors' objective at x

    @classmethod
    def at(cls, anchors: Problem, x: np.ndarray, offset: np.ndarray | None = None) -> "OnlineState":
        return cls(anchors, x, np.zeros_like(x) if offset is None else offset, *_linear_combination((1, anchors.at(x))))

    def step(self, corrected: Stats) -> "OnlineState":
        """Take one online step, and cut it back if it leaves the model or overshoots.

        `corrected` holds the anchors' statistics, with a batch in place of the anchors that represented it.
        """
        anchors, x = self.anchors, self.x
        plain = _after_m_step(anchors, x, self.stats)
        offset = self.offset + _difference(_after_m_step(anchors, x, corrected), plain)
        least = self.objective - SLACK * anchors.data.total_weight
        for attempt in range(N_ATTEMPTS):
            new = OnlineState.at(anchors, plain + offset * 0.5 ** (attempt * attempt), offset)
            finite = not np.isnan(new.x).any() and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(new.stats))
            if finite and possible(new.objective) and new.objective > least:
                return new
            if not anchors.model.exact:
                plain = anchors.shortened(x, plain, 0.25)
        raise ValueError("An online step gave parameters that are not finite. Use larger batches or a smaller step.")


def online_pass(
    state: OnlineState,
    chunks: Iterable[Dataset],
    chunk_samples: Sequence[Dataset],
    batch_size: int,
    report: Callable[[], None],
) -> tuple[OnlineState, float]:
    """Make one pass over the chunks, and gradually replace the offset from the last pass.

    `chunk_samples` holds each chunk's own anchors. The result is the new state, and the sum of the chunks'
    objectives, each at the parameters that were current when the chunk was read.
    """
    earlier, anchors = state.offset, state.anchors
    objective = 0.0
    corrected, weight, n_rows = state.stats, 0.0, 0  # these cover the chunks since the last step
    for number, (chunk, chunk_sample) in enumerate(zip(chunks, chunk_samples, strict=True), 1):
        if chunk.n:
            stats, own_objective = _sums(anchors, chunk, state.x)
            corrected = _linear_combination((1, corrected), (1, stats))
            objective += float(own_objective)
        if chunk_sample.n:
            corrected = _linear_combination(
                (1, corrected), (-1, _sums(anchors, concatenated([chunk_sample]), state.x)[0])
            )
        weight, n_rows = weight + chunk.total_weight, n_rows + chunk.n
        if n_rows >= batch_size or number == len(chunk_samples):
            share = weight / anchors.data.total_weight
            state = state._replace(offset=state.offset - share * earlier).step(corrected)
            corrected, weight, n_rows = state.stats, 0.0, 0
        report()
    return state, objective


class Memory(NamedTuple):
    """What a fit keeps of its rows, so that it can be updated with more."""

    anchors: Problem
    x: np.ndarray
    weight: float  # the total weight of all rows so far


def with_batch(memory: Memory, batch: Dataset, share: float, rng: np.random.Generator) -> Memory:
    """The memory after one step on a new batch, which makes up that `share` of the statistics and of the anchors."""
    x = memory.x
    weight = memory.weight + batch.total_weight
    earlier = memory.anchors.on(memory.anchors.data.masked if batch.incomplete else memory.anchors.data)
    batch = batch.masked if earlier.data.incomplete else batch
    old, _ = _sums(earlier, earlier.data, x, weight / earlier.data.total_weight)
    new, objective = _sums(earlier, batch, x, weight / batch.total_weight)
    if not possible(objective):
        raise ValueError("The fit gives no probability to a row of this batch. Refit with prior=True.")
    shares = [(earlier.data, 1 - share), (thinned(earlier.on(batch), x, rng), share)]
    anchors = earlier.on(concatenated([data.reweighted(weight * s / data.total_weight) for data, s in shares if s]))
    offset = (1 - share) * _difference(x, _after_m_step(earlier, x, old))  # x was optimal for the earlier rows
    x = OnlineState.at(anchors, x, offset).step(_linear_combination((1 - share, old), (share, new))).x
    return Memory(anchors.on(thinned(anchors, x, rng)), x, weight)


def labels_of(problem: Problem, x: np.ndarray) -> np.ndarray | None:
    """Each row's most probable component. None if the model has no classes or the rows are in groups."""
    return problem.describe(x).label if problem.classes and problem.data.edges is None else None


def thinned(problem: Problem, x: np.ndarray, rng: np.random.Generator) -> Dataset:
    """A sample small enough to serve as anchors.

    Every component gets about the same number of rows and keeps its total weight, however small it is.
    """
    data, k = problem.data, problem.n_components
    size = max(ANCHORS, 16 * k * min(data.schema.n_columns, 64))
    if data.n <= 2 * size:
        return data
    if (labels := labels_of(problem, x)) is None:
        return data.take(data.draw(rng, size))
    weights = data.weights.astype(float)
    mass = np.bincount(labels, weights)[labels]
    probabilities = np.minimum(size / k * weights / mass, 1)
    rows = np.flatnonzero(rng.random(data.n) < probabilities)
    weights = weights[rows] / probabilities[rows]
    return data.take(RowSelection(rows, weights * mass[rows] / np.bincount(labels[rows], weights)[labels[rows]]))
