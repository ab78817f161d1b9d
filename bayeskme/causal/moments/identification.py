"""How well x predicts the residuals' gradient, and how far that widens the intervals.

Along each direction in the parameters, a jackknifed score test is inverted as in Fieller's
method. With strong instruments that gives the usual interval; with none, the whole line.
"""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import outside
from bayeskme.causal.moments.conditioning import Conditioning, unit_moments
from bayeskme.causal.moments.linearization import Linearization

_NEGLIGIBLE = 1e-4  # noise in the gradient's moments, as a share of their squared length


class ScoreTest(NamedTuple):
    """Along one direction: at a step t, the score is `t (1 - noise) - bias`.

    Its variance is `polyval(variance, t)`; `noise` is the sampling share of the gradient's moments.
    """

    noise: float
    bias: float
    variance: np.ndarray

    def excess(self, critical: float) -> np.ndarray:
        """How far the accepted steps reach past the usual interval, in squares: (down, up)."""
        slope = 1 - self.noise
        score = np.array([slope**2, -2 * slope * self.bias, self.bias**2])
        a, b, c = score - critical**2 * self.variance
        if slope <= 0 or a <= 0:
            return np.full(2, np.inf)
        reach = (np.array([b, -b]) + np.sqrt(max(b * b - 4 * a * c, 0))) / (2 * a)
        return np.maximum(np.maximum(reach, 0) ** 2 - critical**2 * self.variance[2], 0)


class Identification(NamedTuple):
    """A score test along each column of `basis`, in the linearization's coordinates."""

    basis: np.ndarray
    inverse: np.ndarray
    tests: list[ScoreTest]

    @staticmethod
    def of(local: Linearization, given: Conditioning) -> "Identification":
        span, features = given.span(local.features), local.features
        n, q, k = local.gradient.shape
        flat = local.gradient.reshape(n, q * k)
        unexplained = outside(span, flat) * np.sqrt(n / max(n - span.shape[1], 1))
        unexplained = unexplained.reshape(n, q, k) / local.gains
        weighted = unexplained * np.linalg.norm(features, axis=1)[:, None, None]
        noises, turn = np.linalg.eigh(np.tensordot(weighted, weighted, ([0, 1], [0, 1])))
        axes, largest = local.axes @ turn, np.bincount(given.units).max()
        tests = [ScoreTest(0.0, 0.0, np.zeros(3))] * k
        for j in np.flatnonzero(noises * largest > _NEGLIGIBLE):
            pair = unexplained @ turn[:, j], local.residuals
            shares = [unit_moments(features, values, given.units) for values in pair]
            tests[j] = _score_test(shares, axes[:, j], np.delete(axes, j, axis=1))
        return Identification(turn / local.gains[:, None], turn.T * local.gains, tests)

    @property
    def weakest(self) -> float:
        """The least ratio of signal to noise over the directions, like a first-stage F."""
        noise = max((test.noise for test in self.tests), default=0.0)
        return 1 / noise if noise else np.inf

    def excess(self, critical: float) -> np.ndarray:
        """Shape `(k, 2)`."""
        return np.reshape([test.excess(critical) for test in self.tests], (-1, 2))


def _score_test(shares: list[np.ndarray], axis: np.ndarray, others: np.ndarray) -> ScoreTest:
    """From each unit's moments of the gradient and the residual, less what others absorb."""
    slopes, levels = (share - share @ others @ others.T for share in shares)
    w, a = slopes @ axis, levels @ axis
    own, cross = slopes.T @ slopes, levels.T @ slopes
    linear = np.array([w @ w, 2 * w @ a, a @ a])
    # The estimated gradient is itself correlated with the errors of other units' moments.
    paired = np.array([(own * own).sum(), 2 * (own * cross).sum(), (cross * cross.T).sum()])
    return ScoreTest(own.trace(), cross.trace(), linear + paired)
