"""Work for a Dask client, if there is one. Without one, nothing here imports Dask."""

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

from latentkit.checks import OutsideError, is_outside_fault
from latentkit.engine.contract import Part
from latentkit.threads import cancellable, on_one_thread, parallel_map, stop_if_cancelled

A = TypeVar("A")
R = TypeVar("R")

ATTEMPTS = 4  # at a task, when the cluster fails
POLL = 0.5  # seconds between looks for new workers, and for Ctrl-C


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
    """A value as bytes, so that Dask does not look into it. The classes of a user's own model go along as code."""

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
    """Those that define a model, a family, a distribution or an algorithm, and are not installed."""
    from latentkit.engine.algorithms import Algorithm
    from latentkit.families.distribution import Distribution

    kinds: list[type] = [Part, Algorithm, Distribution]
    for kind in kinds:
        kinds += kind.__subclasses__()
    names = {kind.__module__ for kind in kinds if not kind.__module__.startswith(("latentkit.", "__main__"))}
    modules, installed = filter(None, map(sys.modules.get, names)), sysconfig.get_path("purelib")
    return {module for module in modules if not str(getattr(module, "__file__", installed)).startswith(installed)}


def spread(function: Callable[[A], R], items: Sequence[A], client: Any, tasks_each: int = 1) -> list[R]:
    """`parallel_map`, or with a `client` enough calls at once to keep its workers busy, however many come and go.

    Such a call only waits for the cluster, on which it runs up to `tasks_each` tasks at a time.
    """
    if client is None:
        return parallel_map(function, items)
    pool, calls, running = ThreadPoolExecutor(max(len(items), 1), "latentkit-dask"), [], set[Future[R]]()
    function = cancellable(function, stop := threading.Event())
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
    """By giving it a task, since a cluster that adapts starts no worker until there is one."""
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
        """The method's own errors are raised as they are. After a fault of the cluster, the call is made again."""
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
        """Of the threads that found the same copy at fault, only the first sends another."""
        with self._sending:
            stop_if_cancelled()
            if self._sent is instead_of:
                wait_for_a_worker(self.client)
                (self._sent,) = self.client.scatter([Shipped(self._value)], broadcast=True, hash=False)
            return self._sent


@on_one_thread
def _call(shipped: Shipped, method: str, *arguments: Any) -> Shipped:
    """The result and the error. A worker that cannot load the object, or lacks a resource, fails the task instead."""
    function = getattr(shipped.value, method)
    try:
        return Shipped((function(*arguments), None))
    except Exception as error:
        if is_outside_fault(error):
            raise
        return Shipped((None, error))
