"""Pictures of many fits' scores. They take the rows of a selection's table, or of an experiment's."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentkit._util.checks import listed
from latentkit.plots import canvas
from latentkit.plots.fits import chosen, drawn
from latentkit.selection.criteria import PENALISED, title_of

ScoreRow = Mapping[str, Any]
MARKERS = "osD^v"
SOUND = ("converged", "max_passes", "done")


def series_of(record: ScoreRow) -> str:
    """The model's name with K in place of its number of components, which is the one outside any inner brackets."""
    name = record["model"]
    for match in re.finditer(rf"(?<=[( =]){record['n_components']}(?=[,)])", name):
        if name.count("(", 0, match.start()) - name.count(")", 0, match.start()) == 1:
            return f"{name[: match.start()]}K{name[match.end() :]}"
    return name


def _lines(ax: Axes, records: Sequence[ScoreRow], point: Callable[[ScoreRow], tuple[float, float]]) -> None:
    """Draw one line per kind of model, through its first record at each K."""
    series: dict[str, dict[float, float]] = defaultdict(dict)
    for record in records:
        series[series_of(record)].setdefault(*point(record))
    firsts = {name.partition("(")[0]: name for name in reversed(series)}  # one series per class of model
    names = sorted(list(dict.fromkeys([*firsts.values(), *series]))[: canvas.MAX_LEGEND_ENTRIES])
    for name in series.keys() - names:
        ax.plot(*zip(*sorted(series[name].items()), strict=True), color="#dddddd", marker=".", zorder=0)
    handles = [
        ax.plot(
            *zip(*sorted(series[name].items()), strict=True),
            marker=MARKERS[i % len(MARKERS)],
            ms=3.5,
            lw=1,
            color=colour,
        )[0]
        for i, (name, colour) in enumerate(zip(names, canvas.colours(len(names)), strict=True))
    ]
    short = [re.sub(r"^GaussianMixture\(K, '(\w+)'\)$", r"\1", name) if len(names) > 4 else name for name in names]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1} if len(names) > 4 else {}
    canvas.legend(
        ax,
        handles,
        [name if len(name) < 26 or not beside else name[:24] + ".." for name in short],
        fontsize="x-small",
        **beside,
    )
    canvas.whole_ticks(ax.xaxis)


def scored(records: Sequence[ScoreRow], name: str) -> list[ScoreRow]:
    """The records that have this score. Unsound fits are left out, since a collapsed one can have any score."""
    return [each for each in records if each.get(name) is not None and each["status"] in SOUND]


def criterion(ax: Axes, records: Sequence[ScoreRow], name: str) -> None:
    sign = 1 if name in PENALISED else -1
    records = sorted(scored(records, name), key=lambda record: sign * record[name])
    records = [{**each, "n_components": each["n_components"] or each.get("n_clusters")} for each in records]
    sized = [record for record in records if record["n_components"]]
    title = "adjusted Rand index" if name == "ari" else title_of(name)
    verdict = f"{'Lower' if sign > 0 else 'Higher'} is better" + (f". Best: {records[0]['model']}" if records else "")
    if len(sized) < len(records) or len(sized) == len(set(map(series_of, sized))):
        shown = records[:15][::-1]
        ax.plot([record[name] for record in shown], range(len(shown)), "o")
        ax.set_yticks(range(len(shown)), [canvas.text(record["model"], 36) for record in shown], fontsize="small")
        ax.grid(axis="y", color="#eeeeee")
        canvas.label(ax, verdict.partition(".")[0], title)
        return
    _lines(ax, sized, lambda record: (record["n_components"], record[name]))
    ax.plot(sized[0]["n_components"], sized[0][name], "o", markersize=13, fillstyle="none", color="black")
    canvas.label(ax, verdict, "components", title)
    gaps = np.array([abs(record[name] - sized[0][name]) for record in sized])
    reach = 2.5 * np.median(gaps)
    # A few very poor fits would squeeze the best ones together, so the axis is cut.
    if name not in ("silhouette", "ari") and len(gaps) > 30 and 0 < 2 * reach < gaps.max():
        ax.set_ylim(*sorted(sized[0][name] + sign * reach * np.array([-0.06, 1])))
        ax.set_xlabel(f"components ({np.count_nonzero(gaps > reach)} worse fits are off the scale)")


def distortion(ax: Axes, records: Sequence[ScoreRow]) -> None:
    """Draw the rate-distortion curve of K-means, which encodes each row in log2 K bits."""
    records = [record for record in scored(records, "inertia") if record["inertia"] > 0]
    _lines(ax, records, lambda record: (np.log2(record["n_components"]), record["inertia"] / record["n_obs"]))
    ax.set_yscale("log")
    canvas.label(ax, "Distortion against bits", "bits a row", "mean squared distance from the centre")


def offered(records: Sequence[ScoreRow], names: Sequence[str]) -> dict[str, canvas.DrawPanel]:
    draws = {name: partial(criterion, records=records, name=name) for name in names if scored(records, name)}
    return draws | ({"distortion": partial(distortion, records=records)} if scored(records, "inertia") else {})


def plot(
    records: Sequence[ScoreRow],
    names: Sequence[str],
    kind: str | Sequence[str] | None,
    ax: Axes | None,
    make: Callable[..., Figure],
) -> Figure:
    """Draw the scores that `kind` names or, by default, the criteria in `names`."""
    draws = offered(records, [*names, *PENALISED, "log_likelihood"])
    wanted = [name for name in names if name in draws] if kind is None else chosen(kind, draws)
    if not wanted:
        raise ValueError(f"No candidate has a sound fit and a value for {listed(names)}, so there is nothing to draw.")
    return drawn([draws[name] for name in wanted], "", [1.25] * len(wanted), ax, make)
