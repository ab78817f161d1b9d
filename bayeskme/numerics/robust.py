"""Summaries of a table that do not depend on its units, origin, or the order of rows or columns."""

from typing import NamedTuple

import numpy as np

from bayeskme.numerics.precision import Array, constant, namespace, safe_divide


def positive_median(values: Array, floor: Array = 0.0) -> Array:
    """The median along the last axis of the values above `floor`; 0 if there are none."""
    xp = namespace(values, floor)
    size = values.shape[-1]
    skipped = (values <= floor).sum(axis=-1, keepdims=True)
    middle = xp.concatenate([skipped + size - 1, skipped + size], axis=-1) // 2
    pair = xp.take_along_axis(xp.sort(values, axis=-1), xp.minimum(middle, size - 1), axis=-1)
    return xp.where(skipped[..., 0] < size, pair.mean(axis=-1), 0)


class Standardized(NamedTuple):
    """A table as `centre + scale * values`. A constant column has scale 0 and values 0."""

    values: Array
    centre: Array
    scale: Array

    def column_order(self) -> Array:
        """An order of the columns that only their contents decide; constant ones come last."""
        xp = namespace(self.values)
        fingerprint = xp.abs(xp.clip(self.values, -3.1, 2.9) + 0.37).mean(axis=0)
        key = xp.where(self.scale > 0, xp.round(fingerprint, 9), xp.inf)
        return xp.argsort(constant(key), stable=True)

    def row_order(self) -> Array:
        """An order of the rows that only their contents decide: along one oblique direction."""
        xp = namespace(self.values)
        direction = 1 / (xp.argsort(self.column_order()) + np.pi)
        return xp.argsort(constant(self.values @ direction))

    def representatives(self, size: int) -> Array:
        """The indices of at most `size` rows, evenly spaced in `row_order`."""
        rows = len(self.values)
        size = min(size, rows)
        return self.row_order()[((np.arange(size) + 0.5) * rows / size).astype(int)]


def standardize(points: Array) -> Standardized:
    """Centre each column on its median and scale it by its median non-zero deviation."""
    xp = namespace(points)
    columns = xp.asarray(points.T, dtype=float, **({"order": "C"} if xp is np else {}))
    ordered = xp.sort(columns, axis=1)
    centre = (ordered[:, (len(points) - 1) // 2] + ordered[:, len(points) // 2]) / 2
    deviations = columns - centre[:, None]
    rounding = 2 * xp.finfo(columns.dtype).eps * xp.abs(centre)[:, None]
    scale = positive_median(xp.abs(deviations), rounding)
    deviations *= safe_divide(1.0, scale)[:, None]
    return Standardized(deviations.T, centre, scale)
