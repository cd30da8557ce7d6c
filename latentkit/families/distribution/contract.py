"""What the author of a distribution writes."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit.core.constraints import Constraint
from latentkit.core.family import Family
from latentkit.core.module import Node
from latentkit.core.parameters import Params, Stats
from latentkit.families.distribution.closed_form import ClosedForm
from latentkit.families.distribution.numerical import Numerical


class Distribution(Node):
    """The distribution of one row in one component: the easy way to write a family. It serves wherever a family does.

    Write `log_prob`. For a closed-form M-step, also write `statistics` and `from_mean`. For a numerical one, write
    `start` and any `constraints` instead. `x` is one row, as a vector, and `params` are those of one component.

    Attributes:
        constraints: by the name of a parameter, "positive", "unit", "simplex", "ordered" or "positive definite".
        measure: "continuous" or "discrete", so that `select` can refuse to compare the two.

    Estimates:
        Those that `from_mean` or `start` returns, with the component as a further first axis.

    Example:
        >>> class Exponential(lk.Distribution):
        ...     def log_prob(self, params, x):
        ...         return jnp.sum(jnp.log(params["rates"]) - params["rates"] * x)
        ...     def statistics(self, x):
        ...         return x
        ...     def from_mean(self, mean):
        ...         return {"rates": 1 / mean}
    """

    constraints: ClassVar[Mapping[str, str | Constraint]] = {}
    measure: ClassVar[str | None] = None

    @abstractmethod
    def log_prob(self, params: Params, x: Float[Array, " d"]) -> Scalar:
        """log p(x), as one number for the whole row."""

    def statistics(self, x: Float[Array, " d"]) -> Stats:
        """The sufficient statistics of a row: an array, or a pytree of them."""
        raise NotImplementedError

    def from_mean(self, mean: Stats) -> Params:
        """The M-step: the likeliest parameters, given the component's mean of `statistics`."""
        raise NotImplementedError

    def start(self, x: Float[Array, "n d"]) -> dict[str, Any]:
        """Rough parameters for a sample of all the rows, by name. The M-step is then numerical."""
        raise NotImplementedError

    def sample(self, params: Params, rng: np.random.Generator) -> Any:
        """One row, drawn with NumPy."""
        raise NotImplementedError(f"{type(self).__name__} defines no sample method.")

    def moments(self, params: Params) -> tuple[Any, Any] | None:
        """The mean and the variance of each column, for `impute` and forecasts."""
        return None

    def n_params(self, params: Params) -> int | None:
        """The free parameters of one component, for a closed form. By default they are counted from the data."""
        return None

    def as_family(self) -> Family:
        """The family that applies this distribution to all rows and components."""
        own = {
            name
            for name in ("statistics", "from_mean", "start")
            if getattr(type(self), name) is not getattr(Distribution, name)
        }
        if {"statistics", "from_mean"} <= own:
            return ClosedForm(self)
        if own == {"start"}:
            return Numerical(self)
        raise ValueError(f"{type(self).__name__} needs either statistics and from_mean, or start and neither of those.")
