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

from latentkit.experiment import manifest
from latentkit.experiment.manifest import CONFIG, MANIFEST, Manifest
from latentkit.experiment.parts import digest
from latentkit.writing import DRAFTS, atomic, move

RESULTS, HISTORIES, TIMINGS, REPORT = "results.csv", "histories.csv", "timings.csv", "report.html"
MODEL, PREDICTIONS = "model.npz", "predictions.csv"  # of `latentkit fit`
FITS, WORK = "fits", ".work"
JOURNAL = f"{WORK}/files.journal"
_NAMED = (CONFIG, RESULTS, HISTORIES, TIMINGS, REPORT, PREDICTIONS, MODEL)
_FIT_NAME = re.compile(rf"{FITS}/(\d{{5}})\.np[yz]")
_WORK_NAME = re.compile(r"\d+-(quick|full)\.npz|\d+-(True|False)\.checkpoint|(trial|cv)-\d+\.json|files\.journal")
_COPYING_SECONDS = 2  # by which the times of a folder's files may change places when it is copied


def fit_name(number: int, suffix: str = ".npz") -> str:
    return f"{FITS}/{number:05}{suffix}"


def fit_names(folder: Path, count: int) -> list[str]:
    """Of the files that there are with the names of the first `count` fits."""
    found = (_FIT_NAME.fullmatch(f"{FITS}/{path.name}") for path in sorted((folder / FITS).glob("*")))
    return [match[0] for match in found if match and int(match[1]) < count]


def work_files(folder: Path) -> list[Path]:
    """Those with the names that a run uses until it is finished."""
    return [path for path in (folder / WORK).glob("*") if _WORK_NAME.fullmatch(path.name)]


def refuse_taken(targets: Iterable[Path], own: Iterable[Path] = ()) -> None:
    for path in sorted(set(targets) - set(own)):
        if os.path.lexists(path):
            raise ValueError(
                f"{path} exists, and no run wrote it as it is now, so it is not replaced. "
                "Move it, or choose another --out."
            )


class RunFolder:
    """The manifest lists the hash of each file that the run wrote.

    Writing it anew for each of many fits would be slow. So a file is entered in a journal just before it appears, and
    the journal goes into the manifest when the run ends.
    """

    def __init__(self, path: Path, record: Manifest) -> None:
        self.path = path
        self.manifest: Manifest = record
        self._lock, self._closed = threading.Lock(), False
        listed = record["files"] if "files" in record else _unlisted_files(path, record)
        journal = (path / JOURNAL).read_text(errors="replace") if (path / JOURNAL).is_file() else ""
        self._hashes: dict[str, list[str]] = {}  # a file that was being replaced has two, the newer last
        for name, value in [*listed.items(), *re.findall(r"(\S+) (\w{64})\n", journal)]:
            if name in _NAMED or _FIT_NAME.fullmatch(name):
                self._hashes.setdefault(name, []).append(value)

    @classmethod
    def found_at(cls, path: Path) -> "RunFolder | None":
        return cls(path, manifest.read(path)) if os.path.lexists(path / MANIFEST) else None

    def has(self, name: str) -> bool:
        """Whether the run wrote a file of that name, which may have been changed since."""
        return name in self._hashes and (self.path / name).exists()

    def owns(self, name: str) -> bool:
        """A file that has been changed since the run wrote it is the user's, unless a power cut has cut it short."""
        path = self.path / name
        return self.has(name) and path.is_file() and (digest(path) in self._hashes[name] or _cut_short(path))

    def own_names(self) -> list[str]:
        return list(filter(self.owns, self._hashes))

    def add(self, name: str, write: Callable[[Path], object]) -> None:
        """Have `write` make the file, unless the run has it already."""
        if not self.has(name):
            self.put(name, write)

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        """Have `write` make the file under another name, and then give it this one."""
        target = self.path / name
        draft = self.path / (FITS if name.startswith(FITS) else WORK) / DRAFTS.replace("*", uuid.uuid4().hex)
        try:
            write(draft)
            value = digest(draft)
            with self._lock:
                self.refuse_if_closed()
                refuse_taken([] if self.owns(name) else [target])
                with (self.path / JOURNAL).open("a") as journal:
                    journal.write(f"{name} {value}\n")
                self._hashes.setdefault(name, []).append(value)
                move(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def record(self, **changes: Any) -> None:
        """Write the manifest, with those changes and the files so far."""
        files = {name: hashes[-1] for name, hashes in sorted(self._hashes.items()) if self.has(name)}
        self.manifest = self.manifest | changes | {"files": files}
        with atomic(self.path / MANIFEST) as file:
            file.write(json.dumps(self.manifest, indent=2, ensure_ascii=False).encode())

    def spoil(self) -> None:
        """So that no run resumes among what is left, if this one is killed while it removes or replaces files."""
        self.record(config_sha256="", finished=False)

    def remove_scratch(self) -> None:
        """What a finished run no longer needs. The manifest must have been written."""
        for path in [*work_files(self.path), *(self.path / WORK).glob(DRAFTS), *(self.path / FITS).glob(DRAFTS)]:
            path.unlink()

    def clear(self) -> None:
        own = self.own_names()
        self.spoil()
        self.remove_scratch()
        for name in [*own, MANIFEST]:
            (self.path / name).unlink()

    def close(self) -> None:
        """After an interruption, a thread may still finish a fit. By then the folder may hold another run."""
        with self._lock:
            self._closed = True

    def refuse_if_closed(self) -> None:
        if self._closed:
            raise CancelledError


def _cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2)
    return path.parent.name == FITS and (not start or (start == b"PK" and not zipfile.is_zipfile(path)))


