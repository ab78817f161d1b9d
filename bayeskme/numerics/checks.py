"""Checks on scalar arguments, each with an error that names the cause."""

import itertools
import numbers
import sys
import traceback
from collections.abc import Collection
from typing import Any

import numpy as np

from bayeskme.numerics.precision import Array, as_float, is_traced

DENSE_LIMIT = 10_000  # rows; a factorisation holds a few n-by-n matrices of 800 MB each


def positive(value: Any, name: str, *, or_zero: bool = False, or_infinite: bool = False) -> Array:
    """The value as floats, which must be above 0. Traced values pass unchecked."""
    try:
        array = as_float(value)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be a number, not {value!r}.") from None
    if not is_traced(array):
        valid = (array >= 0 if or_zero else array > 0) & (np.isfinite(array) | or_infinite)
        if not valid.all():
            raise ValueError(
                f"`{name}` must be a {'non-negative' if or_zero else 'positive'} number, "
                f"not {value!r}."
            )
    return array


def count(value: Any, name: str, minimum: int = 1) -> int:
    """The value as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {value}.")
    return int(value)


def probability(value: Any, name: str = "prob") -> float:
    """The value as a float strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must lie strictly between 0 and 1, like 0.95, not {value!r}.")
    return float(value)


def one_of(value: Any, name: str, options: Collection[str]) -> None:
    """Refuse a value that is not among the options."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, options))}, not {value!r}.")


def enough_rows(rows: int, name: str, minimum: int, purpose: str) -> None:
    """Refuse a sample that is too small for the purpose."""
    if rows < minimum:
        raise ValueError(f"`{name}` has {rows} row(s), but needs at least {minimum} for {purpose}.")


def dense_size(rows: int, what: str, alternative: str, limit: int = DENSE_LIMIT) -> None:
    """Refuse, before any work, a method that needs n-by-n memory for too large an n."""
    if rows > limit:
        raise ValueError(
            f"{what} needs n-by-n memory and is limited to {limit:,} rows, but got {rows:,}. "
            f"{alternative}"
        )


def few_pairs(rows: int, what: str, limit: int, alternative: str) -> None:
    """Refuse, before any work, an exact sum over so many pairs that it would take hours."""
    if rows > limit:
        raise ValueError(
            f"{what} visits every pair of rows and is limited to {limit:,}, but got {rows:,}. "
            f"{alternative}"
        )


def require_concrete(*values: Any, what: str = "This call", remedy: str = "") -> None:
    """Refuse values that belong to a caller's `jit`, `grad`, `vmap` or NumPyro model."""
    if is_traced(values):
        raise TypeError(
            f"{what} needs concrete data, but got traced values. "
            f"{remedy or 'Call it outside `jit`, `grad` and `vmap`.'}"
        )


def pair(value: Any, name: str) -> tuple[Any, Any]:
    """An argument that holds one entry for each of two samples."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"`{name}` must be a pair: ({name}_x, {name}_y).")
    return value[0], value[1]


def user_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the first line outside bayeskme."""
    frames = traceback.walk_stack(sys._getframe(1))
    ours = (frame.f_globals.get("__name__", "").startswith("bayeskme.") for frame, _ in frames)
    return 1 + sum(itertools.takewhile(bool, ours))
