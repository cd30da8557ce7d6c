"""Pictures of independent rows and their components."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from latentkit.core.description import name_with_role
from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.parameters import Role
from latentkit.execution import rows
from latentkit.partitions import hierarchy
from latentkit.plots.canvas import GREY, colours, heat_map, label, legend, text, whole_ticks
from latentkit.plots.view import View
from latentkit.results.predictor import latent_model_of
from latentkit.selection.silhouette import silhouette

LEAVES = 30  # the branches that a dendrogram shows


def scatter(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    labels: np.ndarray,
    k: int,
    uncertainty: np.ndarray | float = 0.0,
    weights: np.ndarray | None = None,
) -> None:
    """Draw rows in their components' colours, and noise as grey crosses.

    A point is larger if its `uncertainty` is high, and fainter if its weight is low.
    """
    base_size = 14 if len(x) < 600 else 6
    size = np.broadcast_to(base_size + 110 * uncertainty, len(x))
    placed = (labels >= 0) & (labels < k)
    shades = colours(k)[labels[placed]]
    shades[:, 3] = 0.6 if weights is None else 0.08 + 0.52 * np.minimum(weights / np.quantile(weights, 0.9), 1)[placed]
    ax.scatter(x[placed], y[placed], size[placed], shades, linewidths=0)
    if not placed.all():
        ax.scatter(x[~placed], y[~placed], 14, GREY, marker="x", linewidths=0.8)


def name_components(ax: Axes, view: View, word: str = "component", **options: Any) -> None:
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in view.colours]
    legend(ax, handles, range(view.k), title=word, title_fontsize="small", **options)


def clusters(ax: Axes, view: View) -> None:
    pair = view.columns(2)
    uncertainty = 1 - view.posterior.max(axis=1)
    scatter(
        ax,
        view.data.with_nan[:, pair[0]],
        view.data.with_nan[:, pair[1]],
        view.labels,
        view.k,
        uncertainty,
        view.data.weights,
    )
    spreads = view.estimate(Role.COVARIANCES, Role.SCALE_MATRICES)
    if (means := view.estimate(Role.MEANS)) is not None:
        ax.scatter(
            means[:, pair[0]], means[:, pair[1]], 50 if view.k <= 20 else 10, "black", marker="+", linewidths=1.2
        )
        angles = np.linspace(0, 2 * np.pi, 101)
        circle = 2 * np.stack([np.cos(angles), np.sin(angles)])
        for k, spread in enumerate(() if spreads is None else spreads):
            outline = means[k, pair, None] + np.linalg.cholesky(spread[np.ix_(pair, pair)]) @ circle
            ax.plot(*outline, color=view.colours[k], linewidth=1.5)
    notes = [] if spreads is None else ["ellipses at 2 sd"]
    if uncertainty.max() > 0.02:
        notes.append("larger points are less certain")
    label(ax, "; ".join(["Clusters" + view.caveat, *notes]), *(view.names[j] for j in pair))
    name_components(ax, view)


def density(ax: Axes, view: View) -> None:
    """Draw one column's histogram, the model's marginal density, and each component's share of that density."""
    (column,) = view.columns(1)
    seen = ~np.isnan(view.data.with_nan[:, column])
    x, weights = view.data.with_nan[seen, column].astype(float), view.data.weights[seen]
    within = np.zeros(1)
    discrete = view.model.measure != "continuous" and bool((x == np.round(x)).all())
    if discrete:
        step = 1 + np.ptp(x) // 60
        edges = np.arange(x.min() - 0.5, x.max() + step, step)
        # A bar may cover several counts. It shows their mean, so the curve is averaged over the same counts.
        within = np.unique(np.linspace(0, step - 1, 64).round())
        grid = (edges[:-1, None] + 0.5 + within).ravel()
    else:
        grid = np.linspace(x.min(), x.max(), 600)
        edges = int(np.clip(2 * len(x) ** 0.5, 10, 80))  # the number of bins
    ax.hist(x, edges, weights=weights, density=True, color="#d5d5d5")  # pyright: ignore[reportArgumentType]
    function = rows.joint if view.k else type(view.model).log_prob
    densities = np.exp(view.predictor.map(function, view.along(column, grid))).reshape(len(grid), -1)
    if discrete:
        grid, densities = (
            values.reshape(-1, len(within), *values.shape[1:]).mean(axis=1) for values in (grid, densities)
        )
    style: Any = {"marker": "o", "markersize": 3} if discrete else {}
    if view.k > 1:
        for k in range(view.k):
            ax.plot(grid, densities[:, k], color=view.colours[k], linewidth=1.1, zorder=3, **style)
    ax.plot(grid, densities.sum(axis=1), color="black", linewidth=2.4, **style)
    if discrete:
        whole_ticks(ax.xaxis)
    label(ax, "Fitted distribution" + view.caveat, view.names[column], "probability" if discrete else "density")
    if view.k > 1:
        name_components(ax, view)


