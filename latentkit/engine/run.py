"""One run of the loop on a problem, in bursts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from latentkit.engine import loop
from latentkit.engine.contract import Collapse, possible
from latentkit.engine.loop import Gauges, Limits, State, Status
from latentkit.engine.problem import Problem, Start
from latentkit.engine.runtime import compiled, stop_if_cancelled
from latentkit.engine.trees import Packed
from latentkit.engine.windows import Window

BURST_SECONDS = 0.05  # by the cost model; Ctrl-C and progress wait for a burst to end


def _burst(setup: Packed, state: State, window: Window, limits: Any) -> tuple[State, Any]:
    return loop.burst(setup.unpack(), state, window, Limits(*limits))


class Run:
    """One run of the loop, which can be continued."""

    def __init__(self, problem: Problem, start: Start) -> None:
        self.problem, self.start = problem, start
        self.gauges = Gauges(loop.JUMP if start.needs_a_step else loop.LANDING)
        self.history: list[np.ndarray] = []
        memory = jax.tree.map(np.asarray, problem.algorithm.init(start.x))
        self._state = State(start.x, start.x, start.x, (None, None), memory, np.array(self.gauges, np.float64))
        self._evaluated = False
        self._collapses: dict[tuple[int, float | None], Collapse | None] = {}

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self._state.x)

    @property
    def objective(self) -> float:
        return self.gauges.objective

    @property
    def passes(self) -> int:
        return int(self.gauges.passes)

    @property
    def status(self) -> Status:
        return loop.STATUSES[int(self.gauges.status)]

    def sound(self, n: float | None = None) -> bool:
        """Whether the run has neither failed nor collapsed, judged as a fit to `n` rows."""
        return self.status not in (Status.DECREASED, Status.NON_FINITE) and self.collapse(n) is None

    def collapse(self, n: float | None = None) -> Collapse | None:
        problem, key = self.problem, (self.passes, n)
        if key not in self._collapses:
            rows = n or problem.data.n_effective
            self._collapses[key] = problem.model.collapse(problem.params(self.x), rows, problem.summary)
        return self._collapses[key]

    def _settled(self, limits: np.ndarray) -> Start:
        """The start, after all but the last of the generalised M-steps that its labels take."""
        problem, start = self.problem, self.start
        once = np.array(Limits(*limits)._replace(until=0))
        if start.labels is None or problem.model.settling == 1:
            return start
        valid = start
        for _ in range(problem.model.settling):
            stop_if_cancelled()
            evaluation = problem.evaluate(start, 0, limits)
            if start is not valid and not possible(np.asarray(evaluation[1])):  # the step left some row's support
                start = start._replace(x=(start.x + valid.x) / 2)
                continue
            valid, state = start, self._state._replace(trial=start.x, evaluation=evaluation)
            state = compiled(_burst, problem.block.hasty)(problem.setup, state, problem.windows[0].idle(), once)[0]
            start = start._replace(x=np.asarray(state.trial))
        start = valid
        self._state = self._state._replace(trial=start.x)
        return start

    def advance(self, until: int, tol: float, report: Callable[["Run"], None] | None = None) -> "Run":
        """Go on until the fit ends or has taken `until` passes."""
        problem, data = self.problem, self.problem.data
        until = max(until, self.start.needs_a_step)
        clock = (problem.algorithm.warm_up, 0) if self.start.seed is None else (0, self.start.seed % 2**32)
        resident, window = problem.resident, problem.loop_window
        length = max(1, int(BURST_SECONDS / problem.seconds)) if resident else 1
        if self.status == Status.CONVERGED and self.gauges.remaining >= tol:
            self.gauges = self.gauges._replace(status=loop.RUNNING)
        # Until a first step has been accepted there is nothing to show.
        while (self.passes < until or self.objective == -np.inf) and self.gauges.status == loop.RUNNING:
            stop_if_cancelled()
            before = self.passes
            stop = min(until, before + length)
            limits = np.array(Limits(stop, tol, problem.summary.epsilon, data.total_weight, *clock), np.float64)
            if not self._evaluated:
                point = self._settled(limits) if before < 0 else Start(self._state.trial)
                self._state = self._state._replace(evaluation=problem.evaluate(point, before + 1, limits))
            self._state, history = compiled(_burst, problem.block.hasty)(problem.setup, self._state, window, limits)
            self.gauges = Gauges(*np.asarray(self._state.gauges).tolist())
            self.history.append(np.asarray(history)[: self.passes - before])
            self._evaluated = resident
            if report is not None:
                report(self)
        return self
