"""Making many runs, here or on an executor, and reporting each as soon as it is known."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any

import jax

from bayeskme.calibration.runs import Run
from bayeskme.calibration.simulators import JaxSimulator, Job, Vectorized, run_each
from bayeskme.numerics import checks

_BATCH_SECONDS = 0.5  # of simulator time; a slower run is a batch of its own
_MAX_PENDING = 1024  # batches handed to an executor at once
_MIN_BATCHES = 64  # an executor's work is split at least this finely, to keep its workers busy


class Runner:
    """A simulator and the place where it runs. Batches never change what a run gives."""

    def __init__(self, simulator: Any, executor: Executor | None, batch_size: int | None) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(
                "`executor` must be a `concurrent.futures.Executor`, such as a "
                f"`ProcessPoolExecutor` or Dask's `client.get_executor()`, not {executor!r}."
            )
        self.simulator, self.executor = simulator, executor
        self._batch_size = None if batch_size is None else checks.count(batch_size, "batch_size")
        self._x64 = jax.dtypes.canonicalize_dtype(float).itemsize == 8
        self._runnable, self._unit = simulator, 1
        if isinstance(simulator, JaxSimulator):
            self._runnable, self._unit = Vectorized(simulator), simulator.batch_size
        self._seconds, self._count = 0.0, 0

    def run(
        self,
        jobs: Mapping[int, Job],
        on_run: Callable[[int, Run], None],
        on_batch: Callable[[], None] = lambda: None,
    ) -> None:
        """Make the numbered runs. `on_run` sees every one that finishes, even if this raises."""
        if self.executor is None:
            self._run_here(jobs, on_run, on_batch)
        else:
            self._run_on(self.executor, jobs, on_run, on_batch)

    def _run_here(self, jobs: Mapping[int, Job], on_run: Callable, on_batch: Callable) -> None:
        started, waiting = time.monotonic(), 0
        runs = run_each(self._runnable, list(jobs.values()), self._x64)
        for index, run in zip(jobs, runs, strict=True):
            on_run(index, run)
            waiting += 1
            slow = time.monotonic() - started > _BATCH_SECONDS and waiting % self._unit == 0
            if waiting == self._batch_size or slow:
                on_batch()
                started, waiting = time.monotonic(), 0
        on_batch()

    def _run_on(
        self, executor: Executor, jobs: Mapping[int, Job], on_run: Callable, on_batch: Callable
    ) -> None:
        queue = deque(jobs)
        pending: dict[Future, list[int]] = {}

        def collect(future: Future) -> None:
            if isinstance(error := future.exception(), Exception):
                error.add_note(
                    "This came from `executor`, not from a run. For a process pool, define "
                    "`simulator` at the top of an importable module, not in a notebook or lambda."
                )
            runs, seconds = future.result()
            self._seconds, self._count = self._seconds + seconds, self._count + len(runs)
            for index, run in zip(pending[future], runs, strict=True):
                on_run(index, run)
            del pending[future]

        try:
            while queue or pending:
                while queue and len(pending) < _MAX_PENDING:
                    batch = [queue.popleft() for _ in range(min(self._size(len(jobs)), len(queue)))]
                    work = [jobs[index] for index in batch]
                    pending[executor.submit(_run_batch, self._runnable, work, self._x64)] = batch
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    collect(future)
                on_batch()
        finally:
            for future in [future for future in pending if not future.cancel()]:
                if future.done() and future.exception() is None:
                    collect(future)

    def _size(self, total: int) -> int:
        if self._batch_size is not None:
            return self._batch_size
        affordable = int(_BATCH_SECONDS * self._count / (self._seconds + 1e-9))
        return max(1, min(affordable, total // _MIN_BATCHES) // self._unit) * self._unit


def _run_batch(simulator: Any, jobs: Sequence[Job], x64: bool) -> tuple[list[Run], float]:
    started = time.monotonic()
    return list(run_each(simulator, jobs, x64)), time.monotonic() - started
