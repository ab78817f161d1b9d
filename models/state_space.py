"""State-space models with Gaussian noise, and the filters that know them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class StateSpace(NamedTuple):
    """state' = move(state) + noise; seen = sensor @ state + noise. Noises are given as sds."""

    move: Callable[[np.ndarray], np.ndarray]
    jacobian: Callable[[np.ndarray], np.ndarray]
    sensor: np.ndarray
    state_noise: float
    sensor_noise: float
    start: np.ndarray

    def sample(self, rng: np.random.Generator, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """States and observations; the first state is one step after `start`."""
        states, state = np.empty((steps, len(self.start))), self.start
        for t in range(steps):
            states[t] = state = self.move(state) + rng.normal(0, self.state_noise, len(state))
        noise = rng.normal(0, self.sensor_noise, (steps, len(self.sensor)))
        return states, states @ self.sensor.T + noise

    def kalman_means(self, observations: np.ndarray) -> np.ndarray:
        """The extended Kalman filter's means. For a linear `move` it is the Kalman filter."""
        identity, sensor = np.eye(len(self.start)), self.sensor
        mean, covariance, means = self.start, 0 * identity, []
        for seen in observations:
            slope, mean = self.jacobian(mean), self.move(mean)
            covariance = slope @ covariance @ slope.T + self.state_noise**2 * identity
            spread = sensor @ covariance @ sensor.T + self.sensor_noise**2 * np.eye(len(sensor))
            gain = np.linalg.solve(spread, sensor @ covariance).T
            mean, covariance = (
                mean + gain @ (seen - sensor @ mean),
                covariance - gain @ spread @ gain.T,
            )
            means.append(mean)
        return np.array(means)


def linear(
    transition: np.ndarray, sensor: np.ndarray, state_noise: float, sensor_noise: float
) -> StateSpace:
    start = np.zeros(len(transition))
    return StateSpace(
        lambda x: transition @ x, lambda x: transition, sensor, state_noise, sensor_noise, start
    )


def damped_rotation(columns_seen: int = 2) -> StateSpace:
    """A linear model in the plane, of which one or both columns are observed."""
    cos, sin = np.cos(0.3), np.sin(0.3)
    return linear(0.9 * np.array([[cos, -sin], [sin, cos]]), np.eye(2)[:columns_seen], 0.3, 0.5)


def oscillator(step: float = 0.4, ripple: float = 0.4, lobes: int = 8) -> StateSpace:
    """A point that circles a rippled ring (Fukumizu et al., 2013); by default their hard case."""

    def ring(state: np.ndarray) -> tuple[float, float, np.ndarray]:
        angle = np.arctan2(state[1], state[0]) + step
        return angle, 1 + ripple * np.sin(lobes * angle), np.array([np.cos(angle), np.sin(angle)])

    def move(state: np.ndarray) -> np.ndarray:
        _, radius, outward = ring(state)
        return radius * outward

    def jacobian(state: np.ndarray) -> np.ndarray:
        angle, radius, outward = ring(state)
        quarter_turn = np.array([[0, -1], [1, 0]])
        tangent = ripple * lobes * np.cos(lobes * angle) * outward + radius * quarter_turn @ outward
        return np.outer(tangent, quarter_turn @ state / (state @ state))

    return StateSpace(move, jacobian, np.eye(2), 0.2, 0.2, np.array([1.0, 0.0]))
