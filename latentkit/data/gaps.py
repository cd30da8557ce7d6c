"""Missing cells. A dataset holds a harmless placeholder in each, and a mask of the cells that were observed."""

import numpy as np

from latentkit.data.buffers import slabs
from latentkit.data.summary import SAMPLE, spread

DONORS = 512  # the rows among which a nearest neighbour is sought


def stand_in(x: np.ndarray, coded: list[int]) -> np.ndarray:
    """Replace each NaN, in place, by roughly the median of its column, and return the mask of observed cells.

    Code that needs only rough values, such as initialisation, can then ignore the mask.
    """
    observed = ~np.isnan(x)
    values = np.empty(x.shape[1], x.dtype)
    sample = x if len(x) <= SAMPLE else x[spread(len(x), SAMPLE)]
    for j in range(len(values)):
        seen = sample[~np.isnan(sample[:, j]), j]
        if not len(seen):
            seen = x[observed[:, j], j]
        if len(seen):
            values[j] = np.partition(seen, len(seen) // 2)[len(seen) // 2]
        else:
            values[j] = 0 if j in coded else 1
    for slab in slabs(*x.shape):
        np.copyto(x[slab], values, where=~observed[slab])
    return observed


def by_pattern(observed: np.ndarray) -> np.ndarray:
    """An order of the rows: by the number of missing cells, with equal patterns together."""
    keys = 1 + np.random.default_rng(0).random(observed.shape[1]) / (observed.shape[1] + 1)
    return np.argsort(np.concatenate([~observed[slab] @ keys for slab in slabs(*observed.shape)]), kind="stable")


def from_neighbours(x: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Fill each missing cell from the nearest row that has it, so that starts see no ridge of placeholders."""
    x = x.copy()
    donors = np.unique(spread(len(x), DONORS))
    z = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300) * observed
    theirs, seen = z[donors], observed[donors].astype(float)
    incomplete = np.flatnonzero(~observed.all(axis=1) & observed.any(axis=1))
    for slab in slabs(len(incomplete), 64):
        rows = incomplete[slab]
        ours, mask = z[rows], observed[rows].astype(float)
        distances = (ours**2 @ seen.T + mask @ (theirs**2).T - 2 * ours @ theirs.T + 1e-3) / (mask @ seen.T + 1e-9)
        for j in np.flatnonzero(~mask.all(axis=0) & seen.any(axis=0)):
            lacking = np.flatnonzero(mask[:, j] == 0)
            nearest = np.where(seen[:, j] > 0, distances[lacking], np.inf).argmin(axis=1)
            x[rows[lacking], j] = x[donors[nearest], j]
    return x
