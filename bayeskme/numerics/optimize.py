"""Searches for a minimum."""

from collections.abc import Callable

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
