"""Pictures of states over time."""

import numpy as np
from matplotlib.axes import Axes

from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.parameters import Role
from latentkit.plots.canvas import GREY, heat_map, label, text, whole_ticks
from latentkit.plots.clusters import name_components, scatter
from latentkit.plots.view import View


def states(ax: Axes, view: View) -> None:
    """Draw one column, coloured by the most probable path, above a strip of the states' posterior probabilities."""
    (column,) = view.columns(1)
    data, model = view.data, view.model
    steps, x = np.arange(data.n), data.with_nan[:, column]
    alphabet = view.schema.alphabets[column]
    breaks = np.empty(0, int) if data.edges is None else data.edges[1:-1]
    ax.plot(np.insert(steps, breaks, breaks), np.insert(x, breaks, np.nan), color="#cccccc", linewidth=0.7, zorder=0)
    scatter(ax, steps, x, view.labels, view.k)
    if isinstance(model, LatentVariableModel) and not (view.fit.alphabets or view.conditional):
        moments = model.family.moments(view.fit.params.family, None)
        if moments is not None:
            ax.plot(steps, moments.means[view.labels, column], color="black", linewidth=0.9, drawstyle="steps-mid")
    if len(breaks) < 40:
        ax.vlines(breaks - 0.5, 0, 1, GREY, ":", linewidth=0.8, transform=ax.get_xaxis_transform())
    low, high = ax.get_ylim()
    ticks = [tick for tick in ax.get_yticks() if low <= tick <= high]
    strip = low + (high - low) * (0.14 * view.posterior.cumsum(axis=1).T - 0.16)
    for k, top in enumerate(strip):
        bottom = strip[k - 1] if k else low - 0.16 * (high - low)
        ax.fill_between(steps, bottom, top, step="mid", color=view.colours[k], linewidth=0)
    if alphabet and len(alphabet) <= 20:
        ax.set_yticks(range(len(alphabet)), [text(symbol, 16) for symbol in alphabet])
    else:
        ax.set_yticks(ticks)
    ax.set(ylim=(low - 0.16 * (high - low), high + 0.12 * (high - low)), xlim=(-1, data.n))
    whole_ticks(ax.xaxis)
    label(ax, f"Most probable states, above their probabilities{view.caveat}", "step", view.names[column])
    name_components(ax, view, "state", loc="upper right", ncols=min(view.k, 8), columnspacing=0.6, handletextpad=0)


def transitions(ax: Axes, view: View) -> None:
    matrix = view.estimate(Role.TRANSITIONS)
    assert matrix is not None
    heat_map(ax, matrix, np.sqrt(matrix), range(view.k), range(view.k), "Blues")
    label(ax, "Transition probabilities", "to", "from")
