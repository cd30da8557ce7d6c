"""Ways to partition rows for a first M-step. They run on small samples and compile nothing."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from latentkit.data.buffers import ranges
from latentkit.partitions import hierarchy

MAX_TREE_ROWS = 2048  # a hierarchy needs the distances between all pairs of rows
MAX_WHITENED_COLUMNS = 64  # with more columns, whitening costs too much and mostly amplifies noise


class Points:
    """The rows as points, for a start or a move to partition.

    Args:
        x: the coordinates, as rows by columns.
        weights: one weight per row.
        euclidean: whether to keep the columns' own units. Otherwise distance does not depend on them.
        lengths: the number of rows in each sequence. By default all rows form one.
        n_inputs: how many of the last columns are covariates and lags.
    """

    def __init__(
        self, x: np.ndarray, weights: np.ndarray, euclidean: bool, lengths: np.ndarray | None = None, n_inputs: int = 0
    ) -> None:
        self.euclidean, self.weights = euclidean, weights.astype(np.float64)
        self.n_inputs = n_inputs
        self.lengths = np.array([len(x)]) if lengths is None else lengths
        self.centred = x - self.weights @ x / self.weights.sum()

    @cached_property
    def times(self) -> np.ndarray:
        """How far along its sequence each row is, between 0 and 1."""
        return (ranges(np.zeros_like(self.lengths), self.lengths) + 0.5) / np.repeat(self.lengths, self.lengths)

    @cached_property
    def standardised(self) -> np.ndarray:
        """The centred points with unit variance in each column, or just centred if they are `euclidean`."""
        if self.euclidean:
            return self.centred
        spread = np.sqrt(self.weights @ self.centred**2 / self.weights.sum())
        return self.centred / np.where(spread > 0, spread, 1)

    @cached_property
    def whitened(self) -> np.ndarray:
        """The centred points with unit variance in every direction, or just centred if they are `euclidean`."""
        return self.centred if self.euclidean else self.standardised @ whitener(self.standardised, self.weights)


def whitener(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A matrix that gives the residuals unit variance in every direction (in every column, if they are many)."""
    shares = weights / weights.sum()
    spread = np.sqrt(shares @ residuals**2)
    scale = 1 / np.maximum(spread, 1e-12 * spread.max() + 1e-100)
    if len(scale) > MAX_WHITENED_COLUMNS:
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
    cells = (labels[:, None] * d + np.arange(d)).ravel()
    return np.bincount(cells, (z * weights[:, None]).ravel(), k * d).reshape(k, d)


