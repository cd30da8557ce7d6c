"""A latent structure and a family as one model: the E-step, M-step and sampler of mixtures, experts and HMMs."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from latentkit._util.checks import counted
from latentkit.core import emission
from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.family import Family, as_family
from latentkit.core.latent import Emissions, Latent, Marginals
from latentkit.core.model import Model
from latentkit.core.module import replace
from latentkit.core.parameters import Over, Params, Stats
from latentkit.core.records import Collapse, Context, Hints, Units
from latentkit.core.rules import Edit, Posterior, Rule, only_known
from latentkit.data.dataset import Dataset
from latentkit.data.gaps import from_neighbours
from latentkit.data.summary import Summary
from latentkit.partitions import lines
from latentkit.partitions.starts import Points
from latentkit.partitions.strategy import Strategy

MAX_COMPONENTS = 10_000
SAME_SIZE = 1e-5  # the relative difference within which two components count as equally large
INIT_SMOOTHING, INIT_STEP = 0.1, 0.25  # for `init`, where no search guards the first step


class TooFewRowsError(ValueError):
    """Each component needs a distinct row of its own."""

    def __init__(self, asked: int, distinct: int) -> None:
        super().__init__(asked, distinct)
        self.asked, self.distinct = asked, distinct

    def __str__(self) -> str:
        return (
            f"{self.asked} components were asked for, but the data has only {counted(self.distinct, 'distinct row')}. "
            "Use fewer components or more data."
        )


class LatentAndFamily(NamedTuple):
    """The parameters of a `LatentVariableModel`, and likewise its statistics."""

    latent: Any
    family: Any


class Predictive(NamedTuple):
    """All that the covariates of some rows say of them."""

    latent: Any = None  # from `Latent.given_covariates`
    family: Any = None  # from `Family.conditional_params`


class History(NamedTuple):
    """Where a sampled sequence goes on from."""

    first: np.ndarray | None = None  # the distribution of its first state
    rows: np.ndarray | None = None  # those before it


class LatentVariableModel(Composite, Model):
    """p(row) = the sum over its latent values z of p(z) p(row | z), from any latent structure and any family.

    `Mixture`, `MixtureOfExperts` and `HMM` are short ways to build one.

    Args:
        latent: how the latent values arise, such as `Proportions`, `GatedProportions` or `MarkovChain`.
        family: the distribution of a row given its latent value: a `Family` or a `Distribution`.

    Estimates:
        Those of the latent structure, and then those of the family.

    Example:
        >>> model = lk.LatentVariableModel(lk.MarkovChain(2), lk.Poisson())  # the same as lk.HMM(lk.Poisson(), 2)
    """

    latent: Latent
    family: Family
    rule: ClassVar[Rule] = Posterior()  # how its own E-step assigns the rows
    known_labels: ClassVar[bool] = True  # its E-step heeds `batch.known`
    missing_cells = True

    def __init__(self, latent: Latent, family: Any) -> None:
        if not isinstance(latent, Latent):
            raise ValueError(f"latent must be an instance of Latent, such as lk.Proportions(3); got {latent!r}.")
        self.latent, self.family = latent, as_family(family)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.latent!r}, {self.family!r})"

    @property
    def n_components(self) -> int:
        return self.latent.n_components

    @property
    def units(self) -> Units:
        return self.latent.units

    def children(self) -> dict[str, Child]:
        return {"latent": Child(self.latent), "family": Child(self.family)}

    def hints(self) -> Hints:
        return super().hints()._replace(compress=self._distinct_rows)

    def _distinct_rows(self, data: Dataset) -> Dataset:
        distinct = data.distinct if self.measure == "discrete" else None
        return data if distinct is None else distinct

    def prepare(self, context: Context) -> Self:
        # Components that are alike can still differ in their inputs, or in the symbols that follow them.
        in_sequence = self.units is Units.SEQUENCES and self.measure == "discrete"
        if context.summary is not None and self.latent.classes and not (in_sequence or self.inputs().conditional):
            distinct = context.summary.distinct_rows(self.n_components)
            if distinct < self.n_components:
                raise TooFewRowsError(self.n_components, distinct)
        return super().prepare(context)

    def neutral_params(self, batch: Batch, capacity: int) -> LatentAndFamily:
        """Parameters that say nothing yet, with room for `capacity` components. `batch` may hold NumPy arrays."""
        return LatentAndFamily(self.latent.init(capacity), self.family.init(batch, capacity))

    def for_any_size(self) -> Self:
        """With the number of components as a traced value, so that padded fits of several sizes share a program."""
        return replace(self, latent=replace(self.latent, n_components=np.int32(self.n_components)))

    def init(self, key: PRNGKeyArray, batch: Batch) -> LatentAndFamily:
        """The M-step for the partition by the nearest of some random rows, if components have parameters each."""
        k, batch = self.n_components, batch.select(jnp.asarray)
        params = self.neutral_params(batch, k)
        described = self.family.parameters().values()
        if not self.latent.classes and described and not any(each.find(Over.COMPONENTS) for each in described):
            return params
        z = batch.x / (batch.x.std(axis=0, keepdims=True) + jnp.finfo(batch.x.dtype).tiny)
        seeds = jax.random.choice(key, z, (k * self.hints().n_subcomponents,), replace=False, p=batch.weights)
        nearest = ((z[None] - seeds[:, None]) ** 2).sum(axis=2).argmin(axis=0).astype(np.int32)
        rule = Edit(Posterior(), np.zeros(k, bool), np.full(k, 1 / k), INIT_SMOOTHING)
        stats = self.e_step(params, batch._replace(init_labels=nearest % k, init_subcomponents=nearest // k), rule)[0]
        return self.shorten(params, self.m_step(params, stats), INIT_STEP)

    def emissions(self, params: LatentAndFamily) -> Emissions:
        """The function that gives log p(row | component), in which a known label rules the other components out."""
        return lambda rows: only_known(emission.log_prob(self.family, params.family, rows), rows)

    def e_step(self, params: LatentAndFamily, batch: Batch, rule: Rule | None = None) -> tuple[Stats, Scalar]:
        def visit(rows: Batch, marginals: Marginals) -> tuple[Stats, Scalar]:
            resp = (marginals.resp * rows.weights[None]).astype(rows.x.dtype)
            latent = self.latent.statistics(params.latent, rows, marginals)
            family = emission.statistics(self.family, params.family, rows, resp)
            return LatentAndFamily(latent, family), self._objective(params, rows, marginals.value)

        rule = self.rule if rule is None else rule
        return self.latent.infer(params.latent, batch, self.emissions(params), rule, visit)

    def _objective(self, params: LatentAndFamily, rows: Batch, values: Float[Array, " n"]) -> Scalar:
        own = self.latent.log_prior_of_rows(params.latent, rows)
        terms = ([] if own is None else [own]) + emission.pseudo_row_terms(self.family, params.family, rows)
        return rows.weighted_sum(values + sum(terms[1:], terms[0]) if terms else values)

    def m_step(self, params: LatentAndFamily, stats: LatentAndFamily) -> LatentAndFamily:
        latent = self.latent.m_step(params.latent, stats.latent)
        return LatentAndFamily(latent, self.family.m_step(params.family, stats.family))

    def gradient(self, params: LatentAndFamily, batch: Batch) -> LatentAndFamily:
        return self.latent.gradient(params, batch, self.emissions, self._objective)

    def metric(self, params: LatentAndFamily) -> LatentAndFamily:
        metric, factors = super().metric(params), self.latent.component_metric(params.latent)
        return metric if factors is None else metric._replace(family=by_component(metric.family, factors))

    def log_joint(self, params: LatentAndFamily, batch: Batch) -> Float[Array, "k n"]:
        """log p(row, component), with each row taken alone."""
        return self.latent.log_joint(params.latent, batch, self.emissions(params))

    def by_row(self, params: LatentAndFamily, batch: Batch, function: Callable[..., Any]) -> Any:
        """`function(log_joint, rows)` for every row, where log p(row, component) is given all that bears on the row."""
        return self.latent.by_row(params.latent, batch, self.emissions(params), function)

    def hard_log_prob(self, params: LatentAndFamily, batch: Batch, log_joint: Array) -> Float[Array, " n"]:
        """log p(row, its most probable latent value)."""
        return log_joint.max(axis=0)

    def log_prob(self, params: LatentAndFamily, batch: Batch) -> Float[Array, " n"]:
        return self.latent.log_prob(params.latent, batch, self.emissions(params))

    def predict(self, params: LatentAndFamily, batch: Batch) -> Array:
        return self.latent.predict(params.latent, batch, self.emissions(params))

    def posterior(self, params: LatentAndFamily, batch: Batch) -> Float[Array, "n k"]:
        return self.latent.posterior(params.latent, batch, self.emissions(params), self.rule)

    def marginal_probabilities(self, params: LatentAndFamily) -> np.ndarray:
        """The posterior of a row with no values."""
        return self.latent.proportions(params.latent)

    def predictive(self, params: LatentAndFamily, batch: Batch) -> Predictive:
        """All that the rows' covariates say of them. Traced."""
        latent = self.latent.given_covariates(params.latent, batch)
        return Predictive(latent, self.family.conditional_params(params.family, batch))

    def sample(
        self,
        params: LatentAndFamily,
        rng: np.random.Generator,
        n: int,
        predictive: Predictive | None = None,
        history: History | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        predictive, history = predictive or Predictive(), history or History()
        labels = self.latent.draw(params.latent, rng, n, predictive.latent, history.first)
        return self.family.sample_given(params.family, rng, labels, predictive.family, history.rows), labels

    def conditional_values(self, params: LatentAndFamily, batch: Batch, seed: Any) -> Any:
        return self.family.conditional_values(params.family, batch, batch.key(seed))

    def impute(self, params: LatentAndFamily, values: Any, resp: Any, rng: np.random.Generator | None) -> np.ndarray:
        return self.family.impute(params.family, values, resp, rng)

    def collapse(self, params: LatentAndFamily, mass: np.ndarray, summary: Summary) -> Collapse | None:
        return self.family.collapse(params.family, mass * self.latent.proportions(params.latent), summary)

    def take(self, params: LatentAndFamily, components: np.ndarray) -> LatentAndFamily:
        """The parameters of the given components, in that order."""
        family = jax.tree.map(lambda leaf: leaf[components], params.family)
        return LatentAndFamily(self.latent.take(params.latent, components), family)

    def sizes(self, params: LatentAndFamily) -> np.ndarray:
        """What the components are ordered by."""
        return self.latent.proportions(params.latent)

    def order(self, params: LatentAndFamily) -> np.ndarray:
        """The order in which components are reported: the largest first, and those of one size by their location."""
        if not self.latent.strategy(params.latent).exchangeable:
            return np.arange(self.n_components)
        sizes = self.sizes(params)
        by_size = np.argsort(-sizes, kind="stable")
        tiers = np.r_[0, np.cumsum(sizes[by_size][1:] < (1 - SAME_SIZE) * sizes[by_size][:-1])]
        return by_size[np.lexsort([*self.family.hints().sort_key(params.family)[by_size].T[::-1], tiers])]

    def _inputs_of(self, data: Dataset) -> list[np.ndarray]:
        """The covariates and the lagged values that it reads, each with a row for each of the data's."""
        covariates, lags = data.conditions.covariates, data.conditions.lags
        if covariates is None and lags is None:
            return []
        inputs = self.inputs()
        found = [covariates] if covariates is not None and (inputs.covariates or inputs.unknown) else []
        return [*found, lags[:, : inputs.lags].reshape(data.n, -1)] if inputs.lags else found

    def strategy(self, params: LatentAndFamily, data: Dataset) -> Strategy:
        """The starts and the moves that suit the latent structure and the inputs."""
        strategy = self.latent.strategy(params.latent)
        return lines.for_regressions(strategy) if self._inputs_of(data) else strategy

    def points(self, data: Dataset) -> Points:
        """The rows as starts and moves see them."""
        batch, observed, hints = Batch.from_rows(data), data.conditions.observed, self.hints()
        x = hints.coordinates(batch if observed is None else batch._replace(x=from_neighbours(data.x, observed)))
        inputs, lengths = self._inputs_of(data), None if data.edges is None else data.lengths
        n_inputs = sum(each.shape[1] for each in inputs)
        return Points(np.hstack([x, *inputs]) if inputs else x, data.weights, hints.euclidean, lengths, n_inputs)


def by_component(tree: Params, factors: Float[Array, " k"]) -> Params:
    """Each array times a factor for each entry of its first axis."""
    return jax.tree.map(lambda leaf: leaf * jnp.expand_dims(factors, range(1, leaf.ndim)), tree)


def with_classes(model: Model) -> LatentVariableModel | None:
    """The model if its latent values are classes, which can be started from labels, moved and reordered; else None."""
    return model if isinstance(model, LatentVariableModel) and model.latent.classes else None


def assigns_hard(model: Model) -> bool:
    """Whether each row goes wholly to one component, as in K-means, so that the objective is not smooth."""
    return isinstance(model, LatentVariableModel) and not model.rule.smooth
