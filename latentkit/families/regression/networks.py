"""Equinox networks as experts' means, and what they share with gates.

The summed gradient is the statistic, and Optax takes the step.
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Scalar

from latentkit.core.batch import Batch
from latentkit.core.family import Family
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, divide
from latentkit.core.parameters import COMPONENT, Axis, Estimates, Param, Role, Stats
from latentkit.core.records import Collapse, Context, Hints, Moments
from latentkit.data.summary import Summary
from latentkit.families.regression.base import Conditional
from latentkit.families.regression.design import Design
from latentkit.families.regression.linear import LinearParams, LinearRegression

Weights = dict[str, AnyArray]  # by their paths in the network
_ADAM = optax.adam(0.01)  # one instance, so that fits share programs


class Training(NamedTuple):
    weights: Weights
    state: optax.OptState


class Network(Conditional):
    """A module that trains `network`, which maps one row of covariates, in their own units, to a vector."""

    network: Any
    optimiser: Any
    exact = False

    def __init__(self, network: Any, optimiser: Any = None, uses: Any = None) -> None:
        if not callable(network) or not any(map(eqx.is_inexact_array, jax.tree.leaves(network))):
            raise ValueError(
                f"network must be an Equinox module with weights, such as eqx.nn.MLP(...); got {network!r}."
            )
        optimiser = optimiser or _ADAM
        if not hasattr(optimiser, "update"):
            raise ValueError(f"optimiser must come from Optax, such as optax.adam(0.01); got {optimiser!r}.")
        self.network = eqx.nn.inference_mode(network)
        self.optimiser = optimiser
        self.design = Design(uses)

    def hints(self) -> Hints:
        return Hints(max_init_steps=200, gradient_based=True)

    def prepare(self, context: Context) -> Self:
        """The covariates are not whitened, since the network takes them in their own units."""
        return super().prepare(context._replace(summary=None))

    def _described(self, prefix: str, *first: Axis) -> dict[str, Param]:
        shapes = {f"{prefix}.{name}": values.shape for name, values in self._weights().items()}
        return {
            name: Param((*first, *(Axis(size=n) for n in shape)), role=Role.NETWORK) for name, shape in shapes.items()
        }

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

    def _step(self, training: Training, gradient: Weights, mass: AnyArray) -> Training:
        """The optimiser sees the gradient of the mean negative log-likelihood."""
        loss_gradient = jax.tree.map(lambda leaf: divide(-leaf, mass, 0), gradient)
        updates, state = self.optimiser.update(loss_gradient, training.state, training.weights)
        return Training(jax.tree.map(jnp.add, training.weights, updates), state)

    def _shortened(self, old: Training, new: Training, size: Scalar | float) -> Training:
        return new._replace(weights=jax.tree.map(lambda a, b: a + size * (b - a), old.weights, new.weights))

    def _metric(self, training: Training) -> Training:
        return Training(jax.tree.map(jnp.ones_like, training.weights), jax.tree.map(jnp.zeros_like, training.state))

    def _given(self, prefix: str, estimates: Estimates, like: Training) -> Training:
        return like._replace(weights={name: estimates[f"{prefix}.{name}"] for name in like.weights})


class NetworkParams(NamedTuple):
    rest: LinearParams  # an intercept and the noise
    training: Training  # with the component as the first axis


class NetworkRegression(Network, Family):
    """Normal responses about an intercept plus `network`, of which each component trains its own copy.

    Args:
        network: an Equinox module that maps one row of covariates, in their own units, to a value for each column.
        optimiser: an Optax optimiser. By default Adam with a learning rate of 0.01.
        uses: the names or positions of the covariates to use. By default all of them.
        covariance: the structure of the noise, as for `Gaussian`.

    Estimates:
        coefficients, and variances or covariances: the intercepts and the noise, as for `LinearRegression`.
        network.<path>: the weights, with the component as the first axis.

    Example:
        >>> family = lk.NetworkRegression(eqx.nn.MLP(2, 1, width_size=8, depth=1, key=jax.random.key(0)))
    """

    rest: LinearRegression
    measure = "continuous"

    def __init__(self, network: Any, optimiser: Any = None, uses: Any = None, covariance: str = "full") -> None:
        super().__init__(network, optimiser, uses)
        self.rest = LinearRegression((), covariance=covariance)

    @property
    def covariance(self) -> str:
        return self.rest.covariance

    def parameters(self) -> dict[str, Param]:
        rest = {name: param._replace(fixable=False) for name, param in self.rest.parameters().items()}
        return rest | self._described("network", COMPONENT)

    def prepare(self, context: Context) -> Self:
        prepared = replace(super().prepare(context), rest=self.rest.prepare(context))
        if context.summary is None:
            prepared._check(context.schema.n_columns, "modelled column")
        return prepared

    def init(self, batch: Batch, n_components: int) -> NetworkParams:
        copies = jax.tree.map(lambda leaf: np.repeat(leaf[None], n_components, axis=0), self._untrained())
        return NetworkParams(self.rest.init(batch, n_components), copies)

    def _means(self, params: NetworkParams, weights: Weights, batch: Batch) -> Float[Array, "k d n"]:
        return self.rest.means(params.rest, batch) + jax.vmap(lambda own: self._outputs(own, batch))(weights)

    def log_prob(self, params: NetworkParams, batch: Batch) -> Float[Array, "k n"]:
        residuals = batch.x.T[None] - self._means(params, params.training.weights, batch)
        return self.rest.noise_log_prob(params.rest, residuals).astype(jnp.result_type(batch.x))

    def statistics(self, params: NetworkParams, batch: Batch, resp: Float[Array, "k n"]) -> Stats:
        def value(weights: Weights) -> tuple[Array, Array]:
            residuals = batch.x.T[None] - self._means(params, weights, batch)
            return (resp * self.rest.noise_log_prob(params.rest, residuals)).sum(), residuals

        gradient, residuals = jax.grad(value, has_aux=True)(params.training.weights)
        return self.rest.sums(residuals, batch, resp), gradient, resp.sum(axis=1)

    def m_step(self, params: NetworkParams, stats: Stats) -> NetworkParams:
        return NetworkParams(self.rest.m_step(params.rest, stats[0]), jax.vmap(self._step)(params.training, *stats[1:]))

    def shorten(self, old: NetworkParams, new: NetworkParams, size: Scalar | float) -> NetworkParams:
        return new._replace(training=self._shortened(old.training, new.training, size))

    def metric(self, params: NetworkParams) -> NetworkParams:
        return NetworkParams(self.rest.metric(params.rest), self._metric(params.training))

    def n_params(self, params: NetworkParams) -> int:
        return self.rest.n_params(params.rest) + sum(leaf.size for leaf in params.training.weights.values())

    def collapse(self, params: NetworkParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        return self.rest.collapse(params.rest, mass, summary)

    def conditional_params(self, params: NetworkParams, batch: Batch) -> Float[Array, "n k d"]:
        return self._means(params, params.training.weights, batch).transpose(2, 0, 1)

    def moments(self, params: NetworkParams, conditions: Any) -> Moments:
        return self.rest.moments(params.rest, conditions)

    def sample_given(
        self, params: NetworkParams, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        return self.rest.sample_given(params.rest, rng, labels, conditions, history)

    def estimates(self, params: NetworkParams) -> Estimates:
        return {**self.rest.estimates(params.rest), **{f"network.{n}": v for n, v in params.training.weights.items()}}

    def from_estimates(self, estimates: Estimates, like: NetworkParams) -> NetworkParams:
        return NetworkParams(
            self.rest.from_estimates(estimates, like.rest), self._given("network", estimates, like.training)
        )


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
