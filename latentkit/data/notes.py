"""What the reader of a file knows about a table, beyond its cells. It travels in the table's `attrs`."""

import functools
import json
from dataclasses import asdict, dataclass, field
from typing import Any

_KEY = "latentkit"


@dataclass(frozen=True)
class Notes:
    """What was learned in reading a file.

    Columns are keyed in lower case, since the commands may change the case of their names.
    """

    missing: list[str] = field(default_factory=list)  # the user's own markers for a missing value
    assumed: list[str] = field(default_factory=list)  # phrases about how the file is written
    faults: dict[str, list[str]] = field(default_factory=dict)  # the cell that kept a column as text, and what to do
    codes: dict[str, dict[str, float]] = field(default_factory=dict)  # the number behind each value label
    keep_order: bool = False  # whether the rows are in the order of the steps, whatever their dates say

    @staticmethod
    def of(table: Any) -> "Notes":
        return _decoded(getattr(table, "attrs", {}).get(_KEY, "{}"))

    def attach(self, table: Any) -> None:
        """Store the notes as JSON text, since pandas copies `attrs` at every step and writes them to Parquet files."""
        table.attrs = {} if self == Notes() else {_KEY: json.dumps(asdict(self))}


@functools.lru_cache(maxsize=16)
def _decoded(text: str) -> Notes:
    return Notes(**json.loads(text))
