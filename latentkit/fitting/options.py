"""The keywords that `fit`, `steps` and `select` share, checked before any work starts."""

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from latentkit._util.checks import counted, known_keywords, one_of, whole_number
from latentkit._util.forking import refuse_if_forked
from latentkit.core.composite import descendants
from latentkit.core.description import arguments_of, places_components
from latentkit.core.family import Family
from latentkit.core.model import Model
from latentkit.core.prior import Prior
from latentkit.core.records import Units
from latentkit.data.codes import refuse_codes
from latentkit.data.conditions import refuse_reordered
from latentkit.data.dataset import Dataset
from latentkit.data.intake import refuse_lost_precision
from latentkit.data.moments import Covariance
from latentkit.data.schema import Schema
from latentkit.data.tables import as_source, is_table
from latentkit.engine.algorithms import Algorithm, Squarem
from latentkit.engine.preparation import is_built_in
from latentkit.engine.search import NamedStart
from latentkit.latent.markov import starts as chain_starts
from latentkit.partitions import lines, starts
from latentkit.reading.rows import Columns, Given, WeightedKeywords, label_columns, read, refuse_unread
from latentkit.results.record import Record, schema_of
from latentkit.streams.sources import is_stream, unmapped
from latentkit.streams.stream import streamed

MAX_STARTS = 100_000
MIN_DEFAULT_TOL = 1e-8
STARTS = starts.STARTS | chain_starts.STARTS | lines.STARTS


class Keywords(WeightedKeywords, total=False):
    """The keywords of `fit`, for type checkers. `Options` has their defaults."""

    init: Any
    fixed: Mapping[str, Any] | None
    prior: Prior | bool | None
    n_starts: int | None
    algorithm: Algorithm | None
    max_passes: int
    tol: float | None
    seed: int
    dtype: DTypeLike
    progress: bool | None
    checkpoint: str | os.PathLike[str] | None
    keep_codes: bool | None


