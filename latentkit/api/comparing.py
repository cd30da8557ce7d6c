"""Comparing models: by a criterion, and by a test."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from latentkit._util.checks import one_of
from latentkit._util.progress import Progress
from latentkit.api.keywords import showing_keywords
from latentkit.api.result import Fit, as_fit
from latentkit.api.selection import Selection, selection_of, with_winner
from latentkit.core.model import Model
from latentkit.fitting.fitter import require_model
from latentkit.fitting.options import Keywords, Options
from latentkit.selection.criteria import CRITERIA, Candidates
from latentkit.selection.sweep import fit_candidates
from latentkit.uncertainty.ratio import RatioTest, ratio_test

MAX_CANDIDATES = 10_000


@showing_keywords
def select(
    models: Iterable[Model], data: Any, *, criterion: str | Sequence[str] = "bic", **keywords: Unpack[Keywords]
) -> Selection:
    """Fit each of several models and rank them.

    A candidate that cannot be fitted or scored, or whose fit is unsound, keeps its row and its reason. It cannot win
    while a sound one exists.

    Args:
        models: the candidates.
        data: as for `fit`, whose keywords it takes.
        criterion: "bic", "icl", "aic", "silhouette" or "cv", which is the held-out log-likelihood. Of a list, the
            first ranks and all are in the table.

    Example:
        >>> x = np.random.default_rng(0).normal([[0], [6]] * 100, 1)
        >>> lk.select([lk.GaussianMixture(k) for k in (1, 2, 3)], x).best.name
        "GaussianMixture(2, 'full')"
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
    candidates = Candidates.of(models, data, options, criteria)
    with Progress(options.progress) as progress:
        fits, errors = fit_candidates(candidates, criteria, progress, candidates.fit)
        scores = {name: candidates.scores(name, fits, progress) for name in criteria}
    return with_winner(selection_of(fits, errors, criteria[0], scores, candidates))


@showing_keywords
def likelihood_ratio_test(
    smaller: Model | Fit, larger: Model | Fit, data: Any, *, n_draws: int = 199, **keywords: Unpack[Keywords]
) -> RatioTest[Fit]:
    """Test one model against a larger one by the parametric bootstrap, such as K components against K + 1.

    Both are fitted to the data, and in the same way to each data set that is simulated from the smaller fit.

    Args:
        smaller: the null model. Of a `Fit`, the model, the columns, the fixed values and the prior are used.
        larger: the alternative, likewise.
        data: in memory, as for `fit`, whose keywords it takes.
        n_draws: the number of simulated data sets.

    Example:
        >>> one, two = lk.Mixture(lk.Poisson(), 1), lk.Mixture(lk.Poisson(), 2)
        >>> lk.likelihood_ratio_test(one, two, [0, 1, 0, 2, 1, 9, 12, 8, 11], n_draws=19).p_value
        0.05
    """
    test = ratio_test(smaller, larger, data, n_draws, keywords)
    return RatioTest(as_fit(test.smaller), as_fit(test.larger), test.statistic, test.null, test.n_failed)
