"""A run's folder, and which files in it belong to the run. Nothing else there is ever replaced or removed."""

import contextlib
import json
import os
import re
import threading
import tomllib
import uuid
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from latentkit._util.writing import DRAFTS, atomic, move
from latentkit.experiment import manifest
from latentkit.experiment.manifest import CONFIG, MANIFEST, Manifest
from latentkit.experiment.registry import digest

RESULTS, HISTORIES, TIMINGS, REPORT = "results.csv", "histories.csv", "timings.csv", "report.html"
MODEL, PREDICTIONS = "model.npz", "predictions.csv"  # written only by `latentkit fit`
FITS, WORK = "fits", ".work"
JOURNAL = f"{WORK}/files.journal"
_FIXED_NAMES = (CONFIG, RESULTS, HISTORIES, TIMINGS, REPORT, PREDICTIONS, MODEL)
_FIT_NAME = re.compile(rf"{FITS}/(\d{{5}})\.np[yz]")
_WORK_NAME = re.compile(r"\d+-(quick|full)\.npz|\d+-(True|False)\.checkpoint|(trial|cv)-\d+\.json|files\.journal")
_COPYING_SECONDS = 2  # copying a folder may change the order of modification times that are this close


def fit_name(number: int, suffix: str = ".npz") -> str:
    return f"{FITS}/{number:05}{suffix}"


def fit_names(folder: Path, count: int) -> list[str]:
    """The names of the existing files that are named like one of the first `count` fits."""
    found = (_FIT_NAME.fullmatch(f"{FITS}/{path.name}") for path in sorted((folder / FITS).glob("*")))
    return [match[0] for match in found if match and int(match[1]) < count]


def work_files(folder: Path) -> list[Path]:
    """The existing files that are named like the temporary files of an unfinished run."""
    return [path for path in (folder / WORK).glob("*") if _WORK_NAME.fullmatch(path.name)]


def refuse_taken(targets: Iterable[Path], own: Iterable[Path] = ()) -> None:
    """Raise an error if one of `targets` exists and is not among the run's `own` files."""
    for path in sorted(set(targets) - set(own)):
        if os.path.lexists(path):
            raise ValueError(
                f"{path} exists, and no run wrote it as it is now, so it is not replaced. "
                "Move it, or choose another --out."
            )


