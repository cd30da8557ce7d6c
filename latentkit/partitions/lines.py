"""Starts and moves for components that are regressions."""

import numpy as np

from latentkit.partitions.moves import Move, Moves
from latentkit.partitions.starts import (
    Partition,
    Points,
    kmeans,
    kmeans_plus_plus,
    random_labels,
    random_rows,
    smoothed,
    weighted_choice,
    whitened,
)
from latentkit.partitions.strategy import Strategy

LINE_MOVES = 0.6  # the share of random moves that follow a line


def _squared_residuals(points: Points, rng: np.random.Generator, among: np.ndarray | None = None) -> np.ndarray:
    """Each row's squared distance from the regression through a few random rows."""
    values, inputs = np.hsplit(points.standardised, [-points.n_inputs])
    inputs = np.c_[np.ones(len(inputs)), inputs]
    odds = points.weights if among is None else points.weights * among
    rows = weighted_choice(rng, odds, points.n_inputs + 1 + int(rng.integers(3)))
    return ((values - inputs @ np.linalg.lstsq(inputs[rows], values[rows], rcond=1e-6)[0]) ** 2).sum(axis=1)


def _lines(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Rows go to the nearest of K lines, each the best of a few through rows that the earlier lines fit badly."""
    if not points.n_inputs:
        return random_rows(points, k, rng)
    lines, left = [], np.ones(len(points.weights), bool)
    for remaining in range(k, 0, -1):
        options = np.array([_squared_residuals(points, rng, left) for _ in range(rng.integers(1, 12))])
        thresholds = np.quantile(options[:, left], 0.7 / remaining, axis=1)
        lines.append(options[thresholds.argmin()])
        left = left & (lines[-1] >= thresholds.min())
    return np.argmin(lines, axis=0)


def _by_inputs(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    return kmeans_plus_plus(Points(points.centred[:, -points.n_inputs :], points.weights, False), k, rng)


def along_a_line(moves: Moves, spare: int, rng: np.random.Generator) -> Move:
    """Seed a regression on the rows nearest to the best of a few random lines."""
    n, least = len(moves.weights), moves.points.n_inputs + 4
    size = min(int(np.exp(rng.uniform(np.log(least), np.log(max(least + 1, 1.5 * n / moves.k))))), n // 2)
    among = None if rng.random() < 0.5 else moves.rows.label == moves.rows.label[weighted_choice(rng, moves.weights)]
    options = np.array([_squared_residuals(moves.points, rng, among) for _ in range(rng.integers(1, 8))])
    thresholds = np.partition(options, size, axis=1)[:, size]
    return moves.reseed(spare, options[thresholds.argmin()] <= thresholds.min())


STARTS: dict[str, Partition] = {"lines": _lines, "covariates": _by_inputs}
VARIED = (kmeans, random_labels, _lines, _by_inputs, whitened, _lines, random_rows, smoothed)


def for_regressions(strategy: Strategy) -> Strategy:
    """The strategy for rows that have inputs. Components in a fixed order keep their own starts."""
    starts = VARIED if strategy.exchangeable else strategy.starts
    return strategy._replace(starts=starts, moves=((LINE_MOVES, along_a_line), *strategy.moves))
