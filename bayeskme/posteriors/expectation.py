"""The posterior over an expectation E f(X)."""

from typing import Any

import jax
import numpy as np

from bayeskme.interop.arviz import to_arviz
from bayeskme.interop.plots import axes
from bayeskme.interop.summary import Checked
from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array, broadcasting, is_traced, namespace, safe_sqrt
from bayeskme.numerics.randomness import Key, draw, normal
from bayeskme.posteriors.bands import Spread, pointwise_critical
from bayeskme.posteriors.estimate import Estimate

_GAUSSIAN_UNITS = 2048  # from here on, a Gaussian may stand in for Dirichlet draws
_EXACT_ENTRIES = 2**25  # of the Dirichlet weights that one call draws


def dirichlet_shares(concentrations: Array, num_draws: int, key: Key) -> Array:
    """Dirichlet draws, with shape `(num_draws, len(concentrations))`."""
    shape = num_draws, len(concentrations)
    if is_traced(concentrations):
        seed = draw(key, (), lambda rng: np.asarray(rng.integers(2**24))).astype("uint32")
        return jax.random.dirichlet(jax.random.key(seed), concentrations, (num_draws,))
    gammas = draw(key, shape, lambda rng: rng.standard_gamma(concentrations, shape))
    return gammas / gammas.sum(axis=1, keepdims=True)


class Expectation(Checked, Estimate):
    """The posterior over E f(X), under Dirichlet weights on the units' `values` of f."""

    values: Array  # (outputs, units)
    worth: Array  # the units', in independent ones

    def __init__(self, values: Array, shape: tuple[int, ...], worth: Array) -> None:
        if not is_traced(values) and not np.isfinite(values).all():
            raise ValueError("`f` gave NaN or infinity at some rows, so it has no expectation.")
        self.name, self.values, self.worth, self.degrees = "E f(X)", values, worth, worth - 1
        self.estimate = values.mean(axis=1).reshape(shape)[()]
        self.standard_error = self._shaped(safe_sqrt(values.var(axis=1) / (worth + 1)))

    @property
    def variance(self) -> Array:
        """The posterior variance of each output of f."""
        return self.standard_error**2

    def _bounds(self, prob: float) -> tuple[Array, Array]:
        """Beta bounds, which follow the skew of the values."""
        v = self.values
        spread = Spread(v.mean(axis=1), v.var(axis=1), v.min(axis=1), v.max(axis=1), self.worth)
        xp = namespace(v)
        # An indicator that never fired still has a probability above 0.
        binary = ((v == 0) | (v == 1)).all(axis=1)
        spread = spread._replace(
            low=xp.where(binary, 0, spread.low), high=xp.where(binary, 1, spread.high)
        )
        limits = xp.where(binary, 0, -xp.inf), xp.where(binary, 1, xp.inf)
        lower, upper = spread.bounds(pointwise_critical(prob), limits)
        return self._shaped(lower), self._shaped(upper)

    @broadcasting()
    def sample(self, num_draws: int, *, key: Key) -> Array:
        """Draws, with shape `(num_draws, ...)`."""
        units = self.values.shape[1]
        if (
            checks.count(num_draws, "num_draws") * units <= _EXACT_ENTRIES
            or units < _GAUSSIAN_UNITS
        ):
            draws = dirichlet_shares(np.ones(units) * self.worth / units, num_draws, key)
            draws = draws @ self.values.T
        else:  # by now the draws are Gaussian
            mean = self.values.mean(axis=1)
            root = namespace(mean).linalg.qr(self.values.T - mean, mode="r")
            root = root / (units * (self.worth + 1)) ** 0.5
            draws = mean + normal(key, (num_draws, len(root))) @ root
        return draws.reshape(num_draws, *np.shape(self.estimate))

    def to_arviz(self, num_draws: int = 1000, *, key: Key = 0) -> Any:
        """Draws for ArviZ, named "expectation"."""
        return to_arviz({"posterior": {"expectation": self.sample(num_draws, key=key)}})

    def plot(self, ax: Any = None) -> Any:
        """Draw a histogram of each output's posterior."""
        ax = axes(ax)
        ax.hist(self.sample(4000, key=0).reshape(4000, -1), 60, density=True, histtype="step")
        ax.set(xlabel="E f(X)", ylabel="posterior density")
        return ax

    def _problems(self) -> list[str]:
        constant = (np.ptp(self.values, axis=1) == 0) & ~np.isin(self.values[:, 0], (0, 1))
        reason = "f has one value in all the data, which cannot show how far a rare one may lie."
        return [reason] * bool(constant.any())

    def _shaped(self, values: Array) -> Array:
        return values.reshape(np.shape(self.estimate))[()]
