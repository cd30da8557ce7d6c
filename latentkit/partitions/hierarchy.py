"""Hierarchical partitions of a few thousand rows, for use as starts."""

import numpy as np

METHODS = ("ward", "single", "complete", "average", "diana")
Merge = tuple[int, int, float]  # two nodes, numbered as SciPy does, and the height at which they join


def cut(method: str, z: np.ndarray, k: int) -> np.ndarray:
    """Labels for `k` groups, by SciPy's agglomeration or by divisive analysis."""
    return np.zeros(len(z), int) if k == 1 else _tree(method, z, k)[0]


def top(method: str, z: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The tree above `k` groups, as SciPy's linkage matrix, and the rows in each group."""
    labels, merges = _tree(method, z, k)
    leaves = [1] * k
    for first, second, _ in merges:
        leaves.append(leaves[first] + leaves[second])
    return np.c_[merges, leaves[k:]], np.bincount(labels, minlength=k)


def _tree(method: str, z: np.ndarray, k: int) -> tuple[np.ndarray, list[Merge]]:
    from scipy.cluster.hierarchy import DisjointSet, linkage
    from scipy.spatial.distance import cdist

    if method == "diana":
        return _divide(cdist(z, z), k)
    # Replaying the merges gives exactly k groups, also where heights tie and a cut by height gives fewer.
    n = len(z)
    merges = [(int(first), int(second), height) for first, second, height, _ in linkage(z, method).tolist()]
    groups = DisjointSet(range(2 * n - k))
    for step, (first, second, _) in enumerate(merges[: n - k]):
        groups.merge(first, n + step)
        groups.merge(second, n + step)
    roots, labels = np.unique([groups[row] for row in range(n)], return_inverse=True)

    def renumbered(node: int) -> int:
        return int(roots.searchsorted(groups[node])) if node < 2 * n - k else node - 2 * (n - k)

    return labels, [(renumbered(first), renumbered(second), height) for first, second, height in merges[n - k :]]


def _divide(distances: np.ndarray, k: int) -> tuple[np.ndarray, list[Merge]]:
    """DIANA (Kaufman and Rousseeuw, 1990): split the group of the largest diameter until there are `k`."""
    labels, diameters, splits = np.zeros(len(distances), int), np.zeros(k), []
    diameters[0] = distances.max()
    for new in range(1, k):
        widest = int(diameters.argmax())
        splits.append((widest, new, diameters[widest]))
        members = np.flatnonzero(labels == widest)
        labels[members[_splinter(distances[np.ix_(members, members)])]] = new
        for label in (widest, new):
            diameters[label] = distances[np.ix_(labels == label, labels == label)].max(initial=0)
    nodes, merges = list(range(k)), []
    for old, new, height in reversed(splits):
        merges.append((nodes[old], nodes[new], height))
        nodes[old] = k + len(merges) - 1
    return labels, merges


def _splinter(distances: np.ndarray) -> np.ndarray:
    """Which rows form the splinter group.

    It begins with the most remote row. Others join, one at a time, while they are on average nearer to it than to the
    rest. The row with the largest difference joins first.
    """
    n, totals = len(distances), distances.sum(axis=1)
    in_splinter, to_splinter = np.zeros(n, bool), np.zeros(n)
    for count in range(n - 1):
        differences = np.where(
            in_splinter, -np.inf, (totals - to_splinter) / (n - count - 1) - to_splinter / max(count, 1)
        )
        row = differences.argmax()
        if count and differences[row] <= 0:
            break
        in_splinter[row] = True
        to_splinter += distances[row]
    return in_splinter
