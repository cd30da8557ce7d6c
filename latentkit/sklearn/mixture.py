"""The Gaussian mixture."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

import latentkit as lk
from latentkit.sklearn.base import Density, all_or_nothing

STARTS = {"k-means++": "kmeans++", "random": "random-labels", "random_from_data": "random"}


class GaussianMixture(Density):
    """`covariance_type` may also be a three-letter code. `tol` is a row's, and None means latentkit's default.

    No ridge is added, so `reg_covar` does nothing; `prior=True` regularises instead.
    """

    _estimates = ("weights_", "means_", "covariances_")

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float = 0.0,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        prior: Any = None,
    ) -> None:
        self.n_components, self.covariance_type, self.tol, self.reg_covar = (
            n_components,
            covariance_type,
            tol,
            reg_covar,
        )
        self.max_iter, self.n_init, self.init_params, self.random_state = max_iter, n_init, init_params, random_state
        self.weights_init, self.means_init, self.precisions_init = weights_init, means_init, precisions_init
        self.warm_start, self.verbose, self.verbose_interval, self.prior = warm_start, verbose, verbose_interval, prior

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "density_estimator"
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        warm = self.warm_start and hasattr(self, "fit_")
        rows = self._rows(X, not warm)
        if self.reg_covar > 1e-6:
            warnings.warn("reg_covar has no effect. To regularise the covariances, use prior=True.", stacklevel=2)
        given = self.fit_ if warm else self._given(rows.shape[1])
        estimates = self._fit(
            lk.GaussianMixture(self.n_components, self.covariance_type),
            rows,
            init=given or STARTS.get(str(self.init_params), self.init_params),
            n_starts=None if given else self.n_init,
            tol=self.tol and self.tol * np.count_nonzero(~np.isnan(rows).all(axis=1)),
            max_passes=self.max_iter,
            prior=self.prior,
            progress=bool(self.verbose),
        )
        self._show(weights_=estimates["proportions"], means_=estimates["means"])
        self._show(covariances_=self._packed(estimates["covariances"]))
        self.lower_bounds_ = (self.fit_.history / self.fit_.n_obs).tolist()
        self.lower_bound_ = self.lower_bounds_[-1]
        return self

    def _given(self, d: int) -> dict[str, Any]:
        given = {"proportions": self.weights_init, "means": self.means_init}
        if self.precisions_init is not None:
            values, k = np.asarray(self.precisions_init, float), self.n_components
            aligned = self.covariance_type in ("diag", "spherical")
            matrices = values.reshape(k, -1, 1) * np.eye(d) if aligned else np.broadcast_to(values, (k, d, d))
            given["covariances"] = np.linalg.inv(matrices)
        return {name: values for name, values in given.items() if values is not None}

    def _packed(self, matrices: np.ndarray) -> np.ndarray:
        """In the shape that scikit-learn has for the type."""
        shapes = {"tied": matrices[0], "diag": matrices.diagonal(axis1=1, axis2=2), "spherical": matrices[:, 0, 0]}
        return shapes.get(self.covariance_type, matrices)

    @property
    def precisions_cholesky_(self) -> np.ndarray:
        return self._packed(np.linalg.inv(np.linalg.cholesky(self.fit_.estimates["covariances"])).mT)

    @property
    def precisions_(self) -> np.ndarray:
        return self._packed(np.linalg.inv(self.fit_.estimates["covariances"]))

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.predict(rows)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.posterior(rows)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        rows, labels = self.fit_.sample(n_samples, seed=self._seed)
        order = np.argsort(labels.astype(np.int16), kind="stable")
        return rows.take(order, axis=0), labels[order]

    def bic(self, X: Any) -> float:
        """A row with no values does not count."""
        return float(-2 * self.score_samples(X).sum() + np.log(self._count(X)) * self.fit_.n_params)

    def aic(self, X: Any) -> float:
        return float(-2 * self.score_samples(X).sum() + 2 * (self.fit_.n_params or 0))
