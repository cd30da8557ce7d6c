"""The records through which a module and the engine tell each other about data, searches and results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import numpy as np

from latentkit.core.batch import Batch
from latentkit.core.parameters import Params
from latentkit.core.prior import Prior
from latentkit.data.dataset import Dataset
from latentkit.data.schema import Expected, Schema
from latentkit.data.summary import Summary

BOUNDARY, UNIDENTIFIED = "on a boundary", "not identified"
MIN_GRADIENT_GAIN = 1e-3  # per row; the least default tolerance when a step is a gradient step


class Units(Enum):
    """What a model takes to be independent.

    Attributes:
        ROWS: the rows, even where groups are given.
        GROUPS: the groups, or the rows if no groups are given.
        SEQUENCES: groups whose rows are steps. With no groups, the data is one sequence.

    Example:
        >>> lk.HMM(lk.Poisson(), 2).units is lk.Units.SEQUENCES
        True
    """

    ROWS = auto()
    GROUPS = auto()
    SEQUENCES = auto()

    @property
    def by_row(self) -> bool:
        return self is Units.ROWS


class Context(NamedTuple):
    """What `prepare` is told. For prediction and for a loaded model, there is only the schema.

    Attributes:
        schema: the names and alphabets of the columns, the covariates and the extras.
        summary: facts about the data that is about to be fitted.
        prior: the settings of `prior=`, if that was given.
        live: 1 for each component, and then 0 for each that is only padding.
    """

    schema: Schema
    summary: Summary | None = None
    prior: Prior | None = None
    live: np.ndarray = np.ones(1)

    def of_columns(self, columns: Sequence[int] | None) -> "Context":
        if columns is None:
            return self
        summary = self.summary and self.summary.take(tuple(columns))
        return self._replace(schema=self.schema.take(columns), summary=summary)


def _no_invalid_rows(batch: Batch) -> Iterable[tuple[np.ndarray, str]]:
    return ()


class Inputs(NamedTuple):
    """What a module reads.

    Attributes:
        values: what every modelled column must hold (a `Support`, `Labels`, or None for any finite number), or a
            function that gives that for each column of a schema.
        covariates: whether it uses them.
        extras: the keys of those that it uses.
        unknown: whether it may use any covariates and extras, as is assumed of a module that does not say.
        lags: the earlier rows that a row is conditioned on.
        columns: the columns of a table to model when the user names none.
        n_columns: the number of modelled columns, if that is always the same.
        invalid_rows: further checks. For each, it yields which rows fail and what completes "row 7 ...".
        prior: the settings of a `Prior` that `prepare` reads. A family that reads none is given pseudo-rows.
        moments_suffice: whether the model sees only the data's means and covariances.
    """

    values: Expected | Callable[[Schema], list[Expected]] = None
    covariates: bool = False
    extras: tuple[str, ...] = ()
    unknown: bool = False
    lags: int = 0
    columns: tuple[str, ...] | None = None
    n_columns: int | None = None
    invalid_rows: Callable[[Batch], Iterable[tuple[np.ndarray, str]]] = _no_invalid_rows
    prior: tuple[str, ...] = ()
    moments_suffice: bool = False

    def expected(self, schema: Schema) -> list[Expected]:
        """What each column must hold."""
        return self.values(schema) if callable(self.values) else [self.values] * schema.n_columns

    @property
    def conditional(self) -> bool:
        """Whether a row's distribution is known to depend on anything that comes with the row."""
        return bool(self.covariates or self.extras or self.lags)


def _modelled_values(batch: Batch) -> np.ndarray:
    return np.asarray(batch.x)


def _first_parameter(params: Params) -> np.ndarray:
    first = jax.tree.leaves(params)[0]
    return np.reshape(first, (len(first), -1))


def _unchanged(data: Dataset) -> Dataset:
    return data


