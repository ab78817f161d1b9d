"""The one search for settings: lengthscales, penalties and amplitudes.

A method states its objective as a plain function and says where to look. Settings are positive,
so every space is searched on a log scale. The best of a short, fixed list is no search: a method
takes that with `min`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array, constant, namespace
from bayeskme.numerics.threads import blas_threads

_SWEEPS = 3  # over all settings; later ones rarely move


def select(loss: Callable[[Array], Any], space: "Range | Lattice | Box") -> Array:
    """The settings in `space` with the least loss. No gradient flows through the choice."""
    return space.search(loss)


class Range(NamedTuple):
    """One setting, whose loss is cheap: `loss` maps a vector of candidates to their losses.

    Each of the `rounds` lays a grid of `size` values around the last one's best. The steps do not
    depend on the data, so a traced search gives the eager answer.
    """

    low: Array
    high: Array
    size: int = 25
    rounds: int = 3

    def search(self, losses: Callable[[Array], Array]) -> Array:
        low, high = self.low, self.high
        for _ in range(self.rounds):
            grid = low * (high / low) ** np.linspace(0, 1, self.size)
            values = losses(grid)
            xp = namespace(values)
            grid, best = xp.asarray(grid), xp.argmin(xp.where(xp.isnan(values), xp.inf, values))
            low, high = grid[xp.maximum(best - 1, 0)], grid[xp.minimum(best + 1, self.size - 1)]
        return constant(grid[best])


class Lattice(NamedTuple):
    """Several settings, whose loss is costly: `loss` maps a vector of them to one number.

    From `start`, each in turn is multiplied or divided by its factor, at most `reach` times, while
    that lowers the loss by more than `gain`. A factor of 1 holds a setting fixed.
    """

    start: Sequence[float]
    factors: Sequence[float] | np.ndarray
    gain: float = 0.0
    reach: int = 4
    sweeps: int = _SWEEPS

    def search(self, loss: Callable[[np.ndarray], float]) -> np.ndarray:
        start, factors = np.asarray(self.start, float), np.asarray(self.factors, float)

        @cache
        def at(powers: tuple[int, ...]) -> float:
            checks.require_concrete(value := loss(start * factors**powers), what="Tuning")
            return value

        best, axes = np.zeros(len(start), int), np.eye(len(start), dtype=int)[factors != 1]
        for step in [sign * axis for axis in axes for sign in (1, -1)] * self.sweeps:
            while abs(best + step).max() <= self.reach and (
                at(tuple(best + step)) < at(tuple(best)) - self.gain
            ):
                best = best + step
        return start * factors**best


class Box(NamedTuple):
    """Many settings, by L-BFGS: `loss` gives a value, and its gradient in the settings' logarithms.

    The search stops after about `evaluations`, or when a step gains less than `tolerance` of the
    loss. Equal bounds hold a setting fixed.
    """

    start: Array
    low: Array
    high: Array
    evaluations: int = 200
    tolerance: float = 1e-9

    def search(self, loss: Callable[[np.ndarray], tuple[float, np.ndarray]]) -> np.ndarray:
        checks.require_concrete(self, what="Tuning")
        start, low, high = np.log(np.broadcast_arrays(self.start, self.low, self.high))
        with blas_threads():
            found = scipy.optimize.minimize(
                lambda logs: loss(np.exp(logs)),
                start,
                jac=True,
                method="L-BFGS-B",
                bounds=list(zip(low, high, strict=True)),
                options={"maxfun": self.evaluations, "ftol": self.tolerance},
            )
        return np.exp(found.x)