class RunFolder:
    """A run's folder, with the hash of each file that the run wrote.

    The manifest lists the hashes, but rewriting it after each of many fits would be slow. So a file is entered in a
    journal just before it appears, and the journal is merged into the manifest when the run ends.
    """

    def __init__(self, path: Path, record: Manifest) -> None:
        self.path = path
        self.manifest: Manifest = record
        self._lock = threading.Lock()
        self._closed = False
        listed = record["files"] if "files" in record else _unlisted_files(path, record)
        journal = (path / JOURNAL).read_text(errors="replace") if (path / JOURNAL).is_file() else ""
        self._hashes: dict[str, list[str]] = {}  # a file that was being replaced has two, the newer last
        for name, value in [*listed.items(), *re.findall(r"(\S+) (\w{64})\n", journal)]:
            if name in _FIXED_NAMES or _FIT_NAME.fullmatch(name):
                self._hashes.setdefault(name, []).append(value)

    @classmethod
    def found_at(cls, path: Path) -> "RunFolder | None":
        return cls(path, manifest.read(path)) if os.path.lexists(path / MANIFEST) else None

    def has(self, name: str) -> bool:
        """Whether the run wrote a file of that name, which may have been changed since."""
        return name in self._hashes and (self.path / name).exists()

    def owns(self, name: str) -> bool:
        """Whether the file is still as the run wrote it, or was only truncated by a power cut.

        A file that has been changed in any other way belongs to the user.
        """
        path = self.path / name
        return self.has(name) and path.is_file() and (digest(path) in self._hashes[name] or _is_truncated(path))

    def own_names(self) -> list[str]:
        return list(filter(self.owns, self._hashes))

    def add(self, name: str, write: Callable[[Path], object]) -> None:
        """Call `write` to make the file, unless the run has written it already."""
        if not self.has(name):
            self.put(name, write)

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        """Call `write` on a temporary path, and then rename the result to `name`."""
        target = self.path / name
        draft = self.path / (FITS if name.startswith(FITS) else WORK) / DRAFTS.replace("*", uuid.uuid4().hex)
        try:
            write(draft)
            value = digest(draft)
            with self._lock:
                self.refuse_if_closed()
                if not self.owns(name):
                    refuse_taken([target])
                with (self.path / JOURNAL).open("a") as journal:
                    journal.write(f"{name} {value}\n")
                self._hashes.setdefault(name, []).append(value)
                move(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def record(self, **changes: Any) -> None:
        """Write the manifest, with the given changes and the hashes of the files written so far."""
        files = {name: hashes[-1] for name, hashes in sorted(self._hashes.items()) if self.has(name)}
        self.manifest = self.manifest | changes | {"files": files}
        with atomic(self.path / MANIFEST) as file:
            file.write(json.dumps(self.manifest, indent=2, ensure_ascii=False).encode())

    def invalidate(self) -> None:
        """Mark the run as impossible to resume, in case the process is killed while it removes or replaces files."""
        self.record(config_sha256="", finished=False)

    def remove_scratch(self) -> None:
        """Remove the temporary files, which include the journal. The manifest must have been written first."""
        for path in [*work_files(self.path), *(self.path / WORK).glob(DRAFTS), *(self.path / FITS).glob(DRAFTS)]:
            path.unlink()

    def clear(self) -> None:
        own = self.own_names()
        self.invalidate()
        self.remove_scratch()
        for name in [*own, MANIFEST]:
            (self.path / name).unlink()

    def close(self) -> None:
        """Refuse further writes. An interrupted run's thread may finish a fit when the folder holds another run."""
        with self._lock:
            self._closed = True

    def refuse_if_closed(self) -> None:
        if self._closed:
            raise CancelledError


def _is_truncated(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2)
    return path.parent.name == FITS and (not start or (start == b"PK" and not zipfile.is_zipfile(path)))


def _unlisted_files(folder: Path, record: Manifest) -> dict[str, str]:
    """The hashes of a run's files, for a manifest that does not list them (as written by release 0.1.0).

    A file counts as the run's if a run of that kind would have written it by that stage, if it begins with the expected
    bytes, and if it is no newer than the last file that the run wrote.
    """
    config = {}
    beginnings: dict[str, tuple[bytes, ...]] = dict.fromkeys(fit_names(folder, record["n_fits"]), (b"PK", b"\x93NUMPY"))
    with contextlib.suppress(OSError, ValueError):
        config = tomllib.loads((folder / CONFIG).read_text(encoding="utf-8"))
    if manifest.fingerprint(manifest.settings(config)) == record["config_sha256"]:
        beginnings[CONFIG] = (b"root = ",)
    latest = float("inf")
    if record["finished"]:
        beginnings |= dict.fromkeys([RESULTS, HISTORIES, TIMINGS], (b"fit,",))
        latest = (folder / MANIFEST).stat().st_mtime + _COPYING_SECONDS
    names = [name for name, starts in beginnings.items() if _matches(folder / name, starts, latest)]
    if (folder / REPORT).is_file() and record["started"].encode() in (folder / REPORT).read_bytes():
        names.append(REPORT)
    hashes = {name: digest(folder / name) for name in names}
    # `latentkit fit` ends with the predictions, and then with a copy of its best fit.
    by_fit = config.get("search") == "leaders" and [config.get("title")] == [d["file"] for d in record["data"].values()]
    if by_fit and (folder / MODEL).is_file() and digest(folder / MODEL) in hashes.values():
        hashes[MODEL] = digest(folder / MODEL)
        if _matches(folder / PREDICTIONS, (b"row,",), (folder / MODEL).stat().st_mtime + _COPYING_SECONDS):
            hashes[PREDICTIONS] = digest(folder / PREDICTIONS)
    return hashes


def _matches(path: Path, beginnings: tuple[bytes, ...], latest: float) -> bool:
    if not path.is_file() or path.stat().st_mtime > latest:
        return False
    with path.open("rb") as file:
        return file.read(16).startswith(beginnings)
