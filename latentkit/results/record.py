"""The result of a fit as plain data. All that can be done with a result is a function of this record."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from latentkit.core.model import Model, model_name
from latentkit.core.parameters import Estimates, Params
from latentkit.core.prior import Prior
from latentkit.core.records import Inputs, Units
from latentkit.data.dataset import Dataset
from latentkit.data.schema import Alphabet, Schema
from latentkit.data.tables import ColumnPositions
from latentkit.engine.loop import Status
from latentkit.engine.online import Memory
from latentkit.engine.search import SearchReport
from latentkit.models.kmeans import KMeans
from latentkit.results.readonly import ReadOnlyEstimates, read_only

T = TypeVar("T")


class Resumable(NamedTuple):
    """What `update` goes on from."""

    memory: Memory
    order: np.ndarray  # of the fit's components among those of the memory


class Internal(NamedTuple):
    """What the package keeps for its own use. The last two hold rows, so they are never saved or pickled."""

    picked: ColumnPositions | None = None  # the positions of the modelled columns, when they were some of an array's
    na_values: tuple[str, ...] = ()  # such as -999, which stood for a missing value in the file, and will in others
    plot_sample: Dataset | None = None
    resumable: Resumable | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """A model with its parameters, and the facts of its data and of its run. `Fit` documents the fields."""

    model: Model
    params: Params
    estimates: Estimates
    n_columns: int
    columns: tuple[str, ...] | None = None
    alphabets: tuple[Alphabet | None, ...] | None = None
    groups: str | None = None
    covariates: tuple[str, ...] | None = None
    n_covariates: int = 0
    extras: dict[str, str | None] = field(default_factory=dict)
    dtype: str = "float64"
    classes: Alphabet | None = None
    log_likelihood: float | None = None
    hard_log_likelihood: float | None = None
    objective: float | None = None
    n_params: int | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    n_obs: float | None = None
    n_groups: int | None = None
    n_empty: int = 0
    n_missing: float = 0
    n_labelled: int = 0
    fixed: dict[str, list[int]] = field(default_factory=dict)
    prior: dict[str, Any] | None = None
    weights: str | None = None
    survey: bool = False
    status: Status | None = None
    message: str = "made from given estimates."
    n_passes: int = 0
    history: np.ndarray = field(default_factory=lambda: np.empty(0))
    search: SearchReport | None = None
    _internal: Internal = field(default_factory=Internal)

    def __post_init__(self) -> None:
        estimates = ReadOnlyEstimates({name: read_only(values) for name, values in self.estimates.items()})
        vars(self).update(estimates=estimates, params=jax.tree.map(read_only, self.params))

    def __getstate__(self) -> dict[str, Any]:
        return field_values(self) | {"_internal": self._internal._replace(plot_sample=None, resumable=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def name(self) -> str:
        """The model, as summaries and tables show it."""
        return model_name(self.model)

    @property
    def converged(self) -> bool:
        """Whether the run ended at an optimum with no collapsed component."""
        return self.status == Status.CONVERGED

    @property
    def sound(self) -> bool:
        """Whether the fit converged, or only ran out of passes."""
        return self.status in (Status.CONVERGED, Status.MAX_PASSES)

    @property
    def bic(self) -> float | None:
        """-2 L + p log n, for the log-likelihood L, p parameters and n rows. Lower is better."""
        return self._penalised(self.log_likelihood, math.log(self.n_obs or 1))

    @property
    def aic(self) -> float | None:
        """-2 L + 2 p. Lower is better."""
        return self._penalised(self.log_likelihood, 2)

    @property
    def icl(self) -> float | None:
        """BIC with each row in its most probable component, which penalises overlap. Lower is better."""
        return self._penalised(self.hard_log_likelihood, math.log(self.n_obs or 1))

    @property
    def inertia(self) -> float | None:
        """For K-means, the weighted sum of squared distances from the rows to their centres."""
        if not isinstance(self.model, KMeans) or self.hard_log_likelihood is None or self.n_obs is None:
            return None
        return self.model.inertia(self.params, self.hard_log_likelihood, self.n_obs, self.n_missing)

    def _penalised(self, log_likelihood: float | None, price: float) -> float | None:
        if log_likelihood is None or self.n_params is None or price < math.log(2):  # as with weights that sum to 1
            return None
        return -2 * log_likelihood + self.n_params * price


def field_values(record: Record) -> dict[str, Any]:
    """The fields by name, with no copies made."""
    return {each.name: getattr(record, each.name) for each in fields(Record)}


def internal(record: Record) -> Internal:
    return record._internal


def kept_on_record(function: Callable[[Record], T]) -> Callable[[Record], T]:
    """Work a function of a record out once. Its result must not refer to the record, or neither is freed promptly."""
    key = f"_kept_{function.__name__}"

    @functools.wraps(function)
    def cached(record: Record) -> T:
        if key not in vars(record):
            vars(record)[key] = function(record)
        return vars(record)[key]

    return cached


@kept_on_record
def schema_of(record: Record) -> Schema:
    alphabets, extras = record.alphabets or (None,) * record.n_columns, tuple(record.extras)
    return Schema(record.columns, alphabets, record.covariates, record.n_covariates, extras, record.classes or ())


def schema_fields(schema: Schema) -> dict[str, Any]:
    """The fields of a record that hold its schema, apart from the extras."""
    return {
        "n_columns": schema.n_columns,
        "columns": schema.names,
        "alphabets": schema.alphabets if any(schema.alphabets) else None,
        "covariates": schema.covariates,
        "n_covariates": schema.n_covariates,
        "classes": schema.classes,
    }


@kept_on_record
def inputs_of(record: Record) -> Inputs:
    return record.model.inputs()


def is_conditional(record: Record) -> bool:
    """Whether a row's distribution depends on anything that comes with it."""
    return inputs_of(record).conditional or record.n_covariates > 0


def in_time(record: Record) -> bool:
    """Whether a row depends on those before it."""
    return record.model.units is Units.SEQUENCES or inputs_of(record).lags > 0


def input_columns(record: Record) -> list[str]:
    """The columns that gave the covariates and the extras."""
    return [*(record.covariates or ()), *filter(None, record.extras.values())]


def fixed_and_prior(record: Record) -> dict[str, Any]:
    """The keywords `fixed` and `prior` that it was fitted with."""
    fixed = {name: np.full(record.estimates[name].shape, np.nan) for name in record.fixed}
    for name, positions in record.fixed.items():
        fixed[name].flat[positions] = record.estimates[name].flat[positions]
    return {"fixed": fixed or None, "prior": None if record.prior is None else Prior(**record.prior)}
