"""From moments to bounds: critical values for bands, and intervals that respect skew."""

from collections.abc import Callable
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.precision import (
    Array,
    constant,
    is_traced,
    namespace,
    safe_divide,
    safe_sqrt,
    scientific,
)
from bayeskme.numerics.randomness import generator
from bayeskme.numerics.tiles import bucket

_DRAWS = 4096  # of the largest |z|-score
_TAIL_DRAWS = 20  # the fewest beyond a quantile for simulation to resolve it
_MAX_POINTS = 768  # simulated jointly; the cost is their cube
_PSEUDO_COUNT = 0.5  # units added at an extreme, as in Jeffreys' Beta(½, ½) prior


def pointwise_critical(prob: float) -> float:
    """The |z|-score that one Gaussian stays below with probability `prob`."""
    return -NormalDist().inv_cdf((1 - prob) / 2)


def simultaneous_critical(covariance: Callable[[Array], Array], z: Array, prob: float) -> Array:
    """The |z|-score that a Gaussian process stays below at all of `z` with probability `prob`."""
    lowest, highest = pointwise_critical(prob), pointwise_critical(1 - (1 - prob) / len(z))
    if (1 - prob) * _DRAWS < _TAIL_DRAWS or len(z) == 1:
        return highest  # Bonferroni, where simulation cannot resolve the tail
    matrix = covariance(z[generator(0).permutation(len(z))[:_MAX_POINTS]])
    xp = namespace(matrix)
    scale = safe_divide(1.0, safe_sqrt(xp.where(matrix.diagonal() > 1e-290, matrix.diagonal(), 0)))
    # The symmetric root is continuous in the matrix, so a change of units cannot move the band.
    root = _symmetric_root(xp.clip(matrix * scale * scale[:, None], -1, 1))
    normals = xp.asarray(_normals(bucket(len(root), _MAX_POINTS, 256))[: len(root)])
    # Float32 finds the two draws around the quantile, and only those are scored in full precision.
    scores = xp.abs(constant(root).astype(np.float32) @ normals)
    rank, fraction = divmod(prob * (_DRAWS - 1), 1)
    pair = scores.max(axis=0).argsort()[int(rank) : int(rank) + 2]
    below, above = xp.abs(root @ normals[:, pair]).max(axis=0)
    critical = below + fraction * (above - below)
    if len(z) > _MAX_POINTS:
        # Each further doubling of the points is charged what the last one cost.
        special = scientific(matrix).special
        tail = special.ndtr(-critical)
        growth = tail / special.ndtr(-xp.quantile(scores[: len(root) // 2].max(axis=0), prob))
        critical = -special.ndtri(tail * growth ** np.log2(len(z) / _MAX_POINTS))
    return xp.clip(critical, lowest, highest)


def _symmetric_root(matrix: Array) -> Array:
    """R with R R = M. Its derivative solves R dR + dR R = dM, where that of `eigh` may be NaN."""
    values, vectors = namespace(matrix).linalg.eigh(constant(matrix))
    roots = safe_sqrt(values - 1e-9)
    root = (vectors * roots) @ vectors.T
    if not is_traced(matrix):
        return root
    change = vectors.T @ (matrix - constant(matrix)) @ vectors  # 0, with the derivative of M
    return root + vectors @ safe_divide(change, roots + roots[:, None]) @ vectors.T


@cache
def _normals(rows: int) -> np.ndarray:
    return generator(0).standard_normal((rows, _DRAWS), dtype=np.float32)


def student_critical(critical: Array, degrees: Array) -> Array:
    """The Student quantile with the tail probability of a normal one, after Wallace (1959)."""
    xp = namespace(critical, degrees)
    degrees = xp.minimum(xp.maximum(degrees, 1), 1e15)  # infinitely many give the normal's
    return xp.sqrt(
        degrees * xp.expm1((critical * (8 * degrees + 3) / (8 * degrees + 1)) ** 2 / degrees)
    )


def beta_quantile(a: Array, b: Array, critical: Array) -> Array:
    """The Beta(a, b) quantile at a positive z-score, after Paulson (1942). JAX can trace it."""
    xp = namespace(a, b, critical)
    first, second = 1 / (9 * xp.maximum(a, 0.25)), 1 / (9 * xp.maximum(b, 0.25))
    leading = (1 - second) ** 2 - critical**2 * second
    middle = (1 - first) * (1 - second)
    root = middle + safe_sqrt(middle**2 - leading * ((1 - first) ** 2 - critical**2 * first))
    odds = second / first * root**3
    return odds / (odds + xp.maximum(leading, 0) ** 3)


class Spread(NamedTuple):
    """How a quantity varies over `size` independent units: its mean, variance and extremes."""

    mean: Array
    variance: Array
    low: Array
    high: Array
    size: float

    def bounds(self, critical: Array, limits: tuple[Array, Array] | None) -> tuple[Array, Array]:
        """Bounds on its expectation, given any `limits` on its possible values.

        Each side adds half a unit at its own extreme, then takes the quantile of the Beta with
        the Dirichlet posterior's mean and variance. For 0/1 values that is Jeffreys' interval.
        """
        xp = namespace(self, critical, limits)
        # Few units understate the range, by about as much as Student exceeds the normal.
        excess = student_critical(critical, self.size - 1) / critical - 1
        low, high = (
            end + sign * excess * (self.high - self.low)
            for end, sign in ((self.low, -1), (self.high, 1))
        )
        if limits is not None:
            low, high = xp.maximum(low, limits[0]), xp.minimum(high, limits[1])
        span = high - low
        mean = xp.clip(safe_divide(self.mean - low, span), 0, 1)
        variance = safe_divide(safe_divide(self.variance, span), span)
        lower = high - span * self._upper(1 - mean, variance, critical)
        upper = low + span * self._upper(mean, variance, critical)
        return xp.minimum(lower, self.mean), xp.maximum(upper, self.mean)

    def bounds_with_unseen(
        self, critical: Array, limits: tuple[Array, Array] | None, rows: Array
    ) -> tuple[Array, Array]:
        """The bounds, widened to allow for mass that none of so many independent rows has hit."""
        return self.with_unseen(self.bounds(critical, limits), critical, limits, rows)

    def with_unseen(
        self, bounds: tuple, critical: Array, limits: tuple[Array, Array] | None, rows: Array
    ) -> tuple[Array, Array]:
        """Any `bounds`, widened in that way."""
        lower, upper = bounds
        if limits is None:
            return lower, upper
        xp, unseen = namespace(self, critical), beta_quantile(_PSEUDO_COUNT, rows, critical)
        floor, ceiling = (self.mean + unseen * (limit - self.mean) for limit in limits)
        return xp.minimum(lower, floor), xp.maximum(upper, ceiling)

    def _upper(self, mean: Array, variance: Array, critical: Array) -> Array:
        """The upper bound for values in [0, 1]."""
        xp = namespace(mean, variance)
        size = self.size + _PSEUDO_COUNT
        added = _PSEUDO_COUNT / size
        variance = (1 - added) * (variance + added * (1 - mean) ** 2) / (size + 1)
        mean = mean + added * (1 - mean)
        size = xp.maximum(safe_divide(mean * (1 - mean), variance) - 1, 1)
        return beta_quantile(mean * size, (1 - mean) * size, critical)
