"""Finished work, kept so that a run which is killed need not do it again."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from latentkit.engine.contract import Model
from latentkit.result import Fit
from latentkit.saving import load, save
from latentkit.writing import atomic

FITS, WORK = "fits", ".work"
_WORK_NAME = re.compile(r"\d+-(quick|full)\.npz|\d+-(True|False)\.checkpoint|(trial|cv)-\d+\.json")


def fit_path(folder: Path, number: int, suffix: str = ".npz") -> Path:
    return folder / FITS / f"{number:05}{suffix}"


def stored_fits(folder: Path, count: int) -> list[Path]:
    """The files that there are for the first `count` fits."""
    found = (path for path in sorted((folder / FITS).glob("*.np[yz]")) if path.stem.isdecimal())
    return [path for path in found if int(path.stem) < count and path == fit_path(folder, int(path.stem), path.suffix)]


def stored_work(folder: Path) -> list[Path]:
    """The files that a `Store` keeps only until its run is finished."""
    return [path for path in (folder / WORK).glob("*") if _WORK_NAME.fullmatch(path.name)]


class Store:
    """With no folder, nothing is kept. Files appear whole or not at all; one that a power cut damaged is made again."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def _kept(self, name: Path, make: Callable[[], Any], read: Callable[[Path], Any], write: Any) -> Any:
        if self.folder is None:
            return make()
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError):
            return read(self.folder / name)
        value = make()
        write(value, self.folder / name)
        return value

    def fit(self, number: int, model: Model, make: Callable[[], Fit], stage: str | None = None) -> Fit:
        """A `stage` marks a fit that a later one may replace."""
        name = Path(WORK, f"{number}-{stage}.npz") if stage else fit_path(Path(), number)
        return self._kept(name, make, lambda path: load(path, model=model), _save)

    def checkpoint(self, name: str) -> Path | None:
        return self.folder and self.folder / WORK / f"{name}.checkpoint"

    def keep(self, number: int, fit: Fit) -> None:
        self.fit(number, fit.model, lambda: fit)

    def labels(self, number: int, make: Callable[[], np.ndarray]) -> np.ndarray:
        def write(values: np.ndarray, path: Path) -> None:
            with atomic(path, durable=False) as file:
                np.save(file, values)

        return self._kept(fit_path(Path(), number, ".npy"), make, np.load, write)

    def record(self, name: str, make: Callable[[], Any]) -> Any:
        """Anything that JSON can hold."""

        def write(value: Any, path: Path) -> None:
            with atomic(path, durable=False) as file:
                file.write(json.dumps(value).encode())

        return self._kept(Path(WORK, f"{name}.json"), make, lambda path: json.loads(path.read_bytes()), write)


def _save(fit: Fit, path: Path) -> None:
    save(fit, path, durable=False)
