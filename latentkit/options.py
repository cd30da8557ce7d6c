"""The keywords that `fit`, `steps` and `select` share, checked before any work starts."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

import numpy as np

from latentkit.checks import listed, one_of, suggest, whole_number
from latentkit.data.dataset import Dataset, as_dataset
from latentkit.data.tables import as_source
from latentkit.engine.algorithms import Algorithm, Squarem
from latentkit.engine.contract import Model
from latentkit.engine.starts import STARTS
from latentkit.result import Fit

MAX_STARTS = 100_000


class Keywords(TypedDict, total=False):
    columns: Any
    weights: Any
    init: Any
    n_starts: int | None
    algorithm: Algorithm | None
    max_passes: int
    tol: float | None
    seed: int
    dtype: Any
    progress: bool | None


@dataclass
class Options:
    columns: Any = None
    weights: Any = None
    init: Any = None
    n_starts: int | None = None
    algorithm: Algorithm = field(default_factory=Squarem)
    max_passes: int = 10_000
    tol: float | None = None
    seed: int = 0
    dtype: Any = "float64"
    progress: bool | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """None stands for a keyword's default."""
        known = [option.name for option in fields(cls)]
        for name in keywords.keys() - set(known):
            raise TypeError(f"There is no keyword {name!r}.{suggest(name, known)} The keywords are {listed(known)}.")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        if self.n_starts is not None:
            self.n_starts = whole_number("n_starts", self.n_starts, 1, MAX_STARTS)
        self.max_passes = whole_number("max_passes", self.max_passes, 0 if self.given_estimates else 1)
        self.seed = whole_number("seed", self.seed, 0)
        if self.tol is not None and not (isinstance(self.tol, numbers.Real) and 0 <= float(self.tol) < np.inf):
            raise ValueError(f"tol must be a finite number, 0 or more, got {self.tol!r}.")
        if not isinstance(self.algorithm, Algorithm):
            raise ValueError(f"algorithm must be an instance of Algorithm, such as lk.EM(); got {self.algorithm!r}.")
        name = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        self.dtype = np.dtype(one_of("dtype", name, ["float64", "float32"]))
        if isinstance(self.init, str):
            one_of("init", self.init, STARTS)
        if not self.searches and self.n_starts not in (None, 1):
            raise ValueError(f"init gives the one start, so n_starts={self.n_starts} has no meaning. Leave one out.")

    @property
    def searches(self) -> bool:
        return self.init is None or isinstance(self.init, str)

    @property
    def given_estimates(self) -> bool:
        return isinstance(self.init, Fit | Mapping)

    def dataset(self, data: Any) -> Dataset:
        source = as_source(data, self.columns, besides=[self.weights])
        weights = None if self.weights is None else source.per_row("weights", self.weights)
        dataset = as_dataset(source, weights, self.dtype)
        if dataset.n == 0:
            raise ValueError("No row is left to fit: every row is empty or has weight zero.")
        dataset.refuse_lost_precision(source)
        return dataset

    def tolerance(self, model: Model, data: Dataset) -> float:
        if self.tol is not None:
            return float(self.tol)
        return max(model.tolerance(data.n_effective, data.x.shape[1]), 1e-8) * data.total_weight / data.n_effective
