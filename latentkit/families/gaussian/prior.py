"""The normal-inverse-Wishart prior of Fraley and Raftery (2007), on each component, within the structure.

log p = -(dof + d + 2) log|C| / 2 - tr(scale C^-1) / 2 - shrinkage (m - mean)' C^-1 (m - mean) / 2, up to a constant.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from latentkit._util.checks import estimate
from latentkit.core.numerics import AnyArray, matmul
from latentkit.core.prior import Prior
from latentkit.data.moments import as_correlations
from latentkit.data.summary import Summary
from latentkit.families.gaussian.forms import GaussianParams, MomentSums, diagonal


class Wishart(NamedTuple):
    shrinkage: AnyArray  # for each component; 0 for one that is only padding
    rows: AnyArray  # dof + d + 2 for each component, and 0 for padding
    mean: AnyArray
    scale: AnyArray  # 1 x d x d, or its diagonal

    @classmethod
    def of(cls, prior: Prior, summary: Summary, live: np.ndarray, aligned: bool) -> "Wishart":
        d = summary.n_columns
        mean, covariance = summary.moments(aligned)
        if not aligned and np.linalg.eigvalsh(as_correlations(covariance)[1])[0] < 1e-8:
            covariance = np.diag(np.diagonal(covariance))  # a singular scale would bound nothing
        scale = covariance / live.sum() ** (2 / d)
        if prior.mean is not None:
            mean = estimate({"prior's mean": prior.mean}, "prior's mean", (d,))
        if prior.scale is not None:
            scale = estimate({"prior's scale": prior.scale}, "prior's scale", (d, d))
            if not np.allclose(scale, scale.T) or np.linalg.eigvalsh(scale)[0] <= 0:
                raise ValueError("The prior's scale must be symmetric and positive definite.")
            scale = np.diagonal(scale) if aligned else scale
        dof = d + 2 if prior.dof is None else prior.dof
        return cls(prior.shrinkage * live, (dof + d + 2.0) * live, mean, scale[None])

    def added(self, moments: MomentSums, rows: AnyArray) -> tuple[MomentSums, AnyArray]:
        """The moments and the divisor of the scatter, with the prior as further data."""
        origin, mass, first, second = moments
        offset = self.mean[None] - origin
        each = (slice(None), *[None] * (second.ndim - 1))  # broadcasts one value per component against `second`
        square = offset**2 if second.ndim == 2 else offset[:, :, None] * offset[:, None]
        second = second + self.shrinkage[each] * square + (self.rows > 0)[each] * self.scale
        first = first + self.shrinkage[:, None] * offset
        return MomentSums(origin, mass + self.shrinkage, first, second), rows + self.rows

    def log_prob(self, params: GaussianParams) -> Scalar:
        """The log density of the prior, with a constant that makes it independent of the data's units."""
        whiteners, offsets = params.whiteners, params.means - self.mean[None]
        if whiteners.ndim == 2:
            trace, white = (whiteners**2 * self.scale).sum(axis=1), whiteners * offsets
        else:
            trace = (matmul(whiteners, self.scale) * whiteners).sum(axis=(1, 2))
            white = (whiteners * offsets[:, None]).sum(axis=2)
        log_det = jnp.log(diagonal(whiteners) ** 2 * diagonal(self.scale)).sum(axis=1)
        terms = self.rows * log_det - trace - self.shrinkage * (white**2).sum(axis=1)
        return jnp.where(self.rows > 0, terms, 0).sum() / 2
