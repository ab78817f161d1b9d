"""Gaussian mixtures, fitted by EM over all components at once. Calibration fits hundreds."""

from typing import NamedTuple

import numpy as np

from bayeskme.numerics.distances import squared_distances

_MOST_NOISE = 2 / 3  # a direction a third as wide as the rest is real, however few the rows


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray  # lower Cholesky factors of the covariances

    @property
    def num_parameters(self) -> int:
        size, width = self.means.shape
        return size * (1 + width + width * (width + 1) // 2) - 1

    def log_joint(self, x: np.ndarray) -> np.ndarray:
        """The log density of each component and row, times the component's weight."""
        whitened = np.linalg.inv(self.roots) @ (np.ascontiguousarray(x.T) - self.means[:, :, None])
        scales = np.log(self.roots.diagonal(axis1=1, axis2=2) * np.sqrt(2 * np.pi)).sum(axis=1)
        return (np.log(self.weights) - scales)[:, None] - np.einsum(
            "kdn,kdn->kn", whitened, whitened
        ) / 2

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        return _normalize(self.log_joint(x))[0]

    def responsibilities(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' log densities, and each component's chance of having made each row."""
        return _normalize(self.log_joint(x))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        part = rng.choice(len(self.weights), size, p=self.weights)
        return self.means[part] + self.deviations(part, rng)

    def deviations(self, parts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A centred draw from each of these components."""
        noise = rng.standard_normal((len(parts), self.means.shape[1]))
        for part, root in enumerate(self.roots):
            rows = np.flatnonzero(parts == part)
            noise[rows] = noise[rows] @ root.T
        return noise

    def denoised(self, rows: float) -> "Mixture":
        """Without the correlations that chance alone would give a fit to so many rows.

        Eigenvalues of a correlation matrix within the Marchenko-Pastur bulk become their mean.
        """
        scales = np.linalg.norm(self.roots, axis=2, keepdims=True)
        vectors, roots, _ = np.linalg.svd(self.roots / scales)
        noise = np.minimum(np.sqrt(self.means.shape[1] / (rows * self.weights)), _MOST_NOISE)[
            :, None
        ]
        # The law's roots span 1 ± noise, and their median is near 1 - noise² / 6.
        centre = np.median(roots, axis=1, keepdims=True) / (1 - noise**2 / 6)
        bulk = np.abs(roots / centre - 1) < noise
        level = (bulk * roots**2).sum(axis=1, keepdims=True) / np.maximum(
            bulk.sum(1, keepdims=True), 1
        )
        factors = scales * vectors * np.where(bulk, np.sqrt(level), roots)[:, None]
        lower = np.asarray(np.linalg.qr(factors.swapaxes(1, 2), mode="r")).swapaxes(1, 2)
        return self._replace(roots=lower * np.sign(lower.diagonal(axis1=1, axis2=2))[:, None])

    def with_tails(self, share: float, widening: float) -> "Mixture":
        """The mixture with a share of each component's weight moved to a wider copy."""
        weights = np.concatenate([(1 - share) * self.weights, share * self.weights])
        return Mixture(
            weights,
            np.tile(self.means, (2, 1)),
            np.concatenate([self.roots, widening * self.roots]),
        )


def fit_mixture(x: np.ndarray, labels: np.ndarray, iterations: int = 50) -> Mixture:
    """EM from a first assignment of the rows to components 0, 1, ..."""
    (n, width), columns = x.shape, np.ascontiguousarray(x.T)
    shares = (labels == np.unique(labels)[:, None]).astype(float)
    overall = np.atleast_2d(np.cov(x.T))
    overall += np.diag(1e-9 * overall.diagonal() + (1e-14 * np.abs(x).max(axis=0)) ** 2 + 1e-200)
    previous = -np.inf
    for _ in range(iterations if len(shares) > 1 else 1):
        shares = shares[shares.sum(axis=1) > 0.5]
        counts = shares.sum(axis=1)
        means = shares @ x / counts[:, None]
        offsets = columns - means[:, :, None]
        scatter = (offsets * shares[:, None]) @ offsets.swapaxes(1, 2)
        # A weak prior, heavier for a component with few rows, stops it from collapsing.
        prior = (1e-3 + (width / counts) ** 2)[:, None, None] * overall
        mixture = Mixture(
            counts / counts.sum(),
            means,
            np.linalg.cholesky((scatter + prior) / counts[:, None, None]),
        )
        log_density, shares = _normalize(mixture.log_joint(x))
        if log_density.sum() - previous < 1e-4 * n:
            break
        previous = log_density.sum()
    return mixture


def spread_labels(x: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Assign each row to the nearest of `size` rows, chosen far apart as in k-means++."""
    scale = x.std(axis=0) + 1e-300
    distances = [squared_distances(x[rng.integers(len(x), size=1)], x, scale)[0]]
    for _ in range(size - 1):
        gaps = np.min(distances, axis=0) + 1e-300
        distances.append(
            squared_distances(x[rng.choice(len(x), 1, p=gaps / gaps.sum())], x, scale)[0]
        )
    return np.argmin(distances, axis=0)


def _normalize(log_joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    top = log_joint.max(axis=0)
    shares = np.exp(np.maximum(log_joint - top, -200))  # lower would underflow slowly
    total = shares.sum(axis=0)
    return top + np.log(total), shares / total
