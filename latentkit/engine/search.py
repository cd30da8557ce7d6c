"""The default search: race varied starts, improve the leader by moving components, and hand the best run back.

Large data is searched on a sample. The rows that the sample's answer fits worst are then looked at too, so that a
small far group is not lost.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentkit.data.dataset import Dataset
from latentkit.engine.contract import Discrete
from latentkit.engine.moves import Move, Moves
from latentkit.engine.problem import Problem, Run, Start
from latentkit.engine.rules import Edit, Posterior
from latentkit.engine.runtime import parallel_map
from latentkit.engine.starts import VARIED, Points, partition

RACE_PASSES = 20


@dataclass(frozen=True)
class SearchReport:
    """What the search did."""

    n_starts: int = 0
    n_agreed: int = 0  # starts that reached the optimum that was returned
    n_moves: int = 0
    n_improved: int = 0  # rounds of moves that found a better optimum
    n_discarded: int = 0  # runs that collapsed or failed
    n_passes: int = 0  # over the rows searched
    n_rows: int = 0  # searched


class Effort(NamedTuple):
    width: int  # runs in a race
    patience: int  # rounds of moves that may fail in a row

    @classmethod
    def full(cls, problem: Problem, sample: Problem) -> "Effort":
        """Wide races on small data, whose likelihood has many narrow optima; guided ones where a pass is dear."""
        width = min(32 * (600 / problem.data.n) ** 0.7, 0.1 / (RACE_PASSES * sample.seconds))
        width = round(min(max(width, 3), 32))
        return cls(width, 1 + min(width // 8, 2))


QUICK = Effort(3, 1)


class Search:
    """The search for one fit."""

    def __init__(
        self, problem: Problem, seed: int, max_passes: int, report: Callable[[str], None] | None = None
    ) -> None:
        self.problem, self.max_passes, self.report = problem, max_passes, report
        self.rng = np.random.default_rng(seed)
        self.sample, self.drawn = problem, None
        k = problem.n_components
        size = max(2048, int(12 * k * math.sqrt(problem.layout.size / problem.capacity)), problem.data.n // 64)
        if problem.data.n >= 2 * size:
            self.drawn = problem.data.draw(self.rng, size)
            self.sample = problem.on(Dataset.of(problem.data.x[self.drawn[0]], self.drawn[1]))
        # The least gain that counts as another optimum. On a sample, small gains are noise.
        self.gap = 0.01 * problem.data.total_weight / problem.data.n_effective if self.drawn is None else 1.0
        self.points = Points(self.sample.data)
        self.runs: list[Run] = []
        self.n_moves = self.n_improved = self.n_discarded = 0

    def run(self, n_starts: int | None, kind: str | None, effort: Effort | None) -> tuple[list[Run], SearchReport]:
        """Runs on all rows to be finished: the best first, and others in case it proves collapsed."""
        effort = effort or Effort.full(self.problem, self.sample)
        discrete = isinstance(self.problem.model, Discrete)
        if discrete and self.problem.n_components == 1:
            n_starts = 1
        kinds = VARIED if kind is None else (kind,)
        starts = [self._start(kinds[i % len(kinds)]) for i in range(n_starts or effort.width)]
        if n_starts == 1:
            start = starts[0] if self.drawn is None else Start(Run(self.sample, starts[0]).advance(0, 0).x)
            return [Run(self.problem, start)], SearchReport(1, 1, n_rows=self.sample.data.n)

        leaders = self._race(self.sample, starts, effort, None)
        from_starts = list(self.runs)
        if discrete:
            leaders = self._improve(leaders, effort)
        sound = bool(leaders)
        leaders = leaders or [max(self.runs, key=lambda run: run.objective)]
        agreed = sum(abs(run.objective - leaders[0].objective) <= 5 * self.gap for run in from_starts)
        if self.drawn is not None:
            points = [run.x for run in leaders[:3]]
            if discrete and (rescued := self._rescue(points[0], sound)) is not None:
                points, agreed = [rescued, *points], 0
            leaders = [Run(self.problem, Start(x)) for x in points]
        passes = sum(run.passes + 1 for run in self.runs)
        return leaders[:4], SearchReport(
            len(starts), agreed, self.n_moves, self.n_improved, self.n_discarded, passes, self.sample.data.n
        )

    def _start(self, kind: str) -> Start:
        if not isinstance(self.problem.model, Discrete):
            return self.sample.random_start(int(self.rng.integers(2**32)))
        return from_labels(self.problem, partition(kind, self.points, self.problem.n_components, self.rng))

    def _moved(self, x: np.ndarray, move: Move) -> Start:
        self.n_moves += 1
        removed = np.zeros(self.problem.capacity, bool)
        removed[move.removed] = True
        return Start(x, Edit(self.problem.model.rule, removed), move.labels)

    def _race(
        self, problem: Problem, starts: Sequence[Start], effort: Effort, best: Run | None, n: float | None = None
    ) -> list[Run]:
        """Run every start briefly and finish the leaders that differ. Gives the sound ones, best first."""

        def brief(start: Start) -> Run:
            return Run(problem, start).advance(min(RACE_PASSES, self.max_passes), self.gap / 10)

        runs = parallel_map(brief, starts) if problem.seconds > 5e-5 else [brief(start) for start in starts]
        self.runs += runs
        if self.report is not None:
            self.report(f"searching, {len(self.runs)} runs")
        seen, sound = [] if best is None else [best.objective], []
        places = max(1, effort.width // 8)
        for run in sorted(runs, key=lambda run: -run.objective):
            if places == 0:
                break
            if any(abs(run.objective - other) < self.gap for other in seen):
                continue
            seen.append(run.objective)
            if best is not None and run.objective < best.objective and (run.status == "converged" or self.drawn):
                continue
            if not run.failed and problem.collapse(run.x, n) is None:
                run.advance(min(300 if self.drawn is None else 60, self.max_passes), self.gap / 10)
                seen.append(run.objective)
                if not run.failed and problem.collapse(run.x, n) is None:
                    sound.append(run)
                    places -= 1
                    continue
            self.n_discarded += 1
        return sorted(sound, key=lambda run: -run.objective)

    def _improve(self, leaders: list[Run], effort: Effort) -> list[Run]:
        """Rounds of moves from the best run, until `effort.patience` of them in a row find nothing better."""
        k = self.problem.n_components
        at_once, failures, moves = max(1, k // 8), 0, None
        for _ in range(8 + k):
            base = leaders[0] if leaders else max(self.runs, key=lambda run: run.objective)
            if failures == effort.patience or not np.isfinite(base.objective):
                break
            moves = moves or Moves(self.points, self.sample.describe(base.x), k)
            proposals = [] if failures else [moves.guided(at_once), moves.guided(1, skip=at_once == 1)]
            proposals += [moves.random(self.rng) for _ in range(effort.width - len(proposals))]
            best = leaders[0] if leaders else None
            found = self._race(self.sample, [self._moved(base.x, move) for move in proposals], effort, best)
            if found and (best is None or found[0].objective > best.objective + self.gap):
                leaders, failures, moves = [found[0], *leaders], 0, None
                self.n_improved += 1
            else:
                failures += 1
        return leaders

    def _rescue(self, x: np.ndarray, sound: bool) -> np.ndarray | None:
        """Parameters that also serve a group that the sample missed, if there is one."""
        problem, data, rescued = self.problem, self.problem.data, None
        assert self.drawn is not None
        sampled = np.sort(self.sample.describe(x).log_prob)
        low, high = sampled[len(sampled) // 100], sampled[len(sampled) // 10]
        # In a light tail, each tenfold fall in probability costs about another (high - low) of log density.
        surprising = low - (high - low) * (math.log10(data.n / 100) + 2.5)
        score = problem.score(x, low)
        for _ in range(problem.n_components - 1):
            worst = score.worst_rows
            if not (score.worst_log_probs < surprising).any():
                break
            # The worst rows stand for themselves, and the sample for all the others.
            rest = ~np.isin(self.drawn[0], worst)
            counts = self.drawn[1][rest]
            weights = data.weights[worst] * (counts.sum() / data.total_weight)
            both = Dataset.of(data.x[np.r_[worst, self.drawn[0][rest]]], np.r_[weights, counts])
            enriched = problem.on(both)
            moves = Moves(Points(both), enriched.describe(x), problem.n_components)
            seeds = [0, min(len(worst), 32) - 1, int(self.rng.integers(len(worst)))]
            starts = [self._moved(x, moves.adopt(rank, row)) for rank, row in zip((0, 0, 1), seeds, strict=True)]
            found = self._race(enriched, starts, QUICK, None, data.n_effective)
            if not found:
                break
            trial = problem.score(found[0].x, low)
            if sound and trial.log_likelihood <= score.log_likelihood:
                break
            x = rescued = found[0].x
            score, sound = trial, True
            self.n_improved += 1
        return rescued


def from_labels(problem: Problem, labels: np.ndarray) -> Start:
    return Start(problem.blank, Edit(Posterior(), np.zeros(problem.capacity, bool)), labels)
