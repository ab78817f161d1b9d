"""Run the cases on random data sets."""

import importlib
import pkgutil
import time
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.audit import cases
from benchmarks.audit.case import CASES, Finding
from benchmarks.audit.world import Conditions, World

for module in pkgutil.iter_modules(cases.__path__):
    importlib.import_module(f"{cases.__name__}.{module.name}")


def audit(name: str, seed: int, sets: int, fixed: dict | None = None) -> Iterator[dict]:
    """A record for each of one case's findings. Data set i depends only on the seed and i."""
    for index in range(round(sets * CASES[name].share)):
        yield from audit_one(name, seed, index, fixed)


def audit_one(name: str, seed: int, index: int, fixed: dict | None = None) -> list[dict]:
    """The findings on one data set. An exception is a finding of the kind "error"."""
    rng = np.random.default_rng([seed, index, zlib.crc32(name.encode())])
    conditions = replace(Conditions.draw(rng), **(fixed or {}))
    findings, error, start = [], "", time.process_time()
    with warnings.catch_warnings(action="ignore"):
        try:
            findings.extend(CASES[name].run(World(conditions, rng), rng))
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
            findings.append(Finding(name, "error", 1.0, False))
    shared = {"case": name, "set": index, "labels": conditions.labels, "easy": conditions.easy}
    shared |= {"error": error, "seconds": (time.process_time() - start) / max(len(findings), 1)}
    return [finding._asdict() | shared for finding in findings]
