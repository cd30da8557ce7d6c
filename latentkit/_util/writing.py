"""Files that appear whole or not at all, and tables whose text stays text in a spreadsheet."""

import contextlib
import os
import re
import stat
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from latentkit._util.typesetting import printable

if TYPE_CHECKING:
    import pandas as pd

DRAFTS = ".latentkit-*.tmp"
# How a cell begins that a spreadsheet would evaluate. An apostrophe in front, which guards it, is removed on reading.
FORMULA = r"'*\s*[=+\-@]|'*[\t\r]"
# A signed number in any notation is only that: it has no operator, name or bracket.
_SIGNED = r" *[-+][$\u00a3\u00a5\u20ac]? ?[.,]?\d[\d.,' \u00a0\u202f]*(?:[eE][-+]?\d+)? ?[%$\u00a3\u00a5\u20ac]? *"
_NEEDS_GUARD = re.compile(rf"(?!{_SIGNED}\Z)(?:{FORMULA})")


def is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or a name for an open file, which can be written to but not replaced."""
    named = os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdout", "/dev/stderr", "/proc/"))
    return named or (path.exists() and not (path.is_file() or path.is_dir()))


@contextlib.contextmanager
def atomic(path: str | os.PathLike[str], durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole. If `durable`, that survives a power cut."""
    if is_special(Path(path)):
        # Start at the end, but allow seeking back, which the writer of an archive needs.
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags & ~os.O_APPEND)) as file:
            yield file
        return
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    draft = path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    mode = 0o600 if path.exists() else 0o666  # nobody else may open the draft of a private file
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Replace `target` by `source`, keeping the target's permissions and, if allowed, its group and owner."""
    if target.exists():
        old = target.stat()
        with contextlib.suppress(AttributeError, OSError):  # Windows has no chown
            os.chown(source, -1, old.st_gid)
            os.chown(source, old.st_uid, -1)
        source.chmod(stat.S_IMODE(old.st_mode))
    source.replace(target)


def write_csv(
    tables: "pd.DataFrame | Iterator[pd.DataFrame]", target: Path | IO[str], delimiter: str = ",", header: bool = True
) -> None:
    """One table, or several below one header. Text that looks like a formula gets an apostrophe in front."""
    with atomic(target) if isinstance(target, Path) else contextlib.nullcontext(target) as file:
        on_screen = file.isatty()
        for i, table in enumerate(tables if isinstance(tables, Iterator) else [tables]):
            table = _with_text(table, lambda text: f"'{text}" if _NEEDS_GUARD.match(text) else text)
            table = _with_text(table, printable) if on_screen else table
            table.to_csv(file, sep=delimiter, header=header and i == 0, index=False, lineterminator="\n")


def read_own_csv(path: Path, text: Collection[str] = ()) -> "pd.DataFrame":
    """The inverse of `write_csv`, to the bit, which pandas' own parser of floats does not promise."""
    import pandas as pd

    table: Any = pd.read_csv(path, dtype=object, keep_default_na=False, na_values=[""])
    for name in table.columns.difference(list(text)):
        with contextlib.suppress(ValueError):
            numbers = table[name].astype(float)
            whole = numbers.notna().any() and not table[name].str.contains("[.en]", na=False).any()
            table[name] = numbers.astype("Int64") if whole else numbers
    return _with_text(table, lambda cell: cell.removeprefix("'") if re.match(FORMULA, cell) else cell)


def _with_text(table: "pd.DataFrame", change: Callable[[str], str]) -> "pd.DataFrame":
    import pandas as pd

    def cell(value: Any) -> Any:
        return change(value) if isinstance(value, str) else value

    table = table.copy(deep=False)
    for name in [name for name, dtype in table.dtypes.items() if dtype.kind == "O"]:
        table[name] = pd.Series(list(map(cell, table[name])), table.index, object)
    return table.rename(columns=cell)
