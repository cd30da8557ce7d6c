"""A mixture with a uniform component for outliers (Banfield and Raftery, 1993).

p(x) = sum_k w_k ((1 - e) p(x | k) + e u), where u is the density of the noise. Written so, the noise is a share e of
every component, and the engine's starts and moves need not know of it.
"""

import math
import numbers
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentkit.core import emission, simplex
from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.constraints import Interval, Positive
from latentkit.core.family import Family, as_family
from latentkit.core.fixed import overwrite
from latentkit.core.latent_model import History, LatentAndFamily, Predictive
from latentkit.core.module import Module, count_free, replace
from latentkit.core.numerics import AnyArray, log, possible
from latentkit.core.parameters import COLUMN, COMPONENT, Estimates, Param, Params, Role, Stats
from latentkit.core.records import Collapse, Context, Hints, Inputs, Moments
from latentkit.core.rules import Posterior, mode, only_known
from latentkit.data.summary import Summary
from latentkit.families.student_t import shrink_tails
from latentkit.models.mixture import Mixture

INITIAL_NOISE_SHARE = 0.05  # the share of noise at a start


class NoiseParams(NamedTuple):
    """All components hold the same noise."""

    roots: AnyArray  # k x 2; the square roots of 1 - e and e
    box: AnyArray  # k x 2 x d; the least and the greatest value of each column


class NoisyParams(NamedTuple):
    noise: NoiseParams
    family: Params


class _Noise(Module):
    """The share of the noise, and the box on which it is uniform."""

    density: float | None
    box: AnyArray = eqx.field(default=None, init=False, repr=False)

    def parameters(self) -> dict[str, Param]:
        limit = Param((COLUMN,), free=False)
        return {"noise_proportion": Param((), Interval(), fixable=True), "noise_low": limit, "noise_high": limit}

    def inputs(self) -> Inputs:
        return Inputs()

    def prepare(self, context: Context) -> Self:
        if context.summary is None:
            return self
        low, high = context.summary.x.min(axis=0).astype(float), context.summary.x.max(axis=0).astype(float)
        half = (high - low) / 2
        if self.density is not None:  # a box of the same shape, with that density
            half = half * np.exp(-(math.log(self.density) + np.log(2 * half).sum()) / len(half))
        return replace(self, box=(low + high) / 2 + np.outer([-1, 1], half))

    def init(self, n_columns: int, n_components: int) -> NoiseParams:
        box = np.outer([0.0, 1], np.ones(n_columns)) if self.box is None else self.box
        roots = np.sqrt([[1 - INITIAL_NOISE_SHARE, INITIAL_NOISE_SHARE]] * n_components)
        return NoiseParams(roots, box[None].repeat(n_components, axis=0))

    def hold(self, fixed: Estimates) -> Self:
        if fixed.keys() & {"noise_low", "noise_high"}:
            raise ValueError("The box of the noise cannot be fixed. Give the model its density instead.")
        return super().hold(fixed)

    def impose(self, params: NoiseParams) -> NoiseParams:
        if (share := self.fixed.get("noise_proportion")) is None:
            return params
        return params._replace(roots=overwrite(params.roots, jnp.sqrt(jnp.stack([1 - share, share]))[None]))

    def metric(self, params: NoiseParams) -> NoiseParams:
        return NoiseParams(jnp.full_like(params.roots, 2), jnp.ones_like(params.box))

    def n_params(self, params: NoiseParams) -> int:
        """A volume that is taken from the data counts as one."""
        return count_free(self, params) + (self.density is None)

    def estimates(self, params: NoiseParams) -> Estimates:
        low, high = np.asarray(params.box[0])
        return {"noise_proportion": np.asarray(_share(params)), "noise_low": low, "noise_high": high}

    def from_estimates(self, estimates: Estimates, like: NoiseParams) -> NoiseParams:
        share, box = estimates["noise_proportion"], np.stack([estimates["noise_low"], estimates["noise_high"]])
        if (box[1] <= box[0]).any():
            raise ValueError("noise_high must be above noise_low in every column.")
        return NoiseParams(*(np.array([values] * len(like.box)) for values in (np.sqrt([1 - share, share]), box)))


