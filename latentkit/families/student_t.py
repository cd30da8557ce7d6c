"""Heavy-tailed measurements: a Gaussian whose precision is scaled, row by row, by a hidden gamma variable u."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.constraints import Interval, Positive
from latentkit.core.family import Family
from latentkit.core.module import Module
from latentkit.core.numerics import AnyArray, divide, log, namespace, take
from latentkit.core.parameters import COMPONENT, Estimates, Param, Role, Stats, Stored
from latentkit.core.records import Hints, Inputs, Moments
from latentkit.families.gamma import gamma_shape
from latentkit.families.gaussian import Gaussian
from latentkit.families.gaussian.forms import GaussianParams

MIN_DF, MAX_DF = 0.5, 1000.0  # the limits on estimated degrees of freedom


class StudentParams(NamedTuple):
    normal: GaussianParams
    log_df: AnyArray


class StudentStats(NamedTuple):
    """Sums over the rows, with r the responsibility."""

    normal: Stats  # the Gaussian's, with the weights r u
    mass: AnyArray  # r
    total: AnyArray  # r u
    log_total: AnyArray  # r log u


class _DegreesOfFreedom(Module):
    """The degrees of freedom, stored as logarithms. They are estimated unless they are `given`."""

    given: float | None

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            if self.given is None or np.allclose(estimates["df"], self.given):
                return None
            return f"df is not {self.given:g}"

        logs = Stored(to_estimate=np.exp, from_estimate=lambda df: namespace(df).log(df))
        estimated = self.given is None
        param = Param((COMPONENT,), Positive(), stored=logs, fixable=True, restriction=restriction)
        return {"df": param._replace(required=estimated, free=estimated)}

    def inputs(self) -> Inputs:
        return Inputs()

    def hold(self, fixed: Estimates) -> Self:
        return super().hold({"df": Interval(0, 1e6).check_fixed("df", fixed["df"])}) if self.given is None else self

    def metric(self, params: Array) -> Array:
        return 1.2 / (1.5 + jnp.exp(params))

    def estimates(self, params: np.ndarray) -> Estimates:
        return super().estimates(params) if self.given is None else {"df": np.full(len(params), self.given)}

    def from_estimates(self, estimates: Estimates, like: np.ndarray) -> np.ndarray:
        return super().from_estimates(estimates, like) if self.given is None else np.asarray(like)


class StudentT(Composite, Family):
    """The multivariate t, for measurements with heavy tails.

    Args:
        df: the degrees of freedom. By default each component's are estimated.
        covariance: the structure of the scale matrices, as for `Gaussian`.

    Estimates:
        means: components by columns.
        scales: the scale matrices; components by columns by columns.
        df: one for each component.

    Example:
        >>> model = lk.Mixture(lk.StudentT(df=4), 3)
    """

    normal: Gaussian
    log_df: _DegreesOfFreedom

    def __init__(self, df: float | None = None, covariance: str = "full") -> None:
        if df is not None and not (isinstance(df, numbers.Real) and 0 < float(df) <= 1e6):
            raise ValueError(f"df must be a positive number up to a million, or None to estimate it; got {df!r}.")
        self.normal, self.log_df = Gaussian(covariance), _DegreesOfFreedom(None if df is None else float(df))

    @property
    def df(self) -> float | None:
        return self.log_df.given

    @property
    def covariance(self) -> str:
        return self.normal.covariance

    def __repr__(self) -> str:
        df = "" if self.df is None else f"df={self.df:g}, "
        return f"StudentT({df}covariance={self.covariance!r})"

    def children(self) -> dict[str, Child]:
        return {"normal": Child(self.normal, renamed={"covariances": "scales"}), "log_df": Child(self.log_df)}

    def parameters(self) -> dict[str, Param]:
        described = super().parameters()
        return described | {"scales": described["scales"]._replace(role=Role.SCALE_MATRICES)}

    def hints(self) -> Hints:
        normal = super().hints()

        def standardised(params: StudentParams) -> np.ndarray:
            assert normal.standardised is not None
            return np.c_[normal.standardised(params), np.exp(-params.log_df)]

        return normal._replace(coordinates=lambda batch: shrink_tails(np.asarray(batch.x)), standardised=standardised)

    def init(self, batch: Batch, n_components: int) -> StudentParams:
        """The first M-step weights the rows by their distance from these, so outliers must not shape them."""
        xp = namespace(batch.x)
        low, high = xp.quantile(batch.x, np.array([0.05, 0.95]), axis=0, keepdims=True)
        batch = batch._replace(x=xp.where(high > low, xp.clip(batch.x, low, high), batch.x))
        return StudentParams(self.normal.init(batch, n_components), np.full(n_components, math.log(self.df or 5)))

    def _terms(self, params: StudentParams, batch: Batch) -> tuple[Float[Array, "k 1"], Array, Array]:
        """The degrees of freedom, the normal's log density at its mean, and 1 + (squared distance) / df."""
        df = jnp.exp(params.log_df)[:, None]
        peak, squared = self.normal.peak_and_distance(params.normal, batch)
        return df, peak, 1 + jnp.maximum(squared, 0) / df

    def _by_n_observed(self, batch: Batch, function: Callable[[Any], Array]) -> Float[Array, "k #n"]:  # noqa: F821
        """`function` of each row's number of observed cells. If none is missing, one column serves all rows."""
        d = batch.x.shape[1]
        if batch.observed is None:
            return function(d)
        return take(function(np.arange(d + 1.0)[None]).T, batch.observed.sum(axis=1)).T

    def log_prob(self, params: StudentParams, batch: Batch) -> Float[Array, "k n"]:
        df, peak, kernel = self._terms(params, batch)
        constant = self._by_n_observed(
            batch, lambda d: gammaln((df + d) / 2) - gammaln(df / 2) - d / 2 * jnp.log(df / 2)
        )
        log_prob = peak + constant - self._by_n_observed(batch, lambda d: (df + d) / 2) * log(kernel)
        return log_prob.astype(jnp.result_type(batch.x))

    def statistics(self, params: StudentParams, batch: Batch, resp: Float[Array, "k n"]) -> StudentStats:
        df, _, kernel = self._terms(params, batch)
        scaled = resp * self._by_n_observed(batch, lambda d: (df + d) / df) / kernel
        log_u = self._by_n_observed(batch, lambda d: digamma((df + d) / 2)) - jnp.log(df / 2) - log(kernel)
        normal = self.normal.statistics(params.normal, batch, scaled.astype(resp.dtype), resp)
        return StudentStats(normal, resp.astype(float).sum(axis=1), scaled.sum(axis=1), (resp * log_u).sum(axis=1))

    def m_step(self, params: StudentParams, stats: StudentStats) -> StudentParams:
        """Where a component has its own volume, u's scale is fitted too and then folded into it.

        That is parameter expansion (Liu, Rubin and Wu, 1998): the same optimum, in fewer passes.
        """
        means, whiteners = self.normal.m_step(params.normal, stats.normal, stats.mass)
        mean_u = divide(stats.total, stats.mass, 1)
        free = self.normal.prior is None and self.normal.fixed_params.whiteners is None
        scale = jnp.where(self.normal.structure.own_volume & (mean_u > 0) & free, mean_u, 1)
        normal = GaussianParams(means, whiteners * jnp.expand_dims(jnp.sqrt(scale), range(1, whiteners.ndim)))
        if self.df is not None:
            return StudentParams(normal, params.log_df)
        gap = mean_u / scale - 1 + jnp.log(scale) - divide(stats.log_total, stats.mass, -0.2)
        df = jnp.clip(2 * gamma_shape(jnp.maximum(gap, 0.5 / MAX_DF)), MIN_DF, MAX_DF)
        return StudentParams(normal, self.log_df.impose(jnp.log(df)))

    def conditional_values(
        self, params: StudentParams, batch: Batch, key: PRNGKeyArray | None
    ) -> Float[Array, "n k d"]:
        """Given the observed cells, u is gamma with the shape (df + d) / 2 and the rate (df + squared distance) / 2."""
        if key is None:
            return self.normal.conditional_values(params.normal, batch, None)
        df, _, kernel = self._terms(params, batch)
        keys = jax.random.split(key)
        u = jax.random.gamma(keys[0], self._by_n_observed(batch, lambda d: (df + d) / 2), dtype=float) / (
            df * kernel / 2
        )
        return self.normal.conditional_values(params.normal, batch, keys[1], u[:, None] ** -0.5)

    def impute(
        self, params: StudentParams, values: np.ndarray, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        return self.normal.impute(params.normal, values, resp, rng)

    def moments(self, params: StudentParams, conditions: Any) -> Moments:
        means, variances = self.normal.moments(params.normal, None)
        df = np.exp(params.log_df)[:, None]
        return Moments(
            np.where(df > 1, means, np.nan), np.where(df > 2, variances * df / np.maximum(df - 2, 1e-300), np.inf)
        )

    def sample(self, params: StudentParams, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        means, halves = params.normal.means, np.exp(params.log_df[labels]) / 2
        noise = self.normal.sample(params.normal._replace(means=np.zeros_like(means)), rng, labels)
        return means[labels] + noise / np.sqrt(rng.gamma(halves, 1 / halves))[:, None]


def shrink_tails(x: np.ndarray) -> np.ndarray:
    """The values with their tails pulled in, so that a start does not give an outlier a component of its own."""
    low, middle, high = np.quantile(x, [0.05, 0.5, 0.95], axis=0)
    return np.arcsinh((x - middle) / np.where(high > low, high - low, x.std(axis=0) + 1e-300))
