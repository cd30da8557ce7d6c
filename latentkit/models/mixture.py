"""Finite mixtures: p(x) = sum_k proportion_k p(x | component k)."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit.checks import counted, estimate, whole_number
from latentkit.data.summary import Summary
from latentkit.engine.batch import Batch
from latentkit.engine.contract import MAX_COMPONENTS, Collapse, Discrete, Estimates, Family, replace
from latentkit.families.gaussian import Gaussian


class MixtureParams(NamedTuple):
    log_proportions: Any
    family: Any


class MixtureStats(NamedTuple):
    mass: Any
    family: Any


class Mixture(Discrete):
    """A mixture of `n_components` distributions from one family. The proportions are estimated, or equal."""

    family: Family
    n_components: int
    equal_proportions: bool

    def __init__(self, family: Family, n_components: int, equal_proportions: bool = False) -> None:
        if not isinstance(family, Family):
            raise ValueError(f"family must be an instance of Family, such as lk.Gaussian(); got {family!r}.")
        self.family, self.equal_proportions = family, bool(equal_proportions)
        self.n_components = whole_number("n_components", n_components, 1, MAX_COMPONENTS)

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, {self.n_components}{', equal_proportions=True' * self.equal_proportions})"

    @property
    def measure(self) -> str | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.family.measure

    @property
    def euclidean(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.family.euclidean

    def prepare(self, summary: Summary) -> Self:
        k = self.n_components
        if (distinct := summary.distinct_rows(k)) < k:
            raise ValueError(
                f"{k} components were asked for, but the data has only {counted(distinct, 'distinct row')}. "
                "Use fewer components or more data."
            )
        return replace(self, family=self.family.prepare(summary))

    def shared(self) -> Self:
        return replace(self, family=self.family.shared())

    def blank(self, batch: Batch, capacity: int) -> MixtureParams:
        log_proportions = np.where(np.arange(capacity) < self.n_components, -np.log(self.n_components), -np.inf)
        return MixtureParams(log_proportions, self.family.init(batch, capacity))

    def init(self, key: PRNGKeyArray, batch: Batch) -> MixtureParams:
        """The M-step for responsibilities that fade with the distance from randomly chosen rows."""
        batch = batch._replace(x=jnp.asarray(batch.x), weights=jnp.asarray(batch.weights))
        z = batch.x / (batch.x.std(axis=0, keepdims=True) + jnp.finfo(batch.x.dtype).tiny)
        seeds = jax.random.choice(key, z, (self.n_components,), replace=False, p=batch.weights)
        resp = jax.nn.softmax(-((z[None] - seeds[:, None]) ** 2).mean(axis=2), axis=0)
        params = self.blank(batch, self.n_components)
        return self.m_step(params, self.statistics(params, batch, resp * batch.weights[None]))

    def log_joint(self, params: MixtureParams, batch: Batch) -> Float[Array, "k n"]:
        log_prob = self.family.log_prob(params.family, batch)
        return jnp.asarray(params.log_proportions, log_prob.dtype)[:, None] + log_prob

    def statistics(self, params: MixtureParams, batch: Batch, resp: Float[Array, "k n"]) -> MixtureStats:
        return MixtureStats(resp.sum(axis=1), self.family.statistics(params.family, batch, resp))

    def m_step(self, params: MixtureParams, stats: MixtureStats) -> MixtureParams:
        log_proportions = params.log_proportions if self.equal_proportions else jnp.log(stats.mass / stats.mass.sum())
        return MixtureParams(log_proportions, self.family.m_step(params.family, stats.family))

    def scales(self, params: MixtureParams) -> MixtureParams:
        """A component's parameters matter by the square root of its proportion, as in the Fisher information."""
        roots = jnp.exp(params.log_proportions / 2)
        family = jax.tree.map(
            lambda leaf: (leaf.T * roots[(None,) * (leaf.ndim - 1)]).T, self.family.scales(params.family)
        )
        return MixtureParams(roots, family)

    def proportions(self, params: MixtureParams) -> np.ndarray:
        return np.exp(params.log_proportions)

    def sizes(self, params: MixtureParams) -> np.ndarray:
        """What components are ordered by."""
        return self.proportions(params)

    def order(self, params: MixtureParams) -> np.ndarray:
        """Largest first. Components whose proportions agree to five digits go by location."""
        proportions = self.sizes(params)
        by_size = np.argsort(-proportions, kind="stable")
        sizes = proportions[by_size]
        tiers = np.r_[0, np.cumsum(sizes[1:] < (1 - 1e-5) * sizes[:-1])]
        return by_size[np.lexsort([*self.family.locations(params.family)[by_size].T[::-1], tiers])]

    def n_params(self, params: MixtureParams) -> int | None:
        count = self.family.n_params(params.family)
        return None if count is None else count + (0 if self.equal_proportions else self.n_components - 1)

    def collapse(self, params: MixtureParams, n: float, summary: Summary) -> Collapse | None:
        return self.family.collapse(params.family, n * self.proportions(params), summary)

    def remark(self, params: MixtureParams) -> str | None:
        """Components that coincide are a fixed point of EM, though seldom a maximum."""
        signatures = self.family.signatures(params.family)
        if signatures is None:
            return None
        # Along a direction that favours no column, components that coincide are neighbours.
        signatures = signatures[np.argsort(signatures @ np.sqrt(np.arange(2, 2 + signatures.shape[1])))]
        distinct = 1 + np.count_nonzero(np.abs(np.diff(signatures, axis=0)).max(axis=1) > 0.01)
        if distinct == len(signatures):
            return None
        return f"Some components coincide: the fit has {counted(int(distinct), 'distinct component')}."

    def sample(self, params: MixtureParams, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        proportions = self.proportions(params)
        labels = rng.choice(len(proportions), n, p=proportions / proportions.sum())
        return self.family.sample(params.family, rng, labels), labels

    def estimates(self, params: MixtureParams) -> Estimates:
        return {"proportions": self.proportions(params), **self.family.estimates(params.family)}

    def from_estimates(self, estimates: Mapping[str, Any], like: MixtureParams) -> MixtureParams:
        k = self.n_components
        proportions = np.full(k, 1 / k) if self.equal_proportions else estimate(estimates, "proportions", (k,))
        if (proportions < 0).any() or abs(proportions.sum() - 1) > 1e-3:
            raise ValueError(f"The proportions must not be negative and must sum to 1, got {proportions.tolist()}.")
        with np.errstate(divide="ignore"):
            log_proportions = np.log(proportions / proportions.sum())
        return MixtureParams(log_proportions, self.family.from_estimates(estimates, like.family))

    def violation(self, estimates: Estimates) -> str | None:
        if self.equal_proportions and np.ptp(estimates.get("proportions", 0)) > 1e-3:
            return "the proportions are not equal"
        return self.family.violation(estimates)

    def n_columns(self, estimates: Mapping[str, Any]) -> int | None:
        return self.family.n_columns(estimates)

    def column_axes(self) -> dict[str, tuple[int, ...]]:
        return self.family.column_axes()


class GaussianMixture(Mixture):
    """Short for `Mixture(Gaussian(covariance), n_components)`."""

    def __init__(self, n_components: int, covariance: str = "full") -> None:
        super().__init__(Gaussian(covariance), n_components)

    @property
    def covariance(self) -> str:
        assert isinstance(self.family, Gaussian)
        return self.family.covariance

    def __repr__(self) -> str:
        return f"GaussianMixture({self.n_components}, {self.covariance!r})"
