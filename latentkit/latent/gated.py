"""Classes of independent rows, whose probabilities depend on the covariates."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit._util.checks import whole_number
from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.family import PseudoRows
from latentkit.core.latent import Latent, Marginals
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Estimates, Params
from latentkit.core.records import Context, Inputs
from latentkit.latent.gates import Gate, SoftmaxGate, as_gate

MAX_GATED_COMPONENTS = 500


class GatedParams(NamedTuple):
    shares: AnyArray  # each component's share of the rows at the last M-step. They do not enter the likelihood
    gate: Params


class GatedProportions(Composite, Latent):
    """The latent structure of a mixture of experts: a gate gives each row its probabilities of the components.

    Args:
        n_components: the number of components.
        gate: the model of those probabilities. By default `SoftmaxGate()`.

    Estimates:
        Those of the gate. For `SoftmaxGate` that is "gate", as components by inputs.

    Example:
        >>> model = lk.LatentVariableModel(lk.GatedProportions(3), lk.Categorical())  # latent class regression
    """

    gate: Gate
    # A small share of every row in every component keeps a gate finite.
    pseudo_rows: PseudoRows | None = eqx.field(default=None, init=False, repr=False)

    def __init__(self, n_components: int, gate: Gate | None = None) -> None:
        self.n_components = whole_number("n_components", n_components, 1, MAX_GATED_COMPONENTS)
        self.gate = SoftmaxGate() if gate is None else as_gate(gate)

    def __repr__(self) -> str:
        return f"GatedProportions({self.n_components}, gate={self.gate!r})"

    def children(self) -> dict[str, Child]:
        return {"gate": Child(self.gate)}

    def inputs(self) -> Inputs:
        return super().inputs()._replace(prior=("rows",))

    def prepare(self, context: Context) -> Self:
        return replace(super().prepare(context), pseudo_rows=PseudoRows.of(context))

    def init(self, capacity: int) -> GatedParams:
        k = self.n_components
        return GatedParams((np.arange(capacity) < k) / k, self.gate.init(k, capacity))

    def log_weights(self, params: GatedParams, batch: Batch) -> Float[Array, "k n"]:
        live = self.live(len(params.shares))
        return jnp.where(live[:, None], self.gate.log_prob(params.gate, batch, live), -jnp.inf)

    def statistics(self, params: GatedParams, batch: Batch, marginals: Marginals) -> GatedParams:
        resp = marginals.resp * batch.weights[None]
        counts = resp if self.pseudo_rows is None else self.pseudo_rows.added(resp, batch)
        return GatedParams(resp.sum(axis=1), self.gate.statistics(params.gate, batch, counts, self.live(len(resp))))

    def m_step(self, params: GatedParams, stats: GatedParams) -> GatedParams:
        gate = self.gate.m_step(params.gate, stats.gate, self.live(len(params.shares)))
        return GatedParams(stats.shares / stats.shares.sum(), gate)

    def log_prior_of_rows(self, params: GatedParams, batch: Batch) -> Float[Array, " n"] | None:
        return None if self.pseudo_rows is None else self.pseudo_rows.log_prob(self.log_weights(params, batch))

    def metric(self, params: GatedParams) -> GatedParams:
        return super().metric(params)._replace(shares=jnp.zeros_like(params.shares))

    def component_metric(self, params: GatedParams) -> Float[Array, " k"]:
        return jnp.sqrt(params.shares)

    def proportions(self, params: GatedParams) -> np.ndarray:
        return np.asarray(params.shares)

    def take(self, params: GatedParams, components: np.ndarray) -> GatedParams:
        return GatedParams(params.shares[components], self.gate.take(params.gate, components))

    def n_params(self, params: GatedParams) -> int:
        return self.gate.count(self.n_components)

    def from_estimates(self, estimates: Estimates, like: GatedParams) -> GatedParams:
        shares = np.full(self.n_components, 1 / self.n_components)
        return super().from_estimates(estimates, like)._replace(shares=shares)
