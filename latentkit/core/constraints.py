"""The sets in which parameters lie. A constraint validates values, counts them, and maps them to free numbers."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from latentkit._util.checks import one_of
from latentkit.core.fixed import count_fixed, overwrite, share_remainder
from latentkit.core.numerics import AnyArray, namespace

ROUNDING = 1e-3  # by which probabilities that were copied from a printed table may miss a sum of 1


class Constraint:
    """Any finite numbers. Each subclass narrows that.

    An array of fixed values has NaN where an entry is free. `to_free` and `from_free` take NumPy or JAX arrays.
    """

    description: str = "finite"  # completes "The scale must be ..."
    joint: ClassVar[bool] = False  # whether the entries constrain one another
    symmetric: ClassVar[bool] = False  # whether the last two axes mirror each other
    longest_step: ClassVar[float] = math.inf  # that Newton's method may take in the free numbers

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise ValueError if finite `values` lie outside the set."""

    def check_fixed(self, name: str, fixed: np.ndarray) -> np.ndarray:
        """Return the fixed values, or raise ValueError if no member of the set has them."""
        self.check(f"fixed {name}", fixed[~np.isnan(fixed)])
        return fixed

    def n_free(self, shape: tuple[int, ...], fixed: np.ndarray | None) -> int:
        """The number of free parameters in an array of that shape."""
        return math.prod(shape) - count_fixed(fixed)

    def impose(self, values: AnyArray, fixed: AnyArray) -> AnyArray:
        """A member of the set that has the fixed values, and is otherwise like `values`."""
        return overwrite(values, fixed)

    def normalised(self, values: AnyArray) -> AnyArray:
        """Values that are near the set, changed to meet its equalities. A member of the set stays as it is."""
        return values

    def distance_to_boundary(self, values: np.ndarray) -> np.ndarray:
        """For each entry, the distance to the nearest limit that an estimate can reach."""
        return np.full(values.shape, np.inf)

    def to_free(self, values: AnyArray) -> AnyArray:
        """A vector of unconstrained numbers, which are not finite if the values lie outside the set."""
        return values.ravel()

    def from_free(self, free: AnyArray, shape: tuple[int, ...]) -> AnyArray:
        """The inverse of `to_free`."""
        return free.reshape(shape)


@dataclass(frozen=True)
class Positive(Constraint):
    """Numbers above zero or, with `or_zero`, not below it. Their free numbers are their logarithms."""

    or_zero: bool = False
    longest_step = 2.0

    @property
    def description(self) -> str:
        return "0 or more" if self.or_zero else "positive"

    def check(self, name: str, values: np.ndarray) -> None:
        _refuse_first(name, values[values < 0 if self.or_zero else values <= 0], self.description)

    def distance_to_boundary(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values) if self.or_zero else super().distance_to_boundary(values)

    def to_free(self, values: AnyArray) -> AnyArray:
        return namespace(values).log(values).ravel()

    def from_free(self, free: AnyArray, shape: tuple[int, ...]) -> AnyArray:
        return namespace(free).exp(free).reshape(shape)


@dataclass(frozen=True)
class Interval(Constraint):
    """Numbers from `low` to `high`. Their free numbers are the logits of their places in the interval."""

    low: float = 0.0
    high: float = 1.0
    longest_step = 2.0

    @property
    def description(self) -> str:
        return f"from {self.low:g} to {self.high:g}"

    def check(self, name: str, values: np.ndarray) -> None:
        _refuse_first(name, values[(values < self.low) | (values > self.high)], self.description)

    def distance_to_boundary(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.abs(values - self.low), np.abs(self.high - values))

    def to_free(self, values: AnyArray) -> AnyArray:
        xp, places = namespace(values), (values - self.low) / (self.high - self.low)
        return (xp.log(places) - xp.log1p(-places)).ravel()

    def from_free(self, free: AnyArray, shape: tuple[int, ...]) -> AnyArray:
        xp = namespace(free)
        return self.low + (self.high - self.low) * xp.exp(-xp.logaddexp(0, -free)).reshape(shape)


@dataclass(frozen=True, eq=False)
class Simplex(Constraint):
    """Probabilities that sum to 1 along the last axis. Where `allowed` is False, a probability is always zero."""

    allowed: np.ndarray | None = None
    description, joint, longest_step = "probabilities that sum to 1", True, 2.0

    def allowed_in(self, shape: tuple[int, ...]) -> np.ndarray:
        """Which entries of an array of that shape may be above zero."""
        return np.broadcast_to(True if self.allowed is None else self.allowed, shape)

    def check(self, name: str, values: np.ndarray) -> None:
        wrong = (values < 0).any(axis=-1) | (np.abs(values.sum(axis=-1) - 1) > ROUNDING)
        if wrong.any():
            where = tuple(np.argwhere(wrong)[0].tolist())
            place = f" at {list(where)}" if where else ""
            raise ValueError(f"The {name} must not be negative and must sum to 1, got {values[where].tolist()}{place}.")

    def check_fixed(self, name: str, fixed: np.ndarray) -> np.ndarray:
        """A row that is fixed whole is rescaled to sum to exactly 1."""
        fixed = np.where(self.allowed_in(fixed.shape), Interval().check_fixed(name, fixed), 0)
        totals, whole = np.nansum(fixed, axis=-1, keepdims=True), ~np.isnan(fixed).any(axis=-1, keepdims=True)
        wrong = totals[(totals > 1 + ROUNDING) | (whole & (totals < 1 - ROUNDING))]
        if len(wrong):
            raise ValueError(f"The {name} must sum to 1, and those that are fixed sum to {wrong[0]:g}.")
        spent = whole | (totals > 1 - 1e-12)
        return np.where(spent, np.nan_to_num(fixed) / np.where(spent, totals, 1), fixed)

    def n_free(self, shape: tuple[int, ...], fixed: np.ndarray | None) -> int:
        free = self.allowed_in(shape) if fixed is None else self.allowed_in(shape) & np.isnan(fixed)
        return int(np.maximum(free.sum(axis=-1) - 1, 0).sum())

    def impose(self, values: AnyArray, fixed: AnyArray) -> AnyArray:
        return share_remainder(values, fixed)

    def normalised(self, values: AnyArray) -> AnyArray:
        return values / values.sum(axis=-1, keepdims=True)

    def distance_to_boundary(self, values: np.ndarray) -> np.ndarray:
        return Interval().distance_to_boundary(values)

    def to_free(self, values: AnyArray) -> AnyArray:
        xp = namespace(values)
        sums_to_one = xp.abs(values.sum(axis=-1, keepdims=True) - 1) < ROUNDING
        return xp.where(sums_to_one, xp.log(values[..., 1:]) - xp.log(values[..., :1]), np.nan).ravel()

    def from_free(self, free: AnyArray, shape: tuple[int, ...]) -> AnyArray:
        xp = namespace(free)
        logits = xp.concatenate([xp.zeros((*shape[:-1], 1)), free.reshape(*shape[:-1], shape[-1] - 1)], axis=-1)
        odds = xp.exp(logits - logits.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)


