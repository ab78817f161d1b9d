"""Leaving whole units out of a linear smoother, in closed form."""

from collections.abc import Callable

import numpy as np

from bayeskme.numerics.partition import renumbered
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.regression.ridge import LEAST_SLACK

_BATCH_ROWS = 2048  # of units of one size that are solved together


def without_units(
    residuals: Array, units: Array, factors: Callable[[np.ndarray], tuple[Array, Array]]
) -> Array:
    """Each row's error under a fit without its unit: (I - H_uu)⁻¹ r_u for each unit u.

    Args:
        residuals: The `(n, k)` errors of the fit to all rows.
        units: A label for each row.
        factors: For some rows, the two matrices for which the hat matrix H is left @ right.T.
    """
    if is_traced(residuals, units):  # the units' sizes may be unknown, so solve all at once
        xp, (left, right) = namespace(residuals, units), factors(np.arange(len(units)))
        blocks = (left @ right.T) * (units[:, None] == units[None])
        return xp.linalg.solve(xp.eye(len(units)) * (1 + LEAST_SLACK) - blocks, residuals)
    cells, found = renumbered(units), np.empty_like(residuals)
    sizes = np.bincount(cells)[cells]
    order = np.lexsort([cells, sizes])
    for size in np.unique(sizes):
        members = order[sizes[order] == size].reshape(-1, size)
        for rows in np.array_split(members, min(len(members), -(-members.size // _BATCH_ROWS))):
            left, right = (part.reshape(*rows.shape, -1) for part in factors(rows.ravel()))
            found[rows] = _solve(left, right.swapaxes(1, 2), residuals[rows])
    return found


def _solve(left: np.ndarray, right: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(I - left @ right)⁻¹ values for a stack of systems, through whichever side is smaller."""
    size, rank = left.shape[1:]
    identity = np.eye(min(size, rank)) * (1 + LEAST_SLACK)
    if size <= rank:
        return np.linalg.solve(identity - left @ right, values)
    return values + left @ np.linalg.solve(identity - right @ left, right @ values)
