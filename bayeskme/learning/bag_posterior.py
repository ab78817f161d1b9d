"""The posterior of each bag's embedding, under a Gaussian prior fitted to all the bags."""

from dataclasses import dataclass

import numpy as np

from bayeskme.learning.bags import Bags
from bayeskme.numerics.precision import safe_divide

_JITTER = 1e-10  # of the features' squared size, where bags have no spread within them


def sampling_noise(bags: Bags) -> np.ndarray:
    """1/n for a sampled bag, and 0 for one that is known exactly."""
    return bags.sampled / bags.sizes


@dataclass(frozen=True)
class BagPrior:
    """True features ~ N(centre, R), seen with noise Σ/n, in axes where Σ = I and R is diagonal.

    Features are `centre + coordinates @ axes`, and `variances` is the diagonal of R.
    """

    centre: np.ndarray
    to_axes: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @staticmethod
    def fit(means: np.ndarray, noise: np.ndarray, within: np.ndarray) -> "BagPrior":
        """By the method of moments, with Σ as `within`. Noisier bags count for less."""
        values, rotation = np.linalg.eigh(within)
        root = np.sqrt(np.maximum(values, 0) + _JITTER * (means**2).sum(axis=1).mean() + 1e-300)
        precisions = 1 / (noise + noise.min() + 1e-12)
        shares = precisions / precisions.sum()
        seen = (means - shares @ means) @ rotation / root
        spread, turn = np.linalg.eigh(seen.T * shares @ seen)
        variances = np.maximum(spread - shares @ noise, 0)
        return BagPrior(
            shares @ means, rotation / root @ turn, turn.T * root @ rotation.T, variances
        )

    def posterior(self, means: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each bag's posterior mean less the centre, and its variances along `axes`."""
        noise = noise[:, None]
        gain = 1 - safe_divide(noise, self.variances + noise)
        return gain * ((means - self.centre) @ self.to_axes) @ self.axes, gain * noise
