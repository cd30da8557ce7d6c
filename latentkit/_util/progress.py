"""A progress bar that appears only when work proves long and someone is there to see it."""

import sys
import threading
import time
from typing import Any, Self

DELAY = 2.0  # seconds


class Progress:
    """Call it with what is happening. `show` is True, False, or None for long work in a terminal or a notebook."""

    def __init__(self, show: bool | None) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._show = watched if show is None else show
        self._from = time.monotonic() + (DELAY if show is None else 0)
        self._bar: Any = None
        self._lock = threading.Lock()

    def __call__(self, text: str, done: int = 0, total: int | None = None) -> None:
        if not self._show or time.monotonic() < self._from:
            return
        with self._lock:
            if self._bar is None:
                from rich.console import Console
                from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
                from rich.progress import Progress as Bar

                columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
                self._bar = Bar(*columns, TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False)
                self._bar.live.transient = self._bar.console.is_terminal or self._bar.console.is_jupyter
                self._bar.add_task(text, total=total)
                self._bar.start()
            self._bar.update(0, description=text, completed=done, total=total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._show = False
            if self._bar is not None:
                self._bar.stop()
