"""Files whose columns have types: Parquet, npy and pictures."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentkit.data.buffers import mapped_slabs
from latentkit.data.tables import Frame

PARQUET, PICTURES = (".parquet", ".pq"), (".jpg", ".jpeg", ".png")


@contextlib.contextmanager
def opening(path: Path) -> Iterator[None]:
    """Report a damaged file as a `ValueError`, whichever kind of error the library that reads it raises."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"Cannot read {path} as a {path.suffix} file: {error}") from None


def parquet(path: Path, cells: int | None, columns: Sequence[str] | None, exact: bool) -> Iterator[Frame]:
    """Yield the file as one table, or as tables of about `cells` cells.

    With `exact`, a column of integers that has missing values is not converted to floats.
    """
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    def pandas_dtype(kind: Any) -> Any:
        return pd.ArrowDtype(kind) if exact and pa.types.is_integer(kind) else None

    with opening(path), ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        wanted = None if columns is None else {name.casefold() for name in columns}
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        names = [name for name in names if wanted is None or name.strip().casefold() in wanted] or names
        rows = max(256, cells // len(names)) if cells else None
        batches = file.iter_batches(rows, columns=names, use_threads=False) if rows else [file.read(names)]
        for batch in batches:
            yield batch.to_pandas(
                ignore_metadata=True, split_blocks=True, use_threads=not rows, types_mapper=pandas_dtype
            )


def array(path: Path, cells: int | None) -> Iterator[Frame]:
    with opening(path):
        mapped = np.lib.format.open_memmap(path, "r")
        step = cells // max(mapped[:1].size, 1) if cells else len(mapped)
        for _, rows in mapped_slabs(mapped, max(1, step)):
            yield pd.DataFrame(rows.astype(rows.dtype.newbyteorder("=")))


def pixels(path: Path) -> Frame:
    """A table with one row per pixel, line by line. A grey pixel has the same value in all three columns."""
    from PIL import Image

    with opening(path), Image.open(path) as image:
        if image.mode.startswith(("I", "F")):  # grey with 16 bits or more, which Pillow's conversion would cut at 255
            values = np.asarray(image).astype(float if image.mode == "F" else int).reshape(-1, 1).repeat(3, axis=1)
        elif any(";16" in str(tile.args) for tile in image.tile):
            raise ValueError("it has several 16-bit channels, of which Pillow keeps 8 bits. Save its pixels as .npy.")
        else:
            values = np.asarray(image.convert("RGB"), int).reshape(-1, 3)
    return pd.DataFrame(values, columns=["red", "green", "blue"])
