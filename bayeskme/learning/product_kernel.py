"""The product kernel on (distribution, point), at a few landmarks."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.kernels.base import Kernel
from bayeskme.learning.domain_data import Domains, row_blocks
from bayeskme.learning.features import Landmarks
from bayeskme.learning.similarity import ROUNDING
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import safe_divide
from bayeskme.regression.features import inverse_root
from bayeskme.regression.path import second_moments

_LEAST_EIGENVALUE = 1e-8  # of the largest; fainter axes would magnify the moments' rounding
_MAX_WITHIN_WEIGHT = 1e3  # bounds the weight where outcomes are constant within domains


class DomainMeans(NamedTuple):
    """Domains' mean features, and the squared sampling error of each."""

    means: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, data: Domains, landmarks: Landmarks) -> "DomainMeans":
        features = landmarks(data.points)
        means = data.means(features)
        squares = data.means(np.einsum("ij,ij->i", features, features)[:, None])[:, 0]
        return cls(means, (squares - (means**2).sum(axis=1)) / np.maximum(data.sizes - 1, 1))

    def distances(self, other: "DomainMeans") -> np.ndarray:
        """Squared MMDs less the sampling error, which would make small domains look far away."""
        raw = squared_distances(self.means, other.means, np.ones(()))
        return np.maximum(raw - self.noise[:, None] - other.noise, 0)


class DomainKernel(NamedTuple):
    """Nyström features of exp(-MMD² / (2 squared_width)), at the `known` domains."""

    known: DomainMeans
    squared_width: float
    whitener: np.ndarray

    @classmethod
    def fit(cls, known: DomainMeans, width: float) -> "DomainKernel":
        raw = scipy.spatial.distance.pdist(known.means, "sqeuclidean")
        squared_width = width**2 * (np.median(raw[raw > ROUNDING * raw.max()]) if raw.any() else 1)
        gram = np.exp(-known.distances(known) / (2 * squared_width))
        return cls(known, squared_width, whitening(gram))

    def features(self, new: DomainMeans) -> np.ndarray:
        return np.exp(-new.distances(self.known) / (2 * self.squared_width)) @ self.whitener


def whitening(gram: np.ndarray) -> np.ndarray:
    """The Nyström whitener. Corrected distances can make `gram` indefinite, which it allows."""
    root = inverse_root(gram, _LEAST_EIGENVALUE)
    return root[:, root.any(axis=0)]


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
    """One ridge regression on the product kernel, with its error on held-out domains."""

    error: float
    width: float
    regularization: float
    product: Product
    intercept: np.ndarray
    coefficients: np.ndarray

    def scores(self, data: Domains, embedded: DomainMeans) -> np.ndarray:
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
    ratio = safe_divide(between, within + between / _MAX_WITHIN_WEIGHT)
    return float(np.clip(data.sizes.mean() * ratio, 1, _MAX_WITHIN_WEIGHT))
