"""Moves that take a component from where it is least needed to where it may help.

A move is an edit of responsibilities, so it serves every discrete model: some components are removed, some rows are
handed to them, and all other rows keep their posterior. After Ueda and others (2000) and Fritzke (2020).
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentkit.partitions.starts import Points, centres_of, totals, weighted_choice, whitener

NORMAL_SPLIT_GAIN = -0.187  # the change in log-likelihood per row from cutting a true normal in two


class Move(NamedTuple):
    """An edit of a fit's responsibilities, from which the search starts another run.

    Attributes:
        removed: the components that lose their present rows.
        labels: the new component of each row, or -1 for a row that keeps its posterior.
    """

    removed: list[int]
    labels: np.ndarray


class Assignments(NamedTuple):
    """Where a fit puts each row."""

    label: np.ndarray  # the most probable component
    runner_up: np.ndarray  # the next most probable one
    margin: np.ndarray  # the log odds between the two


RandomMove = Callable[["Moves", int, np.random.Generator], Move]  # finds a new place for the given component


class Moves:
    """The split-and-merge moves away from one fit.

    Args:
        points: the rows as points.
        rows: where the fit puts each row.
        k: the number of components.
        named: whether it matters which component is which. Then a random move may also swap two of them.

    Attributes:
        spare: the components, in order from the least needed to the most needed.
    """

    def __init__(self, points: Points, rows: Assignments, k: int, named: bool = False) -> None:
        self.points, self.weights = points, points.weights
        self.rows, self.k, self.named = rows, k, named
        z = points.standardised
        residuals = z - centres_of(z, self.weights, rows.label, k)[rows.label]
        self.z, self.residuals, self.euclidean = z, residuals, points.euclidean
        if not points.euclidean:
            # In these coordinates the components are round on average, whatever stretch they share.
            transform = whitener(residuals, self.weights)
            self.z, self.residuals = z @ transform, residuals @ transform
        self.errors = np.einsum("nd,nd->n", self.residuals, self.residuals)
        # Sort by how much the objective loses if a component's rows go to their runners-up.
        self.spare = np.argsort(self._sum(np.logaddexp(0, np.nan_to_num(rows.margin, posinf=1e6))), kind="stable")

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows.label, self.weights * values, self.k)

    @cached_property
    def _splits(self) -> tuple[np.ndarray, np.ndarray]:
        """The components in order of the gain from a split across their longest axis, and each row's side of it."""
        label = self.rows.label
        along = self.errors - (self._sum(self.errors) / np.maximum(self._sum(np.ones(1)), 1e-300))[label]
        along = along + self.residuals.sum(axis=1)
        for _ in range(4):  # power iterations, for all components at once
            axes = totals(self.residuals, self.weights * along, label, self.k)
            axes /= np.linalg.norm(axes, axis=1, keepdims=True) + 1e-300
            along = np.einsum("nd,nd->n", self.residuals, axes[label])
        side = along > 0
        mass = means = np.empty(0)
        for _ in range(3):  # two-means along the axis
            mass = np.bincount(2 * label + side, self.weights, 2 * self.k).reshape(-1, 2) + 1e-300
            means = np.bincount(2 * label + side, self.weights * along, 2 * self.k).reshape(-1, 2) / mass
            side = along > means.mean(axis=1)[label]
        total = self._sum(along**2) + 1e-300
        within = np.maximum(total - (mass * means**2).sum(axis=1), 1e-12 * total)
        entropy = -(mass * np.log(mass / mass.sum(axis=1, keepdims=True))).sum(axis=1)
        # The gain of two normals over one, minus what the same cut gains on a true normal.
        gains = mass.sum(axis=1) * (np.log(total / within) / 2 - NORMAL_SPLIT_GAIN) - entropy
        return np.argsort(within - total if self.euclidean else -gains, kind="stable"), side

    def guided(self, count: int, skip: int = 0) -> Move:
        """Split the `count` most promising components, after the first `skip`, by reusing the least needed ones."""
        promising, side = self._splits
        targets = promising[skip % self.k :][:count].tolist()
        kept, move = set(targets), self._empty()
        for spare in self.spare.tolist():
            if spare not in kept and len(move.removed) < len(targets):
                # Keep the component that inherits its rows: both halves of one group look spare, but only one is.
                heirs = self.rows.runner_up[self.rows.label == spare]
                kept.add(int(np.bincount(heirs, minlength=1).argmax()))
                members = self.rows.label == targets[len(move.removed)]
                move.labels[members] = np.where(side[members], spare, self.rows.label[members])
                move.removed.append(spare)
        return move

    def adopt(self, rank: int, row: int) -> Move:
        """Give the `rank`-th least needed component the rows that are nearer to `row` than to their own centre."""
        return self.reseed(int(self.spare[rank % self.k]), self._distances(row) <= self.errors)

    def random(self, rng: np.random.Generator, others: Sequence[tuple[float, RandomMove]] = ()) -> Move:
        """Remove a component, more often a spare one; then split another or seed it on a row's neighbours.

        Before that, each of the `others` is taken in turn with its probability.
        """
        if self.named and rng.random() < 0.3:
            pair, numbers = rng.choice(self.k, 2, replace=False), np.arange(self.k, dtype=np.int32)
            numbers[pair] = pair[::-1]
            return Move([], numbers[self.rows.label])
        rank = int(self.k * rng.random() ** 2)
        spare, kind = int(self.spare[rank]), rng.random()
        for probability, other in others:
            if rng.random() < probability:
                return other(self, spare, rng)
        if kind < 0.15:
            return self.adopt(rank, int(weighted_choice(rng, self.weights * self.errors**2)))
        row = int(weighted_choice(rng, self.weights))
        if kind < 0.6:
            n, d = self.z.shape
            distances = self._distances(row)
            size = min(int(np.exp(rng.uniform(np.log(d + 2), np.log(max(d + 3, 1.5 * n / self.k))))), n // 2)
            return self.reseed(spare, distances <= np.partition(distances, size)[size])
        labels = np.where(self.rows.label == spare, self.rows.runner_up, self.rows.label)
        members = np.flatnonzero(labels == labels[row])
        z = self.z[members]
        along = z @ (z[rng.integers(len(z))] - self.z[row])
        move = self._empty(spare)
        move.labels[members] = np.where(along > along.mean(), spare, labels[row])
        return move

    def _distances(self, row: int) -> np.ndarray:
        offsets = self.z - self.z[row]
        return np.einsum("nd,nd->n", offsets, offsets)

    def reseed(self, component: int, chosen: np.ndarray) -> Move:
        """Remove a component, and seed it again on the chosen rows."""
        move = self._empty(component)
        move.labels[chosen] = component
        return move

    def _empty(self, *removed: int) -> Move:
        return Move(list(removed), np.full(len(self.weights), -1, np.int32))
