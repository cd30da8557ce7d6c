"""A fit's estimates as a tidy table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from latentkit.core.description import described, runs_by_component
from latentkit.core.parameters import Estimates, Over
from latentkit.results.record import Record
from latentkit.uncertainty.errors import Bootstrap, StandardErrors

if TYPE_CHECKING:
    import pandas as pd


def column_names(fit: Record) -> list[str]:
    """The names of the modelled columns, or else their positions."""
    return list(fit.columns or map(str, range(fit.n_columns)))


def tidy(fit: Record, errors: StandardErrors | Bootstrap | None = None) -> "pd.DataFrame":
    """The columns are parameter, component, row, column and value. An index that an estimate lacks is missing."""
    import pandas as pd

    further, frames = {} if errors is None else _of_errors(fit, errors), []
    for name, param in described(fit.model, fit.estimates).items():
        values = fit.estimates[name]
        labels = param.labels(values.shape, column_names(fit))
        indices = [np.broadcast_to(axis, values.shape).ravel() for axis in labels]
        component = indices.pop(0) if runs_by_component(fit.model, param, values) else None
        if param.positions(Over.COLUMNS, values.ndim) == (0,):  # the data's column goes in the table's "column"
            indices.reverse()
        column = indices.pop() if indices else None
        row = None if not indices else indices[0] if len(indices) == 1 else list(zip(*indices, strict=True))
        cells = {"parameter": name, "component": component, "row": row, "column": column, "value": values.ravel()}
        frame = pd.DataFrame(cells, dtype=object).astype({"parameter": str, "component": "Int64", "value": float})
        frame = frame.assign(**{heading: np.ravel(each[name]) for heading, each in further.items()})
        frames.append(frame if column is None else frame[frame["column"].notna()])
    return pd.concat(frames, ignore_index=True)


def _of_errors(fit: Record, errors: Any) -> dict[str, Estimates]:
    """The further columns, by their headings."""
    plain = errors.standard_errors if isinstance(errors, Bootstrap) else errors
    if not (isinstance(plain, StandardErrors) and plain.belong_to(fit.estimates)):
        raise ValueError("errors must be what this fit's standard_errors or bootstrap returned.")
    columns: dict[str, Estimates] = {"standard_error": plain}
    if isinstance(errors, Bootstrap):
        intervals = errors.intervals()
        columns["low"] = {name: low for name, (low, _) in intervals.items()}
        columns["high"] = {name: high for name, (_, high) in intervals.items()}
    return columns | {"note": plain.notes}
