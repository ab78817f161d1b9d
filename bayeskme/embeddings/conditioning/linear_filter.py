"""A learnt Kalman filter, which takes over from the kernel filter where states were rarely seen.

Weights on the training states cannot follow a state out of their range, but a linear model can.
"""

from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from bayeskme.embeddings.conditioning.likelihood import trusted_part
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, constant, namespace
from bayeskme.numerics.robust import Standardized, z_scores
from bayeskme.regression.ridge import LeastSquares
from bayeskme.regression.tuning import kernel_with

_RICCATI_STEPS = 100  # the gain has settled long before
_JITTER = 1e-6  # of a reading's variance, so that exact or repeated readings can be solved for
_MODEL_WORTH = 20  # in training states near the estimate: with so many, both filters count equally
_TRUSTED = 0.8  # of the linear filter's correction; with less, it cannot vouch for an extrapolation


class KalmanFilter(NamedTuple):
    """The steady-state filter of a least-squares model, on standardised columns."""

    states: Standardized
    observations: Standardized
    transition: np.ndarray
    sensor: np.ndarray
    gain: np.ndarray

    @staticmethod
    def fit(states: Array, observations: Array) -> "KalmanFilter":
        x, y = z_scores(constant(states)), z_scores(constant(observations))
        transition, shocks = _regress(x.values[:-1], x.values[1:])
        # Least squares understates a state's persistence by (1 + 3a) / n (Kendall, 1954).
        transition = transition + (np.eye(len(transition)) + 3 * transition) / len(states)
        (sensor, noise), xp = _regress(x.values, y.values), namespace(x, y)

        def gain(spread: Array) -> Array:
            total = sensor.T @ spread @ sensor + noise + _JITTER * np.eye(len(noise))
            return xp.linalg.solve(total, sensor.T @ spread)

        def riccati(_: int, spread: Array) -> Array:
            return transition.T @ (spread - spread @ sensor @ gain(spread)) @ transition + shocks

        if xp is np:
            spread = reduce(lambda old, step: riccati(step, old), range(_RICCATI_STEPS), shocks)
        else:
            spread = jax.lax.fori_loop(0, _RICCATI_STEPS, riccati, xp.asarray(shocks))
        return KalmanFilter(x, y, transition, sensor, gain(spread))

    def means(self, observations: Array, used: Array | None = None) -> Array:
        """The filtered means. A step that is not `used` only predicts."""
        used = np.ones(len(observations)) if used is None else used

        def step(prior: Array, inputs: tuple) -> tuple[Array, Array]:
            mean = prior + inputs[1] * (inputs[0] - prior @ self.sensor) @ self.gain
            return mean @ self.transition, mean

        prior, inputs = (
            np.zeros(len(self.transition)),
            (self.observations.transform(observations), used),
        )
        if namespace(self, inputs) is np:
            means = np.empty((len(used), len(prior)))
            for t, pair in enumerate(zip(*inputs, strict=True)):
                prior, means[t] = step(prior, pair)
        else:
            means = jax.lax.scan(step, prior, inputs)[1]
        return self.states.centre + self.states.scale * means


class LinearBlend(NamedTuple):
    """Moves the kernel filter's means towards a Kalman filter's, where few states lie near that."""

    nearby: Embedding  # counts the training states near a point
    gradients: np.ndarray  # changes of the weights that sum to 0, and move one column's mean by 1
    trust: Array = 1.0

    @staticmethod
    def fit(
        states: np.ndarray, linear: np.ndarray, rows: np.ndarray, held_out: np.ndarray
    ) -> "LinearBlend":
        """Trusted as far as the `linear` means, and the `held_out` ones at some `rows`, allow."""
        table, schema = z_scores(states), Schema.numeric(states.shape[1])
        kernel = kernel_with(starting_lengthscale(states, schema) / 4, schema)
        nearby = Embedding(kernel, states, np.ones(len(states)), schema)
        scale = np.where(table.scale > 0, table.scale, np.inf)
        blend = LinearBlend(nearby, np.linalg.pinv(table.values) / scale[:, None])
        shares = np.full(len(rows), 1 / len(rows))
        trust = trusted_part(states[rows] - held_out, blend.shift(linear[rows], held_out), shares)
        return blend._replace(trust=trust)

    def shift(self, linear: Array, means: Array) -> Array:
        """What to add to the kernel filter's `means`, given the `linear` filter's."""
        share = self.trust * _MODEL_WORTH / (_MODEL_WORTH + self.nearby.at(linear))
        return share[:, None] * (linear - means)

    @property
    def extrapolates(self) -> Array:
        """Whether the linear model is good enough to be believed beyond the training states."""
        return self.trust >= _TRUSTED


def beyond(states: Array, means: Array) -> Array:
    """Which means lie outside the range of the states, in some column."""
    low, high = states.min(axis=0), states.max(axis=0)
    return (((means < low) | (means > high)) & (low < high)).any(axis=1)


def _regress(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slopes of y on x, and the covariance of what they leave."""
    fit = LeastSquares.of(x, None, len(x))
    residuals = fit.residuals(y)
    return fit.coefficients(y), residuals.T @ residuals / len(x)
