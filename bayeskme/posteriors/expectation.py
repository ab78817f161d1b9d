"""The posterior over an expectation E f(X)."""

import numpy as np

from bayeskme.interop.distributions import covariance_root
from bayeskme.interop.summary import Checked
from bayeskme.numerics.precision import Array, namespace, safe_sqrt
from bayeskme.posteriors.bands import Spread, pointwise_critical
from bayeskme.posteriors.estimate import PosteriorEstimate


class Expectation(Checked, PosteriorEstimate):
    """The posterior over E f(X), under Dirichlet weights on the units' `values` of f."""

    values: Array  # (outputs, units)
    worth: Array  # the units', in independent ones
    shares: Array  # each unit's part of that

    def __init__(self, values: Array, shape: tuple[int, ...], worth: Array, shares: Array) -> None:
        self.name, self.values, self.worth, self.shares = "E f(X)", values, worth, shares
        # Measured from the first unit, so that a constant has exactly its own value.
        mean = values[:, 0] + (values - values[:, :1]) @ shares
        self.estimate, self.degrees = mean.reshape(shape)[()], worth - 1
        variance = (values - mean[:, None]) ** 2 @ shares
        self.standard_error = safe_sqrt(variance / (worth + 1)).reshape(shape)[()]

    @property
    def variance(self) -> Array:
        """The posterior variance of each output of f."""
        return self.standard_error**2

    def _bounds(self, prob: float) -> tuple[Array, Array]:
        return self._bounds_at(pointwise_critical(prob))

    def _bounds_at(self, critical: Array) -> tuple[Array, Array]:
        """Beta bounds, which follow the skew of the values."""
        xp, values = namespace(self), self.values.reshape(*np.shape(self.estimate), -1)
        # An indicator that never fired still has a probability above 0.
        binary = ((values == 0) | (values == 1)).all(axis=-1)
        ends = xp.where(binary, 0, values.min(axis=-1)), xp.where(binary, 1, values.max(axis=-1))
        spread = Spread(self.estimate, self.variance * (self.worth + 1), *ends, self.worth)
        return spread.bounds(critical, (xp.where(binary, 0, -xp.inf), xp.where(binary, 1, xp.inf)))

    def _covariance_root(self) -> Array:
        root = (self.values - self.estimate.reshape(-1, 1)) * safe_sqrt(self.shares)
        return root if len(root) >= root.shape[1] else covariance_root(root @ root.T)

    def _problems(self) -> list[str]:
        constant = (np.ptp(self.values, axis=1) == 0) & ~np.isin(self.values[:, 0], (0, 1))
        reason = "f has one value in all the data, which cannot show how far a rare one may lie."
        return [reason] * bool(constant.any())
