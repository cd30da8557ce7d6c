"""Running work on a Dask client, if there is one. Without one, nothing here imports Dask."""

import asyncio
import logging
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any, TypeVar

from latentkit._util.checks import OutsideError, is_outside_fault
from latentkit._util.threads import cancellable, on_one_thread, parallel_map, stop_if_cancelled
from latentkit.core.module import Node

A = TypeVar("A")
R = TypeVar("R")

ATTEMPTS = 4  # the number of tries at a task when the cluster fails
POLL = 0.5  # seconds between checks for new workers, and for Ctrl-C


class ClusterError(OutsideError):
    """The cluster failed, which says nothing about the model that it was fitting."""


def current_client() -> Any:
    """The client that Dask's own collections would use, unless this is one of its workers."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        distributed.get_worker()
    except ValueError:
        try:
            return distributed.Client.current()
        except ValueError:
            pass
    return None


class Shipped:
    """A value as bytes, so that Dask does not inspect it. The classes of a user's own model are sent as code."""

    def __init__(self, value: Any) -> None:
        import cloudpickle

        own = _own_modules() - set(map(sys.modules.get, cloudpickle.list_registry_pickle_by_value()))
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        self.bytes = cloudpickle.dumps(value)

    @cached_property
    def value(self) -> Any:
        return pickle.loads(self.bytes)


def _own_modules() -> set[Any]:
    """The modules that define a model, a family, a distribution or an algorithm, and that are not installed."""
    kinds: list[type] = [Node]
    for kind in kinds:
        kinds += kind.__subclasses__()
    names = {kind.__module__ for kind in kinds if not kind.__module__.startswith(("latentkit.", "__main__"))}
    modules = filter(None, map(sys.modules.get, names))
    installed = sysconfig.get_path("purelib")
    return {module for module in modules if not str(getattr(module, "__file__", installed)).startswith(installed)}


def spread(function: Callable[[A], R], items: Sequence[A], client: Any, tasks_each: int = 1) -> list[R]:
    """Like `parallel_map`. With a `client`, it makes enough calls at once to keep all the current workers busy.

    Such a call only waits for the cluster, on which it runs up to `tasks_each` tasks at a time.
    """
    if client is None:
        return parallel_map(function, items)
    pool = ThreadPoolExecutor(max(len(items), 1), "latentkit-dask")
    calls, running = [], set[Future[R]]()
    stop = threading.Event()
    function = cancellable(function, stop)
    try:
        while running or len(calls) < len(items):
            stop_if_cancelled()
            room = _threads(client) // tasks_each + 2 - len(running)
            new = [pool.submit(function, item) for item in items[len(calls) : len(calls) + max(room, 0)]]
            calls += new
            done, running = wait(running.union(new), timeout=POLL, return_when=FIRST_COMPLETED)
            for call in done:
                call.result()  # an error ends the work at once
        return [call.result() for call in calls]
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _refuse_closed(client: Any) -> None:
    if client.status in ("closing", "closed"):
        raise ClusterError("The Dask client was closed before the work was done.")


def _threads(client: Any) -> int:
    _refuse_closed(client)
    return sum(client.nthreads().values())


def _result(task: Any) -> Any:
    """Wait for a task in a way that can be cancelled."""
    done = threading.Event()
    task.add_done_callback(lambda _: done.set())
    try:
        while not (done.wait(POLL) or task.done()):
            stop_if_cancelled()
    except BaseException:
        task.cancel()
        raise
    return task.result()


def wait_for_a_worker(client: Any) -> None:
    """Wait until the cluster has a worker. It submits a task, since an adaptive cluster starts none without one."""
    if not _threads(client):
        logging.getLogger("latentkit").warning("The Dask cluster has no worker yet. Waiting for one.")
        _result(client.submit(int, pure=False))


class Remote:
    """An object on the workers, whose methods are called there.

    Dask keeps no recipe for scattered data, and its memory manager may leave just one copy. So if that is lost with
    its worker, the object is sent again from here.
    """

    def __init__(self, client: Any, value: Any) -> None:
        self.client, self._value = client, value
        self._sent: Any = None
        self._sending = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method on a worker. Its own errors are raised as they are; after a cluster fault it is retried."""
        fault, sent = None, None
        for _ in range(ATTEMPTS):
            try:
                sent = self._send(instead_of=sent)
                outcome = _result(self.client.submit(_call, sent, method, *arguments, pure=False))
            except (Exception, asyncio.CancelledError) as error:
                stop_if_cancelled()
                _refuse_closed(self.client)
                fault = error
                continue
            result, error = outcome.value
            if error is not None:
                raise error
            return result
        raise ClusterError(
            f"The Dask cluster failed {ATTEMPTS} times at one task, the last time with {fault!r}. "
            "See the workers' logs and memory. The same command resumes a run that has a folder."
        ) from fault

    def _send(self, instead_of: Any) -> Any:
        """The workers' copy, sent anew if it is `instead_of`. If many threads find it faulty, only one resends it."""
        with self._sending:
            stop_if_cancelled()
            if self._sent is instead_of:
                wait_for_a_worker(self.client)
                (self._sent,) = self.client.scatter([Shipped(self._value)], broadcast=True, hash=False)
            return self._sent


@on_one_thread
def _call(shipped: Shipped, method: str, *arguments: Any) -> Shipped:
    """Return the method's result and its error, one of which is None.

    A worker that cannot load the object, or that lacks a resource, fails the task instead.
    """
    function = getattr(shipped.value, method)
    try:
        return Shipped((function(*arguments), None))
    except Exception as error:
        if is_outside_fault(error):
            raise
        return Shipped((None, error))
