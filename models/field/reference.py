"""A reference sampler in plain NumPy, which shares no code with the library's own."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

_KEPT = 0.6  # the effective share of the particles after each rise in the likelihood's power
_DEGREES = 8  # of the t proposal, whose tails must be heavier than the posterior's


def tempered_metropolis(
    log_likelihood: Callable[[np.ndarray], np.ndarray],
    dimension: int,
    *,
    seed: int = 0,
    chains: int = 1000,
    draws: int = 8,
    sweeps: int = 6,
) -> np.ndarray:
    """Posterior draws of shape (draws, chains, dimension), under a standard normal prior.

    Sequential Monte Carlo raises the likelihood's power from 0 to 1. Each particle then starts a
    Metropolis chain with fixed proposals, which gives a draw after every `sweeps` sweeps.
    """
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((chains, dimension))
    values, power = log_likelihood(z), 0.0

    def move(proposed, log_ratio):
        new = log_likelihood(proposed)
        gain = power * (new - values) + (z**2 - proposed**2).sum(1) / 2 + log_ratio
        accepted = -rng.exponential(size=chains) < gain
        z[accepted], values[accepted] = proposed[accepted], new[accepted]

    def advance(centre, root):
        def log_t(points):
            radii = (np.linalg.solve(root, (points - centre).T) ** 2).sum(0)
            return -(_DEGREES + dimension) / 2 * np.log1p(radii / _DEGREES)

        for _ in range(sweeps):
            jumps, steps = rng.standard_normal((2, chains, dimension)) @ root.T
            proposed = centre + jumps / np.sqrt(rng.chisquare(_DEGREES, (chains, 1)) / _DEGREES)
            move(proposed, log_t(z) - log_t(proposed))
            # Steps from a tenth of the optimal length up to all of it also serve narrow necks.
            lengths = 2.38 / np.sqrt(dimension) * 10 ** rng.uniform(-1, 0, (chains, 1))
            move(z + lengths * steps, 0.0)
        return z.copy()

    def normal_fit():
        return z.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(z.T)))

    while power < 1:
        raised = _next_power(values, power)
        chosen = rng.choice(chains, chains, p=softmax((raised - power) * values))
        z, values, power = z[chosen], values[chosen], raised
        advance(*normal_fit())
    proposal = normal_fit()
    return np.array([advance(*proposal) for _ in range(draws)])


def _next_power(log_likelihoods: np.ndarray, power: float) -> float:
    possible = log_likelihoods[log_likelihoods > -np.inf]

    def surplus(log_rise):
        return 1 / np.sum(softmax(np.exp(log_rise) * possible) ** 2) - _KEPT * len(possible)

    most = np.log1p(-power)
    return 1.0 if surplus(most) >= 0 else power + np.exp(brentq(surplus, -700, most))
