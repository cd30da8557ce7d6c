"""The base classes of the estimators, and `LatentModel`, which wraps any model."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

import latentkit as lk
from latentkit.core.description import arguments_of
from latentkit.core.latent_model import LatentVariableModel
from latentkit.results.new_data import read_data
from latentkit.results.readonly import read_only
from latentkit.streams.pieces import by_row

F = TypeVar("F", bound=Callable[..., Any])
Seed = int | np.random.RandomState | None


def all_or_nothing(fit: F) -> F:
    """Decorate a `fit` method so that, if it fails, the estimator is unfitted and keeps nothing of an earlier fit."""

    @functools.wraps(fit)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
                delattr(self, name)
            raise

    return cast(F, call)


def mean_weight(sample_weight: Any) -> float:
    """The mean of the positive weights, or 1. In scikit-learn, the scale of the weights does not matter."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, float)
    positive = weights[(weights > 0) & np.isfinite(weights)]
    return float(positive.mean()) if positive.size else 1.0


class Estimator(BaseEstimator):
    random_state: Seed
    fit_: lk.Fit
    n_features_in_: int
    _estimates: ClassVar[
        tuple[str, ...]
    ] = ()  # fitted attributes that are read-only, since predictions come from `fit_`

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._estimates:
            raise ValueError(
                f"Predictions would not follow {name} if it were assigned. For a model with known parameters, use "
                "latentkit.from_estimates."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_estimates(**{name: state[name] for name in self._estimates if name in state})

    def _set_estimates(self, **estimates: Any) -> None:
        vars(self).update({name: read_only(values) for name, values in estimates.items()})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """Validate the shape and the column names of `X`, and convert it to floats. latentkit checks the values."""
        if not reset:
            if self._can_skip_checks(X):
                return X
            check_is_fitted(self)
        dtype: Any = [np.float64, np.float32]
        min_rows = 2 if reset else 1
        return validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False, ensure_min_samples=min_rows)

    def _can_skip_checks(self, X: Any) -> bool:
        """Whether `X` is sure to pass scikit-learn's checks, which take longer than a small prediction."""
        if type(X) is not np.ndarray or not hasattr(self, "fit_") or hasattr(self, "feature_names_in_"):
            return False
        return X.dtype.kind == "f" and X.shape[1:] == (self.n_features_in_,) and X.size > 0

    @property
    def _seed(self) -> int:
        """The seed for `random_state`. None draws one from NumPy's global generator, as in scikit-learn."""
        state = self.random_state
        return int(state) if isinstance(state, numbers.Integral) else int(check_random_state(state).randint(2**31))

    def _fit(self, model: lk.Model, data: Any, sample_weight: Any = None, **keywords: Any) -> dict[str, np.ndarray]:
        """Fit the model and return its estimates. As in scikit-learn, no value is taken for a missing-value code."""
        keywords = {"seed": self._seed, "keep_codes": True} | keywords
        self.fit_ = lk.fit(model, data, weights=sample_weight, **keywords)
        self.n_iter_, self.converged_ = self.fit_.n_passes, self.fit_.converged
        return self.fit_.estimates


class Density(Estimator):
    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density."""
        rows = self._rows(X)
        return self.fit_.log_prob(rows)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log density of the rows that have values."""
        return float(self.score_samples(X).sum() / self._count_observed(X))

    def _count_observed(self, X: Any) -> int:
        """The number of rows that have at least one value."""
        return _nonzero(np.count_nonzero(~np.isnan(self._rows(X)).all(axis=1)))


def _nonzero(count: float | np.integer) -> int:
    if not count:
        raise ValueError("No row has a value, so there is nothing to score.")
    return int(count)


def _has_components(estimator: "LatentModel") -> bool:
    return isinstance(estimator.model, LatentVariableModel)


class LatentModel(Estimator):
    """Any latentkit model as a scikit-learn estimator, for pipelines and grid searches.

    Tables are passed on as they are, so they may hold labels, and `options` may name their columns.

    Args:
        model: the model, such as `lk.Mixture(lk.Poisson(), 2)`.
        n_components: if given, it replaces the model's own number of components, so that a grid search can vary it.
        options: keywords of `latentkit.fit`. Those that go with the rows, such as `lengths`, also apply to `predict`
            and `score`, unless these are given keywords of their own.
        random_state: a seed, a NumPy `RandomState`, or None to draw a seed from NumPy's global generator.

    Attributes:
        estimates_: a dict of arrays, keyed and shaped like `Fit.estimates`.
        n_iter_: the number of passes of the winning run.
        converged_: whether that run converged.
        fit_: the `latentkit.Fit`.

    Example:
        >>> from latentkit.sklearn import LatentModel
        >>> X = np.array([[0], [1], [2], [1], [19], [21]])
        >>> mixture = LatentModel(lk.Mixture(lk.Poisson(), 2), options={"n_starts": 1}, random_state=0).fit(X)
        >>> mixture.estimates_["rates"].round(1).tolist()
        [[1.0], [20.0]]
    """

    _estimates = ("estimates_",)

    def __init__(
        self,
        model: lk.Model,
        n_components: int | None = None,
        options: dict[str, Any] | None = None,
        random_state: Seed = None,
    ) -> None:
        self.model, self.n_components, self.options, self.random_state = model, n_components, options, random_state

    def _rows(self, X: Any, reset: bool = False) -> Any:
        if not hasattr(X, "columns"):
            return super()._rows(X, reset)
        if not reset:
            check_is_fitted(self)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _row_keywords(self, X: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """`keywords`, plus the options that hold values for the rows. The fit remembers those that name columns."""
        options = self.options or {}
        n = np.shape(X)[0]
        names = ["covariates", "extras"]
        if "lengths" not in keywords and "groups" not in keywords:
            names += ["lengths", "groups"]
        kept = {name: options[name] for name in names if name not in keywords and options.get(name) is not None}
        kept = {name: values for name, values in kept.items() if name in ("lengths", "extras") or by_row(values)}
        for name, values in kept.items():
            if name == "extras":
                continue
            count = np.sum(values) if name == "lengths" else len(values)
            if count != n:
                raise ValueError(
                    f"options[{name!r}] is for {count:,} rows, and X has {n:,}. Pass {name}= for these rows or, for "
                    "cross-validation, name a column of a table in the options."
                )
        return kept | dict(keywords)

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        model, options = self.model, dict(self.options or {})
        if self.n_components is not None:
            model = type(model)(**arguments_of(model) | {"n_components": self.n_components})
        weights = options.pop("weights", None)
        weights = weights if sample_weight is None else sample_weight
        if options.get("tol") and not isinstance(sample_weight, str):
            options["tol"] *= mean_weight(sample_weight)
        self._set_estimates(estimates_=self._fit(model, self._rows(X, True), weights, **options))
        return self

    def predict(self, X: Any, **keywords: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.predict(rows, **self._row_keywords(rows, keywords))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)

    @available_if(_has_components)
    def predict_proba(self, X: Any, **keywords: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.posterior(rows, **self._row_keywords(rows, keywords))

    def score_samples(self, X: Any, **keywords: Any) -> np.ndarray:
        """The log density of each row or, for an HMM, each sequence."""
        rows = self._rows(X)
        return self.fit_.log_prob(rows, **self._row_keywords(rows, keywords))

    def score(self, X: Any, y: Any = None, **keywords: Any) -> float:
        """The log-likelihood divided by the number of rows that it covers. Rows with no values do not count."""
        rows = self._rows(X)
        count = _nonzero(read_data(self.fit_, rows, self._row_keywords(rows, keywords)).total_weight)
        return float(self.score_samples(X, **keywords).sum() / count)
