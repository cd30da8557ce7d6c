"""Reordering estimates that are given as labelled tables, so that they follow the order of the data."""

from collections.abc import Mapping
from typing import Any

from latentkit._util.checks import listed
from latentkit.data.schema import Schema
from latentkit.data.tables import is_table


def by_name(estimates: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    return {name: _aligned(name, values, schema) for name, values in estimates.items()}


def _aligned(name: str, values: Any, schema: Schema) -> Any:
    """Reorder each labelled axis to follow the data's columns, covariates or classes.

    An axis of covariates may have one extra name, which is taken for the intercept.
    """
    if isinstance(values, list | tuple):
        return [_aligned(name, each, schema) for each in values] if is_table(values) else values
    if not is_table(values):
        return values
    values = values.to_pandas() if hasattr(values, "to_pandas") else values
    for axis, index in enumerate(values.axes):
        labels = [label for label in index if isinstance(label, str)]
        for names, max_extra in ((schema.names, 0), (schema.covariates, 1), (schema.classes, len(labels))):
            known = names or ()
            extra = [label for label in labels if label not in known]
            if len(extra) == len(labels):
                continue
            if len(extra) > max_extra or len(labels) != len(extra) + len(known):
                raise ValueError(f"{name!r} has the names {listed(labels)}, and the data has {listed(known)}.")
            order = [*extra, *known] if names is schema.covariates else [*known, *extra]
            values = values.reindex(order, axis=axis)
            break
    return values
