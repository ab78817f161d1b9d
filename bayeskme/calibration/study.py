"""What a calibration method is given, and what it hands back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeskme.interop.priors import Prior
from bayeskme.numerics.randomness import Key, generator


class Solution(NamedTuple):
    """A method's answer. `draw(size, rng)` gives distinct coordinates inside the prior's support."""

    draw: Callable[[int, np.random.Generator], np.ndarray]
    effective_sample_size: float  # how many runs the answer rests on
    fit_p_value: float | None = None  # the method's own test of the model, if it has one
    point_estimate: bool = False  # if so, the draws' spread is not a posterior's


class Study:
    """A prior, an observation, the runs so far, and a budget for more.

    `theta` holds the prior's coordinates. `outputs` and `observed` are flat, after any summary;
    a failed run's outputs are NaN.
    """

    def __init__(
        self,
        prior: Prior,
        observed: np.ndarray,
        simulate: Callable[[np.ndarray], np.ndarray],
        budget: int,
        key: Key,
    ) -> None:
        self.prior, self.observed, self.budget = prior, observed, budget
        self.theta, self.outputs = np.empty((0, prior.width)), np.empty((0, len(observed)))
        self._simulate, self._key = simulate, key

    @property
    def failed(self) -> np.ndarray:
        return ~np.isfinite(self.outputs).all(axis=1)

    def rng(self) -> np.random.Generator:
        """The method's own random numbers. A resumed study replays them."""
        return generator(self._key, 0)

    def run(self, theta: np.ndarray) -> np.ndarray:
        """Simulate at these coordinates, record the runs, and return their outputs."""
        outputs = self._simulate(theta)
        self.theta, self.outputs = (
            np.vstack([self.theta, theta]),
            np.vstack([self.outputs, outputs]),
        )
        self.budget -= len(theta)
        return outputs
