"""The pictures of one data set in a run."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from latentkit.data.dataset import Dataset
from latentkit.data.tables import Frame
from latentkit.engine.contract import Discrete
from latentkit.experiment.contents import fit_name
from latentkit.experiment.plan import Plan, Trial
from latentkit.experiment.results import SOUND, Run
from latentkit.plots import canvas, clusters, fits, rankings
from latentkit.plots.view import View
from latentkit.result import Fit

MOST_PANELS = 9


class Pictures:
    """All but `convergence` show the first seed. A method gives None where it has nothing to show."""

    def __init__(self, run: Run, plan: Plan, data: int) -> None:
        self.run, self.plan, self.supply, seed = run, plan, plan.supplies[data], plan.config.seeds[0]
        self.everything = run.table[run.table["data"] == plan.data_names[data]]
        self.table = self.everything[self.everything["seed"] == seed]
        trials = [trial for trial in plan.trials() if (trial.data, trial.seed) == (data, seed)]
        self.trials: dict[int, Trial] = {number: trial for trial in trials for number in trial.ids}
        models = self.table[self.table["rank"].notna() & (self.table["status"] != "done")]
        self.best = int(models.index[0]) if len(models) else None

    @cached_property
    def champions(self) -> Frame:
        """The best of each class of model, and of each baseline by its silhouette."""
        table = self.table[self.table["status"].isin(SOUND)]
        table = table.sort_values(
            [n for n in ("rank", "silhouette") if n in table], key=lambda v: -v if v.name != "rank" else v
        )
        kinds = [table["model"].str.partition("(")[0], table["status"] == "done"] if len(table) else "model"
        return table.groupby(kinds, sort=False).head(1)

    def load(self, number: int) -> Fit:
        return self.run.fit(number, self.plan.models[self.trials[number].ids.index(number)])

    @cached_property
    def _rows(self) -> Frame:
        return self.supply.table(self.plan.config.seeds[0])

    def _data(self, number: int) -> Dataset:
        trial = self.trials[number]
        if trial.settings is None:
            return self.plan.points(trial, self._rows)
        return self.plan.judge(trial, self._rows).datasets[trial.ids.index(number)]

    def view(self, number: int) -> View:
        fit = self.load(number)
        return View(fit, self._data(number).glimpse(fit.in_time))

    def fit(self, number: int) -> Figure:
        return fits.plot(self.view(number), None, None, Figure)

    @cached_property
    def records(self) -> list[Any]:
        return self.table.astype(object).where(self.table.notna(), None).to_dict("records")

    def scores(self) -> Figure | None:
        draws = list(rankings.offered(self.records, [*self.plan.config.criteria, "ari"]).values())
        if not draws or self.table["model"].nunique() < 2:
            return None
        return canvas.panels(draws, widths=[1.2] * len(draws), across=2)

    def side_by_side(self) -> Figure | None:
        draws = self.labellings()
        return canvas.panels(draws, across=2 if len(draws) == 4 else 3) if draws else None

    def labellings(self) -> list[canvas.Draw]:
        """How the best of each kind labels the rows, on the two columns that show the best model's groups."""
        views = {
            int(n): None if self.trials[n].settings is None else self.view(n) for n in sorted(self.champions.index[:8])
        }
        views = {n: view for n, view in views.items() if view is None or isinstance(view.model, Discrete)}
        if (
            len(views) < 2
            or len(self.supply.columns) < 2
            or any(view and view.fit.alphabets for view in views.values())
        ):
            return []
        pair = next((view.columns(2) for view in views.values() if view), [0, 1])

        def draw(ax: Axes, title: str, data: Dataset, labels: np.ndarray) -> None:
            clusters.scatter(
                ax, data.with_nan[:, pair[0]], data.with_nan[:, pair[1]], labels, max(int(labels.max()) + 1, 1)
            )
            canvas.label(ax, title, *(self.supply.columns[j] for j in pair))

        draws, data = [], self._data(next(iter(views))).glimpse(False)
        if (truth := self.supply.truth(self._rows)) is not None:
            draws.append(partial(draw, title="The truth", data=data, labels=data.gather(truth)))
        for number, view in views.items():
            row, data = self.table.loc[number], view.data if view else self._data(number).glimpse(False)
            labels = view.labels if view else data.gather(np.load(self.run.folder / fit_name(number, ".npy")))
            title = row["model"] + (f", ARI {row['ari']:.2f}" if pd.notna(row.get("ari")) else "")
            draws.append(partial(draw, title=title, data=data, labels=labels))
        return draws

    def convergence(self) -> Figure | None:
        """A panel for each model and a colour for each variant of the settings."""
        table = self.everything[self.everything["status"].isin(SOUND[:2])].sort_index()
        if table["settings"].nunique() < 2:
            return None
        best = self.run.best_objectives
        colours = dict(zip(names := table["settings"].unique(), canvas.colours(len(names)), strict=True))
        histories = dict(iter(self.run.histories.groupby("fit")))

        def draw(ax: Axes, model: str) -> None:
            for number, settings in table["settings"][table["model"] == model][:400].items():
                history = histories[number]
                gaps = np.maximum(best[number] - history["objective"], 1e-4)
                ax.plot(
                    history["pass"] + 1,
                    gaps,
                    color=colours[settings],
                    linewidth=0.8,
                    alpha=0.55,
                    marker="o",
                    ms=3,
                    markevery=[-1],
                )
            ax.set(xscale="log", yscale="log")
            canvas.label(ax, model, "passes over the data", "best objective minus this one")
            canvas.legend(ax, [Line2D([], [], color=colour) for colour in colours.values()], colours, loc="lower left")

        models = table["model"].unique()[:MOST_PANELS]
        return canvas.panels([partial(draw, model=model) for model in models], across=2 if len(models) == 4 else 3)
