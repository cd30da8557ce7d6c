"""Data read as a model needs it: its labels coded, its units found and its values checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit.data.dataset import Dataset
from latentkit.data.intake import Groups, as_dataset, as_groups, as_weights
from latentkit.data.schema import Labels, Schema
from latentkit.data.tables import Source
from latentkit.engine.contract import Model, Units


def label_columns(model: Model, source: Source, known: Schema | None = None) -> dict[int, Labels]:
    """The columns of labels. An alphabet that the model leaves open is the `known` one, if there is one."""
    schema = Schema.of(source.columns, source.shape[1])
    labels = {j: each for j, each in enumerate(model.expects(schema)) if isinstance(each, Labels)}
    if known is None or known.n_columns != schema.n_columns:
        return labels
    by_name = dict(zip(known.names or (), known.alphabets, strict=False))
    alphabets = [by_name.get(name) for name in schema.names] if schema.names and by_name else known.alphabets
    return {j: Labels(each.alphabet or alphabets[j]) for j, each in labels.items()}


def read(
    model: Model,
    source: Source,
    dtype: Any,
    labels: Mapping[int, Labels],
    groups: Any = None,
    lengths: Any = None,
    weights: Any = None,
) -> Dataset:
    sequences, units = model.units is Units.SEQUENCES, as_groups(source, groups, lengths)
    if units is None and sequences:
        units = Groups(np.array(source.shape[:1]))
    weights = None if weights is None else as_weights(source, weights, units)
    return as_dataset(source, np.dtype(dtype), weights, units, labels, ordered=sequences)
