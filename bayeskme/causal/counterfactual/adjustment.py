"""Weights that move observed outcomes to other covariates, and the error of any mean under them."""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.counterfactual.nuisance import CrossFit
from bayeskme.numerics.partition import summing

_CAP = 2.0  # over √targets: no row then adds more than a few times the targets' own variance
_LEAST_CAP = 5.0  # times an equal weight, so that a small sample can still be reweighted


class Adjustment(NamedTuple):
    """`weights` on the regression's seen rows stand for the distribution `target` on all rows."""

    regression: CrossFit
    target: np.ndarray
    weights: np.ndarray

    @staticmethod
    def doubly_robust(regression: CrossFit, target: np.ndarray, ratio: np.ndarray) -> "Adjustment":
        """AIPW: the mean prediction under `target`, plus the residuals weighted by `ratio`."""
        left = target.copy()
        left[regression.seen] -= ratio
        return Adjustment(regression, target, ratio + regression.row_weights(left))

    @property
    def contrast(self) -> np.ndarray:
        """The target less the weights, on all rows."""
        contrast = self.target.copy()
        contrast[self.regression.seen] -= self.weights
        return contrast

    @property
    def bias_variance(self) -> float:
        """The expected squared bias in the mean outcome, from what the weights leave unbalanced."""
        return float(self.regression.prior @ (self.contrast @ self.regression.features) ** 2)

    @property
    def degrees(self) -> float:
        """Satterthwaite's degrees of freedom: few if a few units carry the weight."""
        squares = np.bincount(self.regression.units, np.abs(self.contrast)) ** 2
        return max(float(squares.sum() ** 2 / (squares @ squares)) - 1, 1.0)

    def influence(self, values: np.ndarray, observed: np.ndarray | None = None) -> np.ndarray:
        """Each unit's share of the error in `weights @ values`; shape `(units, k)`.

        With `observed` values on all rows, it is the error of that less their mean under the
        target. The final weights multiply the residuals, so extrapolation is paid for.
        """
        fitted, seen = self.regression.predict(values), self.regression.seen
        gaps = fitted if observed is None else fitted - observed
        size = len(np.unique(self.regression.units[self.target > 0]))
        terms = self.target[:, None] * (gaps - self.target @ gaps) * (size / (size - 1)) ** 0.5
        terms[seen] += self.weights[:, None] * (values - fitted[seen])
        return summing(self.regression.units) @ terms


def capped(ratio: np.ndarray, targets: int) -> np.ndarray:
    """Importance weights, none so large that one noisy propensity rules the estimate."""
    equal = 1 / max(int(np.count_nonzero(ratio)), 1)
    return np.minimum(ratio, max(_CAP / targets**0.5, _LEAST_CAP * equal))
