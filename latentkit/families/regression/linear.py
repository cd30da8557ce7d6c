"""Normal responses about a linear function of the covariates."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit.core.batch import Batch
from latentkit.core.constraints import Positive
from latentkit.core.fixed import count_fixed
from latentkit.core.module import replace, with_fixed
from latentkit.core.numerics import AnyArray, matmul
from latentkit.core.parameters import COLUMN, COMPONENT, Estimates, Param
from latentkit.core.records import UNIDENTIFIED, Collapse, Context, Diagnosis, Evidence, Hints, Moments
from latentkit.data.summary import Summary
from latentkit.families.gaussian import Gaussian, holding
from latentkit.families.gaussian.family import completed
from latentkit.families.gaussian.forms import GaussianParams, diagonal, log_constant
from latentkit.families.gaussian.incomplete import MissingCells
from latentkit.families.regression import newton
from latentkit.families.regression.base import Regression
from latentkit.families.regression.design import Design, squeezed, unsqueezed


class LinearParams(NamedTuple):
    coefficients: AnyArray  # k x d x f
    whiteners: AnyArray  # of the residuals, as for a Gaussian

    @property
    def noise(self) -> GaussianParams:
        return GaussianParams(np.zeros(self.coefficients.shape[:2]), self.whiteners)


class LinearRegression(Regression):
    """Each component is a linear regression of the modelled columns, with normal noise.

    Args:
        uses: the names or positions of the covariates to use. By default all of them.
        lags: how many earlier values of the modelled columns to add, which makes an autoregression.
        covariance: the structure of the noise, as for `Gaussian`.

    Estimates:
        coefficients: components by inputs: the intercept, the covariates and then the lags. With several modelled
            columns there is an axis between for them.
        variances: the variance of the noise in each component, if there is one modelled column.
        covariances: in their place if there are several; components by columns by columns.

    Example:
        >>> model = lk.HMM(lk.LinearRegression(lags=1), 2)
    """

    normal: Gaussian
    n_responses: int = eqx.field(default=0, init=False, repr=False)
    measure, missing_cells = "continuous", True

    def __init__(self, uses: Any = None, lags: int = 0, covariance: str = "full") -> None:
        self.design, self.normal = Design(uses, lags), Gaussian(covariance)

    @property
    def lags(self) -> int:
        return self.design.lags

    @property
    def covariance(self) -> str:
        return self.normal.covariance

    def __repr__(self) -> str:
        structure = [] if self.covariance == "full" else [f"covariance={self.covariance!r}"]
        return f"LinearRegression({', '.join([*self.design.arguments(), *structure])})"

    def parameters(self) -> dict[str, Param]:
        noise = self.normal.parameters()["covariances"]
        described = {"coefficients": self._coefficients(COLUMN)}
        if self.n_responses == 1:
            return described | {
                "variances": Param((COMPONENT,), Positive(), fixable=True, restriction=self._restriction)
            }
        return described | {"covariances": noise}

    def _restriction(self, estimates: Estimates) -> str | None:
        restriction = self.normal.parameters()["covariances"].restriction
        return None if restriction is None else restriction(self._noise(estimates))

    def _noise(self, estimates: Estimates) -> Estimates:
        """The variances or the covariances, if there are any, in the form of a Gaussian's estimates."""
        if "variances" in estimates:
            return {"covariances": estimates["variances"][:, None, None]}
        return {"covariances": estimates["covariances"]} if "covariances" in estimates else {}

    def hints(self) -> Hints:
        return Hints(standardised=self._standardised)

    def prepare(self, context: Context) -> Self:
        normal = self.normal.prepare(context._replace(prior=None))
        return replace(super().prepare(context), normal=normal, n_responses=context.schema.n_columns)

    def diagnose(self, params: LinearParams, evidence: Evidence | None = None) -> Diagnosis:
        return super().diagnose(params)._replace(flags={"coefficients": np.where(self.design.tied, UNIDENTIFIED, "")})

    def init(self, batch: Batch, n_components: int) -> LinearParams:
        means, whiteners = self.normal.init(batch, n_components)
        return LinearParams(means[:, :, None] * np.eye(1, self.design.size)[None], whiteners)

    def means(self, params: LinearParams, batch: Batch) -> Float[Array, "k d n"]:
        k, d, f = params.coefficients.shape
        return matmul(params.coefficients.reshape(k * d, f), self.design.features(batch)).reshape(k, d, -1)

    def log_prob(self, params: LinearParams, batch: Batch) -> Float[Array, "k n"]:
        residuals = batch.x.T[None] - self.means(params, batch)
        if batch.observed is None:
            return self.noise_log_prob(params, residuals).astype(jnp.result_type(batch.x))
        cells = MissingCells(params.whiteners, batch.observed)
        residuals, peak = cells.completed(residuals)
        return (peak - cells.squared(residuals) / 2).astype(jnp.result_type(batch.x))

    def noise_log_prob(self, params: LinearParams, residuals: Float[Array, "k d n"]) -> Float[Array, "k n"]:
        whiteners = jnp.asarray(params.whiteners)
        independent = whiteners.ndim == 2 or residuals.shape[1] == 1
        white = diagonal(whiteners)[:, :, None] * residuals if independent else matmul(whiteners, residuals)
        return log_constant(params.noise)[:, None] - (white**2).sum(axis=1) / 2

    def statistics(self, params: LinearParams, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Array, Array]:
        residuals = batch.x.T[None] - self.means(params, batch)
        if batch.observed is None:
            return self.sums(residuals, batch, resp)
        cells = MissingCells(params.whiteners, batch.observed)
        gram, cross, squares = self.sums(cells.completed(residuals)[0], batch, resp)
        unexplained = cells.conditional_covariance(resp.astype(float))
        return gram, cross, squares + (unexplained[:, None] * np.eye(cells.d)[None] if cells.aligned else unexplained)

    def sums(self, residuals: Float[Array, "k d n"], batch: Batch, resp: Array) -> tuple[Array, Array, Array]:
        """The weighted sums of f f', e f' and e e', with f the features and e the residuals from the current line.

        Sums of residuals do not cancel, however well the line fits.
        """
        k, d, n = residuals.shape
        features = self.design.features(batch)
        weighted = residuals * resp[:, None]
        gram = matmul((resp[:, None] * features[None]).reshape(-1, n), features.T).reshape(k, len(features), -1)
        squares = (weighted * residuals).sum(axis=2)[:, None] if d == 1 else matmul(weighted, residuals.mT)
        return gram, matmul(weighted.reshape(k * d, n), features.T).reshape(k, d, -1), squares

    def m_step(self, params: LinearParams, stats: tuple[Array, Array, Array]) -> LinearParams:
        """Weighted least squares, and then the Gaussian M-step on the residuals."""
        gram, cross, squares = stats
        inverses = jax.vmap(newton.inverse, (0, None, None))(gram, jnp.asarray(self.design.varying), 1e-30)
        change = matmul(cross, inverses)
        if (fixed := self._fixed_coefficients) is not None:  # generalised least squares, given the last covariances
            covariances = jax.vmap(jnp.kron)(holding.covariances_of(params.whiteners), inverses)
            change = jax.vmap(self.design.constrained)(change, 0 * fixed, covariances)
        explained = matmul(change, cross.mT)
        scatter = squares - explained - explained.mT + matmul(matmul(change, gram), change.mT)
        coefficients = params.coefficients + change
        scatter = diagonal(scatter) if self.normal.structure.aligned else scatter
        rounding = jnp.abs(coefficients).sum(axis=2)
        whiteners = self.normal.whiteners_for(scatter, diagonal(squares), gram[:, 0, 0], rounding, params.whiteners)
        return LinearParams(coefficients, whiteners)

    def hold(self, fixed: Estimates) -> Self:
        return replace(super().hold(fixed), normal=with_fixed(self.normal, self._noise(fixed)))

    def impose(self, params: LinearParams) -> LinearParams:
        return LinearParams(self._imposed(params.coefficients), self.normal.impose(params.noise).whiteners)

    def conditional_values(self, params: LinearParams, batch: Batch, key: PRNGKeyArray | None) -> Float[Array, "n k d"]:
        return completed(self.means(params, batch), params.whiteners, batch, key)

    def impute(
        self, params: LinearParams, values: np.ndarray, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        return self.normal.impute(params.noise, values, resp, rng)

    def metric(self, params: LinearParams) -> LinearParams:
        means, whiteners = self.normal.metric(params.noise)
        return LinearParams(jnp.broadcast_to(means[:, :, None], params.coefficients.shape), whiteners)

    def n_params(self, params: LinearParams) -> int:
        k, d, _ = params.coefficients.shape
        return (
            k * d * (int(self.design.varying.sum()) - 1)
            + self.normal.n_params(params.noise)
            - count_fixed(self._fixed_coefficients)
        )

    def collapse(self, params: LinearParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        """The Gaussian's rules, with one row subtracted from each component for each slope."""
        noise, slopes = params.noise, self.design.varying.sum() - 1
        if few := self._too_few_rows(mass, self.normal.structure.least_rows(summary.n_columns) - 1):
            return few
        if found := self.normal.collapse(noise, mass - slopes, summary):
            return found
        negligible = 1e-3 * (summary.gaps**2 / 12).clip(max=1e-8 * summary.spreads**2)
        exact = self.normal.moments(noise, None).variances < negligible
        if exact.any():
            k = int(exact.any(axis=1).argmax())
            return Collapse(k, f"fits {summary.names(np.flatnonzero(exact[k]))} exactly, with no noise")
        return None

    def _standardised(self, params: LinearParams) -> np.ndarray:
        precisions = np.abs(diagonal(params.whiteners))
        return np.c_[
            (params.coefficients * precisions.max(axis=0)[:, None]).reshape(len(precisions), -1), np.log(precisions)
        ]

    def conditional_params(self, params: LinearParams, batch: Batch) -> Float[Array, "n k d"]:
        return self.means(params, batch).transpose(2, 0, 1)

    def moments(self, params: LinearParams, conditions: np.ndarray | None) -> Moments:
        assert conditions is not None
        return Moments(conditions, self.normal.moments(params.noise, None).variances)

    def sample_given(
        self, params: LinearParams, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        x = conditions[np.arange(len(labels)), labels] + self.normal.sample(params.noise, rng, labels)
        if not self.lags:
            return x
        slopes = params.coefficients[:, :, -self.lags * x.shape[1] :]
        x = np.vstack([history[-self.lags :], x])
        for t, label in enumerate(labels.tolist()):
            x[t + self.lags] += slopes[label] @ x[t : t + self.lags][::-1].ravel()
        return x[self.lags :]

    def estimates(self, params: LinearParams) -> Estimates:
        covariances = self.normal.estimates(params.noise)["covariances"]
        noise = {"variances": covariances[:, 0, 0]} if covariances.shape[1] == 1 else {"covariances": covariances}
        return {"coefficients": squeezed(self.design.in_units(params.coefficients)), **noise}

    def from_estimates(self, estimates: Estimates, like: LinearParams) -> LinearParams:
        coefficients = self.design.from_units(unsqueezed(estimates["coefficients"]))
        noise = self.normal.from_estimates({"means": like.noise.means, **self._noise(estimates)}, like.noise)
        return LinearParams(coefficients, noise.whiteners)
