"""The Gaussian mixture."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

import latentkit as lk
from latentkit.sklearn.base import Density, Seed, all_or_nothing

STARTS = {"k-means++": "kmeans++", "random": "random-labels", "random_from_data": "random"}
SKLEARN_REG_COVAR = 1e-6  # scikit-learn's default, which is accepted without a warning


class GaussianMixture(Density):
    """A Gaussian mixture, with the interface of `sklearn.mixture.GaussianMixture`. NaN is a missing cell.

    Args:
        n_components: the number of components.
        covariance_type: "full", "tied", "diag", "spherical", or one of the three-letter codes in `lk.COVARIANCES`.
        tol: the log-likelihood per row that may remain to be gained. By default, latentkit's stopping rule.
        reg_covar: has no effect, since no ridge is added. Use `prior=True` to regularise.
        max_iter: the most passes in a run.
        n_init: the number of starts. By default it suits the data's size; 1 means one start and no moves.
        init_params: the kind of start, by scikit-learn's name or by latentkit's. By default the kinds vary.
        weights_init: proportions to start from, shaped like `weights_`.
        means_init: means to start from, shaped like `means_`.
        precisions_init: inverse covariances to start from, shaped like `covariances_`.
        random_state: a seed, a NumPy `RandomState`, or None to draw a seed from NumPy's global generator.
        warm_start: start from the previous fit, if there is one.
        verbose: if not 0, show a progress bar.
        verbose_interval: accepted for compatibility, and has no effect.
        prior: True, or an `lk.Prior`, for the posterior mode under priors that are scaled to the data.

    Attributes:
        weights_: shape (k,), for k components. The largest is first, unless a start was given.
        means_: shape (k, d), for d features.
        covariances_: shape (d, d) if tied, (k, d) if diag, (k,) if spherical, and otherwise (k, d, d).
        precisions_: their inverses, in the same shape.
        precisions_cholesky_: the Cholesky factors of those, in the same shape.
        lower_bound_: the final objective per row. `lower_bounds_` lists it for each pass.
        n_iter_: the number of passes of the winning run.
        converged_: whether that run converged.
        fit_: the `latentkit.Fit`.

    Example:
        >>> from latentkit.sklearn import GaussianMixture
        >>> X = np.random.default_rng(0).normal([[0], [0], [10]] * 100, 1)
        >>> mixture = GaussianMixture(2, n_init=1, random_state=0).fit(X)
        >>> mixture.weights_.round(2).tolist(), mixture.predict([[0.5], [9.0]]).tolist()
        ([0.67, 0.33], [0, 1])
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
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        prior: lk.Prior | bool | None = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.tol, self.reg_covar = tol, reg_covar
        self.max_iter, self.n_init, self.init_params, self.random_state = max_iter, n_init, init_params, random_state
        self.weights_init, self.means_init, self.precisions_init = weights_init, means_init, precisions_init
        self.warm_start, self.verbose, self.verbose_interval, self.prior = warm_start, verbose, verbose_interval, prior

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "density_estimator"
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        warm = self.warm_start and hasattr(self, "fit_")
        rows = self._rows(X, not warm)
        if self.reg_covar > SKLEARN_REG_COVAR:
            warnings.warn("reg_covar has no effect. To regularise the covariances, use prior=True.", stacklevel=2)
        given = self.fit_ if warm else self._initial_estimates(rows.shape[1])
        tol = self.tol
        if tol:  # scikit-learn's tolerance is per row, and latentkit's is for the total
            tol = tol * np.count_nonzero(~np.isnan(rows).all(axis=1))
        estimates = self._fit(
            lk.GaussianMixture(self.n_components, self.covariance_type),
            rows,
            init=given or STARTS.get(str(self.init_params), self.init_params),
            n_starts=None if given else self.n_init,
            tol=tol,
            max_passes=self.max_iter,
            prior=self.prior,
            progress=bool(self.verbose),
        )
        self._set_estimates(weights_=estimates["proportions"], means_=estimates["means"])
        self._set_estimates(covariances_=self._packed(estimates["covariances"]))
        self.lower_bounds_ = (self.fit_.history / self.fit_.n_obs).tolist()
        self.lower_bound_ = self.lower_bounds_[-1]
        return self

    def _initial_estimates(self, d: int) -> dict[str, Any]:
        given = {"proportions": self.weights_init, "means": self.means_init}
        if self.precisions_init is not None:
            values, k = np.asarray(self.precisions_init, float), self.n_components
            aligned = self.covariance_type in ("diag", "spherical")
            matrices = values.reshape(k, -1, 1) * np.eye(d) if aligned else np.broadcast_to(values, (k, d, d))
            given["covariances"] = np.linalg.inv(matrices)
        return {name: values for name, values in given.items() if values is not None}

    def _packed(self, matrices: np.ndarray) -> np.ndarray:
        """Reduce full matrices of shape (k, d, d) to the shape that scikit-learn uses for this covariance type."""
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
        """The Bayesian information criterion, where lower is better. A row with no values does not count."""
        return float(-2 * self.score_samples(X).sum() + np.log(self._count_observed(X)) * self.fit_.n_params)

    def aic(self, X: Any) -> float:
        return float(-2 * self.score_samples(X).sum() + 2 * (self.fit_.n_params or 0))
