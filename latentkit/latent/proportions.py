"""Classes of independent rows, with the same probabilities in every row."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit._util.checks import whole_number
from latentkit.core import simplex
from latentkit.core.batch import Batch
from latentkit.core.constraints import Simplex
from latentkit.core.fixed import share_remainder
from latentkit.core.latent import Latent
from latentkit.core.latent_model import MAX_COMPONENTS
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, namespace
from latentkit.core.parameters import COMPONENT, Estimates, Param, Role, Stored
from latentkit.core.records import Context, Inputs

LogProportions = Float[Array, " k"]


def _from_logs(logs: AnyArray) -> AnyArray:
    return simplex.probabilities(namespace(logs).exp(logs / 2))


def _to_logs(proportions: AnyArray) -> AnyArray:
    with np.errstate(divide="ignore"):
        return 2 * namespace(proportions).log(simplex.roots_of(proportions))


class Proportions(Latent):
    """The latent structure of a finite mixture: each row is in component k with the probability proportions[k].

    Args:
        n_components: the number of components.
        equal: whether all proportions are 1 / `n_components`, and are not estimated.

    Estimates:
        proportions: one for each component.

    Example:
        >>> model = lk.LatentVariableModel(lk.Proportions(3), lk.Gaussian())  # the same as lk.GaussianMixture(3)
    """

    equal: bool
    prior_counts: AnyArray = eqx.field(default=None, init=False, repr=False)  # of a Dirichlet prior

    def __init__(self, n_components: int, equal: bool = False) -> None:
        self.n_components = whole_number("n_components", n_components, 1, MAX_COMPONENTS)
        self.equal = bool(equal)

    def __repr__(self) -> str:
        return f"Proportions({self.n_components}{', equal=True' if self.equal else ''})"

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            return "the proportions are not equal" if np.ptp(estimates.get("proportions", 0)) > 1e-3 else None

        param = Param((COMPONENT,), Simplex(), Role.PROPORTIONS, Stored(None, _from_logs, _to_logs), fixable=True)
        if self.equal:
            param = param._replace(required=False, free=False, restriction=restriction)
        return {"proportions": param}

    def inputs(self) -> Inputs:
        return Inputs(prior=("proportions",))

    def prepare(self, context: Context) -> Self:
        counts = None if context.prior is None else context.prior.proportions * context.live
        return replace(self, prior_counts=counts)

    def hold(self, fixed: Estimates) -> Self:
        if self.equal:
            raise ValueError("The proportions of this model are equal already, so they cannot be fixed.")
        return super().hold(fixed)

    def init(self, capacity: int) -> np.ndarray:
        return np.where(np.arange(capacity) < self.n_components, -np.log(self.n_components), -np.inf)

    def log_weights(self, params: LogProportions, batch: Batch) -> Float[Array, "k 1"]:
        return params[:, None]

    def m_step(self, params: LogProportions, stats: Float[Array, " k"]) -> LogProportions:
        """proportion[k] = sum_n resp[k, n] / n."""
        mass = stats if self.prior_counts is None else stats + self.prior_counts
        return params if self.equal else jnp.log(share_remainder(mass / mass.sum(), self.fixed.get("proportions")))

    def log_prior(self, params: LogProportions) -> Scalar | float:
        counts = self.prior_counts
        return 0.0 if counts is None else jnp.where((counts > 0) & jnp.isfinite(params), counts * params, 0).sum()

    def metric(self, params: LogProportions) -> Float[Array, " k"]:
        return jnp.exp(params / 2)

    def component_metric(self, params: LogProportions) -> Float[Array, " k"]:
        return jnp.exp(params / 2)

    def proportions(self, params: LogProportions) -> np.ndarray:
        return _from_logs(np.asarray(params))

    def take(self, params: np.ndarray, components: np.ndarray) -> np.ndarray:
        return params[components]

    def from_estimates(self, estimates: Estimates, like: np.ndarray) -> np.ndarray:
        k = self.n_components
        return 2 * np.log(np.full(k, k**-0.5)) if self.equal else super().from_estimates(estimates, like)
