"""What the command line writes: tables with one line per row of the input, and a fit as JSON."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import latentkit as lk
from latentkit.api.selection import Selection
from latentkit.core.records import Units
from latentkit.data.codes import refuse_codes
from latentkit.data.columns import ColumnKind, choose_columns, respelled
from latentkit.data.files.notation import Notation
from latentkit.data.files.options import ReadOptions
from latentkit.data.files.reader import TableFile, announce
from latentkit.data.intake import as_dataset
from latentkit.data.notes import Notes
from latentkit.data.tables import Frame, TableSource
from latentkit.results.record import in_time, is_conditional
from latentkit.results.saving import facts
from latentkit.results.streamed import pieces_for, read_like
from latentkit.streams.readers import Files
from latentkit.uncertainty.errors import Bootstrap, StandardErrors


def scanned(fitted: lk.Fit, path: Path, options: dict[str, Any], groups: str | None, others: Sequence[str]) -> Files:
    """Open the file so that it is read in the same way as the data that was fitted."""
    return read_like(fitted, lk.scan(path, **options), [groups, *others]).with_text(groups or fitted.groups)


def tables(fitted: lk.Fit, files: Files, groups: str | None, stream: bool) -> Iterator[Frame]:
    """Yield the whole table or, with `stream`, pieces of it that do not split any sequence."""
    if not stream:
        yield respelled(lk.read_table(files.path, **files.options), files.spellings)
        return
    piece = None
    for piece in pieces_for(fitted, files, {"groups": groups}):
        yield piece.data
    if piece is None:
        raise ValueError(f"{files.path} has no rows.")


def modelled(fitted: lk.Fit, table: Frame, named: Sequence[str], groups: str | None, path: Path) -> list[str]:
    """The names of the columns to model. The list is empty if the table has only covariates."""
    if fitted.covariates and not named and not any(name in table for name in fitted.columns or ()):
        return []
    roles = {groups or fitted.groups: "groups"}
    return choose_columns(table, named or fitted.columns, roles, ColumnKind.by([fitted.model]), path)[0]


def refuse_codes_in(fitted: lk.Fit, table: Frame, columns: Sequence[str]) -> None:
    """Check the numeric columns and covariates for codes that stand for missing values, as a fit does."""
    names = [name for name in [*columns, *(fitted.covariates or ())] if name in table]
    names = [name for name in names if table[name].dtype.kind in "iuf" and name not in _label_columns(fitted)]
    if names:
        refuse_codes(as_dataset(TableSource(table, names, (), first_row=1), np.dtype(np.float64)))


def _label_columns(fitted: lk.Fit) -> set[str]:
    return {name for name, alphabet in zip(fitted.columns or (), fitted.alphabets or (), strict=False) if alphabet}


def predictions(fitted: lk.Fit, pieces: Iterable[Frame], columns: list[str], groups: str | None) -> Iterator[Frame]:
    done = 0
    for table in pieces:
        source = TableSource(table.reset_index(drop=True), columns, (), first_row=done + 1)
        predict = _latent if columns else _means
        found = predict(fitted, source, groups or fitted.groups)
        yield found.assign(row=found["row"] + done)
        done += len(table)


def imputed(fitted: lk.Fit, files: Files, labels: str | None, seed: int | None, keep_codes: bool) -> tuple[Frame, str]:
    """The file's table with its missing cells filled, and the delimiter to write it with.

    The other cells keep their original text. The filled cells are conditional means or, with a `seed`, random draws.
    """
    file = TableFile(files.path, Notation(ReadOptions(**files.options)))
    (read,) = file.tables()
    announce(files.path, file.notation.assumed)
    given = respelled(read, files.spellings)
    if not keep_codes:
        refuse_codes_in(fitted, given, fitted.columns or ())
    filled = fitted.impute(given, labels=labels, draws=None if seed is None else 1, seed=seed or 0)
    if seed is not None:
        filled = filled[0]
    written = file.as_written().loc[given.index]
    commas = file.notation.decimal == ","
    for name, original in zip(given, written, strict=True):
        if name in _label_columns(fitted) and name.casefold() in Notes.of(read).codes:
            written[original] = filled[name]  # the file holds codes, and the model knows only their labels
        elif (gaps := given[name].isna() & filled[name].notna()).any() or commas:
            cells = written[original].astype(object).mask(gaps, filled[name].astype(object))
            written[original] = cells.map(partial(file.notation.written, original))
    return written, ";" if commas else ","


def _numbered(columns: dict[str, Any]) -> pd.DataFrame:
    """A table of the arrays, after a column of row numbers. A matrix contributes all its columns."""
    blocks = [
        pd.Series(v, name=name) if v.ndim == 1 else pd.DataFrame(v).add_prefix(f"{name}_")
        for name, v in columns.items()
    ]
    table = pd.concat(blocks, axis=1)
    table.insert(0, "row", table.index + 1)
    return table


def _means(fitted: lk.Fit, source: TableSource, groups: str | None) -> pd.DataFrame:
    """The predictive mean and variance of each row. They are missing for a row that lacks a covariate."""
    table = source.table.to_native()
    needed = [*(fitted.covariates or ()), *(name for name in fitted.extras.values() if name in table)]
    rows = table.index if in_time(fitted) else table.index[table.filter(needed).notna().all(axis=1)]
    known = TableSource(table.loc[rows], source.names, (), source.place.first_row)
    moments = {
        "mean": fitted.predict_mean(known, groups=groups),
        "variance": fitted.predict_variance(known, groups=groups),
    }
    return _numbered(moments).set_index(rows).reindex(table.index).assign(row=table.index + 1)


def _latent(fitted: lk.Fit, source: TableSource, groups: str | None) -> pd.DataFrame:
    """Each row's label and posterior probabilities, or its factor scores.

    A row with no values gets only its number and, in a model with covariates, its predictive mean and variance.
    """
    latent = fitted.predict(source, groups=groups)
    scores = {} if fitted.model.units is Units.SEQUENCES else {"log_prob": fitted.log_prob(source, groups=groups)}
    if latent.ndim == 2:
        table = _numbered({**scores, "factor": latent})
        seen = ~np.isnan(latent[:, 0])
    else:
        posterior = fitted.posterior(source, groups=groups)
        table = _numbered({"label": pd.array(latent, dtype="Int64"), **scores, "posterior": posterior})
        seen = latent >= 0
    if fitted.classes:
        table.insert(2, "class", pd.Series(latent).map(pd.Series(fitted.classes)))
    table.loc[~seen, table.columns[1:]] = None
    return table.merge(_means(fitted, source, groups), on="row") if is_conditional(fitted) else table


def record(
    choice: Selection, left_out: dict[str, str], errors: StandardErrors | Bootstrap | str | None
) -> dict[str, Any]:
    """What `fit --json` prints."""
    best, ranking = choice.best, choice.records()
    estimates = {name: values.tolist() for name, values in best.estimates.items()}
    chosen = {name: value for name, value in ranking[0].items() if name != "reason"}
    extra = {
        "converged": best.converged,
        "inertia": best.inertia,
        "estimates": estimates,
        "history": best.history.tolist(),
    }
    sweep = {"criterion": choice.criterion, "left_out": left_out, "ranking": ranking}
    return chosen | facts(best) | extra | sweep | _uncertainty(errors)


def _uncertainty(found: StandardErrors | Bootstrap | str | None) -> dict[str, Any]:
    """The standard errors and any intervals, for JSON, with null for NaN. A text says why there are none."""

    def plain(arrays: Mapping[str, np.ndarray | tuple[np.ndarray, ...]]) -> dict[str, Any]:
        return {name: np.where(np.equal(v, v), v, np.array(None)).tolist() for name, v in arrays.items()}

    if found is None or isinstance(found, str):
        return {"standard_errors": None, "error_method": found} if found else {}
    errors = found.standard_errors if isinstance(found, Bootstrap) else found
    record = {"standard_errors": plain(errors), "error_notes": plain(errors.notes), "error_method": errors.method}
    if isinstance(found, Bootstrap):
        record["intervals"] = plain(found.intervals())
    return record
