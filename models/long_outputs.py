"""Simulators with long outputs and two parameters, whose exact posteriors fit on a grid."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.signal import lfilter

REACH = 0.9
PRIOR = {"a": dist.Uniform(-REACH, REACH), "b": dist.Uniform(-REACH, REACH)}


class Model(NamedTuple):
    """Standard normal noise, mapped to an output and back."""

    output: Callable[..., np.ndarray]  # (noise, a, b)
    noise: Callable[..., np.ndarray]  # (output, a, b)
    log_scale: Callable[..., float]  # (b): the map's log Jacobian, per value

    def simulator(self, length: int) -> Callable[[np.random.Generator, dict], np.ndarray]:
        return lambda rng, p: self.output(rng.standard_normal(length), float(p["a"]), float(p["b"]))

    def posterior_moments(self, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The exact means and standard deviations, on a grid that zooms in."""
        low, high = np.full(2, -REACH), np.full(2, REACH)
        for _ in range(3):
            grid = np.stack(np.meshgrid(*np.linspace(low, high, 40).T), axis=-1).reshape(-1, 2)
            squares = np.array([np.sum(self.noise(observed, a, b) ** 2) for a, b in grid])
            logs = -squares / 2 - len(observed) * self.log_scale(grid[:, 1])
            weights = np.exp(logs - logs.max())
            mean = np.average(grid, axis=0, weights=weights)
            sd = np.average((grid - mean) ** 2, axis=0, weights=weights) ** 0.5
            reach = 5 * sd + (high - low) / 40
            low, high = np.clip([mean - reach, mean + reach], -REACH, REACH)
        return mean, sd


def _wave(length, a, b):
    return np.exp(a) * np.sin((8 + 3 * b) * np.linspace(0, 1, length))


MODELS = {
    "normal sample": Model(
        lambda e, a, b: a + np.exp(b) * e, lambda x, a, b: (x - a) / np.exp(b), lambda b: b
    ),
    "noisy curve": Model(
        lambda e, a, b: _wave(len(e), a, b) + e / 2,
        lambda x, a, b: 2 * (x - _wave(len(x), a, b)),
        lambda b: 0.0,
    ),
    "AR(1) series": Model(
        lambda e, a, b: lfilter([np.exp(b)], [1, -a], e),
        lambda x, a, b: lfilter([1, -a], [np.exp(b)], x),
        lambda b: b,
    ),
}
