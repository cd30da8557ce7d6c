"""Normal rows with covariance loadings loadings' + diag(noise). No array here is columns by columns."""

import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from latentkit._util.checks import counted, listed, one_of, whole_number
from latentkit.core.batch import Batch
from latentkit.core.constraints import Positive
from latentkit.core.family import Family
from latentkit.core.fixed import count_fixed, overwrite
from latentkit.core.latent_model import MAX_COMPONENTS
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, divide, log, matmul
from latentkit.core.parameters import COLUMN, COMPONENT, Axis, Estimates, Over, Param, Role
from latentkit.core.records import BOUNDARY, Collapse, Context, Diagnosis, Evidence, Inputs, Moments
from latentkit.data.summary import Summary
from latentkit.families import factor_steps, rotations
from latentkit.families.gaussian import collapse, requirements
from latentkit.families.gaussian.structures import whiten

# The smallest share of a column's variance that is noise. Isotropic noise may fall to 1e-12 of the mean variance.
MIN_NOISE_SHARE = 1e-6


def max_factors(n_columns: int) -> int:
    """Ledermann's bound. With more factors, the model would have more parameters than the covariance matrix."""
    return math.floor(n_columns + (1 - math.sqrt(8 * n_columns + 1)) / 2)


class FactorParams(NamedTuple):
    means: AnyArray  # k x d
    loadings: AnyArray  # k x q x d: the factors first, so that the long axis is the last
    noise: AnyArray  # k x d
    em_noise: AnyArray  # the noise that plain EM would have given. It does not enter the density


class FactorStats(NamedTuple):
    """Sums over the rows of a component, with z the factor scores and e = x - mean - loadings z."""

    mass: AnyArray
    scores: AnyArray  # z
    errors: AnyArray  # e
    scatter: AnyArray  # z z'
    cross: AnyArray  # z e'
    squares: AnyArray  # e^2


