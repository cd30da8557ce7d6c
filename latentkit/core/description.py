"""What follows for a whole model from the description of its estimates."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.core.batch import Batch
from latentkit.core.latent_model import LatentVariableModel, with_classes
from latentkit.core.model import Model
from latentkit.core.module import Node, title
from latentkit.core.parameters import COMPONENT, Estimates, Over, Param, Params, Role
from latentkit.data.schema import Alphabet, Labels, Schema


def described(model: Model, names: Iterable[str]) -> dict[str, Param]:
    """The description of each of these estimates. In a model of classes, one that has none goes by component."""
    declared, default = model.parameters(), Param((COMPONENT, ...)) if with_classes(model) else Param()
    return {name: declared.get(name, default) for name in names}


def runs_by_component(model: Model, param: Param, values: np.ndarray) -> bool:
    """Whether an estimate's first axis runs over the components of a model of classes."""
    classes, first = with_classes(model), param.positions(Over.COMPONENTS, values.ndim)[:1] == (0,)
    return classes is not None and first and len(values) == classes.n_components


def name_with_role(model: Model, *roles: Role) -> str | None:
    """The name of the estimate that has one of these roles for the whole model, and not only for a part of it."""
    for name, param in model.parameters().items():
        columns = param.find(Over.COLUMNS)
        if param.role in roles and not (param.find(Over.SUBCOMPONENTS) or (columns and columns.columns)):
            return name
    return None


def places_components(model: Model, names: Iterable[str]) -> bool:
    """Whether any of these estimates says where a component lies, as proportions and transitions do not."""
    mixing = (Role.PROPORTIONS, Role.TRANSITIONS)
    return any(param.role not in mixing for param in described(model, names).values())


def refuse_unknown_names(model: Model, estimates: Estimates) -> None:
    """A misspelt name would otherwise leave a parameter unconstrained."""
    if name := next((name for name in model.parameters() if name not in estimates), None):
        raise ValueError(
            f"{title(model)} describes {name!r}, which is not among its parameters.{suggest(name, estimates)} "
            f"They are {listed(estimates)}."
        )


def validated(model: Model, estimates: Mapping[str, Any], n_columns: int) -> dict[str, Any]:
    """The estimates, of which those that are described have the right shapes and meet their constraints."""
    n_components = model.n_components if isinstance(model, LatentVariableModel) else None
    sizes, found = {Over.COMPONENTS: n_components, Over.COLUMNS: n_columns}, dict(estimates)
    for name, param in (dict.fromkeys(estimates, Param()) | model.parameters()).items():
        if param.required or name in estimates:
            found[name] = param.read(estimates, name, sizes)
            param.constraint.check(name, found[name])
    return found


def restriction_broken(model: Model, estimates: Estimates) -> str | None:
    """Why valid estimates lie outside this particular model, if they do."""
    reasons = (param.restriction(estimates) for param in model.parameters().values() if param.restriction)
    return next(filter(None, reasons), None)


def n_columns_in(model: Model, estimates: Mapping[str, Any]) -> int | None:
    """The number of modelled columns, if the model or its estimates show it."""
    if (count := model.inputs().n_columns) is not None:
        return count
    for name, param in model.parameters().items():
        if param.required and param.find(Over.COLUMNS):
            return param.length(param.read(estimates, name, {}), Over.COLUMNS)
    return None


def n_covariates_in(model: Model, estimates: Mapping[str, Any]) -> int:
    """The number of covariates that the estimates show."""
    counts = [0]
    for name, param in model.parameters().items():
        if name in estimates and (axis := param.find(Over.INPUTS)):
            values = param.read(estimates, name, {})
            counts.append(param.length(values, Over.INPUTS) - 1 - axis.n_lags * param.length(values, Over.COLUMNS))
    return max(counts)


def alphabets_in(model: Model, estimates: Mapping[str, Any], schema: Schema) -> tuple[Alphabet | None, ...]:
    """For each column of labels, the alphabet that the model declares, or else 0, 1, ... as the estimates show."""
    expected = model.inputs().expected(schema)
    alphabets = [each.alphabet if isinstance(each, Labels) else None for each in expected]
    for name, param in model.parameters().items():
        if axis := param.find(Over.LEVELS):
            size = param.length(param.read(estimates, name, {}), Over.LEVELS) + axis.n_omitted
            for j in axis.columns or range(schema.n_columns):
                if isinstance(expected[j], Labels):
                    alphabets[j] = alphabets[j] or tuple(range(size))
    return tuple(alphabets)


def params_for(model: Model, estimates: Mapping[str, Any], schema: Schema, dtype: str) -> Params:
    """The parameters of a prepared model for these estimates, which are validated."""
    estimates, values = validated(model, estimates, schema.n_columns), np.arange(64, dtype=dtype)[:, None]
    extras = {name: values[:, 0] for name in schema.extras} or None
    covariates = values.repeat(schema.n_covariates, axis=1) if schema.n_covariates else None
    batch = Batch.of(
        values.repeat(schema.n_columns, axis=1), groups=np.zeros(64, np.int32), covariates=covariates, extras=extras
    )
    if classes := with_classes(model):
        return model.from_estimates(estimates, classes.neutral_params(batch, classes.n_components))
    with jax.enable_x64(True):
        return model.from_estimates(estimates, jax.eval_shape(lambda b: model.init(jax.random.key(0), b), batch))


def arguments_of(module: Node) -> dict[str, Any]:
    """The arguments that would build it again. Each is the attribute of that name, without any adapter."""
    names = inspect.signature(type(module)).parameters
    return {name: inspect.unwrap(getattr(module, name)) for name in names}
