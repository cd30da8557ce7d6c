"""Which files in a folder belong to its run. Nothing else there is ever replaced or removed."""

import contextlib
import tomllib
from pathlib import Path

from latentkit.experiment.manifest import CONFIG, Manifest, fingerprint, settings
from latentkit.experiment.parts import digest
from latentkit.experiment.store import FITS, WORK, stored_fits, stored_work
from latentkit.writing import DRAFTS

RESULTS, HISTORIES, TIMINGS, REPORT = "results.csv", "histories.csv", "timings.csv", "report.html"
MODEL, PREDICTIONS = "model.npz", "predictions.csv"  # of `latentkit fit`
NAMES = CONFIG, RESULTS, HISTORIES, TIMINGS, REPORT, PREDICTIONS, MODEL


def written_files(folder: Path, manifest: Manifest) -> dict[str, str]:
    """The names and the hashes of the files that the run wrote, apart from its fits."""
    files = manifest["files"] if "files" in manifest else _unlisted_files(folder, manifest)
    return {name: files[name] for name in NAMES if name in files}


def own_files(folder: Path, manifest: Manifest) -> list[Path]:
    """All but the manifest. A file that has been changed since the run wrote it is the user's."""
    fits, hashes = stored_fits(folder, manifest["n_fits"]), manifest.get("fits")
    if hashes is not None:
        fits = [path for path in fits if _unchanged(path, hashes.get(path.name))]
    named = [folder / name for name, was in written_files(folder, manifest).items() if _unchanged(folder / name, was)]
    return [*scratch_files(folder), *fits, *named]


def _unchanged(path: Path, was: str | None) -> bool:
    return path.is_file() and digest(path) == was


def scratch_files(folder: Path) -> list[Path]:
    """Those that a finished run no longer needs."""
    return [*stored_work(folder), *(folder / WORK).glob(DRAFTS), *(folder / FITS).glob(DRAFTS)]


def _unlisted_files(folder: Path, manifest: Manifest) -> dict[str, str]:
    """Release 0.1.0 listed no files, so they follow from what kind of run it was and how far it got."""
    names, config = [], {}
    with contextlib.suppress(OSError, ValueError):
        config = tomllib.loads((folder / CONFIG).read_text(encoding="utf-8"))
    if fingerprint(settings(config)) == manifest["config_sha256"]:
        names.append(CONFIG)
    if manifest["finished"]:
        names += [RESULTS, HISTORIES, TIMINGS]
        if (folder / REPORT).is_file() and manifest["started"].encode() in (folder / REPORT).read_bytes():
            names.append(REPORT)
        data_files = [record["file"] for record in manifest["data"].values()]
        if config.get("search") == "leaders" and [config.get("title")] == data_files:  # as `latentkit fit` sets them
            names += [PREDICTIONS, MODEL]
    return {name: digest(folder / name) for name in names if (folder / name).is_file()}
