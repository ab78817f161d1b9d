"""The search for places where two samples differ most, relative to noise."""

import itertools
from collections.abc import Sequence

import numpy as np

from bayeskme.discrepancy.design import Design
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.partition import cell_means, cell_members, centre_within
from bayeskme.numerics.precision import safe_divide
from bayeskme.numerics.randomness import subset

_SEARCH_ROWS = 10_000  # of each sample
_STARTS = 256  # from each sample
_STEPS = 5  # uphill; in many columns no row lies near the best place
_DISTINCT = 0.2  # the most that two locations' kernel values may correlate
# Steps towards the nearby rows' centre, and along the gap between the two samples' centres.
_MOVES = np.array(list(itertools.product([0, 0.5, 1], [0, 0.5, -0.5, 2, -2])))


def search_locations(
    kernels: Sequence[Kernel], rows: np.ndarray, design: Design, numeric: np.ndarray, count: int
) -> tuple[Kernel, np.ndarray]:
    """The kernel with the strongest place, and up to `count` distinct places under it."""
    kept = _from_each_sample(design, _SEARCH_ROWS)
    rows, design = rows[kept], design.take(kept)
    starts = rows[_from_each_sample(design, _STARTS)]
    searches = (_Search(kernel, rows, design, numeric, starts) for kernel in kernels)
    search = max(searches, key=lambda search: search.start_strengths.max())
    return search.kernel, search.places(count)


def _from_each_sample(design: Design, size: int) -> np.ndarray:
    return np.concatenate([rows[subset(len(rows), size)] for rows in cell_members(design.sample)])


class _Search:
    """A greedy choice among starting rows, each then moved uphill in its numeric columns."""

    def __init__(
        self,
        kernel: Kernel,
        rows: np.ndarray,
        design: Design,
        numeric: np.ndarray,
        starts: np.ndarray,
    ) -> None:
        self.kernel, self.rows, self.numeric, self.starts = kernel, rows, numeric, starts
        self.slots = design.slots(batched=False)
        self.grouped = not np.array_equal(self.slots.of_row, np.arange(len(rows)))
        self.shares = (design.sample == np.arange(2)[:, None]) * design.row_weights
        self.contrast = centre_within(self.slots.sample[:, None] * 1.0, self.slots.stratum)[:, 0]
        self.start_values = self._values(starts)
        # The noise of one more unit, so that a place holding a row or two cannot win by luck.
        reach = np.ptp(self._within(self.start_values))
        self.floor = reach**2 * np.mean(self.contrast**2)
        self.start_strengths = self._strengths(self.start_values)

    def places(self, count: int) -> np.ndarray:
        places: list[np.ndarray] = []
        taken = self.start_values[:, :0]
        while len(places) < count:
            allowed = _distinct(self.start_values, taken)
            if places:
                allowed &= np.ptp(self.start_values, axis=0) > 0
            if not allowed.any():
                break
            start = self.starts[np.where(allowed, self.start_strengths, -1).argmax()]
            places.append(self._climb(start, taken))
            taken = self._values(np.array(places))
        return np.array(places)

    def _values(self, places: np.ndarray) -> np.ndarray:
        """Each piece's mean kernel value at each place, less the mean over pieces."""
        values = Gram(self.kernel, self.rows, places).dense()
        if self.grouped:
            values = cell_means(values, self.slots.of_row)
        values -= values.mean(axis=0)
        return values

    def _within(self, values: np.ndarray) -> np.ndarray:
        stratum = self.slots.stratum
        return centre_within(values, stratum) if np.ptp(stratum) else values

    def _strengths(self, values: np.ndarray) -> np.ndarray:
        """The difference between the samples, in standard deviations under relabelling."""
        variance = self.contrast**2 @ np.square(self._within(values))
        return safe_divide(np.abs(self.contrast @ values), np.sqrt(variance + self.floor))

    def _climb(self, place: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """Take the best of some mean-shift steps, until none makes the place stronger."""
        limits = self.rows.min(axis=0), self.rows.max(axis=0)
        for _ in range(_STEPS):
            nearness = Gram(self.kernel, self.rows, place[None]).dense()[:, 0]
            weights = self.shares * (nearness - nearness.min())
            pulls = weights @ (self.rows - place) * self.numeric
            x, y = safe_divide(pulls, weights.sum(axis=1, keepdims=True))
            centre = safe_divide(pulls.sum(axis=0), weights.sum())
            moved = (place + _MOVES @ np.array([centre, x - y])).clip(*limits)
            values = self._values(moved)
            strengths = self._strengths(values) * _distinct(values, taken)
            # Of moves that tie within rounding the first is made, whatever the units.
            best = (strengths >= strengths.max() * (1 - 1e-9)).argmax()
            if best == 0:
                break
            place = moved[best]
        return place


def _distinct(values: np.ndarray, taken: np.ndarray) -> np.ndarray:
    lengths = np.outer(*(np.sqrt(np.einsum("ij,ij->j", v, v)) for v in (values, taken)))
    return (values.T @ taken <= _DISTINCT * lengths).all(axis=1)
