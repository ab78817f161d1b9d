"""The posterior of each bag's embedding, under a Gaussian prior fitted to all the bags."""

from dataclasses import dataclass

import numpy as np

from bayeskme.learning.bags import Bags
from bayeskme.numerics.precision import safe_divide

_EM_STEPS = 30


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
        """Find the centre and R by expectation-maximisation, given Σ as `within`."""
        values, rotation = np.linalg.eigh(within)
        root = np.sqrt(np.maximum(values, 0) + 1e-10 * (means**2).sum(axis=1).mean() + 1e-300)
        seen = means @ rotation / root
        trust = 1 / (noise + noise.min() + 1e-12)
        centre = np.average(seen, axis=0, weights=trust)
        # R stays within the span of the bags, which is the smaller space if they are few.
        basis = np.linalg.qr((seen - centre).T, mode="complete")[0]
        span, rest = np.hsplit(basis, [len(seen)])
        shift, between = _spread((seen - centre) @ span, noise, trust / trust.sum())
        variances, turn = np.linalg.eigh(between)
        centre, turn = centre + span @ shift, np.hstack([span @ turn, rest])
        variances = np.append(variances, np.zeros(rest.shape[1]))
        return BagPrior(
            centre * root @ rotation.T,
            rotation / root @ turn,
            turn.T * root @ rotation.T,
            np.maximum(variances, 0),
        )

    def posterior(self, means: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each bag's posterior mean less the centre, and its variances along `axes`."""
        noise = noise[:, None]
        gain = 1 - safe_divide(noise, self.variances + noise)
        return gain * ((means - self.centre) @ self.to_axes) @ self.axes, gain * noise


def _spread(
    seen: np.ndarray, noise: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of true rows, each seen with `noise` times the identity."""
    centre, between = np.zeros(seen.shape[1]), seen.T * shares @ seen
    for _ in range(_EM_STEPS):
        variances, turn = np.linalg.eigh(between)
        variances = np.maximum(variances, 1e-300)
        gain = variances / (variances + noise[:, None])
        shrunk = gain * ((seen - centre) @ turn)
        shift = shrunk.mean(axis=0)
        spread = (shrunk - shift).T @ (shrunk - shift) + np.diag(noise @ gain)
        centre, between = centre + turn @ shift, turn @ spread @ turn.T / len(seen)
    return centre, between
