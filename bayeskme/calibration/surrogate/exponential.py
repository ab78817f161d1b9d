"""An exponential family in the parameters, learned from the outputs' mean alone.

    log p(x | θ) = θ · s(x) - A(θ),    where the gradient of A is E[s | θ]

This is Wedderburn's (1974) quasi-likelihood under a canonical link. It needs no model of the noise,
so it has the skew right where counts or proportions near their limits.
"""

from dataclasses import dataclass

import numpy as np

from bayeskme.calibration.surrogate.regression import Regressor
from bayeskme.calibration.surrogate.training import OBSERVED, Training
from bayeskme.numerics.robust import whitening, z_scores
from bayeskme.regression.features import intercept
from bayeskme.regression.location_scale import Fit
from bayeskme.regression.ridge import LeastSquares

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)  # for A, along a ray from the centre


@dataclass(frozen=True)
class ExponentialLikelihood:
    """`statistics` are the queries' s, and `means` is E[s | θ]."""

    centre: np.ndarray
    metric: np.ndarray
    statistics: np.ndarray
    means: Fit

    @staticmethod
    def fit(runs: Training) -> "ExponentialLikelihood":
        theta, n, x = runs.theta, len(runs.theta), z_scores(runs.rows).values
        centre, metric = theta.mean(axis=0), whitening(theta)
        regressor = Regressor(theta, x[:n], runs.num_landmarks)
        noise = whitening(x[:n] - regressor.process.fit(x[:n]).held_out)
        line = LeastSquares.of(np.c_[intercept(theta), (theta - centre) @ metric], None, n)
        # The score of a linear Gaussian model: its slopes, over its noise's covariance.
        s = x @ noise @ (line.coefficients(x[:n])[1:] @ noise).T
        return ExponentialLikelihood(centre, metric, s[n:], regressor.fit(s[:n]))

    def __call__(self, theta: np.ndarray, queries: np.ndarray = OBSERVED) -> np.ndarray:
        offsets = theta - self.centre
        rays = self.centre + np.multiply.outer((1 + _NODES) / 2, offsets)
        means = self.means(rays.reshape(-1, theta.shape[2])).reshape(rays.shape)
        gaps = self.statistics[queries, None] - np.tensordot(_WEIGHTS / 2, means, 1)
        return (gaps * (offsets @ self.metric)).sum(axis=2)
