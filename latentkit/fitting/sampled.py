"""Fits that begin on a sample of the rows: those of a stream, and those by online EM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from latentkit._util.seeding import generator
from latentkit.core.description import restriction_broken
from latentkit.data.dataset import Dataset, concatenated
from latentkit.engine import loop
from latentkit.engine.online import OnlineEM, OnlineState, online_pass
from latentkit.engine.problem import Problem, Start
from latentkit.engine.run import EMRun
from latentkit.engine.search import Found, Search, SearchReport
from latentkit.fitting.options import Options


class Preparation(Protocol):
    """What these fits need of a `Fitter`."""

    options: Options
    problem: Problem  # on the rows in memory
    whole: Problem  # on all rows
    start: Start
    tol: float
    online: bool


ShowProgress = Callable[[str], None]
SAMPLE_TOL = 0.1  # the gain that may remain on a sample, with each of its rows counted once
SAMPLE_PASSES = 1000  # the most passes in a run on a sample
ONLINE_SAMPLE = 2**16  # the target number of rows in the sample of data in memory
ONLINE_GAIN = 1e-3  # the default `tol` of online EM, per row


def from_sample(
    fitter: Preparation, problem: Problem, quick: bool, progress: ShowProgress
) -> tuple[np.ndarray, SearchReport | None]:
    """Search on the problem's rows. For a stream, also search the rows that the result fits worst."""
    options, whole, data = fitter.options, fitter.whole, problem.data
    single = options.n_starts == 1
    tol = max(fitter.tol, SAMPLE_TOL * data.total_weight / data.n)

    def finish(run: EMRun, until: int | None) -> EMRun:
        if single and not fitter.online:
            return run.advance(0, tol)
        return run.advance(until or SAMPLE_PASSES, tol)

    def search(problem: Problem) -> Search:
        return Search(problem, options.seed, SAMPLE_PASSES, progress)

    first = search(problem)
    run, report, _ = first.run(options.n_starts, options.named_start, quick, finish)
    stream = whole.stream
    if stream and stream.share < 1 and not (single or fitter.online) and first.classes and first.strategy.exchangeable:
        progress("looking for groups that the sample missed")
        worst = whole.score(run.x, first.tail(run.x, stream.counts.n_rows)[1]).data
        if worst and worst.n:
            second = search(problem.on(concatenated([data, worst])))
            if second.drawn is not None:
                run = finish(EMRun(second.problem, Start(run.x)), 3)
                run = finish(second.rescue(run, finish)[0], None)
    return run.x, report


def online(fitter: Preparation, quick: bool, progress: ShowProgress) -> Found:
    """Fit by passes of online EM.

    It stops when the parameters at the end of a pass fit the rows little better than those during the pass did, or than
    those at the end of an earlier pass.
    """
    options, problem, whole = fitter.options, fitter.problem, fitter.whole
    algorithm, total = options.algorithm, problem.data.total_weight
    assert isinstance(algorithm, OnlineEM)
    if options.checkpoint is not None or not (options.searches or options.given_estimates):
        raise ValueError("OnlineEM takes no checkpoint, and no labels as init.")
    if whole.stream:
        chunk_samples, chunks = whole.stream.chunk_samples, whole.stream
    else:
        chunk_samples, chunks = _sampled_chunks(problem.data, algorithm.batch_size, options.seed)
        problem = problem.on(concatenated(chunk_samples))
    x, report = from_sample(fitter, problem, quick, progress) if options.searches else (fitter.start.x, None)
    if fitter.start.needs_a_step and not options.searches:
        x = EMRun(problem, fitter.start).advance(0, 0).x
    state = OnlineState.at(problem, x)
    run = EMRun(whole, Start(x))
    tol = ONLINE_GAIN * total if options.tol is None else options.tol
    history, converged = [], False
    while not converged and len(history) < options.max_passes:
        report_progress = partial(progress, f"pass {len(history) + 1}, online")
        state, online_objective = online_pass(state, chunks, chunk_samples, algorithm.batch_size, report_progress)
        run = EMRun(whole, _valid_start(problem, state.x)).advance(0, 0)
        converged = tol > 0 and run.objective < max([online_objective + problem.log_prior(state.x), *history]) + tol
        history.append(run.objective)
    run.advance(0, 0)
    run.convergence = run.convergence._replace(
        status=loop.CONVERGED if converged else run.convergence.status, passes=len(history)
    )
    run.history = [np.array(history)] if history else run.history
    return Found(run, report)


def _valid_start(problem: Problem, x: np.ndarray) -> Start:
    """A start at `x`. A sum of steps may break a nonlinear constraint, and then the start takes one exact step more."""
    model, params = problem.model, problem.params(x)
    estimates = model.estimates(params)
    return Start(
        problem.layout.ravel(model.from_estimates(estimates, params), np),
        outside=bool(restriction_broken(model, estimates)),
    )


@dataclass
class _Stretches:
    data: Dataset
    units: list[np.ndarray]

    def __iter__(self) -> Iterator[Dataset]:
        return (self.data.take(self.data.of_units(each)) for each in self.units)


def _sampled_chunks(data: Dataset, size: int, seed: int) -> tuple[list[Dataset], _Stretches]:
    """Cut data in memory into stretches of whole units. Return a sample of each stretch, and the stretches."""
    n_units, rng = len(data.lengths), generator(seed, 4)
    units = np.array_split(np.arange(n_units), int(np.clip(data.n // size, 1, n_units)))
    share = min(1.0, max(ONLINE_SAMPLE / data.n, 32 / n_units))
    chosen = (each[rng.random(len(each)) < share] for each in units)
    chunk_samples = [data.take(data.of_units(each)).trimmed() for each in chosen]
    factor = data.total_weight / sum(each.total_weight for each in chunk_samples)
    return [each.reweighted(factor).trimmed() for each in chunk_samples], _Stretches(data, units)
