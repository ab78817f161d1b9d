"""What a case of the wide benchmark is, and the data that it gets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

CASES = {}


@dataclass(frozen=True)
class Case:
    """`build(data)` returns two functions without arguments: our call and the plain version.

    The plain one is None where nothing compares. Where both return a number, or arrays of one
    shape, the gap between them is shown.
    """

    build: Callable
    large: int  # the largest n that is timed; sizes above it are left out
    power: int  # the docs say that time grows as n to this power
    memory_power: int
    widths: tuple[int, ...]


def case(*, large=100_000, power=1, memory_power=1, widths=(1, 10, 200)):
    """Register a case. It is named after its call, then `__` and a variant if there are more."""

    def register(build):
        CASES[build.__name__] = Case(build, large, power, memory_power, widths)
        return build

    return register


class Data:
    """Seeded rows that are skewed, correlated, and in unequal units."""

    def __init__(self, n, d, frames, seed):
        self.n, self.d, self.frames = n, d, frames
        self.rng = np.random.default_rng(seed)
        self._loadings = self.rng.normal(size=(3, d)) / 2
        self._units = self.rng.uniform(0.5, 2, d)

    def rows(self, n=None, shift=0.0):
        n = self.n if n is None else n
        noise = self.rng.standard_gamma(4, (n, self.d)) / 2 - 2
        return (self.rng.normal(size=(n, 3)) @ self._loadings + noise + shift) * self._units

    def response(self, x):
        """A noisy curve of the first column."""
        return np.sin(x[:, 0]) + 0.3 * x[:, 0] + 0.4 * self.rng.normal(size=len(x))

    def held(self, *arrays):
        """The arrays as the user holds them in this run: as they are, or as pandas objects."""
        if self.frames:
            arrays = [
                pd.Series(a) if a.ndim == 1 else pd.DataFrame(a).add_prefix("c") for a in arrays
            ]
        return arrays[0] if len(arrays) == 1 else arrays
