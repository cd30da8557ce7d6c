"""Reading data for a model: coding its labels, finding its independent units and checking its values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.core.batch import Batch
from latentkit.core.composite import unsupported_cells
from latentkit.core.latent_model import with_classes
from latentkit.core.model import Model, model_name
from latentkit.core.module import supports
from latentkit.core.records import Units
from latentkit.data.conditions import as_conditions, columns_among, covariate_source, is_names, refuse_missing
from latentkit.data.dataset import Dataset
from latentkit.data.intake import Empty, Groups, as_dataset, as_groups, as_weights
from latentkit.data.labels import as_known
from latentkit.data.order import refuse_out_of_order
from latentkit.data.schema import Labels, Schema
from latentkit.data.tables import Source

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Columns = str | int | Sequence[str] | Sequence[int]  # by name or by position
Values = Any  # the name of a column, or an array or a series with an entry for each row


class DataKeywords(TypedDict, total=False):
    """The keywords that describe data, wherever it is passed."""

    columns: Columns | None
    covariates: Values
    extras: Mapping[str, Values] | None
    groups: Values
    lengths: Sequence[int] | np.ndarray | None
    labels: Values


class UpdateKeywords(DataKeywords, total=False):
    weights: Values


class WeightedKeywords(UpdateKeywords, total=False):
    survey_weights: Values


DATA_KEYWORDS = tuple(DataKeywords.__annotations__)


class Given(NamedTuple):
    """The keywords that describe data, as the user gave them."""

    groups: Any = None
    lengths: Any = None
    weights: Any = None
    covariates: Any = None
    extras: Mapping[str, Any] | None = None
    labels: Any = None

    def columns(self) -> list[Any]:
        """The values that may refer to columns of the data. Those columns are not modelled."""
        return [self.weights, self.groups, self.labels, *columns_among(self.covariates, self.extras)]

    def by_name(self) -> dict[str, Any]:
        return {**self._asdict(), **{f"extras[{name!r}]": values for name, values in (self.extras or {}).items()}}


def label_columns(model: Model, source: Source, known: Schema | None, extras: tuple[str, ...]) -> dict[int, Labels]:
    """The columns of labels. An alphabet that the model leaves open is the `known` one, if there is one."""
    schema = Schema.of(source.columns, source.shape[1])._replace(extras=extras)
    labels = {j: each for j, each in enumerate(model.inputs().expected(schema)) if isinstance(each, Labels)}
    if known is None or known.n_columns != schema.n_columns:
        return labels
    by_name = dict(zip(known.names or (), known.alphabets, strict=False))
    alphabets = [by_name.get(name) for name in schema.names] if schema.names and by_name else known.alphabets
    return {j: Labels(each.alphabet or alphabets[j]) for j, each in labels.items()}


def refuse_unread(models: Sequence[Model], covariates: Any, extras: Any) -> None:
    """Raise if covariates or extras are given that none of the models uses."""
    if covariates is None and extras is None:
        return
    each = [model.inputs() for model in models]
    if any(inputs.unknown for inputs in each) or not isinstance(extras, Mapping | None):
        return
    known = {name for inputs in each for name in inputs.extras}
    if covariates is not None and not any(inputs.covariates for inputs in each):
        raise ValueError(f"{models[0]!r} uses no covariates. Use a regression family, or a model with a gate.")
    if unused := set(extras or ()) - known:
        name = next(iter(unused))
        raise ValueError(f"{models[0]!r} does not use extras[{name!r}].{suggest(name, known)}")


def read(
    model: Model,
    source: Source,
    dtype: "DTypeLike",
    labels: Mapping[int, Labels],
    given: Given,
    lags: int = 0,
    known: Schema | None = None,
    empty: Empty | None = None,
) -> Dataset:
    """Read a source and its data keywords into a checked dataset for `model`.

    `labels` gives the columns of labels, and `known` is the schema of an earlier fit. By default, empty rows are kept
    only inside sequences.
    """
    ordered = model.units is Units.SEQUENCES or lags > 0
    units = as_groups(source, given.groups, given.lengths)
    if units is None and ordered:
        units = Groups(np.array(source.shape[:1]))
    if ordered and units is not None and source.columns is not None:
        refuse_out_of_order(source, units.of_rows())
    weights = None if given.weights is None else as_weights(source, given.weights, units)
    covariates = None
    if given.covariates is not None:
        known_names = None if known is None else known.covariates
        covariates = covariate_source(source, given.covariates, known_names, choose=False)
        if is_names(given.covariates) and (both := set(covariates.columns or ()) & set(source.columns or ())):
            raise ValueError(f"The column {next(iter(both))!r} is both modelled and a covariate.")
    conditions = as_conditions(source, covariates, given.extras)
    classes = None
    if given.labels is not None:
        if source.column_of(given.labels) in (source.columns or ()):
            raise ValueError(f"The column {source.column_of(given.labels)!r} is both modelled and the labels.")
        components, classes = as_known(source, given.labels, None if known is None else known.classes)
        conditions = conditions._replace(known=components)
    if empty is None:
        empty = Empty.INNER if ordered else Empty.NONE
    data = as_dataset(source, np.dtype(dtype), weights, units, labels, empty, conditions)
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
    """Raise for the first value or row that the prepared model does not allow.

    With no schema, the values are not checked against their columns' supports.
    """
    inputs = model.inputs()
    data.refuse_outside([] if schema is None else inputs.expected(schema))
    if data.incomplete and (cells := unsupported_cells(model, ~data.conditions.observed)).any():
        raise ValueError(
            f"The value in {data.place(*map(int, np.argwhere(cells)[0]))} is missing (NaN), and {model_name(model)} "
            "does not support missing cells there. Leave that row or that column out."
        )
    if (known := data.conditions.known) is not None:
        if (with_components := with_classes(model)) is None or not supports(model, "labels"):
            raise ValueError(f"{model_name(model)} does not support labels=. Mixtures, experts and HMMs do.")
        if known.max(initial=-1) >= (k := with_components.n_components):
            classes = data.schema.classes
            found = f"name {len(classes)} classes ({listed(classes)})" if classes else f"go up to {known.max()}"
            remedy = "" if classes else " Number the classes from 0, with -1 for unknown."
            raise ValueError(f"The labels {found}, but {model_name(model)} has the components 0 to {k - 1}.{remedy}")
    for rows, fault in inputs.invalid_rows(Batch.from_rows(data)):
        if rows.any():
            raise ValueError(f"The data's {data.place(int(rows.argmax()))} {fault}")
