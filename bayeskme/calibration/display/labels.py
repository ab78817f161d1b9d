"""What the axes of an observation stand for: dates, subjects, a frame's index or its columns."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from bayeskme.calibration.data.records import (
    UNNAMED,
    Record,
    as_frame,
    is_labelled,
    is_text,
    numeric,
)


class Axis(NamedTuple):
    """A dimension of some outputs, with any arrays of dates, text or numbers that label it."""

    name: str
    labels: dict[str, np.ndarray]

    @property
    def coordinate(self) -> np.ndarray | None:
        """The labels that name the axis, if it has any that tell every position apart."""
        return self.labels.get(self.name)

    @property
    def words(self) -> tuple[str, ...]:
        """Each position in words; none for an axis without labels."""
        columns = self.labels.values() if self.coordinate is None else [self.coordinate]
        return tuple(map(", ".join, zip(*map(as_text, columns), strict=True)))

    def equals(self, other: "Axis") -> bool:
        return list(self.labels) == list(other.labels) and all(
            np.array_equal(values, other.labels[name]) for name, values in self.labels.items()
        )


def as_text(labels: np.ndarray) -> list[str]:
    """Dates are written to the finest unit that any of them needs."""
    if labels.dtype.kind == "M":
        exact = (u for u in "Dms" if (labels.astype(f"M8[{u}]") == labels).all())
        unit: Any = next(exact, "auto")
        return np.datetime_as_string(labels, unit).tolist()
    if labels.dtype.kind == "m":
        return [str(label) for label in labels.astype("m8[us]").tolist()]
    return [str(label) for label in labels.tolist()]


def read_axes(given: Any, record: Record) -> dict[str, tuple[Axis, ...]]:
    """The axes of each numeric part of `record`, which was read from `given`.

    Parts of one length share their first axis, unless their own labels differ. Parts that are
    dates or text label the first axis of those as long as they are.
    """
    parts, numbers = _parts(given), numeric(record)
    if len(numbers) == 1 and not parts.keys() & numbers.keys():
        parts = dict.fromkeys(numbers, given)
    known: list[tuple[int, Axis]] = []

    def shared(axis: Axis, size: int) -> Axis:
        """The same axis as before, or a new one with a name of its own."""
        for length, other in known:
            if length == size and other.name.rstrip("_") == axis.name and other.equals(axis):
                return other
        name = axis.name
        while any(other.name == name for _, other in known):
            name += "_"
        labels = {name if old == axis.name else old: v for old, v in axis.labels.items()}
        known.append((size, Axis(name, labels)))
        return known[-1][1]

    def axes(name: str, shape: tuple[int, ...]) -> tuple[Axis, ...]:
        own = _own_axes(parts.get(name), shape)
        found = []
        for k, size in enumerate(shape):
            title, labels = own[k] if own else ("", {})
            is_column = k == 0 and sum(a.shape[:1] == (size,) for a in record.values()) > 1
            if is_column:
                texts = (n for n, a in record.items() if is_text(a) and a.shape == (size,))
                labels = labels | {n: _labels(parts.get(n, record[n])) for n in texts}
            default = "row" if is_column or (labels and k == 0) else f"{name}_dim_{k}"
            found.append(shared(Axis(title or _best(labels) or default, labels), size))
        return tuple(found)

    return {name: axes(name, array.shape) for name, array in numbers.items()}


def _parts(given: Any) -> dict[str, Any]:
    """The user's own objects, by the names that a record gives them."""
    if (frame := as_frame(given)) is not None:
        return {str(column.name): column.to_native() for column in frame.iter_columns()}
    if isinstance(given, Mapping):
        return {str(name): part for name, part in given.items()}
    return {} if is_labelled(given) else {UNNAMED: given}


def _own_axes(part: Any, shape: tuple[int, ...]) -> list[tuple[str, dict[str, np.ndarray]]]:
    """The name, if it has one, and the labels of each axis of a pandas or xarray object."""
    if getattr(part, "shape", None) != shape:
        return []
    if hasattr(part, "coords"):
        along = [(d, {n: c for n, c in part.coords.items() if c.dims == (d,)}) for d in part.dims]
        return [
            (str(dim), {str(n): _labels(c.to_numpy()) for n, c in coords.items()})
            for dim, coords in along
        ]
    index = _index_labels(part.index) if hasattr(part, "set_axis") else {}
    if (frame := as_frame(part)) is not None:
        return [("", index), ("", {"column": _labels([*map(str, frame.columns)])})]
    return [("", index)] if index else []


def _index_labels(index: Any) -> dict[str, np.ndarray]:
    """Each level of a pandas index, unless it only counts the rows."""
    if index.name is None and np.array_equal(index, np.arange(len(index))):
        return {}
    levels = {}
    for k, name in enumerate(index.names):
        values = _labels(index.get_level_values(k))
        default = "date" if values.dtype.kind == "M" else f"level_{k}" if k else "index"
        levels[default if name is None else str(name)] = values
    return levels


def _best(labels: dict[str, np.ndarray]) -> str:
    """The name of the labels that tell all positions apart, and dates before any others."""
    distinct = [name for name, values in labels.items() if len(np.unique(values)) == len(values)]
    return min(distinct, key=lambda name: labels[name].dtype.kind != "M", default="")


def _labels(values: Any) -> np.ndarray:
    """Dates of any kind as `datetime64` in their local time; numbers; anything else as text."""
    import pandas as pd

    index = pd.Index(values.to_list() if nw.dependencies.is_polars_series(values) else values)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.dtype.kind not in "biufmM":
        index = pd.Index([*map(str, index)])
        if not index.str.match(r"\d{4}-\d\d-\d\d").all():
            return index.to_numpy(str)
        offsets = index.str.extract(r"([+-]\d\d:\d\d)$", expand=False)
        with suppress(ValueError):
            index = pd.to_datetime(index, format="ISO8601", utc=offsets.nunique() > 1)
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        # The hour that repeats when clocks go back can be told apart only in UTC.
        local = index.tz_localize(None)
        index = local if local.nunique() == index.nunique() else index.tz_convert(None)
    array = index.to_numpy()
    return array.astype(str) if array.dtype.kind == "O" else array
