"""Time every public call: `python -m benchmarks.wide [CASE or MODULE ...] [--n ...] [--d ...]`."""

import argparse
import importlib
import math
import pkgutil

import numpy as np

from benchmarks.wide import cases
from benchmarks.wide.case import CASES
from benchmarks.wide.measure import measure

SIZES = (100, 2_000, 10_000)
_SLACK = 1.5  # for caches and noise, in the check of growth
_RUNTIME_MB = 150  # JAX's compiler, which a smaller size may not have loaded


def seconds(value):
    return "" if math.isnan(value) else f"{value * 1e3:.3g} ms" if value < 1 else f"{value:.3g} s"


def gap(ours, plain):
    if ours is None or plain is None or ours.shape != plain.shape:
        return ""
    return f"{np.abs(ours - plain).max() / np.abs(plain).max():.0e}"


def misses(case, n, ours, plain, earlier):
    """The targets that this cell misses. `earlier` has the timings of smaller sizes."""
    found = [ours.stopped] if ours.stopped else []
    if ours.warm > plain.warm + (1e-3 if n < 2_000 else 0):
        found.append("SLOWER")
    if n == case.large and (sizes := [size for size in earlier if 2_000 <= size <= n / 5]):
        growth, before = n / sizes[-1], earlier[sizes[-1]]
        if ours.warm > _SLACK * before.warm * growth**case.power:
            found.append("TIME GROWTH")
        if ours.megabytes - _RUNTIME_MB > _SLACK * before.megabytes * growth**case.memory_power:
            found.append("MEMORY GROWTH")
    return found


def run(name, case, d, options):
    earlier = {}
    sizes = options.n or sorted({*SIZES, case.large})
    for n in (n for n in sizes if n <= case.large):
        limits = {"patience": options.patience, "long": options.long}
        cell = (n, d, False, options.seed)
        ours = measure(case.build, cell, plain=False, **limits)
        frames = None
        if ours.warm < 0.25:  # beyond that, reading a frame is lost in the noise
            frames = measure(case.build, (n, d, True, options.seed), plain=False, **limits)
        limits["patience"] = max(1.5, options.lead * np.nan_to_num(ours.warm))
        plain = measure(case.build, cell, plain=True, **limits)
        above = ">" if plain.stopped == "stopped" else ""
        columns = [
            *(name, f"{n:,}", d, seconds(ours.first), seconds(ours.warm)),
            *((seconds(frames.first), seconds(frames.warm)) if frames else ("", "")),
            f"{ours.megabytes:.0f}",
            above + seconds(plain.warm) or plain.stopped,
            "" if math.isnan(plain.warm) else f"{above}{plain.warm / ours.warm:.3g}",
            gap(ours.value, plain.value),
            ", ".join(misses(case, n, ours, plain, earlier)),
        ]
        print("| " + " | ".join(map(str, columns)) + " |", flush=True)
        earlier[n] = ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases or modules of cases; all by default")
    parser.add_argument("--n", type=int, nargs="+")
    parser.add_argument("--d", type=int, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=60, help="seconds allowed to our call")
    parser.add_argument("--lead", type=float, default=2, help="stop a plain call this far behind")
    parser.add_argument("--long", type=float, default=3, help="do not repeat a call this slow")
    options = parser.parse_args()
    for module in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}."):
        importlib.import_module(module.name)
    print(
        "| Call | n | d | First | Warm | Frames: first | Warm | MB | Plain | Ratio | Gap | Miss |"
    )
    print("|---" * 12 + "|")
    for name, case in CASES.items():
        labels = {name, name.split("__")[0], case.build.__module__.rpartition(".")[2]}
        if not options.names or labels & set(options.names):
            for d in case.widths:
                if not options.d or d in options.d:
                    run(name, case, d, options)


if __name__ == "__main__":
    main()
