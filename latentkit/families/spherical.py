"""Round normal components with one variance: the observation model of K-means and soft K-means."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from latentkit.core.batch import Batch
from latentkit.core.constraints import Positive
from latentkit.core.family import Family
from latentkit.core.fixed import overwrite
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, divide, matmul, namespace
from latentkit.core.parameters import COLUMN, COMPONENT, Estimates, Param, Role
from latentkit.core.records import Context, Hints, Inputs, Moments
from latentkit.core.rules import add_by_label, mode
from latentkit.families.gaussian.collapse import relative_floor
from latentkit.families.gaussian.forms import FARTHEST
from latentkit.families.gaussian.requirements import check_scale


class SphericalParams(NamedTuple):
    means: AnyArray  # k x d
    log_variance: AnyArray  # k, all equal
    shares: AnyArray  # k; the share of the rows in each component at the last M-step. It does not enter the density


class SphericalStats(NamedTuple):
    """Sums over the rows, with r the responsibility."""

    total: AnyArray  # r (x - origin)
    mass: AnyArray  # r
    error: AnyArray  # r |x - mean|^2
    counts: AnyArray = None  # r, over the rows that have each column. It is None if no cell is missing


class Spherical(Family):
    """log p(x) = -|x - mean|^2 / (2 variance) - d log(2 pi variance) / 2. The variance is estimated unless given."""

    variance: AnyArray = None
    floor: AnyArray = eqx.field(default=None, init=False, repr=False)
    dtype: str | None = eqx.field(default=None, init=False, repr=False)  # of the data
    measure, missing_cells = "continuous", True

    def parameters(self) -> dict[str, Param]:
        return {
            "shares": Param((COMPONENT,), Positive(or_zero=True), required=False, free=False),
            "means": Param((COMPONENT, COLUMN), role=Role.MEANS, fixable=True),
            "variance": Param((), Positive(), fixable=True, required=False, free=self.variance is None),
        }

    def inputs(self) -> Inputs:
        return Inputs()

    def hints(self) -> Hints:
        return Hints(euclidean=True, standardised=self._standardised)

    def prepare(self, context: Context) -> Self:
        if (summary := context.summary) is None:
            return self
        check_scale(summary)
        # The variance stays above that of the data's rounding, so that centres on tied values have a finite likelihood.
        gaps = summary.gaps[summary.gaps > 0]
        floor = max(gaps.min() ** 2 / 12, (summary.epsilon * summary.spreads.max()) ** 2) if len(gaps) else 1.0
        variance = None if self.variance is None else np.array(self.variance)
        return replace(self, variance=variance, floor=np.array(floor), dtype=summary.x.dtype.name)

    def init(self, batch: Batch, n_components: int) -> SphericalParams:
        xp = namespace(batch.x)
        mean = batch.weights @ batch.x / batch.weights.sum()
        variance = batch.weights @ ((batch.x - mean[None]) ** 2).mean(axis=1) / batch.weights.sum()
        variance = self._variance(variance, xp)
        ones = xp.ones(n_components)
        return SphericalParams(ones[:, None] * mean[None], ones * xp.log(variance), ones / n_components)

    def _variance(self, estimated: AnyArray, xp: Any) -> AnyArray:
        """The given variance if there is one, and otherwise the estimate raised to the floor."""
        if self.variance is not None:
            return self.variance
        return xp.maximum(estimated, 0.0 if self.floor is None else self.floor)

    def log_prob(self, params: SphericalParams, batch: Batch) -> Float[Array, "k n"]:
        centres = _CentreDistances(params, batch.x.dtype)
        return self.log_density(params, centres.squared_distances(batch), batch)

    def log_density(self, params: SphericalParams, squared_distances: Array, batch: Batch) -> Array:
        log_variance, dtype = jnp.asarray(params.log_variance)[0], squared_distances.dtype
        n_observed = batch.x.shape[1] if batch.observed is None else batch.observed.sum(axis=1)[None]
        constant = n_observed * (log_variance + math.log(2 * math.pi)) / 2
        return (-jnp.exp(-log_variance) / 2).astype(dtype) * squared_distances - constant.astype(dtype)

    def statistics(self, params: SphericalParams, batch: Batch, resp: Float[Array, "k n"]) -> SphericalStats:
        centres = _CentreDistances(params, batch.x.dtype)
        total = matmul(resp, batch.seen(batch.x - centres.origin[None]))
        errors = resp * centres.squared_distances(batch)
        counts = None if batch.observed is None else batch.counts(resp)
        return SphericalStats(total, resp.sum(axis=1), errors.sum(axis=1), counts)

    def nearest_statistics(self, params: SphericalParams, batch: Batch, live: Array) -> tuple[SphericalStats, Array]:
        """`statistics` with each row in its nearest live component, and the rows' squared distances from it."""
        centres, k = _CentreDistances(params, batch.x.dtype), len(live)
        z, weights = batch.x - centres.origin[None], batch.weights
        squared, labels = centres.nearest(z, live)
        parts = z, jnp.ones_like(squared), squared  # a scatter for each is faster than one for all
        sums = (add_by_label(jnp.zeros((k, *part.shape[1:]), z.dtype), part, weights, labels) for part in parts)
        return SphericalStats(*sums), squared

    def m_step(self, params: SphericalParams, stats: SphericalStats) -> SphericalParams:
        """Means are weighted averages. An empty component moves beside the one with the most error, to split it."""
        k, d = params.means.shape
        dtype = np.dtype(self.dtype or stats.mass.dtype)
        empty = stats.mass <= 1e-30 * stats.mass.sum()
        mass = jnp.where(empty, 1, stats.mass)
        counts = jnp.broadcast_to(stats.mass[:, None], (k, d)) if stats.counts is None else stats.counts
        origin = _CentreDistances(params, dtype).origin[None]
        averages = origin + divide(stats.total, counts, params.means - origin)
        means = overwrite(averages, self.fixed.get("means"))
        errors = stats.error - (counts * ((averages - params.means) ** 2 - (averages - means) ** 2)).sum(axis=1)
        errors = jnp.maximum(errors, relative_floor(float(np.finfo(dtype).eps)) * stats.error)

        worst = (errors == errors.max()) & ~empty
        worst = worst & (jnp.cumsum(worst) == 1)
        directions = np.random.default_rng(0).standard_normal((k, d)).astype(means.dtype) / d
        worst_mean = (worst[:, None] * means).sum(axis=0)[None]
        beside = worst_mean + 0.03 * jnp.sqrt((worst * errors / mass).sum()) * directions
        log_variance = jnp.log(self._variance(errors.sum() / counts.sum(), jnp))
        means = overwrite(jnp.where(empty[:, None], beside, means), self.fixed.get("means"))
        return SphericalParams(means, jnp.full(k, log_variance), stats.mass / stats.mass.sum())

    def distances(self, params: SphericalParams, batch: Batch) -> Float[Array, "k n"]:
        """The Euclidean distance of each row from each mean.

        It is computed from differences if the means are few, or if a row is near a mean. There the square root would
        magnify the rounding error of the matrix product.
        """
        centres, dtype = _CentreDistances(params, batch.x.dtype), batch.x.dtype
        exact = partial(centres.centred, batch.x - centres.origin[None], batch.observed)
        if params.means.size < 48:
            return jnp.sqrt(exact())
        squared = centres.squared_distances(batch)
        clear = squared.min() > np.finfo(dtype).eps ** 0.25 * centres.norms.max()
        return jnp.sqrt(lax.cond(clear, lambda: squared, exact))

    def hold(self, fixed: Estimates) -> Self:
        return replace(super().hold(fixed), variance=fixed.get("variance", self.variance))

    def impose(self, params: SphericalParams) -> SphericalParams:
        log_variance = jnp.log(self._variance(jnp.exp(params.log_variance), jnp)) + 0 * params.log_variance
        return params._replace(means=overwrite(params.means, self.fixed.get("means")), log_variance=log_variance)

    def moments(self, params: SphericalParams, conditions: Any) -> Moments:
        return Moments(params.means, np.exp(params.log_variance)[:, None] + 0 * params.means)

    def metric(self, params: SphericalParams) -> SphericalParams:
        spreads = jnp.broadcast_to(jnp.exp(-params.log_variance / 2)[:, None], params.means.shape)
        return SphericalParams(spreads, jnp.ones_like(params.log_variance), jnp.zeros_like(params.shares))

    def _standardised(self, params: SphericalParams) -> np.ndarray:
        return params.means * np.exp(-params.log_variance[0] / 2)

    def sample(self, params: SphericalParams, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal((len(labels), params.means.shape[1]))
        return params.means[labels] + np.exp(params.log_variance[0] / 2) * noise

    def estimates(self, params: SphericalParams) -> Estimates:
        variance = np.asarray(np.exp(params.log_variance[0]))
        return {"shares": np.asarray(params.shares), "means": np.asarray(params.means), "variance": variance}

    def from_estimates(self, estimates: Estimates, like: SphericalParams) -> SphericalParams:
        k = len(like.means)
        variance = estimates.get("variance", 1.0) if self.variance is None else self.variance
        shares = estimates.get("shares", np.full(k, 1 / k))
        return SphericalParams(estimates["means"], np.full(k, np.log(variance)), shares)


class Stiff(Spherical):
    """The same family, whose spread is reported as the stiffness, 1 / variance."""

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            if self.variance is None or math.isclose(estimates["stiffness"], 1 / float(self.variance)):
                return None
            return f"the stiffness is not {1 / float(self.variance):g}"

        described = super().parameters()
        stiffness = described.pop("variance")._replace(required=self.variance is None, restriction=restriction)
        return {"stiffness": stiffness, **described}

    def hold(self, fixed: Estimates) -> Self:
        family = super().hold(fixed)
        if "stiffness" in fixed and self.variance is None:
            return replace(family, variance=1 / fixed["stiffness"])
        return family

    def estimates(self, params: SphericalParams) -> Estimates:
        estimates = super().estimates(params)
        return {"stiffness": np.asarray(1 / estimates.pop("variance")), **estimates}

    def from_estimates(self, estimates: Estimates, like: SphericalParams) -> SphericalParams:
        return super().from_estimates(estimates | {"variance": 1 / estimates.get("stiffness", np.ones(()))}, like)


class _CentreDistances:
    """Squared distances to the means from rows z = x - origin: one matrix product, unless that would cancel."""

    def __init__(self, params: SphericalParams, dtype: Any) -> None:
        means = jnp.asarray(params.means)
        self.dtype, self.origin = dtype, means.mean(axis=0).astype(dtype)
        self.offsets = means - self.origin[None]
        self.norms = (self.offsets**2).sum(axis=1)
        typical = means.shape[1] * jnp.exp(jnp.asarray(params.log_variance)[0])  # a row's squared distance
        self.safe = self.norms.max() < FARTHEST[np.dtype(dtype)] * typical

    def centred(self, z: Float[Array, "n d"], observed: AnyArray = None) -> Float[Array, "k n"]:
        squares = (z.T[None] - self.offsets.astype(self.dtype)[:, :, None]) ** 2
        return (squares if observed is None else squares * observed.T[None]).sum(axis=1)

    def _closeness(self, z: Float[Array, "n d"], live: AnyArray) -> tuple[Float[Array, "k n"], Float[Array, " n"]]:
        """Two terms whose difference is the squared distance. Only the first depends on the centre."""
        excluded = jnp.where(live, 0, jnp.inf).astype(self.dtype)[:, None]
        slopes = (2 * self.offsets).astype(self.dtype)
        constants = -self.norms.astype(self.dtype)[:, None] - excluded
        terms = jnp.concatenate([slopes, constants], axis=1)

        def expanded() -> Array:
            if len(slopes) <= 2 * z.shape[1]:
                return matmul(slopes, z.T) + constants
            # With many centres, a column of ones saves a sweep over the product.
            return matmul(terms, jnp.concatenate([z.T, jnp.ones((1, len(z)), z.dtype)]))

        closeness = lax.cond(self.safe, expanded, lambda: -self.centred(z) - excluded)
        return closeness, jnp.where(self.safe, (z * z).sum(axis=1), 0)

    def squared_distances(self, batch: Batch) -> Float[Array, "k n"]:
        """The squared distances, summed over the columns that each row has."""
        z, offsets = batch.seen(batch.x - self.origin[None]), self.offsets.astype(self.dtype)
        if batch.observed is None:
            closeness, lengths = self._closeness(z, np.ones(len(self.norms), bool))
            return lengths[None] - closeness
        return lax.cond(
            self.safe,
            lambda: (z * z).sum(axis=1)[None] - matmul(2 * offsets, z.T) + batch.over_columns(offsets**2),
            lambda: self.centred(z, batch.observed),
        )

    def nearest(self, z: Float[Array, "n d"], live: Array) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
        closeness, lengths = self._closeness(z, live)
        top, labels = mode(closeness)
        return lengths - top, labels
