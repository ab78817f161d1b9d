"""What a case is, and what it reports.

A case is a generator function of a `World` and a NumPy generator. It makes public calls with
their default settings, and yields one finding for each interval, band or test:

    @case()
    def posterior(world, rng):
        ...
        yield covered("posterior.interval", post.interval(z), truth, post)
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.05
_SLACK = 1e-9  # a bound may miss the truth by its rounding error


class Finding(NamedTuple):
    """`kind` is "coverage", "level" or "power"; `value` is the share covered, or 1 if rejected."""

    call: str
    kind: str
    value: float
    reliable: bool
    width: float = np.nan


class Case(NamedTuple):
    run: Callable[..., Iterator[Finding]]
    share: float


CASES: dict[str, Case] = {}


def case(share: float = 1.0) -> Callable:
    """Register a case by its function's name. A costly one runs on only a `share` of the sets."""

    def register(run: Callable) -> Callable:
        CASES[run.__name__] = Case(run, share)
        return run

    return register


def covered(
    call: str, bounds: tuple, truth: Any, result: Any, *, jointly: bool = False, scale: float = 1.0
) -> Finding:
    """The share of the truth inside 95% bounds, or whether all of it is. `scale` is a unit."""
    lower, upper = map(np.asarray, bounds)
    slack = _SLACK * np.abs(truth)
    inside = (lower - slack <= truth) & (truth <= upper + slack)
    value = inside.all() if jointly else inside.mean()
    return Finding(
        call, "coverage", float(value), _reliable(result), np.mean(upper - lower) / scale
    )


def rejected(call: str, result: Any, *, null: bool = True) -> Finding:
    """Whether `result.p_value` rejects: a false alarm under a true `null`, and otherwise power."""
    kind, alarm = "level" if null else "power", not result.p_value > LEVEL
    return Finding(call, kind, float(alarm), _reliable(result))


def _reliable(result: Any) -> bool:
    return bool(getattr(result, "reliable", True))
