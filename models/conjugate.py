"""Jointly Gaussian pairs, whose posterior under any Gaussian prior is known exactly."""

from typing import NamedTuple

import numpy as np


class GaussianPairs(NamedTuple):
    """(hidden, seen) ~ N((0, 1), covariance), each with half of the columns."""

    covariance: np.ndarray

    @staticmethod
    def random(rng: np.random.Generator, width: int) -> "GaussianPairs":
        """The problem of Fukumizu, Song and Gretton (2013)."""
        root = rng.standard_normal((2 * width, 2 * width))
        return GaussianPairs(root.T @ root + 2 * np.eye(2 * width))

    @property
    def blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Var(hidden), Cov(seen, hidden) and Var(seen)."""
        d = len(self.covariance) // 2
        return self.covariance[:d, :d], self.covariance[d:, :d], self.covariance[d:, d:]

    def sample(self, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        hidden, seen = np.hsplit(centred_normal(rng, self.covariance, n), 2)
        return hidden, seen + 1

    def posterior_mean(self, seen: np.ndarray, prior_covariance: np.ndarray) -> np.ndarray:
        """E[hidden | seen] under the prior N(0, prior_covariance)."""
        hidden, cross, own = self.blocks
        slope = cross @ np.linalg.inv(hidden)
        predictive = slope @ prior_covariance @ slope.T + own - slope @ cross.T
        return (seen - 1) @ np.linalg.solve(predictive, slope @ prior_covariance)


def centred_normal(rng: np.random.Generator, covariance: np.ndarray, n: int) -> np.ndarray:
    return rng.standard_normal((n, len(covariance))) @ np.linalg.cholesky(covariance).T


def normal_posterior(
    seen: np.ndarray, noise: float, prior_mean: float, prior_scale: float
) -> tuple[np.ndarray, float]:
    """The mean and standard deviation of θ given one draw of N(θ, noise²)."""
    gain = prior_scale**2 / (prior_scale**2 + noise**2)
    return prior_mean + gain * (seen - prior_mean), noise * gain**0.5
