"""Equinox networks as gates and as experts' means. The summed gradient is the statistic, and Optax takes the step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from latentkit.checks import estimate
from latentkit.data.schema import Schema
from latentkit.data.summary import Summary
from latentkit.engine.batch import Batch
from latentkit.engine.contract import Collapse, Estimates, Family, Moments, replace
from latentkit.engine.numerics import divide
from latentkit.families.regression.base import Conditional
from latentkit.families.regression.design import Design
from latentkit.families.regression.gates import Allowed, Gate
from latentkit.families.regression.linear import LinearParams, LinearRegression

Weights = dict[str, Any]  # by their paths in the network
_ADAM = optax.adam(0.01)  # one instance, so that fits share programs


class Training(NamedTuple):
    weights: Weights
    state: Any  # the optimiser's


class _Network(Conditional):
    """`network` maps one row of covariates, in their own units, to a vector."""

    network: Any
    optimiser: Any
    exact, settling, portable, gain_a_row = False, 200, False, 1e-3

    def __init__(self, network: Any, optimiser: Any = None, uses: Any = None) -> None:
        if not callable(network) or not any(map(eqx.is_inexact_array, jax.tree.leaves(network))):
            raise ValueError(
                f"network must be an Equinox module with weights, such as eqx.nn.MLP(...); got {network!r}."
            )
        if not hasattr(optimiser or _ADAM, "update"):
            raise ValueError(f"optimiser must come from Optax, such as optax.adam(0.01); got {optimiser!r}.")
        self.network, self.optimiser, self.design = eqx.nn.inference_mode(network), optimiser or _ADAM, Design(uses)

    def prepare(self, summary: Summary) -> Self:
        return self

    def _weights(self) -> Weights:
        leaves = jax.tree.leaves_with_path(eqx.filter(self.network, eqx.is_inexact_array))
        return {_name(path): np.asarray(leaf, float) for path, leaf in leaves}

    def trained(self, weights: Weights) -> Any:
        """The network with these weights."""
        return jax.tree.map_with_path(lambda path, leaf: weights.get(_name(path), leaf), self.network)

    def _outputs(self, weights: Weights, batch: Batch) -> Float[Array, "m n"]:
        return (
            jax.vmap(self.trained(weights))(jnp.asarray(self.design.inputs(batch), float)).reshape(len(batch.x), -1).T
        )

    def _check(self, n_outputs: int, what: str) -> None:
        name, size = type(self).__name__, self.design.size - 1
        if not size:
            raise ValueError(f"{name} needs covariates. Pass covariates=.")
        try:
            shape = jax.eval_shape(lambda row: self.network(row), jax.ShapeDtypeStruct((size,), np.float32)).shape
        except (TypeError, ValueError) as error:
            raise ValueError(f"The network of {name} must take one row of {size} covariates: {error}") from None
        if np.prod(shape) != n_outputs:
            raise ValueError(
                f"The network of {name} must give {n_outputs} values, one for each {what}; got shape {shape}."
            )

    def _untrained(self) -> Training:
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, Training(self._weights(), self.optimiser.init(self._weights())))

    def _step(self, training: Training, gradient: Weights, mass: Any) -> Training:
        """The optimiser sees the gradient of the mean negative log-likelihood."""
        loss = jax.tree.map(lambda leaf: divide(-leaf, mass, 0), gradient)
        updates, state = self.optimiser.update(loss, training.state, training.weights)
        return Training(jax.tree.map(jnp.add, training.weights, updates), state)

    def _shortened(self, old: Training, new: Training, size: Any) -> Training:
        return new._replace(weights=jax.tree.map(lambda a, b: a + size * (b - a), old.weights, new.weights))

    def _scales(self, training: Training) -> Training:
        return Training(jax.tree.map(jnp.ones_like, training.weights), jax.tree.map(jnp.zeros_like, training.state))

    def _given(self, prefix: str, estimates: Mapping[str, Any], like: Training) -> Training:
        return like._replace(
            weights={n: estimate(estimates, f"{prefix}.{n}", v.shape) for n, v in like.weights.items()}
        )


class GateParams(NamedTuple):
    training: Training
    outputs: Any  # the network's output for each component


class NetworkGate(_Network, Gate):
    """A gate whose logits come from `network`, one for each component. `optimiser` is Adam(0.01) by default."""

    def init(self, n_components: int, capacity: int) -> GateParams:
        self._check(n_components, "component")
        return GateParams(self._untrained(), np.arange(capacity) % float(n_components))

    def logits(self, params: GateParams, batch: Batch) -> Float[Array, "k n"]:
        return self._outputs(params.training.weights, batch)[jnp.asarray(params.outputs).astype(np.int32)]

    def statistics(self, params: GateParams, batch: Batch, resp: Float[Array, "k n"], allowed: Allowed) -> Any:
        def value(weights: Weights) -> Array:
            changed = params._replace(training=params.training._replace(weights=weights))
            return jnp.where(allowed[:, None], resp * self.log_prob(changed, batch, allowed), 0).sum()

        return jax.grad(value)(params.training.weights), resp.sum()

    def m_step(self, params: GateParams, stats: Any, allowed: Allowed) -> GateParams:
        return params._replace(training=self._step(params.training, *stats))

    def shorten(self, old: GateParams, new: GateParams, size: Any) -> GateParams:
        return new._replace(training=self._shortened(old.training, new.training, size))

    def scales(self, params: GateParams) -> GateParams:
        return GateParams(self._scales(params.training), jnp.zeros_like(params.outputs))

    def take(self, params: GateParams, components: np.ndarray) -> GateParams:
        return params._replace(outputs=params.outputs[components])

    def count(self, n_allowed: int) -> int:
        return sum(leaf.size for leaf in self._weights().values())

    def estimates(self, params: GateParams) -> Estimates:
        return {"gate.outputs": params.outputs, **{f"gate.{n}": v for n, v in params.training.weights.items()}}

    def from_estimates(self, estimates: Mapping[str, Any], like: GateParams) -> GateParams:
        return GateParams(
            self._given("gate", estimates, like.training), estimate(estimates, "gate.outputs", like.outputs.shape)
        )


class NetworkParams(NamedTuple):
    rest: LinearParams  # an intercept and the noise
    training: Training  # with the component as the first axis


class NetworkRegression(_Network, Family):
    """Normal responses about an intercept plus `network`, of which each component trains its own copy."""

    rest: LinearRegression
    measure = "continuous"

    def __init__(self, network: Any, optimiser: Any = None, uses: Any = None, covariance: str = "full") -> None:
        super().__init__(network, optimiser, uses)
        self.rest = LinearRegression((), covariance=covariance)

    def bind(self, schema: Schema) -> Self:
        bound = replace(super().bind(schema), rest=self.rest.bind(schema))
        bound._check(schema.n_columns, "modelled column")
        return bound

    def prepare(self, summary: Summary) -> Self:
        return replace(self, rest=self.rest.prepare(summary))

    def init(self, batch: Batch, n_components: int) -> NetworkParams:
        copies = jax.tree.map(lambda leaf: np.repeat(leaf[None], n_components, axis=0), self._untrained())
        return NetworkParams(self.rest.init(batch, n_components), copies)

    def _means(self, params: NetworkParams, weights: Weights, batch: Batch) -> Float[Array, "k d n"]:
        return self.rest.means(params.rest, batch) + jax.vmap(lambda own: self._outputs(own, batch))(weights)

    def log_prob(self, params: NetworkParams, batch: Batch) -> Float[Array, "k n"]:
        residuals = batch.x.T[None] - self._means(params, params.training.weights, batch)
        return self.rest.noise_log_prob(params.rest, residuals).astype(jnp.result_type(batch.x))

    def statistics(self, params: NetworkParams, batch: Batch, resp: Float[Array, "k n"]) -> Any:
        def value(weights: Weights) -> tuple[Array, Array]:
            residuals = batch.x.T[None] - self._means(params, weights, batch)
            return (resp * self.rest.noise_log_prob(params.rest, residuals)).sum(), residuals

        gradient, residuals = jax.grad(value, has_aux=True)(params.training.weights)
        return self.rest.sums(residuals, batch, resp), gradient, resp.sum(axis=1)

    def m_step(self, params: NetworkParams, stats: Any) -> NetworkParams:
        return NetworkParams(self.rest.m_step(params.rest, stats[0]), jax.vmap(self._step)(params.training, *stats[1:]))

    def shorten(self, old: NetworkParams, new: NetworkParams, size: Any) -> NetworkParams:
        return new._replace(training=self._shortened(old.training, new.training, size))

    def scales(self, params: NetworkParams) -> NetworkParams:
        return NetworkParams(self.rest.scales(params.rest), self._scales(params.training))

    def n_params(self, params: NetworkParams) -> int:
        return self.rest.n_params(params.rest) + sum(leaf.size for leaf in params.training.weights.values())

    def collapse(self, params: NetworkParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        return self.rest.collapse(params.rest, mass, summary)

    def conditions(self, params: NetworkParams, batch: Batch) -> Float[Array, "n k d"]:
        return self._means(params, params.training.weights, batch).transpose(2, 0, 1)

    def moments(self, params: NetworkParams, conditions: Any) -> Moments:
        return self.rest.moments(params.rest, conditions)

    def sample_given(
        self, params: NetworkParams, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        return self.rest.sample_given(params.rest, rng, labels, conditions, history)

    def estimates(self, params: NetworkParams) -> Estimates:
        return {**self.rest.estimates(params.rest), **{f"network.{n}": v for n, v in params.training.weights.items()}}

    def from_estimates(self, estimates: Mapping[str, Any], like: NetworkParams) -> NetworkParams:
        return NetworkParams(
            self.rest.from_estimates(estimates, like.rest), self._given("network", estimates, like.training)
        )

    def n_columns(self, estimates: Mapping[str, Any]) -> int:
        return self.rest.n_columns(estimates)

    def axis_labels(self, estimates: Estimates, names: Sequence[str]) -> dict[str, dict[int, np.ndarray]]:
        return self.rest.axis_labels(estimates, names)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
