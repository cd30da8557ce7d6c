"""A folder of files that together are one table."""

import re
from pathlib import Path
from urllib.parse import unquote

SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".gz", ".bz2", ".xz", ".npy")
# A table in these formats keeps files that are no longer part of it, and only its log tells which.
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def table_files(folder: Path) -> list[Path]:
    """The folder's data files, sorted by name. Names that begin with a dot or an underscore are metadata."""
    entries = sorted(folder.rglob("*"), key=_natural)
    above = [parent / name for parent in folder.resolve().parents for name in _LOGS]
    for log in [*entries, *above]:
        if log.name in _LOGS and log.is_dir():
            raise ValueError(
                f"{log.parent} is a {_LOGS[log.name]} table, whose folder may hold rows that were deleted or replaced. "
                "Load it with that format's own library, or export it as plain Parquet."
            )
    found = [path for path in entries if path.is_file() and not _hidden(path.relative_to(folder))]
    for path in found:
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"{path} is not a Parquet, CSV, TSV or npy file. Move it out of the folder.")
    if not found:
        raise ValueError(f"{folder} holds no files.")
    return found


def _hidden(path: Path) -> bool:
    return any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in path.parts)


def _natural(path: Path) -> list[int | str]:
    """A sort key under which part 2 comes before part 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def partitions(folder: Path, paths: list[Path]) -> list[dict[str, str | None]]:
    """For each file, the columns that Hive's folder names such as year=2020 give it. None is a missing value."""
    found: list[dict[str, str | None]] = []
    for path in paths:
        pairs = (part.split("=", 1) for part in path.relative_to(folder).parts[:-1] if "=" in part)
        found.append({unquote(name): None if value == _NO_VALUE else unquote(value) for name, value in pairs})
    names = dict.fromkeys(name for each in found for name in each)
    return [names | each for each in found]
