"""Finished work, kept so that a run which is killed need not do it again."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from latentkit._util.writing import atomic
from latentkit.core.model import Model
from latentkit.experiment.contents import WORK, RunFolder, fit_name
from latentkit.results.record import Record
from latentkit.results.saving import read_saved, save

T = TypeVar("T")


class Store:
    """Returns a result from the run's folder, or else computes it and saves it. With no folder, nothing is saved.

    A file appears whole or not at all. One that a power cut has damaged is computed again.
    """

    def __init__(self, folder: RunFolder | None = None) -> None:
        self.folder = folder

    def _cached(
        self, name: str, make: Callable[[], T], read: Callable[[Path], T], write: Callable[[T, Path], object]
    ) -> T:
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

    def fit(self, number: int, model: Model, make: Callable[[], Record], stage: str | None = None) -> Record:
        """The saved fit, or else a new one. A `stage` puts it in a temporary file, as a later fit may replace it."""
        name = f"{WORK}/{number}-{stage}.npz" if stage else fit_name(number)
        return self._cached(name, make, lambda path: read_saved(path, model), partial(save, durable=False))

    def checkpoint(self, name: str) -> Path | None:
        return None if self.folder is None else self.folder.path / WORK / f"{name}.checkpoint"

    def keep(self, number: int, fit: Record) -> None:
        self.fit(number, fit.model, lambda: fit)

    def labels(self, number: int, make: Callable[[], np.ndarray]) -> np.ndarray:
        def write(values: np.ndarray, path: Path) -> None:
            with atomic(path, durable=False) as file:
                np.save(file, values)

        return self._cached(fit_name(number, ".npy"), make, np.load, write)

    def record(self, name: str, make: Callable[[], Any]) -> Any:
        """The saved value, or else a new one. It can be anything that JSON can hold."""

        def write(value: Any, path: Path) -> None:
            with atomic(path, durable=False) as file:
                file.write(json.dumps(value).encode())

        return self._cached(f"{WORK}/{name}.json", make, lambda path: json.loads(path.read_bytes()), write)
