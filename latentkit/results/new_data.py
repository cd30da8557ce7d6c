"""New data, read as a fit's own data was read.

A table that has the columns which gave the fit its groups, covariates or extras gives them again.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit._util.checks import counted, known_keywords, listed
from latentkit.data.conditions import covariate_source, refuse_reordered
from latentkit.data.dataset import Dataset
from latentkit.data.intake import Empty
from latentkit.data.schema import Labels, factorise
from latentkit.data.tables import Source, TableSource, as_numbers, as_source, is_table
from latentkit.reading.rows import DATA_KEYWORDS, Given, read, refuse_unread, refuse_unsuitable
from latentkit.results.record import Record, in_time, inputs_of, internal, schema_of


def _given(keywords: Mapping[str, Any]) -> Given:
    return Given(**{name: value for name, value in keywords.items() if name != "columns"})


def modelled_columns(fit: Record, data: Any, keywords: Mapping[str, Any]) -> Source:
    """The model's columns of `data`: by name from a table, and otherwise by position."""
    columns, table, picked = keywords.get("columns"), is_table(data), internal(fit).picked
    besides = _given(keywords).columns() if table else ()
    source = as_source(data, fit.columns if columns is None and table else columns, besides)
    if columns is None and picked and source.shape[1] == picked.out_of and not source.columns:
        source = as_source(data, picked.positions)
    if source.columns != fit.columns and sorted(source.columns or ()) == sorted(fit.columns or ()):
        source = as_source(data, fit.columns)
    if source.shape[1] != fit.n_columns:
        names = f" ({listed(fit.columns)})" if fit.columns else ""
        raise ValueError(
            f"The model has {fit.n_columns} columns{names}, but the data has {source.shape[1]}. "
            f"Pass rows by columns; one row has shape (1, {fit.n_columns})."
        )
    return source


def read_data(
    fit: Record, data: Any, keywords: Mapping[str, Any], keep_empty: bool = False, weighted: bool = False
) -> Dataset:
    """The data, checked against the model. The steps of a sequence that have no values are always kept."""
    known_keywords(keywords, [*DATA_KEYWORDS, "weights"] if weighted else DATA_KEYWORDS)
    source, given, schema, lags = (
        modelled_columns(fit, data, keywords),
        _given(keywords),
        schema_of(fit),
        inputs_of(fit).lags,
    )
    if given.groups is None and given.lengths is None and fit.groups is not None and source.columns is not None:
        given = given._replace(groups=_remembered_groups(source, fit.groups))
    covariates, extras = _covariates_and_extras(fit, source, keywords)
    if lacking := [name for name in fit.extras if name not in extras]:
        raise ValueError(f"The model was fitted with extras[{lacking[0]!r}], so pass that too.")
    given = given._replace(extras=extras)
    refuse_reordered(data, given.by_name())
    labels = {j: Labels(alphabet) for j, alphabet in enumerate(schema.alphabets) if alphabet}
    padded = getattr(data, "ndim", None) == 3  # where steps with no values at the end only fill the array up
    empty = Empty.ALL if (keep_empty or (in_time(fit) and not padded)) and not lags else None
    dataset = read(fit.model, source, fit.dtype, labels, given._replace(covariates=covariates), lags, schema, empty)
    _refuse_other_covariates(fit, dataset)
    refuse_unsuitable(fit.model, dataset, schema)
    return dataset


def read_inputs(fit: Record, data: Any, keywords: Mapping[str, Any], n: int | None = None) -> Dataset:
    """Rows that have covariates and extras, and zeros for modelled values and lags. One row stands for all `n`.

    `data` is None, a table with the covariates among its columns, or the covariates themselves.
    """
    known_keywords(keywords, [name for name in DATA_KEYWORDS if name != "labels"])
    by_name = isinstance(data, Source) or (is_table(data) and np.ndim(data) == 2 and fit.covariates is not None)
    if data is not None and not by_name and keywords.get("covariates") is None and fit.n_covariates:
        keywords = {**keywords, "covariates": data}
    table = data if by_name or (is_table(data) and not fit.n_covariates) else None
    if table is None and is_table(keywords.get("covariates")) and np.ndim(keywords["covariates"]) == 2:
        table = keywords["covariates"]
    source = table if isinstance(table, Source | None) else TableSource(table, [], ())
    covariates, extras = _covariates_and_extras(fit, source, keywords)
    extras = {k: as_numbers(v, k) if source is None else source.values(k, v) for k, v in extras.items()}
    sizes = [len(v) for v in extras.values() if v.ndim] + [each.shape[0] for each in (covariates, source) if each]
    zeros = as_source(np.zeros((sizes[0] if sizes else 1, fit.n_columns)))
    zeros.place = source.place if source else zeros.place
    dataset = read(fit.model, zeros, fit.dtype, {}, Given(covariates=covariates, extras=extras)).ungrouped
    _refuse_other_covariates(fit, dataset)
    refuse_unsuitable(fit.model, dataset, None)
    if n is not None and dataset.n not in (1, n):
        raise ValueError(f"{n:,} rows were asked for, but the covariates and extras have {dataset.n:,}.")
    return dataset.repeated(n or dataset.n, inputs_of(fit).lags)


def _remembered_groups(source: Source, column: str) -> str | None:
    """The column, unless the data is a list of tables, each of which is one sequence."""
    if (lengths := source.place.lengths) is None:
        if not source.column_of(column):
            raise ValueError(
                f"The model was fitted with groups={column!r}, and this table has no such column. Pass groups=, or "
                "for one sequence a list that holds it."
            )
        return column
    if source.column_of(column):
        changes = np.flatnonzero(np.diff(factorise(source.raw(column))[0])) + 1
        if len(within := np.setdiff1d(changes, np.cumsum(lengths))):
            place = source.place(int(within[0]))
            raise ValueError(f"Each table of a list is one sequence, but {column!r} changes at {place}.")
    return None


def _covariates_and_extras(
    fit: Record, source: Source | None, keywords: Mapping[str, Any]
) -> tuple[Source | None, dict[str, Any]]:
    covariates, extras = keywords.get("covariates"), keywords.get("extras")
    refuse_unread([fit.model], None if fit.n_covariates else covariates, extras)
    if covariates is None and fit.n_covariates:
        if source is None or source.columns is None or fit.covariates is None:
            raise ValueError(f"The model depends on {_named_covariates(fit)}. Pass covariates=.")
        covariates = list(fit.covariates)
    remembered = {name: column for name, column in fit.extras.items() if source and source.column_of(column)}
    if covariates is not None:
        covariates = covariate_source(source, covariates, fit.covariates, choose=True)
    return covariates, {**remembered, **(extras or {})}


def _named_covariates(fit: Record) -> str:
    return counted(fit.n_covariates, "covariate") + (f" ({listed(fit.covariates)})" if fit.covariates else "")


def _refuse_other_covariates(fit: Record, dataset: Dataset) -> None:
    if dataset.schema.n_covariates != fit.n_covariates:
        raise ValueError(
            f"The model has {_named_covariates(fit)}, but {dataset.schema.n_covariates} were given. "
            f"Pass rows by covariates; one row has shape (1, {fit.n_covariates})."
        )
