"""`Fit.update`: one step of online EM on new rows."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from latentkit._util.threads import serial_blas
from latentkit.core.records import Units
from latentkit.data.dataset import Dataset
from latentkit.data.summary import SAMPLE
from latentkit.data.tables import is_table
from latentkit.engine.algorithms import EM
from latentkit.engine.loop import Status
from latentkit.engine.online import Memory, labels_of, thinned, with_batch
from latentkit.engine.problem import Problem
from latentkit.fitting.options import Options
from latentkit.results.new_data import read_data
from latentkit.results.record import Record, Resumable, fixed_and_prior, in_time, internal, is_conditional, schema_of
from latentkit.results.sampling import sample
from latentkit.streams.pieces import assembled, by_row, naming
from latentkit.streams.readers import BATCH_KEYS, of_function

R = TypeVar("R", bound=Record)
FIRST_ROWS = 2**16  # the first fit to an iterator takes batches until it has this many rows
SIMULATED = 2**22  # the target number of cells when anchors are simulated from a fit


@serial_blas
def updated(fit: R, data: Any, step: float | None, keywords: Mapping[str, Any]) -> R:
    if step is not None and not (isinstance(step, numbers.Real) and 0 < float(step) <= 1):
        raise ValueError(
            f"step must be above 0 and at most 1, or None for the batch's share of all rows; got {step!r}."
        )
    if fit.survey:
        raise ValueError("A fit with survey weights cannot be updated, since their scale depends on all rows.")
    if fit.n_obs is None:
        raise ValueError("A model made from estimates has no past to weigh new rows against. Use lk.fit(init=...).")
    if hasattr(data, "shape") and not len(data):
        return fit
    if fit.weights and is_table(data):
        keywords = {"weights": fit.weights, **keywords}
    batch = read_data(fit, data, keywords, weighted=True)
    n_groups = batch.counts.n_groups
    batch = batch.ungrouped if fit.model.units is Units.ROWS else batch
    if not batch.total_weight:
        return fit
    rng = np.random.default_rng([1, int(fit.n_obs) % 2**63])
    memory, order = internal(fit).resumable or _simulated_state(fit, rng)
    if fit.n_passes and memory.anchors.data.n < memory.weight / 2 and _misses_a_component(memory):
        anchors = thinned(memory.anchors.on(_simulated(fit)), memory.x, rng)
        memory = memory._replace(anchors=memory.anchors.on(anchors))
    share = batch.total_weight / (memory.weight + batch.total_weight) if step is None else float(step)
    memory = with_batch(memory, batch, share, rng)
    model, params = memory.anchors.model, memory.anchors.params(memory.x)
    if classes := memory.anchors.classes:
        params = classes.take(params, order)
    estimates = model.estimates(params)
    collapse = model.collapse(params, np.asarray(memory.weight), memory.anchors.summary)
    return replace(
        fit,
        params=fit.model.from_estimates(estimates, params),
        estimates=estimates,
        log_likelihood=None,
        hard_log_likelihood=None,
        objective=None,
        diagnostics={},
        n_obs=int(memory.weight) if float(memory.weight).is_integer() else memory.weight,
        n_missing=fit.n_missing + batch.n_missing,
        n_groups=fit.n_groups + n_groups if fit.n_groups else None,
        status=Status.COLLAPSED if collapse else Status.MAX_PASSES,
        message=f"collapsed: component {collapse.component} {collapse.cause}." if collapse else "updated online.",
        history=np.empty(0),
        n_passes=0,
        search=None,
        _internal=internal(fit)._replace(resumable=Resumable(memory, order)),
    )


def once_through(begin: Callable[[Any, dict[str, Any]], R], batches: Iterator[Any], options: Options) -> R:
    """Online EM on batches that come only once: a fit to the first ones, and then an update for each of the others."""
    keywords = {name: value for name in ("columns", *BATCH_KEYS[1:]) if (value := getattr(options, name)) is not None}
    if options.lengths is not None or any(by_row(each) for name, each in keywords.items() if name != "columns"):
        raise ValueError("With an iterator, keywords can only name columns. Or yield dicts that hold their values.")
    if options.checkpoint is not None or options.survey_weights is not None:
        raise ValueError("An iterator takes no checkpoint and no survey_weights.")
    pieces = (piece for piece in of_function(lambda: batches) if len(piece.data))
    first = []
    for piece in pieces:
        first.append(piece)
        if sum(len(each.data) for each in first) >= FIRST_ROWS:
            break
    if not first:
        raise ValueError("The data is empty.")
    start = assembled([(i, 0, len(piece.data)) for i, piece in enumerate(first)], *first)
    fit = begin(start.data, start.keywords | {"algorithm": None, "max_passes": None})
    for piece in pieces:
        with naming(piece.name):
            fit = updated(fit, piece.data, None, keywords | piece.keywords)
    return fit


def _misses_a_component(memory: Memory) -> bool:
    """Whether the anchors, which are a plain sample at first, have very few rows of some component."""
    problem, labels = memory.anchors, labels_of(memory.anchors, memory.x)
    least = min(3 * problem.data.schema.n_columns + 16, problem.data.n / problem.n_components / 8)
    return (
        labels is not None
        and problem.data.n >= SAMPLE
        and np.bincount(labels, minlength=problem.n_components).min() < least
    )


def _simulated(fit: Record) -> Dataset:
    if is_conditional(fit):
        raise ValueError(
            "This regression was loaded, or has a very small component, so nothing can stand for its past rows. Use "
            "lk.fit(init=...)."
        )
    n = int(np.clip(SIMULATED // fit.n_columns, 2**14, 2**20))
    lengths = [256] * (n // 256) if in_time(fit) else None
    x = sample(fit, lengths or n, 0, None, {})[0]
    return read_data(fit, x, {"lengths": lengths}).reweighted((fit.n_obs or 1) / n)


def _simulated_state(fit: Record, rng: np.random.Generator) -> Resumable:
    """The online state for a loaded fit. It has none of its rows, so its anchors are simulated from it."""
    problem = Problem(fit.model, EM(), _simulated(fit), None, False, schema=schema_of(fit), **fixed_and_prior(fit))
    x = problem.layout.ravel(problem.model.from_estimates(fit.estimates, problem.params(problem.base_x)), np)
    problem.begin_at(x)
    memory = Memory(problem.detached(thinned(problem, x, rng)), x, fit.n_obs or 1)
    return Resumable(memory, np.arange(problem.n_components))
