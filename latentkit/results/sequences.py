"""What a fit says about states over time, for any latent structure that is `Sequential`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from latentkit._util.checks import whole_number
from latentkit._util.seeding import generator
from latentkit.core.batch import Batch
from latentkit.core.latent import Sequential
from latentkit.core.latent_model import LatentAndFamily, LatentVariableModel
from latentkit.core.model import Model
from latentkit.results.new_data import read_data
from latentkit.results.predictor import latent_model_of, predictor_of, unsupported
from latentkit.results.record import Record, is_conditional


class Forecast(NamedTuple):
    """The steps that follow a sequence. With several sequences, both arrays have the sequence as a further first axis.

    Attributes:
        states: steps by states, with the probability of each.
        means: steps by columns, or by symbols for labels. None if they depend on covariates or lags.
    """

    states: np.ndarray
    means: np.ndarray | None


def chain_of(model: Model) -> Sequential | None:
    """The model's latent structure, if it can filter and forecast."""
    return model.latent if isinstance(model, LatentVariableModel) and isinstance(model.latent, Sequential) else None


def _required_chain(fit: Record, method: str) -> Sequential:
    if (chain := chain_of(fit.model)) is None:
        raise unsupported(fit, method, "an HMM")
    return chain


def filtered(model: Any, params: LatentAndFamily, batch: Batch) -> Array:
    return model.latent.filtered(params.latent, batch, model.emissions(params))


def predicted(model: Any, params: LatentAndFamily, batch: Batch) -> Array:
    return model.latent.predicted(params.latent, batch, model.emissions(params))


def drawn_path(model: Any, params: LatentAndFamily, batch: Batch, seed: Any) -> Array:
    return model.latent.draw_path(params.latent, batch, model.emissions(params), seed)


def filter_states(fit: Record, data: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    _required_chain(fit, "filter")
    dataset = read_data(fit, data, keywords)
    return dataset.restore(predictor_of(fit).map_possible(filtered, dataset), np.nan)


def sample_paths(fit: Record, data: Any, n: int, seed: int, keywords: Mapping[str, Any]) -> np.ndarray:
    _required_chain(fit, "sample_paths")
    dataset, seeds = read_data(fit, data, keywords), generator(seed).integers(2**32, size=whole_number("n", n, 1))
    paths = (predictor_of(fit).map_possible(drawn_path, dataset, np.uint32(each)) for each in seeds)
    return np.stack([dataset.restore(path, -1) for path in paths])


def forecast(fit: Record, data: Any, steps: int, keywords: Mapping[str, Any]) -> Forecast:
    chain, dataset = _required_chain(fit, "forecast"), read_data(fit, data, keywords)
    assert dataset.edges is not None
    last = predictor_of(fit).map_possible(filtered, dataset)[dataset.edges[1:] - 1]
    states = dataset.restore_groups(chain.ahead(fit.params.latent, last, whole_number("steps", steps, 1)), np.nan)
    grouped = any(keywords.get(name) is not None for name in ("groups", "lengths"))
    if len(states) == 1 and not grouped and dataset.origin.place.lengths is None:
        states = states[0]
    moments = None if is_conditional(fit) else latent_model_of(fit, "forecast").family.moments(fit.params.family, None)
    return Forecast(states, None if moments is None else states @ moments.means)


def stationary(fit: Record) -> np.ndarray:
    return _required_chain(fit, "stationary").stationary(fit.params.latent)
