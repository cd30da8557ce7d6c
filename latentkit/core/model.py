"""What a model supplies. Three methods are required, and each optional one unlocks a feature."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from latentkit.core.batch import Batch
from latentkit.core.constraints import Constraint, as_constraint
from latentkit.core.module import Module, count_free
from latentkit.core.parameters import Param, Params, Stats
from latentkit.core.records import Units


class Model(Module):
    """A model that EM or MM can fit. Write `init`, `e_step` and `m_step`.

    Attributes:
        units: what is independent: rows, groups or sequences.
        constraints: an optional class attribute. By the name of a parameter,
            "positive", "unit", "simplex", "ordered" or "positive definite". The others are unconstrained.
            Declaring it, even as `{}`, gives the model its count of parameters and `fixed=`.

    Example:
        >>> class Mean(lk.Model):
        ...     constraints = {}
        ...     def init(self, key, batch):
        ...         return {"mean": batch.x[0, 0]}
        ...     def e_step(self, params, batch):
        ...         x, weights = batch.x[:, 0], batch.weights
        ...         return (weights.sum(), weights @ x), -weights @ (x - params["mean"]) ** 2 / 2
        ...     def m_step(self, params, stats):
        ...         return {"mean": stats[1] / stats[0]}
    """

    units: ClassVar[Units] = Units.GROUPS

    @abstractmethod
    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """Starting parameters, from a sample of the data."""

    @abstractmethod
    def e_step(self, params: Params, batch: Batch) -> tuple[Stats, Scalar]:
        """The statistics and the objective, both as sums over the rows weighted by `batch.weights`."""

    @abstractmethod
    def m_step(self, params: Params, stats: Stats) -> Params:
        """Parameters that do not lower the objective, from the statistics of all rows."""

    def gradient(self, params: Params, batch: Batch) -> Params:
        """The gradient of the objective that `e_step` sums, for standard errors."""
        return jax.grad(lambda at: self.e_step(at, batch)[1])(params)

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " n"]:
        """Each row's log density. The rows of a group may share its log density out in any way."""
        raise lacks(self, "log_prob")

    def predict(self, params: Params, batch: Batch) -> Array:
        """Each row's most probable latent value."""
        raise lacks(self, "predict")

    def posterior(self, params: Params, batch: Batch) -> Array:
        """The distribution of each row's latent value, with the row as the first axis."""
        raise lacks(self, "posterior")

    def sample(self, params: Params, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        """`n` rows and their latent values, drawn with NumPy."""
        raise lacks(self, "sample")

    def parameters(self) -> dict[str, Param]:
        return {
            name: Param(constraint=as_constraint(name, each)) for name, each in (constraints_of(self) or {}).items()
        }

    def n_params(self, params: Params) -> int | None:
        return super().n_params(params) if constraints_of(self) is None else count_free(self, params)


@runtime_checkable
class Imputing(Protocol):
    """A model with these two methods has `fit.impute`."""

    def conditional_values(self, params: Params, batch: Batch, seed: Any) -> Any:
        """What `impute` needs to know of each row, with the row first. With a `seed`, it is for a draw. Traced."""

    def impute(self, params: Params, values: Any, resp: Any, rng: np.random.Generator | None) -> np.ndarray:
        """Rows by columns: the conditional means, or with `rng` a draw. Only the missing cells are used.

        `values` are from `conditional_values`, and `resp` has the rows' components, if there are any.
        """
        ...


def constraints_of(model: Model) -> Mapping[str, str | Constraint] | None:
    """Those that its class declares, if any."""
    declared = getattr(type(model), "constraints", None)
    return declared if isinstance(declared, Mapping) else None


def lacks(module: Module, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(module).__name__} defines no {method} method.")


def defines(model: Model, method: str) -> bool:
    """Whether the model has a method of that name, other than the default of every `Model`."""
    return getattr(type(model), method, None) is not getattr(Model, method, None)


def model_name(model: Model) -> str:
    """How summaries and tables show it."""
    return type(model).__name__ if type(model).__repr__ is eqx.Module.__repr__ else repr(model)
