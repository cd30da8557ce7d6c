"""K-means and soft K-means: mixtures of round Gaussians with one variance and equal proportions."""

import math
import numbers
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit.core.batch import Batch
from latentkit.core.latent_model import LatentAndFamily
from latentkit.core.module import title
from latentkit.core.parameters import Estimates, Param, Role
from latentkit.core.records import Context, Hints
from latentkit.core.rules import Mode, Rule
from latentkit.families.spherical import Spherical, Stiff
from latentkit.models.mixture import Mixture


class CentreModel(Mixture):
    """What K-means and soft K-means share. Their proportions are equal, so only the family has estimates."""

    family: Spherical

    def __init__(self, n_components: int, family: Spherical) -> None:
        super().__init__(family, n_components, equal_proportions=True)

    def parameters(self) -> dict[str, Param]:
        return {name: param for name, param in super().parameters().items() if param.role is not Role.PROPORTIONS}

    def estimates(self, params: LatentAndFamily) -> Estimates:
        return self.family.estimates(params.family)

    def prepare(self, context: Context) -> Self:
        if context.prior is not None:
            raise ValueError(f"{title(self)} does not support prior=. GaussianMixture with 'EII' does.")
        return super().prepare(context)

    def sizes(self, params: LatentAndFamily) -> np.ndarray:
        return params.family.shares

    def distances(self, params: LatentAndFamily, batch: Batch) -> Float[Array, "n k"]:
        """The Euclidean distance from each row to each centre."""
        return self.family.distances(params.family, batch).T


class KMeans(CentreModel):
    """K-means: each row belongs to its nearest centre, and each centre is the mean of its rows.

    That is hard EM on the EII mixture with equal proportions, and it is scored as that model. With the variance at
    inertia / (n d), the objective is -n d log(inertia) / 2 plus a constant.

    Args:
        n_components: the number of centres.

    Estimates:
        shares: each cluster's share of the rows.
        means: the centres; components by columns.
        variance: one number, the mean squared distance in a column.

    Example:
        >>> round(lk.fit(lk.KMeans(2), [0.0, 1.0, 10.0, 12.0]).inertia, 6)
        2.5
    """

    rule: ClassVar[Rule] = Mode()
    missing_cells = known_labels = True  # `e_step` passes such batches to the general E-step

    def __init__(self, n_components: int) -> None:
        super().__init__(n_components, Spherical())

    def hints(self) -> Hints:
        return super().hints()._replace(tolerance=self._tolerance)

    def __repr__(self) -> str:
        return f"KMeans({self.n_components})"

    def e_step(self, params: LatentAndFamily, batch: Batch, rule: Rule | None = None) -> tuple[LatentAndFamily, Scalar]:
        """Under its own rule, the same sums without forming the responsibilities."""
        if not isinstance(rule, Mode | None) or batch.observed is not None or batch.known is not None:
            return super().e_step(params, batch, rule)
        log_proportions = jnp.asarray(params.latent)
        stats, squared = self.family.nearest_statistics(params.family, batch, jnp.isfinite(log_proportions))
        values = self.family.log_density(params.family, squared.astype(float), batch) + log_proportions.max()
        return LatentAndFamily(stats.mass, stats), batch.weighted_sum(values)

    def _tolerance(self, n: float, n_columns: int) -> float:
        """0.1% of the inertia on large data, where Lloyd's last steps move a few rows each for hundreds of passes."""
        return 1e-3 * min(1.0, (n / 1e5) ** 3) * n * n_columns / 2

    def inertia(self, params: LatentAndFamily, hard_log_likelihood: float, n: float, n_missing: float) -> float:
        """The weighted sum of squared distances from the rows to their centres."""
        k, d = params.family.means.shape
        log_variance = float(params.family.log_variance[0])
        constant = n * math.log(k) + (n * d - n_missing) * (log_variance + math.log(2 * math.pi)) / 2
        standardised = -2 * (hard_log_likelihood + constant)
        # The subtraction leaves rounding of about this size when every row is on its centre.
        return math.exp(log_variance) * standardised if standardised > 1e-11 * n * d else 0.0


class SoftKMeans(CentreModel):
    """Soft K-means (MacKay, 2003): responsibilities are proportional to exp(-stiffness |x - mean|^2 / 2).

    That is EM with equal proportions and variance 1 / stiffness.

    Args:
        n_components: the number of centres.
        stiffness: the inverse of the variance. By default it is estimated.

    Estimates:
        stiffness: one number.
        shares: each cluster's share of the rows.
        means: the centres; components by columns.

    Example:
        >>> model = lk.SoftKMeans(3, stiffness=0.5)
    """

    def __init__(self, n_components: int, stiffness: float | None = None) -> None:
        if stiffness is not None and not (isinstance(stiffness, numbers.Real) and 0 < float(stiffness) < math.inf):
            raise ValueError(f"stiffness must be a positive number, or None to estimate it; got {stiffness!r}.")
        super().__init__(n_components, Stiff(None if stiffness is None else 1 / float(stiffness)))

    @property
    def stiffness(self) -> float | None:
        return None if self.family.variance is None else 1 / float(self.family.variance)

    def __repr__(self) -> str:
        stiffness = "" if self.stiffness is None else f", stiffness={self.stiffness:g}"
        return f"SoftKMeans({self.n_components}{stiffness})"
