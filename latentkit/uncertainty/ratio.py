"""The likelihood-ratio test by parametric bootstrap (McLachlan, 1987)."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from latentkit._util.checks import whole_number
from latentkit._util.progress import Progress
from latentkit._util.seeding import generator
from latentkit._util.threads import parallel_map
from latentkit.core.model import Model
from latentkit.data.dataset import Dataset
from latentkit.fitting.fitter import require_model
from latentkit.fitting.options import Options
from latentkit.results.record import Record, fixed_and_prior
from latentkit.selection.criteria import Candidates
from latentkit.streams.sources import unmapped
from latentkit.uncertainty.bootstrap import MAX_DRAWS
from latentkit.uncertainty.draws import simulator
from latentkit.uncertainty.fitted import refuse_other_units, remembered

R = TypeVar("R", bound=Record)


@dataclass(frozen=True, repr=False)
class RatioTest(Generic[R]):
    """What `likelihood_ratio_test` returns.

    Attributes:
        smaller: the fit of the null model.
        larger: the fit of the alternative.
        statistic: twice the gain in log-likelihood.
        null: the statistic on each data set that was simulated from the smaller fit.
        n_failed: the data sets to which the smaller model had no sound fit, and that were left out.
    """

    smaller: R
    larger: R
    statistic: float
    null: np.ndarray
    n_failed: int

    @property
    def p_value(self) -> float:
        """The share of data sets, counting the real one, whose statistic is at least the real one's."""
        return (1 + int(np.count_nonzero(self.null >= self.statistic))) / (1 + len(self.null))

    def __repr__(self) -> str:
        failed = f"; {self.n_failed} more failed" if self.n_failed else ""
        return (
            f"{self.smaller.name} against {self.larger.name}: statistic {self.statistic:.2f}, p = {self.p_value:.3g} "
            f"from {len(self.null):,} draws{failed}"
        )


def ratio_test(
    smaller: Model | Record, larger: Model | Record, data: Any, n_draws: int, keywords: Mapping[str, Any]
) -> RatioTest[Record]:
    n_draws = whole_number("n_draws", n_draws, 1, MAX_DRAWS)
    pair = smaller, larger
    models = [each.model if isinstance(each, Record) else each for each in pair]
    for model in models:
        require_model(model)
    fits = [each for each in pair if isinstance(each, Record)]
    given = dict(keywords)
    if fits:
        given = {"keep_codes": True} | remembered(fits[-1], data, given)
    options = Options.of(given, models)
    if not options.searches:
        raise ValueError("The test cannot use a given init, which has seen the data. Leave init out.")
    candidates = Candidates.of(models, unmapped(data), options, ["bic"])
    if candidates.streams or candidates.from_moments or candidates.datasets[0].schema != candidates.datasets[1].schema:
        raise ValueError("The test needs rows in memory, and two models that read it alike.")
    candidates_for = [candidates, candidates]  # each model keeps the fixed values and the prior of its own fit
    for i, each in enumerate(pair):
        if isinstance(each, Record):
            rows = candidates.datasets[i]
            refuse_other_units(each, rows, options)
            of_data = rows.schema.names, rows.total_weight, rows.counts.n_labelled
            if (each.columns, each.n_obs, each.n_labelled) != of_data:
                raise ValueError(f"{each.name} was fitted to other data. Pass the same columns, weights and labels.")
            candidates_for[i] = Candidates(
                models, candidates.datasets, Options.of(fixed_and_prior(each) | given, models)
            )

    def fitted(i: int, rows: Dataset) -> Record:
        return candidates_for[i].fitter(models[i], rows).fit()

    null, other = (fitted(i, rows) for i, rows in enumerate(candidates.datasets))
    for fit in (null, other):
        if not fit.sound:
            raise ValueError(f"{fit.name} has no sound fit to test: {fit.message}")
    if (null.n_params or 0) >= (other.n_params or np.inf):
        raise ValueError(f"The smaller model comes first, but {null.name} has no fewer parameters than {other.name}.")
    draw = simulator(null, candidates.datasets[1])
    done = itertools.count(1)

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


def _statistic(smaller: Record, larger: Record) -> float | None:
    """Twice the gain in log-likelihood. It is None if the smaller fit is unsound, and 0 if only the larger one is."""
    gain = (larger.log_likelihood or 0) - (smaller.log_likelihood or 0)
    if not smaller.sound:
        return None
    return 2 * max(gain, 0.0) if larger.sound else 0.0
