"""Checkpoints: the state of a fit's runs over all rows, kept on disk.

Everything else in a fit is quick and is determined by the seed, so a resumed fit repeats it. Each time the fit comes to
advance a run over all rows, it restores the state that the same call had reached.
"""

import hashlib
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from latentkit._util.version import VERSION
from latentkit._util.writing import atomic
from latentkit.engine.run import EMRun


def fingerprint(*values: Any) -> str:
    """A hash of pytrees of arrays, numbers and text, and of the versions of latentkit and JAX."""
    digest = hashlib.sha256(f"{VERSION} {jax.__version__}".encode())
    for leaf in jax.tree.leaves(values):
        if isinstance(leaf, np.ndarray | jax.Array):
            digest.update(f"{leaf.shape} {leaf.dtype} {zlib.crc32(np.ascontiguousarray(leaf).data)}".encode())
        elif not callable(leaf):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


class Checkpoint:
    """A checkpoint file. It belongs to the one fit whose fingerprint is `fit_hash`."""

    def __init__(self, path: str | os.PathLike[str], fit_hash: str) -> None:
        self.path = Path(path)
        self.calls = 0  # of `advance`; each call's state is stored under its number
        self._due = 0.0  # the time of the next write
        self.arrays: dict[str, Any] = {"fit": np.array(fit_hash)}
        if self.path.exists():
            try:
                if not self.path.is_file():
                    raise ValueError
                with self.path.open("rb") as file, np.load(file) as archive:
                    self.arrays = {"fit": archive["fit"], **archive}
            except Exception:  # a damaged archive raises many kinds of error
                raise ValueError(
                    f"{path} exists and is not a checkpoint, or it is damaged. Choose another path."
                ) from None
        if self.arrays["fit"].item() != fit_hash:
            raise ValueError(
                f"{path} is the checkpoint of another fit: the data, the model, a setting or a version differs. "
                "Remove it, or choose another path."
            )
        self._write()

    def advance(self, run: EMRun, until: int, tol: float, report: Callable[[EMRun], None]) -> EMRun:
        """Like `run.advance`, but resume from the state that this call reached earlier, and save the progress."""
        prefix = f"{self.calls}/"
        self.calls += 1
        if saved := [values for name, values in self.arrays.items() if name.startswith(prefix)]:
            run.restore(saved)

        def save_progress(run: EMRun) -> None:
            self.arrays |= {f"{prefix}{i}": values for i, values in enumerate(run.snapshot())}
            if time.monotonic() >= self._due:
                self._write()
            report(run)

        passes = run.passes
        run.advance(until, tol, save_progress)
        if run.passes != passes:
            self._write()
        return run

    def _write(self) -> None:
        """Write the file, and schedule the next write so that writing takes at most a twentieth of the time."""
        start = time.monotonic()
        with atomic(self.path) as file:
            np.savez(file, **self.arrays)
        self._due = start + 20 * (time.monotonic() - start)
