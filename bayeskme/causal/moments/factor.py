"""A quasi-likelihood for the parameters of a moment restriction, as a NumPyro factor."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.causal.moments.linearization import Linearization
from bayeskme.causal.moments.model import ResidualModel
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.numerics.precision import Array, as_float, broadcasting, in_float64, matmul

_SLACK = 10.0  # growth of the remaining moments that costs nothing, in units of the noise


@dataclass(frozen=True, repr=False, eq=False)
class MomentFactor(Summarized):
    """Call it on the parameters inside a NumPyro model, in place of a likelihood.

    No single temperature on the V-statistic suits all parameters. So the moments that decide the
    estimate are whitened by their sampling covariance, which gives the posterior the sandwich's
    spread. The other moments only rule out distant roots of those.
    """

    model: ResidualModel
    local: Linearization
    whitened: np.ndarray  # (n q, k) weights on the residuals
    noise: float
    misfit: float

    @staticmethod
    def of(
        model: ResidualModel, local: Linearization, coordinates: np.ndarray, covariance: np.ndarray
    ) -> "MomentFactor":
        """For the estimate's error in the rows of `coordinates`, which has this covariance."""
        if local.exact:
            raise ValueError("The residuals are all 0, so the quasi-posterior is a single point.")
        spread = np.sqrt(covariance.diagonal())
        values, vectors = np.linalg.eigh(covariance / np.outer(spread, spread))
        kept = values > 1e-14
        root = (coordinates.T / spread) @ vectors[:, kept] / np.sqrt(values[kept])
        whitened = (local.influence @ root).reshape(local.residuals.size, kept.sum())
        return MomentFactor(model, local, whitened, local.diagonal_sum, local.misfit)

    def __call__(self, params: Any, name: str = "moments") -> None:
        """Add the log quasi-likelihood of `params` to the running model, as the site `name`."""
        import numpyro

        numpyro.factor(name, self.log_density(params))

    @broadcasting()
    def log_density(self, params: Any) -> Array:
        """The log quasi-likelihood, up to a constant."""
        return in_float64(self._log_density, jax.tree.map(as_float, params))

    def _log_density(self, params: Any) -> Array:
        local = self.local
        residuals = self.model(params) / local.scales
        scores = matmul(residuals.ravel(), self.whitened)
        rest = matmul(residuals.T, local.features).ravel()
        rest = rest - matmul(local.axes, matmul(rest, local.axes))
        growth = ((rest**2).sum() - self.misfit) / self.noise
        return -((scores**2).sum() + jnp.maximum(growth - _SLACK, 0)) / 2

    def _summary(self) -> Summary:
        informative = f"{self.whitened.shape[1]} of {len(self.local.free)} direction(s)"
        title = f"Quasi-likelihood factor on {self.model.rows:,} rows"
        return Summary(title, {"informative in": informative})
