"""Fitting many candidates: a short search for each, and the full one for those that might win."""

import itertools
from collections.abc import Callable

from latentkit._util.checks import is_outside_fault
from latentkit._util.progress import Progress
from latentkit.execution import remote
from latentkit.results.record import Record
from latentkit.selection.criteria import PENALISED, Candidates, rank_key

# The best few candidates, and those near enough to the best to overtake it, get the full search.
LEADERS, MOST_LEADERS, NEAR = 3, 10, 10.0
FitOne = Callable[[int, bool], Record]  # fits the candidate at a position, with a short search or the full one


def fit_candidates(
    candidates: Candidates, criteria: list[str], progress: Progress, fit_one: FitOne
) -> tuple[list[Record | None], list[str | None]]:
    """Each candidate's fit, or else its error. Without `criteria` to rank them by, all get the full search."""
    sweep = _Sweep(candidates, progress, fit_one)
    sweep.run(criteria)
    return sweep.fits, sweep.errors


class _Sweep:
    def __init__(self, candidates: Candidates, progress: Progress, fit_one: FitOne) -> None:
        self.candidates, self.progress, self.fit_one = candidates, progress, fit_one
        self.fits: list[Record | None] = [None] * len(candidates.models)
        self.errors: list[str | None] = [None] * len(candidates.models)

    def run(self, criteria: list[str]) -> None:
        """Fit all candidates. A better optimum only improves a penalised criterion, so short searches find leaders."""
        options, count = self.candidates.options, len(self.fits)
        penalised = bool(criteria) and set(criteria) <= set(PENALISED)
        staged = options.searches and options.n_starts is None and count > LEADERS and penalised
        self._fit_all(list(range(count)), staged, "fitting candidates")
        searched: set[int] = set()
        while staged and (leaders := {i for name in criteria for i in self._leaders(name)} - searched):
            self._fit_all(sorted(leaders), False, "searching the leaders")
            searched |= leaders

    def _leaders(self, criterion: str) -> list[int]:
        ranked = sorted(
            (rank_key(fit, getattr(fit, criterion), criterion), i) for i, fit in enumerate(self.fits) if fit
        )
        near = [i for (tier, score), i in ranked[:MOST_LEADERS] if tier == 0 and score < ranked[0][0][1] + NEAR]
        return near if len(near) > LEADERS else [i for _, i in ranked[:LEADERS]]

    def _fit_all(self, positions: list[int], quick: bool, stage: str) -> None:
        done = itertools.count(1)

        def one(i: int) -> None:
            self._fit(i, quick)
            self.progress(stage, next(done), len(positions))

        self.progress(stage, 0, len(positions))
        remote.spread(one, positions, self.candidates.client)

    def _fit(self, i: int, quick: bool) -> None:
        """Fit a candidate, and keep that unless its earlier fit was clearly better."""
        earlier = self.fits[i]
        try:
            fit = self.fit_one(i, quick)
        except ValueError as error:
            if is_outside_fault(error):
                raise
            self.errors[i] = None if earlier else str(error)
        else:
            if not earlier or (fit.sound, (fit.objective or 0) + 1e-3) > (earlier.sound, earlier.objective or 0):
                self.fits[i] = fit
