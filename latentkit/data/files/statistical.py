"""The files of Stata, SPSS and SAS. Their codes for missing values become NaN, and their value labels are kept."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from latentkit.data.files.binary import opening
from latentkit.data.tables import Frame

_READERS = {".sav": "read_sav", ".zsav": "read_sav", ".por": "read_por", ".sas7bdat": "read_sas7bdat"}
_READERS[".xpt"] = "read_xport"
STATISTICAL = (".dta", *_READERS)
ValueLabels = Mapping[Any, str]  # of one column, by code


def read(path: Path, encoding: str | None) -> tuple[Frame, dict[str, ValueLabels]]:
    """The table of codes, and the value labels of its columns."""
    kind = path.suffix.lower()
    if kind != ".dta" and importlib.util.find_spec("pyreadstat") is None:
        raise ValueError(f'Reading {path} needs pyreadstat. Install this project with pip install ".[spss-sas]".')
    with opening(path):
        return _stata(path) if kind == ".dta" else _spss_or_sas(path, encoding)


def _stata(path: Path) -> tuple[Frame, dict[str, ValueLabels]]:
    reader: Any = pd.read_stata(path, iterator=True)
    with reader:
        table, sets = reader.read(convert_categoricals=False), reader.value_labels()
        # pandas has no public way to tell which set of labels a column uses, short of converting them all.
        return table, {name: sets[own] for name, own in zip(table, reader._lbllist, strict=True) if own in sets}


def _spss_or_sas(path: Path, encoding: str | None) -> tuple[Frame, dict[str, ValueLabels]]:
    import pyreadstat

    keywords: dict[str, Any] = {"encoding": encoding} if encoding else {}
    table, about = getattr(pyreadstat, _READERS[path.suffix.lower()])(str(path), **keywords)
    sets = about.value_labels
    # SAS keeps the labels in a catalogue beside the table.
    catalogues = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")]
    if path.suffix.lower() == ".sas7bdat" and (catalogue := next(filter(Path.is_file, catalogues), None)):
        sets = pyreadstat.read_sas7bcat(str(catalogue), **keywords)[1].value_labels
    return table, {name: sets[own] for name, own in about.variable_to_label.items() if own in sets}


def labelled(column: Frame, labels: ValueLabels, missing: list[str]) -> tuple[Frame, dict[str, float] | None]:
    """The column as labels, with the number behind each, if every value has a label of its own; else as it is.

    A value whose label is listed in `missing` becomes missing.
    """
    column = column.mask(column.isin([code for code, label in labels.items() if label.strip() in missing]))
    codes = sorted(column.dropna().unique().tolist())
    names = [labels.get(code, "").strip() for code in codes]
    if not (codes and all(names) and len(set(names)) == len(names)):
        return column, None
    converted = pd.Categorical(column, codes, ordered=True).rename_categories(names)
    return converted, dict(zip(names, codes, strict=True)) if column.dtype.kind in "iuf" else {}
