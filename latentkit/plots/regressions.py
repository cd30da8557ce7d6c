"""Pictures of experts and their gate, along one covariate with the others at their medians."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from latentkit.core.records import Moments
from latentkit.plots.canvas import label, legend
from latentkit.plots.clusters import name_components, scatter
from latentkit.plots.view import View
from latentkit.results.new_data import read_inputs
from latentkit.results.predicting import predictive
from latentkit.results.predictor import latent_model_of

MAX_TRIED = 16  # covariates that are tried for the horizontal axis
POINTS = 200


class Curves(NamedTuple):
    covariate: int
    grid: np.ndarray
    probabilities: np.ndarray  # points by components
    moments: Moments | None  # points by components by columns


def _along(view: View, covariate: int) -> Curves:
    fit = view.fit
    covariates, extras, *_ = view.data.conditions
    model = latent_model_of(fit, "This plot")
    rows = np.tile(np.median(covariates, axis=0), (POINTS, 1))
    rows[:, covariate] = np.linspace(covariates[:, covariate].min(), covariates[:, covariate].max(), POINTS)
    typical = {name: np.quantile(v, [0.5] * POINTS, axis=0, method="lower") for name, v in (extras or {}).items()}
    grid = read_inputs(fit, None, {"covariates": rows, "extras": typical})
    probabilities, conditions = predictive(fit, grid, "This plot")
    moments = model.family.moments(fit.params.family, conditions)
    if moments is not None:
        moments = Moments(*np.broadcast_arrays(*moments, probabilities[:, :, None])[:2])
    return Curves(covariate, rows[:, covariate], probabilities, moments)


def _curves(view: View, quantity: Callable[[Curves], np.ndarray]) -> Curves:
    """The curves along the covariate that was asked for, or else along the one that changes `quantity` most."""
    names, schema = view.fit.covariates, view.schema.covariate_schema
    asked = [schema.position(each, "covariate") for each in view.show if not names or each not in view.names]
    tried = (_along(view, j) for j in asked[:1] or range(min(schema.n_columns, MAX_TRIED)))
    return max(tried, key=lambda curves: np.ptp(quantity(curves), axis=0).sum())


def _label(ax: Axes, view: View, title: str, curves: Curves, y: str) -> None:
    held = ", with other inputs at their medians" if view.fit.n_covariates + len(view.fit.extras) > 1 else ""
    name = view.fit.covariates[curves.covariate] if view.fit.covariates else f"covariate {curves.covariate}"
    label(ax, title + held, name, y)


def experts(ax: Axes, view: View) -> None:
    """Draw each expert's mean where its gate gives it weight, with a band of 2 sd, and the overall mean."""
    column = next((view.names.index(name) for name in view.show if name in view.names), 0)
    y, name, at = view.data.with_nan[:, column], view.names[column], column
    if alphabet := view.schema.alphabets[column]:  # show the probability of the last label
        y, name, at = y == len(alphabet) - 1, f"{name} = {alphabet[-1]}", -1
    curves = _curves(view, lambda each: each.probabilities if each.moments is None else each.moments.means[..., at])
    scatter(ax, view.data.conditions.covariates[:, curves.covariate], y, view.labels, view.k)
    limits = ax.get_ylim()
    if curves.moments is not None:
        for k, colour in enumerate(view.colours):
            mean, band = curves.moments.means[:, k, at], 2 * np.sqrt(curves.moments.variances[:, k, at])
            used = curves.probabilities[:, k] > 0.1 * curves.probabilities[:, k].max()
            ax.plot(curves.grid, np.where(used, mean, np.nan), color=colour)
            if view.model.measure == "continuous":
                ax.fill_between(curves.grid, mean - band, mean + band, used, color=colour, alpha=0.13, linewidth=0)
        ax.plot(curves.grid, curves.moments.mixed(curves.probabilities).means[:, at], "k--", linewidth=1.2)
        legend(ax, ax.lines, [*(f"component {k}" for k in range(view.k)), "mean"])
    ax.set_ylim(limits)
    _label(ax, view, "Components" + view.caveat, curves, name)


def gate(ax: Axes, view: View) -> None:
    curves = _curves(view, lambda each: each.probabilities)
    for k, colour in enumerate(view.colours):
        ax.plot(curves.grid, curves.probabilities[:, k], color=colour)
    ax.set_ylim(-0.03, 1.03)
    _label(ax, view, "Gate", curves, "probability")
    name_components(ax, view)
