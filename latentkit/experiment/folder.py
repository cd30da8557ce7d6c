"""Claiming a folder for a run, without mixing two runs or overwriting a file that is not the run's own."""

import contextlib
import os
import shutil
import tomllib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import filelock
import tomli_w

from latentkit._util.checks import listed
from latentkit._util.writing import atomic
from latentkit.experiment import contents, manifest
from latentkit.experiment.contents import FITS, HISTORIES, RESULTS, TIMINGS, WORK, RunFolder, refuse_taken
from latentkit.experiment.manifest import CONFIG, Manifest
from latentkit.experiment.plan import Plan

LOCK, NEXT = ".latentkit-lock", ".latentkit-next"


@contextlib.contextmanager
def claimed(
    folder: Path, plan: Plan, overwrite: bool, outputs: Sequence[str], config_file: Path | None = None
) -> Iterator[RunFolder]:
    """Lock the folder, and yield the `RunFolder` to write in. `outputs` names the files to write besides the tables.

    A run that will replace another works in a subfolder, and replaces the other only if it ends without an error.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a run needs a folder. Choose another --out.")
    inputs = [path for path in (config_file, *(source.path for source in plan.sources)) if path]
    for path in inputs:
        if folder.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"{folder} is inside the data, {path}. Choose another --out.")
    names = [CONFIG, RESULTS, HISTORIES, TIMINGS, *outputs]
    new = manifest.describe(plan)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        old = RunFolder.found_at(folder)
        replaced = old if old and (overwrite or _may_replace_unasked(old, plan, new)) else None
        if replaced:
            _refuse_to_replace(replaced, names, plan.size, inputs)
            old = _earlier_replacement(folder / NEXT, plan, new, inputs)
        destination = folder / NEXT if replaced else folder
        run_folder = _resumed(old, new, names) if old else _begun(destination, new, names)
        with contextlib.closing(run_folder):
            run_folder.add(CONFIG, partial(_write_config, plan, folder))
            yield run_folder
            run_folder.record()
        if replaced:
            _refuse_to_replace(replaced, names, plan.size, inputs)  # the folder may have changed meanwhile
            _replace(replaced, run_folder)
        (replaced or run_folder).remove_scratch()
        for path in (folder / WORK, folder / NEXT / WORK, folder / NEXT / FITS, folder / NEXT):
            with contextlib.suppress(OSError):  # a folder that is not empty stays
                path.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        with filelock.FileLock(folder / LOCK, blocking=False):
            yield
    except filelock.Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None


def _may_replace_unasked(old: RunFolder, plan: Plan, new: Manifest) -> bool:
    """Whether the folder holds a different run with no finished fit. A different run that has fits is an error."""
    changes = _changes(old, plan, new)
    has_fits = any(name.startswith(FITS) for name in old.own_names()) or any((old.path / WORK).glob("*.npz"))
    if changes and has_fits:
        raise ValueError(
            f"{old.path} holds another run: {listed(changes, 4)}. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    return bool(changes)


def _refuse_to_replace(old: RunFolder, names: Sequence[str], n_fits: int, inputs: Sequence[Path]) -> None:
    own = [old.path / name for name in old.own_names()]
    targets = [old.path / name for name in (*names, *contents.fit_names(old.path, n_fits))]
    for path in filter(Path.exists, [*own, *targets]):
        if any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input, so it cannot be the output. Choose another --out.")
    refuse_taken(targets, own)


def _earlier_replacement(path: Path, plan: Plan, new: Manifest, inputs: Sequence[Path]) -> RunFolder | None:
    """The interrupted replacement in `path`, if it is the planned run. Any other was abandoned, and is removed."""
    found = RunFolder.found_at(path)
    if found is None or not _changes(found, plan, new):
        return found
    _refuse_to_replace(found, [], 0, inputs)
    found.clear()
    return None


def _begun(path: Path, new: Manifest, names: Sequence[str]) -> RunFolder:
    targets = [path / name for name in (*names, *contents.fit_names(path, new["n_fits"]))]
    refuse_taken([*targets, *contents.work_files(path)])
    _make_folders(path)
    run_folder = RunFolder(path, new)
    run_folder.record()
    return run_folder


def _resumed(old: RunFolder, new: Manifest, names: Sequence[str]) -> RunFolder:
    """Check that the run can go on in its folder.

    A finished run is left as it is, so its tables may have been edited. An unfinished run must own every fit there.
    """
    finished = old.manifest["finished"] and old.has(RESULTS) and old.has(HISTORIES)
    fits = [] if finished else contents.fit_names(old.path, new["n_fits"])
    refuse_taken(old.path / name for name in names if not old.has(name))
    refuse_taken(old.path / name for name in fits if not old.owns(name))
    _make_folders(old.path)
    if not old.manifest["finished"] and old.manifest["platform"] != new["platform"]:
        old.record(platform=old.manifest["platform"] | {"host": "several"})
    return old


def _make_folders(path: Path) -> None:
    for name in (FITS, WORK):
        (path / name).mkdir(parents=True, exist_ok=True)


def _write_config(plan: Plan, folder: Path, path: Path) -> None:
    root = Path(os.path.relpath(plan.config.root, folder.resolve())).as_posix()
    with atomic(path) as file:
        tomli_w.dump({"root": root, **plan.config.written()}, file)


def _replace(old: RunFolder, new: RunFolder) -> None:
    """Put the files of `new` in place of those of `old`.

    They are copied and not moved, so that the same command can finish the replacement if the process is killed.
    """
    names = new.own_names()
    dropped = set(old.own_names()) - set(names)
    old.invalidate()
    _make_folders(old.path)
    for name in dropped:
        (old.path / name).unlink()
    for name in names:
        old.put(name, partial(shutil.copyfile, new.path / name))
    old.record(**new.manifest)
    new.clear()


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
