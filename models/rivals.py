"""Pairs of rival simulators whose likelihoods are known, so that their Bayes factors are too."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import signal, special, stats

_POINTS = 2**12  # of each stage of the evidence's integral


class Rival(NamedTuple):
    """A simulator with uniform priors on the `bounds`, and its likelihood.

    Both functions take the parameters as keywords: numbers for `simulate(rng)`, and columns for
    `log_terms(observed)`, which gives a row of terms to add up for each parameter value.
    """

    bounds: dict[str, tuple[float, float]]
    simulate: Callable[..., np.ndarray]
    log_terms: Callable[..., np.ndarray]

    @property
    def prior(self) -> dict[str, Any]:
        return {name: dist.Uniform(*ends) for name, ends in self.bounds.items()}

    def simulator(self, rng: np.random.Generator, params: dict) -> np.ndarray:
        return self.simulate(rng, **{name: float(value) for name, value in params.items()})

    def log_likelihood(self, observed: np.ndarray, theta: np.ndarray) -> np.ndarray:
        columns = dict(zip(self.bounds, theta.T[..., None], strict=True))
        return self.log_terms(observed, **columns).sum(axis=1)

    def log_evidence(self, observed: np.ndarray) -> float:
        """By quasi-Monte Carlo, over the prior's box and then over the part that has the mass."""
        low, high = np.array([*self.bounds.values()], float).T
        unit = stats.qmc.Sobol(len(low), seed=0).random(_POINTS)
        logs = self.log_likelihood(observed, theta := low + (high - low) * unit)
        kept, margin = theta[logs > logs.max() - 12], (high - low) / _POINTS ** (1 / len(low))
        start = np.maximum(kept.min(axis=0) - margin, low)
        span = np.minimum(kept.max(axis=0) + margin, high) - start
        total = special.logsumexp(self.log_likelihood(observed, start + span * unit))
        return total - np.log(_POINTS) + np.log(span / (high - low)).sum()


Pair = dict[str, Rival]


def contested(pair: Pair, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, float]]:
    """Data from either rival's prior, with the exact log Bayes factor of the first.

    Its probability is by turns from 5% to 35%, from 35% to 65% and from 65% to 95%.
    """
    first, second = pair.values()
    edges, waiting = special.logit([0.05, 0.35, 0.65, 0.95]), defaultdict(list)
    for band in itertools.cycle((1, 2, 3)):
        while not waiting[band]:
            source = (first, second)[rng.integers(2)]
            x = source.simulator(rng, {n: rng.uniform(*b) for n, b in source.bounds.items()})
            exact = first.log_evidence(x) - second.log_evidence(x)
            waiting[edges.searchsorted(exact)].append((x, exact))
        yield waiting[band].pop(0)


def independent(law: Callable[..., Any], size: int, **bounds: tuple[float, float]) -> Rival:
    """`size` independent values, from the SciPy distribution that `law` makes of the parameters."""

    def log_terms(x: np.ndarray, **params: np.ndarray) -> np.ndarray:
        family, *arguments = law(**params)
        return (family.logpmf if hasattr(family, "logpmf") else family.logpdf)(x, *arguments)

    def simulate(rng: np.random.Generator, **params: float) -> np.ndarray:
        family, *arguments = law(**params)
        return family.rvs(*arguments, size=size, random_state=rng)

    return Rival(bounds, simulate, log_terms)


def _earlier(x: np.ndarray, lag: int = 1) -> np.ndarray:
    return np.r_[np.zeros(lag), x[:-lag]]


def _moving_average_terms(x: np.ndarray, b: np.ndarray, sd: np.ndarray) -> np.ndarray:
    shocks = [np.zeros(len(b))]
    for value in x:
        shocks.append(value - b[:, 0] * shocks[-1])
    return stats.norm.logpdf(np.transpose(shocks[1:]), 0, sd)


_GRID, _DELAYS = np.linspace(-1, 1, 12), np.array([1, 2, 4, 7, 12, 20, 35, 60])

