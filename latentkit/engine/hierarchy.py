"""Hierarchical partitions of a few thousand rows, for use as starts."""

import numpy as np

METHODS = ("ward", "single", "complete", "average", "diana")


def cut(method: str, z: np.ndarray, k: int) -> np.ndarray:
    """Labels for `k` groups, by SciPy's agglomeration or by divisive analysis."""
    from scipy.cluster.hierarchy import DisjointSet, linkage
    from scipy.spatial.distance import pdist, squareform

    n, labels = len(z), np.zeros(len(z), int)
    if k == 1:
        return labels
    if method == "diana":
        return _divide(squareform(pdist(z)), k)
    # Replaying the merges gives exactly k groups, also where heights tie and a cut by height gives fewer.
    groups = DisjointSet(range(2 * n - k))
    for step, pair in enumerate(linkage(z, method)[: n - k, :2].astype(int).tolist()):
        for member in pair:
            groups.merge(member, n + step)
    return np.unique([groups[row] for row in range(n)], return_inverse=True)[1]


def _divide(distances: np.ndarray, k: int) -> np.ndarray:
    """DIANA (Kaufman and Rousseeuw, 1990): split the group of the largest diameter until there are `k`."""
    labels, diameters = np.zeros(len(distances), int), np.zeros(k)
    for new in range(1, k):
        widest = int(diameters.argmax())
        members = np.flatnonzero(labels == widest)
        labels[members[_splinter(distances[np.ix_(members, members)])]] = new
        for label in (widest, new):
            diameters[label] = distances[np.ix_(labels == label, labels == label)].max(initial=0)
    return labels


def _splinter(distances: np.ndarray) -> np.ndarray:
    """The most remote row leaves. Others follow, the keenest first, while they are on average nearer to the leavers."""
    n, totals = len(distances), distances.sum(axis=1)
    gone, to_gone = np.zeros(n, bool), np.zeros(n)
    for count in range(n - 1):
        pull = np.where(gone, -np.inf, (totals - to_gone) / (n - count - 1) - to_gone / max(count, 1))
        row = pull.argmax()
        if count and pull[row] <= 0:
            break
        gone[row] = True
        to_gone += distances[row]
    return gone
