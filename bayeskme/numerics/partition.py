"""Work on entries that are sorted into cells, numbered from 0."""

import numpy as np

from bayeskme.numerics.precision import Array, namespace


def _order(cells: np.ndarray) -> np.ndarray:
    # NumPy sorts short integers in linear time.
    return np.argsort(cells.astype(np.min_scalar_type(cells.max())), kind="stable")


def cell_members(cells: np.ndarray) -> list[np.ndarray]:
    """The positions of each cell's entries, in order."""
    return np.split(_order(cells), np.bincount(cells).cumsum()[:-1])


def ranks_within(cells: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones are in the same cell."""
    order, counts = _order(cells), np.bincount(cells)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(cells)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def cell_means(values: Array, cells: np.ndarray) -> Array:
    """The mean row of each cell. No cell may be empty."""
    xp, counts = namespace(values), np.bincount(cells)
    running = xp.cumsum(values[_order(cells)], axis=0, dtype=float)[counts.cumsum() - 1]
    return xp.diff(running, axis=0, prepend=0.0) / counts[:, None]


def centre_within(values: Array, cells: np.ndarray) -> Array:
    """Each row less the mean row of its cell. Cells may have any labels."""
    cells = np.unique(cells, return_inverse=True)[1]
    return values - cell_means(values, cells)[cells]
