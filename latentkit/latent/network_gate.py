"""An Equinox network as a gate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit.core.batch import Batch
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import COMPONENT, Estimates, Param, Role, Stats
from latentkit.families.regression.networks import Network, Training, Weights
from latentkit.latent.gates import Allowed, Gate


class GateParams(NamedTuple):
    training: Training
    outputs: AnyArray  # the network's output for each component


class NetworkGate(Network, Gate):
    """A gate whose logits come from `network`, one for each component.

    Args:
        network: an Equinox module that maps one row of covariates, in their own units, to a vector.
        optimiser: an Optax optimiser. By default Adam with a learning rate of 0.01.
        uses: the names or positions of the covariates to use. By default all of them.

    Estimates:
        gate.outputs: for each component, the output of the network that is its logit.
        gate.<path>: the network's weights.

    Example:
        >>> gate = lk.NetworkGate(eqx.nn.MLP(2, 3, width_size=8, depth=1, key=jax.random.key(0)))
    """

    def parameters(self) -> dict[str, Param]:
        return {"gate.outputs": Param((COMPONENT,), role=Role.NETWORK, free=False), **self._described("gate")}

    def init(self, n_components: int, capacity: int) -> GateParams:
        self._check(n_components, "component")
        return GateParams(self._untrained(), np.arange(capacity) % float(n_components))

    def logits(self, params: GateParams, batch: Batch) -> Float[Array, "k n"]:
        return self._outputs(params.training.weights, batch)[jnp.asarray(params.outputs).astype(np.int32)]

    def statistics(self, params: GateParams, batch: Batch, resp: Float[Array, "k n"], allowed: Allowed) -> Stats:
        def value(weights: Weights) -> Array:
            changed = params._replace(training=params.training._replace(weights=weights))
            return jnp.where(allowed[:, None], resp * self.log_prob(changed, batch, allowed), 0).sum()

        return jax.grad(value)(params.training.weights), resp.sum()

    def m_step(self, params: GateParams, stats: Stats, allowed: Allowed) -> GateParams:
        return params._replace(training=self._step(params.training, *stats))

    def shorten(self, old: GateParams, new: GateParams, size: Scalar | float) -> GateParams:
        return new._replace(training=self._shortened(old.training, new.training, size))

    def metric(self, params: GateParams) -> GateParams:
        return GateParams(self._metric(params.training), jnp.zeros_like(params.outputs))

    def take(self, params: GateParams, components: np.ndarray) -> GateParams:
        return params._replace(outputs=params.outputs[components])

    def count(self, n_allowed: int) -> int:
        return sum(leaf.size for leaf in self._weights().values())

    def estimates(self, params: GateParams) -> Estimates:
        return {"gate.outputs": params.outputs, **{f"gate.{n}": v for n, v in params.training.weights.items()}}

    def from_estimates(self, estimates: Estimates, like: GateParams) -> GateParams:
        return GateParams(self._given("gate", estimates, like.training), estimates["gate.outputs"])
