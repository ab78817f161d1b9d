"""Work on entries that are sorted into cells, numbered from 0."""

from typing import Any

import jax
import numpy as np
import scipy

from bayeskme.numerics.precision import Array, is_traced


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


def cell_sums(values: Array, cells: np.ndarray) -> Array:
    """The sum of each cell's entries or rows, in float64. No cell may be empty."""
    counts = np.bincount(cells)
    if is_traced(values):
        return jax.ops.segment_sum(values.astype(float), cells, len(counts))
    ordered = values[_order(cells)].astype(float, copy=False)
    if len(counts) == len(cells):
        return ordered
    return np.add.reduceat(ordered, counts.cumsum() - counts)


def summing(cells: np.ndarray, weights: np.ndarray | None = None, size: int | None = None) -> Any:
    """The sparse matrix that takes a weighted sum over the rows of each of `size` cells."""
    entries = np.ones(len(cells)) if weights is None else weights
    shape = size or cells.max() + 1, len(cells)
    return scipy.sparse.csc_array((entries, cells, np.arange(len(cells) + 1)), shape)


def cell_means(values: Array, cells: np.ndarray) -> Array:
    """The mean row of each cell. No cell may be empty."""
    return cell_sums(values, cells) / np.bincount(cells)[:, None]


def renumbered(labels: np.ndarray) -> np.ndarray:
    """Cells 0, 1, ... for any labels, in their sorted order."""
    return np.unique(labels, return_inverse=True)[1]


def effects_between(sums: Array, cells: np.ndarray) -> Array:
    """The a for which a[i] + a[j] best fits a symmetric matrix, over pairs in different cells.

    `sums` are the matrix's row sums over those pairs.
    """
    sizes = np.bincount(cells)
    others = len(cells) * (1 + 1e-9) - sizes  # nudged, since a cell can hold exactly half
    totals, slack = cell_sums(sums, cells), others - sizes
    whole = (totals / slack).sum() / (1 + (sizes / slack).sum())
    means = (totals / sizes - whole) / slack
    return means[cells] + (sums - (totals / sizes)[cells]) / others[cells]


def centre_within(values: Array, cells: np.ndarray) -> Array:
    """Each row less the mean row of its cell. Cells may have any labels."""
    cells = renumbered(cells)
    return values - cell_means(values, cells)[cells]
