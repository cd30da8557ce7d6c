"""Standard errors and bootstrap draws, as users get them."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from latentkit.core.parameters import Estimates

CONSTANT = "not estimated"


class StandardErrors(dict[str, np.ndarray]):
    """A dict of standard errors, with the same keys and shapes as `Fit.estimates`.

    It comes from `Fit.standard_errors` or `Fit.bootstrap`. An entry that is fixed, or is a constant of the model, has
    an error of 0. An entry that has no valid error has NaN.

    Attributes:
        notes: a dict with the same keys and shapes. It holds "not estimated", "on a boundary" or "not identified" for
            those entries, and "" for the others.
        method: how the errors were computed, such as "observed information" or "sandwich".

    Example:
        >>> counts = [2, 3, 4, 7]
        >>> errors = lk.fit(lk.Mixture(lk.Poisson(), 1), counts).standard_errors(counts)
        >>> errors["rates"].round(2).tolist(), errors.method
        ([[1.0]], 'observed information')
    """

    def __init__(self, values: Estimates, notes: Mapping[str, np.ndarray], method: str, estimates: Estimates) -> None:
        super().__init__(values)
        self.notes, self.method, self._estimates = dict(notes), method, estimates

    def belong_to(self, estimates: Estimates) -> bool:
        return self.keys() == estimates.keys() and all(
            np.array_equal(self._estimates[n], estimates[n], equal_nan=True) for n in self
        )

    @classmethod
    def of(cls, like: Estimates, values: np.ndarray, notes: np.ndarray, method: str) -> "StandardErrors":
        values = np.where(notes == "", values, np.where(notes == CONSTANT, 0, np.nan))
        return cls(unflattened(like, values), unflattened(like, notes), method, like)


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """What `Fit.bootstrap` returns.

    Attributes:
        draws: keyed like the estimates, with the draw as a further first axis.
        standard_errors: the standard deviations of the draws.
        n_draws: the number that were kept.
        n_failed: the number that collapsed or failed, and were left out.
    """

    draws: Estimates
    standard_errors: StandardErrors
    n_draws: int
    n_failed: int

    def intervals(self, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The lower and the upper percentile of each estimate; NaN where it has no standard error."""
        if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
        if (self.n_draws + 1) * (1 - level) < 2 - 1e-9:
            raise ValueError(f"A level of {level} needs at least {2 / (1 - level) - 1:,.0f} draws, got {self.n_draws}.")
        # Adding 0 times the standard error carries over its NaNs.
        ends = {
            name: np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull")
            + 0 * self.standard_errors[name]
            for name, values in self.draws.items()
        }
        return {name: (low, high) for name, (low, high) in ends.items()}

    def __repr__(self) -> str:
        return f"Bootstrap({self.standard_errors.method}; {self.n_failed} more failed)"


def flattened(estimates: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(values) for values in estimates.values()])


def unflattened(like: Estimates, values: np.ndarray) -> Estimates:
    """Undo `flattened` along the last axis of `values`, giving the keys and shapes of `like`."""
    parts = np.split(values, np.cumsum([each.size for each in like.values()])[:-1], axis=-1)
    return {name: part.reshape((*values.shape[:-1], *like[name].shape)) for name, part in zip(like, parts, strict=True)}
