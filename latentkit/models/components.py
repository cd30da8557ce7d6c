"""What models have in common whose components come from one family. Their parameters have a field `family`."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit.checks import counted, whole_number
from latentkit.data.summary import Summary
from latentkit.engine.batch import Batch
from latentkit.engine.contract import MAX_COMPONENTS, Collapse, Discrete, Family, Params
from latentkit.engine.rules import Edit, Posterior
from latentkit.families.nested import as_family
from latentkit.families.wrapper import Wrapper


class Components(Wrapper, Discrete):
    family: Family
    n_components: int

    def __init__(self, family: Any, n_components: int, most: int = MAX_COMPONENTS) -> None:
        self.family, self.n_components = as_family(family), whole_number("n_components", n_components, 1, most)

    def least_distinct_rows(self) -> int:
        return self.n_components

    def prepare(self, summary: Summary) -> Self:
        least = self.least_distinct_rows()
        if (distinct := summary.distinct_rows(least)) < least:
            raise ValueError(
                f"{self.n_components} components were asked for, but the data has only "
                f"{counted(distinct, 'distinct row')}. Use fewer components or more data."
            )
        return super().prepare(summary)

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """The M-step for the partition by the nearest of some randomly chosen rows."""
        k, batch = self.n_components, batch.select(jnp.asarray)
        z = batch.x / (batch.x.std(axis=0, keepdims=True) + jnp.finfo(batch.x.dtype).tiny)
        seeds = jax.random.choice(key, z, (k * self.n_parts,), replace=False, p=batch.weights)
        nearest = ((z[None] - seeds[:, None]) ** 2).sum(axis=2).argmin(axis=0).astype(np.int32)
        params, rule = self.blank(batch, k), Edit(Posterior(), np.zeros(k, bool), np.full(k, 1 / k), 0.1)
        return self.m_step(params, self.e_step(params, batch._replace(labels=nearest % k, parts=nearest // k), rule)[0])

    def _log_joint(self, log_proportions: Any, params: Params, batch: Batch) -> Float[Array, "k n"]:
        log_prob = self.family.log_prob(params.family, batch)
        return jnp.asarray(log_proportions, log_prob.dtype)[:, None] + log_prob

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