class _FixedWhole(Constraint):
    """Vectors or matrices along the last `ndim` axes, each of which is fixed whole or not at all."""

    ndim: ClassVar[int]
    joint, longest_step = True, 2.0

    def _members(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *values.shape[values.ndim - self.ndim :])

    def check(self, name: str, values: np.ndarray) -> None:
        for member in self._members(values):
            with np.errstate(all="ignore"):
                if not np.isfinite(self.to_free(member)).all():
                    raise ValueError(f"The {name} must be {self.description}, got {member.tolist()}.")

    def check_fixed(self, name: str, fixed: np.ndarray) -> np.ndarray:
        for member in self._members(fixed):
            if np.isnan(member).any() and not np.isnan(member).all():
                raise ValueError(f"The {name} can be fixed only as a whole, with no NaN; got {member.tolist()}.")
            if not np.isnan(member).any():
                self.check(f"fixed {name}", member)
        return fixed


class Ordered(_FixedWhole):
    """Numbers that rise along the last axis, as thresholds do."""

    description, ndim = "in rising order", 1

    def to_free(self, values: AnyArray) -> AnyArray:
        xp = namespace(values)
        return xp.concatenate([values[..., :1], xp.log(xp.diff(values, axis=-1))], axis=-1).ravel()

    def from_free(self, free: AnyArray, shape: tuple[int, ...]) -> AnyArray:
        xp, free = namespace(free), free.reshape(shape)
        return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], axis=-1), axis=-1)


class PositiveDefinite(_FixedWhole):
    """Symmetric positive definite matrices on the last two axes.

    Each is written diag(s) L L' diag(s), with ones on the diagonal of L, so that no free number has units.
    """

    description, symmetric, ndim = "positive definite", True, 2

    def normalised(self, values: AnyArray) -> AnyArray:
        return (values + values.mT) / 2

    def n_free(self, shape: tuple[int, ...], fixed: np.ndarray | None) -> int:
        n_matrices = super().n_free(shape, fixed) // shape[-1] ** 2
        return n_matrices * math.comb(shape[-1] + 1, 2)

    def to_free(self, values: AnyArray) -> AnyArray:
        xp = namespace(values)
        if values.ndim < 2 or values.shape[-2] != values.shape[-1]:
            raise ValueError(f"A positive definite parameter must be a square matrix, got shape {values.shape}.")
        rows, columns = np.tril_indices(values.shape[-1], -1)
        if xp is np and not (np.allclose(values, values.mT) and np.linalg.eigvalsh(values).min() > 0):
            return np.full(self.n_free(values.shape, None), np.nan)
        roots = xp.linalg.cholesky(values)
        scales = xp.diagonal(roots, axis1=-2, axis2=-1)
        return xp.concatenate([xp.log(scales), (roots / scales[..., None])[..., rows, columns]], axis=-1).ravel()

    def from_free(self, free: AnyArray, shape: tuple[int, ...]) -> AnyArray:
        d, free = shape[-1], free.reshape(-1, math.comb(shape[-1] + 1, 2))
        positions = np.zeros((d, d), int)
        positions[np.tril_indices(d, -1)] = np.arange(d, free.shape[1])
        triangles = free[:, positions] * np.tri(d, k=-1)[None] + np.eye(d)[None]
        roots = namespace(free).exp(free[:, :d])[:, :, None] * triangles
        return (roots @ roots.mT).reshape(shape)


REAL = Constraint()
NAMED_CONSTRAINTS = {
    "real": REAL,
    "positive": Positive(),
    "unit": Interval(),
    "simplex": Simplex(),
    "ordered": Ordered(),
    "positive definite": PositiveDefinite(),
}


def as_constraint(name: str, given: Any) -> Constraint:
    """The constraint on the parameter `name`, which may be given by one of the words in `NAMED_CONSTRAINTS`."""
    if isinstance(given, Constraint):
        return given
    return NAMED_CONSTRAINTS[one_of(f"the constraint on {name!r}", given, NAMED_CONSTRAINTS)]


def _refuse_first(name: str, wrong: np.ndarray, description: str) -> None:
    if len(wrong):
        raise ValueError(f"The {name} must be {description}, got {wrong[0]:g}.")
