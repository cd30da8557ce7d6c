"""Rotations of factor loadings. They work on the correlation scale, so no column's units matter."""

from collections.abc import Callable

import numpy as np

OBLIQUE = ("promax", "oblimin")
ROTATIONS = ("varimax", *OBLIQUE)
N_STARTS = 8  # the criterion of a rotation has local optima

Criterion = Callable[[np.ndarray], tuple[float, np.ndarray]]  # its value, to be minimised, and its gradient


def rotated(
    loadings: np.ndarray, noise: np.ndarray, rotation: str | None, in_units: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The pattern, columns by factors, and the factors' correlations.

    Unrotated, loadings' loadings / noise is diagonal. Factors come largest first, each with a positive sum of
    loadings; `in_units` judges that in the data's units, as probabilistic PCA does.
    """
    spreads = np.sqrt((loadings**2).sum(axis=1) + noise)[:, None]
    standard = loadings @ np.linalg.eigh(loadings.T / noise @ loadings)[1][:, ::-1] / spreads
    q = standard.shape[1]
    if rotation is None or q == 1:
        transform = np.eye(q)
    else:
        transform = {"varimax": _varimax, "promax": _promax, "oblimin": _oblimin}[rotation](standard)
    scaled = standard @ transform * (spreads if in_units else 1)
    order = np.argsort(-(scaled**2).sum(axis=0), kind="stable")
    sums = scaled.sum(axis=0)
    # Loadings that sum to about zero, as those of a contrast do, take the sign of the first large one.
    first = scaled[(np.abs(scaled) >= 0.5 * np.abs(scaled).max(axis=0)).argmax(axis=0), range(q)]
    deciding = np.where(np.abs(sums) > 1e-3 * np.abs(first), sums, first)
    transform = (transform * np.where(deciding < 0, -1, 1))[:, order]
    return standard @ transform * spreads, np.linalg.inv(transform.T @ transform)


def _varimax(loadings: np.ndarray) -> np.ndarray:
    """Kaiser (1958), with each row normalised. It maximises the variance of each factor's squared loadings."""
    rows = loadings / np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), 1e-150)

    def criterion(transform: np.ndarray) -> tuple[float, np.ndarray]:
        rotated_rows = rows @ transform
        squares = rotated_rows**2
        centred = squares - squares.mean(axis=0)
        return -(centred**2).sum() / 4 / len(rows), -rows.T @ (rotated_rows * centred) / len(rows)

    def project(matrix: np.ndarray) -> np.ndarray:
        left, _, right = np.linalg.svd(matrix)
        return left @ right

    return _minimise(criterion, project, loadings.shape[1])


def _promax(loadings: np.ndarray) -> np.ndarray:
    """Hendrickson and White (1964): from varimax, the least-squares fit to its fourth powers."""
    orthogonal = _varimax(loadings)
    simple = loadings @ orthogonal
    transform = np.linalg.lstsq(simple, simple * np.abs(simple) ** 3)[0]
    return orthogonal @ transform * np.linalg.norm(np.linalg.inv(transform), axis=1)


def _oblimin(loadings: np.ndarray) -> np.ndarray:
    """Direct quartimin (Jennrich and Sampson, 1966). It minimises products of squared loadings across factors."""

    def criterion(axes: np.ndarray) -> tuple[float, np.ndarray]:
        inverse = np.linalg.inv(axes)
        pattern = loadings @ inverse.T
        squares = pattern**2
        others = (squares.sum(axis=1, keepdims=True) - squares) / len(loadings)
        return (squares * others).sum() / 4, -(pattern.T @ (pattern * others) @ inverse).T

    return np.linalg.inv(_minimise(criterion, lambda axes: axes / np.linalg.norm(axes, axis=0), loadings.shape[1])).T


def _minimise(criterion: Criterion, project: Callable[[np.ndarray], np.ndarray], q: int) -> np.ndarray:
    """Gradient projection (Jennrich, 2002), from no rotation and from a few fixed random ones."""

    def descend(point: np.ndarray, tolerance: float) -> tuple[float, np.ndarray]:
        value, gradient = criterion(point)
        size = 1.0
        for _ in range(5000):
            trial = project(point - size * gradient)
            trial_value, trial_gradient = criterion(trial)
            if trial_value < value:
                gain = value - trial_value
                point, value, gradient = trial, trial_value, trial_gradient
                size = 1.5 * size
                if gain < tolerance * abs(value) and size > 0.1:
                    break
            else:
                size = size / 3
                if size < 1e-6:
                    break
        return value, point

    starts = [np.eye(q), *np.linalg.qr(np.random.default_rng(0).standard_normal((N_STARTS - 1, q, q)))[0]]
    _, best = min((descend(start, 1e-6) for start in starts), key=lambda found: found[0])
    return descend(best, 0)[1]
