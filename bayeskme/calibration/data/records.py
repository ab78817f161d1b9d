"""One run's output as named arrays: numbers, or text that labels their rows."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np

from bayeskme.numerics import checks

Record: TypeAlias = dict[str, np.ndarray]
UNNAMED = "output"  # the name of an output that is a bare array
_PLAIN = (np.ndarray, np.generic, float, dict)  # most runs give these, and narwhals is slow to ask


def as_frame(value: Any) -> Any:
    """A narwhals view of a pandas or polars frame; None for anything else."""
    if isinstance(value, _PLAIN):
        return None
    frame = nw.from_native(value, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def to_record(value: Any, name: str) -> Record:
    """Copy a number, array, frame or dict of them. Durations become seconds.

    Named parts may be dates or text as well.
    """
    checks.require_concrete(value, what=f"`{name}`")
    if (frame := as_frame(value)) is not None:
        value = {column.name: column.to_numpy() for column in frame.iter_columns()}
    elif is_labelled(value):
        value = value.to_dict()
    named = isinstance(value, Mapping)
    record = {}
    for label, part in (value if named else {UNNAMED: value}).items():
        array = _as_array(part)
        if array is None or (is_text(array) and not named):
            raise TypeError(
                f"`{name}` must hold real numbers, as an array, a frame or a dict of arrays, not "
                f"{part!r:.80}. Count or code any categories, and name parts of unlike shapes in a "
                "dict."
            )
        record[str(label)] = array
    return record


def is_labelled(value: Any) -> bool:
    """Whether it is a pandas series with names for its entries, as `frame.mean()` gives."""
    if isinstance(value, _PLAIN) or not nw.dependencies.is_pandas_like_series(value):
        return False
    return value.index.is_unique and all(isinstance(label, str) for label in value.index)


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    with suppress(TypeError, ValueError):
        array = np.array(value)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind == "m":
            return np.array(array / np.timedelta64(1, "s"))
        if array.dtype.kind == "M":
            return np.array(np.datetime_as_string(array, "auto"))
        if array.dtype.kind in "OU":  # `pd.NA != pd.NA` is neither true nor false
            items = [np.nan if v is None or str(v != v) != "False" else v for v in array.flat]
            if any(isinstance(v, str) or hasattr(v, "strftime") for v in items):
                with suppress(TypeError, ValueError):
                    return np.array(items, float).reshape(array.shape)
                return np.array([*map(str, items)]).reshape(array.shape)
            return np.array(items, float).reshape(array.shape)
    return None


def is_text(array: np.ndarray) -> bool:
    return array.dtype.kind == "U"


def numeric(record: Record) -> Record:
    """The record without its dates and text."""
    return {name: array for name, array in record.items() if not is_text(array)}


def is_finite(record: Record) -> bool:
    return all(np.isfinite(array).all() for array in numeric(record).values())


def fingerprint(record: Record | None) -> int:
    """A hash of the names and values, for use within one process."""
    return hash(tuple(sorted((name, a.tobytes()) for name, a in (record or {}).items())))


def from_record(record: Record) -> Any:
    """A bare array again, if it was one."""
    return record[UNNAMED] if list(record) == [UNNAMED] else record


def in_container(record: Record, like: Any) -> Any:
    """A copy of a record, held as `like` is: with its dates, and its index if that fits."""
    arrays = [array.copy()[()] for array in record.values()]
    if isinstance(like, Mapping):
        return dict(zip(like, map(_dated, arrays, like.values()), strict=True))
    if is_labelled(like):
        return type(like)(arrays, like.index)
    if (frame := as_frame(like)) is not None:
        parts = zip(frame.iter_columns(), map(np.atleast_1d, arrays), strict=True)
        columns = {column.name: _dated(array, column) for column, array in parts}
        held = nw.from_dict(columns, backend=nw.get_native_namespace(frame)).to_native()
    elif nw.dependencies.is_into_series(like):
        held = type(like)(_dated(arrays[0], like))
    else:
        return arrays[0]
    if hasattr(like, "set_axis") and len(held) == len(like):
        return held.set_axis(like.index)
    return held


def _dated(array: Any, like: Any) -> Any:
    """Text as dates again, and seconds as durations, if `like` holds those."""
    kind = np.asarray(like).dtype
    if kind.kind == "m":
        return (array * np.timedelta64(10**9, "ns")).astype(kind)
    return array.astype(kind) if kind.kind == "M" else array
