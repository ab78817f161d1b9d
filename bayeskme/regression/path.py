"""The model of `Ridge` at many penalties, for the price of one eigendecomposition."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from bayeskme.numerics.inverse import Inverse, scale_rows
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.regression.ridge import LEAST_SLACK, LeastSquares, row_forms

_RESOLVED = 1e-13  # the relative eigenvalue, or sum of squares, below which only rounding is left


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RidgePath:
    """Ridge regression along the principal directions of its design, outside the trend.

    Targets are `(n, k)`. Methods that take a `grid` of penalties score every target at each.
    Those that take a `penalty` take one number, or one for each target.
    """

    trend: LeastSquares
    values: Array  # the eigenvalues
    vectors: Array  # (n, directions), orthonormal under the weights; 0 where unresolved
    loadings: Array  # from coefficients on the directions to coefficients on the design
    overlap: Array  # the design's coefficients on the trend

    @staticmethod
    def from_features(
        features: Array, *, weights: Array | None = None, trend: Array | None = None
    ) -> "RidgePath":
        fixed, xp = LeastSquares.of(trend, weights, len(features)), namespace(features, weights)
        rest = fixed.residuals(features)
        scaled = rest if weights is None else scale_rows(safe_sqrt(weights), rest)
        if rest.shape[1] > len(rest):
            values, vectors = _resolved(*xp.linalg.eigh(scaled @ scaled.T))
            loadings = scaled.T @ (vectors * safe_divide(1.0, values)[None])
        else:
            values, vectors = _resolved(*xp.linalg.eigh(scaled.T @ scaled))
            loadings = vectors * safe_divide(1.0, safe_sqrt(values))[None]
        return RidgePath(fixed, values, rest @ loadings, loadings, fixed.coefficients(features))

    @staticmethod
    def from_gram(
        gram: Array, *, weights: Array | None = None, trend: Array | None = None
    ) -> "RidgePath":
        """Rows of weight 0 are given no held-out residual."""
        fixed = LeastSquares.of(trend, weights, len(gram))
        roots = np.ones(len(gram)) if weights is None else safe_sqrt(weights)
        spectrum = Inverse.spectral(fixed.residuals(fixed.residuals(gram).T), 1.0, roots)
        values, vectors = _resolved(spectrum.values, spectrum.vectors)
        vectors = fixed.residuals(scale_rows(safe_divide(1.0, roots), vectors))
        loadings = scale_rows(weights, vectors) * safe_divide(1.0, values)[None]
        return RidgePath(fixed, values, vectors, loadings, fixed.coefficients(gram))

    def log_evidence(self, targets: Array, grid: Array, noise: Array | None = None) -> Array:
        """As `Ridge.log_evidence`, with shape `(len(grid), k)`."""
        xp, rest = namespace(self, targets, grid), self.trend.residuals(targets)
        total = scale_rows(self.trend.weights, rest**2).sum(axis=0)[None]
        squares = total - self.shrinkage(grid).T @ self._projected(rest) ** 2
        volume = xp.log1p(self.values[None] / grid[:, None]).sum(axis=1, keepdims=True)
        return self.trend.log_evidence(xp.maximum(squares, _RESOLVED * total), volume, noise)

    def held_out_errors(self, targets: Array, grid: Array) -> Array:
        """The weighted sums of squared leave-one-out residuals, with shape `(len(grid), k)`."""
        rest, kept = self.trend.residuals(targets), self.shrinkage(grid)
        fits = self.vectors @ (kept.T[:, :, None] * self._projected(rest)[None])
        squares = ((rest[None] - fits) / self._slack(kept).T[:, :, None]) ** 2
        return squares.sum(axis=1) if self.trend.weights is None else self.trend.weights @ squares

    def shrinkage(self, penalty: Array) -> Array:
        """The share of each direction that is kept, with a column for each penalty."""
        penalties = namespace(penalty).reshape(penalty, (1, -1))
        return self.values[:, None] / (self.values[:, None] + penalties)

    def coefficients(self, targets: Array, penalty: Array) -> tuple[Array, Array]:
        """As `Ridge.coefficients`."""
        projected = self._projected(self.trend.residuals(targets))
        slopes = self.loadings @ (self.shrinkage(penalty) * projected)
        return slopes, self.trend.coefficients(targets) - self.overlap @ slopes

    def held_out_residuals(self, targets: Array, penalty: Array) -> Array:
        """Each row's error under a fit without it."""
        rest, kept = self.trend.residuals(targets), self.shrinkage(penalty)
        return (rest - self.vectors @ (kept * self._projected(rest))) / self._slack(kept)

    def variance(self, features: Array, penalty: Array, trend: Array | None = None) -> Array:
        """As `FeatureRidge.variance`, in the resolved directions; a column for each penalty."""
        trend = np.empty((len(features), 0)) if trend is None else trend
        along = (features - trend @ self.overlap) @ self.loadings
        return row_forms(trend, self.trend.covariance)[:, None] + along**2 @ self.shrinkage(penalty)

    def _projected(self, rest: Array) -> Array:
        return self.vectors.T @ scale_rows(self.trend.weights, rest)

    def _slack(self, kept: Array) -> Array:
        own = scale_rows(self.trend.weights, self.vectors**2 @ kept)
        return namespace(own).maximum(1 - self.trend.leverage[:, None] - own, LEAST_SLACK)


def _resolved(values: Array, vectors: Array) -> tuple[Array, Array]:
    kept = values > _RESOLVED * namespace(values).max(values, initial=0)
    return values * kept, vectors * kept[None]


def second_moments(features: Array, targets: Array, weights: Array | None = None) -> Array:
    """Σ weight · v vᵀ over rows v = (1, features, targets): all that least squares needs.

    Moments add, so rows can be read in blocks and a fold can be subtracted.
    """
    rows = np.column_stack([np.ones(len(features)), features, targets])
    rows = rows if weights is None else scale_rows(np.sqrt(weights), rows)
    return rows.T @ rows


class MomentPath(NamedTuple):
    """The path with a free intercept, for rows that are known only by their `second_moments`."""

    means: np.ndarray  # of the features, then the targets
    values: np.ndarray
    axes: np.ndarray
    cross: np.ndarray  # between the axes and the targets

    @staticmethod
    def of(moments: np.ndarray, width: int) -> "MomentPath":
        """The first `width` columns after the constant are the features."""
        means = moments[0, 1:] / moments[0, 0]
        scatter = _about(moments, means)
        spectrum = Inverse.spectral(scatter[:width, :width], 1.0)
        cross = spectrum.vectors.T @ scatter[:width, width:]
        return MomentPath(means, spectrum.values, spectrum.vectors, cross)

    def coefficients(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The slopes on the features, and the intercepts."""
        slopes = self.axes @ (self.cross / (self.values + penalty)[:, None])
        return slopes, self.means[len(slopes) :] - self.means[: len(slopes)] @ slopes

    def errors(self, moments: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """Each penalty's squared error on the rows with these moments, summed over the targets."""
        scatter, width = _about(moments, self.means), len(self.values)
        linear = (self.axes.T @ scatter[:width, width:] * self.cross).sum(axis=1)
        quadratic = self.axes.T @ scatter[:width, :width] @ self.axes * (self.cross @ self.cross.T)
        inverse = 1 / (self.values + grid[:, None])
        gains = ((inverse @ quadratic - 2 * linear) * inverse).sum(axis=1)
        return scatter[width:, width:].trace() + gains


def _about(moments: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Second moments about the centre."""
    shift = np.outer(moments[0, 1:] - moments[0, 0] * centre / 2, centre)
    return moments[1:, 1:] - shift - shift.T
