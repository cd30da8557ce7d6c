"""The likelihood-ratio test by parametric bootstrap (McLachlan, 1987)."""

import itertools
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from latentkit.checks import whole_number
from latentkit.data.dataset import Dataset
from latentkit.engine.contract import Model
from latentkit.fitting import require_model
from latentkit.options import Keywords, Options
from latentkit.progress import Progress
from latentkit.result import Fit
from latentkit.seeding import generator
from latentkit.selection.criteria import Judge
from latentkit.streams.parts import unmapped
from latentkit.threads import parallel_map
from latentkit.uncertainty.bootstrap import MAX_DRAWS
from latentkit.uncertainty.draws import simulator
from latentkit.uncertainty.subject import refuse_other_units, remembered


@dataclass(frozen=True, repr=False)
class RatioTest:
    smaller: Fit
    larger: Fit
    statistic: float  # twice the gain in log-likelihood
    null: np.ndarray  # the statistic on each data set that was simulated from the smaller fit
    n_failed: int  # data sets to which the smaller model had no sound fit, and that were left out

    @property
    def p_value(self) -> float:
        return (1 + int(np.count_nonzero(self.null >= self.statistic))) / (1 + len(self.null))

    def __repr__(self) -> str:
        return (
            f"{self.smaller.name} against {self.larger.name}: statistic {self.statistic:.2f}, p = {self.p_value:.3g} "
            f"from {len(self.null):,} draws" + f"; {self.n_failed} more failed" * bool(self.n_failed)
        )


def likelihood_ratio_test(
    smaller: Model | Fit, larger: Model | Fit, data: Any, *, n_draws: int = 199, **keywords: Unpack[Keywords]
) -> RatioTest:
    """Test `smaller` against `larger`, such as K components against K + 1. Takes `fit`'s keywords.

    Both are fitted to `data`, and in the same way to `n_draws` data sets that are simulated from the smaller fit. Of a
    `Fit`, the model, the columns, the fixed values and the prior are used.
    """
    n_draws, pair = whole_number("n_draws", n_draws, 1, MAX_DRAWS), (smaller, larger)
    models = [each.model if isinstance(each, Fit) else each for each in pair]
    for model in models:
        require_model(model)
    fits, given = [each for each in pair if isinstance(each, Fit)], dict(keywords)
    given = {"keep_codes": True} | remembered(fits[-1], data, given) if fits else given
    options = Options.of(given, models)
    if not options.searches:
        raise ValueError("The test cannot use a given init, which has seen the data. Leave init out.")
    judge = Judge.of(models, unmapped(data), options, ["bic"])
    if judge.streams or judge.from_moments or judge.datasets[0].schema != judge.datasets[1].schema:
        raise ValueError("The test needs rows in memory, and two models that read it alike.")
    judges = [judge, judge]
    for i, each in enumerate(pair):
        if isinstance(each, Fit):
            refuse_other_units(each, rows := judge.datasets[i], options)
            if (each.columns, each.n_obs, each.n_labelled) != (
                rows.schema.names,
                rows.total_weight,
                rows.census.n_labelled,
            ):
                raise ValueError(f"{each.name} was fitted to other data. Pass the same columns, weights and labels.")
            judges[i] = Judge(models, judge.datasets, Options.of(each.terms | given, models))

    def fitted(i: int, rows: Dataset) -> Fit:
        return judges[i].fitter(models[i], rows).fit()

    null, other = (fitted(i, rows) for i, rows in enumerate(judge.datasets))
    for fit in (null, other):
        if not fit.sound:
            raise ValueError(f"{fit.name} has no sound fit to test: {fit.message}")
    if (null.n_params or 0) >= (other.n_params or np.inf):
        raise ValueError(f"The smaller model comes first, but {null.name} has no fewer parameters than {other.name}.")
    draw, done = simulator(null, judge.datasets[1]), itertools.count(1)

    def one(number: int) -> float | None:
        rows = draw(generator(options.seed, 3, number))
        progress("simulating", next(done), n_draws)
        try:
            return _statistic(fitted(0, rows), fitted(1, rows))
        except ValueError:  # such as a column of counts that came out constant
            return None

    with Progress(options.progress) as progress:
        found = [value for value in parallel_map(one, range(n_draws)) if value is not None]
    if not found:
        raise ValueError(f"{null.name} has no sound fit to any of the data sets that were simulated from it.")
    return RatioTest(null, other, _statistic(null, other) or 0.0, np.array(found), n_draws - len(found))


def _statistic(smaller: Fit, larger: Fit) -> float | None:
    """Where the larger model only collapses, it has nothing sound to add."""
    gain = (larger.log_likelihood or 0) - (smaller.log_likelihood or 0)
    return 2 * max(gain, 0.0) * larger.sound if smaller.sound else None
