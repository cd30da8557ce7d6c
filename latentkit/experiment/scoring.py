"""The scores of an experiment besides the criteria: agreement with the truth, and the scores of baselines."""

from dataclasses import replace
from typing import Any

import numpy as np

from latentkit.core.latent_model import with_classes
from latentkit.data.dataset import Dataset
from latentkit.results.matching import adjusted_rand, matched, root_mean_squared_errors
from latentkit.results.predictor import predictor_of
from latentkit.results.record import Record
from latentkit.selection.silhouette import as_codes, mean_silhouettes


def against_truth(fit: Record, data: Dataset, labels: np.ndarray | None, true: Record | None) -> dict[str, Any]:
    """The adjusted Rand index against known `labels`, and each estimate's error from a simulation's `true` model."""
    model, estimates = fit.model, fit.estimates
    scores = {}
    if with_classes(model) and labels is not None:
        unlabelled = replace(data, condition_buffers=data.condition_buffers._replace(known=None))
        scores["ari"] = adjusted_rand(
            predictor_of(fit).map(type(model).predict, unlabelled), data.gather(labels), data.weights
        )
    if true is None:
        return scores
    if (fit.columns, fit.covariates, fit.alphabets) != (true.columns, true.covariates, true.alphabets):
        return scores | {"reason": "No errors are given: its columns, covariates or alphabets are not the truth's."}
    if len({(with_classes(each) is None, getattr(each, "n_components", 0)) for each in (model, true.model)}) > 1:
        return scores  # the fit has another kind or number of components than the truth
    if classes := with_classes(model):
        k = classes.n_components
        resp, true_resp = (predictor_of(each).map(type(each.model).posterior, data) for each in (fit, true))
        shared_rows = np.nan_to_num(true_resp).T[:k] @ np.nan_to_num(resp)[:, :k]
        estimates = matched(fit, shared_rows)
    errors = root_mean_squared_errors(model, estimates, true)
    return scores | {f"error.{name}": value for name, value in errors.items()}


def of_baseline(found: np.ndarray, data: Dataset, labels: np.ndarray | None, seed: int) -> dict[str, Any]:
    """The scores of a baseline's labels. Noise has the silhouette 0, so discarding difficult rows gains nothing."""
    clustered = found >= 0
    weights = data.weights.astype(float)
    share = weights[clustered].sum() / weights.sum()
    scores: dict[str, Any] = {"n_clusters": int(found.max()) + 1, "noise": 1 - share, "n_obs": data.total_weight}
    if labels is not None:
        scores["ari"] = adjusted_rand(found, data.gather(labels), weights)
    try:
        codes = as_codes(found[clustered], weights[clustered])
    except ValueError as error:
        return scores | {"reason": str(error) if clustered.any() else "Every row is noise."}
    mean = mean_silhouettes(data.x[clustered], weights[clustered], [codes], seed)[0]
    error = {} if mean.exact else {"silhouette_standard_error": mean.standard_error * share}
    return scores | {"silhouette": mean.value * share, **error}
