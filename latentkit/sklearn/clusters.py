"""K-means and soft K-means."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

import latentkit as lk
from latentkit.models.components import TooFewRowsError
from latentkit.sklearn.base import Density, Estimator, all_or_nothing, mean_weight


class _Centres(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    n_clusters: int
    init: Any
    n_init: Any
    max_iter: int | None

    @property
    def cluster_centers_(self) -> np.ndarray:
        """Centres that are assigned here are used from then on."""
        check_is_fitted(self)
        return self.fit_.estimates["means"]

    @cluster_centers_.setter
    def cluster_centers_(self, centres: Any) -> None:
        centres, old = check_array(centres), getattr(self, "fit_", None)
        if old is not None and centres.shape[1] != old.n_columns:
            raise ValueError(f"The centres have {centres.shape[1]} columns, and the data had {old.n_columns}.")
        estimates = self._scale() if old is None else old.estimates
        estimates = estimates | {"means": centres, "shares": np.full(len(centres), 1 / len(centres))}
        self.fit_ = lk.from_estimates(self._model(len(centres)), estimates)
        self._n_features_out, self.n_features_in_ = centres.shape

    def _scale(self) -> dict[str, Any]:
        """The estimate that centres need beside them, when nothing has been fitted."""
        raise NotImplementedError

    def _model(self, n_clusters: int) -> lk.Model:
        raise NotImplementedError

    def _fit_centres(self, n_clusters: int, init: Any, rows: Any, sample_weight: Any, **keywords: Any) -> None:
        named = isinstance(init, str | None)
        init = ("kmeans++" if init == "k-means++" else init) if named else {"means": init}
        keywords |= {"n_starts": self.n_init if named and self.n_init != "auto" else None, "max_passes": self.max_iter}
        self._fit(self._model(n_clusters), rows, sample_weight, init=init, **keywords)
        self.labels_, self._n_features_out = self.fit_.predict(rows).astype(np.int32), n_clusters

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.predict(rows).astype(np.int32)

    def transform(self, X: Any) -> np.ndarray:
        """The distance to each centre."""
        rows = self._rows(X)
        return self.fit_.distances(rows)


class KMeans(_Centres):
    """`tol` is the share of the inertia that may remain to be gained. `copy_x` and `algorithm` change no result."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = None,
        n_init: Any = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.verbose, self.random_state, self.copy_x, self.algorithm = verbose, random_state, copy_x, algorithm

    def _model(self, n_clusters: int) -> lk.Model:
        return lk.KMeans(n_clusters)

    def _scale(self) -> dict[str, Any]:
        return {"variance": 1.0}

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        rows = self._rows(X, True)
        sample_weight = np.full(len(rows), sample_weight) if np.isscalar(sample_weight) else sample_weight
        unit = mean_weight(sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight, float) / unit
        # A share of the inertia is that share of half a nat for each cell.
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


class SoftKMeans(_Centres, Density):
    """The stiffness is estimated unless it is given. `score` is the mean log density."""

    _estimates = ("stiffness_",)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        stiffness: float | None = None,
        init: Any = None,
        n_init: Any = "auto",
        max_iter: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.stiffness, self.init, self.n_init = n_clusters, stiffness, init, n_init
        self.max_iter, self.random_state = max_iter, random_state

    def _model(self, n_clusters: int) -> lk.Model:
        return lk.SoftKMeans(n_clusters, self.stiffness)

    def _scale(self) -> dict[str, Any]:
        if self.stiffness is None:
            raise ValueError("Assigned centres need a stiffness. Give it, or fit first.")
        return {"stiffness": self.stiffness}

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit_centres(self.n_clusters, self.init, self._rows(X, True), None)
        self._show(stiffness_=float(self.fit_.estimates["stiffness"]))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.posterior(rows)
