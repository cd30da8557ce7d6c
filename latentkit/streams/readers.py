"""The pieces of files, of memory maps and of functions that yield batches."""

import copy
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latentkit._util.checks import known_keywords
from latentkit.data.buffers import mapped_slabs
from latentkit.data.files.folders import SUFFIXES
from latentkit.data.files.options import ReadOptions, as_texts
from latentkit.data.tables import Frame
from latentkit.streams.pieces import CELLS, Piece, naming, rows_in

if TYPE_CHECKING:
    from latentkit.data.files.reader import TableFile

PREVIEW = 1000  # the rows by which columns are chosen
LARGE = 2**29  # bytes; a larger file or memory map is streamed rather than loaded
BATCH_KEYS = ("data", "weights", "groups", "covariates", "extras", "labels")


@dataclass(frozen=True)
class Files:
    """A file, or a folder of files with the same columns, that is read a piece at a time."""

    path: Path
    options: dict[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None  # the columns that must be read; None for all
    spellings: tuple[str, ...] = ()  # names that the files may spell in another letter case
    assumed: dict[str, None] = field(default_factory=dict, compare=False)  # already logged, so not to be repeated

    def with_text(self, *columns: str | None) -> "Files":
        """The same files, with those columns also read as text, so that ids and labels agree between pieces."""
        text = [*as_texts(self.options.get("text")), *as_texts(columns)]
        return replace(self, options=self.options | {"text": text}) if text else self

    @property
    def large(self) -> bool:
        """Whether the commands stream it by default, rather than load it."""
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

    def preview(self) -> Frame:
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


def _as_table(data: np.ndarray | Frame) -> Frame:
    import pandas as pd

    return pd.DataFrame(data).rename(columns=str) if isinstance(data, np.ndarray) else data


def scan(path: str | os.PathLike[str], **options: Any) -> Files:
    """Name a file or a folder as data that is read anew in every pass, so that it need not fit in memory.

    A plain path given as the data is streamed in the same way. Use `scan` when the file needs options.

    Args:
        path: a Parquet, CSV, TSV or npy file, or a folder of such files with the same columns.

    Keyword Args:
        delimiter (str): the character between fields. By default it is detected.
        decimal (str): the decimal mark, "." or ",". By default it is detected.
        thousands (str): the mark between thousands. By default it is detected.
        missing (Sequence | str | float): markers for a missing value besides NA and the like. By default, none.
        encoding (str): such as "cp1252". By default it is detected.
        skip (int): the number of lines above the header. By default it is detected.
        footer (int): the number of lines to drop at the end. By default none is, and a row of totals is an error.
        header (bool): whether the first line names the columns. By default it does.
        header_rows (int): the number of rows in the header. By default, 1.
        quotes (bool): whether quotation marks enclose cells. By default they do.
        sheet (str): the sheet of a workbook. By default, the only one that is not empty.
        text (Sequence | str): the columns that stay as they were written. By default, none.
        keep_order (bool): take the rows as steps in the order given, whatever their dates say. By default, False.

    Returns:
        An object to pass as the data, for example to `fit`. Nothing is read until then. `read_table` says more about
        each keyword.

    Raises:
        FileNotFoundError: if `path` does not exist.
        TypeError: if a keyword is not one of those above.

    Example:
        >>> with open("visits.csv", "w") as file:
        ...     print("visits", 0, 1, 0, 2, -99, 1, 9, 12, 8, 11, sep="\\n", file=file)
        >>> fit = lk.fit(lk.Mixture(lk.Poisson(), 2), lk.scan("visits.csv", missing=-99))
        >>> sorted(fit.estimates["rates"].round().ravel().tolist())
        [1.0, 10.0]
    """
    if not Path(path).exists():
        hint = " Pass the folder itself." if "*" in str(path) else ""
        raise FileNotFoundError(f"There is no file {path}.{hint}")
    known_keywords(options, (option.name for option in fields(ReadOptions)))
    return Files(Path(path), options)


# `help` shows each option with its default, while a misspelt one still gets a suggestion from `known_keywords`.
scan.__signature__ = inspect.signature(scan).replace(  # pyright: ignore[reportFunctionMemberAccess]
    parameters=[
        inspect.signature(scan).parameters["path"],
        *(each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(ReadOptions).parameters.values()),
    ]
)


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
