"""Two samples pooled, and their unbiased MMD² under every relabelling at once."""

from typing import Any, NamedTuple

import numpy as np

from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read_groups
from bayeskme.numerics.precision import Array, namespace


class Design(NamedTuple):
    """The independent unit of each row of x and of y. A unit in both is a matched pair."""

    x: np.ndarray
    y: np.ndarray

    @staticmethod
    def read(groups: Any, rows_x: int, rows_y: int) -> "Design":
        if groups is None:
            checks.enough_rows(rows_x, "x", 2, "a comparison")
            checks.enough_rows(rows_y, "y", 2, "a comparison")
            return Design(np.arange(rows_x), rows_x + np.arange(rows_y))
        first, second = checks.pair(groups, "groups")
        design = Design(*read_groups({"groups[0]": (first, rows_x), "groups[1]": (second, rows_y)}))
        if min(design.counts) < 2:
            raise ValueError(
                f"`groups` must name at least 2 units per sample, not {design.counts}."
            )
        return design

    @property
    def units(self) -> np.ndarray:
        return np.concatenate(self)

    @property
    def counts(self) -> tuple[int, int]:
        return len(np.unique(self.x)), len(np.unique(self.y))

    @property
    def pairs(self) -> int:
        return sum(self.counts) - len(np.unique(self.units))

    @property
    def row_weights(self) -> np.ndarray:
        """Weights that sum to 1 over each unit's rows within a sample."""
        return np.concatenate([1 / np.bincount(units)[units] for units in self])


def relabelled_mmd_squared(gram: Gram, design: Design, first: Array, row_sums: Array) -> Array:
    """The unbiased MMD² for each column of `first`, which marks the rows of the first sample.

    Pairs of rows within a unit are left out, also from `row_sums`, which is K @ row weights.
    """
    (n, m), weights = design.counts, design.row_weights
    share = n / (n + m)
    # Centred labels keep the sums small, which float32 tiles need.
    dtype = gram.x.dtype
    labels = (first - dtype.type(share)) * weights.astype(dtype)[:, None]
    total = weights @ row_sums
    linear = (row_sums - total / (n + m)).astype(dtype) @ labels
    quadratic = gram.quadratic(labels, design.units)
    within_x = quadratic + 2 * share * linear + share**2 * total
    within_y = quadratic - 2 * (1 - share) * linear + (1 - share) ** 2 * total
    between = (total - within_x - within_y) / 2
    return (
        within_x / (n * (n - 1)) + within_y / (m * (m - 1)) - 2 * between / (n * m - design.pairs)
    )


def rounding_error(gram: Gram, design: Design) -> Array:
    """How far apart two relabelled statistics can be when they are in truth equal."""
    xp, (n, m) = namespace(gram.x, gram.kernel), design.counts
    return xp.abs(gram.diagonal()).mean() * (
        1e-14 + 8 * xp.finfo(gram.x.dtype).eps * (1 / n + 1 / m)
    )
