"""Timing, fresh processes and printing."""

import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def timed(work: Callable[[], Any], repeats: int = 3, seconds: float = 6.0) -> tuple[float, Any]:
    """The least time of up to `repeats` calls, and the result. Slow work is not repeated past `seconds`."""
    times: list[float] = []
    while not times or (len(times) < repeats and sum(times) < seconds):
        time.sleep(0.05)  # lets the threads of whatever ran before go idle
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def per_pass(fit: Callable[[int], Any], seconds: float = 1.0, most: int = 200) -> float:
    """The time of a pass: the difference between two fits of different lengths, the longer lasting about `seconds`."""
    fit(1)
    short = timed(lambda: fit(1))[0]
    extra = max(3, min(most, int(2 * seconds / short)))
    difference = timed(lambda: fit(1 + extra), 2)[0] - short
    if difference < short and extra < most:  # too few passes to stand out from the cost of setting up
        extra = min(most, 10 * extra)
        difference = timed(lambda: fit(1 + extra), 2)[0] - short
    return difference / extra


def fresh(code: str, timeout: float | None = None) -> str:
    """The output of `code` in a new Python process."""
    command = [sys.executable, "-W", "ignore", "-c", code]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=Path(__file__).parent, timeout=timeout
    ).stdout


def peak_memory(setup: str, work: str) -> tuple[float, float]:
    """The peak resident bytes of a new process after `setup`, and after `work`."""
    peak = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    before, after = fresh("\n".join([setup, peak, work, peak])).split()
    return int(before) * 1024, int(after) * 1024


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def times(ratio: float) -> str:
    return f"{ratio:.3g}x" if ratio < 100 else f"{ratio:.0f}x"
