"""The multivariate normal family."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from latentkit._util.checks import one_of
from latentkit.core.batch import Batch
from latentkit.core.family import Family
from latentkit.core.fixed import overwrite
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, divide, matmul, namespace
from latentkit.core.parameters import COLUMN, COMPONENT, Estimates, Param, Role, Stats
from latentkit.core.records import Collapse, Context, Hints, Inputs, Moments
from latentkit.data.summary import Summary
from latentkit.families.gaussian import collapse, forms, holding, incomplete, requirements
from latentkit.families.gaussian.forms import GaussianParams, diagonal, inverted
from latentkit.families.gaussian.prior import Wishart
from latentkit.families.gaussian.structures import ALIASES, COVARIANCES, Structure, whiten

MAX_VALUES = 2**28  # the limit on the number of entries in all covariances together


class Gaussian(Family):
    """Normal components, by maximum likelihood.

    Args:
        covariance: "full", "tied", "diag", "spherical" or one of the 14 codes in `COVARIANCES`.

    Estimates:
        means: components by columns.
        covariances: components by columns by columns, whatever the structure.

    Example:
        >>> model = lk.HMM(lk.Gaussian("diag"), 3)
    """

    covariance: str
    structure: Structure
    floors: AnyArray = eqx.field(default=None, init=False, repr=False)  # the least variance for each column
    dtype: str | None = eqx.field(default=None, init=False, repr=False)  # of the data
    prior: Wishart | None = eqx.field(default=None, init=False, repr=False)
    # The fixed means and whiteners. Each is None if all of its entries are free.
    fixed_params: GaussianParams = eqx.field(default=GaussianParams(None, None), init=False, repr=False)
    measure, missing_cells = "continuous", True

    def __init__(self, covariance: str = "full") -> None:
        self.covariance = one_of("covariance", covariance, [*ALIASES, *COVARIANCES])
        self.structure = Structure.of(covariance)

    def __repr__(self) -> str:
        return f"Gaussian({self.covariance!r})"

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            conforms = requirements.conforms(self.structure, estimates["covariances"])
            return None if conforms else f"the covariances do not have the structure {self.covariance!r}"

        matrices, constraint = (COMPONENT, COLUMN, COLUMN), holding.Structured(self.structure)
        return {
            "means": Param((COMPONENT, COLUMN), role=Role.MEANS, fixable=True),
            "covariances": Param(matrices, constraint, Role.COVARIANCES, fixable=True, restriction=restriction),
        }

    def inputs(self) -> Inputs:
        return Inputs(prior=("dof", "mean", "scale", "shrinkage"))

    def hints(self) -> Hints:
        return Hints(standardised=self._standardised)

    def prepare(self, context: Context) -> Self:
        if (summary := context.summary) is None:
            return self
        requirements.check_data(self.structure, summary, bounded=context.prior is not None)
        prior = None
        if context.prior is not None:
            prior = Wishart.of(context.prior, summary, context.live, self.structure.aligned)
        # The floors are far below the data's own rounding, so only a collapsed fit reaches one.
        floors = 1e-4 * np.minimum(self._gaps(summary) ** 2 / 12, summary.spreads**2)
        floors = np.maximum(floors, (1e-8 * summary.epsilon * summary.spreads) ** 2)
        return replace(self, floors=floors, dtype=summary.x.dtype.name, prior=prior)

    @property
    def _bounded(self) -> bool:
        """Whether a prior, or fixed covariances, keep the likelihood finite whatever the data."""
        fixed = self.fixed_params.whiteners
        return self.prior is not None or (fixed is not None and not np.isnan(fixed).any())

    def log_prior(self, params: GaussianParams) -> Scalar | float:
        return 0.0 if self.prior is None else self.prior.log_prob(params)

    def hold(self, fixed: Estimates) -> Self:
        return replace(super().hold(fixed), fixed_params=holding.as_params(fixed, self.structure))

    def impose(self, params: GaussianParams) -> GaussianParams:
        return GaussianParams(*map(overwrite, params, self.fixed_params))

    def _gaps(self, summary: Summary) -> np.ndarray:
        """The resolution of each column. A sphere is too thin only if it is too thin for the finest column."""
        return np.full_like(summary.gaps, summary.gaps.min()) if self.structure.spherical else summary.gaps

    def specialise(self, params: GaussianParams, shared: bool) -> Self:
        if not shared or self._tied(math.inf if self.floors is None else len(self.floors)):
            return self
        return replace(self, covariance="", structure=self.structure.shared())

    def init(self, batch: Batch, n_components: int) -> GaussianParams:
        xp = namespace(batch.x)
        shares = (batch.weights / batch.weights.sum())[:, None]
        mean = (shares * batch.x).sum(axis=0)
        variance = (shares * (batch.x - mean[None]) ** 2).sum(axis=0)
        whitener = (variance if self.floors is None else xp.maximum(variance, self.floors)) ** -0.5
        if not self.structure.aligned and (size := n_components * len(mean) ** 2) > MAX_VALUES:
            raise ValueError(
                f"{n_components:,} covariances between {len(mean):,} columns hold {size:,} values, past the limit of "
                f"{MAX_VALUES:,}. Use covariance='diag', or fewer components or columns."
            )
        whitener = whitener if self.structure.aligned else xp.diag(whitener)
        return GaussianParams(*(xp.repeat(value[None], n_components, axis=0) for value in (mean, whitener)))

    def _form(self, params: GaussianParams, dtype: Any) -> forms.Form:
        params = GaussianParams(*map(jnp.asarray, params))
        if self._tied(params.means.shape[1]):
            return forms.Tied(params, dtype)
        return forms.general(params, dtype)

    def _tied(self, d: float) -> bool:
        """Whether the form for one common covariance applies, and is faster."""
        return self.covariance in ("tied", "EEE") and d > 16

    def _incomplete(self, params: GaussianParams, batch: Batch) -> incomplete.Incomplete:
        form = incomplete.IncompleteDiagonal if self.structure.aligned else incomplete.Incomplete
        x, params = jnp.asarray(batch.x), GaussianParams(*map(jnp.asarray, params))
        return form(params, self._form(params, x.dtype), x, jnp.asarray(batch.observed))

    def log_prob(self, params: GaussianParams, batch: Batch) -> Float[Array, "k n"]:
        if batch.observed is not None:
            return self._incomplete(params, batch).log_prob()
        x = jnp.asarray(batch.x)
        return self._form(params, x.dtype).log_prob(x)

    def peak_and_distance(
        self, params: GaussianParams, batch: Batch
    ) -> tuple[Float[Array, "k #n"], Float[Array, "k n"]]:  # noqa: F821
        """The log density at the mean and the squared Mahalanobis distance, both over each row's observed cells."""
        if batch.observed is not None:
            return self._incomplete(params, batch).terms()
        peak = forms.log_constant(params)[:, None]
        return peak, 2 * (peak - self.log_prob(params, batch))

    def statistics(
        self, params: GaussianParams, batch: Batch, resp: Float[Array, "k n"], unscaled_resp: AnyArray = None
    ) -> Stats:
        """`unscaled_resp` weights the conditional covariances of missing cells. By default `resp` does."""
        if batch.observed is not None:
            return self._incomplete(params, batch).statistics(resp, unscaled_resp)
        x = jnp.asarray(batch.x)
        return self._form(params, x.dtype).statistics(x, resp)

    def m_step(self, params: GaussianParams, stats: Stats, divisor: AnyArray = None) -> GaussianParams:
        """Means are weighted averages; covariances follow from the scatters about them, under the structure.

        `divisor` is what the scatters are divided by, where that is not the mass in the statistics.
        """
        # The engine adds float32 sums in float64, which hides the dtype that their origin and rounding depend on.
        dtype = np.dtype(self.dtype or jax.tree.leaves(stats)[0].dtype)
        if isinstance(stats, incomplete.Sums):
            moments = forms.MomentSums(params.means, *stats)
        else:
            moments = self._form(params, dtype).moments(stats)
        divisor = moments.mass if divisor is None else divisor
        if self.prior is not None:
            moments, divisor = self.prior.added(moments, divisor)
        origin, mass, first, second = moments
        shift = divide(first, mass[:, None], 0)
        means = jnp.where((mass > 1e-30 * mass.sum())[:, None], origin + shift, params.means)
        scatter = second - (first * shift if self.structure.aligned else first[:, None] * shift[:, :, None])
        if self.fixed_params.means is not None:
            averages, means = means, holding.best_means(means, params.whiteners, self.fixed_params.means)
            scatter = incomplete.about(forms.MomentSums(averages, mass, 0 * first, scatter), means).second
        whiteners = self.whiteners_for(scatter, diagonal(second), divisor, means, params.whiteners, dtype)
        return GaussianParams(means, whiteners)

    def conditional_values(
        self, params: GaussianParams, batch: Batch, key: PRNGKeyArray | None, noise_scale: AnyArray = 1.0
    ) -> Float[Array, "n k d"]:
        return completed(params.means[:, :, None], params.whiteners, batch, key, noise_scale)

    def impute(
        self, params: GaussianParams, values: np.ndarray, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        return np.einsum("nk,nkd->nd", resp, values)

    def whiteners_for(
        self, scatter: Array, squares: Array, mass: Array, means: Array, old: AnyArray, dtype: Any = float
    ) -> Array:
        """The M-step for the covariances. Rounding in the sums of `squares` behind the scatters sets their floors."""
        shares, live = mass / mass.sum(), mass > 1e-30 * mass.sum()
        mass = jnp.where(live, mass, 1)
        each = (slice(None), *[None] * (scatter.ndim - 1))  # broadcasts one value per component against the scatters
        limits = jnp.finfo(jnp.result_type(dtype))
        floors = (
            collapse.relative_floor(float(limits.eps)) * squares / mass[:, None] + (float(limits.eps) * means / 4) ** 2
        )
        floors = floors + (limits.tiny if self.floors is None else self.floors[None])
        # A component with no mass takes the pooled scatter, which is valid and counts for nothing.
        scatter = scatter / mass[each]
        scatter = jnp.where(live[each], scatter, (shares[each] * scatter).sum(axis=0, keepdims=True))
        whiteners = whiten(self.structure.covariances(_at_least(scatter, floors), shares, jnp.asarray(old)))
        return overwrite(whiteners, self.fixed_params.whiteners)

    def metric(self, params: GaussianParams) -> GaussianParams:
        precisions = jnp.sqrt(forms.precision_diagonal(params.whiteners))
        spreads = 1 / precisions if self.structure.aligned else (1 / precisions)[:, None]
        return GaussianParams(precisions, jnp.broadcast_to(spreads, params.whiteners.shape))

    def moments(self, params: GaussianParams, conditions: Any) -> Moments:
        return Moments(params.means, diagonal(_covariances(params.whiteners)))

    def _standardised(self, params: GaussianParams) -> np.ndarray:
        precisions = forms.precision_diagonal(params.whiteners)
        scaled = params.whiteners / np.sqrt(precisions.max(axis=0))
        return np.c_[
            params.means * np.sqrt(precisions.max(axis=0)), np.log(precisions), scaled.reshape(len(scaled), -1)
        ]

    def n_params(self, params: GaussianParams) -> int:
        """The count uses the shapes alone, since the covariances as matrices may be huge."""
        k, d = params.means.shape
        described = self.parameters()
        shapes = {"means": (k, d), "covariances": (k, d, d)}
        return sum(described[name].constraint.n_free(shape, self.fixed.get(name)) for name, shape in shapes.items())

    def sample(self, params: GaussianParams, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        x = rng.standard_normal((len(labels), params.means.shape[1]))
        if self.structure.aligned:
            x *= (1 / params.whiteners).take(labels, axis=0)
        else:  # transform one block of the noise for each component, and then give each row a draw from its block
            ends = np.bincount(labels, minlength=len(params.means)).cumsum()
            for part, root in zip(np.split(x, ends[:-1]), inverted(params.whiteners), strict=True):
                part[:] = part @ root.T
            places = np.empty(len(x), int)
            places[np.argsort(labels.astype(np.min_scalar_type(len(params.means))), kind="stable")] = np.arange(len(x))
            x = x.take(places, axis=0)
        x += params.means.take(labels, axis=0)
        return x

    def collapse(self, params: GaussianParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        if self._bounded:
            k = int(mass.argmin())
            return Collapse(k, f"holds {mass[k]:.1f} rows and needs at least 1") if mass[k] < 0.5 else None
        least = self.structure.least_rows(summary.n_columns)
        return collapse.find(params, _covariances(params.whiteners), mass, least, self._gaps(summary), summary)

    def estimates(self, params: GaussianParams) -> Estimates:
        covariances = _covariances(np.asarray(params.whiteners))
        if self.structure.aligned:
            variances = covariances
            k, d = variances.shape
            covariances = np.zeros((k, d, d))
            covariances[:, range(d), range(d)] = variances
        return {"means": np.asarray(params.means), "covariances": covariances}

    def from_estimates(self, estimates: Estimates, like: GaussianParams) -> GaussianParams:
        means, covariances = estimates["means"], estimates["covariances"]
        if self.structure.aligned:
            return GaussianParams(means, requirements.variances(covariances) ** -0.5)
        return GaussianParams(means, inverted(requirements.roots(covariances)))


def completed(
    means: Array, whiteners: AnyArray, batch: Batch, key: PRNGKeyArray | None, noise_scale: AnyArray = 1.0
) -> Float[Array, "n k d"]:
    """Each row under each component, with conditional means in its missing cells. With a key, they are draws."""
    assert batch.observed is not None
    offsets = incomplete.MissingCells(whiteners, batch.observed).drawn(batch.x.T[None] - means, key, noise_scale)
    return (means + offsets).transpose(2, 0, 1)


def _at_least(scatter: Array, floors: Float[Array, "k d"]) -> Array:
    """The likeliest covariances that are nowhere thinner than diag(floors): eigenvalues are raised to the floor."""
    if scatter.ndim == 2:
        return jnp.maximum(scatter, floors)

    def raised() -> Array:
        units = jnp.sqrt(floors[:, None] * floors[:, :, None])
        vectors, values = lax.linalg.eigh(scatter / units, symmetrize_input=False)
        return scatter + units * matmul(vectors * jnp.maximum(1 - values, 0)[:, None], vectors.mT)

    above = scatter - floors[:, None] * np.eye(floors.shape[1], dtype=floors.dtype)[None]
    too_thin = jnp.isnan(lax.linalg.cholesky(above, symmetrize_input=False)[:, 0, 0]).any()
    return lax.cond(too_thin, raised, lambda: scatter)


def _covariances(whiteners: np.ndarray) -> np.ndarray:
    """The covariance matrices, or only their diagonals when the structure is axis-aligned."""
    if whiteners.ndim == 2:
        return whiteners**-2.0
    roots = inverted(whiteners)
    return roots @ roots.mT
