"""Coordinates for the groups' embeddings: their means of a few uncorrelated functions of a row."""

from dataclasses import dataclass, replace

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.partition import summing
from bayeskme.numerics.precision import safe_divide
from bayeskme.numerics.randomness import Key, generator, subset
from bayeskme.posteriors.pooled.grouping import Grouping
from bayeskme.regression.features import Concatenation, FeatureMap, Nystrom

_LANDMARKS, _CANDIDATES = 128, 4096  # the most of each; landmarks are drawn from candidate rows
_MOST_AXES, _PROBES = 64, 16
_ROUNDING = 1e-13  # of the second moment
_FAINTEST = 1e-4  # of the features' whole variance: a fainter axis is a few extreme rows
_ROWS_PER_AXIS = 6  # with fewer, whitening would make all rows equally far apart
_BLOCK_ROWS = 16_384
_LEAST_TAIL = 4  # rows: fewer extreme ones are outliers, and show no long tail
LEAST_SHARE = 0.01  # of an axis's variance, that the others are taken to have without one group


@dataclass(frozen=True)
class Axes:
    """Functions u_j of a row, with mean 0 and covariance I when the groups are mixed in `shares`.

    A group's embedding is the mixture's, plus its mean of each u_j times E[u_j(X) k(X, ·)].

    Attributes:
        features: The Nyström map φ.
        centre: The mixture's mean of φ.
        projection: u = (φ - centre) @ projection.
        loadings: E[u_j φ], a row for each axis.
        sizes: Each group's number of independent rows.
        shares: Each group's part in the mixture. A large group counts at most double.
        means: Each group's mean of u.
        rest: Each group's mean of what the axes leave of k(z, ·) for a few rows z, scaled to a
            variance of 1 on average. These stand for all other functions.
        kurtosis: The relative variance of a row's squared distance from the centre, in the
            kernel's norm, beyond that of Gaussian features. Long tails make it large.
    """

    features: Nystrom
    centre: np.ndarray
    projection: np.ndarray
    loadings: np.ndarray
    sizes: np.ndarray
    shares: np.ndarray
    means: np.ndarray
    rest: np.ndarray
    kurtosis: np.ndarray | float = 0.0

    @staticmethod
    def principal(kernel: Kernel, points: np.ndarray, grouping: Grouping, key: Key) -> "Axes":
        """The mixture's kernel principal components, from one pass over the rows."""
        sizes, shares = grouping.sizes, mixture_shares(grouping.sizes)
        chosen = subset(len(points), _CANDIDATES)
        chosen = chosen[np.lexsort(points[chosen].T)]  # so that their order does not matter
        candidates = points[chosen]
        features = Nystrom.among(kernel, candidates, _LANDMARKS, key, _FAINTEST**1.5)
        probes = generator(key, 1).permutation(candidates)[:_PROBES]
        both = Concatenation([features, lambda rows: Gram(kernel, rows, probes).dense()])
        means, second = _moments(both, points, grouping, shares)
        centre, own = shares @ means, slice(features.whitener.shape[1])
        means, covariance = means - centre[None], second - np.outer(centre, centre)
        values, vectors = np.linalg.eigh(covariance[own, own])
        values, vectors = values[::-1], vectors[:, ::-1]
        count = count_axes(values, _ROUNDING * second.trace(), sizes)
        if not count:
            raise ValueError("All rows of `x` are the same to the kernel, so no groups can differ.")
        projection = vectors[:, :count] / values[None, :count] ** 0.5
        loadings, coordinates = projection.T @ covariance[own], means[:, own] @ projection
        rest = means[:, own.stop :] - coordinates @ loadings[:, own.stop :]
        left = (covariance.diagonal() - (loadings**2).sum(axis=0))[own.stop :].mean()
        # With few distinct rows the axes leave nothing, and the last of them stands in.
        rest = rest / left**0.5 if left > _ROUNDING * second.trace() else coordinates[:, -1:]
        parts = centre[own], projection, loadings[:, own]
        axes = Axes(features, *parts, sizes, shares, coordinates, rest)
        return replace(axes, kurtosis=_kurtosis(axes, candidates, grouping.of_row[chosen]))

    @property
    def degrees(self) -> float:
        """The degrees of freedom within groups; 0 if none has two rows."""
        replicated = self.shares * (1 - 1 / self.sizes)
        return replicated.sum() ** 2 / max(replicated @ (self.shares / self.sizes), 1e-300)

    def within(self, means: np.ndarray) -> np.ndarray:
        """The covariance within a group of white functions, from the groups' means of them."""
        white = np.eye(means.shape[1])
        if not self.degrees:
            return white
        return (white - means.T * self.shares[None] @ means) / (self.shares @ (1 - 1 / self.sizes))

    def __len__(self) -> int:
        return len(self.loadings)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """u at each row."""
        direct = replace(self.features, whitener=self.features.whitener @ self.projection)
        values = direct(rows)
        values -= (self.centre @ self.projection)[None]
        return values

    @property
    def energies(self) -> np.ndarray:
        """The squared norm that a unit step along each axis has in the kernel's Hilbert space."""
        return (self.loadings**2).sum(axis=1)

    def led_by(self, directions: np.ndarray) -> "Axes":
        """Axes that start with these columns, and go on with the principal axes of what is left."""
        count = directions.shape[1]
        turn = np.linalg.qr(np.c_[directions, np.eye(len(self))])[0]
        rest = turn[:, count:].T @ self.loadings
        turn[:, count:] = turn[:, count:] @ np.linalg.eigh(rest @ rest.T)[1][:, ::-1]
        return replace(
            self,
            projection=self.projection @ turn,
            loadings=turn.T @ self.loadings,
            means=self.means @ turn,
        )


