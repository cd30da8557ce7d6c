"""What goes with the modelled values of a row: covariates, extras, earlier values, gaps and a known component."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from latentkit.data.buffers import ranges
from latentkit.data.tables import Source, as_source, is_table


class Conditions(NamedTuple):
    """The arrays that accompany the modelled values. Each has one entry per row, or is None."""

    covariates: Any = None  # rows x covariates
    extras: dict[str, Any] | None = None
    lags: Any = None  # rows x lags x columns; the latest first
    observed: Any = None  # rows x columns; False where a cell is missing
    known: Any = None  # the component, or -1

    def map(self, function: Callable[[Any], Any]) -> "Conditions":
        def mapped(values: Any) -> Any:
            if isinstance(values, dict):
                return {name: function(each) for name, each in values.items()}
            return function(values)

        return Conditions(*[values if values is None else mapped(values) for values in self])

    def of_columns(self, columns: list[int]) -> "Conditions":
        lags, observed = (v if v is None else v[..., np.array(columns)] for v in (self.lags, self.observed))
        return self._replace(lags=lags, observed=observed)


def is_names(covariates: Any) -> bool:
    """Whether `covariates` is one or more names of columns, rather than values."""
    several = isinstance(covariates, list | tuple) or getattr(covariates, "inferred_type", "")  # or a pandas index
    names = covariates if several else [covariates]
    return len(names) > 0 and all(isinstance(name, str) for name in names)


def columns_among(covariates: Any, extras: Any) -> list[Any]:
    """The names and series that may stand for columns of the data, which are then not modelled."""
    if not isinstance(extras, Mapping | None):
        raise ValueError(f"extras must be a dict, such as {{'trials': ...}}; got a {type(extras).__name__}.")
    found = list(covariates) if is_names(covariates) and np.ndim(covariates) else [covariates]
    if is_table(covariates) and hasattr(covariates, "columns"):
        found = [covariates[name] for name in covariates.columns]
    return [*found, *(extras or {}).values()]


def covariate_source(source: Source | None, covariates: Any, names: tuple[str, ...] | None, choose: bool) -> Source:
    """The covariates as a source, whether they are given as names of the data's columns or as values.

    The columns of a table are put in the order of `names`. With `choose`, it may have other columns too.
    """
    if isinstance(covariates, Source):
        found = covariates
    elif is_names(covariates):
        if source is None:
            raise ValueError(f"covariates={covariates!r} names columns, but no table was given.")
        given = [covariates] if isinstance(covariates, str) else list(covariates)
        found = source.other_columns(names if names and sorted(names) == sorted(given) else given)
    elif 0 in getattr(covariates, "shape", ())[1:]:
        raise ValueError("covariates has no columns. Leave it out.")
    else:
        found = as_source(covariates)
        has_names = names and found.columns and (np.ndim(covariates) == 2 or getattr(covariates, "name", None))
        if has_names and (choose or sorted(names or ()) == sorted(found.columns or ())):
            found = as_source(covariates, names)
    if source is not None and found.shape[0] != source.shape[0]:
        raise ValueError(
            f"covariates needs a row for each of the {source.shape[0]:,} rows, got {found.shape[0]:,}. "
            "Pass values, or names of a table's columns."
        )
    return found


def as_conditions(source: Source, covariates: Source | None, extras: Mapping[str, Any] | None) -> Conditions:
    try:
        values = None if covariates is None else covariates.matrix()
    except ValueError as error:
        cause = str(error).partition(" Correct that cell")[0]
        raise ValueError(f"{cause} Covariates must be numbers: code labels first, as pd.get_dummies does.") from None
    others = {}
    for name, given in (extras or {}).items():
        given = source.values(f"extras[{name!r}]", given)
        others[str(name)] = np.broadcast_to(given, source.shape[:1]) if given.ndim == 0 else given
        if len(others[str(name)]) != source.shape[0]:
            raise ValueError(
                f"extras[{name!r}] needs a value for each of the {source.shape[0]:,} rows, got {len(given):,}."
            )
    return Conditions(values, others or None)


def refuse_missing(conditions: Conditions, names: tuple[str, ...] | None, place: Callable[[int], str]) -> None:
    named = {f"extras[{name!r}]": values for name, values in (conditions.extras or {}).items()}
    for name, values in {"covariate": conditions.covariates, **named}.items():
        if values is not None and not (finite := np.isfinite(values)).all():
            row, *rest = np.argwhere(~finite)[0].tolist()
            if name in named:
                what = name
            elif names:
                what = f"covariate {names[rest[0]]!r}"
            else:
                what = f"covariate {rest[0]}"
            value = values[row, *rest]
            raise ValueError(f"The {what} is {'missing' if np.isnan(value) else value} in {place(row)}.")


def after_lags(lengths: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have `lags` rows before them in their sequence, and how many of them each sequence has."""
    kept = np.maximum(lengths - lags, 0)
    return ranges(np.cumsum(lengths) - kept, kept), kept


def refuse_reordered(data: Any, others: Mapping[str, Any]) -> None:
    """Raise if the data and another pandas object have the same index in a different order.

    Rows are paired by position here, whereas pandas users expect them to be paired by label.
    """
    if not hasattr(data, "index"):
        return
    for name, values in others.items():
        ours, theirs = (getattr(each, "index", None) for each in (data, values))
        if ours is None or theirs is None or not (hasattr(ours, "equals") and hasattr(theirs, "equals")):
            continue
        if len(ours) == len(theirs) and not ours.equals(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise ValueError(f"The data and {name} have the same index in another order. Align them, as .loc does.")
