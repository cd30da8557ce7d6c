"""New rows, drawn from a fit."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from latentkit._util.checks import whole_number
from latentkit._util.seeding import generator
from latentkit._util.threads import parallel_map, serial_blas
from latentkit.core.latent_model import History, LatentVariableModel, Predictive
from latentkit.data.buffers import edges_of
from latentkit.data.tables import is_table
from latentkit.execution.rows import Gathered
from latentkit.results.new_data import read_data, read_inputs
from latentkit.results.predicting import given_covariates, predictive
from latentkit.results.predictor import predictor_of
from latentkit.results.record import Record, in_time, inputs_of, is_conditional, schema_of
from latentkit.results.sequences import chain_of, filtered

STRETCH = 2**16  # the cells that one thread draws at a time, which the cache holds


def sample(
    fit: Record, n: int | Sequence[int] | None, seed: int, after: Any, keywords: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """`n` rows, or sequences of those lengths, and their latent values."""
    rng = generator(seed)
    if is_table(n):
        raise ValueError("The first argument of sample is the number of rows. Pass the table as covariates=.")
    lengths = [] if n is None else [whole_number("n", each, 0) for each in np.ravel(n).tolist() or [0]]
    given = None
    if is_conditional(fit) or keywords:
        inputs = read_inputs(fit, None, keywords, sum(lengths) or None)
        given, lengths = predictive(fit, inputs, "sample with covariates"), lengths or [inputs.n]
    if not lengths:
        raise ValueError("sample needs the number of rows, n.")
    history, edges = _history(fit, after), edges_of(np.array(lengths))
    if not in_time(fit) and (n_cells := edges[-1] * fit.n_columns) > STRETCH:
        edges = np.linspace(0, edges[-1], n_cells // STRETCH * 2 + 1).astype(int)
    stretches = [slice(start, stop) for start, stop in itertools.pairwise(edges.tolist())]
    if in_time(fit) or len(stretches) == 1:
        parts = [draw_stretch(fit, rng, rows, given, history) for rows in stretches]
        x, latent = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    else:
        out, jobs = Gathered(edges[-1]), list(zip(stretches, rng.spawn(len(stretches)), strict=True))
        with serial_blas:
            parallel_map(lambda job: out.write(job[0], draw_stretch(fit, job[1], job[0], given, history)), jobs)
        x, latent = out.arrays
    return schema_of(fit).decode(x), latent


def draw_stretch(
    fit: Record, rng: np.random.Generator, rows: slice, given: Predictive | None, history: History | None
) -> tuple[np.ndarray, np.ndarray]:
    """One sequence, or some independent rows. `given` is for all rows, of which these are a slice."""
    model, n = fit.model, int(rows.stop - rows.start)
    if (given is None and history is None) or not isinstance(model, LatentVariableModel):
        return model.sample(fit.params, rng, n)
    return model.sample(fit.params, rng, n, jax.tree.map(operator.itemgetter(rows), given), history)


def _history(fit: Record, after: Any) -> History | None:
    """Where the sequence `after` ends. It is data, or a dict of `data` and its keywords."""
    lags = inputs_of(fit).lags
    if after is None:
        if lags:
            raise ValueError("An autoregression needs earlier values to start from. Pass them as after=.")
        return None
    if not in_time(fit):
        raise ValueError(f"after needs an HMM or an autoregression, and this model is {fit.name}.")
    keywords = dict(after) if isinstance(after, dict) else {"data": after}
    if "data" not in keywords:
        raise TypeError("As a dict, after holds 'data' and its keywords.")
    dataset = read_data(fit, keywords.pop("data"), keywords)
    if len(dataset.lengths) != 1:
        raise ValueError(f"after must be one sequence of at least {lags + 1} steps.")
    rows = np.vstack([dataset.conditions.lags[-1, ::-1], dataset.x[-1:]]) if lags else None
    if (chain := chain_of(fit.model)) is None:
        return History(None, rows)
    transitions = predictor_of(fit).map(given_covariates, dataset, by_row=True)
    last = predictor_of(fit).map_possible(filtered, dataset)[-1:]
    return History(
        chain.ahead(fit.params.latent, last, 1)[0, 0] if transitions is None else last[0] @ transitions[-1], rows
    )
