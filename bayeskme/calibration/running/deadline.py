"""Giving up on a call that hangs."""

import contextvars
import ctypes
import faulthandler
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_GRACE = 2.0  # seconds after a deadline in which a worker may still give up by itself
_deadlines: dict[int, float] = {}  # by thread, since a process has only one watchdog
_guard = threading.Lock()


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """The call's result, or None if it takes longer. It runs in a thread that can be abandoned."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    try:
        thread.join(seconds)
    finally:
        if not (finished := outcome.done()):
            _stop(thread.ident or 0)
    return outcome.result() if finished else None


def _stop(thread: int) -> None:
    """End the thread at its next line of Python, and the programs that it is waiting for."""
    if (top := sys._current_frames().get(thread)) is None:
        return
    waiting = [f for f, _ in traceback.walk_stack(top) if f.f_globals is vars(subprocess)]
    programs = {v for f in waiting for v in f.f_locals.values() if isinstance(v, subprocess.Popen)}
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
    for program in programs:
        program.kill()


@contextmanager
def or_exit(seconds: float) -> Iterator[None]:
    """End this process if it is stuck here: compiled code that holds the GIL stops `within` too."""
    _watch(time.monotonic() + seconds + _GRACE)
    try:
        yield
    finally:
        _watch(None)


def _watch(deadline: float | None) -> None:
    with _guard:
        _deadlines.pop(threading.get_ident(), None)
        if deadline is not None:
            _deadlines[threading.get_ident()] = deadline
        if _deadlines:
            left = max(min(_deadlines.values()) - time.monotonic(), _GRACE)
            faulthandler.dump_traceback_later(left, exit=True, file=2)
        else:
            faulthandler.cancel_dump_traceback_later()
