"""The structure of an output, read from the observed one: its steps and channels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bayeskme.calibration.data.records import UNNAMED, Record


class Table(NamedTuple):
    """Steps, trials or subjects by channels. Each cell has its position in the flat output."""

    positions: np.ndarray  # -1 where nothing was seen
    channels: tuple[str, ...]
    rows: tuple[str, ...] = ()  # each step's date or name, if it has one

    @property
    def seen(self) -> np.ndarray:
        return self.positions >= 0

    def read(self, flat: np.ndarray) -> np.ndarray:
        """Shape `(..., steps, channels)`. An unseen cell repeats the last one that was seen."""
        steps = np.arange(len(self.positions))[:, None]
        latest = np.maximum.accumulate(np.where(self.seen, steps, self.seen.argmax(axis=0)))
        return flat[..., np.take_along_axis(self.positions, latest, axis=0)]


class Layout(NamedTuple):
    """How a flat output is made of `tables`. `shape` includes the unseen cells."""

    shape: tuple[int, ...]
    tables: tuple[Table, ...]

    @staticmethod
    def of(parts: Record, rows: Mapping[str, tuple[str, ...]] | None = None) -> "Layout":
        """Parts of equal length are the channels of one table; NaN is a value that was not seen.

        `rows` has the words for each part's rows.
        """
        tables, start = [], 0
        for group in by_length(parts):
            seen = ~np.isnan(as_table(group))
            positions = np.where(seen, start + seen.cumsum().reshape(seen.shape) - 1, -1)
            names = [_channel(n, at) for n, a in group.items() for at in np.ndindex(a.shape[1:])]
            if (used := np.flatnonzero(seen.any(axis=0))).size:
                words = {(rows or {}).get(name, ()) for name in group}
                steps = words.pop() if len(words) == 1 else ()
                tables.append(Table(positions[:, used], tuple(names[j] for j in used), steps))
            start += seen.sum()
        shapes = [as_table(group).shape for group in by_length(parts)]
        if list(parts) == [UNNAMED]:
            shapes = [parts[UNNAMED].shape]
        whole = shapes[0] if len(shapes) == 1 else (sum(a.size for a in parts.values()),)
        return Layout(whole, tuple(tables))

    @property
    def largest(self) -> Table:
        return max(self.tables, key=lambda table: table.seen.sum())

    @property
    def labels(self) -> list[str]:
        """A name for each flat value."""
        return [
            table.channels[j]
            + f" at {table.rows[step] if table.rows else f'row {step}'}" * (len(table.seen) > 1)
            for table in self.tables
            for step, j in np.argwhere(table.seen)
        ]


def by_length(parts: Record) -> list[Record]:
    """The parts, grouped by the length of their first axis."""
    groups: dict[tuple[int, ...], Record] = {}
    for name, array in parts.items():
        groups.setdefault(array.shape[:1], {})[name] = array
    return list(groups.values())


def as_table(group: Record) -> np.ndarray:
    """Parts of one length, side by side."""
    columns = [a.reshape(len(a) if a.ndim else 1, math.prod(a.shape[1:])) for a in group.values()]
    return np.hstack(columns, dtype=float)


def _channel(name: str, at: tuple[int, ...]) -> str:
    return f"{name}[:, {', '.join(map(str, at))}]" if at else name
