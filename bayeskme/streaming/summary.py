"""What a pass over batches keeps: the moments of k(z, X) at fixed points z, and a few rows.

Users' pickles of sketches name these classes and hold their fields.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.copies import independent_rows
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, align
from bayeskme.numerics.randomness import generator
from bayeskme.numerics.rounding import reconcile
from bayeskme.regression.features import inverse_root
from bayeskme.streaming.batches import Reservoir, pooled_sample, read_batches

_KEPT_ROWS = 2048
_BLOCK_ROWS = 4096


class Moments(NamedTuple):
    """The count, mean, sum of centred outer products and extremes of some vectors."""

    size: int
    mean: np.ndarray
    scatter: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def empty(width: int) -> "Moments":
        infinite = np.full(width, np.inf)
        return Moments(0, np.zeros(width), np.zeros((width, width)), infinite, -infinite)

    @staticmethod
    def of(values: np.ndarray) -> "Moments":
        """From one vector per column, which it overwrites."""
        mean, low, high = values.mean(axis=1), values.min(axis=1), values.max(axis=1)
        values -= mean[:, None]
        return Moments(values.shape[1], mean, values @ values.T, low, high)

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both sets of vectors, without cancellation (Chan et al., 1979)."""
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / max(size, 1)
        return Moments(
            size,
            self.mean + share * gap,
            self.scatter + other.scatter + self.size * share * np.outer(gap, gap),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )


class Summary(NamedTuple):
    """The moments of each kernel's values at its points, side by side, and a random sample.

    Several kernels take turns at the points. A row that was a point of two would stand out under
    both, and look like dependence.
    """

    kernels: tuple[Kernel, ...]
    points: np.ndarray
    schema: Schema
    moments: Moments
    sample: np.ndarray

    @staticmethod
    def of(
        batches: Any, kernels: Sequence[Kernel], points: np.ndarray, schema: Schema, fixed: Any
    ) -> "Summary":
        """One pass. The columns where `fixed` is true must keep the value of the first point."""
        checks.require_concrete(kernels, what="A sketch")
        moments, seen = Moments.empty(len(points)), schema
        sample, rng = Reservoir.empty(schema.width), generator(0)
        for rows, seen in read_batches(batches, schema):
            if (rows[:, fixed] != points[0, fixed]).any():  # perhaps only by rounding
                sites, rows = reconcile([points.copy(), rows], ~seen.categorical)
                moved = rows[:, fixed] != sites[0, fixed]
                _require_constant(moved, seen.select(fixed.nonzero()[0]))
            sample = sample.offered(rows, rng.random(len(rows)), _KEPT_ROWS)
            for at in range(0, len(rows), _BLOCK_ROWS):
                block = rows[at : at + _BLOCK_ROWS]
                parts = [Gram(k, own, block).dense() for k, own in _dealt(kernels, points)]
                moments = moments.merged(Moments.of(np.vstack(parts) if parts[1:] else parts[0]))
        return Summary(tuple(kernels), points, seen, moments, sample.rows)

    def aligned(self, other: "Summary") -> "Summary":
        """`other` in these columns and categories. Refuses other points or kernels."""
        points, schema = align(other.points, other.schema, self.schema, "other")
        if not np.array_equal(points, self.points):
            raise ValueError("`other` was sketched at different points. Give both the same `at`.")
        for mine, theirs in zip(self.kernels, other.kernels, strict=True):
            if not theirs.bind(schema).equals(mine.bind(schema)):
                raise ValueError(
                    f"`other` has a different kernel: {theirs} against {mine}. Give both the same."
                )
        sample, schema = align(other.sample, other.schema, schema, "other")
        return Summary(self.kernels, points, schema, other.moments, sample)

    def merged(self, other: "Summary") -> "Summary":
        other = self.aligned(other)
        counts = self.moments.size, other.moments.size
        sample = pooled_sample((self.sample, other.sample), counts, _KEPT_ROWS)
        return other._replace(moments=self.moments.merged(other.moments), sample=sample)

    def gram(self, index: int = 0) -> Gram:
        """A kernel among its own points."""
        return Gram(*_dealt(self.kernels, self.points)[index])

    def feature_map(self, index: int = 0) -> np.ndarray:
        """The Nyström map, from a kernel's values at the points to coordinates in their span."""
        whitener = inverse_root(self.gram(index).dense(), 1e-9)
        return whitener[:, whitener.any(axis=0)]

    @property
    def worth(self) -> float:
        """How many independent rows all are worth, judging by the copies among the kept ones."""
        size, kept = self.moments.size, len(self.sample)
        if kept < 2:
            return size
        copies = kept / independent_rows(self.sample) - 1  # of each kept row, among the kept
        return size / (1 + copies * (size - 1) / (kept - 1))

    def require_rows(self, minimum: int, purpose: str) -> None:
        if self.moments.size < minimum:
            raise ValueError(
                f"The sketch has {self.moments.size} row(s), but needs at least {minimum} for "
                f"{purpose}. Note that an iterator is empty after its first pass."
            )


def _dealt(kernels: Sequence[Kernel], points: np.ndarray) -> list[tuple[Kernel, np.ndarray]]:
    return [(kernel, points[i :: len(kernels)]) for i, kernel in enumerate(kernels)]


def _require_constant(changed: np.ndarray, schema: Schema) -> None:
    if changed.any():
        names = [schema.names[j] for j in np.flatnonzero(changed.any(axis=0))]
        raise ValueError(
            f"Columns {names} vary in the batches but not in `at`, so the default kernel has no "
            "scale for them. Pass a `kernel`, such as `default_kernel(sample_rows(batches))`."
        )
