"""The result of a fit, as users meet it. Each method only calls a function of the record."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from latentkit._util.checks import one_of
from latentkit._util.typesetting import as_html, as_text
from latentkit.api.keywords import showing_keywords
from latentkit.reading.rows import Columns, DataKeywords, UpdateKeywords, WeightedKeywords
from latentkit.reports import summary, table
from latentkit.results import imputing, predicting, sampling, sequences
from latentkit.results.record import Record, field_values
from latentkit.results.sequences import Forecast
from latentkit.results.streamed import Method, by_piece, for_all_rows
from latentkit.uncertainty.errors import Bootstrap, StandardErrors

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BY_ROW: dict[str, Method] = {
    "predict": predicting.predict,
    "posterior": predicting.posterior,
    "log_prob": predicting.log_prob,
    "distances": predicting.distances,
    "predict_mean": predicting.predict_mean,
    "predict_variance": predicting.predict_variance,
    "filter": sequences.filter_states,
}


class Fit(Record):
    """A model with its parameters, as `fit`, `load` and `from_estimates` return it. Print it for a summary.

    The methods that take data accept the keywords of `fit` that describe data. A table that has the columns which
    gave the fit its groups, covariates or extras gives them again. What describes the data or the run is None in a
    fit that `from_estimates` made.

    Attributes:
        model: the model that was fitted.
        estimates: the parameters in the data's units, by name. The model's help gives the keys and the shapes.
        params: the same, as the model's own methods take them. Neither can be changed.
        log_likelihood: of all rows, without any prior.
        hard_log_likelihood: that, plus the log of each row's largest posterior probability.
        objective: what the algorithm maximised.
        n_params: the number of free parameters.
        diagnostics: the model's further results, such as the test of a factor analysis.
        status: "converged", "max_passes", "collapsed", "decreased" or "non_finite".
        message: the cause of that status, any remedy, and anything else that the user should know.
        n_passes: the M-steps of the winning run.
        history: the objective after each of them.
        search: the counts of starts and of moves, or None if the start was given.
        n_obs: the total weight of the rows that were fitted.
        n_groups: the number of groups or sequences.
        n_empty: the number of rows with no values, which were left out.
        n_missing: the weighted count of missing cells in the other rows.
        n_labelled: the number of rows whose component was known.
        n_columns: the number of modelled columns.
        columns: their names, if they had any.
        alphabets: for each column, its symbols if it holds labels. None if no column does.
        n_covariates: the number of covariates.
        covariates: their names, if they had any.
        extras: for each key of the extras, the column that it came from.
        groups: the column that told the groups apart.
        weights: the column that gave the weights.
        survey: whether the weights were a survey's.
        classes: the names of the first components, if the known labels were text.
        fixed: for each estimate that was held, the positions of its held entries once it is flattened.
        prior: the settings of the prior, if there was one.
        dtype: "float64" or "float32".

    Example:
        >>> fit = lk.fit(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11])
        >>> fit.estimates["rates"].round(1).tolist(), fit.n_params
        ([[0.8], [10.0]], 3)
    """

    @showing_keywords
    def predict(self, data: Any = None, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Each row's most probable latent value.

        Returns:
            Each row's component, its state on the most probable path, or its factor scores as rows by factors. A row
            with no values gets -1, or NaN.
        """
        return for_all_rows(predicting.predict, self, data, keywords)

    @showing_keywords
    def posterior(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """The probability of each component, given the row or, for an HMM, its whole sequence.

        Returns:
            Rows by components. In a plain mixture, a row with no values gets the proportions.
        """
        return for_all_rows(predicting.posterior, self, data, keywords)

    @showing_keywords
    def log_prob(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """The log density of each independent unit.

        Returns:
            One value for each row or, for an HMM, each sequence. It is 0 for one with no values.
        """
        return for_all_rows(predicting.log_prob, self, data, keywords)

    @showing_keywords
    def distances(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For K-means and soft K-means, the Euclidean distance to each centre, as rows by components."""
        return for_all_rows(predicting.distances, self, data, keywords)

    @showing_keywords
    def predict_mean(self, data: Any = None, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """The mean of each row's modelled values, given its covariates.

        Args:
            data: the covariates, or a table that holds them. An HMM or an autoregression needs the modelled values
                too, and predicts each step from those before it.

        Returns:
            One value for each row, or rows by columns.
        """
        return for_all_rows(predicting.predict_mean, self, data, keywords)

    @showing_keywords
    def predict_variance(self, data: Any = None, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """The variance about `predict_mean`, within and between components, in the same shape."""
        return for_all_rows(predicting.predict_variance, self, data, keywords)

    @showing_keywords
    def gate_probabilities(self, data: Any = None, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """What the gate makes of the covariates alone.

        Returns:
            Rows by components. For an HMM, the transition matrix out of each row.
        """
        return predicting.gate_probabilities(self, data, keywords)

    @showing_keywords
    def batches(self, data: Any, method: str = "predict", **keywords: Unpack[DataKeywords]) -> Iterator[np.ndarray]:
        """Yield a method's result for each piece of the data in turn, so that the whole is never in memory.

        Args:
            data: a path, a memory map or a function that yields batches.
            method: "predict", "posterior", "log_prob", "distances", "predict_mean", "predict_variance" or "filter".
        """
        return by_piece(_BY_ROW[one_of("method", method, _BY_ROW)], self, data, keywords)

    @showing_keywords
    def impute(self, data: Any, *, draws: int | None = None, seed: int = 0, **keywords: Unpack[DataKeywords]) -> Any:
        """Fill in the missing cells, given the rest of each row or sequence.

        Args:
            data: an array, a table or a list of sequences.
            draws: for multiple imputation, the number of copies whose missing cells are drawn jointly.
            seed: for those draws.

        Returns:
            A copy of `data` with each missing cell's mean, and each missing label's most probable symbol. With
            `draws`, a list of copies.
        """
        return imputing.impute(self, data, draws, seed, keywords)

    @showing_keywords
    def sample(
        self,
        n: int | Sequence[int] | None = None,
        *,
        seed: int = 0,
        after: Any = None,
        **keywords: Unpack[DataKeywords],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw new rows from the model.

        Args:
            n: the number of rows; by default one for each row of `covariates`. For an HMM or an autoregression they
                are one sequence, and a list of lengths gives several, one after another.
            seed: the same seed gives the same rows.
            after: a sequence from whose end each new one goes on: data, or a dict of `data` and its keywords.

        Returns:
            The rows by columns, and their latent values.
        """
        return sampling.sample(self, n, seed, after, keywords)

    @showing_keywords
    def filter(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For an HMM, the probability of each state given the sequence up to that step only, as steps by states."""
        return for_all_rows(sequences.filter_states, self, data, keywords)

    @showing_keywords
    def sample_paths(self, data: Any, n: int = 1, *, seed: int = 0, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For an HMM, `n` paths of states that are drawn from their posterior, as paths by steps."""
        return sequences.sample_paths(self, data, n, seed, keywords)

    @showing_keywords
    def forecast(self, data: Any, steps: int, **keywords: Unpack[DataKeywords]) -> Forecast:
        """For an HMM, the probabilities of the states and the means of the `steps` steps after each sequence."""
        return sequences.forecast(self, data, steps, keywords)

    def stationary(self) -> np.ndarray:
        """For an HMM, the long-run share of steps in each state."""
        return sequences.stationary(self)

    def table(self, errors: StandardErrors | Bootstrap | None = None) -> "pd.DataFrame":
        """The estimates as a tidy table, with one value in each row.

        Args:
            errors: what `standard_errors` or `bootstrap` returned. It adds the columns standard_error and note, and
                for the bootstrap low and high, which are the ends of a 95% interval.

        Returns:
            A table with the columns parameter, component, row, column and value.
        """
        return table.tidy(self, errors)

    def summary(self, errors: StandardErrors | Bootstrap | str | None = None) -> str:
        """What `print` shows. With `errors`, also each estimate beside its error, or a text on why there are none."""
        return as_text(summary.summary(self, errors))

    @showing_keywords
    def standard_errors(
        self, data: Any, *, sandwich: bool | None = None, **keywords: Unpack[WeightedKeywords]
    ) -> StandardErrors:
        """Standard errors from the observed information.

        Args:
            data: the data that was fitted, in memory or not, with the same keywords.
            sandwich: make them hold even if the model is wrong, and allow for any dependence within groups. That is
                the default for survey weights.

        Returns:
            A dict that is keyed and shaped like `estimates`.
        """
        from latentkit.uncertainty.information import standard_errors

        return standard_errors(self, data, sandwich, keywords)

    @showing_keywords
    def bootstrap(
        self,
        data: Any,
        n_draws: int = 999,
        *,
        kind: str = "weights",
        seed: int = 0,
        progress: bool | None = None,
        **keywords: Unpack[WeightedKeywords],
    ) -> Bootstrap:
        """Fit the model to data sets like the one that was fitted, for standard errors and intervals.

        Args:
            data: the data that was fitted, in memory, with the same keywords.
            n_draws: the number of data sets.
            kind: "weights" resamples whole rows, groups or sequences, and "parametric" simulates them.
            seed: the same seed gives the same draws.
            progress: show a progress bar. By default, only on long work in a terminal or a notebook.
        """
        from latentkit.uncertainty.bootstrap import bootstrap

        return bootstrap(self, data, n_draws, kind, seed, progress, keywords)

    @showing_keywords
    def plot(
        self,
        data: Any = None,
        kind: str | Sequence[str] | None = None,
        *,
        show: Columns | None = None,
        ax: "Axes | None" = None,
        **keywords: Unpack[DataKeywords],
    ) -> "Figure":
        """Draw what suits the model. Of many rows it shows a sample.

        Args:
            data: by default, the rows that were fitted.
            kind: one or more of "clusters", "density", "profiles", "states", "transitions", "experts", "gate",
                "loadings", "silhouette", "dendrogram" and "convergence".
            show: the columns or the covariate to put on the axes.
            ax: Matplotlib axes on which to draw the first kind.
        """
        from latentkit.plots.fits import plot_fit

        return plot_fit(self, data, kind, show, ax, keywords)

    @showing_keywords
    def update(self, batch: Any, *, step: float | None = None, **keywords: Unpack[UpdateKeywords]) -> "Fit":
        """Take in new rows by one step of online EM.

        Args:
            batch: the new rows.
            step: their share of the statistics. By default that is their share of all rows so far. A constant forgets
                the past, and so follows data that drifts.

        Returns:
            A new fit, which has no log-likelihood and no criteria.
        """
        from latentkit.fitting.updating import updated

        return updated(self, batch, step, keywords)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to `path`, whole or not at all, for `load`. The file holds none of the rows."""
        from latentkit.results.saving import save

        save(self, path)

    def __repr__(self) -> str:
        return as_text(summary.summary(self))

    def _repr_html_(self) -> str:
        return as_html(summary.summary(self))


def as_fit(record: Record) -> Fit:
    return record if isinstance(record, Fit) else Fit(**field_values(record))
