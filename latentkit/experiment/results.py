"""The tables of a run, and a finished run as Python sees it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentkit.checks import counted
from latentkit.data.tables import Frame
from latentkit.experiment import manifest
from latentkit.experiment.contents import HISTORIES, REPORT, RESULTS, TIMINGS, fit_name
from latentkit.experiment.manifest import CONFIG, Manifest
from latentkit.result import Fit
from latentkit.saving import load
from latentkit.selection.criteria import CRITERIA, PENALISED, title_of
from latentkit.typesetting import Block, Cells, as_html, as_text
from latentkit.writing import read_own_csv

FIRST = "fit", "data", "seed", "settings", "rank", "model", "n_components", "covariance", "status"
TEXT = "data", "settings", "model", "covariance", "status", "reason"
SOUND = "converged", "max_passes", "done"
TITLES = {"ari": "ARI", "n_passes": "passes", "search_passes": "passes in search", "best_optimum": "best optimum"}
SHOWN = 12
REACHED = 0.01  # of the best objective


def result_tables(rows: Sequence[dict[str, Any]], criterion: str) -> dict[str, Frame]:
    """By the names of their files. Times stand apart, so that the results of two runs can be the same bytes."""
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
    last = [name for name in table if name.partition(".")[0] in ("data", "fit", "model") and name not in FIRST]
    table = table.reindex(
        columns=[*FIRST, *(name for name in table if name not in (*FIRST, *last, "reason")), *last, "reason"]
    )
    return table.iloc[np.lexsort([table["rank"].astype(float), trials])]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished run. Everything is read from its `folder`."""

    folder: Path

    @cached_property
    def manifest(self) -> Manifest:
        return manifest.read(self.folder)

    @cached_property
    def config(self) -> dict[str, Any]:
        from latentkit.experiment.loading import read_toml

        return read_toml(self.folder / CONFIG)

    @cached_property
    def table(self) -> Frame:
        """`results.csv`: a row for each fit, indexed by its number."""
        table = read_own_csv(self.folder / RESULTS, TEXT)
        if lacking := [name for name in FIRST if name not in table]:
            raise ValueError(f"{self.folder / RESULTS} has no column {lacking[0]!r}. Was it saved by another program?")
        return table.set_index("fit")

    @cached_property
    def histories(self) -> Frame:
        """Each fit's objective after each pass."""
        return read_own_csv(self.folder / HISTORIES)

    @property
    def report(self) -> Path:
        return self.folder / REPORT

    def fit(self, number: int, model: Any = None) -> Fit:
        """The fit with that number in `table`. Where it has a plug-in, pass the model, as to `load`."""
        if number not in self.table.index or self.table["status"][number] in ("done", "failed"):
            raise ValueError(f"The run has no model {number!r}: no such row, or a baseline, or a fit that failed.")
        return load(self.folder / fit_name(number), model=model)

    def __repr__(self) -> str:
        return as_text(self.summary())

    def _repr_html_(self) -> str:
        return as_html(self.summary())

    @property
    def scores(self) -> list[str]:
        """The columns that say how good a fit is, with the one that ranks first."""
        names = dict.fromkeys([*self.config.get("criteria", CRITERIA), "ari", "log_likelihood"])
        return [name for name in names if name in self.table and self.table[name].notna().any()]

    def measures(self, table: Frame) -> list[str]:
        """The scores, the errors and the costs that some of these rows have."""
        names = [*self.scores, *(name for name in table if name.startswith("error.")), "noise", "n_passes"]
        return [name for name in names if name in table and table[name].notna().any()]

    @cached_property
    def best_objectives(self) -> Frame:
        """For each fit, the highest objective of a sound fit of its model to its data."""
        table, records = self.table, self.manifest["data"]
        same_rows = table["data"].map({name: not each["varies_by_seed"] for name, each in records.items()})
        objectives = table.reindex(columns=["objective"])["objective"].where(table["status"].isin(SOUND))
        return objectives.groupby([table["data"], table["model"], table["seed"].mask(same_rows, -1)]).transform("max")

    @cached_property
    def over_seeds(self) -> Frame:
        """For each data set, variant of the settings and model: counts of seeds, and means over the sound fits.

        Only fits with a score are `ranked`, and a model that lacks some comes later. With one variant, `wins` counts
        the first ranks. `best_optimum` is left out where each fit has no rival.
        """
        table, sound, keys = self.table, self.table["status"].isin(SOUND), ["data", "settings", "model"]
        counts, rivals = {"sound": sound, "ranked": table["rank"].notna()}, table["settings"].nunique() > 1
        if "objective" in table and (rivals or not any(v["varies_by_seed"] for v in self.manifest["data"].values())):
            counts["best_optimum"] = sound & (table["objective"] >= self.best_objectives - REACHED)
        if not rivals:
            counts["wins"] = table["rank"].eq(1).fillna(False)
        measures = self.measures(table) + ["search_passes"] * (rivals and "search_passes" in table)
        groups = [table[name].fillna("") for name in keys]
        totals: Frame = pd.DataFrame(counts).astype(int).groupby(groups).sum()
        found: Frame = totals.join(
            table[measures].astype(float).where(sound, axis=0).groupby(groups).mean()
        ).reset_index()
        for name in self.scores[:1]:
            found = found.sort_values(["ranked", name], ascending=[False, name in PENALISED], kind="stable")
        order = {name: i for i, name in enumerate(self.manifest["data"])}
        return found.sort_values("data", key=lambda names: names.map(order), kind="stable", ignore_index=True)

    def tally(self) -> str:
        counts = self.table["status"].value_counts()
        return f"{counted(len(self.table), 'fit')}: " + ", ".join(f"{n:,} {status}" for status, n in counts.items())

    def summary(self) -> list[Block]:
        """The leaders. With several seeds, their means."""
        table, n_seeds = self.table, self.table["seed"].nunique()
        shown = table if n_seeds == 1 else self.over_seeds
        shown, total = (
            shown.groupby("data", sort=False).head(max(1, SHOWN // table["data"].nunique()))[:SHOWN],
            len(shown),
        )
        names = [name for name in ("data", "settings") if table[name].nunique() > 1]
        names += [name for name in ("model", *self.scores, "status", "ranked", "best_optimum", "wins") if name in shown]
        means = [f"Means, and counts, over {n_seeds} seeds:"] * (n_seeds > 1)
        blocks = [f"{self.config.get('title', '')}: {self.tally()}", *means, cells(shown, names)]
        blocks += [f"... and {total - len(shown):,} more"] * (total > len(shown))
        for _, row in table[table["status"] == "failed"][:1].iterrows():
            blocks.append(f"The first that failed, {row['model']}: {row['reason']}")
        return [*blocks, f"Report: {self.report}" if self.report.exists() else f"Results: {self.folder / RESULTS}"]


def cells(table: Frame, names: Sequence[str]) -> Cells:
    """Some columns of the results, ready to set."""

    def shown(name: str, value: Any) -> str:
        if pd.isna(value) or not isinstance(value, float):
            return "" if pd.isna(value) else str(value)
        if name.endswith("passes"):
            return f"{value:,.0f}"
        return f"{value:.2f}" if name in (*PENALISED, "cv", "log_likelihood") else f"{value:#.4g}"

    rows = [list(map(shown, names, row)) for row in table[list(names)].itertuples(index=False)]
    header = [TITLES.get(name) or (name.replace(".", " of ", 1) if "." in name else title_of(name)) for name in names]
    return Cells([header, *rows], [i for i, name in enumerate(names) if name in TEXT])


def open_run(folder: str | os.PathLike[str]) -> Run:
    """A finished run, from its folder. This runs no plug-in code and needs no data."""
    run = Run(Path(folder))
    if not run.manifest["finished"]:
        raise ValueError(f"The run in {folder} is not finished. Run its config again, with the same --out, to resume.")
    return run
