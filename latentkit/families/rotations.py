"""Rotations of factor loadings. They work on the correlation scale, so no column's units matter."""

from collections.abc import Callable

import numpy as np

OBLIQUE = ("promax", "oblimin")
ROTATIONS = ("varimax", *OBLIQUE)
TRIES = 8  # starts for a rotation, whose criterion has local optima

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
    turn = (
        np.eye(q)
        if rotation is None or q == 1
        else {"varimax": _varimax, "promax": _promax, "oblimin": _oblimin}[rotation](standard)
    )
    judged = standard @ turn * (spreads if in_units else 1)
    order = np.argsort(-(judged**2).sum(axis=0), kind="stable")
    sums = judged.sum(axis=0)
    # Loadings that sum to nothing, as a contrast's do, take the sign of the first clear one.
    first = judged[(np.abs(judged) >= 0.5 * np.abs(judged).max(axis=0)).argmax(axis=0), range(q)]
    turn = (turn * np.where(np.where(np.abs(sums) > 1e-3 * np.abs(first), sums, first) < 0, -1, 1))[:, order]
    return standard @ turn * spreads, np.linalg.inv(turn.T @ turn)


def _varimax(loadings: np.ndarray) -> np.ndarray:
    """Kaiser (1958), with each row normalised: the most variance in each factor's squared loadings."""
    rows = loadings / np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), 1e-150)

    def criterion(turn: np.ndarray) -> tuple[float, np.ndarray]:
        squares = (turned := rows @ turn) ** 2
        centred = squares - squares.mean(axis=0)
        return -(centred**2).sum() / 4 / len(rows), -rows.T @ (turned * centred) / len(rows)

    def nearest(matrix: np.ndarray) -> np.ndarray:
        left, _, right = np.linalg.svd(matrix)
        return left @ right

    return _best(criterion, nearest, loadings.shape[1])


def _promax(loadings: np.ndarray) -> np.ndarray:
    """Hendrickson and White (1964): from varimax, the least-squares fit to its fourth powers."""
    orthogonal = _varimax(loadings)
    simple = loadings @ orthogonal
    turn = np.linalg.lstsq(simple, simple * np.abs(simple) ** 3)[0]
    return orthogonal @ turn * np.linalg.norm(np.linalg.inv(turn), axis=1)


def _oblimin(loadings: np.ndarray) -> np.ndarray:
    """Direct quartimin (Jennrich and Sampson, 1966): the least products of squared loadings on different factors."""

    def criterion(axes: np.ndarray) -> tuple[float, np.ndarray]:
        inverse = np.linalg.inv(axes)
        squares = (pattern := loadings @ inverse.T) ** 2
        others = (squares.sum(axis=1, keepdims=True) - squares) / len(loadings)
        return (squares * others).sum() / 4, -(pattern.T @ (pattern * others) @ inverse).T

    return np.linalg.inv(_best(criterion, lambda axes: axes / np.linalg.norm(axes, axis=0), loadings.shape[1])).T


def _best(criterion: Criterion, nearest: Callable[[np.ndarray], np.ndarray], q: int) -> np.ndarray:
    """Gradient projection (Jennrich, 2002), from no rotation and from a few fixed random ones."""

    def descend(point: np.ndarray, least_gain: float) -> tuple[float, np.ndarray]:
        (value, gradient), size = criterion(point), 1.0
        for _ in range(5000):
            trial_value, trial_gradient = criterion(trial := nearest(point - size * gradient))
            if trial_value < value:
                gain, point, value, gradient, size = value - trial_value, trial, trial_value, trial_gradient, 1.5 * size
                if gain < least_gain * abs(value) and size > 0.1:
                    break
            elif (size := size / 3) < 1e-6:
                break
        return value, point

    starts = [np.eye(q), *np.linalg.qr(np.random.default_rng(0).standard_normal((TRIES - 1, q, q)))[0]]
    return descend(min((descend(start, 1e-6) for start in starts), key=lambda found: found[0])[1], 0)[1]