def mixture_shares(sizes: np.ndarray) -> np.ndarray:
    """Each group's part in the mixture: by its size if that is small, and at most double if not."""
    shares = sizes / (sizes + np.median(sizes))
    return shares / shares.sum()


def count_axes(variances: np.ndarray, rounding: float, sizes: np.ndarray) -> int:
    """How many of the principal axes with these variances the rows can support."""
    clear = int((variances > _FAINTEST * variances.sum() + rounding).sum())
    return min(clear, _MOST_AXES, max(int(sizes.sum()) // _ROWS_PER_AXIS, 2))


def _moments(
    features: FeatureMap, points: np.ndarray, grouping: Grouping, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean of the features, and the mixture's second moment."""
    width, roots = features(points[:1]).shape[1], (shares / grouping.counts) ** 0.5
    sums, second = np.zeros((len(shares), width)), np.zeros((width, width))
    for at in range(0, len(points), _BLOCK_ROWS):
        rows = slice(at, at + _BLOCK_ROWS)
        values = features(points[rows])
        present, cells = np.unique(grouping.of_row[rows], return_inverse=True)
        sums[present] += summing(cells) @ values
        values *= roots[grouping.of_row[rows], None]
        second += values.T @ values
    return sums / grouping.counts[:, None], second


def _kurtosis(axes: Axes, rows: np.ndarray, of_row: np.ndarray) -> np.ndarray:
    """For each group, from the other groups' rows, so that an outlying one cannot hide itself."""
    squares, energies, groups = axes(rows) ** 2, axes.energies, len(axes.sizes)
    norms = squares @ energies
    # A group of one row may have an axis to itself, and is then judged as if left out.
    leverage = (squares.sum(axis=1) - len(axes)).clip(0) / axes.sizes.sum()
    lone, found = norms / np.maximum(1 - leverage, LEAST_SHARE), []
    for values in (lone.clip(max=np.sort(lone)[-_LEAST_TAIL:][0]), norms):
        sums = np.stack([np.bincount(of_row, values**power, groups) for power in range(3)])
        count, first, second = sums.sum(axis=1, keepdims=True) - sums
        found.append(safe_divide(count * second, first**2) - 1)
    gaussian = 2 * (energies @ energies) / energies.sum() ** 2
    return (np.where(axes.sizes < 2, *found) - gaussian).clip(0)