class FactorAnalyser(Family):
    """Each component is a factor analysis of its own. In a mixture, that is a mixture of factor analysers.

    Args:
        n_factors: the number of factors in each component.
        noise: "diagonal", or "isotropic" for one variance in all columns.

    Estimates:
        means: components by columns.
        loadings: components by columns by factors.
        noise: the variances that the factors leave unexplained; components by columns.

    Example:
        >>> model = lk.Mixture(lk.FactorAnalyser(2), 3)
    """

    n_factors: int
    noise: str
    floors: AnyArray = eqx.field(default=None, init=False, repr=False)
    names: tuple[str, ...] = eqx.field(default=(), init=False, repr=False, static=True)  # of the columns
    # The number of rows that the prior adds to each component, and their variances.
    prior: tuple[AnyArray, AnyArray] | None = eqx.field(default=None, init=False, repr=False)
    measure, exact, missing_cells = "continuous", False, True

    def __init__(self, n_factors: int, noise: str = "diagonal") -> None:
        self.n_factors = whole_number("the number of factors", n_factors, 1, MAX_COMPONENTS)
        self.noise = one_of("noise", noise, ["diagonal", "isotropic"])

    def __repr__(self) -> str:
        return f"FactorAnalyser({self.n_factors}{', noise=' + repr(self.noise) if self.isotropic else ''})"

    @property
    def isotropic(self) -> bool:
        return self.noise == "isotropic"

    @property
    def _min_noise_share(self) -> float:
        return MIN_NOISE_SHARE**2 if self.isotropic else MIN_NOISE_SHARE

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            unequal = (np.ptp(estimates["noise"], axis=-1) > 1e-5 * estimates["noise"][..., 0]).any()
            return "the noise is not isotropic" if self.isotropic and unequal else None

        by_column, factor = (COMPONENT, COLUMN), Axis(Over.FACTORS, self.n_factors)
        return {
            "means": Param(by_column, role=Role.MEANS, fixable=True),
            "loadings": Param((*by_column, factor), role=Role.LOADINGS, fixable=True),
            "noise": Param(by_column, Positive(), Role.UNIQUENESSES, fixable=True, restriction=restriction),
        }

    def inputs(self) -> Inputs:
        return Inputs(prior=("rows",))

    def most(self, n_columns: int) -> int:
        """The largest number of factors that this many columns can identify."""
        return n_columns - 1 if self.isotropic else max_factors(n_columns)

    def prepare(self, context: Context) -> Self:
        """The prior on the noise is inverse gamma. It adds `rows` residuals, with half of each column's variance."""
        schema, summary, prior, live = context
        d = schema.n_columns
        most = self.most(d)
        if self.n_factors > most:
            raise ValueError(
                f"{counted(self.n_factors, 'factor')} would have more parameters than the covariances of "
                f"{counted(d, 'column')} can tell apart. The limit is {most}."
            )
        named = replace(self, names=tuple(map(schema.name, range(d))))
        if summary is None:
            return named
        if self.n_factors > summary.n_rows - 2:
            raise ValueError(
                f"{counted(self.n_factors, 'factor')} would leave no noise in {summary.n_rows} rows. "
                f"The limit is {max(summary.n_rows - 2, 0)}."
            )
        if not self.isotropic or not summary.spreads.any():
            requirements.check_variation("factor analysis", summary)
        requirements.check_scale(summary)
        floors = (summary.epsilon * (summary.spreads.max() if self.isotropic else summary.spreads)) ** 2
        terms = None
        if prior is not None:
            terms = prior.rows * live[:, None], self.pooled(summary.moments(True)[1][None] / 2)
        return replace(named, floors=floors, prior=terms)

    def init(self, batch: Batch, n_components: int) -> FactorParams:
        """Loadings of zero would stay zero, so they point in fixed, arbitrary directions."""
        means = batch.column_means(batch.x, n_components)
        variances = batch.column_means((batch.x - means[:1]) ** 2, n_components)
        variances = variances + (self.pooled(variances) - variances)
        directions = np.random.default_rng(0).standard_normal((1, self.n_factors, batch.x.shape[1]))
        return FactorParams(means, 0.3 * directions * variances[:, None] ** 0.5, variances, variances)

    def pooled(self, values: AnyArray) -> AnyArray:
        """With isotropic noise, each component's mean over the columns, in every column. Otherwise, `values`."""
        return values * 0 + values.mean(axis=1, keepdims=True) if self.isotropic else values

    def _factorised(self, params: FactorParams) -> tuple[Float[Array, "k q q"], Float[Array, "k q d"]]:
        """A root of the factors' covariance given a row, and the regression of the factors on the row."""
        weighted = params.loadings / params.noise[:, None]
        root = whiten(jnp.eye(self.n_factors)[None] + matmul(weighted, params.loadings.mT))
        return root, matmul(matmul(root.mT, root), weighted)

    def scores_and_residuals(
        self, params: FactorParams, batch: Batch
    ) -> tuple[Float[Array, "k n q"], Float[Array, "k n d"]]:
        """Each row's factor scores, and the residuals in its observed cells."""
        return self._infer_factors(params, batch)[:2]

    def _infer_factors(
        self, params: FactorParams, batch: Batch, noise: AnyArray = 0.0
    ) -> tuple[Array, Array, factor_steps.FactorPosterior | None]:
        """The scores, the residuals and the factors' posterior, which is None unless cells are missing."""
        offsets = jnp.asarray(batch.x, float)[None] - (params.means[:, None] + noise)
        if batch.observed is None:
            scores = matmul(offsets, self._factorised(params)[1].mT)
            return scores, offsets - matmul(scores, params.loadings), None
        seen = batch.observed[None]
        found = factor_steps.posterior(params.loadings, params.noise, jnp.where(seen, offsets, 0), batch.observed)
        return found.scores, jnp.where(seen, offsets - matmul(found.scores, params.loadings), 0), found

    def log_prob(self, params: FactorParams, batch: Batch) -> Float[Array, "k n"]:
        """x' C^-1 x is |z|^2 + sum e^2 / noise, which does not cancel however small the noise is."""
        scores, errors, posterior = self._infer_factors(params, batch)
        root = self._factorised(params)[0]
        if posterior is None:
            log_det = -2 * log(jnp.diagonal(root, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        else:
            log_det = posterior.log_det
        constant = log_det + batch.over_columns(log(2 * math.pi * params.noise))
        squared = (scores**2).sum(axis=2) + matmul(errors**2, (1 / params.noise)[:, :, None])[:, :, 0]
        return (-(constant + squared) / 2).astype(jnp.result_type(batch.x))

    def statistics(self, params: FactorParams, batch: Batch, resp: Float[Array, "k n"]) -> FactorStats:
        scores, errors, posterior = self._infer_factors(params, batch)
        resp = resp.astype(float)
        weighted = jnp.concatenate([resp[:, None], scores.mT * resp[:, None]], axis=1)
        own, cross = matmul(weighted, scores), matmul(weighted, errors)
        second = own[:, 1:], cross[:, 1:], matmul(resp[:, None], errors**2)[:, 0]
        if posterior is not None and batch.observed is not None:
            missing = (~batch.observed).astype(float)
            covariance_sums = matmul(posterior.covariances * resp[None, None], missing).transpose(2, 0, 1, 3)
            regression = self._factorised(params)[1]
            correction = factor_steps.missing_sums(
                params.loadings, params.noise, regression, covariance_sums, matmul(resp, missing)
            )
            second = jax.tree.map(jnp.add, second, correction)
        return FactorStats(resp.sum(axis=1), own[:, 0], cross[:, 0], *second)

    def conditional_values(self, params: FactorParams, batch: Batch, key: PRNGKeyArray | None) -> Float[Array, "n k d"]:
        """The conditional means. A draw adds noise from the model, minus its regression on its observed cells."""
        k, q, d = params.loadings.shape
        n = len(batch.x)
        noise = 0.0
        if key is not None:
            draws = jax.random.normal(key, (k, n, q + d), float)
            noise = matmul(draws[:, :, :q], params.loadings) + draws[:, :, q:] * jnp.sqrt(params.noise)[:, None]
        scores = self._infer_factors(params, batch, noise)[0]
        return (params.means[:, None] + noise + matmul(scores, params.loadings)).swapaxes(0, 1)

    def impute(
        self, params: FactorParams, values: np.ndarray, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        return np.einsum("nk,nkd->nd", resp, values)

    def log_prior(self, params: FactorParams) -> Scalar | float:
        if self.prior is None:
            return 0.0
        rows, prior_variance = self.prior
        return (rows * (jnp.log(prior_variance / params.noise) - prior_variance / params.noise)).sum() / 2

    def hold(self, fixed: Estimates) -> Self:
        if self.isotropic and "noise" in fixed and np.ptp(np.nan_to_num(fixed["noise"]), axis=1).any():
            raise ValueError("Isotropic noise can be fixed only at one value for all columns.")
        return super().hold(fixed)

    @property
    def _fixed_params(self) -> FactorParams:
        means, loadings, noise = map(self.fixed.get, ("means", "loadings", "noise"))
        return FactorParams(means, None if loadings is None else loadings.mT, noise, noise)

    def impose(self, params: FactorParams) -> FactorParams:
        return FactorParams(*map(overwrite, params, self._fixed_params))

    @property
    def holds_loadings(self) -> bool:
        return "loadings" in self.fixed

    def m_step(self, params: FactorParams, stats: FactorStats) -> FactorParams:
        """EM with the factors' mean and covariance fitted too, and then folded in (Liu, Rubin and Wu, 1998).

        EM moves a noise variance by only (1 - h)^2 of the step that the likelihood itself calls for, where h is the
        column's share in its own fitted value. Near a Heywood case h is almost 1 and EM is very slow, so the step is
        divided by that factor.
        """
        mass, loadings = stats.mass, params.loadings
        root, regression = self._factorised(params)
        z, e, scatter, cross, squares = (divide(v, jnp.expand_dims(mass, range(1, v.ndim)), 0) for v in stats[1:])
        factor_covariance = matmul(root.mT, root)
        uncertainty = matmul(factor_covariance, loadings)  # what the factors' uncertainty adds to the residuals
        residual_variance = squares + (uncertainty * loadings).sum(axis=1)
        if not self.fixed.keys() & {"means", "loadings"}:
            second = scatter - z[:, :, None] * z[:, None] + factor_covariance
            whitener = whiten(second)
            residual_variance = residual_variance - e**2
            change = matmul(whitener, cross - z[:, :, None] * e[:, None] - uncertainty)
            means = params.means + e + matmul(z[:, None], loadings)[:, 0]
            loadings = matmul(matmul(whitener, second), loadings) + change
            explained = (change**2).sum(axis=1)
        else:  # fixed values determine the factors' mean and scale, so each column is regressed on (1, z) as it is
            first = jnp.concatenate([jnp.ones_like(z[:, :1]), z], axis=1)
            second = jnp.concatenate(
                [first[:, None], jnp.concatenate([z[:, :, None], scatter + factor_covariance], axis=2)], axis=1
            )
            cross = jnp.concatenate([e[:, None], cross - uncertainty], axis=1)
            free = [
                jnp.ones(v.shape, bool) if h is None else jnp.isnan(h)
                for v, h in zip(params[:2], self._fixed_params[:2], strict=True)
            ]
            change = factor_steps.constrained(second, cross, jnp.concatenate([free[0][:, None], free[1]], axis=1))
            means = params.means + change[:, 0]
            loadings = loadings + change[:, 1:]
            explained = (change * cross).sum(axis=1)

        variances = self.pooled((loadings**2).sum(axis=1) + residual_variance)
        floors = jnp.minimum(self._min_noise_share * variances, params.noise)
        floors = jnp.maximum(floors, 1e-300 if self.floors is None else jnp.reshape(self.floors, (1, -1)))
        rows, prior_variance = (0.0, 0.0) if self.prior is None else self.prior
        prior_ratio = divide(rows, mass[:, None], 0)
        em_noise = (self.pooled(residual_variance - explained) + prior_ratio * prior_variance) / (1 + prior_ratio)
        slope = self.pooled(residual_variance - params.noise) + prior_ratio * (prior_variance - params.noise)
        damping = self.pooled(jnp.maximum(1 - (regression * params.loadings).sum(axis=1), 1e-9))  # 1 - h
        accelerated = em_noise + slope * (1 / (damping**2 + prior_ratio) - 1 / (1 + prior_ratio))
        accelerated = jnp.clip(accelerated, em_noise / 8, 8 * em_noise)
        new = self.impose(
            FactorParams(means, loadings, jnp.maximum(accelerated, floors), jnp.maximum(em_noise, floors))
        )
        return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(mass > 0, range(1, a.ndim)), a, b), new, params)

    def shorten(self, old: FactorParams, new: FactorParams, size: Scalar | float) -> FactorParams:
        return new._replace(noise=new.em_noise + size * (new.noise - new.em_noise))

    def metric(self, params: FactorParams) -> FactorParams:
        unexplained = params.noise + 0.05 * (params.loadings**2).sum(axis=1)
        loadings = jnp.broadcast_to(lax.rsqrt(unexplained)[:, None], params.loadings.shape)
        return FactorParams(lax.rsqrt(unexplained), loadings, 0.7 / unexplained, jnp.zeros_like(params.noise))

    def n_params(self, params: FactorParams) -> int:
        k, q, d = params.loadings.shape
        means, loadings, noise, _ = self._fixed_params
        if loadings is None:
            free = k * (d * q - q * (q - 1) // 2)
        else:
            free = sum(map(factor_steps.free_loadings, params.loadings, loadings))
        return free + k * d - count_fixed(means) + (k * d - count_fixed(noise)) // (d if self.isotropic else 1)

    def moments(self, params: FactorParams, conditions: Any) -> Moments:
        return Moments(params.means, (params.loadings**2).sum(axis=1) + params.noise)

    def heywood(self, params: FactorParams) -> np.ndarray:
        """Whether the noise is at its floor, as components by columns."""
        variances = self.pooled(self.moments(params, None).variances)
        return params.noise < 3 * self._min_noise_share * variances

    def diagnose(self, params: FactorParams, evidence: Evidence | None = None) -> Diagnosis:
        found = Diagnosis(flags={"noise": np.where(self.heywood(params), BOUNDARY, "")})
        if not len(columns := np.flatnonzero(self.heywood(params).any(axis=0))):
            return found
        return found.with_note(
            f"Heywood case in {'columns' if len(columns) > 1 else 'column'} {listed(self.names[j] for j in columns)}: "
            "the noise is at its floor, so the factors explain all of the variance there. Try fewer factors, or look "
            "for columns that repeat one another."
        )

    def collapse(self, params: FactorParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        least, k = 2 * self.n_factors + 3, int(mass.argmin())
        if mass[k] < least - 0.1:
            return Collapse(k, f"holds {mass[k]:.1f} rows, too few for its factors: it needs at least {least}")
        spreads = np.sqrt(self.moments(params, None).variances)
        tied = self.heywood(params)
        tied &= tied.sum(axis=1, keepdims=True) > self.n_factors  # then the likelihood has no bound
        return collapse.find_in_columns(params.means, spreads, tied, mass, summary)

    def draw(self, params: FactorParams, rng: np.random.Generator, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row from each of the labelled components, and the factors that gave it."""
        factors = rng.standard_normal((len(labels), self.n_factors))
        noise = rng.standard_normal((len(labels), params.means.shape[1]))
        x = params.means[labels] + np.sqrt(params.noise)[labels] * noise
        for k, loadings in enumerate(params.loadings):
            x[labels == k] += factors[labels == k] @ loadings
        return x, factors

    def sample(self, params: FactorParams, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return self.draw(params, rng, labels)[0]

    def estimates(self, params: FactorParams) -> Estimates:
        each = zip(np.asarray(params.loadings).mT, np.asarray(params.noise), strict=True)
        loadings = np.stack(
            [
                own if self.holds_loadings else rotations.rotated(own, noise, None, self.isotropic)[0]
                for own, noise in each
            ]
        )
        return {"means": np.asarray(params.means), "loadings": loadings, "noise": np.asarray(params.noise)}

    def from_estimates(self, estimates: Estimates, like: FactorParams) -> FactorParams:
        noise = estimates["noise"]
        return FactorParams(estimates["means"], np.ascontiguousarray(estimates["loadings"].mT), noise, noise)