def _unlisted_files(folder: Path, record: Manifest) -> dict[str, str]:
    """Release 0.1.0 listed no files, so they follow from what kind of run it was, from how far it got, from how they
    begin, and from their being no newer than the last file that it wrote."""
    config, beginnings = {}, dict[str, tuple[bytes, ...]]()
    beginnings |= dict.fromkeys(fit_names(folder, record["n_fits"]), (b"PK", b"\x93NUMPY"))
    with contextlib.suppress(OSError, ValueError):
        config = tomllib.loads((folder / CONFIG).read_text(encoding="utf-8"))
    if manifest.fingerprint(manifest.settings(config)) == record["config_sha256"]:
        beginnings[CONFIG] = (b"root = ",)
    latest = float("inf")
    if record["finished"]:
        beginnings |= dict.fromkeys([RESULTS, HISTORIES, TIMINGS], (b"fit,",))
        latest = (folder / MANIFEST).stat().st_mtime + _COPYING_SECONDS
    names = [name for name, starts in beginnings.items() if _is_like(folder / name, starts, latest)]
    if (folder / REPORT).is_file() and record["started"].encode() in (folder / REPORT).read_bytes():
        names.append(REPORT)
    hashes = {name: digest(folder / name) for name in names}
    # `latentkit fit` ends with the predictions, and then with a copy of its best fit.
    by_fit = config.get("search") == "leaders" and [config.get("title")] == [d["file"] for d in record["data"].values()]
    if by_fit and (folder / MODEL).is_file() and digest(folder / MODEL) in hashes.values():
        hashes[MODEL] = digest(folder / MODEL)
        if _is_like(folder / PREDICTIONS, (b"row,",), (folder / MODEL).stat().st_mtime + _COPYING_SECONDS):
            hashes[PREDICTIONS] = digest(folder / PREDICTIONS)
    return hashes


def _is_like(path: Path, beginnings: tuple[bytes, ...], latest: float) -> bool:
    if not path.is_file() or path.stat().st_mtime > latest:
        return False
    with path.open("rb") as file:
        return file.read(16).startswith(beginnings)
