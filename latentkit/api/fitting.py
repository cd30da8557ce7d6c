"""The ways to get a `Fit`: from data, from a file and from known parameters."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, cast

from latentkit._util.progress import Progress
from latentkit.api.keywords import showing_keywords
from latentkit.api.result import Fit, as_fit
from latentkit.core.model import Model
from latentkit.engine.online import OnlineEM
from latentkit.fitting.fitter import Fitter, require_model, warn_unless_converged
from latentkit.fitting.options import Keywords, Options


@showing_keywords
def fit(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Fit:
    """Fit a model by maximum likelihood, searching among starts for the best sound optimum.

    Args:
        model: such as `lk.GaussianMixture(3)`.
        data: an array or a table, in which NaN is a missing cell. A path, a memory map over 512 MB, a function that
            yields batches or a Dask collection is read anew in every pass.

    Keyword Args:
        columns (Columns): the columns to model. By default, all but those that other keywords name.
        covariates (Values): what the data is conditioned on: an array, a table or names of columns.
        extras (Mapping): other values for each row, or names of columns, under keys such as "trials" or "offset".
        groups (Values): an id for each row, or the name of a column, that tells sequences or subjects apart.
        lengths (Values): the same by the number of rows in each. Or pass `data` as a list of arrays or tables.
        labels (Values): known components, as numbers from 0 or as names, with -1 or a missing value for unknown.
        weights (Values): one for each row or group, or the name of a column. A weight of 2 equals a repeat.
        survey_weights (Values): weights that correct for sampling. They are rescaled to sum to the number of rows.
        init (Any): a label for each row, a dict of estimates or an earlier fit, and then there is no search. Or the
            name of a kind of start.
        fixed (Mapping): the estimates to hold, with NaN for the entries that stay free.
        prior (Prior | bool): True, or a `Prior`, for the posterior mode under priors that are scaled to the data.
        n_starts (int): the starts to race. By default it suits the data's size; 1 means one start and no moves.
        algorithm (Algorithm): `Squarem()` by default, or `EM()`, `HardEM()`, `StochasticEM()`, `AnnealedEM()` or
            `OnlineEM()`.
        max_passes (int): the most M-steps in a run.
        tol (float): stop when the log-likelihood is estimated to be this near its limit; 0 never stops early.
        seed (int): the same seed on the same machine gives the same bits.
        dtype (str): "float64" or "float32".
        progress (bool): show a progress bar. By default, only on long work in a terminal or a notebook.
        checkpoint (str): a file in which to keep the fit's progress. The same call resumes from it.
        keep_codes (bool): take far, repeated values such as -99 for real ones. By default they are an error.

    Returns:
        The fit. If it did not converge to a sound optimum, a `FitWarning` says why.

    Raises:
        ValueError: if the data or a keyword does not suit the model. The message names the cause.

    Example:
        >>> x = np.random.default_rng(0).normal([[0], [6]] * 100, 1)
        >>> fit = lk.fit(lk.GaussianMixture(2), x)
        >>> fit.converged, fit.predict(x).shape
        (True, (200,))
    """
    require_model(model)
    options = Options.of(keywords, [model])
    if isinstance(data, Iterator) and isinstance(options.algorithm, OnlineEM):
        from latentkit.fitting.updating import once_through

        def begin(first: Any, own: Mapping[str, Any]) -> Fit:
            return fit(model, first, **cast(Keywords, {**keywords, **own}))

        return once_through(begin, data, options)
    with Progress(options.progress) as progress:
        record = Fitter(model, options.datasets([model], data)[0], options).fit(progress=progress)
    warn_unless_converged(record)
    return as_fit(record)


@showing_keywords
def steps(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Iterator[Fit]:
    """Like `fit`, but yield the fit at the start and after each pass. A search runs first and supplies the start.

    Args:
        model: the model to fit.
        data: as for `fit`, whose keywords it takes.

    Example:
        >>> passes = list(lk.steps(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11]))
        >>> passes[-1].converged
        True
    """
    require_model(model)
    options = Options.of(keywords, [model])
    return map(as_fit, Fitter(model, options.datasets([model], data)[0], options).steps())


def from_estimates(
    model: Model,
    estimates: Mapping[str, Any],
    *,
    columns: Sequence[str] | int | None = None,
    covariates: Sequence[str] | int | None = None,
    extras: Sequence[str] = (),
) -> Fit:
    """A fit that predicts and samples with known parameters.

    Args:
        model: the model that the parameters belong to.
        estimates: keyed and shaped like `Fit.estimates`.
        columns: the names of the data's columns, or their number. It is needed only if the estimates do not show it.
        covariates: likewise.
        extras: the keys of the extras that the model is to take.

    Example:
        >>> truth = lk.from_estimates(lk.Mixture(lk.Poisson(), 2), {"proportions": [0.7, 0.3], "rates": [[1], [9]]})
        >>> x, components = truth.sample(500)
    """
    from latentkit.results.known import record_of_estimates

    require_model(model)
    return as_fit(record_of_estimates(model, estimates, columns, covariates, extras))


def load(path: str | os.PathLike[str], *, model: Model | None = None) -> Fit:
    """Read a fit that `Fit.save` wrote. No code in the file is run.

    Args:
        path: the file.
        model: the model again, if it has a part or a network of your own. Those are not stored.

    Raises:
        ValueError: if the file is damaged, is from a later version, or holds another model.

    Example:
        >>> lk.fit(lk.KMeans(2), [0.0, 1.0, 10.0, 12.0]).save("centres.npz")
        >>> lk.load("centres.npz").name
        'KMeans(2)'
    """
    from latentkit.results.saving import read_saved

    return as_fit(read_saved(path, model))
