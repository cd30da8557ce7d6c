"""Telling a collapsed Gaussian component from a real one, by rules that do not depend on the columns' units.

The likelihood of a mixture is unbounded, and a strong search finds components on a few nearly collinear rows or on
tied values. Thinness alone proves nothing: a tight group far from the others is real.
"""

import numpy as np

from latentkit._util.checks import listed
from latentkit.core.records import Collapse
from latentkit.data.summary import Summary
from latentkit.families.gaussian.forms import GaussianParams, diagonal


def relative_floor(epsilon: float) -> float:
    """The share of a second moment below which a variance is lost in the rounding of its sums."""
    return max(4 * epsilon, 1e-13)


def find(
    params: GaussianParams, covariances: np.ndarray, mass: np.ndarray, min_rows: int, gaps: np.ndarray, summary: Summary
) -> Collapse | None:
    """The first collapsed component. Each needs `min_rows` rows, and `gaps` is the resolution of each column."""
    means, whiteners = params
    d = means.shape[1]
    if (mass < min_rows - 0.1).any():
        k = int(mass.argmin())
        near = listed((f"{v:.4g}" for v in means[k]), 4)
        return Collapse(k, f"holds {mass[k]:.1f} rows, near ({near}), and needs at least {min_rows}")

    shares = mass / mass.sum()
    variances = diagonal(covariances)
    for k in np.flatnonzero((variances < gaps**2 / 120).all(axis=1) & (mass >= 20) & (len(mass) > 1)).tolist():
        # Rounding alone would tie about this share of the rows.
        by_chance = (gaps / np.sqrt(shares @ variances + (shares @ (means - shares @ means) ** 2))).prod()
        if shares[k] > min(0.5, max(0.1, 20 * by_chance)):
            return Collapse(k, f"sits on tied values: {shares[k]:.0%} of the rows are exactly on it", decisive=True)

    resolution = 4 * relative_floor(summary.epsilon) * diagonal(covariances) + (summary.epsilon * means) ** 2
    if thin := _thinner(whiteners, resolution):
        k = thin[0]
        columns = summary.names(_columns(_thinnest(whiteners[k], resolution[k]), resolution[k]))
        return Collapse(k, f"has no spread in {columns}: its rows are tied or linearly dependent there")

    rounding = np.broadcast_to(gaps**2 / 12, means.shape)
    for k in _thinner(whiteners, rounding):
        direction = _thinnest(whiteners[k], rounding[k])
        within = covariances @ direction**2 if covariances.ndim == 2 else covariances @ direction @ direction
        centres = means @ direction
        # A column that hardly varies at all, such as a rare 0/1 flag, is no fault of the component's.
        if within[k] < 0.1 * (shares @ (within + (centres - shares @ centres) ** 2)):
            columns = summary.names(_columns(direction, rounding[k]))
            return Collapse(k, f"sits on tied values: it is thinner than the rounding of {columns}")

    pooled = np.tensordot(shares, covariances, 1)
    for k in np.flatnonzero(mass < 3 * (d + 1)).tolist():
        offsets, whitener = means[k] - means, whiteners[k]
        if whitener.ndim == 1:
            thinness, white = np.max(whitener**2 * pooled), whiteners * offsets
        else:
            thinness, white = np.linalg.eigvalsh(whitener @ pooled @ whitener.T)[-1], whiteners @ offsets[:, :, None]
        distances = np.delete((white**2).reshape(len(mass), -1).sum(axis=1), k)
        if thinness > 100 and distances.min() < 5**2:
            return Collapse(k, f"is a sliver on {mass[k]:.1f} rows inside another component")
    return None


def find_in_columns(
    means: np.ndarray, spreads: np.ndarray, tied: np.ndarray, mass: np.ndarray, summary: Summary
) -> Collapse | None:
    """The same rules for another family of independent columns. `tied` marks spreads at that family's floor."""
    min_rows = min(means.shape[1] + 1, 3)
    found = find(GaussianParams(means, 1 / spreads), spreads**2, mass, min_rows, summary.gaps, summary)
    if found is None and tied.any():
        k = int(tied.any(axis=1).argmax())
        return Collapse(k, f"has no spread to speak of in {summary.names(np.flatnonzero(tied[k]))}")
    return found


def _thinner(whiteners: np.ndarray, variances: np.ndarray) -> list[int]:
    """The components that have, in some direction, less variance than independent noise with these variances."""
    if whiteners.ndim == 2:
        return np.flatnonzero((whiteners**2 * variances).max(axis=1) > 1).tolist()
    scaled = whiteners * np.sqrt(variances)[:, None]
    suspects = np.flatnonzero((scaled**2).sum(axis=(1, 2)) > 1).tolist()  # bounds the largest singular value
    return [k for k in suspects if np.linalg.norm(scaled[k], 2) > 1]


def _thinnest(whitener: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The combination of columns in which the component is thinnest, relative to noise with these variances."""
    if whitener.ndim == 1:
        return (np.arange(len(whitener)) == (whitener**2 * variances).argmax()).astype(float)
    return np.linalg.svd(whitener * np.sqrt(variances))[2][0] / np.sqrt(variances)


def _columns(direction: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The columns that contribute noticeably to a direction."""
    contributions = np.abs(direction) * np.sqrt(variances)
    return np.flatnonzero(contributions > 0.05 * contributions.max())
