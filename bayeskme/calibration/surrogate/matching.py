"""Kernel Bayes' rule on the runs themselves: how often does θ give an output like this one?

The likelihood is the conditional embedding E[k(X, x) | θ], for a kernel that is 1 on the runs
nearest to x. Where that many runs equal x, as when an epidemic dies out, nothing is approximated
but the curve in θ.
"""

from typing import NamedTuple

import numpy as np

from bayeskme.calibration.surrogate.regression import Regressor
from bayeskme.calibration.surrogate.training import OBSERVED, Training
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.robust import squash, standardize
from bayeskme.regression.location_scale import Fit

_LANDMARKS = 40  # a few dozen matches cannot resolve more


class MatchLikelihood(NamedTuple):
    """The chance of matching each query. Below its `floor`, no run could tell it from 0."""

    chances: Fit
    floor: float
    exact: bool  # whether the observation's matches all equal it

    @staticmethod
    def fit(runs: Training) -> "MatchLikelihood":
        n, rows = len(runs.theta), squash(standardize(runs.rows).values)
        distances = squared_distances(rows[:n], rows[n:], np.ones(())).round(9)
        # Stone's rate for nearest neighbours: the count grows, and its share of the runs falls.
        radii = np.sort(distances, axis=0)[int(n**0.6)]
        matches = 1.0 * (distances <= radii)
        regressor = Regressor(runs.theta, matches[:, :1], min(_LANDMARKS, n // 3))
        return MatchLikelihood(regressor.process.fit(matches), 1 / n, not radii[0])

    def __call__(self, theta: np.ndarray, queries: np.ndarray = OBSERVED) -> np.ndarray:
        fit, rows = self.chances, theta.reshape(-1, theta.shape[2])
        chances = fit.intercept[queries] + fit.basis(rows, fit.slopes[:, queries])
        chances = chances.reshape(*theta.shape[:2], -1)
        own = chances[0].T if len(theta) == 1 else np.einsum("qmq->qm", chances)
        return np.log(np.maximum(own, self.floor))
