"""Taking a folder for a run, without mixing two runs and without overwriting anything that is not the run's own."""

import contextlib
import json
import os
import tomllib
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from latentkit.checks import listed
from latentkit.experiment import manifest
from latentkit.experiment.contents import HISTORIES, RESULTS, TIMINGS, own_files, scratch_files, written_files
from latentkit.experiment.manifest import CONFIG, MANIFEST, Manifest
from latentkit.experiment.parts import digest
from latentkit.experiment.plan import Plan
from latentkit.experiment.store import FITS, WORK, stored_fits, stored_work
from latentkit.writing import DRAFTS, atomic, move

LOCK, NEXT = ".latentkit-lock", ".latentkit-next"


@dataclass
class RunFolder:
    """A folder with its manifest. A file is entered in the manifest just before it appears."""

    path: Path
    manifest: Manifest

    @classmethod
    def found_at(cls, path: Path) -> "RunFolder | None":
        if not os.path.lexists(path / MANIFEST):
            return None
        record = manifest.read(path)
        return cls(path, record | {"files": written_files(path, record)})

    def has(self, name: str) -> bool:
        return name in self.manifest["files"] and (self.path / name).exists()

    def add(self, name: str, write: Callable[[Path], None]) -> None:
        """`write` is given a path, unless the run has that file already."""
        if self.has(name):
            return
        draft = self.path / WORK / DRAFTS.replace("*", uuid.uuid4().hex)
        write(draft)
        _refuse_taken([self.path / name], [])
        self.record(files=self.manifest["files"] | {name: digest(draft)})
        draft.replace(self.path / name)

    def record(self, **changes: Any) -> None:
        self.manifest = self.manifest | changes
        with atomic(self.path / MANIFEST) as file:
            file.write(json.dumps(self.manifest, indent=2, ensure_ascii=False).encode())

    def list_fits(self) -> None:
        """While fits are being written the manifest claims them by their numbers, and afterwards by their hashes."""
        if self.manifest.get("fits", {}) is None:
            self.record(fits={path.name: digest(path) for path in stored_fits(self.path, self.manifest["n_fits"])})

    def own_files(self) -> list[Path]:
        return own_files(self.path, self.manifest)

    def spoil(self, **changes: Any) -> None:
        """So that no run resumes among what is left, if this one is killed while it removes files."""
        self.record(config_sha256="", finished=False, **changes)

    def clear(self) -> None:
        own = self.own_files()
        self.spoil()
        for path in [*own, self.path / MANIFEST]:
            path.unlink()


