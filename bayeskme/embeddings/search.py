"""A search for a few settings whose loss has no gradient."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np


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
