"""Carrying on after a worker of a process pool or of Dask has died.

One death fails all of a `ProcessPoolExecutor`'s tasks and does not say which was to blame. The
class has no public way to restart or copy a pool, so this file reads its private attributes.
It does the same for the client behind Dask's executor.
"""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any

_CLEANUP_SECONDS = 5  # for a broken pool's own thread to end


def is_broken(executor: Executor) -> bool:
    """Whether it is a process pool that lost a worker. One may never resolve its last futures."""
    return isinstance(executor, ProcessPoolExecutor) and bool(executor._broken)


def submit(executor: Any, function: Callable, *arguments: Any) -> Future:
    """`executor.submit`, with a future that is resolved even if Dask loses its result.

    A worker may die between finishing a task and handing it over. If the task then fails, the
    future from Dask's own executor stays pending for ever.
    """
    if type(executor).__module__ != "distributed.cfexecutor":
        return executor.submit(function, *arguments)
    task, future = executor._client.submit(function, *arguments, **executor._kwargs), Future[Any]()

    def relay(done: Any) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(done.result())
            except BaseException as error:  # Dask's cancellation is no `Exception`
                future.set_exception(error)

    future.add_done_callback(lambda _: future.cancelled() and task.cancel())
    task.add_done_callback(relay)
    return future


class Isolated(Executor):
    """A broken pool's workers, each as a pool of its own, so that a death fails only one task.

    It takes at most `workers` tasks at a time. The broken pool is restarted for its owner.
    """

    def __init__(self, pool: Any) -> None:
        self.workers: int = pool._max_workers
        self._settings = {
            name: getattr(pool, f"_{name}")
            for name in ("mp_context", "initializer", "initargs", "max_tasks_per_child")
        }
        self._lanes: dict[ProcessPoolExecutor, Future] = {}
        if pool._executor_manager_thread is not None:
            pool._executor_manager_thread.join(_CLEANUP_SECONDS)
        for process in list((pool._processes or {}).values()):
            process.kill()  # the pool ends them itself, unless its thread has failed too
        ProcessPoolExecutor.__init__(pool, self.workers, **self._settings)

    def submit(self, fn: Callable, /, *args: Any, **kwargs: Any) -> Future:
        for lane in [lane for lane, last in self._lanes.items() if last.done()]:
            try:
                future = self._lanes[lane] = lane.submit(fn, *args, **kwargs)
            except BrokenExecutor:
                del self._lanes[lane]
                lane.shutdown()
            else:
                return future
        lane = ProcessPoolExecutor(1, **self._settings)
        future = self._lanes[lane] = lane.submit(fn, *args, **kwargs)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers, without waiting for busy ones. New ones start on demand."""
        while self._lanes:
            lane, last = self._lanes.popitem()
            lane.shutdown(wait and last.done(), cancel_futures=cancel_futures)
