"""Timing, memory and table helpers shared by the benchmarks."""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any


def best_time(call: Callable[[], Any], repeats: int = 3, warm_up: bool = True) -> float:
    """The fastest of several calls, in seconds."""
    if warm_up:
        call()
    return min(timed(call)[0] for _ in range(repeats))


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _with_peak(function: Callable, *args: Any) -> tuple[Any, float]:
    return function(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_fresh_process(function: Callable, *args: Any) -> tuple[Any, float]:
    """The result, and the peak memory in GB of a new process that computed it."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_with_peak, function, *args).result()


def row(*cells: Any) -> None:
    """Print a row of a Markdown table."""
    texts = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def main(*studies: Callable[..., None]) -> None:
    """Run the studies named on the command line, or all; `name=value` sets an argument."""
    by_name = {study.__name__: study for study in studies}
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", help=f"any of {list(by_name)}, and name=value")
    words = parser.parse_args().words
    pairs = [word.split("=") for word in words if "=" in word]
    options = {name: int(value) if value.isdigit() else value for name, value in pairs}
    for name in [word for word in words if "=" not in word] or by_name:
        print(f"\n## {name}: {by_name[name].__doc__}")
        by_name[name](**options)
