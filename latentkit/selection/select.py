"""Fit many candidate models and rank them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from latentkit import remote
from latentkit.checks import is_outside_fault, one_of
from latentkit.engine.contract import Model
from latentkit.fitting import require_model
from latentkit.options import Keywords, Options
from latentkit.progress import Progress
from latentkit.result import Fit
from latentkit.selection.criteria import CRITERIA, PENALISED, Judge
from latentkit.selection.ranking import Selection, standing

MAX_CANDIDATES = 10_000
# The best few candidates, and those near enough to the best to overtake it, get the full search.
LEADERS, MOST_LEADERS, NEAR = 3, 10, 10.0
FitOne = Callable[[int, bool], Fit]  # fits the candidate at a position, with a short search or the full one


def select(
    models: Iterable[Model], data: Any, *, criterion: str | Sequence[str] = "bic", **keywords: Unpack[Keywords]
) -> Selection:
    """Fit each of `models` to `data` and rank them. Takes `fit`'s keywords.

    `criterion` is "bic", "icl", "aic", "silhouette" or "cv" (held-out log-likelihood). Of a list, the first ranks and
    all are in the table. A candidate that cannot be fitted or scored, or whose fit is unsound, keeps its row and its
    reason, and cannot win while a sound one exists.
    """
    names = list(criterion) if isinstance(criterion, list | tuple) and criterion else [criterion]
    criteria = [one_of("criterion", name, CRITERIA) for name in names]
    if not isinstance(models, Iterable):
        raise ValueError("select takes a list of models. To fit one, use fit.")
    models = list(itertools.islice(models, MAX_CANDIDATES + 1))
    if not 0 < len(models) <= MAX_CANDIDATES:
        raise ValueError(f"select takes 1 to {MAX_CANDIDATES:,} models, got {'more' if models else 'none'}.")
    for model in models:
        require_model(model)
    options = Options.of(keywords, models)
    judge = Judge.of(models, data, options, criteria)
    with Progress(options.progress) as progress:
        fits, errors = fit_candidates(judge, criteria, progress, judge.fit)
        scores = {name: judge.scores(name, fits, progress) for name in criteria}
    return Selection(fits, errors, criteria[0], scores, judge).vetted()


def fit_candidates(
    judge: Judge, criteria: list[str], progress: Progress, fit_one: FitOne
) -> tuple[list[Fit | None], list[str | None]]:
    """Each candidate's fit, or else its error. Without `criteria` to tell the leaders, all get the full search."""
    sweep = _Sweep(judge, progress, fit_one)
    sweep.run(criteria)
    return sweep.fits, sweep.errors


class _Sweep:
    def __init__(self, judge: Judge, progress: Progress, fit_one: FitOne) -> None:
        self.judge, self.progress, self.fit_one = judge, progress, fit_one
        self.fits: list[Fit | None] = [None] * len(judge.models)
        self.errors: list[str | None] = [None] * len(judge.models)

    def run(self, criteria: list[str]) -> None:
        """A better optimum can only improve a penalised likelihood, so there a short search can tell the leaders."""
        options, count = self.judge.options, len(self.fits)
        penalised = bool(criteria) and set(criteria) <= set(PENALISED)
        staged = options.searches and options.n_starts is None and count > LEADERS and penalised
        self._fit_all(list(range(count)), staged, "fitting candidates")
        searched: set[int] = set()
        while staged and (leaders := {i for name in criteria for i in self._leaders(name)} - searched):
            self._fit_all(sorted(leaders), False, "searching the leaders")
            searched |= leaders

    def _leaders(self, criterion: str) -> list[int]:
        ranked = sorted(
            (standing(fit, getattr(fit, criterion), criterion), i) for i, fit in enumerate(self.fits) if fit
        )
        near = [i for (tier, score), i in ranked[:MOST_LEADERS] if tier == 0 and score < ranked[0][0][1] + NEAR]
        return near if len(near) > LEADERS else [i for _, i in ranked[:LEADERS]]

    def _fit_all(self, positions: list[int], quick: bool, stage: str) -> None:
        done = itertools.count(1)

        def one(i: int) -> None:
            self._fit(i, quick)
            self.progress(stage, next(done), len(positions))

        self.progress(stage, 0, len(positions))
        remote.spread(one, positions, self.judge.client)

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