def _share(params: NoiseParams) -> float:
    return float(simplex.probabilities(params.roots[0])[1])


class _Contaminated(Composite, Family):
    """Each component of a family, with its share of the noise."""

    family: Family
    noise: _Noise

    @property
    def __wrapped__(self) -> Family:
        return self.family

    def children(self) -> dict[str, Child]:
        return {"family": Child(self.family), "noise": Child(self.noise)}

    def hints(self) -> Hints:
        inner = super().hints()
        return inner._replace(coordinates=lambda batch: shrink_tails(inner.coordinates(batch)))

    def init(self, batch: Batch, n_components: int) -> NoisyParams:
        return NoisyParams(self.noise.init(batch.x.shape[1], n_components), self.family.init(batch, n_components))

    def log_terms(self, params: NoisyParams, batch: Batch) -> tuple[Float[Array, "k n"], Float[Array, "1 n"]]:
        """The logs of (1 - e) p(x | k) and of e u. A row with a known label cannot be noise."""
        shares, box = simplex.log_probabilities(params.noise.roots[0]), jnp.asarray(params.noise.box[0])
        noise = jnp.broadcast_to(shares[1] - batch.over_columns(log(box[1:] - box[:1])), (1, len(batch.x)))
        noise = noise if batch.known is None else jnp.where(batch.known[None] < 0, noise, -jnp.inf)
        return shares[0] + emission.log_prob(self.family, params.family, batch), noise

    def log_prob(self, params: NoisyParams, batch: Batch) -> Float[Array, "k n"]:
        return jnp.logaddexp(*self.log_terms(params, batch)).astype(jnp.result_type(batch.x))

    def statistics(self, params: NoisyParams, batch: Batch, resp: Float[Array, "k n"]) -> Stats:
        own, noise = self.log_terms(params, batch)
        log_odds = own - noise
        if batch.init_labels is not None:  # a start gives rows to a component that may still be far from them
            log_odds = jnp.where(batch.init_labels[None] < 0, log_odds, math.log(1 / INITIAL_NOISE_SHARE - 1))
        signal_resp, noise_resp = (resp * jax.nn.sigmoid(sign * log_odds).astype(resp.dtype) for sign in (1, -1))
        return jnp.stack([signal_resp.sum(), noise_resp.sum()]), emission.statistics(
            self.family, params.family, batch, signal_resp
        )

    def m_step(self, params: NoisyParams, stats: Stats) -> NoisyParams:
        old = params.noise
        roots = jnp.broadcast_to(simplex.from_counts(stats[0], old.roots[0])[None], old.roots.shape)
        return NoisyParams(self.noise.impose(old._replace(roots=roots)), self.family.m_step(params.family, stats[1]))

    def collapse(self, params: NoisyParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        return self.family.collapse(params.family, mass * (1 - _share(params.noise)), summary)

    def moments(self, params: NoisyParams, conditions: Any) -> Moments | None:
        if (own := self.family.moments(params.family, None)) is None:
            return None
        roots, box = params.noise
        noise = box.mean(axis=1), np.diff(box, axis=1)[:, 0] ** 2 / 12
        both = Moments(*(np.stack(pair, axis=1) for pair in zip(own, noise, strict=True)))
        return both.mixed(simplex.probabilities(roots))


class MixtureWithNoise(Mixture):
    """A mixture and one more component, which is uniform and has the label `n_components`.

    Args:
        family: a family of continuous columns, with no covariates.
        n_components: the number of components, without the noise.
        density: the density of the noise. By default it is 1 over the volume of the box that holds the data. Rows
            outside the box get the same density.

    Estimates:
        proportions: one for each component. With `noise_proportion` they sum to 1. The family's estimates follow.
        noise_proportion: one number.
        noise_low, noise_high: the corners of the box; one value for each column.

    Example:
        >>> model = lk.MixtureWithNoise(lk.Gaussian(), 2)
    """

    family: _Contaminated

    def __init__(self, family: Any, n_components: int, density: float | None = None) -> None:
        family = as_family(family)
        nested = family.hints().n_subcomponents > 1
        if family.measure not in ("continuous", None) or family.inputs().conditional or nested:
            raise ValueError(f"MixtureWithNoise needs continuous columns and no covariates or nesting, got {family!r}.")
        if density is not None and not (isinstance(density, numbers.Real) and 0 < float(density) < math.inf):
            raise ValueError(f"density must be a positive number, or None for that of the data's box; got {density!r}.")
        super().__init__(_Contaminated(family, _Noise(None if density is None else float(density))), n_components)

    @property
    def density(self) -> float | None:
        return self.family.noise.density

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            total = estimates["proportions"].sum() + estimates["noise_proportion"]
            return "the proportions and the noise_proportion do not sum to 1" if abs(total - 1) > 1e-3 else None

        proportions = Param((COMPONENT,), Positive(or_zero=True), Role.PROPORTIONS, restriction=restriction)
        return super().parameters() | {"proportions": proportions}

    def __repr__(self) -> str:
        density = f", density={self.density:g}" if self.density else ""
        return f"MixtureWithNoise({self.family.family!r}, {self.n_components}{density})"

    def as_family(self) -> Family:
        raise ValueError(f"{self!r} cannot serve as a family.")

    def hold(self, fixed: Estimates) -> Self:
        if "proportions" in fixed:
            raise ValueError("MixtureWithNoise cannot hold 'proportions' fixed. It can hold 'noise_proportion'.")
        return super().hold(fixed)

    def _joint(self, params: LatentAndFamily, batch: Batch) -> Float[Array, "m n"]:
        """log p(row, component), with the noise as the last of m = k + 1 components."""
        own, noise = self.family.log_terms(params.family, batch)
        return jnp.concatenate([only_known(own + params.latent[:, None], batch), noise])

    def hard_log_prob(self, params: LatentAndFamily, batch: Batch, log_joint: AnyArray) -> Float[Array, " n"]:
        return self._joint(params, batch).max(axis=0)

    def predict(self, params: LatentAndFamily, batch: Batch) -> Int[Array, " n"]:
        best, labels = mode(self._joint(params, batch))
        return jnp.where(possible(best), labels, -1)

    def posterior(self, params: LatentAndFamily, batch: Batch) -> Float[Array, "n m"]:
        return Posterior()(self._joint(params, batch), batch).resp.T

    def marginal_probabilities(self, params: LatentAndFamily) -> np.ndarray:
        share = _share(params.family.noise)
        return np.append(self.latent.proportions(params.latent) * (1 - share), share)

    def _uniform(self, params: LatentAndFamily, rng: np.random.Generator | None, n: int) -> np.ndarray:
        low, high = params.family.noise.box[0]
        return np.tile((low + high) / 2, (n, 1)) if rng is None else rng.uniform(low, high, (n, len(low)))

    def sample(
        self,
        params: LatentAndFamily,
        rng: np.random.Generator,
        n: int,
        predictive: Predictive | None = None,
        history: History | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        labels = rng.choice(self.n_components + 1, n, p=self.marginal_probabilities(params))
        x = self._uniform(params, rng, n)
        own = labels < self.n_components
        x[own] = self.family.family.sample_given(params.family.family, rng, labels[own], None, None)
        return x, labels

    def conditional_values(self, params: LatentAndFamily, batch: Batch, seed: Any) -> Any:
        return self.family.family.conditional_values(params.family.family, batch, batch.key(seed))

    def impute(
        self, params: LatentAndFamily, values: Any, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        own = resp[:, :-1] + 1e-300
        means = self.family.family.impute(params.family.family, values, own / own.sum(axis=1, keepdims=True), rng)
        return means + resp[:, -1:] * (self._uniform(params, rng, len(resp)) - means)

    def estimates(self, params: LatentAndFamily) -> Estimates:
        return {**super().estimates(params), "proportions": self.marginal_probabilities(params)[:-1]}

    def from_estimates(self, estimates: Estimates, like: LatentAndFamily) -> LatentAndFamily:
        if not estimates["proportions"].any():
            raise ValueError("The proportions must not all be 0.")
        return super().from_estimates(estimates, like)
