"""`fit` and `steps`: from a model and data to a `Fit`."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Unpack, cast

import numpy as np

from latentkit import sampled
from latentkit.checkpoint import Checkpoint, fingerprint
from latentkit.data.alignment import by_name
from latentkit.data.dataset import Dataset
from latentkit.engine.algorithms import Squarem
from latentkit.engine.contract import Collapse, Discrete, Model, Units, possible
from latentkit.engine.loop import Status
from latentkit.engine.online import Memory, OnlineEM
from latentkit.engine.problem import Problem, Start, capacity_for
from latentkit.engine.run import Run
from latentkit.engine.search import Found, Search
from latentkit.given import given_start
from latentkit.options import Keywords, Options
from latentkit.progress import Progress
from latentkit.reading import refuse_unsuitable
from latentkit.result import Fit, Past, described
from latentkit.streams.problem import StreamProblem, condensed
from latentkit.streams.stream import Stream
from latentkit.threads import serial_blas


class FitWarning(UserWarning):
    """A fit did not converge to a sound optimum."""


def fit(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Fit:
    """Fit `model` to `data`, an array or a table, by maximum likelihood. NaN is a missing cell.

    A path, a memory map over 512 MB, a function that yields batches or a Dask collection is read anew in every pass.

    Args:
        columns: the columns to model. By default, all but those that other keywords name.
        covariates: what the data is conditioned on: an array, a table or names of columns.
        extras: a dict of other values a row, or of names of columns, such as "trials" or "offset".
        groups: an id a row, or the name of a column, that tells sequences or subjects apart.
        lengths: the same by the number of rows in each. Or pass `data` as a list of arrays or tables.
        weights: a weight a row or a group, or the name of a column. Weight 2 equals a repeat.
        survey_weights: weights that correct for sampling. They are rescaled to the rows, and errors are sandwiches.
        labels: known components, as numbers from 0 or as names, with -1 or a missing value for unknown.
        fixed: a dict of estimates to hold, with NaN for entries that stay free.
        prior: True, or a `Prior`, for the posterior mode under conjugate priors that are scaled to the data.
        init: a label a row, a dict of estimates or an earlier fit (then there is no search), or a kind of start.
        n_starts: the starts to race. By default it suits the data's size; 1 means one start and no moves.
        algorithm: `Squarem()` by default, or `EM()`.
        max_passes: the most M-steps in a run (10,000).
        tol: stop when the log-likelihood is estimated to be this near its limit; 0 never stops early.
        seed: the same seed on the same machine gives the same bits (0).
        dtype: "float64" or "float32".
        keep_codes: take far, repeated values such as -99 for real ones. By default they are an error.
        checkpoint: a file in which to keep the fit's progress. The same call resumes from it.
        progress: show a progress bar. By default, only on long work in a terminal or a notebook.
    """
    require_model(model)
    options = Options.of(keywords, [model])
    if isinstance(data, Iterator) and isinstance(options.algorithm, OnlineEM):
        from latentkit.updating import once_through

        return once_through(lambda first, given: fit(model, first, **cast(Any, {**keywords, **given})), data, options)
    with Progress(options.progress) as progress:
        result = Fitter(model, options.datasets([model], data)[0], options).fit(tell=progress)
    warn_unless_converged(result)
    return result


def steps(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Iterator[Fit]:
    """Like `fit`, but yield the fit at the start and after each pass. A search runs first and supplies the start."""
    require_model(model)
    options = Options.of(keywords, [model])
    return Fitter(model, options.datasets([model], data)[0], options).steps()


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"Expected a model, such as lk.GaussianMixture(3), before the data; got {type(model)}. "
            "A family or a distribution goes inside one: lk.Mixture(family, 3)."
        )


def warn_unless_converged(result: Fit, stacklevel: int = 3) -> None:
    if not result.converged:
        warnings.warn(f"{result.name}: {result.message}", FitWarning, stacklevel=stacklevel)


def _rows_to_fit(model: Model, data: Dataset, movable: bool, condense: bool) -> tuple[Dataset, Stream | None]:
    """The rows in memory, and the stream that they are a sample of, if any. Labels as a start tie rows to places."""
    stream = getattr(data, "stream", None)
    if model.units is not Units.ROWS:
        return data, stream
    data = data.ungrouped
    if stream is not None:
        if not movable or (small := condensed(model, data, stream)) is None:
            return data, stream
        data = small
    return (model.condense(data) if condense and movable else data).by_pattern, None


class Fitter:
    """One model on checked data. In a sweep, `largest` is the most components, and the models share programs."""

    @serial_blas
    def __init__(
        self, model: Model, data: Dataset, options: Options, largest: int | None = None, condense: bool = True
    ) -> None:
        self.model, self.data, self.options = model.bind(data.schema), data, options
        refuse_unsuitable(self.model, data, data.schema)
        self.tol, init = options.tolerance(model, data), options.init
        self.online = isinstance(options.algorithm, OnlineEM)
        data, stream = _rows_to_fit(model, data, options.searches or options.given_estimates, condense)
        exact_size = options.given_estimates or options.fixed or stream or self.online
        capacity = None if exact_size else capacity_for(self.model, data, largest)
        fixed = options.fixed and by_name(options.fixed, data.schema)
        prior = options.prior and replace(options.prior, **by_name(vars(options.prior), data.schema))
        algorithm = Squarem() if self.online else options.algorithm
        self.problem = Problem(self.model, algorithm, data, capacity, bool(largest and capacity), fixed, prior)
        if stream and self.model.n_parts > 1 and not (options.searches or options.given_estimates):
            raise ValueError("A mixture within each component cannot start from labels on data that is not in memory.")
        self.start = Start(self.problem.blank) if isinstance(init, str | None) else given_start(self.problem, init)
        if options.given_estimates:
            self.problem.begin_at(self.start.x)
        self.whole = self.problem if stream is None else StreamProblem(self.problem, stream)
        self.checkpoint = None if options.checkpoint is None else Checkpoint(options.checkpoint, self._mark(stream))

    def _mark(self, stream: Any) -> str:
        options, data = self.options, self.data
        rows = stream.marks if stream else [data.x, data.weights, data.conditions, data.edges]
        settings = options.n_starts, options.seed, self.tol, options.kind, options.max_passes
        return fingerprint(rows, repr(self.model), repr(options.algorithm), self.problem.setup, self.start, settings)

    @serial_blas
    def fit(self, quick: bool = False, tell: Callable[[str], None] = lambda _: None) -> Fit:
        return self._result(self._find(quick, tell))

    def _find(self, quick: bool, tell: Callable[[str], None]) -> Found:
        options = self.options

        def show(run: Run) -> None:
            tell(f"pass {run.passes}, objective {run.objective:,.3f}")

        def finish(run: Run, until: int | None) -> Run:
            until = min(until or options.max_passes, options.max_passes)
            return (self.checkpoint.advance if self.checkpoint else Run.advance)(run, until, self.tol, show)

        if self.online:
            return sampled.online(self, quick, tell)
        if not options.searches:
            return Found(finish(self._given(), None))
        if isinstance(self.whole, StreamProblem):
            x, report = sampled.from_sample(self, self.problem, quick, tell)
            return Found(finish(Run(self.whole, Start(x)), None), report)
        return Search(self.problem, options.seed, options.max_passes, tell).run(
            options.n_starts, options.kind, quick, finish
        )

    def _given(self) -> Run:
        return Run(self.whole, self.start._replace(seed=self.options.seed))

    def steps(self) -> Iterator[Fit]:
        """Which run wins a search is known only at its end, so that run is played again."""
        if self.online:
            raise ValueError("steps does not support OnlineEM. Step through batches with fit.update.")
        with serial_blas:
            found = self._find(False, lambda _: None) if self.options.searches else Found(self._given())
            run = Run(self.whole, found.run.start).advance(0, self.tol)
        while run.status == Status.MAX_PASSES and run.passes < self.options.max_passes:
            yield self._result(Found(run, found.report))
            with serial_blas:  # not while the caller has its turn
                run.advance(run.passes + 1, self.tol)
        result = self._result(Found(run, found.report))
        warn_unless_converged(result)
        yield result

    def _order(self, usual: np.ndarray) -> np.ndarray:
        """Components that labels or held values name keep their numbers, and the others fill the places between."""
        order, known = np.arange(len(usual)), self.data.conditions.known
        named = np.isin(order, () if known is None else np.unique(known))
        for name, values in self.problem.fixed.items():
            if values.shape[:1] == order.shape:
                held = ~np.isnan(values).reshape(len(order), -1)
                named |= held.any() if name in ("transitions", "gate") else held.any(axis=1)
        order[~named] = usual[~named[usual]]
        return order

    def _blame(self) -> str:
        problem = self.problem
        if isinstance(problem.model, Discrete):
            lost = ~possible(problem.joint(problem.template)).any(axis=1)
            if lost.any() and not lost.all():
                row, data = int(lost.argmax()), problem.data
                return f"No component can give {data.place(row)} ({data.shown(row)}). Correct it, or leave it out."
        return (
            "Check that every row is possible under the model, and under init, fixed and labels; and for your own "
            "model, that init and e_step give finite values."
        )

    def _result(self, found: Found) -> Fit:
        run, report, score = found
        problem, data, model, census = self.whole, self.data, self.problem.model, self.data.census
        if not (np.isfinite(run.objective) and possible(run.objective)):
            raise ValueError(f"The objective of {type(model).__name__} is not finite at its start. {self._blame()}")
        params, log_likelihood, hard_log_likelihood = problem.params(run.x), run.objective, None
        order = np.arange(problem.n_components)
        if not isinstance(model, Discrete):
            log_likelihood -= problem.log_prior(run.x)
        else:
            log_likelihood, hard_log_likelihood, *_ = score or problem.score(run.x)
            if self.options.searches:
                params = model.take(params, order := self._order(model.order(params)))
        collapse = model.collapse(params, data.n_effective, problem.summary)
        status = run.status if collapse is None else Status.COLLAPSED
        estimates, history = model.estimates(params), np.concatenate(run.history)
        return Fit(
            model=self.model,
            params=self.model.from_estimates(estimates, params),  # as `load` builds them, for the same bits
            estimates=estimates,
            **described(data.schema),
            picked=data.origin.picked,
            marks=data.origin.marks,
            groups=None if model.units is Units.ROWS and not model.lags else data.origin.column,
            extras=dict(zip(data.schema.extras, data.origin.extras, strict=True)),
            n_params=model.n_params(params),
            diagnostics=model.diagnostics(params, problem.data if problem is self.problem else None, log_likelihood),
            dtype=data.x.dtype.name,
            log_likelihood=log_likelihood,
            hard_log_likelihood=hard_log_likelihood,
            objective=run.objective,
            n_obs=int(census.total_weight) if census.total_weight.is_integer() else census.total_weight,
            n_groups=census.n_groups or None,
            n_missing=census.n_missing,
            n_labelled=census.n_labelled,
            fixed={name: np.flatnonzero(~np.isnan(values)).tolist() for name, values in problem.fixed.items()},
            prior=problem.prior and problem.prior.record(),
            weights=data.origin.weights,
            survey=self.options.survey_weights is not None,
            n_empty=census.n_empty,
            status=status,
            message=" ".join(filter(None, [_explain(status, run, collapse), model.remark(params), _on_labels(data)])),
            n_passes=run.passes,
            history=history[np.isfinite(history)],
            search=report,
            glimpse=data.glimpse(model.units is Units.SEQUENCES or model.lags > 0),
            past=Past(Memory(problem.forgetting(problem.data.anchors), run.x, census.total_weight), order),
        )


def _on_labels(data: Dataset) -> str | None:
    known = data.conditions.known
    unused = known is not None and known.max() > 0 and not (known == 0).any()
    return "No row has the label 0: labels number the components from 0." if unused else None


def _explain(status: Status, run: Run, collapse: Collapse | None) -> str:
    """The cause of an outcome, and a remedy."""
    if collapse is not None:
        return (
            f"collapsed: component {collapse.component} {collapse.cause}, so the likelihood is not to be trusted. "
            "Look for outliers and ties there, or use fewer components, a more constrained model or another start."
        )
    return {
        Status.CONVERGED: f"converged in {run.passes} pass{'es' * (run.passes != 1)}.",
        Status.MAX_PASSES: f"stopped at max_passes={run.passes}, before convergence was established. "
        "Raise max_passes, or go on from here with init=fit.",
        Status.DECREASED: f"the objective decreased at pass {run.passes}, so the fit before it is returned. "
        "Try dtype='float64'; for your own model, check that m_step maximises what e_step sums.",
        Status.NON_FINITE: f"the objective was not finite at pass {run.passes}, so the fit before it is returned. "
        "Use fewer components; for your own model, look for a division by zero or the log of zero in m_step.",
    }[status]