def profile_values(view: View) -> tuple[np.ndarray, list[str], str] | None:
    """The components' coefficients or means (one row per component), the columns' names, and a title for them."""
    fit, model = view.fit, view.model
    if not (view.k and isinstance(model, LatentVariableModel)):
        return None
    if (name := name_with_role(model, Role.COEFFICIENTS)) and (values := fit.estimates[name]).ndim == 2:
        return values, model.parameters()[name].labels(values.shape, view.names)[-1].tolist(), "Coefficients"
    moments = None if view.conditional else model.family.moments(fit.params.family, None)
    if moments is None or np.isnan(moments.means).all():
        return None
    alphabets = zip(view.names, view.schema.alphabets, strict=True)
    names = [each for name, symbols in alphabets for each in [f"{name}: {s}" for s in symbols or ()] or [name]]
    return moments.means, names, "Means, and probabilities of labels," if fit.alphabets else "Means"


def profiles(ax: Axes, view: View) -> None:
    values, names, what = profile_values(view) or (np.empty((0, 0)), [], "")
    if 0 <= np.nanmin(values) <= np.nanmax(values) <= 1:
        shades = values
    else:  # each column has its own units, so it gets its own scale
        shades = 0.1 + 0.7 * (values - values.min(axis=0)) / (np.ptp(values, axis=0) + 1e-300)
    heat_map(ax, values.T, shades.T, names, range(view.k), "Blues")
    label(ax, f"{what} by component", "component")


def silhouettes(ax: Axes, view: View) -> None:
    complete = ~np.isnan(view.data.with_nan).any(axis=1)
    labels, weights = view.labels[complete], view.data.weights[complete]
    values = silhouette(view.data.with_nan[complete], labels, weights=weights)
    top = 0
    middles = {}
    for k in np.unique(labels[labels < view.k]).tolist():
        own = np.sort(values[labels == k])[::-1]
        edges = top + np.arange(len(own) + 1)
        ax.stairs(own, edges, orientation="horizontal", fill=True, color=view.colours[k])
        middles[k] = edges.mean()
        top = edges[-1] + len(values) // 50
    mean = np.average(values, weights=weights)
    ax.axvline(mean, color="black", linestyle="--", linewidth=1)
    labelled = list(middles)[:: 1 + len(middles) // 16]
    ax.set_yticks([middles[k] for k in labelled], [str(k) for k in labelled])
    ax.set(xlim=(min(values.min(), 0) - 0.02, 1), ylim=(top, -len(values) // 50))
    label(
        ax,
        f"Silhouettes{'' if complete.all() else ' of the complete rows'}, with mean {mean:.3f}{view.caveat}",
        "silhouette",
        "component",
    )


def dendrogram(ax: Axes, view: View) -> None:
    """Draw the top of a hierarchical clustering of the rows: the one that started the fit, or else Ward's."""
    from scipy.cluster import hierarchy as scipy_hierarchy

    start = view.fit.search.start if view.fit.search else None
    method = start if start in hierarchy.METHODS else "ward"
    z = latent_model_of(view.fit, "A dendrogram").points(view.data).standardised
    merges, sizes = hierarchy.top(method, z, min(max(LEAVES, view.k + 1), len(z)))
    drawn = scipy_hierarchy.dendrogram(merges, ax=ax, link_color_func=lambda _: "#444444", no_labels=True)
    ax.set_xticks(5 + 10 * np.arange(len(sizes)), [text(size) for size in sizes[drawn["leaves"]]], size=7, rotation=90)
    if 1 < view.k < len(sizes):
        cut = ax.axhline(merges[-view.k : len(merges) - view.k + 2, 2].mean(), color="tab:red", linestyle="--")
        legend(ax, [cut], [f"{view.k} groups"])
    whose = "The start's tree" if method == start else "A tree of the rows"
    label(ax, f"{whose}, by {method}{view.caveat}", "rows in each branch", "height")
