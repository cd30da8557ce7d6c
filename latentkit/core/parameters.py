"""The description of a model's estimates. Their names, validation, count, tables and fixed values follow from it."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import estimate
from latentkit.core.constraints import REAL, Constraint
from latentkit.core.numerics import AnyArray

Params = Any  # any pytree of arrays
Stats = Any  # any pytree of arrays that add up over rows
Estimates = dict[str, np.ndarray]


class Over(Enum):
    """What an axis of an estimate runs over."""

    COMPONENTS = auto()
    COLUMNS = auto()  # the modelled ones
    INPUTS = auto()  # an intercept, then the covariates, then any lagged values
    LEVELS = auto()  # the symbols of a column of labels
    FACTORS = auto()
    SUBCOMPONENTS = auto()  # of the mixture within each component
    OTHER = auto()


class Axis(NamedTuple):
    """One axis of an estimate.

    Attributes:
        over: what it runs over.
        size: its length. That of components and of columns is known without it.
        labels: its entries' names in tables. A matrix gives them for each entry of the axis before, and there None
            marks padding.
        optional: whether the axis is left out when its length is 1.
        columns: the positions of the modelled columns that it concerns, if not all of them.
        n_lags: for inputs, how many earlier rows follow the covariates.
        n_omitted: for levels, how many at the start have no entry, as a reference level has none.
    """

    over: Over = Over.OTHER
    size: int | None = None
    labels: Sequence[Any] | np.ndarray | None = None
    optional: bool = False
    columns: tuple[int, ...] | None = None
    n_lags: int = 0
    n_omitted: int = 0


COMPONENT, COLUMN = Axis(Over.COMPONENTS), Axis(Over.COLUMNS)


class Role(Enum):
    """What an estimate means, as far as starts, summaries, plots and the matching of fits need to know."""

    OTHER = auto()
    PROPORTIONS = auto()  # of the components, or of a chain's first states
    TRANSITIONS = auto()
    GATE = auto()
    MEANS = auto()
    COVARIANCES = auto()
    SCALE_MATRICES = auto()
    COEFFICIENTS = auto()
    LOADINGS = auto()
    UNIQUENESSES = auto()  # the variances of the noise beside loadings
    FACTOR_CORRELATIONS = auto()
    NETWORK = auto()  # weights, which are too many to show in a summary


def _unchanged(values: AnyArray) -> AnyArray:
    return values


class Stored(NamedTuple):
    """Where an estimate lies in the parameters, and in what form. Both functions take NumPy or JAX arrays.

    Attributes:
        field: the key of a dict or the field of a named tuple. By default it is the estimate's name, unless the
            parameters are just this one array.
        to_estimate: from the stored array to the estimate, such as `exp` if logarithms are stored.
        from_estimate: its inverse.
    """

    field: str | None = None
    to_estimate: Callable[[AnyArray], AnyArray] = _unchanged
    from_estimate: Callable[[AnyArray], AnyArray] = _unchanged

    def get(self, params: Params) -> AnyArray:
        if self.field is None:
            return params
        return params[self.field] if isinstance(params, Mapping) else getattr(params, self.field)

    def put(self, params: Params, values: AnyArray) -> Params:
        if self.field is None:
            return values
        return (
            {**params, self.field: values} if isinstance(params, Mapping) else params._replace(**{self.field: values})
        )


class Param(NamedTuple):
    """The description of one estimate.

    Attributes:
        axes: in order. A last entry of `...` stands for any further ones.
        constraint: the set in which it lies.
        role: what it means.
        stored: by default the estimate is the parameters' field or key of the same name, in the data's units.
            Once any estimate has it, what is not described is carried along and is no estimate.
        fixable: True promises that `m_step` keeps what `self.fixed` holds, and maximises over the rest.
        required: False if given estimates may leave it out.
        free: False if it is only reported, or is held by the model itself. Then it is not counted.
        restriction: from all the estimates of its module, why valid ones lie outside this particular model, or None.
            A start may break a restriction, and known parameters may not.

    Example:
        >>> Param((COMPONENT, COLUMN), Positive(), fixable=True)
    """

    axes: tuple[Axis | EllipsisType, ...] = (...,)
    constraint: Constraint = REAL
    role: Role = Role.OTHER
    stored: Stored | None = None
    fixable: bool = False
    required: bool = True
    free: bool = True
    restriction: Callable[[Estimates], str | None] | None = None

    def axes_for(self, ndim: int) -> list[Axis]:
        """The axes of an array with that many."""
        axes = [axis for axis in self.axes if isinstance(axis, Axis)]
        if ndim < len(axes):
            axes = [axis for axis in axes if not axis.optional]
        return [*axes, *[Axis()] * ndim][:ndim]

    def positions(self, over: Over, ndim: int) -> tuple[int, ...]:
        """The positions of the axes that run over something."""
        return tuple(i for i, axis in enumerate(self.axes_for(ndim)) if axis.over is over)

    def find(self, over: Over) -> Axis | None:
        """The first axis that runs over something, whether or not an array leaves it out."""
        return next((axis for axis in self.axes if isinstance(axis, Axis) and axis.over is over), None)

    def labels(self, shape: tuple[int, ...], columns: Sequence[str]) -> list[np.ndarray]:
        """For each axis, its entries' names or else their positions, shaped to broadcast against the estimate."""
        found = list(np.indices(shape, sparse=True))
        for i, axis in enumerate(self.axes_for(len(shape))):
            labels = None if axis.labels is None else np.array(axis.labels, object)
            if axis.over is Over.COLUMNS:
                labels = np.array(columns if axis.columns is None else [columns[j] for j in axis.columns], object)
            if labels is not None:
                labels = labels[0] if labels.ndim == 2 and len(labels) == 1 else labels
                found[i] = labels.reshape(*labels.shape, *[1] * (len(shape) - i - 1))
        return found

    def read(self, estimates: Mapping[str, Any], name: str, sizes: Mapping[Over, int | None]) -> np.ndarray:
        """The estimate as finite floats of the right shape. `sizes` has the lengths of components and columns."""
        axes = [axis for axis in self.axes if isinstance(axis, Axis)]
        shape = [len(a.columns) if a.over is Over.COLUMNS and a.columns else a.size or sizes.get(a.over) for a in axes]
        values: Any = estimates.get(name)
        given = np.array(values, object).ndim if isinstance(values, list | tuple) else np.ndim(values)
        if given != len(axes):
            shape = [size for size, axis in zip(shape, axes, strict=True) if not (axis.optional and size in (None, 1))]
        if len(axes) < len(self.axes):
            shape += [None] * (given - len(shape))
        # Covariances may be huge, and what is stored of them is a new array anyway.
        return estimate(estimates, name, tuple(shape), copy=not self.constraint.symmetric)

    def length(self, values: np.ndarray, over: Over) -> int:
        """The length of the first axis that runs over something; 1 if the array leaves it out."""
        positions = self.positions(over, values.ndim)
        return values.shape[positions[0]] if positions else 1
