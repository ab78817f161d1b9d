"""Gaussian mixtures of many shapes, whose Gaussian-kernel embeddings are known exactly."""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        values, vectors = np.linalg.eigh(self.covariances)
        roots = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
        part = rng.choice(len(self.weights), n, p=self.weights)
        noise = rng.standard_normal((n, self.means.shape[1], 1))
        return self.means[part] + (roots[part] @ noise)[..., 0]

    def shifted(self, offset: np.ndarray | float) -> "Mixture":
        return self._replace(means=self.means + offset)

    def embedding(
        self, z: np.ndarray, lengthscale: np.ndarray, blur: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """E k(z + noise, X), where the noise has covariance `blur`."""
        inverse = np.broadcast_to(1 / lengthscale, z.shape[1:])
        spread = np.eye(len(inverse)) + (self.covariances + blur) * np.outer(inverse, inverse)
        offsets = (z - self.means[:, None]) * inverse
        exponent = ((offsets @ np.linalg.inv(spread)) * offsets).sum(axis=2)
        return (self.weights / np.sqrt(np.linalg.det(spread))) @ np.exp(-exponent / 2)

    def inner(self, other: "Mixture", lengthscale: np.ndarray) -> float:
        parts = zip(*other, strict=True)
        return sum(w * self.embedding(m[None], lengthscale, c)[0] for w, m, c in parts)


def _isotropic(weights: np.ndarray, means: np.ndarray, scales: np.ndarray) -> Mixture:
    identity = np.eye(means.shape[1])
    return Mixture(weights / weights.sum(), means, scales[:, None, None] ** 2 * identity)


def normal(d: int) -> Mixture:
    return _isotropic(np.ones(1), np.zeros((1, d)), np.ones(1))


def heavy_tailed(d: int) -> Mixture:
    """Student's t with 2 degrees of freedom, as a scale mixture."""
    edges = np.geomspace(1e-4, 10, 13)
    weights = np.diff(stats.expon.cdf(edges))
    return _isotropic(weights, np.zeros((12, d)), (edges[1:] * edges[:-1]) ** -0.25)


def skewed(d: int) -> Mixture:
    """Close to log-normal along the diagonal."""
    logs = np.linspace(-2.5, 3.5, 12)
    return _isotropic(stats.norm.pdf(logs), np.exp(logs)[:, None] * np.ones(d), 0.3 * np.exp(logs))


def multimodal(d: int) -> Mixture:
    """Three separated clusters, one of them rare."""
    means = np.array([-3.0, 3.0, 12.0])[:, None] * (np.arange(d) < 3)
    return _isotropic(np.array([0.58, 0.4, 0.02]), means, np.array([1.0, 0.5, 0.5]))


def discrete(d: int) -> Mixture:
    """Poisson counts; each further column is a fixed scrambling of the first."""
    counts = np.arange(12)
    atoms = (counts[:, None] * (1 + np.arange(d)) % 13).astype(float)
    return _isotropic(stats.poisson.pmf(counts, 1.5), atoms, np.zeros(12))


def shrinkage_design(d: int, rng: np.random.Generator) -> Mixture:
    """A random mixture from the experiment of Muandet et al. (2016)."""
    factors = rng.normal(0, np.sqrt(2), (4, d, 7))
    covariances = factors @ factors.swapaxes(1, 2) + 0.2 * np.eye(d)
    return Mixture(np.array([0.05, 0.3, 0.4, 0.25]), rng.uniform(-10, 10, (4, d)), covariances)


SHAPES = {f.__name__: f for f in (normal, skewed, heavy_tailed, multimodal, discrete)}