class Hints(NamedTuple):
    """Advice to the engine. None of it changes the objective, and the defaults serve any model.

    Attributes:
        coordinates: gives the modelled values as points between which distance makes sense, for starts and moves.
        euclidean: whether distance in the data's own units is what matters, as in K-means.
        init_smoothing: the share of each row that a start spreads over all components, to avoid zeros.
        n_subcomponents: within each component, which a start must tell apart.
        max_init_steps: the most generalised M-steps that it takes to fit a start's labels.
        gradient_based: whether an M-step is one step of a gradient optimiser.
        sort_key: gives a row of numbers for each component, to order those of equal size.
        standardised: gives a row of unit-free numbers for each component, to find components that coincide.
        n_outcomes: how many values a row can take, if that is finite.
        tolerance: gives the default `tol` from the numbers of rows and of columns.
        compress: gives fewer rows that have the same objective, if there are any.
        sequence_cost: for a model that walks along whole sequences and needs no blocks. It gives the nanoseconds
            for a step, from those for an independent row and from the number of components.
        may_cut_sequences: whether a stretch from the middle of a sequence is like a sequence.
    """

    coordinates: Callable[[Batch], np.ndarray] = _modelled_values
    euclidean: bool = False
    init_smoothing: float = 0.0
    n_subcomponents: int = 1
    max_init_steps: int = 8
    gradient_based: bool = False
    sort_key: Callable[[Params], np.ndarray] = _first_parameter
    standardised: Callable[[Params], np.ndarray] | None = None
    n_outcomes: int | None = None
    tolerance: Callable[[float, int], float] | None = None
    compress: Callable[[Dataset], Dataset] = _unchanged
    sequence_cost: Callable[[float, int], float] | None = None
    may_cut_sequences: bool = False

    def default_tolerance(self, n_rows: float, n_columns: int) -> float:
        """Unless the model has its own: 0.01 from 100,000 rows up, and ever less below, where passes cost little."""
        if self.tolerance is not None:
            return self.tolerance(n_rows, n_columns)
        return max(min((n_rows / 1e6) ** 2, 0.01), MIN_GRADIENT_GAIN * n_rows if self.gradient_based else 0)


class Collapse(NamedTuple):
    """A component that fits too few rows, or too few distinct values, to be believed.

    Attributes:
        component: its number.
        cause: what completes "component 2 ...".
        decisive: whether many rows really are tied there, so that no other fit describes the data.
    """

    component: int
    cause: str
    decisive: bool = False


class Evidence(NamedTuple):
    """What a model's `diagnose` is told at the end of a fit. `data` is compressed, or None if it is not in memory."""

    data: Dataset | None
    log_likelihood: float


class Diagnosis(NamedTuple):
    """What a user should know about fitted parameters.

    Attributes:
        notes: sentences for the fit's message.
        flags: by the name of an estimate, `BOUNDARY` or `UNIDENTIFIED` for each entry that the M-step pins down and
            the data does not, and "" for the others.
        statistics: further results for `Fit.diagnostics`, as numbers and as lists with a value for each column.
    """

    notes: tuple[str, ...] = ()
    flags: Mapping[str, np.ndarray] = {}
    statistics: Mapping[str, Any] = {}

    def with_note(self, note: str | None) -> "Diagnosis":
        return self if note is None else self._replace(notes=(*self.notes, note))

    def joined(self, other: "Diagnosis") -> "Diagnosis":
        notes = tuple(dict.fromkeys([*self.notes, *other.notes]))
        return Diagnosis(notes, {**self.flags, **other.flags}, {**self.statistics, **other.statistics})


class Moments(NamedTuple):
    """The mean and the variance of each column within each component.

    Attributes:
        means: components by columns, with the rows in front if it differs between rows.
        variances: likewise.

    Example:
        >>> moments = lk.Moments(np.array([[0.0], [2.0]]), np.ones((2, 1)))
        >>> moments.mixed(np.array([0.5, 0.5])).variances.tolist()
        [2.0]
    """

    means: np.ndarray
    variances: np.ndarray

    def mixed(self, probabilities: np.ndarray) -> "Moments":
        """The moments of the mixture that has these probabilities of the components."""
        weights = probabilities[..., None]
        means = (weights * self.means).sum(axis=-2)
        return Moments(means, (weights * (self.variances + (self.means - means[..., None, :]) ** 2)).sum(axis=-2))
