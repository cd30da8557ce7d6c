"""The record of a model whose parameters are known, and were not fitted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.core.description import alphabets_in, n_columns_in, n_covariates_in, params_for, restriction_broken
from latentkit.core.model import Model, model_name
from latentkit.core.records import Context
from latentkit.data.alignment import by_name
from latentkit.data.schema import Schema
from latentkit.results.record import Record, schema_fields

Names = Sequence[str] | int  # of some columns, or only their number


def _names_and_count(given: Names) -> tuple[tuple[str, ...] | None, int]:
    if isinstance(given, int):
        return None, given
    names = (given,) if isinstance(given, str) else tuple(map(str, given))
    return names, len(names)


def record_of_estimates(
    model: Model, estimates: Mapping[str, Any], columns: Names | None, covariates: Names | None, extras: Sequence[str]
) -> Record:
    """The columns and the covariates are taken from the model and the estimates, unless they are given."""
    if columns is None or _names_and_count(columns) == ((), 0):
        columns = model.inputs().columns or n_columns_in(model, estimates)
    if columns is None:
        raise ValueError(f"{type(model).__name__} cannot tell the number of columns. Pass columns=.")
    names, n_columns = _names_and_count(columns)
    inputs = _names_and_count(n_covariates_in(model, estimates) if covariates is None else covariates)
    schema = Schema(names, (None,) * n_columns, *inputs, tuple(extras))
    estimates = by_name(estimates, schema)
    schema = schema._replace(alphabets=alphabets_in(model, estimates, schema))
    model = model.prepare(Context(schema))
    params = params_for(model, estimates, schema, "float64")
    known = model.estimates(params)
    if unknown := [name for name in estimates if name not in known]:
        name = unknown[0]
        raise ValueError(f"{name!r} is not an estimate of this model.{suggest(name, known)} It has {listed(known)}.")
    given = {name: np.array(estimates.get(name, own), float).reshape(own.shape) for name, own in known.items()}
    if reason := restriction_broken(model, given):
        raise ValueError(f"The estimates do not fit {model_name(model)}: {reason}.")
    return Record(
        model, params, given, **schema_fields(schema), extras=dict.fromkeys(extras), n_params=model.n_params(params)
    )
