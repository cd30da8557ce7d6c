"""Angles."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import i0e, i1e
from jaxtyping import Array, Float

from latentkit.core.batch import Batch
from latentkit.core.constraints import Interval, Positive
from latentkit.core.family import Family
from latentkit.core.fixed import overwrite
from latentkit.core.numerics import AnyArray, divide, matmul
from latentkit.core.parameters import COLUMN, COMPONENT, Estimates, Param, Role
from latentkit.core.records import Collapse, Context, Hints, Inputs, Moments
from latentkit.data.schema import Support
from latentkit.data.summary import Summary
from latentkit.families.gaussian import collapse, requirements

MAX_CONCENTRATION = 1e8  # past this, 1 - cos is lost in rounding


class VonMisesParams(NamedTuple):
    """The concentration times the cosine and the sine of the mean: natural parameters, which do not wrap around."""

    cosines: AnyArray
    sines: AnyArray


RADIANS = Support(
    "Angles must be in radians, from -2 pi to 2 pi. Convert degrees with np.radians.",
    lambda x: np.abs(x) <= 2 * math.pi + 0.01,
)


class VonMises(Family):
    """Independent angles in radians: log p(x) = concentration cos(x - mean) - log(2 pi I0(concentration)).

    Estimates:
        means: components by columns, from -pi to pi.
        concentrations: components by columns.

    Example:
        >>> model = lk.HMM(lk.Independent({"step": lk.Gamma(), "turn": lk.VonMises()}), 2)
    """

    measure, missing_cells = "continuous", True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def parameters(self) -> dict[str, Param]:
        return {
            "means": Param((COMPONENT, COLUMN), role=Role.MEANS, fixable=True),
            "concentrations": Param((COMPONENT, COLUMN), Positive(or_zero=True), fixable=True),
        }

    def inputs(self) -> Inputs:
        return Inputs(RADIANS)

    def hints(self) -> Hints:
        return Hints(
            lambda batch: np.c_[np.cos(batch.x), np.sin(batch.x)],
            sort_key=self._mean_directions,
            standardised=self._standardised,
        )

    def prepare(self, context: Context) -> Self:
        if context.summary is not None:
            requirements.check_variation("von Mises distribution", context.summary)
        return self

    def init(self, batch: Batch, n_components: int) -> VonMisesParams:
        return VonMisesParams(*np.zeros((2, n_components, batch.x.shape[1])))

    def _features(self, batch: Batch) -> Float[Array, "f n"]:
        x = jnp.asarray(batch.x, float)
        return jnp.concatenate([batch.seen(jnp.cos(x)).T, batch.seen(jnp.sin(x)).T])

    def log_prob(self, params: VonMisesParams, batch: Batch) -> Float[Array, "k n"]:
        concentrations = jnp.hypot(*params)
        constant = batch.over_columns(concentrations + jnp.log(2 * math.pi * i0e(concentrations)))
        log_prob = matmul(jnp.concatenate(params, axis=1), self._features(batch)) - constant
        return log_prob.astype(jnp.result_type(batch.x))

    def statistics(self, params: VonMisesParams, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Array]:
        resp = resp.astype(float)
        return batch.counts(resp), matmul(resp, self._features(batch).T)

    def m_step(self, params: VonMisesParams, stats: tuple[Array, Array]) -> VonMisesParams:
        """The mean is the direction of the mean of (cos x, sin x), and the concentration follows from its length."""
        cosines, sines = (divide(part, stats[0], 0) for part in jnp.split(stats[1], 2, axis=1))
        if (means := self.fixed.get("means")) is not None:  # only the length in the fixed direction counts
            along = jnp.maximum(cosines * jnp.cos(means) + sines * jnp.sin(means), 1e-12)
            cosines, sines = overwrite(cosines, along * jnp.cos(means)), overwrite(sines, along * jnp.sin(means))
        length = jnp.hypot(cosines, sines)
        scale = divide(_concentration(jnp.clip(length, 1e-150, 1 - 0.5 / MAX_CONCENTRATION)), length, 0)
        return self.impose(VonMisesParams(scale * cosines, scale * sines))

    def hold(self, fixed: Estimates) -> Self:
        """A direction must be fixed as it is reported, and a concentration must leave the direction defined."""
        limits = {"means": Interval(-math.pi, math.pi), "concentrations": Interval(1e-12, MAX_CONCENTRATION / 2)}
        return super().hold({name: limits[name].check_fixed(name, values) for name, values in fixed.items()})

    def impose(self, params: VonMisesParams) -> VonMisesParams:
        if not self.fixed:
            return params
        means = overwrite(jnp.arctan2(params.sines, params.cosines), self.fixed.get("means"))
        concentrations = overwrite(jnp.maximum(jnp.hypot(*params), 1e-12), self.fixed.get("concentrations"))
        return VonMisesParams(concentrations * jnp.cos(means), concentrations * jnp.sin(means))

    def impute(
        self, params: VonMisesParams, values: Any, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        """The mean of an angle is the direction of its mean on the circle."""
        from scipy.special import ive

        if rng is not None:
            return super().impute(params, values, resp, rng)
        concentrations = np.hypot(*params)
        lengths = ive(1, concentrations) / ive(0, concentrations)
        return np.angle(resp @ (lengths * np.exp(1j * self._mean_directions(params))))

    def metric(self, params: VonMisesParams) -> VonMisesParams:
        scale = 1 / (1.4 + jnp.hypot(*params))
        return VonMisesParams(scale, scale)

    def moments(self, params: VonMisesParams, conditions: Any) -> Moments:
        return Moments(*np.full((2, *params.sines.shape), np.nan))

    def _standardised(self, params: VonMisesParams) -> np.ndarray:
        return np.hstack([values / np.sqrt(1 + np.hypot(*params).max(axis=0)) for values in params])

    def _mean_directions(self, params: VonMisesParams) -> np.ndarray:
        return np.arctan2(params.sines, params.cosines)

    def collapse(self, params: VonMisesParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        concentrations = np.hypot(*params)
        tied = concentrations > MAX_CONCENTRATION / 2
        return collapse.find_in_columns(
            self._mean_directions(params), (concentrations + 0.3) ** -0.5, tied, mass, summary
        )

    def sample(self, params: VonMisesParams, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return rng.vonmises(self._mean_directions(params)[labels], np.hypot(*params)[labels])

    def estimates(self, params: VonMisesParams) -> Estimates:
        return {"means": self._mean_directions(params), "concentrations": np.hypot(*params)}

    def from_estimates(self, estimates: Estimates, like: VonMisesParams) -> VonMisesParams:
        means, concentrations = estimates["means"], estimates["concentrations"]
        return VonMisesParams(concentrations * np.cos(means), concentrations * np.sin(means))


def _concentration(length: Array) -> Array:
    """The k at which I1(k) / I0(k) equals `length`: Newton's method, from the start of Banerjee and others (2005)."""

    def step(_: int, k: Array) -> Array:
        ratio = i1e(k) / i0e(k)
        slope = jnp.where(k > 1e3, (0.5 + 0.25 / k) / k**2, 1 - ratio / k - ratio**2)  # the difference would cancel
        return k - (ratio - length) / slope

    return lax.fori_loop(0, 5, step, length * (2 - length**2) / (1 - length**2))
