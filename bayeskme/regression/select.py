"""Searches for a minimum."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from bayeskme.numerics.precision import Array, constant, namespace


def minimize_on_log_grid(
    scores: Callable[[Array], Array], low: Array, high: Array, *, size: int = 25, rounds: int = 3
) -> Array:
    """The positive value with the least score, by grids that zoom in. `scores` is vectorised."""
    for _ in range(rounds):
        grid = low * (high / low) ** np.linspace(0, 1, size)
        values = scores(grid)
        xp = namespace(values)
        grid = xp.asarray(grid)
        best = xp.argmin(xp.where(xp.isnan(values), xp.inf, values))
        low, high = grid[xp.maximum(best - 1, 0)], grid[xp.minimum(best + 1, size - 1)]
    return constant(grid[best])


def coordinate_search(
    loss: Callable[[np.ndarray], float], factors: Sequence[float], gain: float, reach: int = 4
) -> np.ndarray:
    """The multipliers, each a power of its factor up to `reach`, at a local minimum of the loss.

    A step must lower the loss by `gain`. A factor of 1 holds its multiplier at 1.
    """
    bases = np.asarray(factors, dtype=float)
    cached = cache(lambda powers: loss(bases ** np.array(powers)))
    axes = np.eye(len(bases), dtype=int)[bases != 1]
    at = np.zeros(len(bases), dtype=int)
    for _ in range(3):
        for step in (sign * axis for axis in axes for sign in (1, -1)):
            while abs(at + step).max() <= reach and (
                cached(tuple(at + step)) < cached(tuple(at)) - gain
            ):
                at = at + step
    return bases**at
