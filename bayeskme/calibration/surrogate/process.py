"""A linear trend plus a Matérn Gaussian process in the parameters, for many targets at once."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from bayeskme.kernels.radial import Matern
from bayeskme.numerics.distances import squared_distances

DEGREE = 10
_RATIOS = np.geomspace(1e-10, 1e3, 40)  # noise to signal, per unit of the largest eigenvalue
_MATERN = Matern()


class Features(NamedTuple):
    """A constant, each parameter's Chebyshev polynomials, and kernels at the landmarks."""

    centre: np.ndarray
    radius: np.ndarray
    metric: np.ndarray  # from centred parameters to lengthscales
    landmarks: np.ndarray

    def polynomials(self, theta: np.ndarray) -> np.ndarray:
        """Shape `(n, parameters, degree)`. Only the linear term extrapolates."""
        scaled = (theta - self.centre) / self.radius
        terms = chebvander(np.clip(scaled, -1, 1), DEGREE)[..., 1:]
        terms[..., 0] = scaled
        return terms

    def trend(self, theta: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(theta)), (theta - self.centre) / self.radius])

    def kernels(self, theta: np.ndarray) -> np.ndarray:
        a, b = ((rows - self.centre) @ self.metric for rows in (theta, self.landmarks))
        return _MATERN.profile(squared_distances(a, b, np.ones(())))

    def predict(self, theta: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        polynomial, kernel = np.split(coefficients[1:], [len(self.centre) * DEGREE])
        values = coefficients[0] + self.polynomials(theta).reshape(len(theta), -1) @ polynomial
        return values + self.kernels(theta) @ kernel if kernel.any() else values


class Fit(NamedTuple):
    """Coefficients on the `Features`, and leave-one-out predictions, a column for each target."""

    coefficients: np.ndarray
    held_out: np.ndarray


class Leverage(NamedTuple):
    """The process's own variance at new parameters, relative to each target's noise."""

    features: Features
    trend_root: np.ndarray
    overlap: np.ndarray
    to_landmarks: np.ndarray
    kept: np.ndarray

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        trend = self.features.trend(theta)
        curved = (self.features.kernels(theta) - trend @ self.overlap) @ self.to_landmarks
        return ((trend @ self.trend_root) ** 2).sum(axis=1, keepdims=True) + curved**2 @ self.kept


class Process:
    """A linear trend plus a Gaussian process, with one eigendecomposition for all targets."""

    def __init__(self, theta: np.ndarray, features: Features) -> None:
        self.features = features
        trend = features.trend(theta)
        self.trend, self.to_trend = trend, np.linalg.pinv(trend, rtol=1e-12)
        whitener = np.linalg.inv(
            np.linalg.cholesky(
                features.kernels(features.landmarks) + 1e-11 * np.eye(len(features.landmarks))
            )
        ).T
        kernels = features.kernels(theta)
        self.overlap = self.to_trend @ kernels
        curved = (kernels - trend @ self.overlap) @ whitener
        values, rotation = np.linalg.eigh(curved.T @ curved)
        kept = values > 1e-13 * max(values[-1], 1e-6)
        self.values, rotation = values[kept], rotation[:, kept] / np.sqrt(values[kept])
        self.vectors, self.to_landmarks = curved @ rotation, whitener @ rotation

    def evidence(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each target's best log evidence, the shrinkage that gives it, and its projection."""
        rest = targets - self.trend @ (self.to_trend @ targets)
        projected, total = self.vectors.T @ rest, (rest**2).sum(axis=0)
        signal = self.values / (_RATIOS[:, None] * self.values.max(initial=0))
        kept = signal / (1 + signal)
        unexplained = np.maximum(total - kept @ projected**2, 1e-14 * total) + 1e-200
        degrees = len(targets) - self.trend.shape[1]
        scores = -(degrees * np.log(unexplained) + np.log1p(signal).sum(axis=1)[:, None]) / 2
        return scores.max(axis=0), kept[scores.argmax(axis=0)].T, projected

    def fit(self, targets: np.ndarray) -> Fit:
        _, kept, projected = self.evidence(targets)
        linear, curved = self.to_trend @ targets, kept * projected
        residuals = targets - self.trend @ linear - self.vectors @ curved
        leverage = (self.trend * self.to_trend.T).sum(axis=1)[:, None] + self.vectors**2 @ kept
        on_kernels = self.to_landmarks @ curved
        linear = linear - self.overlap @ on_kernels
        polynomial = np.zeros((len(linear) - 1, DEGREE, targets.shape[1]))
        polynomial[:, 0] = linear[1:]
        coefficients = np.vstack([linear[:1], *polynomial, on_kernels])
        return Fit(coefficients, targets - residuals / np.maximum(1 - leverage, 1e-3))

    def leverage(self, targets: np.ndarray) -> Leverage:
        root = np.linalg.qr(self.to_trend.T).R.T
        return Leverage(
            self.features, root, self.overlap, self.to_landmarks, self.evidence(targets)[1]
        )

    def curvature(self, theta: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The covariance of the fit's gradients, in lengthscales and units of noise."""
        fit = self.fit(targets)
        coefficients = fit.coefficients / ((targets - fit.held_out).std(axis=0) + 1e-100)
        rows, steps = (
            theta[:: max(1, len(theta) // 100)],
            0.02 * np.linalg.pinv(self.features.metric),
        )
        here = self.features.predict(rows, coefficients)
        slopes = np.stack(
            [self.features.predict(rows + step, coefficients) - here for step in steps]
        )
        slopes = (slopes - slopes.mean(axis=1, keepdims=True)).reshape(len(steps), -1)
        return slopes @ slopes.T
