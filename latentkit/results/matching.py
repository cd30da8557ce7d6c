"""Comparing a fit with the truth, whose components have other numbers and whose factors are turned another way."""

from collections.abc import Collection

import numpy as np

from latentkit.core.description import described
from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.model import Model
from latentkit.core.parameters import Estimates, Over, Role
from latentkit.results.record import Record


def adjusted_rand(labels: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> float | None:
    """Hubert and Arabie (1985), with weights as repeats, over the rows whose truth is known: not -1.

    A row with the label -1 is noise, and is paired with no other.
    """
    labels, truth, weights = (values[truth >= 0] for values in (labels, truth, weights.astype(float)))
    if len(labels) < 2:
        return None
    weights = weights / min(weights.min(), 1)
    labels = np.where(labels < 0, labels.max() + 1 + np.arange(len(labels)), labels)

    def pairs(codes: np.ndarray) -> float:
        sizes = np.bincount(np.unique(codes, return_inverse=True)[1], weights)
        return float(sizes @ (sizes - 1))

    both, ours, theirs = pairs(labels.astype(np.int64) * (truth.max() + 1) + truth), pairs(labels), pairs(truth)
    chance = ours * theirs / pairs(np.zeros_like(labels))
    return 1.0 if ours == theirs == both else (both - chance) / ((ours + theirs) / 2 - chance)


def order_for(agreement: np.ndarray) -> np.ndarray:
    """Our components in the order of another set. `agreement` is theirs by ours."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(agreement, maximize=True)[1]


def matched(fit: Record, agreement: np.ndarray) -> Estimates:
    """The estimates with the components in the order of another fit's. `agreement` is theirs by ours."""
    assert isinstance(fit.model, LatentVariableModel)
    return fit.model.estimates(fit.model.take(fit.params, order_for(agreement)))


def _beside(model: Model, loadings: str, role: Role) -> str | None:
    """The name of the estimate with this role that belongs to the same module as these loadings."""
    parameters = model.parameters()
    columns = parameters[loadings].find(Over.COLUMNS)
    own = (name for name, param in parameters.items() if param.find(Over.COLUMNS) in (None, columns))
    return next((name for name in own if parameters[name].role is role), None)


def _loadings_of(model: Model) -> list[str]:
    return [name for name, param in model.parameters().items() if param.role is Role.LOADINGS]


def factors_matched(model: Model, estimates: Estimates, theirs: Estimates, fixed: Collection[str]) -> Estimates:
    """With the factors in their order and with their signs, which a rotation leaves open unless loadings are fixed."""
    estimates = dict(estimates)
    for name in _loadings_of(model):
        if name in fixed or (uniquenesses := _beside(model, name, Role.UNIQUENESSES)) is None:
            continue
        noise = theirs[uniquenesses]
        agreement = theirs[name].mT @ (estimates[name] / (noise + (theirs[name] ** 2).sum(axis=-1))[..., None])
        turn = np.zeros_like(agreement)
        for i in np.ndindex(agreement.shape[:-2]):
            order, places = order_for(np.abs(agreement[i])), np.arange(agreement.shape[-1])
            turn[i][order, places] = np.copysign(1, agreement[i][places, order])
        estimates[name] = estimates[name] @ turn
        if correlations := _beside(model, name, Role.FACTOR_CORRELATIONS):
            estimates[correlations] = turn.T @ estimates[correlations] @ turn
    return estimates


def root_mean_squared_errors(model: Model, estimates: Estimates, true: Record) -> dict[str, float]:
    """The root mean squared error of each estimate that the two have in common, once components are matched.

    Loadings are first turned to the nearest match (Schonemann, 1966). The parts of nested mixtures are left out.
    """
    estimates, truth, found = _uncorrelated(model, estimates), _uncorrelated(true.model, true.estimates), {}
    for name, param in described(model, estimates).items():
        values = estimates[name]
        if name in truth and values.shape == truth[name].shape and not param.find(Over.SUBCOMPONENTS):
            if param.role is Role.LOADINGS:
                left, _, right = np.linalg.svd(values.mT @ truth[name])
                values = values @ left @ right
            found[name] = float(np.sqrt(np.mean((values - truth[name]) ** 2)))
    return found


def _uncorrelated(model: Model, estimates: Estimates) -> Estimates:
    """With the loadings of factors that are not correlated, and without the correlations."""
    estimates = dict(estimates)
    for name in _loadings_of(model):
        if correlations := _beside(model, name, Role.FACTOR_CORRELATIONS):
            estimates[name] = estimates[name] @ np.linalg.cholesky(estimates.pop(correlations))
    return estimates
