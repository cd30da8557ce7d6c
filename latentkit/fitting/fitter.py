"""Fitting one model to checked data, from a search or a given start, and recording the result."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from latentkit._util.threads import serial_blas
from latentkit.core.description import described
from latentkit.core.model import Model
from latentkit.core.module import title
from latentkit.core.numerics import possible
from latentkit.core.parameters import Over, Role
from latentkit.core.records import Collapse, Context, Evidence, Units
from latentkit.data.alignment import by_name
from latentkit.data.dataset import Dataset
from latentkit.engine.algorithms import Squarem
from latentkit.engine.checkpoint import Checkpoint, fingerprint
from latentkit.engine.loop import Status
from latentkit.engine.online import Memory, OnlineEM
from latentkit.engine.problem import Problem, Start, capacity_for
from latentkit.engine.run import EMRun
from latentkit.engine.search import Found, Search
from latentkit.fitting import sampled
from latentkit.fitting.given import given_start
from latentkit.fitting.options import Options
from latentkit.reading.rows import refuse_unsuitable
from latentkit.results.record import Internal, Record, Resumable, schema_fields
from latentkit.streams.compressing import compressed
from latentkit.streams.stream import Stream, stream_of


class FitWarning(UserWarning):
    """The warning that a fit did not converge to a sound optimum, or that many bootstrap draws failed.

    The result is still returned. For a fit, `fit.status` says how it ended, and `fit.message` gives the cause and a
    remedy. To raise an error instead, use `warnings.simplefilter("error", lk.FitWarning)`.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=lk.FitWarning):
        ...     fit = lk.fit(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11], max_passes=1, tol=0)
        >>> fit.converged
        False
    """


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"Expected a model, such as lk.GaussianMixture(3), before the data; got {type(model)}. "
            "A family or a distribution goes inside one: lk.Mixture(family, 3)."
        )


def warn_unless_converged(result: Record, stacklevel: int = 3) -> None:
    if not result.converged:
        warnings.warn(f"{result.name}: {result.message}", FitWarning, stacklevel=stacklevel)


def _rows_to_fit(model: Model, data: Dataset, movable: bool, compress: bool) -> tuple[Dataset, Stream | None]:
    """The rows in memory, and the stream that they are a sample of, if there is one.

    `movable` says whether rows may be merged. It is false when the start is one label per row.
    """
    stream = stream_of(data)
    if model.units is not Units.ROWS:
        return data, stream
    data = data.ungrouped
    if stream is not None:
        if not movable or (small := compressed(model, data, stream)) is None:
            return data, stream
        data = small
    if compress and movable:
        data = model.hints().compress(data)
    return data.by_pattern, None


class Fitter:
    """Fits one model to checked data. In a sweep, `largest` is the most components, and the models share programs."""

    @serial_blas
    def __init__(
        self, model: Model, data: Dataset, options: Options, largest: int | None = None, compress: bool = True
    ) -> None:
        self.model = model.prepare(Context(data.schema))
        self.data, self.options = data, options
        refuse_unsuitable(self.model, data, data.schema)
        self.tol = options.tolerance(model, data)
        init = options.init
        self.online = isinstance(options.algorithm, OnlineEM)
        data, stream = _rows_to_fit(model, data, options.searches or options.given_estimates, compress)
        exact_size = options.given_estimates or options.fixed or stream or self.online
        capacity = None if exact_size else capacity_for(self.model, data, largest)
        fixed = by_name(options.fixed, data.schema) if options.fixed else None
        prior = replace(options.prior, **by_name(vars(options.prior), data.schema)) if options.prior else None
        algorithm = Squarem() if self.online else options.algorithm
        self.problem = Problem(self.model, algorithm, data, capacity, bool(largest and capacity), fixed, prior)
        if stream and self.problem.hints.n_subcomponents > 1 and not (options.searches or options.given_estimates):
            raise ValueError("A mixture within each component cannot start from labels on data that is not in memory.")
        self.start = Start(self.problem.base_x) if isinstance(init, str | None) else given_start(self.problem, init)
        if options.given_estimates:
            self.problem.begin_at(self.start.x)
        self.whole = self.problem if stream is None else self.problem.over(stream)
        self.checkpoint: Checkpoint | None = None
        if options.checkpoint is not None:
            self.checkpoint = Checkpoint(options.checkpoint, self._fingerprint(stream))

    def _fingerprint(self, stream: Stream | None) -> str:
        options, data = self.options, self.data
        rows = stream.checksums if stream else [data.x, data.weights, data.conditions, data.edges]
        start_name = options.init if options.named_start else None
        settings = options.n_starts, options.seed, self.tol, start_name, options.max_passes
        return fingerprint(rows, repr(self.model), repr(options.algorithm), self.problem.setup, self.start, settings)

    @serial_blas
    def fit(self, quick: bool = False, progress: Callable[[str], None] = lambda _: None) -> Record:
        return self._result(self._find(quick, progress))

    def _find(self, quick: bool, progress: Callable[[str], None]) -> Found:
        options = self.options

        def show(run: EMRun) -> None:
            progress(f"pass {run.passes}, objective {run.objective:,.3f}")

        def finish(run: EMRun, until: int | None) -> EMRun:
            until = min(until or options.max_passes, options.max_passes)
            if self.checkpoint:
                return self.checkpoint.advance(run, until, self.tol, show)
            return run.advance(until, self.tol, show)

        if self.online:
            return sampled.online(self, quick, progress)
        if not options.searches:
            return Found(finish(self._given(), None))
        if self.whole.stream:
            x, report = sampled.from_sample(self, self.problem, quick, progress)
            return Found(finish(EMRun(self.whole, Start(x)), None), report)
        search = Search(self.problem, options.seed, options.max_passes, progress)
        return search.run(options.n_starts, options.named_start, quick, finish)

    def _given(self) -> EMRun:
        return EMRun(self.whole, self.start._replace(seed=self.options.seed))

    def steps(self) -> Iterator[Record]:
        """Yield a record after each pass. The winner of a search is known only at its end, so that run is repeated."""
        if self.online:
            raise ValueError("steps does not support OnlineEM. Step through batches with fit.update.")
        with serial_blas:
            found = self._find(False, lambda _: None) if self.options.searches else Found(self._given())
            run = EMRun(self.whole, found.run.start).advance(0, self.tol)
        while run.status == Status.MAX_PASSES and run.passes < self.options.max_passes:
            yield self._result(Found(run, found.report))
            with serial_blas:  # released before each yield, so the caller's code is not limited
                run.advance(run.passes + 1, self.tol)
        result = self._result(Found(run, found.report))
        warn_unless_converged(result)
        yield result

    def _order(self, usual: np.ndarray) -> np.ndarray:
        """The components' order. Those named by labels or fixed values keep their numbers; the rest follow `usual`."""
        order, known = np.arange(len(usual)), self.data.conditions.known
        named = np.isin(order, () if known is None else np.unique(known))
        fixed = self.problem.fixed
        for name, param in described(self.model, fixed).items():
            if positions := param.positions(Over.COMPONENTS, fixed[name].ndim):
                is_fixed = ~np.isnan(np.moveaxis(fixed[name], positions[0], 0)).reshape(len(order), -1)
                # Transitions run between components, and a gate's coefficients are relative to the first.
                named |= is_fixed.any() if len(positions) > 1 or param.role is Role.GATE else is_fixed.any(axis=1)
        order[~named] = usual[~named[usual]]
        return order

    def _non_finite_advice(self) -> str:
        problem = self.problem
        if problem.classes:
            lost = ~possible(problem.joint(problem.template)).any(axis=1)
            if lost.any() and not lost.all():
                row, data = int(lost.argmax()), problem.data
                return f"No component can give {data.place(row)} ({data.format_row(row)}). Correct it, or leave it out."
        return (
            "Check that every row is possible under the model, and under init, fixed and labels; and for your own "
            "model, that init and e_step give finite values."
        )

    def _result(self, found: Found) -> Record:
        run, report, score = found
        problem, model = self.whole, self.problem.model
        data, counts = self.data, self.data.counts
        if not (np.isfinite(run.objective) and possible(run.objective)):
            raise ValueError(f"The objective of {title(model)} is not finite at its start. {self._non_finite_advice()}")
        params = problem.params(run.x)
        log_likelihood, hard_log_likelihood = run.objective, None
        order = np.arange(problem.n_components)
        if (classes := problem.classes) is None:
            log_likelihood -= problem.log_prior(run.x)
        else:
            log_likelihood, hard_log_likelihood, *_ = score or problem.score(run.x)
            if self.options.searches:
                order = self._order(classes.order(params))
                params = classes.take(params, order)
        collapse = model.collapse(params, np.asarray(data.n_effective), problem.summary)
        status = run.status if collapse is None else Status.COLLAPSED
        estimates = model.estimates(params)
        history = np.concatenate(run.history)
        if (name := problem.violated_fixed(estimates)) is not None:
            raise ValueError(f"The m_step of {title(model)} does not keep the fixed {name}. End it with self.impose.")
        diagnosis = model.diagnose(params, Evidence(problem.data if problem is self.problem else None, log_likelihood))
        lags = 0 if data.conditions.lags is None else self.model.inputs().lags
        memory = Memory(problem.detached(problem.data.anchors), run.x, counts.total_weight)
        plot_sample = data.plot_sample(model.units is Units.SEQUENCES or lags > 0)
        return Record(
            model=self.model,
            params=self.model.from_estimates(estimates, params),  # as `load` builds them, for the same bits
            estimates=estimates,
            **schema_fields(data.schema),
            groups=None if model.units is Units.ROWS and not lags else data.origin.column,
            extras=dict(zip(data.schema.extras, data.origin.extras, strict=True)),
            n_params=model.n_params(params),
            diagnostics=dict(diagnosis.statistics),
            dtype=data.x.dtype.name,
            log_likelihood=log_likelihood,
            hard_log_likelihood=hard_log_likelihood,
            objective=run.objective,
            n_obs=int(counts.total_weight) if counts.total_weight.is_integer() else counts.total_weight,
            n_groups=counts.n_groups or None,
            n_missing=counts.n_missing,
            n_labelled=counts.n_labelled,
            fixed={name: np.flatnonzero(~np.isnan(values)).tolist() for name, values in problem.fixed.items()},
            prior=problem.prior.record() if problem.prior else None,
            weights=data.origin.weights,
            survey=self.options.survey_weights is not None,
            n_empty=counts.n_empty,
            status=status,
            message=" ".join(filter(None, [_explain(status, run, collapse), *diagnosis.notes, _label_note(data)])),
            n_passes=run.passes,
            history=history[np.isfinite(history)],
            search=report,
            _internal=Internal(data.origin.picked, data.origin.na_values, plot_sample, Resumable(memory, order)),
        )


def _label_note(data: Dataset) -> str | None:
    known = data.conditions.known
    unused = known is not None and known.max() > 0 and not (known == 0).any()
    return "No row has the label 0: labels number the components from 0." if unused else None


def _explain(status: Status, run: EMRun, collapse: Collapse | None) -> str:
    """The cause of an outcome, and a remedy."""
    if collapse is not None:
        return (
            f"collapsed: component {collapse.component} {collapse.cause}, so the likelihood is not to be trusted. "
            "Look for outliers and ties there, or use fewer components, a more constrained model or another start."
        )
    return {
        Status.CONVERGED: f"converged in {run.passes} {'pass' if run.passes == 1 else 'passes'}.",
        Status.MAX_PASSES: f"stopped at max_passes={run.passes}, before convergence was established. "
        "Raise max_passes, or go on from here with init=fit.",
        Status.DECREASED: f"the objective decreased at pass {run.passes}, so the fit before it is returned. "
        "Try dtype='float64'; for your own model, check that m_step maximises what e_step sums.",
        Status.NON_FINITE: f"the objective was not finite at pass {run.passes}, so the fit before it is returned. "
        "Use fewer components; for your own model, look for a division by zero or the log of zero in m_step.",
    }[status]
