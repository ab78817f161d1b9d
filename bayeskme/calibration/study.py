"""What a calibration method is given, and what it hands back."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeskme.interop.priors import Prior
from bayeskme.numerics.randomness import Key, generator


class Solution(NamedTuple):
    """What a calibration method of your own returns.

    Args:
        draw: `draw(size, rng)` gives `size` distinct rows of coordinates in the prior's support.
        effective_sample_size: how many runs the answer rests on.
        fit_p_value: the method's own test of the model. None asks for the general one.
        point_estimate: whether the draws only mark a point, with no posterior spread.
        expects_misfit: whether the method allows for a simulator that is wrong.
    """

    draw: Callable[[int, np.random.Generator], np.ndarray]
    effective_sample_size: float
    fit_p_value: float | None = None
    point_estimate: bool = False
    expects_misfit: bool = False


class Study:
    """A prior, an observation, the runs so far, and a budget for more.

    `theta` holds the prior's coordinates. `outputs` and `observed` are flat, after any summary;
    a failed run's outputs are NaN. `observed_shape` is the shape that they had before flattening.
    """

    def __init__(
        self,
        prior: Prior,
        observed: np.ndarray,
        simulate: Callable[[np.ndarray], np.ndarray],
        budget: int,
        key: Key,
        observed_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.prior, self.observed, self.budget = prior, observed, budget
        self.theta, self.outputs = np.empty((0, prior.width)), np.empty((0, len(observed)))
        self.observed_shape = observed.shape if observed_shape is None else observed_shape
        self._simulate, self._key, self._stream = simulate, key, [0]

    def start_from(self, theta: np.ndarray, outputs: np.ndarray) -> None:
        """Begin with finished runs. The method draws anew, so as not to repeat their design."""
        self.theta, self.outputs, self._stream = theta, outputs, [0, len(theta)]

    def replace(self, observed: np.ndarray, rows: np.ndarray | slice = slice(None)) -> "Study":
        """The same runs, or these `rows` of them, for another flat observation, with no budget."""
        other = copy.copy(self)
        other.observed, other.budget = observed, 0
        other.theta, other.outputs = self.theta[rows], self.outputs[rows]
        return other

    @property
    def failed(self) -> np.ndarray:
        """Which rows of `theta` and `outputs` are failed runs."""
        return np.logical_not(np.isfinite(self.outputs).all(axis=1))

    @property
    def least_runs(self) -> int:
        """The fewest runs that make a useful round, ten for each slope, the mean and the noise."""
        return 10 * (self.prior.width + 2)

    def rng(self) -> np.random.Generator:
        """The method's own random numbers. A resumed study replays them."""
        return generator(self._key, *self._stream)

    def run(self, theta: np.ndarray) -> np.ndarray:
        """Simulate at these coordinates, record the runs, and return their outputs."""
        if len(theta) > self.budget:
            raise ValueError(
                f"`method` asked for {len(theta)} new runs, but `num_simulations` leaves "
                f"{self.budget}. Raise it, or choose a method that can work from finished runs."
            )
        outputs = self._simulate(theta)
        self.theta = np.vstack([self.theta, theta])
        self.outputs = np.vstack([self.outputs, outputs])
        self.budget -= len(theta)
        return outputs


Method = Callable[[Study], Solution]
