"""Data sets like the one that was fitted: resampled, or simulated from the fit."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from latentkit.core.latent_model import History, LatentVariableModel, assigns_hard, with_classes
from latentkit.data.buffers import buffered
from latentkit.data.dataset import Dataset, RowSelection, spare_rows
from latentkit.results.predicting import predictive
from latentkit.results.record import Record, in_time, is_conditional
from latentkit.results.sampling import draw_stretch

Drawer = Callable[[np.random.Generator], Dataset]
LEAST_UNITS = 10
MOST_CELLS = 2**28  # the most cells to simulate, once weights are written out as repeats


def _unit_weights(data: Dataset) -> np.ndarray:
    return (data.weights if data.edges is None else data.weights[data.edges[:-1]]).astype(float)


def resampler(data: Dataset, survey: bool) -> Drawer:
    """A function that draws whole units with replacement. A weight counts as repeats, unless it is a survey weight."""
    weights = _unit_weights(data)
    count = len(weights) if survey else round(weights.sum())
    if count < LEAST_UNITS:
        raise ValueError(
            f"Resampling needs at least {LEAST_UNITS} rows, groups or sequences, got {count}. Use kind='parametric'."
        )
    alike = survey or (weights == 1).all()

    def draw(rng: np.random.Generator) -> Dataset:
        if alike:
            counts = np.bincount(rng.integers(count, size=count))
        else:
            counts = rng.multinomial(count, weights / weights.sum())
        units = np.flatnonzero(counts)
        drawn = data.of_units(units)
        factors = counts[units] * (weights[units] if survey else 1.0)
        return data.take(drawn._replace(weights=np.repeat(factors, data.lengths[units])))

    return draw


def simulator(fit: Record, data: Dataset) -> Drawer:
    """A function that simulates new values for the same covariates, sequences and missing cells.

    Rows that had labels are given the components that they were simulated from.
    """
    model, weights = fit.model, _unit_weights(data)
    if fit.survey:
        raise ValueError("Data with survey weights cannot be simulated. Resample instead.")
    if assigns_hard(model):
        raise ValueError(f"{fit.name} makes hard assignments, so it is no model to simulate from. Resample instead.")
    if (weights % 1).any() or data.total_weight * fit.n_columns > MOST_CELLS:
        raise ValueError("Simulating needs weights that are counts of a size that fits in memory. Resample instead.")
    has_inputs = data.conditions.covariates is not None or data.conditions.extras or data.edges is not None
    if has_inputs and not isinstance(model, LatentVariableModel):
        raise ValueError(f"{fit.name} cannot simulate rows for given covariates, extras or groups. Resample instead.")
    drawn = data.of_units(np.repeat(np.arange(len(weights)), weights.astype(int)))
    data = data.take(RowSelection(drawn.rows, np.ones(len(drawn.rows)), drawn.lengths))
    edges = data.edges if in_time(fit) and data.edges is not None else np.array([0, data.n])
    lags, given = data.conditions.lags, None
    if isinstance(model, LatentVariableModel) and is_conditional(fit):
        zeros = None if lags is None else np.zeros_like(data.condition_buffers.lags)
        given = predictive(
            fit, replace(data, condition_buffers=data.condition_buffers._replace(lags=zeros)), "bootstrap"
        )

    def sequence(rng: np.random.Generator, start: int, stop: int) -> tuple[np.ndarray, ...]:
        """Simulate one sequence: its values, its latent values and, for an autoregression, the lags of each step."""
        if lags is None or given is None:
            return draw_stretch(fit, rng, slice(start, stop), given, None)
        history = lags[start, ::-1]
        x, latent = draw_stretch(fit, rng, slice(start, stop), given, History(rows=history))
        earlier = len(history) + np.arange(len(x))[:, None] - np.arange(1, len(history) + 1)
        return x, latent, np.vstack([history, x])[earlier]

    def draw(rng: np.random.Generator) -> Dataset:
        parts = [sequence(rng, start, stop) for start, stop in itertools.pairwise(edges)]
        x, latent, *earlier = map(np.concatenate, zip(*parts, strict=True))
        buffers, known, d = data.condition_buffers, data.conditions.known, fit.n_columns
        if known is not None and (classes := with_classes(model)):
            labels = np.where((known >= 0) & (latent < classes.n_components), latent, -1)
            buffers = buffers._replace(known=data.row_buffer(labels, np.int32))
        if earlier:
            buffers = buffers._replace(lags=data.row_buffer(earlier[0], data.x.dtype))
        x = buffered(x.reshape(data.n, d), data.x.dtype, spare_rows(d, data.edges))
        return replace(data, x_buffer=x, condition_buffers=buffers)

    return draw
