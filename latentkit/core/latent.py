"""What a latent structure supplies: how the components of the rows arise, and inference about them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar

from latentkit.core import simplex
from latentkit.core.batch import Batch
from latentkit.core.module import Module, named_leaves
from latentkit.core.numerics import possible
from latentkit.core.parameters import COMPONENT, Over, Param, Params, Stats
from latentkit.core.records import Inputs, Units
from latentkit.core.rules import Posterior, Rule, mode
from latentkit.partitions.strategy import Strategy


class Marginals(NamedTuple):
    """What inference has found out about some rows.

    Attributes:
        resp: components by rows. Each column sums to 1, and the rows' weights are not in it.
        value: each row's term of the objective.
        joint: whatever else the structure's own `statistics` needs, such as a chain's counts of transitions.
    """

    resp: Float[Array, "k n"]
    value: Float[Array, " n"]
    joint: Any = None


Emissions = Callable[[Batch], Float[Array, "k n"]]  # gives log p(row | component) for any rows
Visit = Callable[[Batch, Marginals], Any]  # gives sums over some rows
EmissionsAt = Callable[[Params], Emissions]  # at the whole model's parameters
ObjectiveAt = Callable[[Params, Batch, Float[Array, " n"]], Scalar]  # at those, from some rows and their terms


class Latent(Module):
    """How each row comes by one of `n_components` latent values. `LatentVariableModel` joins it to any family.

    If the rows are independent, write `init`, `log_weights`, `m_step` and `proportions`. If they are not, as in a
    Markov chain, also write `infer`, `by_row` and `draw`.

    Attributes:
        n_components: the number of latent values.
        units: what is independent.
        classes: whether the latent values are classes. The search then starts from partitions of the rows, moves
            components and puts them in order. Set it to False for values with a meaning of their own, such as the
            nodes of a quadrature. The fit then races random starts, and parameters need no axis of components.

    Example:
        >>> class Fair(lk.Latent):  # equal proportions, with nothing to estimate
        ...     def init(self, capacity):
        ...         return np.where(np.arange(capacity) < self.n_components, -np.log(self.n_components), -np.inf)
        ...     def log_weights(self, params, batch):
        ...         return params[:, None]
        ...     def m_step(self, params, stats):
        ...         return params
        ...     def proportions(self, params):
        ...         return np.exp(params)
        >>> model = lk.LatentVariableModel(Fair(2), lk.Poisson())
    """

    n_components: int
    units: ClassVar[Units] = Units.ROWS
    classes: ClassVar[bool] = True

    @abstractmethod
    def init(self, capacity: int) -> Params:
        """Parameters that favour no component, with room for `capacity` of them.

        Those past `n_components` have probability zero and keep it, so that fits of several sizes share a program. For
        that, traced methods take the number of components from the parameters' shapes.
        """

    @abstractmethod
    def log_weights(self, params: Params, batch: Batch) -> Float[Array, "k #n"]:  # noqa: F821
        """log p(component) for each row taken alone, or in one column for all rows."""

    @abstractmethod
    def m_step(self, params: Params, stats: Stats) -> Params:
        """The parameters that maximise the expected log-likelihood."""

    @abstractmethod
    def proportions(self, params: Params) -> np.ndarray:
        """The share of the rows that is expected in each component."""

    def statistics(self, params: Params, batch: Batch, marginals: Marginals) -> Stats:
        """Weighted sums over the rows. By default, the mass of each component."""
        return (marginals.resp * batch.weights[None]).sum(axis=1)

    def inputs(self) -> Inputs:
        return Inputs()

    def log_prior_of_rows(self, params: Params, batch: Batch) -> Float[Array, " n"] | None:
        """Each row's term of a log prior that is a sum over the rows."""
        return None

    def live(self, capacity: int) -> Array:
        """Which components are not padding."""
        return jnp.arange(capacity) < self.n_components

    def log_joint(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, "k n"]:
        """log p(row, component), with each row taken alone."""
        log_weights, log_prob = self.log_weights(params, batch), emissions(batch)
        return jnp.asarray(log_weights, log_prob.dtype) + log_prob

    def infer(self, params: Params, batch: Batch, emissions: Emissions, rule: Rule, visit: Visit) -> Any:
        """The sum of `visit` over the rows, which may be shown to it a part at a time."""
        return visit(batch, Marginals(*rule(self.log_joint(params, batch, emissions), batch)))

    def gradient(self, params: Params, batch: Batch, emissions: EmissionsAt, objective: ObjectiveAt) -> Params:
        """The gradient of the objective in the whole model's `params`, of which `params.latent` are this one's."""

        def total(at: Params) -> Scalar:
            return objective(at, batch, self.log_prob(at.latent, batch, emissions(at)))

        return jax.grad(total)(params)

    def by_row(self, params: Params, batch: Batch, emissions: Emissions, function: Callable[..., Any]) -> Any:
        """`function(log_joint, rows)` for every row, where log p(row, component) is given all that bears on the row."""
        return function(self.log_joint(params, batch, emissions), batch)

    def log_prob(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, " n"]:
        """Each row's log density, given the rows before it."""
        return self.by_row(params, batch, emissions, lambda log_joint, rows: Posterior()(log_joint, rows).value)

    def predict(self, params: Params, batch: Batch, emissions: Emissions) -> Int[Array, " n"]:
        """Each row's most probable latent value, and -1 for a row that no component can give."""

        def labels(log_joint: Float[Array, "k n"], _: Batch) -> Int[Array, " n"]:
            best, found = mode(log_joint)
            return jnp.where(possible(best), found, -1)

        return self.by_row(params, batch, emissions, labels)

    def posterior(self, params: Params, batch: Batch, emissions: Emissions, rule: Rule) -> Float[Array, "n k"]:
        """Rows by components, and NaN for a row that no component can give."""

        def probabilities(log_joint: Float[Array, "k n"], rows: Batch) -> Float[Array, "n k"]:
            resp, value = rule(log_joint, rows)
            return jnp.where(possible(value)[None], resp, jnp.nan).T

        return self.by_row(params, batch, emissions, probabilities)

    def given_covariates(self, params: Params, batch: Batch) -> Array | None:
        """What the covariates alone say of the latent values, with the row first. By default, rows by components."""
        weights = jnp.exp(self.log_weights(params, batch)).T
        return jnp.broadcast_to(weights, (len(batch.x), weights.shape[1]))

    def draw(self, params: Params, rng: np.random.Generator, n: int, given: Any, first: Any) -> np.ndarray:
        """Draw the components of `n` rows.

        `given` is from `given_covariates`. `first` is the distribution of the first row's component, if a sequence is
        being continued. Either may be None.
        """
        if given is not None:
            return simplex.draw(given, rng)
        proportions = self.proportions(params)
        return rng.choice(len(proportions), n, p=proportions / proportions.sum())

    def take(self, params: Params, components: np.ndarray) -> Params:
        """The parameters of the given components, in that order. One that is not described goes by its first axis."""
        described = {(each.stored and each.stored.field) or name: each for name, each in self.parameters().items()}
        leaves = []
        for name, leaf in named_leaves(params):
            for axis in described.get(name, Param((COMPONENT, ...))).positions(Over.COMPONENTS, leaf.ndim):
                leaf = leaf.take(components, axis=axis)
            leaves.append(leaf)
        return jax.tree.unflatten(jax.tree.structure(params), leaves)

    def component_metric(self, params: Params) -> Float[Array, " k"] | None:
        """A factor on the `metric` of each component's parameters, or None. Traced.

        In the Fisher information, they matter by the square root of the component's share of the rows.
        """
        return None

    def strategy(self, params: Params) -> Strategy:
        """The starts and the moves that suit this structure."""
        return Strategy()


@runtime_checkable
class Sequential(Protocol):
    """A latent structure with these methods gives `filter`, `forecast`, `sample_paths` and `stationary`."""

    def filtered(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, "n k"]:
        """The distribution of each step's state, given the sequence up to that step."""
        ...

    def predicted(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, "n k"]:
        """The same, given only the steps before it."""
        ...

    def draw_path(self, params: Params, batch: Batch, emissions: Emissions, seed: Any) -> Int[Array, " n"]:
        """A path of states, drawn from their posterior."""
        ...

    def ahead(self, params: Params, states: np.ndarray, steps: int) -> np.ndarray:
        """From sequences by states, the distributions of the next steps: sequences by steps by states."""
        ...

    def stationary(self, params: Params) -> np.ndarray:
        """The long-run share of steps in each state."""
        ...
