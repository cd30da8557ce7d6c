"""A start that the user gives: one label per row, a dict of estimates or an earlier fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.core.constraints import Simplex
from latentkit.core.description import described, name_with_role, places_components, restriction_broken, validated
from latentkit.core.model import Model
from latentkit.core.parameters import Estimates, Over, Role
from latentkit.core.records import Units
from latentkit.core.rules import Mode
from latentkit.data.alignment import by_name
from latentkit.data.schema import Schema
from latentkit.engine.labelled import from_labels
from latentkit.engine.problem import Problem, Start
from latentkit.results.record import Record, schema_of

UNBLOCKED_SHARE = 0.05  # divided by a row's length, this is the starting probability of an entry that was forbidden
GIVEN_SMOOTHING = 1e-9  # for given labels: too little to show in the first M-step, but it leaves no probability at zero


def given_start(problem: Problem, init: Any) -> Start:
    if isinstance(init, Record):
        ours = problem.model.estimates(problem.layout.unravel(problem.base_x))
        theirs = _unblocked(problem.model, init.model, _in_order(init, problem.data.schema))
        # A fit of another model supplies the estimates that the two have in common, such as the means.
        common = {name: theirs[name] for name in ours if name in theirs}
        if len(common) < len(ours) and not places_components(problem.model, common):
            raise ValueError(
                f"{init.name} has no estimates that place this model's components. Pass its labels instead."
            )
        return _from_estimates(problem, common)
    if isinstance(init, Mapping):
        return _from_estimates(problem, by_name(init, problem.data.schema))
    if (classes := problem.classes) is None:
        raise ValueError(f"{type(problem.model).__name__} has no components, so init cannot be labels.")
    return from_labels(problem, _codes(problem, init), lambda: classes.points(problem.data), smoothing=GIVEN_SMOOTHING)


def _unblocked(model: Model, other: Model, estimates: Estimates) -> Estimates:
    """The estimates, with transitions that only `other` forbids raised above zero, since EM never leaves zero."""
    theirs, estimates = other.parameters(), dict(estimates)
    for name, param in model.parameters().items():
        ours = param.constraint
        their = theirs[name].constraint if name in theirs else None
        if param.role is not Role.TRANSITIONS:
            continue
        if isinstance(ours, Simplex) and isinstance(their, Simplex) and their.allowed is not None:
            values = estimates[name]
            if ours.allowed is not None and ours.allowed.shape != their.allowed.shape:
                continue  # the shapes differ, which is reported later
            if (unblocked := ours.allowed_in(values.shape) & ~their.allowed_in(values.shape)).any():
                values = np.where(unblocked, UNBLOCKED_SHARE / values.shape[-1], values)
                estimates[name] = values / values.sum(axis=-1, keepdims=True)
    return estimates


def _in_order(fit: Record, schema: Schema) -> dict[str, np.ndarray]:
    """The fit's estimates for these columns, which must have the same symbols and covariates."""
    estimates, columns = dict(fit.estimates), schema.names
    # Columns are matched by name if both sides have names, and otherwise by position.
    if columns and fit.columns:
        their_keys, our_keys = fit.columns, columns
    else:
        their_keys, our_keys = range(fit.n_columns), range(schema.n_columns)
    theirs = dict(zip(their_keys, schema_of(fit).alphabets, strict=True))
    for column, ours in zip(our_keys, schema.alphabets, strict=True):
        if ours and theirs.get(column) not in (None, ours):
            raise ValueError(
                f"init has the alphabet ({listed(theirs[column] or ())}) in column {column!r}, and the model has "
                f"({listed(ours)}). Declare the same one for both, or leave init out."
            )
    if fit.covariates and schema.covariates and fit.covariates != schema.covariates:
        raise ValueError(
            f"init has the covariates {listed(fit.covariates)}, but the data has {listed(schema.covariates)}."
        )
    if fit.columns is None or columns is None or fit.columns == columns:
        return estimates
    parameters = described(fit.model, estimates)
    axes = {name: param.positions(Over.COLUMNS, estimates[name].ndim) for name, param in parameters.items()}
    by_name_already = fit.model.inputs().columns is not None
    # Coefficients of lags and the outputs of networks also go by column, and so may estimates that are not described.
    movable = name_with_role(fit.model, Role.COEFFICIENTS) is None and any(axes.values())
    movable &= not any((axis := param.find(Over.COLUMNS)) and axis.columns for param in parameters.values())
    if sorted(fit.columns) != sorted(columns) or not (movable or by_name_already):
        raise ValueError(f"init was fitted to the columns {listed(fit.columns)}, but the data has {listed(columns)}.")
    if by_name_already:
        return estimates
    for name in axes:
        for axis in axes[name]:
            estimates[name] = estimates[name].take([fit.columns.index(column) for column in columns], axis)
    return estimates


def _from_estimates(problem: Problem, given: Mapping[str, Any]) -> Start:
    """A start from estimates. If they are partial or break the model's constraints, they only assign the rows."""
    model, like = problem.model, problem.layout.unravel(problem.base_x)
    defaults = model.estimates(like)
    if unknown := [name for name in given if name not in defaults]:
        name = unknown[0]
        raise ValueError(f"init has an unknown key {name!r}.{suggest(name, defaults)} The keys are {listed(defaults)}.")
    estimates = {**defaults, **given}
    try:
        checked = validated(model, estimates, problem.data.schema.n_columns)
        x = problem.imposed(problem.layout.ravel(model.from_estimates(checked, like), np))
    except ValueError as error:
        raise ValueError(f"init does not suit the model or the data. {error}") from None
    wholly_fixed = {name for name, values in problem.fixed.items() if not np.isnan(values).any()}
    if (classes := problem.classes) and defaults.keys() - given.keys() - wholly_fixed:
        # Hard assignments would leave probabilities at zero, where there are any to estimate.
        return Start(x, classes.rule if problem.hints.init_smoothing or model.units is Units.SEQUENCES else Mode())
    estimates = {name: np.asarray(values, float) for name, values in estimates.items()}
    estimates |= {name: values for name, values in model.estimates(problem.params(x)).items() if name in problem.fixed}
    return Start(x, outside=restriction_broken(model, estimates) is not None)


def _codes(problem: Problem, labels: Any) -> np.ndarray:
    """Labels as 0 to K - 1, in their sorted order. -1 stays, for a row that favours no component."""
    if isinstance(labels, np.ma.MaskedArray) and labels.mask.any():
        raise ValueError("The labels in init have a missing value. Use -1 for a row without a label.")
    data, labels = problem.data, np.asarray(labels)
    n_given = data.origin.n
    if labels.shape != (n_given,):
        raise ValueError(
            f"init must be a label for each of the {n_given} rows, a dict of estimates, a fit or the name of a kind "
            f"of start; got an array of shape {labels.shape}."
        )
    labels = data.gather(labels)
    try:
        names = np.unique(labels)
    except TypeError:
        raise ValueError("The labels in init are of mixed types, or some are missing.") from None
    if names.dtype.kind in "if":
        if np.isnan(names).any():
            raise ValueError("The labels in init have a missing value. Use -1 for a row without a label.")
        names = names[names != -1]
    if len(names) != problem.n_components:
        raise ValueError(
            f"init has {len(names)} distinct labels ({listed(names)}), but the model has {problem.n_components} "
            "components. Each component needs some rows, and -1 means no label."
        )
    codes = np.searchsorted(names, labels).astype(np.int32)
    return np.where(labels == -1, -1, codes) if names.dtype.kind in "if" else codes
