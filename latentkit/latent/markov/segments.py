"""Starts and moves for chains that only go forward. Their states are stretches of time, numbered in order."""

import numpy as np

from latentkit.data.buffers import ranges


def best_cut(z: np.ndarray, weights: np.ndarray, sequences: np.ndarray) -> tuple[float, np.ndarray]:
    """For one state's rows: the gain of the likeliest change in mean or spread, and which rows come after it.

    Every sequence is cut at the same share of its time in the state.
    """
    if len(z) < 4:
        return -np.inf, np.zeros(len(z), bool)
    lengths = np.bincount(sequences)
    times = (ranges(np.zeros_like(lengths), lengths) + 0.5) / np.repeat(lengths, lengths)
    order = np.argsort(times, kind="stable")
    weights = weights[order, None]
    z = (z - z.mean(axis=0))[order]
    sums = [np.cumsum(weights * values, axis=0) for values in (1, z, z**2)]
    floor = 1e-3 * sums[2][-1] / sums[0][-1] + 1e-300  # so that a few equal rows do not give a huge gain

    def cost(mass: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (mass * np.log(np.maximum(second / mass - (first / mass) ** 2, 0) + floor)).sum(axis=-1)

    before, after = zip(*((each[1:-2], each[-1] - each[1:-2]) for each in sums), strict=True)
    gains = cost(*(each[-1] for each in sums)) - cost(*before) - cost(*after)
    later = np.empty(len(z), bool)
    later[order] = np.arange(len(z)) > gains.argmax() + 1
    return float(gains.max()), later


class Segments:
    """Makes and edits labels that never decrease along a sequence."""

    def __init__(self, z: np.ndarray, weights: np.ndarray, lengths: np.ndarray) -> None:
        self.z, self.weights, self.sequences = z, weights, np.repeat(np.arange(len(lengths)), lengths)

    def split(self, labels: np.ndarray, k: int, rng: np.random.Generator, randomness: float) -> np.ndarray:
        """Cut states in two until there are `k`. Each cut is the best, or with probability `randomness` any."""
        members = [rows for label in range(labels.max() + 1) if len(rows := np.flatnonzero(labels == label))]
        cuts = [self._cut(rows) for rows in members]
        while len(members) < k:
            gains = np.array([gain for gain, _ in cuts])
            if rng.random() < randomness:
                gains = np.isfinite(gains) + rng.random(len(gains))
            i = int(np.argmax(gains))
            members[i : i + 1] = halves = [members[i][~cuts[i][1]], members[i][cuts[i][1]]]
            cuts[i : i + 1] = map(self._cut, halves)
        labels = np.empty(len(labels), int)
        for label, rows in enumerate(members):
            labels[rows] = label
        return labels

    def _cut(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        return best_cut(self.z[rows], self.weights[rows], self.sequences[rows])

    def moved(self, labels: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
        """Merge two neighbouring states, more often two that are alike or small, and cut another."""
        mass = np.bincount(labels, self.weights, k) + 1e-300
        means = np.stack([np.bincount(labels, self.weights * column, k) for column in self.z.T], axis=1) / mass[:, None]
        costs = (np.diff(means, axis=0) ** 2).sum(axis=1) / (1 / mass[1:] + 1 / mass[:-1])
        first = np.argsort(costs)[int((k - 1) * rng.random() ** 3)]
        return self.split(labels - (labels > first), k, rng, 0.3)
