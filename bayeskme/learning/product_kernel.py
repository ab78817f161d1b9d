"""The product kernel on (distribution, point), at a few landmarks."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.kernels.base import Kernel
from bayeskme.learning.domain_data import (
    Domains,
    row_blocks,
    second_moments,
)
from bayeskme.learning.features import Landmarks
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.gram import Gram


class Embedded(NamedTuple):
    """Domains' mean features, and the squared sampling error of each."""

    means: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, data: Domains, landmarks: Landmarks) -> "Embedded":
        features = landmarks(data.points)
        means = data.means(features)
        squares = data.means(np.einsum("ij,ij->i", features, features)[:, None])[:, 0]
        return cls(means, (squares - (means**2).sum(axis=1)) / np.maximum(data.sizes - 1, 1))

    def distances(self, other: "Embedded") -> np.ndarray:
        """Squared MMDs less the sampling error, which would make small domains look far away."""
        raw = squared_distances(self.means, other.means, np.ones(()))
        return np.maximum(raw - self.noise[:, None] - other.noise, 0)


class DomainKernel(NamedTuple):
    """Features for the Gaussian kernel between embeddings."""

    known: Embedded
    squared_width: float
    whitener: np.ndarray

    @classmethod
    def fit(cls, known: Embedded, width: float) -> "DomainKernel":
        raw = scipy.spatial.distance.pdist(known.means, "sqeuclidean")
        squared_width = width**2 * (np.median(raw[raw > 1e-12 * raw.max()]) if raw.any() else 1)
        gram = np.exp(-known.distances(known) / (2 * squared_width))
        return cls(known, squared_width, whitening(gram))

    def features(self, new: Embedded) -> np.ndarray:
        return np.exp(-new.distances(self.known) / (2 * self.squared_width)) @ self.whitener


def whitening(gram: np.ndarray) -> np.ndarray:
    """Corrected distances can make a Gram matrix indefinite; axes below that noise are dropped."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > max(-values[0], 1e-8 * values[-1])
    return vectors[:, kept] / np.sqrt(values[kept])


class Product(NamedTuple):
    """The product kernel, at landmarks that are (domain, point) pairs."""

    kernel: Kernel
    domain_kernel: DomainKernel
    points: np.ndarray
    domain_features: np.ndarray

    def sections(self, points: np.ndarray, domain_features: np.ndarray) -> np.ndarray:
        similarity = domain_features @ self.domain_features.T
        return Gram(self.kernel, points, self.points).dense() * similarity


class ProductFit(NamedTuple):
    error: float
    width: float
    regularization: float
    product: Product
    intercept: np.ndarray
    coefficients: np.ndarray

    def scores(self, data: Domains, embedded: Embedded) -> np.ndarray:
        features = self.product.domain_kernel.features(embedded)
        parts = [
            self.product.sections(data.points[at], features[data.codes[at]]) @ self.coefficients
            for at in row_blocks(np.arange(len(data.points)))
        ]
        return self.intercept + np.concatenate(parts)


def fold_moments(
    data: Domains, product: Product, features: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's `second_moments`: of its rows, and of its domains' means."""
    width, shares, count = len(product.points), data.shares, len(data.sizes)
    moments, between = np.zeros((2, folds.max() + 1, *[1 + width + targets.shape[1]] * 2))
    outcomes = data.means(targets)
    for fold in range(len(moments)):
        members, means = np.flatnonzero(folds == fold), np.zeros((count, width))
        for rows in row_blocks(members):
            sections = product.sections(data.points[rows], features[data.codes[rows]])
            moments[fold] += second_moments(sections, targets[rows], shares[rows])
            means += data.means(sections, rows)
        own = np.unique(data.codes[members])
        between[fold] = second_moments(means[own], outcomes[own], np.full(len(own), 1 / count))
    return moments, between


def within_weight(data: Domains, targets: np.ndarray) -> float:
    """How much more a contrast within a domain tells than one between domains.

    If a domain's outcomes share an offset, its rows say no more about their mean than one does.
    """
    means = data.means(targets)
    between, within = means.var(axis=0).sum(), (targets - means[data.codes]).var(axis=0).sum()
    return float(np.clip(data.sizes.mean() * between / (within + 1e-3 * between + 1e-300), 1, 1e3))