def centres_of(z: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    """The weighted mean of the rows of `z` for each of the `k` labels. It is zero for a label with no rows."""
    return totals(z, weights, labels, k) / np.maximum(np.bincount(labels, weights, k), 1e-300)[:, None]


def weighted_choice(rng: np.random.Generator, odds: np.ndarray, size: int | None = None) -> np.ndarray:
    """Positions drawn with replacement, in proportion to `odds`."""
    ends = odds.cumsum()
    return np.minimum(ends.searchsorted(rng.random(size) * ends[-1], side="right"), len(odds) - 1)


def plus_plus(z: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator, tries: int = 1) -> np.ndarray:
    """k-means++ centres (Arthur and Vassilvitskii, 2007), each the best of `tries` draws."""
    norms = np.einsum("nd,nd->n", z, z)
    chosen = [int(weighted_choice(rng, weights))]
    distances = np.maximum(norms - 2 * (z @ z[chosen[0]]) + norms[chosen[0]], 0)
    for _ in range(k - 1):
        draws = weighted_choice(rng, weights * distances, tries)
        options = (-2 * z[draws]) @ z.T
        options += norms
        options += norms[draws, None]
        np.clip(options, 0, distances, out=options)
        best = (options @ weights).argmin()
        chosen.append(int(draws[best]))
        distances = options[best]
    return z[chosen]


def kmeans(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Labels from two of Lloyd's iterations on the standardised points, after greedy k-means++ seeding."""
    z, weights = points.standardised, points.weights
    labels = nearest(z, plus_plus(z, weights, k, rng, tries=2 + int(np.log(k))))
    for _ in range(2):
        labels = nearest(z, centres_of(z, weights, labels, k))
    return labels


def kmeans_plus_plus(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's nearest k-means++ centre, among the standardised points."""
    return nearest(points.standardised, plus_plus(points.standardised, points.weights, k, rng))


def whitened(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's nearest k-means++ centre, among the whitened points."""
    return nearest(points.whitened, plus_plus(points.whitened, points.weights, k, rng))


def random_rows(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's nearest centre, where the centres are `k` rows drawn in proportion to their weights."""
    return nearest(points.standardised, points.standardised[weighted_choice(rng, points.weights, k)])


def random_labels(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """A label for each row, drawn uniformly and independently."""
    return rng.integers(k, size=len(points.weights))


def smoothed(points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster the rows by what kinds of row are near them in time. That finds states that persist but overlap."""
    kinds = kmeans_plus_plus(points, min(3 * k, k + 16), rng)
    counts = np.zeros((len(kinds) + 1, kinds.max() + 1))
    counts[np.arange(1, len(counts)), kinds] = 1
    counts = counts.cumsum(axis=0)
    steps = np.arange(len(kinds))
    reach = int(np.exp(rng.uniform(0, np.log(20))))
    nearby = counts[np.minimum(steps + reach + 1, len(kinds))] - counts[np.maximum(steps - reach, 0)]
    return kmeans(Points(np.sqrt(nearby / nearby.sum(axis=1, keepdims=True)), points.weights, True), k, rng)


def _hierarchical(method: str, points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """A cut of the tree of a sample of the rows. The others follow their nearest sampled row."""
    z, size = points.standardised, max(MAX_TREE_ROWS, 2 * k)
    if len(z) <= size:
        return hierarchy.cut(method, z, k)
    sample = z[rng.choice(len(z), size, replace=False)]
    return hierarchy.cut(method, sample, k)[nearest(z, sample)]


Partition = Callable[[Points, int, np.random.Generator], np.ndarray]  # gives a label from 0 to k - 1 for each row
STARTS: dict[str, Partition] = {
    "kmeans": kmeans,
    "kmeans++": kmeans_plus_plus,
    "whitened": whitened,
    "random": random_rows,
    "random-labels": random_labels,
    "smoothed": smoothed,
    **{method: partial(_hierarchical, method) for method in hierarchy.METHODS},
}


def partition(kind: Partition, points: Points, k: int, rng: np.random.Generator) -> np.ndarray:
    """Labels of the given kind in which every component has a row."""
    labels = kind(points, k, rng)
    sizes = np.bincount(labels, minlength=k)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        moved = rng.permutation(np.flatnonzero(labels == largest))[: sizes[largest] // 2]
        labels[moved], sizes[empty] = empty, len(moved)
        sizes[largest] -= len(moved)
    return labels


def paired(labels: np.ndarray, weights: np.ndarray, log_joint: np.ndarray) -> np.ndarray:
    """The labels renumbered so that each group goes to the component whose known labels or fixed values suit it."""
    from scipy.optimize import linear_sum_assignment

    scores = np.maximum(np.nan_to_num(log_joint - log_joint.max(axis=1, keepdims=True)), -1e3)
    return linear_sum_assignment(totals(scores, weights, labels, scores.shape[1]), maximize=True)[1][labels]


def from_known(points: Points, known: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Rows go to the nearest mean of a class. A component with no labelled row starts on a row that is far from all."""
    z = points.standardised
    weights, classes = points.weights * (known >= 0), np.maximum(known, 0)
    centres = centres_of(z, weights, classes, k)
    placed = np.bincount(classes, weights, k) > 0
    for component in np.flatnonzero(~placed):
        distances = ((z - centres[placed][nearest(z, centres[placed])]) ** 2).sum(axis=1) if placed.any() else 1.0
        centres[component], placed[component] = z[weighted_choice(rng, points.weights * distances * (known < 0))], True
    return nearest(z, centres)


def subdivided(labels: np.ndarray, points: Points, n_subcomponents: int) -> np.ndarray:
    """Each row's subcomponent, from K-means within its label. It is -1 for a row with no label."""
    subcomponents = np.full(len(labels), -1)
    rng = np.random.default_rng(np.bincount(labels + 1))
    for label in np.unique(labels[labels >= 0]):
        rows = np.flatnonzero(labels == label)
        subcomponents[rows] = partition(
            kmeans, Points(points.centred[rows], points.weights[rows], False), n_subcomponents, rng
        )
    return subcomponents
