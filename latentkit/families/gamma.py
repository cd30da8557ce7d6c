"""Positive measurements."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma, gammaln, polygamma
from jaxtyping import Array, Float

from latentkit.core.batch import Batch
from latentkit.core.constraints import Positive
from latentkit.core.family import Family
from latentkit.core.fixed import overwrite
from latentkit.core.numerics import AnyArray, divide, log, matmul, namespace
from latentkit.core.parameters import COLUMN, COMPONENT, Estimates, Param
from latentkit.core.records import Collapse, Context, Hints, Inputs, Moments
from latentkit.data.schema import Support
from latentkit.data.summary import Summary
from latentkit.families.gaussian import collapse, requirements

MAX_SHAPE = 1e8  # the terms of the log density grow with the shape, and past this they cancel


class GammaParams(NamedTuple):
    log_means: AnyArray
    log_shapes: AnyArray


class Gamma(Family):
    """Independent positive values: log p(x) = shape log(rate x) - rate x - log x - log Gamma(shape).

    Estimates:
        shapes: components by columns.
        rates: components by columns. The mean is shape / rate.

    Example:
        >>> model = lk.HMM(lk.Gamma(), 2)
    """

    measure, missing_cells = "continuous", True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def parameters(self) -> dict[str, Param]:
        return dict.fromkeys(["shapes", "rates"], Param((COMPONENT, COLUMN), Positive(), fixable=True))

    def inputs(self) -> Inputs:
        return Inputs(Support("Gamma values must be positive.", lambda x: x > 0))

    def hints(self) -> Hints:
        return Hints(lambda batch: np.log(batch.x), standardised=self._standardised)

    def prepare(self, context: Context) -> Self:
        if context.summary is not None:
            requirements.check_variation("Gamma", context.summary)
        return self

    def init(self, batch: Batch, n_components: int) -> GammaParams:
        xp = namespace(batch.x)
        means = batch.column_means(batch.x, n_components)
        return GammaParams(xp.log(means), xp.zeros_like(means))

    def _features(self, batch: Batch) -> tuple[Float[Array, "d n"], Float[Array, "d n"]]:
        x = jnp.asarray(batch.x, float)
        return (x.T, log(x.T)) if batch.observed is None else (batch.seen(x).T, batch.seen(log(x)).T)

    def log_prob(self, params: GammaParams, batch: Batch) -> Float[Array, "k n"]:
        shapes, log_rates = jnp.exp(params.log_shapes), params.log_shapes - params.log_means
        natural = jnp.concatenate([-jnp.exp(log_rates), shapes - 1], axis=1)
        constant = batch.over_columns(shapes * log_rates - gammaln(shapes))
        return (matmul(natural, jnp.concatenate(self._features(batch))) + constant).astype(jnp.result_type(batch.x))

    def statistics(self, params: GammaParams, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Array]:
        resp = resp.astype(float)
        return batch.counts(resp), matmul(resp, jnp.concatenate(self._features(batch)).T)

    def m_step(self, params: GammaParams, stats: tuple[Array, Array]) -> GammaParams:
        """The shape solves log(shape) - digamma(shape) = log(mean x) - mean(log x), and rate = shape / mean x."""
        mass, sums = stats
        total, log_total = jnp.split(sums, 2, axis=1)
        log_means = jnp.log(divide(total, mass, 1))
        log_shapes = jnp.log(gamma_shape(jnp.maximum(log_means - divide(log_total, mass, -1), 0.5 / MAX_SHAPE)))
        if (log_rates := self._fixed_logs("rates")) is not None:
            given_rates = jnp.log(_inverse_digamma(jnp.nan_to_num(log_rates) + divide(log_total, mass, 0)))
            log_shapes = jnp.where(jnp.isnan(log_rates), log_shapes, given_rates)
        new = GammaParams(log_means, log_shapes)
        return self.impose(GammaParams(*(jnp.where(total > 0, *pair) for pair in zip(new, params, strict=True))))

    def _fixed_logs(self, name: str) -> Array | None:
        return jnp.log(self.fixed[name]) if name in self.fixed else None

    def impose(self, params: GammaParams) -> GammaParams:
        if not self.fixed:
            return params
        log_shapes = overwrite(params.log_shapes, self._fixed_logs("shapes"))
        log_rates = self._fixed_logs("rates")
        fixed_log_means = None if log_rates is None else log_shapes - log_rates
        return GammaParams(overwrite(params.log_means, fixed_log_means), log_shapes)

    def metric(self, params: GammaParams) -> GammaParams:
        return GammaParams(jnp.exp(params.log_shapes / 2), jnp.full_like(params.log_shapes, 0.5**0.5))

    def moments(self, params: GammaParams, conditions: Any) -> Moments:
        return Moments(np.exp(params.log_means), np.exp(2 * params.log_means - params.log_shapes))

    def _standardised(self, params: GammaParams) -> np.ndarray:
        return np.c_[params.log_means * np.exp(params.log_shapes.max(axis=0) / 2), params.log_shapes]

    def collapse(self, params: GammaParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        means, shapes = np.exp(params.log_means), np.exp(params.log_shapes)
        # A small shape piles the rows up near zero, which does not mean that they are tied.
        spreads = np.where(shapes > 10, means / np.sqrt(shapes), np.maximum(means, summary.spreads[None]))
        return collapse.find_in_columns(means, spreads, shapes > MAX_SHAPE / 2, mass, summary)

    def sample(self, params: GammaParams, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return rng.gamma(np.exp(params.log_shapes)[labels], np.exp(params.log_means - params.log_shapes)[labels])

    def estimates(self, params: GammaParams) -> Estimates:
        return {"shapes": np.exp(params.log_shapes), "rates": np.exp(params.log_shapes - params.log_means)}

    def from_estimates(self, estimates: Estimates, like: GammaParams) -> GammaParams:
        return GammaParams(np.log(estimates["shapes"] / estimates["rates"]), np.log(estimates["shapes"]))


def _inverse_digamma(values: Array) -> Array:
    """The x at which digamma(x) equals `values`, by Newton's method from the starting point of Minka (2000)."""
    start = jnp.where(values >= -2.22, jnp.exp(values) + 0.5, -1 / (values + np.euler_gamma))
    return lax.fori_loop(0, 6, lambda _, x: x - (digamma(x) - values) / polygamma(1, x), start)


def gamma_shape(gap: Array) -> Array:
    """The shape a at which log a - digamma(a) equals `gap`, the log of the mean minus the mean of the log.

    The left side is nearly proportional to 1 / a, so secant steps in 1 / a converge fast from Minka's (2002) start.
    """

    def excess(inverse: Array) -> Array:
        series = inverse / 2 + inverse**2 / 12 - inverse**4 / 120  # where the difference would cancel
        return jnp.where(inverse < 1e-3, series, -jnp.log(inverse) - digamma(1 / inverse)) - gap

    def step(_: int, points: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, old_excess, new = points
        new_excess = excess(new)
        slope = jnp.clip(divide(new_excess - old_excess, new - old, 1), 0.5, 1)  # the true slope is in this range
        return new, new_excess, new - new_excess / slope

    start = 12 * gap / (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap))
    return 1 / lax.fori_loop(0, 7, step, (jnp.zeros_like(gap), -gap, start))[2]
