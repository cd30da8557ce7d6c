"""The report of a run: one HTML file that needs nothing else."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from latentkit._util.typesetting import Cells, as_html
from latentkit._util.writing import atomic
from latentkit.experiment import figures
from latentkit.experiment.manifest import CONFIG
from latentkit.experiment.plan import Plan
from latentkit.experiment.registry import cause
from latentkit.experiment.results import OPTIMUM_TOLERANCE, Run, cells
from latentkit.reports.summary import summary
from latentkit.selection.criteria import PENALISED, title_of

MAX_DRAWN = 12  # data sets that get a section of their own
LEADERS = 12  # rows in the table of the best fits
MAX_ROWS = 1000  # in the tables that list every fit


class Item(NamedTuple):
    """One entry of the report. One of `image`, `table` and `html` is set, or none if a picture could not be drawn."""

    heading: str
    note: str = ""
    image: str | None = None
    table: Cells | None = None
    html: str | None = None
    width: int = 0


def write_report(run: Run, plan: Plan, path: Path) -> None:
    table = run.table
    sections = [
        {"name": name, "record": run.manifest["data"][name], "parts": list(_items(run, plan, i))}
        for i, name in enumerate(plan.data_names[:MAX_DRAWN])
    ]
    context = [name for name in ("data", "seed", "settings") if table[name].nunique() > 1]
    troubled = table[table["reason"].notna()].reset_index()
    numbered = table.reset_index()
    template = resources.files("latentkit.experiment").joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(template).render(
        config=plan.config,
        manifest=run.manifest,
        tally=run.tally(),
        criterion=_criterion(plan),
        sections=sections,
        undrawn=len(plan.data_names) - len(sections),
        troubled=cells(troubled[:MAX_ROWS], ["fit", *context, "model", "status", "reason"]) if len(troubled) else None,
        everything=cells(numbered[:MAX_ROWS], ["fit", *context, "rank", "model", *run.measures(table), "status"]),
        n_troubled=len(troubled),
        most_rows=MAX_ROWS,
        toml=(run.folder / CONFIG).read_text(encoding="utf-8"),
    )
    with atomic(path) as file:
        file.write(page.encode())


def _criterion(plan: Plan) -> str:
    name = plan.config.criteria[0]
    return f"{title_of(name)} ({'lower' if name in PENALISED else 'higher'} is better)"


def _items(run: Run, plan: Plan, data: int) -> Iterator[Item]:
    everything = run.table[run.table["data"] == plan.data_names[data]]
    seeds = plan.config.seeds
    first = everything[everything["seed"] == seeds[0]]
    which = f" For seed {seeds[0]}." if len(seeds) > 1 else ""
    context = ["settings"] if first["settings"].nunique() > 1 else []
    pictures = figures.Pictures(run, plan, data)
    if len(seeds) > 1:
        means = run.over_seeds[run.over_seeds["data"] == plan.data_names[data]].dropna(axis=1, how="all")
        names = [name for name in means if name != "data" and (context or name != "settings")]
        note = f"Counts out of {len(seeds)} seeds, and means over the sound fits that have each score."
        if "best_optimum" in names:
            note += (
                f" The best optimum is an objective within {OPTIMUM_TOLERANCE} of the highest for that model and data."
            )
        yield Item("Over the seeds", note, table=cells(means[: 4 * LEADERS], names))
    leaders = pd.concat(
        [first[:LEADERS], first[LEADERS:].loc[lambda t: t.index.isin(pictures.best_of_each_kind.index)]]
    )
    others = ", and then the best of each other kind" if len(leaders) > LEADERS else ""
    note = f"By {_criterion(plan)}{others}.{which}"
    yield Item("Leaders", note, table=cells(leaders, ["rank", *context, "model", *run.measures(leaders), "status"]))
    yield from _picture("Scores", f"Unsound fits are left out.{which}", pictures.scores)
    yield from _picture("Side by side", f"The best of each kind.{which}", pictures.side_by_side)
    note = (
        "How far each run is from the best objective that any found for its model. A search's own passes are not shown."
    )
    yield from _picture("Convergence", note, pictures.convergence)
    if pictures.best is not None:
        best = pictures.load(pictures.best)
        yield Item("The best model", which, html=as_html(summary(best, plan.errors(data, best))))
        yield from _picture("", "", partial(pictures.fit, pictures.best))


def _picture(heading: str, note: str, draw: Callable[[], Figure | None]) -> Iterator[Item]:
    """Yield the picture, if there is one. Drawing a user's own model may fail, and then a note takes its place."""
    stream = io.BytesIO()
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables beside it have the text
            if (figure := draw()) is None:
                return
            figure.savefig(stream, format="png", dpi=120)
    except Exception as error:
        yield Item(heading, f"This picture could not be drawn. {cause(error)}")
    else:
        yield Item(heading, note, base64.b64encode(stream.getvalue()).decode(), width=round(figure.get_figwidth() * 90))
