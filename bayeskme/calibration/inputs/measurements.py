"""The rows of a table that count as measurements, and which of them belong together."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from bayeskme.numerics import checks
from bayeskme.numerics.copies import copy_labels
from bayeskme.numerics.inputs import Schema, read, read_groups, read_vector, same_rows

_GAP = 10.0  # times the range of all other rows, which even Cauchy draws exceed only 1 time in 10
_LEAST_OTHERS = 10  # distinct values; a shorter design may well have one far dose
_LEAST_EVENTS = 3  # a rate of up to 3 in n often gives none at all


class Measurements(NamedTuple):
    """`x`, `y` and `units` are of the rows that are `kept`. Without groups, `units` is None."""

    x: np.ndarray
    y: np.ndarray
    units: np.ndarray | None
    kept: np.ndarray
    schema: Schema

    @property
    def problems(self) -> list[str]:
        """Why these rows cannot support an error bar."""
        counts = np.unique(self.y, return_counts=True)[1]
        if (events := len(self.y) - counts.max()) >= _LEAST_EVENTS:
            return []
        return [f"Only {events} value(s) of `y` differ from the rest, too few to show its noise."]

    def observed(self, y: np.ndarray | None = None) -> np.ndarray:
        """A value for each row of the user's table, with NaN for those that do not count."""
        values = np.full(len(self.kept), np.nan)
        values[self.kept] = self.y if y is None else y[self.kept]
        return values


def read_measurements(x: Any, y: Any, groups: Any, **others: Any) -> Measurements:
    """Copies of a row count once, and a slip of the hand is left out with a warning.

    `others` are further arguments with an entry for each row, whose labels must agree.
    """
    same_rows(x=x, y=y, groups=groups, **others)
    points, schema = read(x, "x")
    values = read_vector(y, "y", len(points))
    kept = np.ones(len(points), bool)
    if (copies := copy_labels(np.c_[points, values])) is not None:
        kept = np.isin(np.arange(len(points)), np.unique(copies, return_index=True)[1])
    far_x = _isolated(points[kept][:, ~schema.categorical])
    far_y = _isolated(values[kept, None])
    # A far input with a far outcome is a measurement of a steep curve.
    for row in np.flatnonzero(kept)[far_x != far_y]:
        kept[row] = False
        warnings.warn(
            f"Row {row} of `x` and `y` is left out: one of its values lies over {_GAP:.0f} times "
            "the other rows' range beyond them, so it would decide the fit alone. Correct it, or "
            "if it is right, take the logarithm of that column.",
            stacklevel=checks.user_stacklevel(),
        )
    units = None
    if groups is not None:
        labels = read_groups({"groups": (groups, len(points))})[0]
        units = np.unique(labels[kept], return_inverse=True)[1]
        if not units.any():
            raise ValueError("`groups` names a single unit, but an error bar needs at least 2.")
    return Measurements(points[kept], values[kept], units, kept, schema)


def _isolated(table: np.ndarray) -> np.ndarray:
    """Which rows hold a column's one value that lies far beyond all of its others."""
    far = np.zeros(len(table), bool)
    for column in table.T:
        if len(np.unique(column)) > _LEAST_OTHERS:
            row = np.abs(column - np.median(column)).argmax()
            others = np.delete(column, row)
            far[row] |= np.abs(others - column[row]).min() > _GAP * np.ptp(others)
    return far
