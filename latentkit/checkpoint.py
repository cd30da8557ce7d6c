"""The state of a fit's runs over all rows, on disk.

Everything else in a fit is quick and follows from the seed. So a resumed fit does it again, and each time it comes to
go on with such a run, it finds how far that had got.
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

import latentkit
from latentkit.engine.run import Run
from latentkit.writing import atomic


def fingerprint(*values: Any) -> str:
    """Of pytrees of arrays, numbers and text."""
    digest = hashlib.sha256(f"{latentkit.__version__} {jax.__version__}".encode())
    for leaf in jax.tree.leaves(values):
        if isinstance(leaf, np.ndarray | jax.Array):
            digest.update(f"{leaf.shape} {leaf.dtype} {zlib.crc32(np.ascontiguousarray(leaf).data)}".encode())
        elif not callable(leaf):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], mark: str) -> None:
        self.path, self.calls, self._due = Path(path), 0, 0.0
        self.arrays: dict[str, Any] = {"fit": np.array(mark)}
        if self.path.exists():
            try:
                if not self.path.is_file():
                    raise ValueError
                with self.path.open("rb") as file, np.load(file) as archive:
                    self.arrays = {"fit": archive["fit"], **archive}
            except Exception:  # of the many kinds that a damaged archive gives
                raise ValueError(
                    f"{path} exists and is not a checkpoint, or it is damaged. Choose another path."
                ) from None
        if self.arrays["fit"].item() != mark:
            raise ValueError(
                f"{path} is the checkpoint of another fit: the data, the model, a setting or a version differs. "
                "Remove it, or choose another path."
            )
        self._write()

    def advance(self, run: Run, until: int, tol: float, report: Callable[[Run], None]) -> Run:
        """`run.advance`, from where the same call had got to."""
        prefix, self.calls = f"{self.calls}/", self.calls + 1
        if saved := [values for name, values in self.arrays.items() if name.startswith(prefix)]:
            run.restore(saved)

        def keep(run: Run) -> None:
            self.arrays |= {f"{prefix}{i}": values for i, values in enumerate(run.snapshot())}
            if time.monotonic() >= self._due:
                self._write()
            report(run)

        passes = run.passes
        run.advance(until, tol, keep)
        if run.passes != passes:
            self._write()
        return run

    def _write(self) -> None:
        """No more than a twentieth of the time goes on this."""
        start = time.monotonic()
        with atomic(self.path) as file:
            np.savez(file, **self.arrays)
        self._due = start + 20 * (time.monotonic() - start)
