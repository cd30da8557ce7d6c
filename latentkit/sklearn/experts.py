"""Mixtures of experts as a regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

import latentkit as lk
from latentkit.latent.gates import Gate
from latentkit.sklearn.base import Estimator, Seed, all_or_nothing


class MixtureOfExperts(RegressorMixin, Estimator):
    """A mixture of regressions whose weights depend on the features, as a scikit-learn regressor.

    `predict` gives the mean of the response. Unlike the other estimators, this one does not accept NaN.

    Args:
        n_components: the number of experts.
        expert: their family, by default `lk.LinearRegression()`.
        gate: the gate, by default `lk.SoftmaxGate()`.
        prior: True, or an `lk.Prior`, for the posterior mode under priors that are scaled to the data.
        n_init: the number of starts. By default it suits the data's size; 1 means one start and no moves.
        max_iter: the most passes in a run.
        random_state: a seed, a NumPy `RandomState`, or None to draw a seed from NumPy's global generator.

    Attributes:
        coef_: the slopes, if the experts have coefficients. For one target, shape (n_components, n_features).
        intercept_: their intercepts. For one target, shape (n_components,).
        estimates_: all estimates, including the gate's, keyed and shaped like `Fit.estimates`.
        n_iter_: the number of passes of the winning run.
        fit_: the `latentkit.Fit`.

    Example:
        >>> from latentkit.sklearn import MixtureOfExperts
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(0, 1, (100, 1))
        >>> y = rng.choice([0, 10], 100) + 2 * X[:, 0] + rng.normal(0, 0.1, 100)
        >>> experts = MixtureOfExperts(2, random_state=0).fit(X, y)
        >>> experts.coef_.round().tolist()
        [[2.0], [2.0]]
    """

    _estimates = ("estimates_", "intercept_", "coef_")

    def __init__(
        self,
        n_components: int = 2,
        *,
        expert: Any = None,
        gate: Gate | None = None,
        prior: lk.Prior | bool | None = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components, self.expert, self.gate, self.prior = n_components, expert, gate, prior
        self.n_init, self.max_iter, self.random_state = n_init, max_iter, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = False
        tags.target_tags.multi_output = True
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=2)
        model = lk.MixtureOfExperts(self.expert or lk.LinearRegression(), self.n_components, self.gate)
        options = {"prior": self.prior, "n_starts": self.n_init, "max_passes": self.max_iter}
        estimates = self._fit(model, y, covariates=X, **options)
        self._target_shape = y.shape[1:]
        self._set_estimates(estimates_=estimates)
        if (coefficients := estimates.get("coefficients")) is not None:
            self._set_estimates(intercept_=coefficients[..., 0], coef_=coefficients[..., 1:])
        return self

    def _covariates(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of the response or, with `return_std`, the mean and the standard deviation."""
        rows = self._covariates(X)
        mean = self.fit_.predict_mean(covariates=rows)
        mean = mean[:, None] if self._target_shape and mean.ndim == 1 else mean
        return (mean, self.fit_.predict_variance(covariates=rows).reshape(mean.shape) ** 0.5) if return_std else mean

    def gate_probabilities(self, X: Any) -> np.ndarray:
        """The probability of each expert given the features, of shape (n_samples, n_components)."""
        rows = self._covariates(X)
        return self.fit_.gate_probabilities(covariates=rows)
