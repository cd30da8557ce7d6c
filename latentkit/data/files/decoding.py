"""A file of text, perhaps compressed, in whatever encoding."""

import bz2
import functools
import gzip
import lzma
import re
from pathlib import Path
from typing import IO, Any

COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# A table has little text to go by, and with more to choose from the guesses for Western European files get worse.
LIKELY = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "cp932", "gb18030"]


def opened(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    """Text comes without any byte-order mark."""
    encoding = "utf-8-sig" if re.fullmatch(r"(?i)utf[-_]?8", encoding or "") else encoding
    return COMPRESSED.get(path.suffix.lower(), open)(path, mode, encoding=encoding)


def encoding_of(path: Path) -> str:
    status = path.stat()
    return _encoding_of(path.resolve(), status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=4096)
def _encoding_of(path: Path, *_version: int) -> str:
    """Judged by the first stretch that is not ASCII. The answer is kept, since a stream asks again in every pass."""
    with opened(path, "rb") as file:
        while (block := file.read(2**18)) and block.isascii() and b"\0" not in block:
            pass
        block += b"" if b"\0" in block else file.readline(2**18)
    if b"\0" not in block:
        lines = b"\n".join(line for line in block.splitlines() if not line.isascii())
        if lines.decode(errors="replace").encode() == lines:
            return "utf-8"
        # The detector expects prose, and is misled by numbers and by words that recur in every row.
        block = b" ".join(dict.fromkeys(re.findall(rb"[^\d\s.,;]+", lines)))
    import chardet

    return (chardet.detect(block, include_encodings=LIKELY)["encoding"] or "utf-8").lower()
