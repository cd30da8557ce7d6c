"""Factor analysis."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

import latentkit as lk
from latentkit.engine.contract import replace
from latentkit.families.factor_analyser import most_factors
from latentkit.sklearn.base import Density, all_or_nothing


class _Unlimited(lk.FactorAnalyser):
    """scikit-learn allows a factor for each column, and its scripts rely on that."""

    def most(self, n_columns: int) -> int:
        return n_columns


class FactorAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Density):
    """By default it has as many factors as the data can tell apart.

    `copy`, `svd_method` and `iterated_power` change no result.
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
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.tol, self.copy, self.max_iter = n_components, tol, copy, max_iter
        self.svd_method, self.iterated_power = svd_method, iterated_power
        self.rotation, self.random_state = rotation, random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        n, d = (rows := self._rows(X, True)).shape
        if d == 1:
            raise ValueError("Factor analysis needs at least two columns, got n_features = 1.")
        count = max(1, min(most_factors(d), n - 2)) if self.n_components is None else self.n_components
        model = lk.FactorAnalysis(count, rotation=self.rotation)
        if count > most_factors(d):
            model = replace(model, family=_Unlimited(count))  # pyright: ignore[reportCallIssue]
            message = f"With {d} columns, {count} factors are not identified: other loadings fit just as well."
            warnings.warn(message, lk.FitWarning, stacklevel=2)
        estimates = self._fit(model, rows, tol=self.tol, max_passes=self.max_iter)
        self._show(components_=estimates["loadings"].T, noise_variance_=estimates["noise"], mean_=estimates["means"])
        self.loglike_, self._n_features_out = self.fit_.history.tolist(), count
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
