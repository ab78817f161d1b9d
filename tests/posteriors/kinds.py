"""One small function posterior of each kind."""

from functools import cache

import numpy as np

import bayeskme as bk
from bayeskme.kernels import Gaussian
from bayeskme.posteriors.pooled.result import pooled_posterior

X, NOISE, OTHER = np.random.default_rng(0).normal(size=(3, 48))
Y, K, CLOSE = np.sin(X) + 0.3 * NOISE**2, Gaussian(1.0), np.linspace(-1.5, 1.5, 40)


def _conditional():
    return bk.conditional(X, Y, kernel_x=K, kernel_y=K, regularization=0.01)


_KINDS = {
    "dirichlet": lambda: bk.posterior(X[:12]),
    "rubenstein": lambda: bk.posterior(X, model="rubenstein_spectral"),
    "flaxman": lambda: bk.posterior(X, kernel=K, model="flaxman", regularization=1e-3),
    "prior": lambda: bk.gaussian_process(X, kernel=K),
    "far from 0": lambda: bk.gaussian_process(X, kernel=K).condition(X, 300 + Y, noise=1.0),
    "witness": lambda: bk.compare(X, OTHER, kernel=K, num_permutations=1).witness,
    "curve": lambda: bk.conditional_posterior(_conditional()),
    "conditional": lambda: bk.conditional_embedding_posterior(_conditional(), [0.5]),
    "bayes_imp": lambda: bk.bayes_imp(_conditional(), Y, OTHER, amplitude=1.0, noise=0.5),
    "instrument": lambda: bk.iv_regression(Y, X + 0.3 * OTHER, X),
    "sketch": lambda: bk.sketch(X, CLOSE, kernel=K),
    "group": lambda: pooled_posterior(X + np.arange(48) % 8 / 4, np.arange(48) % 8)[0],
}
KINDS = {name: cache(make) for name, make in _KINDS.items()}
