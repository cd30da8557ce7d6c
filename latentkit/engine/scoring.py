"""The log-likelihood of a model of classes, and the rows that it fits worst."""

from functools import partial
from typing import NamedTuple

import numpy as np

from latentkit._compile.trees import Packed
from latentkit.core.parameters import Params
from latentkit.data.dataset import Dataset, RowSelection, concatenated
from latentkit.execution import rows
from latentkit.execution.executor import Executor, InMemory

WORST_ROWS = 512


class Likelihoods(NamedTuple):
    log_likelihood: float
    hard_log_likelihood: float  # with each row in its most probable component
    worst_rows: np.ndarray  # their positions in `data`, the worst first
    worst_log_probs: np.ndarray
    data: Dataset | None = None  # for data in several chunks, it holds only the worst rows


def score(executor: Executor, function: Packed, params: Params, below: float) -> Likelihoods:
    """The totals over all rows, and the worst of those whose log density is under `below`."""
    if isinstance(executor, InMemory):
        return _of_chunk(function, params, below, executor)
    return executor.fold(partial(_with_worst_rows, function, params, below), _joined)


def _of_chunk(function: Packed, params: Params, below: float, chunk: InMemory) -> Likelihoods:
    data = chunk.data

    def summarise(where: slice, found: rows.RowScores) -> tuple[float, float, np.ndarray, np.ndarray]:
        weights = None if data.weights_buffer is None else data.weights[where].astype(np.float64)
        soft, hard = (np.sum(v if weights is None else v * weights, dtype=float) for v in (found.log_prob, found.best))
        bad = np.flatnonzero(found.log_prob < below)
        bad = bad[np.argsort(found.log_prob[bad])[:WORST_ROWS]]
        return soft, hard, where.start + bad, found.log_prob[bad]

    summaries = rows.map_rows(function, params, data, chunk.block, chunk.cost, summarise)
    totals, hard_totals, positions, values = zip(*summaries, strict=True)
    positions, values = np.concatenate(positions), np.concatenate(values)
    worst = np.argsort(values, kind="stable")[:WORST_ROWS]
    return Likelihoods(float(sum(totals)), float(sum(hard_totals)), positions[worst], values[worst], data)


def _with_worst_rows(function: Packed, params: Params, below: float, chunk: InMemory) -> Likelihoods:
    return _trimmed(_of_chunk(function, params, below, chunk))


def _trimmed(found: Likelihoods) -> Likelihoods:
    """The same result with only the worst rows as its data, so that the chunk need not stay in memory."""
    data, worst = found.data, found.worst_rows
    assert data is not None
    drawn = RowSelection(worst, data.weights[worst], None if data.edges is None else np.ones_like(worst))
    return found._replace(worst_rows=np.arange(len(worst)), data=data.take(drawn))


def _joined(first: Likelihoods, second: Likelihoods) -> Likelihoods:
    assert first.data is not None and second.data is not None
    values = np.r_[first.worst_log_probs, second.worst_log_probs]
    worst = np.argsort(values, kind="stable")[:WORST_ROWS]
    totals = first.log_likelihood + second.log_likelihood, first.hard_log_likelihood + second.hard_log_likelihood
    return _trimmed(Likelihoods(*totals, worst, values[worst], concatenated([first.data, second.data])))
