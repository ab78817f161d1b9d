"""The resampling behind every test, and the p-value that it gives.

Each scheme returns one column per resample. Column 0 is the data as observed. Where there are
few enough distinct resamples, each appears exactly once.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.partition import cell_members
from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.randomness import Key, draw


class Resamples(NamedTuple):
    columns: Array
    exhaustive: bool


def relabellings(labels: np.ndarray, strata: np.ndarray, count: int, key: Key) -> Resamples:
    """The labels, shuffled within each stratum `count` times."""
    cells = cell_members(np.unique(strata, return_inverse=True)[1])
    cells = [cell for cell in cells if np.ptp(labels[cell])]
    possible = 1
    for cell in cells:
        possible *= _arrangement_count(labels[cell])
        if possible > count + 1:
            break
    exhaustive, total = possible <= count + 1, min(possible, count + 1)

    def relabel(rng: np.random.Generator) -> np.ndarray:
        rows = np.tile(labels.astype(np.min_scalar_type(labels.max())), (total, 1))
        period = 1
        for cell in cells:
            if exhaustive:
                options = _arrangements(labels[cell])
                rows[:, cell] = options[np.arange(total) // period % len(options)]
                period *= len(options)
            else:
                rows[1:, cell] = rng.permuted(rows[1:, cell], axis=1)
        return rows.T

    return Resamples(draw(key, (len(labels), total), relabel), exhaustive)


def sign_flips(size: int, count: int, key: Key) -> Resamples:
    """The wild bootstrap's signs ±1, by swapping each of `size` units with its mirror image."""
    pairs = relabellings(np.tile([1, 0], size), np.arange(2 * size) // 2, count, key)
    return pairs._replace(columns=2 * pairs.columns[::2].astype(np.float32) - 1)


def p_value(statistics: Array, tolerance: Array = 0.0) -> Array:
    """The share of the statistics that reach the observed one, `statistics[0]`, within rounding.

    The observed one counts, so the p-value is never 0. It is NaN if any statistic is.
    """
    xp = namespace(statistics, tolerance)
    reached = (statistics >= statistics[0] - tolerance).mean()
    return xp.where(xp.isnan(statistics).any(), xp.nan, reached)[()]


def _arrangement_count(labels: np.ndarray) -> int:
    counts = np.unique(labels, return_counts=True)[1]
    return math.prod(map(math.comb, counts.cumsum().tolist(), counts.tolist()))


def _arrangements(labels: np.ndarray) -> np.ndarray:
    """Every distinct order of the labels, starting with their own."""

    def fill(row: np.ndarray, free: tuple[int, ...], values: list) -> Iterator[np.ndarray]:
        if not values:
            yield row.copy()
            return
        for chosen in itertools.combinations(free, int((labels == values[0]).sum())):
            row[list(chosen)] = values[0]
            yield from fill(row, tuple(set(free) - set(chosen)), values[1:])

    values, counts = np.unique(labels, return_counts=True)
    rows = np.array(
        list(fill(labels.copy(), tuple(range(len(labels))), values[counts.argsort()].tolist()))
    )
    return np.roll(rows, -(rows == labels).all(axis=1).argmax(), axis=0)
