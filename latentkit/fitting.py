"""`fit` and `steps`: from a model and data to a `Fit`."""

import warnings
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from latentkit.data.dataset import Dataset
from latentkit.engine.contract import Collapse, Discrete, Model
from latentkit.engine.loop import Status
from latentkit.engine.problem import Problem, Run, capacity_for
from latentkit.engine.search import Effort, Search, SearchReport
from latentkit.given import given_start, names_estimates
from latentkit.options import Keywords, Options
from latentkit.progress import Progress
from latentkit.result import Fit


class FitWarning(UserWarning):
    """A fit did not converge to a sound optimum."""


def fit(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Fit:
    """Fit `model` to `data`, an array or a table, by maximum likelihood.

    Args:
        columns: the columns to model. By default, all but one named by `weights`.
        weights: a weight a row, or the name of a column. Weight 2 equals a repeated row.
        init: a label a row, a dict of estimates or an earlier fit (then there is no search), or a kind of start.
        n_starts: the starts to race. By default it suits the data's size; 1 means one start and no moves.
        algorithm: `Squarem()` by default, or `EM()`.
        max_passes: the most M-steps in a run (10,000).
        tol: stop when the log-likelihood is estimated to be this near its limit; 0 never stops early.
        seed: the same seed on the same machine gives the same bits (0).
        dtype: "float64" or "float32".
        progress: show a progress bar. By default, only on long work in a terminal or a notebook.
    """
    options = Options.of(keywords)
    check_model(model)
    with Progress(options.progress) as progress:
        result = Fitter(model, options.dataset(data), options).fit(progress=progress)
    warn_unless_converged(result)
    return result


def steps(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Iterator[Fit]:
    """Like `fit`, but yield the fit at the start and after each pass. A search runs first and supplies the start."""
    options = Options.of(keywords)
    check_model(model)
    return Fitter(model, options.dataset(data), options).steps()


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"Expected a model, such as lk.GaussianMixture(3), before the data; got {type(model)}.")


def warn_unless_converged(result: Fit) -> None:
    if not result.converged:
        warnings.warn(f"{result.name}: {result.message}", FitWarning, stacklevel=3)


class Fitter:
    """One model on checked data. In a sweep, `largest` is the most components, and the models share programs."""

    def __init__(self, model: Model, data: Dataset, options: Options, largest: int | None = None) -> None:
        self.model, self.options, self.tol = model, options, options.tolerance(data)
        capacity = None if names_estimates(options.init) else capacity_for(model, data, largest)
        self.problem = Problem(model, options.algorithm, data, capacity, shared=bool(largest and capacity))

    def _runs(self, effort: Effort | None, progress: Progress | None) -> tuple[list[Run], SearchReport | None]:
        options = self.options
        if not options.searches:
            return [Run(self.problem, given_start(self.problem, options.init))], None
        return Search(self.problem, options.seed, options.max_passes, progress).run(
            options.n_starts, options.init, effort
        )

    def fit(self, effort: Effort | None = None, progress: Progress | None = None) -> Fit:
        run, report = self._finished(effort, progress)
        return self._result(run, report)

    def _finished(self, effort: Effort | None, progress: Progress | None) -> tuple[Run, SearchReport | None]:
        """The first of the search's runs that ends sound, or else the best."""

        def show(run: Run) -> None:
            if progress is not None:
                progress(f"pass {run.passes}, objective {run.objective:,.3f}")

        runs, report = self._runs(effort, progress)
        for run in runs:
            run.advance(self.options.max_passes, self.tol, show)
            if len(runs) == 1 or (not run.failed and self.problem.collapse(run.x) is None):
                return run, report
        return runs[0], report

    def steps(self) -> Iterator[Fit]:
        runs, report = self._runs(None, None)
        run = Run(self.problem, runs[0].start).advance(0, self.tol)
        while True:
            result = self._result(run, report)
            if run.status != Status.MAX_PASSES or run.passes >= self.options.max_passes:
                break
            yield result
            run.advance(run.passes + 1, self.tol)
        warn_unless_converged(result)
        yield result

    def _result(self, run: Run, report: SearchReport | None) -> Fit:
        problem, data, model = self.problem, self.problem.data, self.problem.model
        if not np.isfinite(run.objective):
            raise ValueError(
                f"The objective of {type(model).__name__} is not finite at its start. Check that init suits the "
                "data and, for your own model, that init and e_step give finite values."
            )
        params, log_likelihood, hard_log_likelihood = problem.params(run.x), run.objective, None
        if isinstance(model, Discrete):
            log_likelihood, hard_log_likelihood, *_ = problem.score(run.x)
            if self.options.searches:
                params = model.take(params, model.order(params))
        collapse = model.collapse(params, data.n_effective, data.summary)
        status = run.status if collapse is None else Status.COLLAPSED
        estimates, history = model.estimates(params), np.concatenate(run.history)
        return Fit(
            model=self.model,
            params=model.from_estimates(estimates, params),  # as `load` builds them, so both predict the same bits
            estimates=estimates,
            n_columns=data.x.shape[1],
            columns=data.columns,
            dtype=data.x.dtype.name,
            log_likelihood=log_likelihood,
            hard_log_likelihood=hard_log_likelihood,
            objective=run.objective,
            n_obs=int(data.total_weight) if data.total_weight.is_integer() else data.total_weight,
            n_empty=data.n_empty,
            status=status,
            message=_explain(status, run, collapse),
            n_passes=run.passes,
            history=history[np.isfinite(history)],
            search=report,
        )


def _explain(status: Status, run: Run, collapse: Collapse | None) -> str:
    """The cause of an outcome, and a remedy."""
    if collapse is not None:
        return (
            f"collapsed: component {collapse.component} {collapse.cause}, so the likelihood is not to be trusted. "
            "Use fewer components, a more constrained model or other columns."
        )
    return {
        Status.CONVERGED: f"converged in {run.passes} passes.",
        Status.MAX_PASSES: f"stopped at max_passes={run.passes}, before convergence was established. "
        "Raise max_passes, or go on from here with init=fit.",
        Status.DECREASED: f"the objective decreased at pass {run.passes}, so the fit before it is returned. "
        "Try dtype='float64'; for your own model, check that m_step maximises what e_step sums.",
        Status.NON_FINITE: f"the objective was not finite at pass {run.passes}, so the fit before it is returned. "
        "Use fewer components; for your own model, look for a division by zero or the log of zero in m_step.",
    }[status]
