"""The pictures that suit a fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentkit._util.checks import known_keywords, listed, one_of
from latentkit.core.description import name_with_role
from latentkit.core.model import defines
from latentkit.core.parameters import Role
from latentkit.core.records import Units
from latentkit.partitions import hierarchy
from latentkit.plots import canvas, clusters, regressions, sequences
from latentkit.plots.view import View
from latentkit.reading.rows import DATA_KEYWORDS, Columns
from latentkit.results.new_data import read_data
from latentkit.results.predictor import latent_model_of
from latentkit.results.record import Record, in_time, internal


def convergence(ax: Axes, view: View) -> None:
    fit = view.fit
    passes = np.arange(fit.n_passes + 1 - len(fit.history), fit.n_passes + 1)
    ax.plot(passes, fit.history, marker="o" if len(passes) < 60 else "", markersize=3, color="#333333")
    ax.ticklabel_format(axis="y", useOffset=False)
    canvas.whole_ticks(ax.xaxis)
    canvas.label(ax, f"The winning run: {fit.status}" if fit.search else f"Status: {fit.status}", "pass", "objective")


def loadings(ax: Axes, view: View) -> None:
    """Draw the loadings in units of each column's standard deviation, so that their colours are comparable."""
    pattern, noise, correlations = map(view.estimate, (Role.LOADINGS, Role.UNIQUENESSES, Role.FACTOR_CORRELATIONS))
    assert pattern is not None and noise is not None
    common = ((pattern if correlations is None else pattern @ correlations) * pattern).sum(axis=1)
    values = pattern / np.sqrt(common + noise)[:, None]
    canvas.heat_map(ax, values, (1 + values) / 2, view.names, range(values.shape[1]), "RdBu")
    canvas.label(ax, "Standardised loadings", "factor")


class PlotKind(NamedTuple):
    """One kind of picture of a fit.

    Attributes:
        draw: draws it, given axes and a view.
        needs: completes the error message "A ... plot needs ...".
        possible: whether it can be drawn for a view.
        usual: whether it is drawn when the user names no kind.
        width: its width, relative to that of an ordinary panel.
    """

    draw: Callable[..., None]
    needs: str
    possible: Callable[[View], object]
    usual: Callable[[View], object] = lambda _: True
    width: float = 1.0


def _has_rows(view: View) -> bool:
    return view.rows is not None


def _has_clusters(view: View) -> bool:
    return bool(view.k) and _has_rows(view)


def _is_iid(view: View) -> bool:
    return not (view.in_time or view.conditional)


def _is_numeric(view: View) -> bool:
    return not view.fit.alphabets


def _has_density(view: View) -> bool:
    by_row = view.model.units is Units.ROWS or view.fit.n_groups is None
    known = defines(view.model, "log_prob") and (view.fit.n_columns == 1 or view.marginalises)
    return _is_iid(view) and _is_numeric(view) and by_row and known and _has_rows(view)


def _is_regression(view: View) -> bool:
    return view.k > 0 and view.fit.n_covariates > 0 and not view.in_time and _has_rows(view)


def _suits_scatter(view: View) -> bool:
    return _is_iid(view) and view.model.measure != "discrete"


KINDS = {
    "clusters": PlotKind(
        clusters.clusters,
        "rows, components and two columns of numbers",
        lambda view: view.fit.n_columns > 1 and _is_numeric(view) and _has_clusters(view),
        _suits_scatter,
    ),
    "density": PlotKind(
        clusters.density,
        "independent rows of numbers, with no covariates, and a density for one column",
        _has_density,
        lambda view: view.fit.n_columns == 1,
    ),
    "profiles": PlotKind(
        clusters.profiles,
        "components with means or coefficients",
        clusters.profile_values,
        lambda view: (
            not _has_rows(view)
            or not _is_numeric(view)
            or (view.fit.n_columns > 1 and _is_iid(view) and not _suits_scatter(view))
        ),
    ),
    "states": PlotKind(sequences.states, "sequences", lambda view: view.in_time and _has_clusters(view), width=1.7),
    "transitions": PlotKind(
        sequences.transitions,
        "a transition matrix",
        lambda view: view.k and name_with_role(view.model, Role.TRANSITIONS),
        width=0.7,
    ),
    "experts": PlotKind(regressions.experts, "independent rows with covariates", _is_regression),
    "gate": PlotKind(
        regressions.gate,
        "a gate, and independent rows with covariates",
        lambda view: _is_regression(view) and latent_model_of(view.fit, "gate").latent.inputs().covariates,
    ),
    "loadings": PlotKind(
        loadings,
        "factor analysis",
        lambda view: (
            not view.k and name_with_role(view.model, Role.LOADINGS) and name_with_role(view.model, Role.UNIQUENESSES)
        ),
    ),
    "silhouette": PlotKind(
        clusters.silhouettes,
        "rows of numbers in two components or more",
        lambda view: (
            _is_numeric(view)
            and _has_clusters(view)
            and len(set(view.labels[~np.isnan(view.data.with_nan).any(axis=1)])) > 1
        ),
        lambda view: view.model.hints().euclidean,
    ),
    "dendrogram": PlotKind(
        clusters.dendrogram,
        "rows and components",
        lambda view: _has_clusters(view) and view.data.n > 2,
        lambda view: view.fit.search and view.fit.search.start in hierarchy.METHODS,
    ),
    "convergence": PlotKind(convergence, "a model that was fitted", lambda view: len(view.fit.history)),
}


def plot_fit(
    fit: Record,
    data: Any,
    kind: str | Sequence[str] | None,
    show: Columns | None,
    ax: Axes | None,
    keywords: Mapping[str, Any],
) -> Figure:
    """Draw a fit on the screen, for `Fit.plot`. A kind may be given in place of the data."""
    known_keywords(keywords, ["kind", "show", "ax", *DATA_KEYWORDS])
    if isinstance(data, str) and kind is None and data in KINDS:
        data, kind = None, data
    rows = internal(fit).plot_sample if data is None else read_data(fit, data, keywords).plot_sample(in_time(fit))
    return plot(View(fit, rows, show), kind, ax, canvas.on_screen)


def plot(view: View, kind: str | Sequence[str] | None, ax: Axes | None, make: Callable[..., Figure]) -> Figure:
    offered = [name for name, each in KINDS.items() if each.possible(view)]
    names = [name for name in offered if KINDS[name].usual(view)] if kind is None else chosen(kind, KINDS)
    if name := next((name for name in names if name not in offered), None):
        rows = " A fit that was loaded holds no rows, so pass the data." if view.rows is None else ""
        raise ValueError(
            f"A {name} plot needs {KINDS[name].needs}.{rows} This fit offers: {listed(offered) or 'none'}."
        )
    if not names:
        raise ValueError(f"There is nothing to draw of {view.fit.name}. Pass the data.")
    draws = [partial(KINDS[name].draw, view=view) for name in names]
    return drawn(draws, view.fit.name, [KINDS[name].width for name in names], ax, make)


def chosen(kind: str | Sequence[str], known: Mapping[str, Any]) -> list[str]:
    return [one_of("kind", name, known) for name in (kind if isinstance(kind, list | tuple) and kind else [kind])]


def drawn(
    draws: Sequence[canvas.DrawPanel], title: str, widths: Sequence[float], ax: Axes | None, make: Callable[..., Figure]
) -> Figure:
    """Draw the first panel on the user's axes or, if there are none, all panels in a new figure."""
    if ax is None:
        return canvas.panels(draws, title, widths, make, across=4 if len(draws) == 4 else 3)
    draws[0](ax)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
