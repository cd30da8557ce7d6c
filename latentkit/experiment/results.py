"""The tables of a run, and `Run`, which reads a finished run from its folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentkit._util.checks import counted
from latentkit._util.typesetting import Block, Cells, as_html, as_text
from latentkit._util.writing import read_own_csv
from latentkit.api.fitting import load
from latentkit.api.result import Fit
from latentkit.core.model import Model
from latentkit.data.tables import Frame
from latentkit.experiment import manifest
from latentkit.experiment.contents import HISTORIES, REPORT, RESULTS, TIMINGS, fit_name
from latentkit.experiment.manifest import CONFIG, Manifest
from latentkit.selection.criteria import CRITERIA, PENALISED, title_of

FIRST_COLUMNS = "fit", "data", "seed", "settings", "rank", "model", "n_components", "covariance", "status"
TEXT_COLUMNS = "data", "settings", "model", "covariance", "status", "reason"
SOUND = "converged", "max_passes", "done"
TITLES = {"ari": "ARI", "n_passes": "passes", "search_passes": "passes in search", "best_optimum": "best optimum"}
MAX_SHOWN = 12  # rows in a summary
OPTIMUM_TOLERANCE = 0.01  # a fit whose objective is this near the best counts as having reached that optimum


def result_tables(rows: Sequence[dict[str, Any]], criterion: str) -> dict[str, Frame]:
    """The run's tables, by file name. Timings have their own, so that two runs' results can be the same bytes."""
    table = pd.DataFrame(rows, dtype=object)
    histories = [row.get("history") or [] for row in rows]
    ends = [(row.get("n_passes") or 0) + 1 for row in rows]
    history = {
        "fit": np.repeat([row["fit"] for row in rows], list(map(len, histories))),
        "pass": np.concatenate([np.arange(end - len(each), end) for each, end in zip(histories, ends, strict=True)]),
        "objective": np.concatenate(histories),
    }
    results = _ranked(table.drop(columns=["history", "seconds"], errors="ignore"), criterion)
    return {RESULTS: results, HISTORIES: pd.DataFrame(history), TIMINGS: table[["fit", "seconds"]]}


def _ranked(table: Frame, criterion: str) -> Frame:
    """Within each data set and seed, the sound fits that have a score come first, and the best of them is rank 1."""
    scores = table.get(criterion, pd.Series(np.nan, table.index)).astype(float).where(table["status"].isin(SOUND))
    trials = table.groupby(["data", "seed"], sort=False).ngroup()
    table["rank"] = scores.groupby(trials).rank(method="first", ascending=criterion in PENALISED).astype("Int64")
    last = [name for name in table if name.partition(".")[0] in ("data", "fit", "model") and name not in FIRST_COLUMNS]
    table = table.reindex(
        columns=[
            *FIRST_COLUMNS,
            *(name for name in table if name not in (*FIRST_COLUMNS, *last, "reason")),
            *last,
            "reason",
        ]
    )
    return table.iloc[np.lexsort([table["rank"].astype(float), trials])]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished experiment, as returned by `run` and `open_run`. Everything is read from its folder when needed.

    Printing a run shows its best fits. `fit(number)` loads one of them.

    Attributes:
        folder: the path of the run's folder.
        table: a pandas table with one row per fit, indexed by the fit's number.
        histories: a table with one row per fit and pass.
        over_seeds: a table with one row per data set, variant of the settings and model.
        config: the config, as a dict.
        manifest: the hashes, versions, platform and seeds, as a dict.
        report: the path of the HTML report.

    Example:
        >>> truth = {"name": "Mixture", "family": "Poisson", "n_components": 2}
        >>> estimates = {"proportions": [0.5, 0.5], "rates": [[1], [20]]}
        >>> data = {"simulate": {"model": truth, "estimates": estimates, "n": 100}}
        >>> run = lk.run({"data": data, "models": truth, "fit": {"n_starts": 1}}, "poisson", report=False)
        >>> run.tally()
        '1 fit: 1 converged'
        >>> run.fit(run.table.index[0]).estimates["rates"].shape
        (2, 1)
    """

    folder: Path

    @cached_property
    def manifest(self) -> Manifest:
        """`manifest.json`: the hashes of the config, data, plug-ins and outputs, and the versions and platform."""
        return manifest.read(self.folder)

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.toml`: the config, with its sweeps expanded and its columns chosen."""
        from latentkit.experiment.loading import read_toml

        return read_toml(self.folder / CONFIG)

    @cached_property
    def table(self) -> Frame:
        """`results.csv`: one row per fit, indexed by the fit's number and sorted by data set, seed and rank.

        The columns include `data`, `seed`, `settings`, `rank`, `model`, `status` and `reason`, each criterion and each
        setting that was swept. If the truth is known, there are also `ari` and, for a simulation, `error.<estimate>`.
        """
        table = read_own_csv(self.folder / RESULTS, TEXT_COLUMNS)
        if lacking := [name for name in FIRST_COLUMNS if name not in table]:
            raise ValueError(f"{self.folder / RESULTS} has no column {lacking[0]!r}. Was it saved by another program?")
        return table.set_index("fit")

    @cached_property
    def histories(self) -> Frame:
        """`histories.csv`: each fit's objective after each pass, in the columns `fit`, `pass` and `objective`."""
        return read_own_csv(self.folder / HISTORIES)

    @property
    def report(self) -> Path:
        """The path of `report.html`. The file does not exist if the report was skipped."""
        return self.folder / REPORT

    def fit(self, number: int, model: Model | None = None) -> Fit:
        """Load one of the run's fits.

        Args:
            number: the fit's number, from the index of `table`.
            model: the model again, if it has a plug-in, as for `load`.

        Returns:
            The fit, as `load` returns it.

        Raises:
            ValueError: if there is no such row, or if the row is a baseline or a fit that failed.
        """
        if number not in self.table.index or self.table["status"][number] in ("done", "failed"):
            raise ValueError(f"The run has no model {number!r}: no such row, or a baseline, or a fit that failed.")
        return load(self.folder / fit_name(number), model=model)

    def __repr__(self) -> str:
        return as_text(self.summary())

    def _repr_html_(self) -> str:
        return as_html(self.summary())

    @property
    def scores(self) -> list[str]:
        """The names of the columns of `table` that say how good a fit is, starting with the criterion that ranks."""
        names = dict.fromkeys([*self.config.get("criteria", CRITERIA), "ari", "log_likelihood"])
        return [name for name in names if name in self.table and self.table[name].notna().any()]

    def measures(self, table: Frame) -> list[str]:
        """The names of the scores, errors and costs for which some of the given rows have a value.

        Args:
            table: any rows of `Run.table`.
        """
        names = [*self.scores, *(name for name in table if name.startswith("error.")), "noise", "n_passes"]
        return [name for name in names if name in table and table[name].notna().any()]

    @cached_property
    def best_objectives(self) -> Frame:
        """A series with, for each fit, the highest objective among the sound fits of that model to the same data."""
        table, records = self.table, self.manifest["data"]
        same_rows = table["data"].map({name: not each["varies_by_seed"] for name, each in records.items()})
        objectives = table.reindex(columns=["objective"])["objective"].where(table["status"].isin(SOUND))
        return objectives.groupby([table["data"], table["model"], table["seed"].mask(same_rows, -1)]).transform("max")

    @cached_property
    def over_seeds(self) -> Frame:
        """A table with one row per data set, variant of the settings and model, which summarises the seeds.

        `sound` counts the sound fits, and `ranked` those that also have a score. `best_optimum` counts the fits within
        0.01 of their `best_objectives`, and is left out if no two fits share a model and data. With one variant of the
        settings, `wins` counts the first ranks. The other columns are means over the sound fits. Within a data set,
        the rows are sorted by `ranked` and then by the first criterion.
        """
        table = self.table
        sound = table["status"].isin(SOUND)
        several_settings = table["settings"].nunique() > 1
        varies_by_seed = any(each["varies_by_seed"] for each in self.manifest["data"].values())
        counts = {"sound": sound, "ranked": table["rank"].notna()}
        if "objective" in table and (several_settings or not varies_by_seed):
            counts["best_optimum"] = sound & (table["objective"] >= self.best_objectives - OPTIMUM_TOLERANCE)
        if not several_settings:
            counts["wins"] = table["rank"].eq(1).fillna(False)
        measures = self.measures(table)
        if several_settings and "search_passes" in table:
            measures.append("search_passes")
        groups = [table[name].fillna("") for name in ("data", "settings", "model")]
        totals: Frame = pd.DataFrame(counts).astype(int).groupby(groups).sum()
        means = table[measures].astype(float).where(sound, axis=0).groupby(groups).mean()
        found: Frame = totals.join(means).reset_index()
        if self.scores:
            criterion = self.scores[0]
            found = found.sort_values(["ranked", criterion], ascending=[False, criterion in PENALISED], kind="stable")
        order = {name: i for i, name in enumerate(self.manifest["data"])}
        return found.sort_values("data", key=lambda names: names.map(order), kind="stable", ignore_index=True)

    def tally(self) -> str:
        """A line that counts the fits by status, such as "12 fits: 11 converged, 1 failed"."""
        counts = self.table["status"].value_counts()
        return f"{counted(len(self.table), 'fit')}: " + ", ".join(f"{n:,} {status}" for status, n in counts.items())

    def summary(self) -> list[Block]:
        """The lines and the table that printing the run shows: the best fits or, with several seeds, their means."""
        table = self.table
        n_seeds = table["seed"].nunique()
        ranking = table if n_seeds == 1 else self.over_seeds
        per_data_set = max(1, MAX_SHOWN // table["data"].nunique())
        shown = ranking.groupby("data", sort=False).head(per_data_set)[:MAX_SHOWN]
        names = [name for name in ("data", "settings") if table[name].nunique() > 1]
        names += [name for name in ("model", *self.scores, "status", "ranked", "best_optimum", "wins") if name in shown]
        blocks: list[Block] = [f"{self.config.get('title', '')}: {self.tally()}"]
        if n_seeds > 1:
            blocks.append(f"Means, and counts, over {n_seeds} seeds:")
        blocks.append(cells(shown, names))
        if len(ranking) > len(shown):
            blocks.append(f"... and {len(ranking) - len(shown):,} more")
        failed = table[table["status"] == "failed"]
        if len(failed):
            row = failed.iloc[0]
            blocks.append(f"The first that failed, {row['model']}: {row['reason']}")
        return [*blocks, f"Report: {self.report}" if self.report.exists() else f"Results: {self.folder / RESULTS}"]


def cells(table: Frame, names: Sequence[str]) -> Cells:
    """The named columns of the results as formatted text, under their titles."""

    def shown(name: str, value: Any) -> str:
        if pd.isna(value):
            return ""
        if not isinstance(value, float):
            return str(value)
        if name.endswith("passes"):
            return f"{value:,.0f}"
        return f"{value:.2f}" if name in (*PENALISED, "cv", "log_likelihood") else f"{value:#.4g}"

    rows = [list(map(shown, names, row)) for row in table[list(names)].itertuples(index=False)]
    header = [TITLES.get(name) or (name.replace(".", " of ", 1) if "." in name else title_of(name)) for name in names]
    return Cells([header, *rows], [i for i, name in enumerate(names) if name in TEXT_COLUMNS])


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Open a finished run. This runs no plug-in code and does not need the data.

    Args:
        folder: the folder that `run` or `latentkit run` wrote.

    Returns:
        The `Run`.

    Raises:
        FileNotFoundError: if the folder holds no run.
        ValueError: if the run is not finished, or its manifest is damaged or from a later version.

    Example:
        >>> truth = {"name": "Mixture", "family": "Poisson", "n_components": 2}
        >>> estimates = {"proportions": [0.5, 0.5], "rates": [[1], [20]]}
        >>> data = {"simulate": {"model": truth, "estimates": estimates, "n": 100}}
        >>> _ = lk.run({"data": data, "models": truth, "fit": {"n_starts": 1}}, "stored", report=False)
        >>> lk.open_run("stored").table["status"].tolist()
        ['converged']
    """
    run = Run(Path(folder))
    if not run.manifest["finished"]:
        raise ValueError(f"The run in {folder} is not finished. Run its config again, with the same --out, to resume.")
    return run
