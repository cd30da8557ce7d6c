"""Factor analysis."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import latentkit as lk
from latentkit.core.module import replace
from latentkit.families.factor_analyser import max_factors
from latentkit.sklearn.base import Density, Seed, all_or_nothing


class _Unlimited(lk.FactorAnalyser):
    """A factor analyser that allows one factor per column, as scikit-learn does and as scripts for it expect."""

    def most(self, n_columns: int) -> int:
        return n_columns


class FactorAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Density):
    """Factor analysis, with the interface of `sklearn.decomposition.FactorAnalysis`. NaN is a missing cell.

    Args:
        n_components: the number of factors. By default, as many as are identified; more give a warning.
        tol: stop when the log-likelihood is estimated to be this near its limit.
        copy: accepted for compatibility, and has no effect.
        max_iter: the most passes in a run.
        svd_method: accepted for compatibility, and has no effect.
        iterated_power: likewise.
        rotation: "varimax", "promax", "oblimin" or None.
        random_state: a seed, a NumPy `RandomState`, or None to draw a seed from NumPy's global generator.

    Attributes:
        components_: the loadings, shape (n_components, n_features).
        noise_variance_: shape (n_features,).
        mean_: shape (n_features,).
        loglike_: the log-likelihood after each pass, as a list.
        n_iter_: the number of passes of the winning run.
        fit_: the `latentkit.Fit`.

    Example:
        >>> from latentkit.sklearn import FactorAnalysis
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(200, 1)) + rng.normal(size=(200, 4))
        >>> factors = FactorAnalysis(1).fit(X)
        >>> factors.components_.shape, factors.transform(X).shape
        ((1, 4), (200, 1))
    """

    _estimates = ("components_", "noise_variance_", "mean_")
    components_: np.ndarray
    noise_variance_: np.ndarray

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float | None = None,
        copy: bool = True,
        max_iter: int | None = None,
        svd_method: str = "randomized",
        iterated_power: int = 3,
        rotation: str | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_components, self.tol, self.copy, self.max_iter = n_components, tol, copy, max_iter
        self.svd_method, self.iterated_power = svd_method, iterated_power
        self.rotation, self.random_state = rotation, random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        rows = self._rows(X, True)
        n, d = rows.shape
        if d == 1:
            raise ValueError("Factor analysis needs at least two columns, got n_features = 1.")
        count = max(1, min(max_factors(d), n - 2)) if self.n_components is None else self.n_components
        model = lk.FactorAnalysis(count, rotation=self.rotation)
        if count > max_factors(d):
            model = replace(model, family=_Unlimited(count))  # pyright: ignore[reportCallIssue]
            message = f"With {d} columns, {count} factors are not identified: other loadings fit just as well."
            warnings.warn(message, lk.FitWarning, stacklevel=2)
        estimates = self._fit(model, rows, tol=self.tol, max_passes=self.max_iter)
        self._set_estimates(
            components_=estimates["loadings"].T, noise_variance_=estimates["noise"], mean_=estimates["means"]
        )
        self.loglike_ = self.fit_.history.tolist()
        self._n_features_out = count
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The factors' posterior means."""
        rows = self._rows(X)
        return self.fit_.predict(rows)

    def get_covariance(self) -> np.ndarray:
        check_is_fitted(self)
        correlations = self.fit_.estimates.get("factor_correlations", np.eye(len(self.components_)))
        return self.components_.T @ correlations @ self.components_ + np.diag(self.noise_variance_)

    def get_precision(self) -> np.ndarray:
        return np.linalg.inv(self.get_covariance())
