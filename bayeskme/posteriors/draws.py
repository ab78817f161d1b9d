"""Draws that agree with the bounds: Gaussian scores, sent through each value's own quantiles.

This is a Gaussian copula. An interval is the bounds at one |z|-score and a band is the bounds at
a larger one, so each holds its stated share of the draws, however skewed the bounds are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.randomness import Key, normal

_STEP, _STEPS = 0.125, 40  # the |z|-scores at which bounds are read; one in 2 million is beyond
_MIDDLE = 1.25  # a |z|-score; intervals of 80% and more lie outside it
_NEAR_ZERO = 1e-3  # bounds divide by their |z|-score


class Quantiles(NamedTuple):
    """Each value's quantiles at evenly spaced z-scores, along the first axis of `table`."""

    table: Array

    @staticmethod
    def of(centre: Array, bounds: Callable[[np.ndarray], tuple[Array, Array]]) -> "Quantiles":
        """From the `bounds` at several |z|-scores, which come along an axis before the centre's."""
        scores = _STEP * np.arange(_STEPS + 1.0).reshape(-1, *[1] * np.ndim(centre))
        sides = bounds(np.maximum(scores, _NEAR_ZERO))
        # Each bound allows for an unseen extreme on its own side, so the two do not meet at a
        # score of 0. That allowance is faded in, or the draws would have a hole in the middle.
        fade = np.maximum(1 - scores / _MIDDLE, 0) ** 2
        lower, upper = (side - fade * (side[0] - centre) for side in sides)
        xp = namespace(lower, upper)
        lower, upper = xp.minimum(lower, centre), xp.maximum(upper, centre)
        return Quantiles(xp.concatenate([lower[:0:-1], upper]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[1:]

    def at(self, scores: Array) -> Array:
        """The values at z-scores of shape `(draws, *shape)`, by linear interpolation."""
        xp = namespace(self.table, scores)
        places = xp.clip(scores / _STEP + _STEPS, 0, 2 * _STEPS)
        below = xp.minimum(places.astype(int), 2 * _STEPS - 1)
        at = below * self.table[0].size + np.arange(self.table[0].size).reshape(self.shape)
        rises = xp.diff(self.table, axis=0)
        return xp.take(self.table, at) + (places - below) * xp.take(rises, at)


def correlated_scores(root: Array, shape: tuple[int, ...], key: Key) -> Array:
    """Standard normals with the correlations of root @ root.T, in shape `(*shape, len(root))`."""
    normals, xp = normal(key, (*shape, root.shape[1])), namespace(root)
    # Far from the data a row is so small that its square underflows, or it is all 0.
    rows = safe_divide(root, xp.abs(root).max(axis=1, keepdims=True))
    lengths = safe_sqrt((rows**2).sum(axis=1, keepdims=True))
    return normals @ xp.where(lengths > 0, safe_divide(rows, lengths), root.shape[1] ** -0.5).T
