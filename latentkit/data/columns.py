"""Which columns of a file to model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from latentkit.data import identifiers
from latentkit.data.notes import Notes
from latentkit.data.schema import Labels, Schema
from latentkit.data.tables import Frame, is_nested

# Such as 1,5 or $1 200 or 12% or 39.1 mm; not dates.
_LIKE_A_NUMBER = r"\W{0,3}\d+(?:[,.'\s]\d{3})*(?:[,.]\d+)?(?:[eE][-+]?\d+)?(?:\W{0,3}|\s?[^\d\s]{1,4})"
# Columns that are left out for these reasons are used after all, if the table has nothing better.
TRUE_OR_FALSE, CODED, RISING = "True or False", "labelled codes", "rises in every row, as an id or a clock does"


class ColumnKind(Enum):
    """The kind of values that the models need in their columns."""

    MEASUREMENTS = auto()
    COUNTS = auto()  # or binary values
    LABELS = auto()
    COVARIATES = auto()

    @classmethod
    def by(cls, models: Sequence[Any]) -> "ColumnKind":
        if models and all(map(_reads_labels, models)):
            return cls.LABELS
        return cls.COUNTS if models and all(model.measure == "discrete" for model in models) else cls.MEASUREMENTS


def _reads_labels(model: Any) -> bool:
    try:
        inputs = model.inputs()
        return not inputs.conditional and isinstance(inputs.expected(Schema.of(None, 1))[0], Labels)
    except ValueError:  # it names columns of its own
        return False


def choose_columns(
    table: Frame, named: Sequence[str] | None, roles: Mapping[Any, str], wanted: ColumnKind, file: Any
) -> tuple[list[str], dict[str, str]]:
    """Return the columns to model, and the reason why each other one is left out.

    `named` are the columns that the user asked for. `roles` maps those with another use, such as groups, to that use.
    """
    if named:
        used, left_out = list(named), {}
    else:
        groups = next((table[name] for name, role in roles.items() if role == "groups" and name in table), None)
        used, left_out = _default_columns(table, [name for name in table if name not in roles], groups, wanted)
    if not used and file is not None:
        raise ValueError(
            f"{file} has no column of numbers to model; it has {', '.join(map(repr, table.columns))}. Name the "
            "columns, or for labels use the categorical family. If that is not how it should split, give the "
            "delimiter or the lines to skip."
        )
    return used, {name: roles.get(name) or left_out.get(name, "not named") for name in table if name not in used}


def _default_columns(
    table: Frame, names: Sequence[str], groups: Frame, wanted: ColumnKind
) -> tuple[list[str], dict[str, str]]:
    codes = None if groups is None else groups.factorize()[0]
    coded = Notes.of(table).codes
    reasons = {name: _why_not(str(name), table[name], codes, wanted, name.casefold() in coded) for name in names}
    for acceptable in ([None], [TRUE_OR_FALSE, CODED], [RISING]):
        if used := [name for name in names if reasons[name] in acceptable]:
            break
    return used, {name: reason for name, reason in reasons.items() if reason}


def _why_not(name: str, column: Frame, groups: np.ndarray | None, wanted: ColumnKind, coded: bool) -> str | None:
    """The reason to leave a column out, if there is one.

    A column that is mostly numbers is kept even if some cells are not, so that those cells are reported.
    """
    values = column.dropna()
    if values.empty:
        return "empty"
    if is_nested(values):
        return "lists"
    if values.dtype.kind in "fiu":
        numbers = values.to_numpy()
        groups = None if groups is None else groups[column.notna().to_numpy()]
        if np.isfinite(numbers).all() and (reason := _why_not_numbers(name, numbers, groups, wanted)):
            return reason
    elif identifiers.named_like_an_id(name):
        return "an id"
    if wanted is ColumnKind.LABELS:
        return "a different value in nearly every row" if values.nunique() > max(10, 0.9 * len(values)) else None
    if values.dtype.kind == "b":
        return TRUE_OR_FALSE if wanted is ColumnKind.MEASUREMENTS else None
    if coded:
        return CODED
    return None if values.dtype.kind in "fiu" or _mostly_numbers(values) else "text"


def _why_not_numbers(name: str, values: np.ndarray, groups: np.ndarray | None, wanted: ColumnKind) -> str | None:
    def holds(test: Callable[..., bool]) -> bool:
        return test(values) or (groups is not None and test(values, groups))

    if identifiers.is_id_by_name(name, values):
        return "an id"
    # The labels of a table of frequencies, and the covariates of a designed study, cycle as a panel's counters do.
    if holds(identifiers.counts_rows) or (wanted is ColumnKind.MEASUREMENTS and identifiers.counts_panel(values)):
        return "a row counter"
    if identifiers.is_date(values) and identifiers.is_whole(values):
        return "a clock"
    # An evenly spaced covariate, such as a dose, is usual in a designed study.
    even = holds(identifiers.is_evenly_spaced)
    if even and wanted is ColumnKind.COVARIATES:
        return None
    if even or holds(identifiers.rises_in_every_row) or identifiers.is_date(values):
        return RISING
    return "an id" if identifiers.is_shuffled_id(values) else None


def _mostly_numbers(values: Frame) -> bool:
    """Whether most cells, or most distinct values, look like numbers.

    Distinct values count too, since one marker such as "n.d." may fill most of a column.
    """
    counts = values.astype(str).value_counts()
    like = counts.index.str.fullmatch(_LIKE_A_NUMBER)
    return bool(counts[like].sum() >= counts.sum() / 2 or like.sum() > 2 * (~like).sum())


def respelled(table: Frame, wanted: Iterable[Any]) -> Frame:
    """Rename each column that differs from a wanted name only in letter case, unless that is ambiguous."""
    names = {}
    wanted = {name for name in wanted if isinstance(name, str)}
    for name in wanted - set(table.columns):
        like = [each for each in table.columns if each.casefold() == name.casefold()]
        if len(like) == 1 and like[0] not in wanted:
            names[like[0]] = name
    return table.rename(columns=names) if names else table
