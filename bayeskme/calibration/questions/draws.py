"""A density for a posterior that is known only by its draws."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.interop.priors import Prior
from bayeskme.numerics.mixture import Mixture, fit_mixture, spread_labels

_SIZES = (1, 2, 3, 5, 8, 12, 18)  # of a mixture
_PATIENCE = 2  # sizes in a row that are no better, after which larger ones are not tried
_UNSEEN = 0.5  # the count of a value that no draw has, as under Jeffreys' prior


def closest_mixture(points: np.ndarray, rng: np.random.Generator) -> Mixture:
    """The Gaussian mixture with the best Bayesian information criterion."""
    fits, scores = [], []
    for size in _SIZES:
        fits.append(fit := fit_mixture(points, spread_labels(points, size, rng)))
        scores.append(fit.log_prob(points).sum() - fit.num_parameters * np.log(len(points)) / 2)
        if len(scores) - np.argmax(scores) > _PATIENCE:
            break
    return fits[np.argmax(scores)]


class DrawDensity(NamedTuple):
    """The frequency of the discrete values, times a mixture's conditional density of the others.

    The mixture is in the prior's latent coordinates, so it puts no mass beyond a bound.
    """

    prior: Prior
    mixture: Mixture
    counted: np.ndarray  # the discrete values of each draw

    @staticmethod
    def fit(prior: Prior, draws: np.ndarray, rng: np.random.Generator) -> "DrawDensity":
        mixture = closest_mixture(prior.to_latent(prior.jittered(draws, rng))[0], rng)
        return DrawDensity(prior, mixture, prior.rounded(draws)[:, prior.discrete])

    def log_ratio(self, theta: np.ndarray) -> np.ndarray:
        """The log of this density over the prior's."""
        theta, discrete = self.prior.rounded(theta), self.prior.discrete
        latent, log_jacobian = self.prior.to_latent(theta)
        logs = self.mixture.log_prob(latent) - log_jacobian - self.prior.log_prob(theta)
        if not discrete.any():
            return logs
        roots = self.mixture.roots[:, discrete]
        margin = self.mixture._replace(
            means=self.mixture.means[:, discrete],
            roots=np.linalg.cholesky(roots @ roots.swapaxes(1, 2)),
        )
        return logs - margin.log_prob(theta[:, discrete]) + self._log_frequency(theta[:, discrete])

    def _log_frequency(self, values: np.ndarray) -> np.ndarray:
        """Of each combination, with Witten-Bell smoothing towards independent sites."""
        size, kinds = len(self.counted), len(np.unique(self.counted, axis=0))
        alone = sum(
            np.log(np.maximum(_counts(self.counted[:, [j]], values[:, [j]]), _UNSEEN) / size)
            for j in range(values.shape[1])
        )
        together = scipy.special.xlogy(1, _counts(self.counted, values))
        return np.logaddexp(together, np.log(kinds) + alone) - np.log(size + kinds)


def _counts(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """How many of the rows equal each query."""
    codes = np.unique(np.vstack([rows, queries]) + 0.0, axis=0, return_inverse=True)[1].ravel()
    return np.bincount(codes[: len(rows)], minlength=codes.max() + 1)[codes[len(rows) :]]
