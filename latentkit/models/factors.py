"""Factor analysis and probabilistic PCA: x = mean + loadings z + noise, with z standard normal."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from latentkit._util.checks import one_of
from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.constraints import PositiveDefinite
from latentkit.core.family import Family
from latentkit.core.model import Model
from latentkit.core.module import replace, title
from latentkit.core.numerics import AnyArray, matmul
from latentkit.core.parameters import Axis, Estimates, Over, Param, Role
from latentkit.core.records import Diagnosis, Evidence, Hints, Inputs, Units
from latentkit.data.dataset import Dataset
from latentkit.data.moments import as_correlations, moments
from latentkit.data.summary import Summary
from latentkit.families import rotations
from latentkit.families.factor_analyser import FactorAnalyser, FactorParams, FactorStats
from latentkit.families.gaussian.structures import whiten


class AnalysisParams(NamedTuple):
    family: FactorParams  # of one component, with uncorrelated factors
    basis: AnyArray  # the reported factors are basis @ (the uncorrelated factors)


class FactorAnalysis(Composite, Model):
    """Exploratory factor analysis by maximum likelihood.

    Args:
        n_components: the number of factors.
        noise: "diagonal", or "isotropic" for probabilistic PCA.
        rotation: None, "varimax", "promax" or "oblimin". It changes the loadings and the scores, and not the fit.

    Estimates:
        means: one for each column.
        loadings: columns by factors.
        noise: the variance that the factors leave unexplained in each column.
        factor_correlations: factors by factors, after an oblique rotation.

    Example:
        >>> model = lk.FactorAnalysis(2, rotation="varimax")
    """

    family: FactorAnalyser
    rotation: str | None
    units: ClassVar[Units] = Units.ROWS
    missing_cells = True

    def __init__(self, n_components: int, noise: str = "diagonal", rotation: str | None = None) -> None:
        self.family = FactorAnalyser(n_components, noise)
        self.rotation = None if rotation is None else one_of("rotation", rotation, rotations.ROTATIONS)

    @property
    def n_components(self) -> int:
        return self.family.n_factors

    @property
    def noise(self) -> str:
        return self.family.noise

    def __repr__(self) -> str:
        noise = f", noise={self.noise!r}" if self.family.isotropic else ""
        rotation = f", rotation={self.rotation!r}" if self.rotation else ""
        return f"FactorAnalysis({self.n_components}{noise}{rotation})"

    def as_family(self) -> Family:
        if self.rotation:
            raise ValueError("As a family, factor analysis takes no rotation.")
        return self.family

    def children(self) -> dict[str, Child]:
        return {"family": Child(self.family)}

    def parameters(self) -> dict[str, Param]:
        """The family's estimates, without the axis of components, since there is only one."""
        described = {name: param._replace(axes=param.axes[1:]) for name, param in self.family.parameters().items()}
        described["means"] = described["means"]._replace(required=False)
        if self.rotation in rotations.OBLIQUE:
            factors = (Axis(Over.FACTORS, self.n_components),) * 2
            described["factor_correlations"] = Param(
                factors, PositiveDefinite(), Role.FACTOR_CORRELATIONS, required=False
            )
        return described

    def inputs(self) -> Inputs:
        return super().inputs()._replace(moments_suffice=True)

    def hints(self) -> Hints:
        return Hints(tolerance=self._tolerance, compress=self._compress)

    def specialise(self, params: AnalysisParams, shared: bool) -> Self:
        return replace(self, rotation=None)  # so that all rotations share programs

    def _compress(self, data: Dataset) -> Dataset:
        if data.n == data.x.shape[1] > 2 and np.allclose(data.x, data.x.T, rtol=1e-6, atol=0):
            raise ValueError("The data is a symmetric matrix. If it holds covariances, pass lk.Covariance(matrix, n).")
        compressed = data.same_moments
        return data if compressed is None else compressed

    def _tolerance(self, n: float, n_columns: int) -> float:
        """Passes over the compressed rows cost little however many rows there were, so go nearly to rounding."""
        return 1e-11 * n * n_columns * max(1, n_columns / 100)

    def init(self, key: PRNGKeyArray, batch: Batch) -> AnalysisParams:
        """Draw each column's share of noise, and find the leading directions for it by two power iterations."""
        x = jnp.asarray(batch.x, float)
        weights = batch.weights / batch.weights.sum()
        keys = jax.random.split(key)
        means = matmul(weights[None], x)
        variances = (weights[:, None] * (x - means) ** 2).sum(axis=0, keepdims=True)
        noise = variances * jax.random.uniform(keys[0], means.shape, np.float32, 0.1, 1)

        if self.family.isotropic:
            return self._closed_form(means, (x - means) * jnp.sqrt(weights)[:, None])

        def covariances(scores: Float[Array, "q n"]) -> Float[Array, "q d"]:
            """The covariances of the scores with the columns. Centring the scores spares a copy of the rows."""
            return matmul((scores - matmul(scores, weights[:, None])) * weights[None], x)

        scores = jax.random.uniform(keys[1], (self.n_components, len(x)), np.float32, -1, 1).astype(float)
        for _ in range(2):
            scores = matmul(covariances(scores) / noise, x.T)
            scores = scores - matmul(scores, weights[:, None])
            gram = matmul(scores * weights[None], scores.T)
            scores = matmul(whiten((gram + 1e-12 * jnp.trace(gram) * np.eye(len(gram)))[None])[0], scores)
        loadings = 0.9 * covariances(scores)[None]
        return AnalysisParams(FactorParams(means, loadings, noise, noise), jnp.eye(self.n_components))

    def _closed_form(self, means: Float[Array, "1 d"], rows: Float[Array, "n d"]) -> AnalysisParams:
        """Tipping and Bishop (1999), from the smaller Gram matrix. From other starts, EM can lose a weak factor."""
        n, d = rows.shape
        q = self.n_components
        values, vectors = jnp.linalg.eigh(matmul(rows.T, rows) if d <= n else matmul(rows, rows.T))
        top = jnp.maximum(values[-q:], 1e-15 * values[-1])[:, None]
        vectors = vectors[:, -q:].T
        noise = jnp.full((1, d), jnp.maximum(values[:-q].sum() / (d - q), 1e-14 * values[-1] / d))
        axes = vectors if d <= n else matmul(vectors, rows) / jnp.sqrt(top)
        loadings = axes * jnp.sqrt(jnp.maximum(top - noise, 1e-6 * noise))
        return AnalysisParams(FactorParams(means, loadings[None], noise, noise), jnp.eye(q))

    def e_step(self, params: AnalysisParams, batch: Batch) -> tuple[FactorStats, Scalar]:
        stats = self.family.statistics(params.family, batch, batch.weights[None])
        return stats, batch.weighted_sum(self.log_prob(params, batch))

    def m_step(self, params: AnalysisParams, stats: FactorStats) -> AnalysisParams:
        return params._replace(family=self.family.m_step(params.family, stats))

    def hold(self, fixed: Estimates) -> Self:
        if "factor_correlations" in fixed:
            raise ValueError(
                f"{title(self)} cannot hold 'factor_correlations' fixed. It can hold: means, loadings, noise."
            )
        if self.rotation and "loadings" in fixed:
            raise ValueError("Loadings that are fixed cannot be rotated. Leave rotation out.")
        return super().hold({name: values[None] for name, values in fixed.items()})

    def conditional_values(self, params: AnalysisParams, batch: Batch, seed: Any) -> Float[Array, "n d"]:
        return self.family.conditional_values(params.family, batch, batch.key(seed))[:, 0]

    def impute(
        self, params: AnalysisParams, values: np.ndarray, resp: None, rng: np.random.Generator | None
    ) -> np.ndarray:
        return values

    def metric(self, params: AnalysisParams) -> AnalysisParams:
        return AnalysisParams(self.family.metric(params.family), jnp.zeros_like(params.basis))

    def log_prob(self, params: AnalysisParams, batch: Batch) -> Float[Array, " n"]:
        return self.family.log_prob(params.family, batch)[0]

    def predict(self, params: AnalysisParams, batch: Batch) -> Float[Array, "n q"]:
        """The factors' posterior means, which are Thomson's regression scores."""
        return matmul(self.family.scores_and_residuals(params.family, batch)[0][0], params.basis.T)

    def sample(self, params: AnalysisParams, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        x, factors = self.family.draw(params.family, rng, np.zeros(n, int))
        return x, factors @ params.basis.T

    def collapse(self, params: AnalysisParams, mass: np.ndarray, summary: Summary) -> None:
        """One component cannot shrink onto a few of the rows. A noise at its floor is reported as a Heywood case."""

    def diagnose(self, params: AnalysisParams, evidence: Evidence | None = None) -> Diagnosis:
        found = super().diagnose(params)
        return found if evidence is None else found._replace(statistics=self._statistics(params, *evidence))

    def _statistics(self, params: AnalysisParams, data: Dataset | None, log_likelihood: float) -> dict[str, Any]:
        """The likelihood-ratio test against an unrestricted covariance, with Bartlett's correction."""
        from scipy.special import chdtrc

        uniquenesses = params.family.noise[0] / self.family.moments(params.family, None).variances[0]
        found = {
            "communalities": (1 - uniquenesses).tolist(),
            "heywood": np.flatnonzero(self.family.heywood(params.family)).tolist(),
        }
        if data is None or data.incomplete or self.family.prior:
            return found
        _, q, d = params.family.loadings.shape
        n = data.total_weight
        df = d * (d + 3) // 2 - self.family.n_params(params.family)
        effective_n = n - 1 - (2 * d + 5) / 6 - 2 * q / 3
        if df <= 0 or min(n, data.n) <= d or effective_n <= 0:
            return found
        spreads, correlations = as_correlations(moments(data.x, data.weights)[1])
        values = np.linalg.eigvalsh(correlations)
        if values[0] < 1e-12:
            return found
        saturated = -n / 2 * (d * math.log(2 * math.pi * math.e) + np.log(values).sum() + 2 * np.log(spreads).sum())
        chi_square = float(max(2 * (saturated - log_likelihood) * effective_n / n, 0))
        return {**found, "chi_square": chi_square, "df": df, "p_value": float(chdtrc(df, chi_square))}

    def estimates(self, params: AnalysisParams) -> Estimates:
        means, loadings, noise, _ = (np.asarray(values)[0] for values in params.family)
        pattern, correlations = rotations.rotated(loadings.T, noise, self.rotation, self.family.isotropic)
        pattern = loadings.T if self.family.holds_loadings else pattern
        oblique = {"factor_correlations": correlations} if self.rotation in rotations.OBLIQUE else {}
        means = np.where(np.abs(means) < 1e-14 * np.sqrt(noise + (loadings**2).sum(axis=0)), 0, means)  # rounding
        return {"means": means, "loadings": pattern, "noise": noise, **oblique}

    def from_estimates(self, estimates: Estimates, like: AnalysisParams) -> AnalysisParams:
        _, q, d = like.family.loadings.shape
        oblique = self.rotation in rotations.OBLIQUE and "factor_correlations" in estimates
        basis = np.linalg.cholesky(estimates["factor_correlations"]) if oblique else np.eye(q)
        own = {
            "means": estimates.get("means", np.zeros(d)),
            "loadings": estimates["loadings"] @ basis,
            "noise": estimates["noise"],
        }
        return AnalysisParams(
            self.family.from_estimates({name: v[None] for name, v in own.items()}, like.family), basis
        )
