"""The settings of the conjugate priors."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Prior:
    """Conjugate priors, scaled to the data. `fit(..., prior=True)` takes these defaults.

    Gaussian and Student t components get the normal-inverse-Wishart prior of Fraley and Raftery (2007). Any other
    family gives each component some extra rows that are like the data as a whole.

    Args:
        rows: the number of those extra rows in each component.
        proportions: a count that is added to each component's.
        transitions: a count that is added to each transition's.
        shrinkage: the weight, in rows, of the prior mean.
        dof: the degrees of freedom of the inverse Wishart; by default d + 2, for d columns.
        mean: the prior mean; by default the data's.
        scale: the scale matrix; by default the data's covariance over K^(2/d), for K components.

    Example:
        >>> prior = lk.Prior(proportions=1)  # then lk.fit(model, data, prior=prior)
    """

    rows: float = 0.1
    proportions: float = 0.0
    transitions: float = 0.1
    shrinkage: float = 0.01
    dof: float | None = None
    mean: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        for name in ("rows", "proportions", "transitions", "shrinkage", "dof"):
            value = getattr(self, name)
            number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (number and 0 <= float(value) < math.inf) and (name, value) != ("dof", None):
                raise ValueError(f"A prior's {name} must be a finite number, 0 or more, got {value!r}.")

    def record(self) -> dict[str, Any]:
        """The settings, in a form that JSON can hold."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: np.asarray(value, float).tolist() for name, value in values.items() if value is not None}
