"""The data that the benchmark runs on."""

from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    n: int
    d: int
    k: int
    covariance: str = "full"
    apart: float = 3.0  # the standard deviation of the centres, in each column

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d}, K={self.k}, {self.covariance}"


def clusters(shape: Shape, seed: int = 0) -> np.ndarray:
    """Gaussian clusters of unequal sizes, each stretched up to fourfold along its own axes."""
    n, d, k, covariance, apart = shape
    rng = np.random.default_rng(seed)
    labels = rng.choice(k, n, p=rng.dirichlet(np.full(k, 4.0)))
    x = rng.standard_normal((n, d))
    for component in range(k):
        rows = labels == component
        stretch = np.diag(np.exp(rng.uniform(-0.7, 0.7, d)))
        if covariance not in ("diag", "spherical"):
            stretch = stretch @ np.linalg.qr(rng.standard_normal((d, d)))[0]
        x[rows] = x[rows] @ stretch + apart * rng.standard_normal(d)
    return x


def photograph() -> np.ndarray:
    """The 273,280 RGB pixels of scikit-learn's china.jpg."""
    from sklearn.datasets import load_sample_image

    return np.asarray(load_sample_image("china.jpg"), float).reshape(-1, 3)


def iris() -> np.ndarray:
    from sklearn.datasets import load_iris

    return np.asarray(load_iris(return_X_y=True)[0])