@dataclass
class Options:
    columns: Columns | None = None
    covariates: Any = None
    extras: Mapping[str, Any] | None = None
    groups: Any = None
    lengths: Any = None
    weights: Any = None
    survey_weights: Any = None
    labels: Any = None
    init: Any = None
    fixed: Mapping[str, Any] | None = None
    prior: Any = None
    n_starts: int | None = None
    algorithm: Algorithm = field(default_factory=Squarem)
    max_passes: int = 10_000
    tol: float | None = None
    seed: int = 0
    dtype: Any = "float64"
    progress: bool | None = None
    checkpoint: str | os.PathLike[str] | None = None
    keep_codes: bool = False
    models: InitVar[Sequence[Model]] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any], models: Sequence[Model]) -> "Options":
        """Check the user's keywords and build the options. None stands for a keyword's default."""
        known_keywords(keywords, (option.name for option in fields(cls)))
        return cls(**{name: value for name, value in keywords.items() if value is not None}, models=models)

    def __post_init__(self, models: Sequence[Model]) -> None:
        refuse_if_forked()
        # Estimates that place no component, such as transitions alone, only constrain the search.
        unplaced = isinstance(self.init, Mapping) and not any(places_components(each, self.init) for each in models)
        self.searches = self.init is None or isinstance(self.init, str) or unplaced
        if self.weights is not None and self.survey_weights is not None:
            raise ValueError("Give weights, which count repeats, or survey_weights, but not both.")
        if not isinstance(self.fixed, Mapping | None):
            raise ValueError(f"fixed must be a dict of estimates, such as {{'means': ...}}; got {self.fixed!r}.")
        if not isinstance(self.prior, Prior | bool | None):
            raise ValueError(f"prior must be True, False or an lk.Prior(...); got {self.prior!r}.")
        if isinstance(self.prior, bool):
            self.prior = Prior() if self.prior else None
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
    def named_start(self) -> NamedStart | None:
        """The kind of start that `init` names, if it names one."""
        return NamedStart(self.init, STARTS[self.init]) if isinstance(self.init, str) else None

    @property
    def given_estimates(self) -> bool:
        return isinstance(self.init, Record | Mapping)

    def datasets(self, models: Sequence[Model], data: Any) -> list[Dataset]:
        """The data for each model. Models that read it alike share one copy."""
        datasets = self._datasets(models, data)
        if not (self.keep_codes or isinstance(data, Covariance)):
            for dataset in dict.fromkeys(datasets):
                refuse_codes(dataset)
        return datasets

    def _datasets(self, models: Sequence[Model], data: Any) -> list[Dataset]:
        known = schema_of(self.init)._replace(classes=self.init.classes) if isinstance(self.init, Record) else None
        refuse_unread(models, self.covariates, self.extras)
        survey = self.survey_weights is not None
        given = Given(
            self.groups,
            self.lengths,
            self.survey_weights if survey else self.weights,
            self.covariates,
            self.extras,
            self.labels,
        )
        lags = max(model.inputs().lags for model in models)  # all models must explain the same rows
        if survey:
            data = unmapped(data)
        if is_stream(data):
            if survey:
                raise ValueError("survey_weights need the data in memory. Or scale them to a mean of 1, as weights.")
            return self._streamed(models, data, given, lags, known)
        if self.groups is None and self.lengths is None and (lags or any(m.units is Units.SEQUENCES for m in models)):
            _refuse_equal_lists(data)
        besides = given.columns()
        refuse_reordered(data, {**given.by_name(), "init": self.init})
        if isinstance(data, Covariance):
            if not all(model.inputs().moments_suffice for model in models) or any(each is not None for each in given):
                raise ValueError("A covariance matrix serves only factor analysis, and takes no groups or weights.")
            given, data = Given(weights=data.weights), data.source(self.columns)
        sources, found, datasets = {}, {}, []
        for model in models:
            chosen = ()
            if self.columns is None and is_table(data):
                chosen = model.inputs().columns or ()
            if chosen not in sources:
                sources[chosen] = as_source(data, chosen or self.columns, besides)
            source = sources[chosen]
            if source.place.lengths is not None and not lags and all(each.units is Units.ROWS for each in models):
                _refuse_rows_as_units(data, source.place.lengths)
            labels = label_columns(model, source, known, tuple(self.extras or ()))
            key = chosen, tuple(labels.items()), model.units is Units.SEQUENCES
            if key not in found:
                found[key] = dataset = read(model, source, self.dtype, labels, given, lags, known)
                if dataset.n == 0:
                    or_lag = ", or is a lag" if lags else ""
                    raise ValueError(f"No row is left to fit: every row is empty or has weight zero{or_lag}.")
                if dataset.incomplete and len(empty := np.flatnonzero(~dataset.conditions.observed.any(axis=0))):
                    raise ValueError(f"Column {dataset.schema.name(empty[0])} has no values. Leave it out.")
                refuse_lost_precision(dataset, source)
                found[key] = dataset.reweighted(dataset.n / dataset.weights.sum(dtype=float)) if survey else dataset
            datasets.append(found[key])
        return datasets

    def _streamed(
        self, models: Sequence[Model], data: Any, given: Given, lags: int, known: Schema | None
    ) -> list[Dataset]:
        def kind(model: Model) -> Any:
            """Models of one kind read the data alike."""
            inputs = model.inputs()
            if inputs.values is None and inputs.columns is None and is_built_in(model):
                return model.units, None
            families = [each for each in descendants(model) if isinstance(each, Family)] or [model]
            return model.units, repr([(each, arguments_of(each) if is_built_in(each) else None) for each in families])

        found = {}
        for key in dict.fromkeys(map(kind, models)):
            alike = [model for model in models if kind(model) == key]
            found[key] = streamed(alike, data, self.columns, given, self.dtype, lags, known, self.seed)
        return [found[kind(model)] for model in models]

    def tolerance(self, model: Model, data: Dataset) -> float:
        if self.tol is not None:
            return float(self.tol)
        tol = max(model.hints().default_tolerance(data.n_effective, data.x.shape[1]), MIN_DEFAULT_TOL)
        return tol * data.total_weight / data.n_effective


def _refuse_equal_lists(data: Any) -> None:
    """For a model of sequences, refuse lists of equal length: each could be a sequence, or each could be a step."""
    if not (isinstance(data, list | tuple) and data and all(isinstance(item, list | tuple) for item in data)):
        return
    length = len(data[0])
    if all(len(item) == length for item in data) and length > 1 and np.ndim(data[0][0]) == 0:
        raise ValueError(
            f"{counted(len(data), 'list')} of {length:,} values could be sequences of {length:,} steps, or the rows "
            f"of one sequence with {length:,} columns. For sequences pass [np.array(each) for each in data], and for "
            "rows pass np.array(data)."
        )


def _refuse_rows_as_units(data: Any, lengths: np.ndarray) -> None:
    """For a model of independent rows, refuse data that reads as sequences but was probably meant as rows."""
    if not isinstance(data, list | tuple):
        raise ValueError(f"The data must be rows by columns, or one column; got shape {data.shape}.")
    if isinstance(data[0], list | tuple) and np.ndim(data[0]) == 1:
        raise ValueError(f"The data must be rectangular, but its rows have {lengths.min()} to {lengths.max()} values.")
    if len(lengths) > 1 and lengths[0] > 1 and np.ptp(lengths) == 0 and np.ndim(data[0]) == 1:
        raise ValueError(
            f"A list of {len(lengths):,} arrays of {lengths[0]} values could be rows, or groups of one column. "
            "For rows pass np.array(data), and for groups give each array the shape (n, 1)."
        )
