"""Sharing work among the cores."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, ParamSpec, TypeVar

from loky import cpu_count

from latentkit._util.forking import refuse_if_forked

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")

MOST_THREADS = 1024


def thread_count() -> int:
    """LATENTKIT_NUM_THREADS, or else the cores that this process may use, given its affinity and any CPU quota."""
    if not (given := os.environ.get("LATENTKIT_NUM_THREADS", "").strip()):
        return cpu_count()
    if not (given.isdecimal() and 1 <= int(given) <= MOST_THREADS):
        raise ValueError(f"LATENTKIT_NUM_THREADS must be a whole number from 1 to {MOST_THREADS:,}, got {given!r}.")
    return int(given)


N_THREADS = thread_count()

_pool = ThreadPoolExecutor(N_THREADS, thread_name_prefix="latentkit")
_local = threading.local()


def parallel_map(function: Callable[[A], R], items: Sequence[A]) -> list[R]:
    """Apply `function` to each item, with one thread per core. Inside another `parallel_map`, it runs serially.

    One compiled loop uses one core and releases the interpreter lock, so threads are what uses the rest.
    """
    if len(items) < 2 or getattr(_local, "failed", None) is not None:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    tickets = itertools.count()
    failed = threading.Event()
    errors: list[BaseException] = []

    def work() -> None:
        _local.failed = failed
        try:
            while (ticket := next(tickets)) < len(items) and not failed.is_set():
                results[ticket] = function(items[ticket])
        except BaseException as error:
            errors.append(error)
            failed.set()
        finally:
            _local.failed = None

    helpers = [_pool.submit(work) for _ in range(min(N_THREADS, len(items)) - 1)]
    try:
        work()
        if not errors:
            wait([helper for helper in helpers if not helper.cancel()])
    finally:
        failed.set()
    if errors:
        raise errors[0]
    return results


def on_one_thread(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` run on a single thread. It is for a cluster's tasks, where the worker shares out the cores."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        before = getattr(_local, "failed", None)
        _local.failed = threading.Event()
        try:
            with serial_blas:
                return function(*args, **kwargs)
        finally:
            _local.failed = before

    return call


class _SerialBlas(contextlib.ContextDecorator):
    """Holds BLAS to one thread while any fit runs. Its own threads would spin against ours, which halves the speed."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @functools.cached_property
    def _libraries(self) -> Any:
        import scipy.linalg  # noqa: F401  loads the LAPACK that JAX calls
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        refuse_if_forked()  # before the lock, which a thread of the parent may have held
        with self._lock:
            if not self._users:
                self._limit = self._libraries.limit(limits=1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()


def stop_if_cancelled() -> None:
    """End this thread's work if Ctrl-C or an error has ended the work that it is a part of."""
    events = getattr(_local, "failed", None), *getattr(_local, "stops", ())
    if any(event is not None and event.is_set() for event in events):
        raise CancelledError


def cancellable(function: Callable[P, R], stop: threading.Event) -> Callable[P, R]:
    """Wrap `function` to run on a new thread, cancelled by `stop` and by whatever cancels the present thread."""
    stops = (*getattr(_local, "stops", ()), stop)

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        _local.stops = stops
        return function(*args, **kwargs)

    return call
