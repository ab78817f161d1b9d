"""Folds for cross-validation and cross-fitting, as one fold number for each row."""

from collections.abc import Iterator

import numpy as np

from bayeskme.numerics.randomness import Key, generator

FOLDS = 5  # each fit keeps four fifths of the rows, for five times the work


def deal_folds(
    rows: int,
    count: int = FOLDS,
    *,
    units: np.ndarray | None = None,
    strata: np.ndarray | None = None,
    key: Key | None = None,
) -> np.ndarray:
    """Deal the rows out in turn, like cards.

    Args:
        rows: How many there are.
        count: The number of folds.
        units: Each row's unit, numbered from 0. A unit is never split.
        strata: A number for each row, such as a class or a rank, that every fold gets an even
            spread of. A unit has the mean of its rows'.
        key: Shuffles the order within strata. None keeps it.
    """
    units = np.arange(rows) if units is None else units
    sizes = np.bincount(units)
    ties = np.arange(len(sizes)) if key is None else generator(key, 1).random(len(sizes))
    levels = [] if strata is None else [np.bincount(units, strata) / sizes]
    return np.argsort(np.lexsort([ties, *levels]))[units] % count


def consecutive_folds(rows: int, count: int = FOLDS) -> np.ndarray:
    """Stretches of nearly equal length, for rows whose neighbours depend on them."""
    return np.arange(rows) * count // rows


def splits(folds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the positions of the rows that are kept and of those held out."""
    return ((np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds))
