"""Making many runs, here or on an executor, and reporting each as soon as it is known."""

import itertools
import os
import platform
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax

from bayeskme.calibration.running.deadline import or_exit, within
from bayeskme.calibration.running.pools import Isolated, is_broken, submit
from bayeskme.calibration.running.simulators import JaxSimulator, Job, Vectorized, run_each
from bayeskme.calibration.runs import Run
from bayeskme.numerics import checks

DIED = "The worker died while it made this run."
TIMED_OUT = "TimeoutError: The run took longer than `timeout`."
_BATCH_SECONDS = 0.5  # of simulator time; a slower run is a batch of its own
_MAX_PENDING = 1024  # batches handed to an executor at once
_MIN_BATCHES = 64  # an executor's work is split at least this finely, to keep its workers busy
_POLL_SECONDS = 1.0  # between looks at whether a pool has broken
_NOT_A_RUN = (
    "This came from `executor`, not from a run. For a process pool, define `simulator` at the top "
    "of an importable module, not in a notebook or lambda."
)


class _Task(NamedTuple):
    """What a worker needs in order to make runs."""

    simulator: Any
    unit: int  # runs that are made at once
    x64: bool
    timeout: float | None
    caller: tuple[str, int]

    def runs(self, jobs: Sequence[Job]) -> Iterator[Run]:
        for start in range(0, len(jobs), self.unit):
            group = jobs[start : start + self.unit]
            call = partial(list[Run], run_each(self.simulator, group, self.x64))
            if self.timeout is None:
                yield from call()
                continue
            with nullcontext() if self.caller == _process() else or_exit(self.timeout):
                runs = within(self.timeout, call)
            yield from runs or (Run(parameters, None, TIMED_OUT) for parameters, _ in group)


