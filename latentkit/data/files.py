"""Delimited text files, read by DuckDB, and the choice of their columns."""

import glob
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latentkit.checks import one_of, whole_number

if TYPE_CHECKING:
    import pandas as pd

MISSING = ["", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "None", "#N/A"]
_UNEVEN = "Check that every line has the same number of fields, or give the delimiter or the lines to skip."
_LIKE_A_NUMBER = r"\W{0,3}\d+(?:[^\w:/-]\d+)*(?:[eE][-+]?\d+)?\W{0,3}"  # such as 1,5 or $1 200 or 12%; not dates
_LIKE_AN_ID = re.compile(r"(?:.*[\W_])?(?:id|index|row|rownames)|unnamed.*", re.IGNORECASE)


def read_table(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
    skip: int | None = None,
    header: bool | None = None,
) -> "pd.DataFrame":
    """Read a CSV or TSV file into a pandas table.

    The delimiter and the lines to `skip` above the header are detected unless given. A file whose first line is
    numbers needs `header` to say whether those are names.
    `decimal` is "." or ",", and `encoding` is "utf-8", "utf-16" or "latin-1".
    """
    import duckdb

    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    options: dict[str, Any] = {
        "delim": delimiter,
        "decimal_separator": one_of("decimal", decimal, [".", ","]),
        "encoding": one_of("encoding", encoding, ["utf-8", "utf-16", "latin-1"]),
        # Without a header to stop at, the reader would skip any lines that have fewer fields than later ones.
        "skip": whole_number("skip", skip or 0, 0) if skip is not None or header is False else None,
        "header": header,
        "nullstr": MISSING,
        "comment": "",
        "sample_size": -1,
        "hive_partitioning": False,
        "auto_type_candidates": ["DOUBLE", "VARCHAR"],
    }
    options = {name: value for name, value in options.items() if value is not None}
    query = f"FROM read_csv($path, {', '.join(f'{name} = ${name}' for name in options)})"
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            table = connection.execute(query, {"path": glob.escape(str(path.resolve())), **options}).df()
    except duckdb.Error as error:
        cause = " ".join(re.split(r"Possible (?:fixes|Solution)|The search space|LINE 1", str(error))[0].split())
        raise ValueError(f"Cannot read {path}: {cause[:400]} {_UNEVEN} Or the encoding is not {encoding}.") from None
    if table.empty:
        raise ValueError(f"{path} has no rows.")
    if header is None and _unnamed(table).all():
        raise ValueError(
            f"{path} does not begin with a line of column names. Say whether it has a header: --header or --no-header, "
            f"or header= in Python. If it has one, then: {_UNEVEN}"
        )
    if table.shape[1] == 1 and delimiter is None and re.search("[,;\t]", table.columns[0]):
        raise ValueError(f"{path} does not split into columns. {_UNEVEN}")
    return table


def _unnamed(table: "pd.DataFrame") -> np.ndarray:
    """Which columns have the name that DuckDB gives when the file has none."""
    return np.array([re.fullmatch(f"column0*{i}", name) is not None for i, name in enumerate(table.columns)])


def default_columns(table: "pd.DataFrame") -> tuple[list[str], dict[str, str]]:
    """The columns to model when none are named, and why each other one is left out.

    A column that is mostly numbers is kept even if some cells are not, so that those cells are reported.
    """
    left_out, unnamed = {}, _unnamed(table)
    row_names = table.columns[0] if unnamed[0] and not unnamed.all() else None  # as pandas and R write them
    for name, column in table.items():
        values = column.dropna()
        numeric = values.dtype.kind == "f"
        if values.empty:
            left_out[str(name)] = "empty"
        elif name == row_names or _LIKE_AN_ID.fullmatch(str(name)):
            left_out[str(name)] = "an id"
        elif numeric and len(values) > 2 and values.iloc[0] in (0, 1) and (np.diff(values) == 1).all():
            left_out[str(name)] = "a row counter"
        elif not numeric and values.str.fullmatch(_LIKE_A_NUMBER).mean() < 0.5:
            left_out[str(name)] = "text"
    return [name for name in table.columns if name not in left_out], left_out
