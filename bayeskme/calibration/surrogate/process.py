"""A linear trend plus a Matérn Gaussian process in the parameters, for many targets at once."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from bayeskme.kernels.radial import Matern
from bayeskme.regression.features import Nystrom
from bayeskme.regression.location_scale import Fit
from bayeskme.regression.path import RidgePath

DEGREE = 10
_RATIOS = np.geomspace(1e-10, 1e3, 40)  # noise to signal, per unit of the largest eigenvalue
_KERNEL = Matern()
_GRADIENT_ROWS, _GRADIENT_STEP = 100, 0.02  # the step is in lengthscales


@dataclass(frozen=True)
class ParameterBasis:
    """Each parameter's Chebyshev polynomials, then kernels at the landmarks."""

    centre: np.ndarray
    radius: np.ndarray
    metric: np.ndarray  # from centred parameters to lengthscales
    landmarks: np.ndarray

    @property
    def size(self) -> int:
        return len(self.centre) * DEGREE + len(self.landmarks)

    def polynomials(self, theta: np.ndarray) -> np.ndarray:
        """Shape `(n, parameters, degree)`. Only the linear term extrapolates."""
        scaled = (theta - self.centre) / self.radius
        terms = chebvander(np.clip(scaled, -1, 1), DEGREE)[..., 1:]
        terms[..., 0] = scaled
        return terms

    def trend(self, theta: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(theta)), (theta - self.centre) / self.radius])

    def in_lengthscales(self, theta: np.ndarray) -> np.ndarray:
        return (theta - self.centre) @ self.metric

    def __call__(self, theta: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        polynomial, kernel = np.split(slopes, [len(self.centre) * DEGREE])
        values = self.polynomials(theta).reshape(len(theta), -1) @ polynomial
        if not kernel.any():
            return values
        curves = Nystrom(_KERNEL, self.in_lengthscales(self.landmarks), kernel)
        return values + curves(self.in_lengthscales(theta))


class Process:
    """Fits at these parameters. Each target takes the penalty with the best evidence."""

    def __init__(self, theta: np.ndarray, basis: ParameterBasis) -> None:
        self.theta, self.basis = theta, basis
        self.features = Nystrom.at(_KERNEL, basis.in_lengthscales(basis.landmarks), 1e-13)
        features = self.features(basis.in_lengthscales(theta))
        self.path = RidgePath.from_features(features, trend=basis.trend(theta))
        self._grid = _RATIOS * max(self.path.values.max(), 1e-6)

    def log_evidence(self, targets: np.ndarray) -> float:
        return self.path.log_evidence(targets, self._grid).max(axis=0).sum()

    def penalties(self, targets: np.ndarray) -> np.ndarray:
        return self._grid[self.path.log_evidence(targets, self._grid).argmax(axis=0)]

    def fit(self, targets: np.ndarray) -> Fit:
        penalties = self.penalties(targets)
        curved, linear = self.path.coefficients(targets, penalties)
        polynomial = np.zeros((len(linear) - 1, DEGREE, targets.shape[1]))
        polynomial[:, 0] = linear[1:]
        slopes = np.vstack([*polynomial, self.features.whitener @ curved])
        held_out = targets - self.path.held_out_residuals(targets, penalties)
        return Fit(self.basis, linear[0], slopes, held_out)

    def variance(self, theta: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """The fit's own variance at new parameters, relative to each target's noise."""
        features = self.features(self.basis.in_lengthscales(theta))
        return self.path.variance(features, penalties, self.basis.trend(theta))

    def gradient_covariance(self, targets: np.ndarray) -> np.ndarray:
        """How much the fit's gradients vary, in lengthscales and units of noise."""
        fit, rows = self.fit(targets), self.theta[:: max(1, len(self.theta) // _GRADIENT_ROWS)]
        noise, here = (targets - fit.held_out).std(axis=0) + 1e-100, fit(rows)
        steps = _GRADIENT_STEP * np.linalg.pinv(self.basis.metric)
        slopes = np.stack([(fit(rows + step) - here) / noise for step in steps])
        slopes = (slopes - slopes.mean(axis=1, keepdims=True)).reshape(len(steps), -1)
        return slopes @ slopes.T
