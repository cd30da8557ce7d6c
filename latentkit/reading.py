"""Data read as a model needs it: its labels coded, its units found and its values checked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from latentkit.checks import listed, suggest
from latentkit.data.conditions import as_conditions, columns_among, covariate_source, is_names, refuse_missing
from latentkit.data.dataset import Dataset
from latentkit.data.intake import Empty, Groups, as_dataset, as_groups, as_weights
from latentkit.data.labels import as_known
from latentkit.data.order import refuse_out_of_order
from latentkit.data.schema import Labels, Schema
from latentkit.data.tables import Source
from latentkit.engine.batch import Batch
from latentkit.engine.contract import Discrete, Model, Units
from latentkit.report import model_name


class Given(NamedTuple):
    """The keywords that describe data, as the user gave them."""

    groups: Any = None
    lengths: Any = None
    weights: Any = None
    covariates: Any = None
    extras: Mapping[str, Any] | None = None
    labels: Any = None

    def columns(self) -> list[Any]:
        """What may stand for columns of the data, which are then not modelled."""
        return [self.weights, self.groups, self.labels, *columns_among(self.covariates, self.extras)]

    def by_name(self) -> dict[str, Any]:
        return {**self._asdict(), **{f"extras[{name!r}]": values for name, values in (self.extras or {}).items()}}


def label_columns(model: Model, source: Source, known: Schema | None, extras: tuple[str, ...]) -> dict[int, Labels]:
    """The columns of labels. An alphabet that the model leaves open is the `known` one, if there is one."""
    schema = Schema.of(source.columns, source.shape[1])._replace(extras=extras)
    labels = {j: each for j, each in enumerate(model.expects(schema)) if isinstance(each, Labels)}
    if known is None or known.n_columns != schema.n_columns:
        return labels
    by_name = dict(zip(known.names or (), known.alphabets, strict=False))
    alphabets = [by_name.get(name) for name in schema.names] if schema.names and by_name else known.alphabets
    return {j: Labels(each.alphabet or alphabets[j]) for j, each in labels.items()}


def refuse_unread(models: Sequence[Model], covariates: Any, extras: Any) -> None:
    """Raise for what is given and that no model would use."""
    each = [model.reads() for model in models]
    if None in each or not isinstance(extras, Mapping | None):
        return
    known = {name for names in each for name in names or ()}
    if covariates is not None and "covariates" not in known:
        raise ValueError(f"{models[0]!r} uses no covariates. Use a regression family, or a model with a gate.")
    for name in set(extras or ()) - known:
        raise ValueError(f"{models[0]!r} does not use extras[{name!r}].{suggest(name, known - {'covariates'})}")


def read(
    model: Model,
    source: Source,
    dtype: Any,
    labels: Mapping[int, Labels],
    given: Given,
    lags: int = 0,
    known: Schema | None = None,
    empty: Empty | None = None,
) -> Dataset:
    """`known` is the schema of an earlier fit. By default, empty rows stay only inside sequences."""
    ordered, units = model.units is Units.SEQUENCES or lags > 0, as_groups(source, given.groups, given.lengths)
    if units is None and ordered:
        units = Groups(np.array(source.shape[:1]))
    if ordered and units is not None and source.columns is not None:
        refuse_out_of_order(source, units.of_rows())
    weights = None if given.weights is None else as_weights(source, given.weights, units)
    covariates = (
        None
        if given.covariates is None
        else covariate_source(source, given.covariates, known and known.covariates, choose=False)
    )
    if covariates is not None and is_names(given.covariates):
        for name in set(covariates.columns or ()) & set(source.columns or ()):
            raise ValueError(f"The column {name!r} is both modelled and a covariate.")
    conditions = as_conditions(source, covariates, given.extras)
    classes = None
    if given.labels is not None:
        if source.column_of(given.labels) in (source.columns or ()):
            raise ValueError(f"The column {source.column_of(given.labels)!r} is both modelled and the labels.")
        components, classes = as_known(source, given.labels, known and known.classes)
        conditions = conditions._replace(known=components)
    data = as_dataset(
        source, np.dtype(dtype), weights, units, labels, empty or (Empty.INNER if ordered else Empty.NONE), conditions
    )
    schema = data.schema._replace(extras=tuple(conditions.extras or ()), classes=classes)
    if covariates is not None:
        schema = schema._replace(covariates=covariates.columns, n_covariates=covariates.shape[1])
    origin = data.origin._replace(extras=tuple(map(source.column_of, (given.extras or {}).values())))
    origin = origin._replace(weights=None if given.weights is None else source.column_of(given.weights))
    data = replace(data, schema=schema, origin=origin)
    data = data.lagged(lags) if lags else data
    refuse_missing(data.conditions, schema.covariates, data.place)
    return data


def refuse_unsuitable(model: Model, data: Dataset, schema: Schema | None) -> None:
    """Raise for the first value, or row, that the bound model does not allow. With no schema, only rows."""
    data.refuse_outside([] if schema is None else model.expects(schema))
    if data.incomplete and (cells := model.unreadable(~data.conditions.observed)).any():
        raise ValueError(
            f"The value in {data.place(*map(int, np.argwhere(cells)[0]))} is missing (NaN), and {model_name(model)} "
            "does not support missing cells there. Leave that row or that column out."
        )
    if (known := data.conditions.known) is not None:
        if not (isinstance(model, Discrete) and model.offers("allowed_joint", "e_step")):
            raise ValueError(f"{model_name(model)} does not support labels=. Mixtures, experts and HMMs do.")
        if known.max(initial=-1) >= model.n_components:
            classes = data.schema.classes
            found = f"name {len(classes)} classes ({listed(classes)})" if classes else f"go up to {known.max()}"
            raise ValueError(
                f"The labels {found}, but {model_name(model)} has the components 0 to {model.n_components - 1}."
                + " Number the classes from 0, with -1 for unknown." * (not classes)
            )
    for rows, fault in model.invalid_rows(Batch.from_rows(data)):
        if rows.any():
            raise ValueError(f"The data's {data.place(int(rows.argmax()))} {fault}")
