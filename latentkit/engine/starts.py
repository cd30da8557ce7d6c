"""Ways to partition rows for a first M-step. All of this is NumPy: it runs on small samples and compiles nothing."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from latentkit.data.dataset import Dataset
from latentkit.engine import hierarchy

LARGEST_TREE = 2048  # rows; a tree needs all their distances
WIDEST_WHITENED = 64  # columns; past this, whitening costs too much and mostly amplifies noise


class Points:
    """Rows as points. Distance does not depend on the columns' units, unless the model is `euclidean`."""

    def __init__(self, data: Dataset, euclidean: bool) -> None:
        self.euclidean = euclidean
        self.weights = data.weights.astype(np.float64)
        self.centred = data.x - self.weights @ data.x / self.weights.sum()

    @cached_property
    def standardised(self) -> np.ndarray:
        if self.euclidean:
            return self.centred
        spread = np.sqrt(self.weights @ self.centred**2 / self.weights.sum())
        return self.centred / np.where(spread > 0, spread, 1)

    @cached_property
    def whitened(self) -> np.ndarray:
        return self.centred if self.euclidean else self.standardised @ whitener(self.standardised, self.weights)


def whitener(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A matrix that gives the residuals unit variance in every direction (in every column, if they are many)."""
    shares = weights / weights.sum()
    spread = np.sqrt(shares @ residuals**2)
    scale = 1 / np.maximum(spread, 1e-12 * spread.max() + 1e-100)
    if len(scale) > WIDEST_WHITENED:
        return np.diag(scale)
    scaled = residuals * scale
    values, vectors = np.linalg.eigh(scaled.T * shares @ scaled)
    return scale[:, None] * (vectors / np.sqrt(np.maximum(values, 1e-4)) @ vectors.T)


def nearest(z: np.ndarray, centres: np.ndarray) -> np.ndarray:
    labels, halves = np.empty(len(z), int), (centres**2).sum(axis=1) / 2
    step = max(64, 2**16 // len(centres))
    for start in range(0, len(z), step):
        scores = z[start : start + step] @ centres.T
        scores -= halves
        scores.argmax(axis=1, out=labels[start : start + step])
    return labels


def totals(z: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    """The weighted sum of each label's rows."""
    d = z.shape[1]
    return np.bincount((labels[:, None] * d + np.arange(d)).ravel(), (z * weights[:, None]).ravel(), k * d).reshape(
        k, d
    )


def centres_of(z: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    return totals(z, weights, labels, k) / np.maximum(np.bincount(labels, weights, k), 1e-300)[:, None]


def pick(rng: np.random.Generator, odds: np.ndarray, size: int | None = None) -> np.ndarray:
    """Positions drawn with replacement, in proportion to `odds`."""
    ends = odds.cumsum()
    return np.minimum(ends.searchsorted(rng.random(size) * ends[-1], side="right"), len(odds) - 1)


def plus_plus(z: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator, tries: int = 1) -> np.ndarray:
    """k-means++ centres (Arthur and Vassilvitskii, 2007), each the best of `tries` draws."""
    norms = np.einsum("nd,nd->n", z, z)
    chosen = [int(pick(rng, weights))]
    distances = np.maximum(norms - 2 * (z @ z[chosen[0]]) + norms[chosen[0]], 0)
    for _ in range(k - 1):
        draws = pick(rng, weights * distances, tries)
        options = (-2 * z[draws]) @ z.T
        options += norms
        options += norms[draws, None]
        np.clip(options, 0, distances, out=options)
        best = (options @ weights).argmin()
        chosen.append(int(draws[best]))
        distances = options[best]
    return z[chosen]


def _kmeans(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    z, weights = points.standardised, points.weights
    labels = nearest(z, plus_plus(z, weights, k, rng, tries=2 + int(np.log(k))))
    for _ in range(2):
        labels = nearest(z, centres_of(z, weights, labels, k))
    return labels


def _kmeans_plus_plus(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    return nearest(points.standardised, plus_plus(points.standardised, points.weights, k, rng))


def _whitened(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    return nearest(points.whitened, plus_plus(points.whitened, points.weights, k, rng))


def _random_rows(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    return nearest(points.standardised, points.standardised[pick(rng, points.weights, k)])


def _random_labels(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(k, size=len(points.weights))


def _hierarchical(method: str, points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """A cut of the tree of a sample of the rows. The others follow their nearest sampled row."""
    z, size = points.standardised, max(LARGEST_TREE, 2 * k)
    if len(z) <= size:
        return hierarchy.cut(method, z, k)
    sample = z[rng.choice(len(z), size, replace=False)]
    return hierarchy.cut(method, sample, k)[nearest(z, sample)]


STARTS: dict[str, Callable[[Points, int, np.random.Generator], np.ndarray]] = {
    "kmeans": _kmeans,
    "kmeans++": _kmeans_plus_plus,
    "whitened": _whitened,
    "random": _random_rows,
    "random-labels": _random_labels,
    **{method: partial(_hierarchical, method) for method in hierarchy.METHODS},
}

# The default search cycles through these. The likeliest come first, as large data gets few starts.
VARIED = ("kmeans", "whitened", "kmeans", "kmeans++", "random", "random-labels", "whitened", "random")


def partition(kind: str, points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Labels of the given kind in which every component has a row."""
    labels = STARTS[kind](points, k, rng)
    sizes = np.bincount(labels, minlength=k)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        moved = rng.permutation(np.flatnonzero(labels == largest))[: sizes[largest] // 2]
        labels[moved], sizes[empty] = empty, len(moved)
        sizes[largest] -= len(moved)
    return labels
