"""Clusterers that have no likelihood, for comparison with the models: scikit-learn's, and divisive analysis."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentkit._util.checks import listed, suggest, whole_number
from latentkit.data.dataset import Dataset
from latentkit.experiment.config import Spec
from latentkit.experiment.registry import Registry, located
from latentkit.partitions import hierarchy

# These clusterers store a value for every pair of rows. With more rows they would exhaust the memory and end the run.
MAX_PAIRWISE_ROWS = 20_000
PAIRWISE = ("AgglomerativeClustering", "AffinityPropagation", "SpectralClustering", "Divisive")


@dataclass
class Divisive:
    """Divisive hierarchical clustering, or DIANA (Kaufman and Rousseeuw, 1990)."""

    n_clusters: int

    def __post_init__(self) -> None:
        whole_number("n_clusters", self.n_clusters, 1)

    def fit_predict(self, x: np.ndarray) -> np.ndarray:
        return hierarchy.cut("diana", x, whole_number("n_clusters", self.n_clusters, 1, len(x)))


def build(registry: Registry, spec: Spec) -> Any:
    clusterer = registry.build(spec, "baselines", _clusterer_class)
    with located(f"baselines ({spec['name']})"):
        if not hasattr(clusterer, "fit_predict"):
            raise ValueError("a baseline needs a fit_predict method.")
        if hasattr(clusterer, "_parameter_constraints"):  # scikit-learn would check them only when it fits
            clusterer._validate_params()
    return clusterer


def _clusterer_class(name: str) -> type:
    if name == "Divisive":
        return Divisive
    try:
        from sklearn import cluster
    except ImportError:
        raise ValueError(f"the baseline {name} needs scikit-learn. Install this project's sklearn extra.") from None
    names = [each for each in cluster.__all__ if hasattr(getattr(cluster, each), "fit_predict")]
    if name not in names:
        names.append("Divisive")
        near = suggest(name, names) or suggest(f"{name}Clustering", names)
        raise ValueError(f"{name!r} is not known.{near} Choose from {listed(names, 30)}, or path.py:Class.")
    return getattr(cluster, name)


def labels(clusterer: Any, data: Dataset, seed: int) -> np.ndarray:
    """Fit a copy of the clusterer, and return one label per row. Clusters are numbered from 0, and noise is -1."""
    name = type(clusterer).__name__
    clusterer = copy.deepcopy(clusterer)
    if name in PAIRWISE and data.n > MAX_PAIRWISE_ROWS:
        raise ValueError(f"{name} holds all pairs of rows, so it is limited to {MAX_PAIRWISE_ROWS:,}; got {data.n:,}.")
    if getattr(clusterer, "random_state", 0) is None:
        clusterer.random_state = seed % 2**32
    weights = {} if data.weights_buffer is None else {"sample_weight": data.weights}
    if weights:
        fit_method = getattr(clusterer, "fit", clusterer.fit_predict)
        if "sample_weight" not in inspect.signature(fit_method).parameters:
            raise ValueError(f"{name} takes no weights.")
    found = np.asarray(clusterer.fit_predict(data.x.copy(), **weights))
    if found.shape != (data.n,) or found.dtype.kind not in "iu":
        raise ValueError(f"{name}.fit_predict must give a whole number for each row, got shape {found.shape}.")
    # The extra -1 in front keeps the lowest code for noise, even if no row is noise.
    codes = np.unique(np.r_[-1, np.maximum(found.astype(int), -1)], return_inverse=True)[1]
    return codes[1:] - 1
