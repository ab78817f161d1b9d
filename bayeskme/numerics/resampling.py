"""Relabellings for permutation tests, and the p-value that they give."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.randomness import Key, draw


class Splits(NamedTuple):
    """Ways to split the pooled rows into two samples.

    `first[i, b]` says that row i is in the first sample of split b; split 0 is the observed one.
    If `exhaustive`, every possible split appears once.
    """

    first: Array
    exhaustive: bool


def splits(units_x: np.ndarray, units_y: np.ndarray, num_permutations: int, key: Key) -> Splits:
    """Reassign whole units between two samples, given each row's unit.

    A unit with rows in both samples is a matched pair: its two parts may swap. Other units are
    permuted among themselves. Few enough splits are enumerated.
    """
    units = np.concatenate([units_x, units_y])
    in_x, in_y = (np.bincount(u, minlength=units.max() + 1) > 0 for u in (units_x, units_y))
    paired, single = in_x & in_y, in_x ^ in_y
    pairs, singles, chosen = int(paired.sum()), int(single.sum()), int((single & in_x).sum())
    # Beyond 64 the count is astronomical, and slow to compute.
    few = pairs + min(chosen, singles - chosen) < 64
    possible = 2**pairs * math.comb(singles, chosen) if few else math.inf
    exhaustive = possible <= num_permutations + 1
    total = int(min(possible, num_permutations + 1))

    def relabel(rng: np.random.Generator) -> np.ndarray:
        first = np.ones((len(paired), total), dtype=bool)
        if exhaustive:
            subsets, swaps = _all_choices(singles, chosen, pairs)
        else:
            subsets = _random_subsets(rng, singles, chosen, total)
            swaps = rng.integers(2, size=(total, pairs), dtype=bool)
        # With the first sample's units in front, choice 0 is the observed split.
        subsets[0], swaps[0] = np.arange(singles) < chosen, True
        first[np.concatenate([(single & in_x).nonzero()[0], (single & in_y).nonzero()[0]])] = (
            subsets.T
        )
        first[paired] = swaps.T
        return first[units] ^ (paired[units] & (np.arange(len(units)) >= len(units_x)))[:, None]

    return Splits(draw(key, (len(units), total), relabel), exhaustive)


def p_value(statistics: Array, tolerance: Array = 0.0) -> Array:
    """The share of the statistics that reach the observed one, `statistics[0]`, within rounding.

    The observed one counts, so the p-value is never 0. It is NaN if any statistic is.
    """
    xp = namespace(statistics, tolerance)
    reached = (statistics >= statistics[0] - tolerance).mean()
    return xp.where(xp.isnan(statistics).any(), xp.nan, reached)[()]


def _all_choices(size: int, chosen: int, pairs: int) -> tuple[np.ndarray, np.ndarray]:
    members = np.array(list(itertools.combinations(range(size), chosen)), dtype=int)
    subsets = np.zeros((len(members), size), dtype=bool)
    np.put_along_axis(subsets, members, True, axis=1)
    swaps = (np.arange(2**pairs)[:, None] >> np.arange(pairs)) % 2 == 0
    return np.repeat(subsets, len(swaps), axis=0), np.tile(swaps, (len(subsets), 1))


def _random_subsets(rng: np.random.Generator, size: int, chosen: int, total: int) -> np.ndarray:
    """Uniform subsets, as the rows with the smallest random keys: far faster than shuffling."""
    subsets = np.zeros((total, size), dtype=bool)
    pending = np.arange(total if chosen else 0)
    while len(pending):
        batch, pending = np.split(pending, [max(1, 2**18 // size)])
        words = rng.bit_generator.random_raw((len(batch), (size + 1) // 2))
        keys = words.view(np.uint32)[:, :size]
        subsets[batch] = drawn = keys <= np.partition(keys, chosen - 1, axis=1)[:, [chosen - 1]]
        tied = np.count_nonzero(drawn, axis=1) != chosen
        pending = np.concatenate([pending, batch[tied]])
    return subsets
