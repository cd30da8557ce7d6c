"""Gates: the probability of each component, given the covariates."""

from abc import abstractmethod
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from latentkit.core.batch import Batch
from latentkit.core.fixed import count_fixed
from latentkit.core.numerics import NEVER, AnyArray, matmul
from latentkit.core.parameters import COMPONENT, Estimates, Param, Params, Role, Stats
from latentkit.core.records import UNIDENTIFIED, Context, Diagnosis, Evidence
from latentkit.families.regression import newton
from latentkit.families.regression.base import Conditional
from latentkit.families.regression.design import Design
from latentkit.families.regression.newton import Coefficients, Curvature

Allowed = Bool[Array, " k"]  # the other components have probability zero


class Gate(Conditional):
    """The probability of each component, given the covariates.

    Set `self.design` to a `Design`, and write the abstract methods. Their argument `allowed` is False for each
    component that must have probability zero, such as padding or the target of a forbidden transition.
    """

    exact = False

    @abstractmethod
    def init(self, n_components: int, capacity: int) -> Params:
        """The first parameters, with room for `capacity` components."""

    @abstractmethod
    def logits(self, params: Params, batch: Batch) -> Float[Array, "k n"]:
        """The log probabilities of the components, up to a constant for each row."""

    @abstractmethod
    def statistics(self, params: Params, batch: Batch, resp: Float[Array, "k n"], allowed: Allowed) -> Stats:
        """Sums over the rows. `resp` already includes the rows' weights."""

    @abstractmethod
    def m_step(self, params: Params, stats: Stats, allowed: Allowed) -> Params:
        """A step that increases the sum of `resp * log_prob`."""

    @abstractmethod
    def take(self, params: Params, components: np.ndarray) -> Params:
        """The parameters of the given components, in that order."""

    @abstractmethod
    def count(self, n_allowed: int) -> int:
        """The number of free parameters, when so many components are allowed."""

    def prepare(self, context: Context) -> Self:
        if self.uses is None and not context.schema.n_covariates:
            raise ValueError("A gate needs covariates to depend on. Pass covariates=.")
        return super().prepare(context)

    def log_prob(self, params: Params, batch: Batch, allowed: Allowed) -> Float[Array, "k n"]:
        return newton.log_softmax(jnp.where(allowed[:, None], self.logits(params, batch), NEVER), batch)


class SoftmaxGate(Gate):
    """Log odds that are linear in the covariates, or in those that `uses` names, against the first component.

    Args:
        uses: the names or positions of the covariates to use. By default all of them.

    Estimates:
        gate: components by inputs, with the intercept first. The first component's row is zero. In an HMM there is
            such a matrix for each state that is left.

    Example:
        >>> model = lk.MixtureOfExperts(lk.LinearRegression(), 2, gate=lk.SoftmaxGate(uses=["age"]))
    """

    def __init__(self, uses: Any = None) -> None:
        self.design = Design(uses)

    def parameters(self) -> dict[str, Param]:
        return {"gate": Param((COMPONENT, self.design.axis), role=Role.GATE, fixable=True)}

    def init(self, n_components: int, capacity: int) -> Coefficients:
        return Coefficients(np.zeros((capacity, self.design.size)), np.zeros(()))

    def logits(self, params: Coefficients, batch: Batch) -> Float[Array, "k n"]:
        return matmul(params.values, self.design.features(batch))

    def statistics(self, params: Coefficients, batch: Batch, resp: Float[Array, "k n"], allowed: Allowed) -> Curvature:
        probabilities = jnp.exp(self.log_prob(params, batch, allowed))
        return newton.softmax_curvature(probabilities, resp * allowed[:, None], self.design.features(batch))

    def m_step(self, params: Coefficients, stats: Curvature, allowed: Allowed) -> Coefficients:
        if len(allowed) == 1:
            return params
        free = (allowed & (jnp.cumsum(allowed) > 1))[1:, None] & self.design.varying[None]
        values, relative_error = newton.step(params.values[1:], stats, free, self.design, self._fixed_rows)
        return Coefficients(jnp.concatenate([params.values[:1], values]), relative_error)

    def hold(self, fixed: Estimates) -> Self:
        if np.nan_to_num(fixed["gate"][0]).any():
            raise ValueError("The gate's first row is the reference for the others, so it can be fixed only at 0.")
        if not self.design.varying.all():
            raise ValueError(f"The gate cannot be fixed here. {self.design.collinearity()}")
        return super().hold(fixed)

    @property
    def _fixed_rows(self) -> AnyArray:
        """The fixed coefficients of every component but the first, or None."""
        return self.fixed["gate"][1:] if len(self.fixed.get("gate", ())) > 1 else None

    def impose(self, params: Coefficients) -> Coefficients:
        rest = self.design.constrained(params.values[1:], self._fixed_rows)
        return params._replace(values=jnp.concatenate([params.values[:1], rest]))

    def shorten(self, old: Coefficients, new: Coefficients, size: Scalar | float) -> Coefficients:
        return new.shortened(old, size)

    def metric(self, params: Coefficients) -> Coefficients:
        return params.metric()

    def take(self, params: Coefficients, components: np.ndarray) -> Coefficients:
        return params._replace(values=params.values[components] - params.values[components[:1]])

    def count(self, n_allowed: int) -> int:
        return (n_allowed - 1) * int(self.design.varying.sum()) - count_fixed(self._fixed_rows)

    def diagnose(self, params: Coefficients, evidence: Evidence | None = None) -> Diagnosis:
        separated = bool(len(params.undetermined()))
        flags = {"gate": np.where(self.design.tied | separated, UNIDENTIFIED, "")}
        found = super().diagnose(params)._replace(flags=flags)
        separation = (
            "The gate separates components perfectly or nearly so: the likelihood keeps rising as it sharpens, and the "
            "size of its coefficients means nothing."
        )
        return found.with_note(separation if separated else None)

    def estimates(self, params: Coefficients) -> Estimates:
        return {"gate": self.design.in_units(params.values)}

    def from_estimates(self, estimates: Estimates, like: Coefficients) -> Coefficients:
        return Coefficients(self.design.from_units(estimates["gate"]), 0 * like.relative_error)


def as_gate(gate: Any) -> Gate:
    if not isinstance(gate, Gate):
        raise ValueError(f"gate must be an instance of a gate, such as lk.SoftmaxGate(); got {gate!r}.")
    return gate
