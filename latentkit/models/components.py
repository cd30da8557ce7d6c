"""What models have in common whose components come from one family. Their parameters have a field `family`."""

from abc import abstractmethod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit.checks import counted, whole_number
from latentkit.data.dataset import Dataset
from latentkit.data.summary import Summary
from latentkit.engine.batch import Batch
from latentkit.engine.contract import MAX_COMPONENTS, Collapse, Discrete, Family, Params
from latentkit.engine.rules import Edit, Posterior
from latentkit.families import emission, simplex
from latentkit.families.nested import as_family
from latentkit.families.wrapper import Wrapper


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


class Outlook(NamedTuple):
    """All that the covariates of some rows say of them."""

    chances: Any = None
    conditions: Any = None  # the family's


class Past(NamedTuple):
    """Where a sampled sequence goes on from."""

    first: Any = None  # the distribution of its first state
    history: Any = None  # the rows before it


class Components(Wrapper, Discrete):
    family: Family
    n_components: int
    missing_cells = True

    def __init__(self, family: Any, n_components: int, most: int = MAX_COMPONENTS) -> None:
        self.family, self.n_components = as_family(family), whole_number("n_components", n_components, 1, most)

    def least_distinct_rows(self) -> int:
        return 1 if self.lags or self.reads() else self.n_components

    def prepare(self, summary: Summary) -> Self:
        least = self.least_distinct_rows()
        if (distinct := summary.distinct_rows(least)) < least:
            raise TooFewRowsError(self.n_components, distinct)
        return super().prepare(summary)

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """The M-step for the partition by the nearest of some randomly chosen rows."""
        k, batch = self.n_components, batch.select(jnp.asarray)
        z = batch.x / (batch.x.std(axis=0, keepdims=True) + jnp.finfo(batch.x.dtype).tiny)
        seeds = jax.random.choice(key, z, (k * self.n_parts,), replace=False, p=batch.weights)
        nearest = ((z[None] - seeds[:, None]) ** 2).sum(axis=2).argmin(axis=0).astype(np.int32)
        params, rule = self.blank(batch, k), Edit(Posterior(), np.zeros(k, bool), np.full(k, 1 / k), 0.1)
        stats = self.e_step(params, batch._replace(labels=nearest % k, parts=nearest // k), rule)[0]
        return self.shorten(params, self.m_step(params, stats), 0.25)  # nothing guards a generalised step here

    def live(self, capacity: int) -> Array:
        return jnp.arange(capacity) < self.n_components

    @abstractmethod
    def log_priors(self, params: Params, batch: Batch) -> Float[Array, "k n"]:
        """log p(component), for each row, or in one column for all."""

    def with_emissions(self, log_priors: Any, params: Params, batch: Batch) -> Float[Array, "k n"]:
        log_prob = emission.log_prob(self.family, params.family, batch)
        return jnp.asarray(log_priors, log_prob.dtype) + log_prob

    def log_joint(self, params: Params, batch: Batch) -> Float[Array, "k n"]:
        return self.with_emissions(self.log_priors(params, batch), params, batch)

    def chances(self, params: Params, batch: Batch) -> Array:
        """What a row's covariates say of its component: rows by components."""
        return jnp.broadcast_to(jnp.exp(self.log_priors(params, batch)).T, (len(batch.x), self.n_components))

    def outlook(self, params: Params, batch: Batch) -> Outlook:
        return Outlook(self.chances(params, batch), self.family.conditions(params.family, batch))

    def draw_labels(self, params: Params, rng: np.random.Generator, n: int, chances: Any, first: Any) -> np.ndarray:
        if chances is not None:
            return simplex.draw(chances, rng)
        proportions = self.proportions(params)
        return rng.choice(len(proportions), n, p=proportions / proportions.sum())

    def sample(
        self, params: Params, rng: np.random.Generator, n: int, outlook: Outlook | None = None, past: Past | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        (chances, conditions), (first, history) = outlook or Outlook(), past or Past()
        labels = self.draw_labels(params, rng, n, chances, first)
        return self.family.sample_given(params.family, rng, labels, conditions, history), labels

    def completions(self, params: Params, batch: Batch, seed: Any) -> Any:
        return self.family.completions(params.family, batch, batch.key(seed))

    def impute(self, params: Params, found: Any, resp: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self.family.impute(params.family, found, resp, rng)

    def condense(self, data: Dataset) -> Dataset:
        return (self.measure == "discrete" and data.distinct) or data

    def sizes(self, params: Params) -> np.ndarray:
        """What components are ordered by."""
        return self.proportions(params)

    def order(self, params: Params) -> np.ndarray:
        """Largest first. Components whose proportions agree to five digits go by location."""
        if self.pattern(params) is not None:
            return np.arange(self.n_components)
        proportions = self.sizes(params)
        by_size = np.argsort(-proportions, kind="stable")
        sizes = proportions[by_size]
        tiers = np.r_[0, np.cumsum(sizes[1:] < (1 - 1e-5) * sizes[:-1])]
        return by_size[np.lexsort([*self.family.locations(params.family)[by_size].T[::-1], tiers])]

    def collapse(self, params: Params, n: float, summary: Summary) -> Collapse | None:
        return self.family.collapse(params.family, n * self.proportions(params), summary)
