"""Starts and moves for states that last, or that come in an order."""

from functools import partial

import numpy as np

from latentkit.latent.markov.segments import Segments
from latentkit.partitions.moves import Move, Moves
from latentkit.partitions.starts import (
    Partition,
    Points,
    centres_of,
    kmeans,
    kmeans_plus_plus,
    random_labels,
    random_rows,
    smoothed,
    weighted_choice,
    whitened,
)
from latentkit.partitions.strategy import Strategy

STRETCH = 128  # longer sequences are sampled in stretches of this many rows
MAX_SWAPPED_STATES = 12  # with more states than this, trying all swaps costs more than a run
TIME_MOVES = 0.5  # the share of random moves that go by time


def _segments_of(points: Points) -> Segments:
    return Segments(points.standardised, points.weights, points.lengths)


def _segments(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each sequence passes through the components in order, in stretches of roughly equal length."""
    return np.searchsorted(rng.dirichlet(np.full(k, 8.0)).cumsum()[:-1], points.times)


def _changes(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Binary segmentation (Scott and Knott, 1974): cut at the clearest change, again and again."""
    return _segments_of(points).split(np.zeros(len(points.weights), int), k, rng, randomness=0.05)


def _recut(labels: np.ndarray, points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    return _segments_of(points).moved(labels, k, rng)


def _arranged(labels: np.ndarray, points: Points, pattern: np.ndarray) -> np.ndarray:
    """The labels renumbered so that few of their transitions are forbidden: in order of time, then by swaps."""
    from scipy.optimize import quadratic_assignment

    k = len(pattern)
    by_time = np.argsort(np.argsort(centres_of(points.times[:, None], points.weights, labels, k)[:, 0]))[labels]
    if not np.tril(pattern, -1).any():
        return by_time
    within = points.weights[1:] * (np.diff(points.times) > 0)
    counts = np.bincount(by_time[:-1] * k + by_time[1:], within, k * k).reshape(k, k)
    options = {"maximize": True, "partial_guess": np.c_[:k, :k], "rng": np.random.default_rng(0)}
    if k > MAX_SWAPPED_STATES:
        del options["partial_guess"]
    method = "2opt" if k <= MAX_SWAPPED_STATES else "faq"
    return quadratic_assignment(counts, pattern.astype(float), method, options).col_ind[by_time]


def split_in_time(moves: Moves, spare: int, rng: np.random.Generator) -> Move:
    """States can differ in when they occur, and in what comes before or after, with the same emissions."""
    labels = np.where(moves.rows.label == spare, moves.rows.runner_up, moves.rows.label)
    n = len(moves.weights)
    row, kind = int(weighted_choice(rng, moves.weights)), rng.random()
    if kind < 0.3:
        neighbours = np.roll(labels, rng.choice([-1, 1]))
        chosen = neighbours == neighbours[row]
    else:
        reach = np.exp(rng.uniform(np.log(min(4, n / 4)), np.log(n / 2)))
        centre = rng.choice([0, n]) if kind < 0.7 else row
        chosen = np.abs(np.arange(n) - centre) <= reach
        row = int(weighted_choice(rng, moves.weights * chosen)) if chosen.any() else row
    if rng.random() < 0.7:
        chosen = chosen & (labels == labels[row])
    return moves.reseed(spare, chosen)


STARTS: dict[str, Partition] = {"segments": _segments, "changes": _changes}
IN_TIME = (kmeans, smoothed, kmeans, whitened, smoothed, random_rows, random_labels, _segments)
IN_ORDER = (_changes, kmeans, _segments, smoothed, _changes, _segments, kmeans_plus_plus, random_rows)


def chain_strategy(pattern: np.ndarray | None) -> Strategy:
    """The search for a chain. `pattern` holds the allowed transitions, or is None if the states are exchangeable."""
    strategy = Strategy(IN_TIME, ((TIME_MOVES, split_in_time),), sample_factor=2)
    if pattern is None:
        return strategy._replace(longest_stretch=STRETCH)
    forward_only = not np.tril(pattern, -1).any()  # then the states are stretches of time
    return strategy._replace(
        starts=IN_ORDER, arrange=partial(_arranged, pattern=pattern), repartition=_recut if forward_only else None
    )
