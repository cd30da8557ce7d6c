"""What a fit says about each row of data in memory: its latent value, its density and its mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array

from latentkit.core.batch import Batch
from latentkit.core.latent_model import LatentAndFamily, LatentVariableModel, Predictive
from latentkit.core.model import lacks
from latentkit.core.module import title
from latentkit.core.records import Moments, Units
from latentkit.data.dataset import Dataset
from latentkit.execution import plain
from latentkit.results.new_data import read_data, read_inputs
from latentkit.results.predictor import RowFunction, latent_model_of, predictor_of, unsupported
from latentkit.results.record import Record, in_time, is_conditional
from latentkit.results.sequences import chain_of, predicted


def _of_plain_array(fit: Record, function: RowFunction, x: Any, keywords: Mapping[str, Any]) -> np.ndarray | None:
    """A shortcut past the full reading, which may cost more than the model. None where it does not apply.

    A short pandas table of just the model's columns is as good as its array.
    """
    if keywords:
        return None
    if hasattr(x, "iloc") and x.ndim == 2 and not fit.groups and len(x) <= plain.SMALL_BLOCK:
        x = x.to_numpy() if tuple(x.columns.tolist()) == fit.columns else None
    if not (type(x) is np.ndarray and x.shape[1:] == (fit.n_columns,) and len(x) and np.can_cast(x.dtype, fit.dtype)):
        return None
    predictor = predictor_of(fit)
    return predictor.map_array(function, x) if predictor.takes_plain_rows else None


def predict(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    if data is None:
        raise ValueError("predict gives the latent values of observed rows. For covariates alone, use predict_mean.")
    function = type(fit.model).predict
    if (values := _of_plain_array(fit, function, data, keywords)) is not None:
        return values
    dataset = read_data(fit, data, keywords)
    values = predictor_of(fit).map_possible(function, dataset)
    return dataset.restore(values, -1 if values.dtype.kind == "i" else np.nan)


def posterior(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    model, function = fit.model, type(fit.model).posterior
    if (values := _of_plain_array(fit, function, data, keywords)) is not None:
        return values
    dataset, of_empty_row = read_data(fit, data, keywords), np.nan
    if isinstance(model, LatentVariableModel) and model.units is Units.ROWS and not is_conditional(fit):
        of_empty_row = model.marginal_probabilities(fit.params)
    return dataset.restore(predictor_of(fit).map_possible(function, dataset), of_empty_row)


def log_prob(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    function = type(fit.model).log_prob
    if (values := _of_plain_array(fit, function, data, keywords)) is not None:
        return values
    dataset = read_data(fit, data, keywords)
    values = predictor_of(fit).map_possible(function, dataset)
    if dataset.edges is None or fit.model.units is Units.ROWS:
        return dataset.restore(values, 0)
    return dataset.restore_groups(np.add.reduceat(values, dataset.edges[:-1], dtype=np.float64), 0)


def distances(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    if (function := getattr(type(fit.model), "distances", None)) is None:
        raise lacks(fit.model, "distances")
    if (values := _of_plain_array(fit, function, data, keywords)) is not None:
        return values
    dataset = read_data(fit, data, keywords)
    return dataset.restore(predictor_of(fit).map_possible(function, dataset), np.nan)


def predictive(fit: Record, data: Dataset, method: str) -> Predictive:
    """All that the rows' covariates say of them. `method` is for the message if the model cannot tell."""
    return predictor_of(fit).map(type(latent_model_of(fit, method)).predictive, data, by_row=True)


def gate_probabilities(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    latent_model_of(fit, "gate_probabilities", "a gate")
    probabilities = predictor_of(fit).map(given_covariates, read_inputs(fit, data, keywords), by_row=True)
    if probabilities is None:
        raise unsupported(fit, "gate_probabilities", "a gate")
    return probabilities


def given_covariates(model: LatentVariableModel, params: LatentAndFamily, batch: Batch) -> Array | None:
    return model.latent.given_covariates(params.latent, batch)


def predict_mean(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    return _moments(fit, data, keywords, "predict_mean").means


def predict_variance(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    return _moments(fit, data, keywords, "predict_variance").variances


def _moments(fit: Record, data: Any, keywords: Mapping[str, Any], method: str) -> Moments:
    model = latent_model_of(fit, method)
    if in_time(fit) and data is None:
        raise ValueError(f"{method} predicts each step from those before it, so {fit.name} needs the data too.")
    dataset = read_data(fit, data, keywords) if in_time(fit) else read_inputs(fit, data, keywords)
    probabilities, conditions = predictive(fit, dataset, method)
    if chain_of(model):
        probabilities = predictor_of(fit).map_possible(predicted, dataset)
    if (moments := model.family.moments(fit.params.family, conditions)) is None:
        raise NotImplementedError(f"{title(model.family)} defines no moments method.")
    mixed = (dataset.restore(values, np.nan) for values in moments.mixed(probabilities))
    return Moments(*(values[:, 0] if values.shape[1] == 1 else values for values in mixed))
