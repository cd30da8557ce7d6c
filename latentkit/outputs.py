"""What the command line writes: tables with a line for each row of a file, and a fit as JSON."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import latentkit as lk
from latentkit.data.codes import refuse_codes
from latentkit.data.columns import Wanted, choose_columns, respelled
from latentkit.data.files.notation import Notation
from latentkit.data.files.options import ReadOptions
from latentkit.data.files.reader import TableFile, announce
from latentkit.data.intake import as_dataset
from latentkit.data.notes import Notes
from latentkit.data.tables import Frame, TableSource
from latentkit.saving import facts
from latentkit.selection.ranking import Selection
from latentkit.streams.answers import pieces_for, read_like
from latentkit.streams.readers import Files


def scanned(fitted: lk.Fit, path: Path, options: dict[str, Any], groups: str | None, others: Sequence[str]) -> Files:
    """The file, to be read as the fit's data was."""
    return read_like(fitted, lk.scan(path, **options), [groups, *others]).with_text(groups or fitted.groups)


def tables(fitted: lk.Fit, files: Files, groups: str | None, stream: bool) -> Iterator[Frame]:
    """The whole table, or pieces of it that split no sequence."""
    if not stream:
        yield respelled(lk.read_table(files.path, **files.options), files.spellings)
        return
    piece = None
    for piece in pieces_for(fitted, files, {"groups": groups}):
        yield piece.data
    if piece is None:
        raise ValueError(f"{files.path} has no rows.")


def modelled(fitted: lk.Fit, table: Frame, named: Sequence[str], groups: str | None, path: Path) -> list[str]:
    """None, if the table has covariates alone."""
    if fitted.covariates and not named and not any(name in table for name in fitted.columns or ()):
        return []
    roles = {groups or fitted.groups: "groups"}
    return choose_columns(table, named or fitted.columns, roles, Wanted.by([fitted.model]), path)[0]


def refuse_codes_in(fitted: lk.Fit, table: Frame, columns: Sequence[str]) -> None:
    """As a fit does, in those columns and in the covariates, wherever they hold numbers."""
    names = [name for name in [*columns, *(fitted.covariates or ())] if name in table]
    if names := [name for name in names if table[name].dtype.kind in "iuf" and name not in _label_columns(fitted)]:
        refuse_codes(as_dataset(TableSource(table, names, (), first_row=1), np.dtype(np.float64)))


def _label_columns(fitted: lk.Fit) -> set[str]:
    return {name for name, alphabet in zip(fitted.columns or (), fitted.alphabets or (), strict=False) if alphabet}


def predictions(fitted: lk.Fit, pieces: Iterable[Frame], columns: list[str], groups: str | None) -> Iterator[Frame]:
    done = 0
    for table in pieces:
        source = TableSource(table.reset_index(drop=True), columns, (), first_row=done + 1)
        found = (_latent if columns else _means)(fitted, source, groups or fitted.groups)
        yield found.assign(row=found["row"] + done)
        done += len(table)


def imputed(fitted: lk.Fit, files: Files, labels: str | None, seed: int | None, keep_codes: bool) -> tuple[Frame, str]:
    """The file's cells as they were written, but for those that are filled, and the delimiter that suits them.

    With a `seed`, they are filled by draws.
    """
    file = TableFile(files.path, Notation(ReadOptions(**files.options)))
    (read,) = file.tables()
    announce(files.path, file.notation.assumed)
    given = respelled(read, files.spellings)
    if not keep_codes:
        refuse_codes_in(fitted, given, fitted.columns or ())
    filled = fitted.impute(given, labels=labels, draws=None if seed is None else 1, seed=seed or 0)
    filled, written = filled if seed is None else filled[0], file.as_written().loc[given.index]
    commas = file.notation.decimal == ","
    for name, original in zip(given, written, strict=True):
        if name in _label_columns(fitted) and name.casefold() in Notes.of(read).codes:
            written[original] = filled[name]  # the file holds codes, and the model knows only their labels
        elif (gaps := given[name].isna() & filled[name].notna()).any() or commas:
            cells = written[original].astype(object).mask(gaps, filled[name].astype(object))
            written[original] = cells.map(partial(file.notation.written, original))
    return written, ";" if commas else ","


def _numbered(columns: dict[str, Any]) -> pd.DataFrame:
    """A table with a line for each row of the file. A matrix gives a column for each of its own."""
    parts = [
        pd.Series(v, name=name) if v.ndim == 1 else pd.DataFrame(v).add_prefix(f"{name}_")
        for name, v in columns.items()
    ]
    table = pd.concat(parts, axis=1)
    table.insert(0, "row", table.index + 1)
    return table


def _means(fitted: lk.Fit, source: TableSource, groups: str | None) -> pd.DataFrame:
    """A row that lacks a covariate has none."""
    table = source.table.to_native()
    needed = [*(fitted.covariates or ()), *(name for name in fitted.extras.values() if name in table)]
    rows = table.index if fitted.in_time else table.index[table.filter(needed).notna().all(axis=1)]
    known = TableSource(table.loc[rows], source.names, (), source.place.first_row)
    moments = {
        "mean": fitted.predict_mean(known, groups=groups),
        "variance": fitted.predict_variance(known, groups=groups),
    }
    return _numbered(moments).set_index(rows).reindex(table.index).assign(row=table.index + 1)


def _latent(fitted: lk.Fit, source: TableSource, groups: str | None) -> pd.DataFrame:
    """A row with no values has only its number, and its mean if that follows from covariates."""
    latent = fitted.predict(source, groups=groups)
    scores = {} if isinstance(fitted.model, lk.HMM) else {"log_prob": fitted.log_prob(source, groups=groups)}
    if latent.ndim == 2:
        table, seen = _numbered({**scores, "factor": latent}), latent[:, 0] == latent[:, 0]
    else:
        posterior = fitted.posterior(source, groups=groups)
        table, seen = (
            _numbered({"label": pd.array(latent, dtype="Int64"), **scores, "posterior": posterior}),
            latent >= 0,
        )
    if fitted.classes:
        table.insert(2, "class", pd.Series(latent).map(pd.Series(fitted.classes)))
    table.loc[~seen, table.columns[1:]] = None
    return table.merge(_means(fitted, source, groups), on="row") if fitted.conditional else table


def record(choice: Selection, left_out: dict[str, str], errors: Any) -> dict[str, Any]:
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


def _uncertainty(found: Any) -> dict[str, Any]:
    """With null for NaN."""

    def plain(arrays: Any) -> dict[str, Any]:
        return {name: np.where(np.equal(v, v), v, np.array(None)).tolist() for name, v in arrays.items()}

    if found is None or isinstance(found, str):
        return {"standard_errors": None, "error_method": found} if found else {}
    errors = getattr(found, "standard_errors", found)
    record = {"standard_errors": plain(errors), "error_notes": plain(errors.notes), "error_method": errors.method}
    return record | ({} if errors is found else {"intervals": plain(found.intervals())})
