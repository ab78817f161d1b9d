"""Error under outliers, and coverage, of the MMD bootstrap: `python -m benchmarks.robustness`."""

import jax
import jax.numpy as jnp
import numpy as np

import bayeskme as bk
from benchmarks.common import main, row
from models import g_and_k

TRUTH = np.array([3, 0, 1, np.log(0.5)])
START = np.zeros(4)


def _g_and_k(key, theta):
    a, log_b, g, log_k = theta
    return g_and_k.generator(key, {"a": a, "b": jnp.exp(log_b), "g": g, "k": jnp.exp(log_k)})


def _natural(theta):
    return np.where([False, True, False, True], np.exp(theta), theta)


def outliers(repeats=6, num_draws=16):
    """g-and-k, 2,048 rows: squared error of the posterior mean over (a, b, g, k)"""
    row(
        "outliers",
        "mean squared error",
        "its standard error",
        "ratio to clean",
        "RMS z-score",
        "converged",
    )
    errors = {}
    for share in (0.0, 0.1):
        misses, spreads, converged = [], [], 0
        for seed in range(repeats):
            observed = g_and_k.observe(np.random.default_rng(seed), 2048, share)
            posterior = bk.mmd_bootstrap(_g_and_k, observed, START, num_draws=num_draws, key=seed)
            draws = _natural(posterior.draws["params"])
            converged += posterior.fit.converged
            misses.append(draws.mean(axis=0) - _natural(TRUTH))
            spreads.append(draws.var(axis=0, ddof=1))
        squared = np.square(misses).mean(axis=1)
        errors[share] = squared.mean()
        score = np.sqrt(np.mean(np.square(misses) / np.mean(spreads, axis=0)))
        ratio = errors[share] / errors[0.0]
        row(share, errors[share], squared.std() / repeats**0.5, ratio, score, converged)


def _normal(key, theta):
    return theta[0] + jnp.exp(theta[1]) * jax.random.normal(key)


def coverage(repeats=30, num_draws=24):
    """normal mean and log scale, 200 rows, 10% at 20: coverage of 90% intervals"""
    covered = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        observed = rng.normal(size=200) + 20 * (rng.random(200) < 0.1)
        posterior = bk.mmd_bootstrap(_normal, observed, np.ones(2), num_draws=num_draws, key=seed)
        lower, upper = np.quantile(posterior.draws["params"], [0.05, 0.95], 0, method="weibull")
        covered.append((lower < 0) & (upper > 0))
    row("mean", "log scale")
    row(*np.mean(covered, axis=0))


if __name__ == "__main__":
    main(outliers, coverage)