class Runner:
    """A simulator and the place where it runs. Batches never change what a run gives.

    A run that outlasts `timeout`, or whose worker dies, is reported as failed.
    """

    def __init__(
        self,
        simulator: Any,
        executor: Executor | None,
        batch_size: int | None,
        timeout: float | None = None,
    ) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(
                "`executor` must be a `concurrent.futures.Executor`, such as a "
                f"`ProcessPoolExecutor` or Dask's `client.get_executor()`, not {executor!r}."
            )
        self.simulator, self.executor = simulator, executor
        self.timeout = None if timeout is None else float(checks.positive(timeout, "timeout"))
        self._batch_size = None if batch_size is None else checks.count(batch_size, "batch_size")
        runnable, unit = simulator, 1
        if isinstance(simulator, JaxSimulator):
            runnable, unit = Vectorized(simulator), simulator.batch_size
        x64 = jax.dtypes.canonicalize_dtype(float).itemsize == 8
        self._task = _Task(runnable, unit, x64, self.timeout, _process())
        self._seconds, self._count = 0.0, 0
        self._isolated: Isolated | None = None

    @property
    def typical_seconds(self) -> float:
        """The mean time of the runs so far."""
        return self._seconds / max(self._count, 1)

    def run(
        self,
        jobs: Mapping[int, Job],
        on_run: Callable[[int, Run], None],
        on_batch: Callable[[], None] = lambda: None,
        *,
        stop: Callable[[], bool] = lambda: False,
        alone: bool = False,
    ) -> None:
        """Make the numbered runs. `on_run` sees every one that finishes, even if this raises.

        Once `stop()` holds, no more are begun. With `alone`, no run shares another's fate.
        """

        def report(index: int, run: Run) -> None:
            seed = jobs[index][1]
            words = {"entropy": seed.entropy, "spawn_key": [*seed.spawn_key]}
            on_run(index, run._replace(seed=words))

        task = self._task._replace(unit=1) if alone else self._task
        if self.executor is None:
            self._run_here(task, jobs, report, on_batch, stop)
        else:
            _Dispatch(self, self.executor, task, jobs, report, alone).run(on_batch, stop)

    def each(self, jobs: Sequence[Job]) -> list[Run]:
        """A few runs, each on its own."""
        runs: dict[int, Run] = {}
        self.run(dict(enumerate(jobs)), runs.__setitem__, alone=True)
        return [runs[index] for index in range(len(jobs))]

    def close(self) -> None:
        """End any workers that took the place of a broken pool's."""
        if self._isolated is not None:
            self._isolated.shutdown(cancel_futures=True)

    def _run_here(
        self,
        task: _Task,
        jobs: Mapping[int, Job],
        on_run: Callable,
        on_batch: Callable,
        stop: Callable,
    ) -> None:
        saved = last = time.monotonic()
        waiting, runs = 0, task.runs(list(jobs.values()))
        for made, (index, run) in enumerate(zip(jobs, runs, strict=True), 1):
            on_run(index, run)
            now, between = time.monotonic(), made % task.unit == 0
            self._count_time(now - last, 1)
            waiting, last = waiting + 1, now
            if waiting == self._batch_size or (between and now - saved > _BATCH_SECONDS):
                on_batch()
                waiting, saved = 0, now
            if between and stop():
                break
        on_batch()

    def _count_time(self, seconds: float, runs: int) -> None:
        self._seconds, self._count = self._seconds + seconds, self._count + runs

    def _size(self, total: int) -> int:
        if self._batch_size is not None:
            return self._batch_size
        affordable, unit = _BATCH_SECONDS * self._count / (self._seconds + 1e-9), self._task.unit
        return max(1, min(int(affordable), total // _MIN_BATCHES) // unit) * unit


class _Dispatch:
    """One call's runs on an executor. A death is blamed on a run only if no other could cause it.

    A broken process pool gives way to `Isolated` workers. Dask blames every task that a killed
    worker held, so those are made again once nothing else is running.
    """

    def __init__(
        self,
        runner: Runner,
        executor: Executor,
        task: _Task,
        jobs: Mapping[int, Job],
        on_run: Callable[[int, Run], None],
        alone: bool,
    ) -> None:
        self._runner, self._executor, self._task = runner, executor, task
        self._jobs, self._on_run = jobs, on_run
        self._queue, self._suspects = deque(jobs), deque[int]()
        self._singles = set(jobs if alone else ())  # runs that get a task of their own
        self._pending: dict[Future, list[int]] = {}
        self._solitary: Future | None = None  # the last task that ran with no other

    def run(self, on_batch: Callable[[], None], stop: Callable[[], bool]) -> None:
        pending = self._pending
        try:
            while pending or ((self._queue or self._suspects) and not stop()):
                try:
                    if not stop():
                        self._fill()
                except (BrokenExecutor, OSError, ValueError):  # a breaking pool raises any of them
                    if not self._broke():
                        raise
                done = wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done
                if broke := self._broke():
                    self._collect_successes()
                else:
                    for future in done:
                        self._collect(future)
                on_batch()
                if broke:
                    self._isolate()
                for future in [future for future in pending if stop() and future.cancel()]:
                    del pending[future]
        finally:
            for future in pending:
                future.cancel()
            self._collect_successes()

    def _fill(self) -> None:
        isolated = self._runner._isolated
        while self._queue and len(self._pending) < (isolated.workers if isolated else _MAX_PENDING):
            single = self._queue[0] in self._singles
            self._submit(self._queue, 1 if single else self._runner._size(len(self._jobs)))
        if self._suspects and not self._pending:
            self._solitary = self._submit(self._suspects, 1)

    def _submit(self, queue: deque[int], size: int) -> Future:
        work = [self._jobs[index] for index in itertools.islice(queue, size)]
        executor = self._runner._isolated or self._executor
        future = submit(executor, _run_batch, self._task, work, uuid.uuid4().hex)
        self._pending[future] = [queue.popleft() for _ in work]
        return future

    def _collect(self, future: Future) -> None:
        error, batch = future.exception(), self._pending[future]
        in_lane = isinstance(error, BrokenExecutor) and self._runner._isolated is not None
        if error is None:
            runs, seconds = future.result()
            self._runner._count_time(seconds, len(runs))
        elif not in_lane and type(error).__name__ != "KilledWorker":
            error.add_note(_NOT_A_RUN)
            raise error
        elif len(batch) > 1:
            self._singles.update(batch)
            self._queue.extendleft(reversed(batch))
            runs = batch = []
        elif in_lane or future is self._solitary or len(self._jobs) == 1:
            runs = [Run(self._jobs[batch[0]][0], None, DIED)]
        else:
            self._suspects += batch
            runs = batch = []
        del self._pending[future]
        for index, run in zip(batch, runs, strict=True):
            self._on_run(index, run)

    def _collect_successes(self) -> None:
        for future in [future for future in self._pending if future.done()]:
            if not future.cancelled() and future.exception() is None:
                self._collect(future)

    def _broke(self) -> bool:
        return self._runner._isolated is None and is_broken(self._executor)

    def _isolate(self) -> None:
        self._queue.extendleft(reversed([i for batch in self._pending.values() for i in batch]))
        self._pending.clear()
        workers = self._runner._isolated = Isolated(self._executor)
        # A worker that cannot even load the simulator would die for every run.
        for _attempt in range(2):
            if (error := workers.submit(_run_batch, self._task, [], "").exception()) is None:
                return
        if error is not None:
            error.add_note(_NOT_A_RUN)
            raise error


def _process() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _run_batch(task: _Task, jobs: Sequence[Job], attempt: str) -> tuple[list[Run], float]:
    """`attempt` is unique, so that Dask makes a run again instead of recalling its result."""
    started, runs = time.monotonic(), list[Run]()
    while len(runs) < len(jobs):
        try:
            for run in task.runs(jobs[len(runs) :]):
                runs.append(run)
        except SystemExit:
            group = jobs[len(runs) :][: task.unit]
            runs += [Run(parameters, None, traceback.format_exc()) for parameters, _ in group]
    return runs, time.monotonic() - started
