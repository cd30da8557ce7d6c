"""Opening a text file, which may be compressed, and guessing its encoding."""

import bz2
import functools
import gzip
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import chardet

COMPRESSED: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# A table has little text to go by. With other alphabets to choose from, half of all Western files are guessed wrongly.
ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def opened(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    """Open a file, decompressing it if its suffix says so. In text mode, a UTF-8 byte-order mark is dropped."""
    encoding = "utf-8-sig" if re.fullmatch(r"(?i)utf[-_]?8", encoding or "") else encoding
    return COMPRESSED.get(path.suffix.lower(), open)(path, mode, encoding=encoding)


def encoding_of(path: Path) -> str:
    status = path.stat()
    return _encoding_of(path.resolve(), status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=4096)
def _encoding_of(path: Path, *_version: int) -> str:
    """Guess from the first block that is not plain ASCII. The answer is cached, since a stream asks in every pass."""
    with opened(path, "rb") as file:
        blocks = iter(lambda: file.read(2**17), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    return (chardet.detect(sample, include_encodings=ENCODINGS)["encoding"] or "utf-8").lower()
