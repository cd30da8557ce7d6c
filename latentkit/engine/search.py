"""The default search: race varied starts, improve the leader by moving components, and finish the best on all rows.

Large data is searched on a sample. The rows that the answer fits worst are then examined too, so that a small, distant
group that the sample missed is still found.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentkit._util.threads import parallel_map
from latentkit.data.dataset import RowSelection
from latentkit.engine.labelled import from_labels
from latentkit.engine.loop import Status
from latentkit.engine.problem import Problem, Start
from latentkit.engine.run import EMRun
from latentkit.engine.scoring import Likelihoods
from latentkit.partitions import hierarchy
from latentkit.partitions.moves import Assignments, Move, Moves
from latentkit.partitions.starts import Partition, Points, from_known, paired, partition
from latentkit.partitions.strategy import Strategy


@dataclass(frozen=True)
class SearchReport:
    """What the search did.

    Attributes:
        n_starts: the number of starts.
        n_agreed: the number of starts that reached the optimum that was returned.
        n_moves: the number of attempts to move components.
        n_improved: the number of rounds of moves that found a better optimum.
        n_discarded: the number of leading runs that collapsed or failed.
        n_passes: the number of passes over the rows that were searched.
        n_rows: the number of rows in the largest sample that was searched.
        start: the kind of start, if one was asked for.
    """

    n_starts: int = 0
    n_agreed: int = 0
    n_moves: int = 0
    n_improved: int = 0
    n_discarded: int = 0
    n_passes: int = 0
    n_rows: int = 0
    start: str | None = None


class NamedStart(NamedTuple):
    """A kind of start that the user asked for."""

    name: str
    partition: Partition


LONG_RACE = 20  # the most passes that a run gets in a race


class Effort(NamedTuple):
    width: int  # the number of runs in a race
    passes: int  # the passes that each run gets before the runs are compared
    patience: int  # rounds of moves that may fail in a row

    @classmethod
    def of(cls, width: float) -> "Effort":
        width = round(min(max(width, 3), 32))
        return cls(width, min(2 + 2 * width, LONG_RACE), 1 + min(width // 8, 2))


Finish = Callable[[EMRun, int | None], EMRun]  # takes a run on all rows to its end, or to a number of passes
FIRST_PASSES = 14  # passes on all rows before looking for missed groups
SLOW_PASSES = 26  # a finish that needs more passes than this leads to a second search
RUN_SECONDS = 6e-4  # what a run costs besides its passes
LEAST_UNITS = 8  # the fewest independent units in a sample
QUICK = Effort(3, 10, 1)
ORDERED = Effort(6, 10, 2)  # the least effort for ordered components, which have many more optima
PATIENT = Effort(4, 300, 0)  # for gradient steps, where the first few say nothing about the optimum


class Found(NamedTuple):
    run: EMRun  # finished, on all rows
    report: SearchReport | None = None
    score: Likelihoods | None = None  # if the search needed it


class Search:
    """The search for one fit."""

    def __init__(self, problem: Problem, seed: int, max_passes: int, progress: Callable[[str], None]) -> None:
        self.problem, self.max_passes, self.progress = problem, max_passes, progress
        self.rng = np.random.default_rng(seed)
        self.classes = classes = problem.classes
        # Hard assignments have more optima, reach each sooner, and end in tiny gains that say nothing about it.
        self.hard = classes is not None and not classes.rule.smooth
        self.strategy = classes.strategy(problem.params(problem.base_x), problem.data) if classes else Strategy()
        self.runs: list[EMRun] = []
        self.n_moves = self.n_improved = self.n_discarded = 0
        self._draw(problem.data.n // 128)

    def _draw(self, size: int) -> None:
        """Choose the rows to search: a sample of at least `size`, with enough for each component, or all of them."""
        problem, data, k = self.problem, self.problem.data, self.problem.n_components
        root = math.sqrt(problem.layout.size / problem.capacity)  # the root of the number of parameters per component
        size = max(size, 2048, int(12 * root * k), min(100 * k, data.n // 16))
        units = data if self.strategy.longest_stretch is None else data.cut(self.strategy.longest_stretch)
        size = max(size * self.strategy.sample_factor, LEAST_UNITS * data.n // len(units.lengths))
        self.drawn = units.draw(self.rng, size) if data.n >= 2 * size else None
        self.sample = problem.on(data.take(self.drawn)) if self.drawn else problem
        for name in ("points", "known_joint"):
            self.__dict__.pop(name, None)
        # `negligible` is a gain per row. `gap` is the least gain that counts as another optimum.
        self.negligible = problem.hints.default_tolerance(data.n_effective, data.x.shape[1]) / data.n_effective
        if self.drawn:  # on a sample, small gains are noise
            self.gap = max(1 + root / 2, size * self.negligible / 3)
        else:
            self.gap = 0.01 * data.total_weight / data.n_effective

    @cached_property
    def points(self) -> Points:
        assert self.classes is not None
        return self.classes.points(self.sample.data)

    @cached_property
    def known_joint(self) -> np.ndarray:
        """Log p(row, component) at the base parameters, which reflects only the labels and the fixed values."""
        return self.sample.joint(self.problem.base_x)

    def run(self, n_starts: int | None, kind: NamedStart | None, quick: bool, finish: Finish) -> Found:
        """Search with starts of one `kind` or of all kinds."""
        effort = self._effort(quick)
        discrete = self.classes is not None
        known = self.problem.data.conditions.known
        if kind is not None:
            name, kinds = kind.name, (kind.partition,)
        else:
            name, kinds = None, self.strategy.starts
            if known is not None:  # None stands for a start from the known labels
                kinds = (None, *kinds[:3], None, *kinds[3:])
        nothing_latent = self.problem.hints.n_subcomponents == 1 and known is not None and known.min() >= 0
        if n_starts == 1 or nothing_latent or (discrete and self.problem.n_components == 1):
            return Found(self._once(kinds[0], finish), SearchReport(1, 1, n_rows=self.sample.data.n, start=name))
        leaders = self._race_starts(kinds, 1 if name in hierarchy.METHODS else n_starts, effort)
        from_starts = [run.objective for run in self.runs]
        unanimous = self.drawn and len(from_starts) > 2 and np.ptp(from_starts) < self.agreement
        if discrete and not (unanimous and leaders):
            leaders = self._improve(leaders, effort, 10 if self.drawn else 8 + self.problem.n_components)
        leader, best, score = self._winner(leaders, quick, finish)
        stayed = best is leader or np.array_equal(best.start.x, leader.x)  # else the finish found another optimum
        agreed = 0
        if stayed:
            agreed = sum(abs(objective - leader.objective) <= self.agreement for objective in from_starts)
        counts = self.n_moves, self.n_improved, self.n_discarded, sum(run.passes + 1 for run in self.runs)
        return Found(best, SearchReport(len(from_starts), agreed, *counts, self.sample.data.n, name), score)

    @property
    def agreement(self) -> float:
        return max(self.gap, 0.05)

    def _effort(self, quick: bool) -> Effort:
        """How hard to search. Small data has many narrow optima, so it gets wide races if its passes are cheap."""
        if self.problem.hints.gradient_based:
            return PATIENT
        width = min(32 * (600 / self.problem.data.n) ** 0.7, 0.005 / self.sample.seconds)
        effort = QUICK if quick else Effort.of(width)
        return effort if self.strategy.exchangeable else max(effort, ORDERED)

    def _once(self, kind: Partition | None, finish: Finish) -> EMRun:
        start = self._start(kind)
        if self.drawn is not None:
            start = Start(EMRun(self.sample, start).advance(0, 0).x, seed=start.seed)
        return finish(EMRun(self.problem, start), None)

    def _race_starts(self, kinds: Sequence[Partition | None], asked: int | None, effort: Effort) -> list[EMRun]:
        """Race the starts. A model with no components stops early if its first few starts agree."""
        count = asked or effort.width
        starts = (self._start(kinds[i % len(kinds)]) for i in range(count))
        first = count if asked or self.classes else max(2, count // 5)
        leaders = self._race(self.sample, list(itertools.islice(starts, first)), effort, None)
        if first < count and not (leaders and np.ptp([run.objective for run in self.runs]) < self.agreement):
            leaders += self._race(self.sample, list(starts), effort, None)
        return sorted(leaders, key=lambda run: -run.objective)

    def _winner(self, leaders: list[EMRun], quick: bool, finish: Finish) -> tuple[EMRun, EMRun, Likelihoods | None]:
        """The first leader that is still sound once finished on all rows, its finished run, and any likelihoods."""
        top = max(self.runs, key=lambda run: run.objective)
        collapse = top.collapse() if np.isfinite(top.objective) else None
        if collapse and collapse.decisive:
            on_all_rows = top if top.problem is self.problem else EMRun(self.problem, Start(top.x))
            return top, finish(on_all_rows, None), None
        tried = []
        for leader in leaders[:3] or [top]:
            tried.append((leader, *self._finish(leader, quick, finish)))
            if tried[-1][1].sound():
                return tried[-1]
        return tried[0]

    def _finish(self, leader: EMRun, quick: bool, finish: Finish) -> tuple[EMRun, Likelihoods | None]:
        if leader.problem is self.problem:
            return finish(leader, None), None
        run = EMRun(self.problem, Start(leader.x))
        if self.classes is None or not self.strategy.exchangeable:
            return finish(run, None), None
        # Look for missed groups before a slow finish: the component that should hold one is what makes it slow.
        run, score = self.rescue(finish(run, None if self.hard else FIRST_PASSES), finish)
        scored = run, run.passes
        if not quick and finish(run, SLOW_PASSES).status == Status.MAX_PASSES and self.max_passes > SLOW_PASSES:
            run = self._deepen(run, finish)
        finish(run, None)
        return run, score if (run, run.passes) == scored else None

    def _deepen(self, run: EMRun, finish: Finish) -> EMRun:
        """Search again, about as long as the finish has taken so far. Slow convergence marks data with many optima."""
        self._draw(self.problem.data.n // 48)
        runs = SLOW_PASSES * self.problem.seconds / (RUN_SECONDS + 12 * self.sample.seconds)
        effort = Effort(min(max(int(runs / 4), 3), 16), 12, 2)
        here = EMRun(self.sample, Start(run.x)).advance(40, self.gap / 2)
        best = self._improve([here], effort, rounds=6)[0]
        return run if best is here else self._better(run, best.x, finish)

    def _better(self, run: EMRun, x: np.ndarray, finish: Finish) -> EMRun:
        """`run`, or a run from `x` if that overtakes it once a few passes have removed the sample's noise."""
        trial = finish(EMRun(self.problem, Start(x)), 5)
        ahead = trial.objective > run.objective or not run.sound()
        return trial if ahead and finish(trial, FIRST_PASSES).sound() else run

    def _start(self, kind: Partition | None) -> Start:
        """A start of one kind. If `kind` is None, it begins from the known labels."""
        seed = int(self.rng.integers(2**32))
        if self.classes is None:
            return self.sample.random_start(seed)._replace(seed=seed)
        if kind is None:
            labels = from_known(self.points, self.sample.data.conditions.known, self.problem.n_components, self.rng)
            return from_labels(self.problem, labels, lambda: self.points)._replace(seed=seed)
        labels = partition(kind, self.points, self.problem.n_components, self.rng)
        if self.strategy.arrange is not None:
            labels = self.strategy.arrange(labels, self.points)
        elif self.problem.named:
            labels = paired(labels, self.points.weights, self.known_joint)
        return from_labels(self.problem, labels, lambda: self.points)._replace(seed=seed)

    def _moves(self, moves: Moves, x: np.ndarray, count: int, at_once: int) -> list[Start]:
        """Make `count` moves: two guided ones of up to `at_once` components (none if that is 0), the rest random."""
        strategy, k = self.strategy, self.problem.n_components
        if strategy.repartition is not None:
            self.n_moves += count
            cuts = (strategy.repartition(moves.rows.label, self.points, k, self.rng) for _ in range(count))
            return [from_labels(self.problem, labels, lambda: self.points) for labels in cuts]
        proposals = [moves.guided(at_once), moves.guided(max(1, at_once // 4), skip=at_once == 1)] if at_once else []
        proposals += [moves.random(self.rng, strategy.moves) for _ in range(count - len(proposals))]
        if strategy.arrange is None:
            return [self._moved(x, move, self.points) for move in proposals]
        return [self._renumbered(moves.rows, move, strategy.arrange) for move in proposals]

    def _moved(self, x: np.ndarray, move: Move, points: Points) -> Start:
        self.n_moves += 1
        return from_labels(self.problem, move.labels, lambda: points, x, move.removed)

    def _renumbered(self, rows: Assignments, move: Move, arrange: Callable[[np.ndarray, Points], np.ndarray]) -> Start:
        """Where components are not exchangeable, one that is moved needs a new place among the others."""
        self.n_moves += 1
        labels = np.where(np.isin(rows.label, move.removed), rows.runner_up, rows.label)
        labels = arrange(np.where(move.labels >= 0, move.labels, labels), self.points)
        return from_labels(self.problem, labels, lambda: self.points)

    def _race(
        self, problem: Problem, starts: Sequence[Start], effort: Effort, best: EMRun | None, n: float | None = None
    ) -> list[EMRun]:
        """Run every start briefly and finish the leaders that differ. Return the sound ones, best first."""
        tol, more = (self.gap / 10, 300) if self.drawn is None else (self.gap / 2, 32)

        def brief(start: Start) -> EMRun:
            self.progress(f"searching, run {len(self.runs) + 1}")
            passes = effort.passes + (0 if start.seed is None else problem.algorithm.warm_up)
            return EMRun(problem, start).advance(min(passes, self.max_passes), tol)

        runs = parallel_map(brief, starts)
        self.runs += runs
        seen = [] if best is None else [best.objective]
        sound = []
        for run in sorted(runs, key=lambda run: -run.objective):
            if len(sound) == max(1, effort.width // 8):
                break
            if any(abs(run.objective - other) < self.gap for other in seen):
                continue
            seen.append(run.objective)
            # A move that is still behind gets its chance only in a long race.
            behind = best is not None and run.objective < best.objective
            if behind and (run.status == Status.CONVERGED or effort.passes < LONG_RACE):
                continue
            if run.sound(n) and run.advance(min(run.passes + more, self.max_passes), tol).sound(n):
                seen.append(run.objective)
                sound.append(run)
            else:
                self.n_discarded += 1
        return sorted(sound, key=lambda run: -run.objective)

    def _improve(self, leaders: list[EMRun], effort: Effort, rounds: int) -> list[EMRun]:
        """Rounds of moves from the best run, until `effort.patience` of them in a row find nothing better."""
        k = self.problem.n_components
        patience = effort.patience * (2 if self.hard and not self.drawn else 1)
        at_once = max(1, k // 8)
        count = effort.width - 1 if at_once > 4 else effort.width
        failures, moves = 0, None
        for _ in range(rounds):
            best = leaders[0] if leaders else None
            base = best or max(self.runs, key=lambda run: run.objective)
            if failures == patience or not np.isfinite(base.objective):
                break
            moves = moves or Moves(self.points, self.sample.describe(base.x).assignments, k, self.problem.named)
            starts = self._moves(moves, base.x, count, 0 if failures else at_once)
            found = self._race(self.sample, starts, effort, best)
            if found and (best is None or found[0].objective > best.objective + self.gap):
                leaders, failures, moves = [found[0], *leaders], 0, None
                self.n_improved += 1
            else:
                failures += 1
        return leaders

    def tail(self, x: np.ndarray, n: int) -> tuple[float, float]:
        """Two log densities: the 1% quantile of the rows', and a level that hardly any of `n` rows should be under."""
        sampled = np.sort(self.sample.describe(x).log_prob)
        low, high = sampled[len(sampled) // 100], sampled[len(sampled) // 10]
        # In a light tail, each tenfold fall in probability costs about another (high - low) of log density.
        return low, low - (high - low) * (math.log10(n / 100) + 2.5)

    def rescue(self, run: EMRun, finish: Finish) -> tuple[EMRun, Likelihoods]:
        """While some rows are far worse fitted than a light tail allows, try moving a component to them."""
        problem, data = self.problem, self.problem.data
        assert self.drawn is not None and self.classes is not None
        low, surprising = self.tail(run.x, data.n)
        score = problem.score(run.x, low)
        for _ in range(problem.n_components - 1):
            worst = score.worst_rows
            at_stake = (low - score.worst_log_probs) @ data.weights[worst] / data.total_weight
            if not (score.worst_log_probs < surprising).any() or at_stake < 3 * self.negligible:
                break
            enriched = problem.on(data.take(self._enriched_sample(worst)))
            points = self.classes.points(enriched.data)
            moves = Moves(points, enriched.describe(run.x).assignments, problem.n_components)
            seeds = [(0, 0), (0, min(len(worst), 32) - 1), (1, int(self.rng.integers(len(worst))))]
            starts = [self._moved(run.x, moves.adopt(rank, row), points) for rank, row in seeds]
            here = EMRun(enriched, Start(run.x)).advance(QUICK.passes, self.gap / 2) if run.sound() else None
            found = self._race(enriched, starts, QUICK, here, data.n_effective)
            if not found or (better := self._better(run, found[0].x, finish)) is run:
                break
            run, score = better, problem.score(better.x, low)
            self.n_improved += 1
        return run, score

    def _enriched_sample(self, worst: np.ndarray) -> RowSelection:
        """The worst rows, each weighted to represent only itself, and the sample, which represents all other rows."""
        assert self.drawn is not None
        data = self.problem.data
        rows, counts, lengths = self.drawn
        if lengths is None:
            rest = ~np.isin(rows, worst)
            rows, counts = rows[rest], counts[rest]
        else:
            lengths = np.r_[np.ones_like(worst), lengths]
        return RowSelection(
            np.r_[worst, rows], np.r_[data.weights[worst] * (counts.sum() / data.total_weight), counts], lengths
        )
