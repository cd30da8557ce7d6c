"""Finished work, kept so that a run which is killed need not do it again."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentkit.engine.contract import Model
from latentkit.experiment.contents import WORK, RunFolder, fit_name
from latentkit.result import Fit
from latentkit.saving import load, save
from latentkit.writing import atomic


class Store:
    """With no folder, nothing is kept. Files appear whole or not at all; one that a power cut damaged is made again."""

    def __init__(self, folder: RunFolder | None = None) -> None:
        self.folder = folder

    def _kept(self, name: str, make: Callable[[], Any], read: Callable[[Path], Any], write: Any) -> Any:
        if self.folder is None:
            return make()
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError):
            return read(self.folder.path / name)
        value = make()
        self.folder.refuse_if_closed()
        if name.startswith(WORK):
            write(value, self.folder.path / name)
        else:
            self.folder.put(name, partial(write, value))
        return value

    def fit(self, number: int, model: Model, make: Callable[[], Fit], stage: str | None = None) -> Fit:
        """A `stage` marks a fit that a later one may replace."""
        name = f"{WORK}/{number}-{stage}.npz" if stage else fit_name(number)
        return self._kept(name, make, lambda path: load(path, model=model), partial(save, durable=False))

    def checkpoint(self, name: str) -> Path | None:
        return self.folder and self.folder.path / WORK / f"{name}.checkpoint"

    def keep(self, number: int, fit: Fit) -> None:
        self.fit(number, fit.model, lambda: fit)

    def labels(self, number: int, make: Callable[[], np.ndarray]) -> np.ndarray:
        def write(values: np.ndarray, path: Path) -> None:
            with atomic(path, durable=False) as file:
                np.save(file, values)

        return self._kept(fit_name(number, ".npy"), make, np.load, write)

    def record(self, name: str, make: Callable[[], Any]) -> Any:
        """Anything that JSON can hold."""

        def write(value: Any, path: Path) -> None:
            with atomic(path, durable=False) as file:
                file.write(json.dumps(value).encode())

        return self._kept(f"{WORK}/{name}.json", make, lambda path: json.loads(path.read_bytes()), write)
