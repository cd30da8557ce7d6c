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

    The delimiter, the lines to `skip` above the header and whether there is a `header` are detected unless given.
    `decimal` is "." or ",", and `encoding` is "utf-8", "utf-16" or "latin-1".
    """
    import duckdb

    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    options: dict[str, Any] = {
        "delimiter": delimiter,
        "decimal": one_of("decimal", decimal, [".", ","]),
        "encoding": one_of("encoding", encoding, ["utf-8", "utf-16", "latin-1"]),
        "skiprows": None if skip is None else whole_number("skip", skip, 0),
        "header": header,
    }
    options = {name: value for name, value in options.items() if value is not None}
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            table = connection.read_csv(
                glob.escape(str(path.resolve())),
                na_values=MISSING,
                sample_size=-1,
                hive_partitioning=False,
                auto_type_candidates=["DOUBLE", "VARCHAR"],
                **options,
            ).df()
    except duckdb.Error as error:
        cause = " ".join(re.split(r"Possible (?:fixes|Solution)|The search space", str(error))[0].split())
        raise ValueError(
            f"Cannot read {path} as a table: {cause[:400]} Check that every line has the same number of fields, and "
            "set the encoding, the delimiter or the lines to skip."
        ) from None
    if table.empty:
        raise ValueError(f"{path} has no rows.")
    return table


def default_columns(table: "pd.DataFrame") -> tuple[list[str], dict[str, str]]:
    """The columns to model when none are named, and why each other one is left out.

    A column that is mostly numbers is kept even if some cells are not, so that those cells are reported.
    """
    left_out = {}
    for name, column in table.items():
        values = column.dropna()
        numeric = values.dtype.kind == "f"
        if values.empty:
            left_out[str(name)] = "empty"
        elif _LIKE_AN_ID.fullmatch(str(name)):
            left_out[str(name)] = "an id"
        elif numeric and len(values) > 2 and values.iloc[0] in (0, 1) and (np.diff(values) == 1).all():
            left_out[str(name)] = "a row counter"
        elif not numeric and values.str.fullmatch(_LIKE_A_NUMBER).mean() < 0.5:
            left_out[str(name)] = "text"
    return [name for name in table.columns if name not in left_out], left_out