DEVELOPMENT: dict[str, Pair] = {
    "mean of 20 values": {
        "zero": independent(lambda sd: (stats.norm, 0, sd), 20, sd=(0.5, 2)),
        "free": independent(lambda m, sd: (stats.norm, m, sd), 20, m=(-2, 2), sd=(0.5, 2)),
    },
    "curve of 12 points": {
        "line": independent(
            lambda a, b: (stats.norm, a + b * _GRID, 0.5), 12, a=(-2, 2), b=(-2, 2)
        ),
        "parabola": independent(
            lambda a, b, c: (stats.norm, a + b * _GRID + c * _GRID**2, 0.5),
            12,
            a=(-2, 2),
            b=(-2, 2),
            c=(-3, 3),
        ),
    },
    "30 counts": {
        "Poisson": independent(lambda rate: (stats.poisson, rate), 30, rate=(0.2, 2)),
        "geometric": independent(lambda p: (stats.nbinom, 1, p), 30, p=(0.3, 0.9)),
    },
    "tails of 50 values": {
        "normal": independent(lambda m, sd: (stats.norm, m, sd), 50, m=(-2, 2), sd=(0.5, 2)),
        "Laplace": independent(lambda m, b: (stats.laplace, m, b), 50, m=(-1, 1), b=(0.3, 2)),
    },
    "recall at 8 delays": {
        "exponential": independent(
            lambda a, b: (stats.binom, 20, a * np.exp(-b * _DELAYS)), 8, a=(0.4, 1), b=(0, 0.1)
        ),
        "power": independent(
            lambda a, b: (stats.binom, 20, a * _DELAYS**-b), 8, a=(0.4, 1), b=(0, 0.8)
        ),
    },
    "series of 100 steps": {
        "AR(1)": Rival(
            {"a": (-0.9, 0.9), "sd": (0.5, 2)},
            lambda rng, a, sd: signal.lfilter([sd], [1, -a], rng.standard_normal(100)),
            lambda x, a, sd: stats.norm.logpdf(x, a * _earlier(x), sd),
        ),
        "MA(1)": Rival(
            {"b": (-0.9, 0.9), "sd": (0.5, 2)},
            lambda rng, b, sd: signal.lfilter([sd, sd * b], [1], rng.standard_normal(100)),
            _moving_average_terms,
        ),
    },
}


_ARMS, _TRIALS = np.repeat([-0.5, 0.5], 15), np.linspace(0, 1, 60)
_DOSES = np.array([0.1, 0.2, 0.4, 0.7, 1, 1.5, 2, 3, 5, 8])

# No constant of the method was tuned on these.
VALIDATION: dict[str, Pair] = {
    "two arms of 15": {
        "no effect": independent(lambda m, sd: (stats.norm, m, sd), 30, m=(-1, 3), sd=(0.5, 1.5)),
        "effect": independent(
            lambda m, d, sd: (stats.norm, m + d * _ARMS, sd),
            30,
            m=(-1, 3),
            d=(-2, 2),
            sd=(0.5, 1.5),
        ),
    },
    "series of 150 steps": {
        "AR(1)": Rival(
            {"a": (-0.5, 0.5)},
            lambda rng, a: signal.lfilter([1], [1, -a], rng.standard_normal(150)),
            lambda x, a: stats.norm.logpdf(x, a * _earlier(x)),
        ),
        "AR(2)": Rival(
            {"a": (-0.5, 0.5), "b": (-0.45, 0.45)},
            lambda rng, a, b: signal.lfilter([1], [1, -a, -b], rng.standard_normal(150)),
            lambda x, a, b: stats.norm.logpdf(x, a * _earlier(x) + b * _earlier(x, 2)),
        ),
    },
    "40 waiting times": {
        "gamma": independent(lambda k, m: (stats.gamma, k, 0, m / k), 40, k=(1, 8), m=(0.5, 4)),
        "log-normal": independent(
            lambda s, m: (stats.lognorm, s, 0, m), 40, s=(0.3, 1), m=(0.5, 3)
        ),
    },
    "60 yes-or-no trials": {
        "constant": independent(lambda p: (stats.bernoulli, p), 60, p=(0.1, 0.9)),
        "learning": independent(
            lambda a, b: (stats.bernoulli, special.expit(a + b * _TRIALS)), 60, a=(-2, 1), b=(0, 4)
        ),
    },
    "response at 10 doses": {
        "hyperbola": independent(
            lambda top, half: (stats.norm, top * _DOSES / (half + _DOSES), 0.1),
            10,
            top=(0.5, 2),
            half=(0.2, 3),
        ),
        "exponential": independent(
            lambda top, rate: (stats.norm, -top * np.expm1(-rate * _DOSES), 0.1),
            10,
            top=(0.5, 2),
            rate=(0.2, 2),
        ),
    },
    "25 subjects of 10 trials": {
        "alike": independent(lambda p: (stats.binom, 10, p), 25, p=(0.2, 0.8)),
        "varied": independent(
            lambda p, v: (stats.betabinom, 10, p / v, (1 - p) / v), 25, p=(0.2, 0.8), v=(0.01, 0.4)
        ),
    },
}
