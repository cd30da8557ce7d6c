"""One run of the loop on a problem, in bursts."""

from collections.abc import Callable

import jax
import numpy as np

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit._util.threads import stop_if_cancelled
from latentkit.core.numerics import AnyArray
from latentkit.core.records import Collapse
from latentkit.engine import loop
from latentkit.engine.loop import Convergence, Limits, State, Status
from latentkit.engine.problem import Problem, Start
from latentkit.execution.windows import Window

BURST_SECONDS = 0.05  # a burst's length by the cost model; Ctrl-C and the progress bar wait for a burst to end
LABEL_FIT_TOL = 0.1  # the gain that may remain when a start has been fitted to its labels


def _burst(setup: Packed, state: State, window: Window, limits: AnyArray) -> tuple[State, jax.Array]:
    return loop.burst(setup.unpack(), state, window, Limits(*limits))


class EMRun:
    """One run of the loop, which can be continued."""

    def __init__(self, problem: Problem, start: Start, clamped: Start | None = None) -> None:
        """If `clamped` is given, every E-step follows that start's labels."""
        self.problem, self.start, self._clamped = problem, start, clamped
        self.history: list[np.ndarray] = []
        self._collapses: dict[tuple[int, float | None], Collapse | None] = {}
        self._begin(start.x, Convergence(loop.JUMP if start.needs_a_step else loop.STABILISE))

    def _begin(self, x: np.ndarray, convergence: Convergence) -> None:
        memory = jax.tree.map(np.asarray, self.problem.algorithm.init(x))
        self._state = State(x, x, x, (None, None), memory, np.array(convergence, np.float64))
        self.convergence, self._evaluated = convergence, False

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self._state.x)

    @property
    def objective(self) -> float:
        return self.convergence.objective

    @property
    def passes(self) -> int:
        return int(self.convergence.passes)

    @property
    def status(self) -> Status:
        return loop.STATUSES[int(self.convergence.status)]

    def sound(self, n: float | None = None) -> bool:
        """Whether the run has neither failed nor collapsed, judged as a fit to `n` rows."""
        return self.status not in (Status.DECREASED, Status.NON_FINITE) and self.collapse(n) is None

    def collapse(self, n: float | None = None) -> Collapse | None:
        problem, key = self.problem, (self.passes, n)
        if key not in self._collapses:
            rows = n or problem.data.n_effective
            self._collapses[key] = problem.model.collapse(problem.params(self.x), np.asarray(rows), problem.summary)
        return self._collapses[key]

    def snapshot(self) -> list[np.ndarray]:
        state = self._state if self._evaluated else self._state._replace(evaluation=None)
        return [np.concatenate(self.history), *map(np.asarray, jax.tree.leaves(state))]

    def restore(self, arrays: list[np.ndarray]) -> None:
        self._evaluated = self.problem.resident
        like = self._state._replace(evaluation=self.problem.at(self.x) if self._evaluated else None)
        self.history, self._state = arrays[:1], jax.tree.unflatten(jax.tree.structure(like), arrays[1:])
        self.convergence = Convergence(*np.asarray(self._state.convergence).tolist())

    def _fit_to_labels(self) -> None:
        """Fit the start's labels by an inner run. With missing cells or a generalised M-step, one step is too few."""
        inner = EMRun(self.problem, Start(self.start.x), clamped=self.start)
        self._begin(
            inner.advance(self.problem.hints.max_init_steps, LABEL_FIT_TOL).x, Convergence(loop.STABILISE, passes=0)
        )

    def advance(self, until: int, tol: float, report: Callable[["EMRun"], None] | None = None) -> "EMRun":
        """Go on until the fit ends or has taken `until` passes."""
        problem, data = self.problem, self.problem.data
        if self.start.needs_a_step:
            until = max(until, 1)
        if self.start.seed is None:  # only a fresh start gets the algorithm's warm-up
            head_start, seed = problem.algorithm.warm_up, 0
        else:
            head_start, seed = 0, self.start.seed % 2**32
        resident = problem.resident and self._clamped is None
        window = problem.loop_window if resident else problem.windows[0].idle()
        if self.passes < 0 and self.start.labels is not None and (data.incomplete or not problem.model.exact):
            self._fit_to_labels()
        length = max(1, int(BURST_SECONDS / problem.seconds)) if resident else 1
        if self.status == Status.CONVERGED and self.convergence.remaining >= tol:
            self.convergence = self.convergence._replace(status=loop.RUNNING)
        # Until a first step has been accepted there is nothing to show.
        while (self.passes < until or self.objective == -np.inf) and self.convergence.status == loop.RUNNING:
            stop_if_cancelled()
            before = self.passes
            stop = min(until, before + length)
            limits = np.array(
                Limits(stop, tol, problem.summary.epsilon, data.total_weight, head_start, seed), np.float64
            )
            if not self._evaluated:
                point = self.start if before < 0 and not self._clamped else self._clamped
                evaluation = problem.evaluate(self._state.trial, point, before + 1, limits)
                self._state = self._state._replace(evaluation=evaluation)
            self._state, history = compiled(_burst, problem.block.fast_compile)(
                problem.setup, self._state, window, limits
            )
            self.convergence = Convergence(*np.asarray(self._state.convergence).tolist())
            self.history.append(np.asarray(history)[: self.passes - before])
            self._evaluated = resident
            if report is not None:
                report(self)
        return self