@contextlib.contextmanager
def claimed(
    folder: Path, plan: Plan, overwrite: bool, outputs: Sequence[str], config_file: Path | None = None
) -> Iterator[RunFolder]:
    """Lock the folder, and give the place to work in. `outputs` names the files to come besides the tables.

    A run that is to replace another works in a folder within, and takes the other's place only if it ends well.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a run needs a folder. Choose another --out.")
    inputs = [path for path in (config_file, *(supply.path for supply in plan.supplies)) if path]
    for path in inputs:
        if folder.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"{folder} is inside the data, {path}. Choose another --out.")
    names, new = [CONFIG, RESULTS, HISTORIES, TIMINGS, *outputs], manifest.describe(plan)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        old = RunFolder.found_at(folder)
        replaced = old if overwrite else None
        if replaced:
            _refuse_to_replace(replaced, names, plan.size, inputs)
        place = _begun(folder / NEXT if replaced else folder, plan, new, names, inputs)
        place.add(CONFIG, lambda path: _write_config(plan, folder, path))
        try:
            yield place
        except ValueError:  # the run has failed, and is not merely interrupted
            place.list_fits()
            raise
        place.list_fits()
        for path in scratch_files(place.path):
            path.unlink()
        if replaced:
            _refuse_to_replace(replaced, names, plan.size, inputs)  # the folder may have changed meanwhile
            _replace(replaced, place)
        for path in (folder / WORK, folder / NEXT / WORK, folder / NEXT / FITS, folder / NEXT):
            with contextlib.suppress(OSError):  # unless it is empty, it stays
                path.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        with filelock.FileLock(folder / LOCK, blocking=False):
            yield
    except filelock.Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None


def _targets(folder: Path, names: Sequence[str], n_fits: int) -> list[Path]:
    """Where a new run would write."""
    return [*(folder / name for name in names), *stored_fits(folder, n_fits), *stored_work(folder)]


def _refuse_taken(targets: Sequence[Path], own: Sequence[Path]) -> None:
    for path in sorted(set(targets) - set(own)):
        if os.path.lexists(path):
            raise ValueError(
                f"{path} exists, and no run wrote it as it is now, so it is not replaced. "
                "Move it, or choose another --out."
            )


def _refuse_to_replace(old: RunFolder, names: Sequence[str], n_fits: int, inputs: Sequence[Path]) -> None:
    own, targets = old.own_files(), _targets(old.path, names, n_fits)
    for path in filter(Path.exists, [*own, *targets]):
        if any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input, so it cannot be the output. Choose another --out.")
    _refuse_taken(targets, own)


def _begun(path: Path, plan: Plan, new: Manifest, names: Sequence[str], inputs: Sequence[Path]) -> RunFolder:
    """The same run, if the folder holds it. A replacement that was abandoned, or a run without one fit, gives way."""
    old = RunFolder.found_at(path)
    changes = _changes(old, plan, new) if old else []
    if old and not changes:
        place = old
        _refuse_taken([path / name for name in names if not old.has(name)], [])
        if not old.manifest["finished"]:
            _refuse_taken(stored_fits(path, plan.size), old.own_files())
            moved = {"host": "several"} if old.manifest["platform"] != new["platform"] else {}
            old.record(fits=None, platform=old.manifest["platform"] | moved)
    else:
        if old:
            if path.name != NEXT and any(each.suffix in (".npz", ".npy") for each in old.own_files()):
                raise ValueError(
                    f"{path} holds another run: {listed(changes, 4)}. "
                    "Choose another --out, or pass --overwrite to replace it."
                )
            _refuse_to_replace(old, names, plan.size, inputs)
            old.clear()
        _refuse_taken(_targets(path, names, plan.size), [])
        path.mkdir(exist_ok=True)
        place = RunFolder(path, new)
        place.record()
    for name in (FITS, WORK):
        (path / name).mkdir(exist_ok=True)
    return place


def _write_config(plan: Plan, folder: Path, path: Path) -> None:
    root = Path(os.path.relpath(plan.config.root, folder.resolve())).as_posix()
    with atomic(path) as file:
        tomli_w.dump({"root": root, **plan.config.written()}, file)


def _replace(old: RunFolder, new: RunFolder) -> None:
    """Each file moves onto the one that it replaces, to take its permissions. The manifest moves last."""
    moves = {path: old.path / path.relative_to(new.path) for path in new.own_files()}
    dropped = set(old.own_files()) - set(moves.values())
    old.spoil(fits=None, n_fits=max(old.manifest["n_fits"], new.manifest["n_fits"]))
    for path in dropped:
        path.unlink()
    (old.path / FITS).mkdir(exist_ok=True)
    for source, target in [*moves.items(), (new.path / MANIFEST, old.path / MANIFEST)]:
        move(source, target)


def _changes(old: RunFolder, plan: Plan, new: Manifest) -> list[str]:
    """How the run that is planned differs from the one in the folder."""
    was, now = map(manifest.file_hashes, (old.manifest, new))
    changes = [
        manifest.file_change(name, was[name], now[name]) for name in was if now.get(name, was[name]) != was[name]
    ]
    if old.manifest["config_sha256"] != new["config_sha256"]:
        found = []
        with contextlib.suppress(OSError, ValueError):
            stored = tomllib.loads((old.path / CONFIG).read_text(encoding="utf-8"))
            found = list(manifest.differences(manifest.settings(stored), manifest.settings(plan.config.written())))
        changes += dict.fromkeys(found) or ["its settings were others"]
    if not (changes or old.manifest["finished"]):
        changes += manifest.changes_in(old.manifest, new, "versions", "plug_ins")
    return changes
