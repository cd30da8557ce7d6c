"""The pictures of one data set in a run."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from latentkit.api.result import Fit
from latentkit.data.dataset import Dataset
from latentkit.data.tables import Frame
from latentkit.experiment.contents import fit_name
from latentkit.experiment.plan import Plan, Trial
from latentkit.experiment.results import SOUND, Run
from latentkit.plots import canvas, clusters, fits, rankings
from latentkit.plots.view import View
from latentkit.results.record import in_time

MAX_PANELS = 9
MAX_LABELLINGS = 8  # fits that are shown side by side
MAX_HISTORIES = 400  # lines in one panel
MIN_GAP = 1e-4  # smaller gaps to the best objective are drawn at this height, since the axis is logarithmic


class Pictures:
    """The pictures of one data set. All but `convergence` show only the first seed.

    A method returns None if it has nothing to show.
    """

    def __init__(self, run: Run, plan: Plan, data: int) -> None:
        self.run, self.plan = run, plan
        self.source = plan.sources[data]
        seed = plan.config.seeds[0]
        self.all_seeds = run.table[run.table["data"] == plan.data_names[data]]
        self.table = self.all_seeds[self.all_seeds["seed"] == seed]
        trials = [trial for trial in plan.trials() if (trial.data, trial.seed) == (data, seed)]
        self.trials: dict[int, Trial] = {number: trial for trial in trials for number in trial.ids}
        models = self.table[self.table["rank"].notna() & (self.table["status"] != "done")]
        self.best = int(models.index[0]) if len(models) else None

    @cached_property
    def best_of_each_kind(self) -> Frame:
        """The rows of the best fit of each class of model, and of the best silhouette of each class of baseline."""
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
        return self.source.table(self.plan.config.seeds[0])

    def _data(self, number: int) -> Dataset:
        trial = self.trials[number]
        if trial.settings is None:
            return self.plan.points(trial, self._rows)
        return self.plan.candidates(trial, self._rows).datasets[trial.ids.index(number)]

    def view(self, number: int) -> View:
        fit = self.load(number)
        return View(fit, self._data(number).plot_sample(in_time(fit)))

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

    def labellings(self) -> list[canvas.DrawPanel]:
        """Panels that show how the best fit of each kind labels the rows.

        All panels use the same two columns: those that best separate the components of the first model shown.
        """
        views: dict[int, View | None] = {}  # a baseline has no view
        for number in sorted(self.best_of_each_kind.index[:MAX_LABELLINGS]):
            view = None if self.trials[number].settings is None else self.view(number)
            if view is None or view.k:
                views[int(number)] = view
        categorical = any(view.fit.alphabets for view in views.values() if view)
        if len(views) < 2 or len(self.source.columns) < 2 or categorical:
            return []
        pair = next((view.columns(2) for view in views.values() if view), [0, 1])

        def draw(ax: Axes, title: str, data: Dataset, labels: np.ndarray) -> None:
            clusters.scatter(
                ax, data.with_nan[:, pair[0]], data.with_nan[:, pair[1]], labels, max(int(labels.max()) + 1, 1)
            )
            canvas.label(ax, title, *(self.source.columns[j] for j in pair))

        draws = []
        data = self._data(next(iter(views))).plot_sample(False)
        if (truth := self.source.truth(self._rows)) is not None:
            draws.append(partial(draw, title="The truth", data=data, labels=data.gather(truth)))
        for number, view in views.items():
            if view:
                data, labels = view.data, view.labels
            else:
                data = self._data(number).plot_sample(False)
                labels = data.gather(np.load(self.run.folder / fit_name(number, ".npy")))
            row = self.table.loc[number]
            title = row["model"] + (f", ARI {row['ari']:.2f}" if pd.notna(row.get("ari")) else "")
            draws.append(partial(draw, title=title, data=data, labels=labels))
        return draws

    def convergence(self) -> Figure | None:
        """The objective's histories, with one panel per model and one colour per variant of the settings."""
        table = self.all_seeds[self.all_seeds["status"].isin(SOUND[:2])].sort_index()
        if table["settings"].nunique() < 2:
            return None
        best = self.run.best_objectives
        names = table["settings"].unique()
        colours = dict(zip(names, canvas.colours(len(names)), strict=True))
        histories = dict(iter(self.run.histories.groupby("fit")))

        def draw(ax: Axes, model: str) -> None:
            for number, settings in table["settings"][table["model"] == model][:MAX_HISTORIES].items():
                history = histories[number]
                gaps = np.maximum(best[number] - history["objective"], MIN_GAP)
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

        models = table["model"].unique()[:MAX_PANELS]
        return canvas.panels([partial(draw, model=model) for model in models], across=2 if len(models) == 4 else 3)
