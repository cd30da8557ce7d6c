"""The pieces of files, of memory maps and of functions that yield batches."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latentkit.checks import known_keywords
from latentkit.data.buffers import mapped_slabs
from latentkit.data.files.folders import SUFFIXES
from latentkit.data.files.options import ReadOptions, as_texts
from latentkit.streams.pieces import CELLS, Piece, naming, rows_in

if TYPE_CHECKING:
    from latentkit.data.files.reader import TableFile

PREVIEW = 1000  # rows
LARGE = 2**29  # bytes
BATCH_KEYS = ("data", "weights", "groups", "covariates", "extras", "labels")


@dataclass(frozen=True)
class Files:
    """A file, or a folder of files with the same columns, that is read a piece at a time."""

    path: Path
    options: dict[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None  # all that are needed
    spellings: tuple[str, ...] = ()  # names that may stand in the files in another case
    assumed: dict[str, None] = field(default_factory=dict, compare=False)  # what has been said, so as to say it once

    def with_text(self, *columns: str | None) -> "Files":
        """With those columns read as text too, so that their ids and labels are the same in every piece."""
        text = [*as_texts(self.options.get("text")), *as_texts(columns)]
        return replace(self, options=self.options | {"text": text}) if text else self

    @property
    def large(self) -> bool:
        """Whether the commands stream it unasked."""
        return self.path.is_dir() or (self.path.suffix.lower() in SUFFIXES and self.path.stat().st_size > LARGE)

    def __call__(self) -> Iterator[Piece]:
        return itertools.chain.from_iterable(map(self._pieces, self._files()))

    def _files(self) -> list["TableFile"]:
        from latentkit.data.files.reader import table_files

        return table_files(self.path, ReadOptions(**self.options))

    def _pieces(self, file: "TableFile") -> Iterator[Piece]:
        from latentkit.data.columns import respelled
        from latentkit.data.files.reader import announce

        name = str(file.path)
        if (
            file.kind == ".npy"
            and file.options == ReadOptions()
            and not (self.spellings or self.columns or file.constants)
        ):
            with naming(name):
                array = np.load(file.path, mmap_mode="r")
            if array.dtype.names is None:
                yield from of_array(array, name)
                return
        first = 1
        for table in file.tables(CELLS, self.columns):
            announce(self.path, [phrase for phrase in file.notation.assumed if phrase not in self.assumed])
            self.assumed.update(dict.fromkeys(file.notation.assumed))
            yield Piece(name, respelled(table, self.spellings).reset_index(drop=True), {}, first)
            first += len(table)

    def preview(self) -> Any:
        """A table by which to choose columns: the first rows, and later values for any column that has none there."""
        import pandas as pd

        head, later = pd.DataFrame(), {}
        for file in self._files():
            for table in (_as_table(piece.data) for piece in self._pieces(file) if len(piece.data)):
                if len(head) < PREVIEW:
                    head = pd.concat([head, table], ignore_index=True) if len(head) else table
                unseen = [
                    name for name in table if name not in later and (name not in head or head[name].dropna().empty)
                ]
                present = {name: table[name].dropna().reset_index(drop=True) for name in unseen}
                later |= {name: values for name, values in present.items() if len(values)}
                if len(head) >= PREVIEW and all(name in later for name in unseen):
                    break
        if head.empty:
            raise ValueError(f"{self.path} has no rows.")
        return head.assign(**later)


def _as_table(data: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(data).rename(columns=str) if isinstance(data, np.ndarray) else data


def scan(path: str | os.PathLike[str], **options: Any) -> Files:
    """A file or a folder as data that is read anew in every pass, with the options of `read_table`."""
    if not Path(path).exists():
        raise FileNotFoundError(f"There is no file {path}." + " Pass the folder itself." * ("*" in str(path)))
    known_keywords(options, (option.name for option in fields(ReadOptions)))
    return Files(Path(path), options)


def of_array(array: np.ndarray, name: str) -> Iterator[Piece]:
    if array.ndim not in (1, 2):
        raise ValueError(f"The data in {name} must be rows by columns, or one column; got shape {array.shape}.")
    step = rows_in(array[:1].size)
    for start, rows in mapped_slabs(array, step):
        yield Piece(name, rows, {}, start)


def of_function(function: Callable[[], Any]) -> Iterator[Piece]:
    for number, batch in enumerate(function()):
        given = dict(batch) if isinstance(batch, dict) else {"data": batch}
        known_keywords(given, BATCH_KEYS)
        if not hasattr(given.get("data"), "shape"):
            raise ValueError(
                f"Batch {number} must be an array, a table, or a dict with one as 'data'; got a {type(batch).__name__}."
            )
        # The function may fill the same array again while this batch is still in use.
        given = copy.deepcopy(given)
        yield Piece(f"batch {number}", given.pop("data"), given)
