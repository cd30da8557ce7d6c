"""K-means and soft K-means."""

import warnings
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

import latentkit as lk
from latentkit.core.latent_model import TooFewRowsError
from latentkit.sklearn.base import Density, Estimator, Seed, all_or_nothing, mean_weight


class _CentreEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    n_clusters: int
    init: str | ArrayLike | None
    n_init: int | Literal["auto"] | None
    max_iter: int | None

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The centres, of shape (n_clusters, n_features). Centres that are assigned here are used from then on."""
        check_is_fitted(self)
        return self.fit_.estimates["means"]

    @cluster_centers_.setter
    def cluster_centers_(self, centres: Any) -> None:
        centres = check_array(centres)
        old = getattr(self, "fit_", None)
        if old is not None and centres.shape[1] != old.n_columns:
            raise ValueError(f"The centres have {centres.shape[1]} columns, and the data had {old.n_columns}.")
        estimates = self._default_scale() if old is None else old.estimates
        estimates = estimates | {"means": centres, "shares": np.full(len(centres), 1 / len(centres))}
        self.fit_ = lk.from_estimates(self._model(len(centres)), estimates)
        self._n_features_out, self.n_features_in_ = centres.shape

    def _default_scale(self) -> dict[str, Any]:
        """The variance or stiffness to go with assigned centres, if nothing has been fitted."""
        raise NotImplementedError

    def _model(self, n_clusters: int) -> lk.Model:
        raise NotImplementedError

    def _fit_centres(
        self, n_clusters: int, init: str | ArrayLike | None, rows: Any, sample_weight: Any, **keywords: Any
    ) -> None:
        start: Any
        if isinstance(init, str | None):
            start = "kmeans++" if init == "k-means++" else init
            n_starts = None if self.n_init == "auto" else self.n_init
        else:
            start, n_starts = {"means": init}, None
        keywords |= {"n_starts": n_starts, "max_passes": self.max_iter}
        self._fit(self._model(n_clusters), rows, sample_weight, init=start, **keywords)
        self.labels_ = self.fit_.predict(rows).astype(np.int32)
        self._n_features_out = n_clusters

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.predict(rows).astype(np.int32)

    def transform(self, X: Any) -> np.ndarray:
        """The distance to each centre."""
        rows = self._rows(X)
        return self.fit_.distances(rows)


class KMeans(_CentreEstimator):
    """K-means, with the interface of `sklearn.cluster.KMeans`. NaN is a missing cell, and sparse data is an error.

    Args:
        n_clusters: the number of centres.
        init: "k-means++", the name of another of latentkit's starts, or an array of centres. By default kinds vary.
        n_init: the number of starts. "auto" uses latentkit's search, and 1 means one start and no moves.
        max_iter: the most passes in a run.
        tol: the share of the inertia that may remain to be gained. By default, latentkit's stopping rule.
        verbose: if not 0, show a progress bar.
        random_state: a seed, a NumPy `RandomState`, or None to draw a seed from NumPy's global generator.
        copy_x: accepted for compatibility, and has no effect.
        algorithm: likewise.

    Attributes:
        cluster_centers_: shape (n_clusters, n_features). The largest cluster is first, unless centres were given.
        labels_: the cluster of each row, shape (n_samples,).
        inertia_: the weighted sum of squared distances to the nearest centre.
        n_iter_: the number of passes of the winning run.
        fit_: the `latentkit.Fit`.

    Example:
        >>> from latentkit.sklearn import KMeans
        >>> kmeans = KMeans(2, n_init=1, random_state=0).fit([[0.0], [1.0], [2.0], [10.0], [12.0]])
        >>> kmeans.cluster_centers_.round(1).tolist(), kmeans.labels_.tolist()
        ([[1.0], [11.0]], [0, 0, 0, 1, 1])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: str | ArrayLike | None = None,
        n_init: int | Literal["auto"] | None = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        verbose: int = 0,
        random_state: Seed = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.verbose, self.random_state, self.copy_x, self.algorithm = verbose, random_state, copy_x, algorithm

    def _model(self, n_clusters: int) -> lk.Model:
        return lk.KMeans(n_clusters)

    def _default_scale(self) -> dict[str, Any]:
        return {"variance": 1.0}

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        rows = self._rows(X, True)
        sample_weight = np.full(len(rows), sample_weight) if np.isscalar(sample_weight) else sample_weight
        unit = mean_weight(sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight, float) / unit
        # The log-likelihood is -(cells / 2) log(inertia) plus a constant, which converts a share of the inertia.
        tol = None if self.tol is None else max(self.tol * rows.size / 2, 1e-12)
        try:
            self._fit_centres(self.n_clusters, self.init, rows, weights, tol=tol, progress=bool(self.verbose))
        except TooFewRowsError as error:
            if len(rows) < self.n_clusters:
                raise
            message = f"The data has only {error.distinct} distinct rows, so some of the centres are repeated."
            warnings.warn(message, lk.FitWarning, stacklevel=3)
            self._fit_centres(error.distinct, None, rows, weights)
        self.inertia_ = unit * (self.fit_.inertia or 0.0)
        if self._n_features_out < self.n_clusters:
            self.cluster_centers_ = np.resize(self.cluster_centers_, (self.n_clusters, rows.shape[1]))
        return self

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia."""
        squared = np.asarray(self.transform(X)).min(axis=1) ** 2
        return -float(np.nansum(squared if sample_weight is None else squared * sample_weight))


class SoftKMeans(_CentreEstimator, Density):
    """Soft K-means, in which each row belongs to every cluster with some probability.

    It has the methods of `KMeans`, and also `predict_proba` and `score_samples`. `score` is the mean log density.

    Args:
        n_clusters: the number of centres.
        stiffness: how sharply membership falls with the squared distance from a centre. By default it is estimated.
        init: "k-means++", the name of another of latentkit's starts, or an array of centres. By default kinds vary.
        n_init: the number of starts. "auto" uses latentkit's search, and 1 means one start and no moves.
        max_iter: the most passes in a run.
        random_state: a seed, a NumPy `RandomState`, or None to draw a seed from NumPy's global generator.

    Attributes:
        cluster_centers_: shape (n_clusters, n_features).
        stiffness_: the given or estimated stiffness, a number.
        labels_: the most probable cluster of each row, shape (n_samples,).
        n_iter_: the number of passes of the winning run.
        fit_: the `latentkit.Fit`.

    Example:
        >>> from latentkit.sklearn import SoftKMeans
        >>> soft = SoftKMeans(2, n_init=1, random_state=0).fit([[0.0], [1.0], [2.0], [10.0], [12.0]])
        >>> soft.predict_proba([[6.0]]).round(2).tolist()
        [[0.5, 0.5]]
    """

    _estimates = ("stiffness_",)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        stiffness: float | None = None,
        init: str | ArrayLike | None = None,
        n_init: int | Literal["auto"] | None = "auto",
        max_iter: int | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_clusters, self.stiffness, self.init, self.n_init = n_clusters, stiffness, init, n_init
        self.max_iter, self.random_state = max_iter, random_state

    def _model(self, n_clusters: int) -> lk.Model:
        return lk.SoftKMeans(n_clusters, self.stiffness)

    def _default_scale(self) -> dict[str, Any]:
        if self.stiffness is None:
            raise ValueError("Assigned centres need a stiffness. Give it, or fit first.")
        return {"stiffness": self.stiffness}

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit_centres(self.n_clusters, self.init, self._rows(X, True), None)
        self._set_estimates(stiffness_=float(self.fit_.estimates["stiffness"]))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.posterior(rows)
