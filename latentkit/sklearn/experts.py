"""Mixtures of experts as a regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

import latentkit as lk
from latentkit.sklearn.base import Estimator, all_or_nothing


class MixtureOfExperts(RegressorMixin, Estimator):
    """By default linear experts under a softmax gate. `coef_` and `intercept_` have the expert first."""

    _estimates = ("estimates_", "intercept_", "coef_")

    def __init__(
        self,
        n_components: int = 2,
        *,
        expert: Any = None,
        gate: Any = None,
        prior: Any = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.expert, self.gate, self.prior = n_components, expert, gate, prior
        self.n_init, self.max_iter, self.random_state = n_init, max_iter, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.target_tags.multi_output = False, True
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=2)
        model = lk.MixtureOfExperts(self.expert or lk.LinearRegression(), self.n_components, self.gate)
        options = {"prior": self.prior, "n_starts": self.n_init, "max_passes": self.max_iter}
        estimates, self._target_shape = self._fit(model, y, covariates=X, **options), y.shape[1:]
        self._show(estimates_=estimates)
        if (coefficients := estimates.get("coefficients")) is not None:
            self._show(intercept_=coefficients[..., 0], coef_=coefficients[..., 1:])
        return self

    def _covariates(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of the response, and on request its standard deviation."""
        rows = self._covariates(X)
        mean = self.fit_.predict_mean(covariates=rows)
        mean = mean[:, None] if self._target_shape and mean.ndim == 1 else mean
        return (mean, self.fit_.predict_variance(covariates=rows).reshape(mean.shape) ** 0.5) if return_std else mean

    def gate_probabilities(self, X: Any) -> np.ndarray:
        rows = self._covariates(X)
        return self.fit_.gate_probabilities(covariates=rows)
