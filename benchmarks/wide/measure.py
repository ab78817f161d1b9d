"""Time one side of one case in a process of its own, so that a first call is a first call."""

import multiprocessing
import re
import resource
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.wide.case import Data

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["bayeskme", "bayeskme.learning", "pandas"])
_PLAIN_MEMORY = 12 * 2**30
_WARM_SECONDS = 0.1  # the best repeat counts; short calls get at least three


@dataclass
class Timing:
    first: float = np.nan
    warm: float = np.nan
    megabytes: float = np.nan  # the rise of the peak resident size during the first call
    value: np.ndarray | None = None
    stopped: str = ""  # why there is no time


def _peak(reset=False):
    """Linux's high-water mark of the resident size, in MB."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _timed(call):
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def _work(pipe, build, cell, plain, long):
    warnings.simplefilter("ignore")
    call = build(Data(*cell))[plain]
    if call is None:
        return pipe.send(Timing(stopped="none"))
    if plain:
        resource.setrlimit(resource.RLIMIT_DATA, (_PLAIN_MEMORY, _PLAIN_MEMORY))
    pipe.send("ready")
    try:
        before = _peak(reset=True)
        first, value = _timed(call)
    except MemoryError:
        return pipe.send(Timing(stopped="out of memory"))
    except ValueError as refusal:
        return pipe.send(Timing(stopped=f"refused: {refusal}"))
    pipe.send("called")
    megabytes, times = _peak() - before, []
    while first < long and sum(times) < (_WARM_SECONDS if len(times) > 2 else 1):
        times.append(_timed(call)[0])
    numbers = np.asarray(value) if isinstance(value, float | np.ndarray) else None
    return pipe.send(Timing(first, min(times, default=first), megabytes, numbers))


def measure(build, cell, *, plain, patience, long):
    """Time our side or the plain one of a cell `(n, d, frames, seed)`.

    A first call is stopped after `patience` seconds. One of over `long` seconds is not repeated.
    """
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_work, args=(sender, build, cell, plain, long))
    process.start()
    sender.close()
    try:
        while not isinstance(message := receiver.recv(), Timing):
            if message == "ready" and not receiver.poll(patience):
                return Timing(first=patience, warm=patience, stopped="stopped")
        return message
    except EOFError:
        return Timing(stopped="failed")
    finally:
        process.kill()
        process.join()
