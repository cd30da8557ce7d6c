"""A fit as text and as tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np

from latentkit.checks import counted, listed
from latentkit.engine.contract import Discrete, Model

if TYPE_CHECKING:
    import pandas as pd

    from latentkit.result import Fit

MOST_SHOWN = 12  # components, and columns, in a summary


def model_name(model: Model) -> str:
    return type(model).__name__ if type(model).__repr__ is eqx.Module.__repr__ else repr(model)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Rows of cells as a text table. Columns align right, except those in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if i in left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def summary(fit: "Fit") -> str:
    columns = counted(fit.n_columns, "column")
    rows = "" if fit.n_obs is None else f"{fit.n_obs:,.10g} rows and "
    lines = [f"{fit.name} on {rows}{columns}" + (f": {listed(fit.columns)}" if fit.columns else "")]
    if fit.n_empty:
        lines.append(f"Left out: {counted(fit.n_empty, 'row')} with no values")
    lines.append(f"Status: {fit.message}")
    if (search := fit.search) and search.n_starts > 1:
        moves = f"; {counted(search.n_improved, 'improvement')} from {search.n_moves} moves" if search.n_moves else ""
        lines.append(
            f"Search: {search.n_agreed} of {search.n_starts} starts reached this optimum{moves}; "
            f"{counted(search.n_discarded, 'unsound run')} discarded; {search.n_rows:,} rows searched"
        )
    if fit.log_likelihood is not None:
        scores = {"log-likelihood": fit.log_likelihood, "BIC": fit.bic, "ICL": fit.icl, "AIC": fit.aic}
        cells = [] if fit.inertia is None else [f"inertia {fit.inertia:.7g}"]
        cells += [f"{name} {value:.2f}" for name, value in scores.items() if value is not None]
        lines.append("   ".join(cells + ([] if fit.n_params is None else [f"parameters {fit.n_params}"])))
    return "\n".join([*lines, "", _by_component(fit) if isinstance(fit.model, Discrete) else _by_name(fit)])


def _by_name(fit: "Fit") -> str:
    return "\n".join(f"{name}: {np.array2string(v, precision=5, threshold=50)}" for name, v in fit.estimates.items())


def _by_component(fit: "Fit") -> str:
    """A column a component. Covariances are shown as standard deviations and, when few, correlations."""
    assert isinstance(fit.model, Discrete)
    k, names, axes = fit.model.n_components, _column_names(fit)[:MOST_SHOWN], fit.model.column_axes()
    lines: list[tuple[str, Any]] = []
    for name, values in fit.estimates.items():
        if name == "covariances":
            spreads = np.sqrt(np.diagonal(values, axis1=1, axis2=2))
            lines += [(f"sd {column}", spreads[:, j]) for j, column in enumerate(names)]
            pairs = zip(*np.triu_indices(len(names) if len(names) <= 5 else 0, 1), strict=True)
            lines += [
                (
                    f"correlation {names[i]}, {names[j]}",
                    [f"{r:.3f}" for r in values[:, i, j] / spreads[:, i] / spreads[:, j]],
                )
                for i, j in pairs
                if values[:, i, j].any()
            ]
        elif values.shape[:1] == (k,):
            flat = values.reshape(k, -1).T
            parts = names if axes.get(name) == (1,) else [""] if values.ndim == 1 else range(MOST_SHOWN)
            lines += [(f"{name} {part}".strip(), row) for part, row in zip(parts, flat, strict=False)]
    table = [["component", *map(str, range(min(k, MOST_SHOWN)))]]
    table += [[label, *_formatted(values[:MOST_SHOWN])] for label, values in lines]
    common = "".join(f"{name} {values:.4g}\n" for name, values in fit.estimates.items() if values.ndim == 0)
    cut = k > MOST_SHOWN or fit.n_columns > MOST_SHOWN
    return (
        common
        + aligned(table)
        + (f"\n(The first {MOST_SHOWN} components and columns; table() has all.)" if cut else "")
    )


def _formatted(values: Any) -> list[str]:
    """Four significant digits, and more where it takes more to tell the components apart."""
    if isinstance(values[0], str):
        return list(values)
    size, spread = np.abs(values).max(), np.ptp(values)
    digits = 4 + (int(np.clip(np.log10(size / spread) - 1, 0, 8)) if spread > 1e-12 * size else 0)
    return [f"{value:#.{digits}g}".rstrip(".") for value in values]


def _column_names(fit: "Fit") -> list[str]:
    return list(fit.columns or map(str, range(fit.n_columns)))


def tidy(fit: "Fit") -> "pd.DataFrame":
    """Columns: parameter, component, row, column, value. An index that a parameter does not have is missing."""
    import pandas as pd

    names, axes, frames = np.array(_column_names(fit), object), fit.model.column_axes(), []
    for name, values in fit.estimates.items():
        indices = [names[index] if axis in axes.get(name, ()) else index for axis, index in enumerate(_indices(values))]
        by_component = isinstance(fit.model, Discrete) and values.shape[:1] == (fit.model.n_components,)
        component = indices.pop(0) if by_component else None
        column = indices.pop() if indices else None
        row = None if not indices else indices[0] if len(indices) == 1 else list(zip(*indices, strict=True))
        cells = {"parameter": name, "component": component, "row": row, "column": column, "value": values.ravel()}
        frames.append(pd.DataFrame(cells).astype({"component": "Int64", "row": object, "column": object}))
    return pd.concat(frames, ignore_index=True)


def _indices(values: np.ndarray) -> np.ndarray:
    return np.indices(values.shape).reshape(values.ndim, values.size)
