"""What the estimators share, and the one that wraps any model."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

import latentkit as lk
from latentkit.engine.contract import Discrete
from latentkit.readonly import read_only
from latentkit.streams.pieces import by_row

F = TypeVar("F", bound=Callable[..., Any])


def all_or_nothing(fit: F) -> F:
    """After a `fit` that fails, the estimator is not fitted, and holds nothing of an earlier fit."""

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
    """Of those that are positive. In scikit-learn, weights have no scale."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, float)
    positive = weights[(weights > 0) & np.isfinite(weights)]
    return float(positive.mean()) if positive.size else 1.0


class Estimator(BaseEstimator):
    random_state: Any
    fit_: lk.Fit
    n_features_in_: int
    _estimates: ClassVar[tuple[str, ...]] = ()  # the attributes that show the model which predicts

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._estimates:
            raise ValueError(
                f"Predictions would not follow {name} if it were assigned. For a model with known parameters, use "
                "latentkit.from_estimates."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._show(**{name: state[name] for name in self._estimates if name in state})

    def _show(self, **estimates: Any) -> None:
        vars(self).update({name: read_only(values) for name, values in estimates.items()})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """The values themselves are checked by latentkit."""
        if not reset:
            if self._passes(X):
                return X
            check_is_fitted(self)
        dtype: Any = [np.float64, np.float32]
        return validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False, ensure_min_samples=1 + reset)

    def _passes(self, X: Any) -> bool:
        """Whether scikit-learn's checks, which take longer than a small prediction, are sure to have nothing to say."""
        if type(X) is not np.ndarray or not hasattr(self, "fit_") or hasattr(self, "feature_names_in_"):
            return False
        return X.dtype.kind == "f" and X.shape[1:] == (self.n_features_in_,) and X.size > 0

    @property
    def _seed(self) -> int:
        """None draws one from NumPy's global generator, as scikit-learn does."""
        state = self.random_state
        return int(state) if isinstance(state, numbers.Integral) else int(check_random_state(state).randint(2**31))

    def _fit(self, model: lk.Model, data: Any, sample_weight: Any = None, **keywords: Any) -> dict[str, np.ndarray]:
        """Like scikit-learn's own, the estimators take every value for a real one."""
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
        return float(self.score_samples(X).sum() / self._count(X))

    def _count(self, X: Any) -> int:
        """Of the rows that have values."""
        return _some(np.count_nonzero(~np.isnan(self._rows(X)).all(axis=1)))


def _some(count: Any) -> int:
    if not count:
        raise ValueError("No row has a value, so there is nothing to score.")
    return int(count)


def _has_components(estimator: "LatentModel") -> bool:
    return isinstance(estimator.model, Discrete)


class LatentModel(Estimator):
    """Any latentkit `model`. `options` are keywords of `latentkit.fit`.

    `n_components`, if given, replaces the model's own, so that a grid search can vary it. Tables are passed on as they
    are, so they may hold labels, and `options` may name their columns. Options that go with the rows, such as
    `lengths`, also hold for the other methods, unless those are given keywords of their own.
    """

    _estimates = ("estimates_",)

    def __init__(
        self,
        model: Any,
        n_components: int | None = None,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.model, self.n_components, self.options, self.random_state = model, n_components, options, random_state

    def _rows(self, X: Any, reset: bool = False) -> Any:
        if not hasattr(X, "columns"):
            return super()._rows(X, reset)
        if not reset:
            check_is_fitted(self)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _describing(self, X: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords, and the options that go with the rows. The fit itself remembers those that name columns."""
        options, n = self.options or {}, np.shape(X)[0]
        names = ["covariates", "extras"] + (
            ["lengths", "groups"] if not keywords.keys() & {"lengths", "groups"} else []
        )
        kept = {name: options[name] for name in names if name not in keywords and options.get(name) is not None}
        kept = {name: values for name, values in kept.items() if name in ("lengths", "extras") or by_row(values)}
        for name, values in kept.items():
            if name != "extras" and (count := np.sum(values) if name == "lengths" else len(values)) != n:
                raise ValueError(
                    f"options[{name!r}] is for {count:,} rows, and X has {n:,}. Pass {name}= for these rows or, for "
                    "cross-validation, name a column of a table in the options."
                )
        return kept | dict(keywords)

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        model, options = self.model, dict(self.options or {})
        if self.n_components is not None:
            model = type(model)(**model.arguments() | {"n_components": self.n_components})
        weights = options.pop("weights", None)
        weights = weights if sample_weight is None else sample_weight
        if options.get("tol") and not isinstance(sample_weight, str):
            options["tol"] *= mean_weight(sample_weight)
        self._show(estimates_=self._fit(model, self._rows(X, True), weights, **options))
        return self

    def predict(self, X: Any, **keywords: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.predict(rows, **self._describing(rows, keywords))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)

    @available_if(_has_components)
    def predict_proba(self, X: Any, **keywords: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.fit_.posterior(rows, **self._describing(rows, keywords))

    def score_samples(self, X: Any, **keywords: Any) -> np.ndarray:
        """The log density of each row or, for an HMM, each sequence."""
        rows = self._rows(X)
        return self.fit_.log_prob(rows, **self._describing(rows, keywords))

    def score(self, X: Any, y: Any = None, **keywords: Any) -> float:
        """The log-likelihood over the number of rows that it explains, which leaves out those with no values."""
        rows = self._rows(X)
        count = _some(self.fit_.read(rows, **self._describing(rows, keywords)).total_weight)
        return float(self.score_samples(X, **keywords).sum() / count)
