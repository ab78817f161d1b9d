"""The values that each column of an outcome can take, as far as a sample shows them."""

from typing import NamedTuple

import numpy as np

from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, constant, is_traced, namespace, safe_divide
from bayeskme.numerics.randomness import subset
from bayeskme.regression.smoother import Smoother

_ALWAYS_LEVELS, _MOST_LEVELS = 5, 30  # distinct values
_UNSEEN = 0.025  # the share of values seen once, which is the chance of a new one (Good, 1953)
_POINT_MASS = 3  # times as many rows as the average value has
_FITTED_ROWS = 2000  # enough to see how far a regression overshoots a bound


class Side(NamedTuple):
    """The lower end of each column. The upper end is the lower end of its negative."""

    least: Array  # of the sample
    bound: Array  # of all values, where `closed`
    closed: Array
    floor: Array  # of the conditional mean

    @staticmethod
    def of(least: Array, least_is_bound: Array, natural: Array) -> "Side":
        """`natural` is a bound that the kind of number suggests, or -inf."""
        xp = namespace(least, least_is_bound, natural)
        closed = least_is_bound | xp.isfinite(natural)
        bound = xp.where(closed & ~least_is_bound, natural, least)
        return Side(least, bound, closed, xp.where(closed, bound, -np.inf))

    def admit(self, values: Array) -> Array:
        """Values below the least that was seen are drawn in, to stay above the bound."""
        if not is_traced(self) and not self.closed.any():
            return values
        xp, gap = namespace(self, values), self.least - self.bound
        drawn_in = self.bound + safe_divide(gap**2, gap + xp.maximum(self.least - values, 0))
        return xp.where(self.closed & (values < self.least), drawn_in, values)


class Support(NamedTuple):
    """Bounds, whole numbers, and values that have a probability of their own. It traces."""

    lower: Side
    upper: Side
    levels: Array  # whether a column takes only the values that were seen
    whole: Array
    masses: Array  # (3, columns): values, such as 0 in spending, that many rows share; or NaN

    @staticmethod
    def of(
        y: Array, schema: Schema, smoother: Smoother | None, copies: Array | None = None
    ) -> "Support":
        """For outputs y and their regression. `copies` points each row to its first copy."""
        xp, rows = namespace(y), np.arange(len(y)) if copies is None else np.unique(copies)
        seen = xp.sort(constant(y)[rows], axis=0)
        starts = xp.pad(seen[1:] != seen[:-1], ((1, 1), (0, 0)), constant_values=True)
        distinct, single = starts[1:].sum(axis=0), (starts[1:] & starts[:-1]).mean(axis=0)
        levels = (distinct <= _ALWAYS_LEVELS) | (distinct <= _MOST_LEVELS) & (single <= _UNSEEN)
        levels, whole = levels | schema.categorical, (seen == seen.round()).all(axis=0)
        least, most = seen[0], seen[-1]
        values = xp.stack([least, most, 0 * least])
        heavy = xp.stack([(seen == v).sum(axis=0) for v in values]) * distinct
        heavy = heavy >= _POINT_MASS * len(seen)
        # Amounts are not negative, sizes are at least 1, and proportions are at most 1.
        below = xp.where(least >= 0, 1.0 * (whole & (least >= 1)), -np.inf)
        above = xp.where(most <= 0, 0.0, xp.where((least >= 0) & (most <= 1), 1.0, np.inf))
        bounded, fitted = levels | heavy[0] | heavy[1] | (least >= 0) | (most <= 0), None
        probes = subset(len(rows), _FITTED_ROWS)
        if smoother and (is_traced(bounded) or (bounded & ~schema.categorical).any()):
            shares = (
                smoother.shares if copies is None else np.bincount(copies, smoother.shares)[rows]
            )
            fitted = smoother.predict(y, smoother.x[rows[probes]])
        sides = []
        for sign, mass, natural in ((1, heavy[0], below), (-1, heavy[1], -above)):
            side = Side.of(smallest(sign * y), levels | mass, natural)
            if fitted is not None:
                own, fits = (sign * a - side.bound for a in (y[rows[probes]], fitted))
                side = side._replace(floor=side.floor + _margin(own, fits, shares[probes]))
            sides.append(side)
        return Support(sides[0], sides[1], levels, whole, xp.where(heavy, values, np.nan))

    def fixed(self, y: Array) -> Array:
        """Which entries are values that a shift or a change of scale would destroy."""
        return self.levels | (y[:, None] == self.masses).any(axis=1)

    def admit(self, values: Array, dither: Array) -> Array:
        """Possible values near these. A `dither` in (-½, ½) makes rounding unbiased."""
        xp = namespace(self, values, dither)
        values = -self.upper.admit(-self.lower.admit(values))
        if not is_traced(self) and not self.whole.any():
            return values
        return xp.where(self.whole, xp.round(values + dither), values)

    def admit_means(self, means: Array) -> Array:
        """A regression's predictions, held inside the bounds."""
        return namespace(self, means).clip(means, self.lower.floor, -self.upper.floor)


def smallest(values: Array) -> Array:
    """Each column's minimum, by position: compiled, the gradient of `min` can come out as NaN."""
    return namespace(values).take_along_axis(values, values.argmin(axis=0)[None], axis=0)[0]


def _margin(y: Array, fitted: Array, shares: Array) -> Array:
    """How far above a bound at 0 the mean stays, since a mean on the bound leaves no doubt.

    A fit that overshoots the bound cannot be believed within that distance of it. But the margin
    is no more than the outcome's average where the fit is lowest (an isotonic regression's first
    step), with one average row added.
    """
    xp = namespace(y, fitted, shares)
    order, counts = xp.argsort(constant(fitted), axis=0), xp.asarray(len(y) * shares / shares.sum())
    totals = xp.take_along_axis(counts[:, None] * y, order, axis=0).cumsum(axis=0)
    lowest = smallest((totals + totals[-1] / len(y)) / (counts[order].cumsum(axis=0) + 1))
    return xp.minimum(xp.maximum(-smallest(fitted), 0), lowest)
