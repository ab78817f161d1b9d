"""Kernel Bayes' rule and the kernel Bayes filter, against known answers."""

import warnings

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import bayeskme as bk
from benchmarks.common import main, row, timed
from models import state_space
from models.conjugate import GaussianPairs, centred_normal


def published_rule(prior, hidden, seen, queries):
    """Posterior means by the 2013 rule at its paper's settings, in plain NumPy."""

    def gram(a, b):
        return np.exp(-cdist(a, b, "sqeuclidean") / (2 * np.median(pdist(a)) ** 2))

    n, identity = len(hidden), np.eye(len(hidden))
    ratios = n * np.linalg.solve(
        gram(hidden, hidden) + 0.01 * identity, gram(hidden, prior).mean(1)
    )
    product = ratios[:, None] * gram(seen, seen)
    right = ratios[:, None] * gram(seen, queries)
    return (product @ np.linalg.solve(product @ product + 0.02 / n * identity, right)).T @ hidden


def gaussian(repeats=10, seed=0):
    """MSE of the posterior mean from 200 pairs and 200 prior draws."""
    warnings.simplefilter("ignore", bk.ExtrapolationWarning)
    row("d", "importance", "original", "published", "no prior", "ratio", "median ratio", "flagged")
    for d in (2, 4, 8, 16):
        errors, flagged = [], 0
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, d, repeat])
            model = GaussianPairs.random(rng, d)
            (hidden, seen), (spread, _, seen_spread) = model.sample(rng, 200), model.blocks
            prior, queries = (
                centred_normal(rng, spread / 2, 200),
                centred_normal(rng, seen_spread, 1000),
            )
            rule = bk.bayes_rule(bk.embed(prior), hidden, seen)
            means = [
                rule.mean(queries),
                bk.bayes_rule(bk.embed(prior), hidden, seen, method="original").mean(queries),
                published_rule(prior, hidden, seen, queries),
                bk.conditional(seen, hidden).mean(queries),
            ]
            truth = model.posterior_mean(queries, spread / 2)
            errors.append([((mean - truth) ** 2).sum(axis=1).mean() for mean in means])
            flagged += not rule.reliable
        average, ratios = np.mean(errors, axis=0), [e[0] / e[2] for e in errors]
        row(d, *average, average[0] / average[2], np.median(ratios), f"{flagged}/{repeats}")


# A prior, and the distribution of what is seen given the hidden value.
TAIL_PROBLEMS = {
    "normal": (stats.norm(1, 0.7), lambda h: stats.norm(h, 1)),
    "curved": (stats.norm(0.5, 0.6), lambda h: stats.norm(np.sinh(h), 0.5)),
    "skewed prior": (stats.lognorm(0.4), lambda h: stats.norm(h, 0.6)),
    "bounded prior": (stats.uniform(-1, 2), lambda h: stats.norm(h, 0.5)),
    "Laplace noise": (stats.norm(-1, 0.6), lambda h: stats.laplace(h, 0.5)),
    "Gumbel noise": (stats.norm(0, 0.7), lambda h: stats.gumbel_r(h, 0.5)),
    "growing noise": (stats.norm(0, 0.7), lambda h: stats.norm(h, 0.6 * np.exp(h / 3))),
    "two-humped noise": (stats.norm(0, 0.7), lambda h: stats.dweibull(2.5, h, 0.8)),
}


def tails(repeats=20, n=200, seed=0):
    """RMS error of the mean, in posterior standard deviations, by the query's predictive z-score"""
    warnings.simplefilter("ignore", bk.ExtrapolationWarning)
    row("problem", "effective size", "0", "±2", "±3", "regression alone: 0", "±2", "±3")
    for name, (prior, likelihood) in TAIL_PROBLEMS.items():
        rng, levels = np.random.default_rng(seed), stats.norm.cdf([0, 0, -2, 2, -3, 3])
        simulated = likelihood(prior.rvs(200_000, random_state=rng)).rvs(random_state=rng)
        queries, grid = np.quantile(simulated, levels)[:, None], np.linspace(-9, 9, 3601)
        exact = prior.pdf(grid) * likelihood(grid).pdf(queries)
        exact /= exact.sum(axis=1, keepdims=True)
        mean, variance = exact @ grid, exact @ grid**2 - (exact @ grid) ** 2
        atoms, errors, sizes = bk.embed(prior.ppf((np.arange(1000) + 0.5) / 1000)), [], []
        for _ in range(repeats):
            hidden = rng.normal(0, 2, n)
            rule = bk.bayes_rule(atoms, hidden, likelihood(hidden).rvs(random_state=rng))
            found = rule.mean(queries), rule.smoother.predict(hidden, queries)
            errors.append((np.array(found) - mean) ** 2 / variance)
            sizes.append(rule.effective_sample_size)
        row(name, np.mean(sizes), *np.mean(errors, axis=0).reshape(6, 2).mean(axis=1) ** 0.5)


def filtering(repeats=10, seed=0, only=""):
    """MSE of the filtered mean over 200 steps, after training on 500."""
    warnings.simplefilter("ignore", bk.ExtrapolationWarning)
    models = {
        "hard oscillator": state_space.oscillator(),
        "easy oscillator": state_space.oscillator(0.3, 0.0),
        "linear": state_space.damped_rotation(),
        "linear, one column seen": state_space.damped_rotation(1),
    }
    row("model", "kernel filter", "(extended) Kalman", "ratio", "worst ratio", "flagged steps")
    for name, model in (item for item in models.items() if only in item[0]):
        errors, flagged = [], []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, repeat])
            tracker = bk.bayes_filter(*model.sample(rng, 500))
            states, seen = model.sample(rng, 200)
            filtered = tracker(seen)
            means = filtered.mean, model.kalman_means(seen)
            errors.append([((mean - states) ** 2).sum(axis=1).mean() for mean in means])
            flagged.append(filtered.extrapolated.mean())
        ours, theirs = np.transpose(errors)
        ratios = ours.mean() / theirs.mean(), max(ours / theirs)
        row(name, ours.mean(), theirs.mean(), *ratios, np.mean(flagged))


def speed():
    """Seconds to tune and fit, and to filter."""
    rng = np.random.default_rng(0)
    model = GaussianPairs.random(rng, 2)
    prior = bk.embed(centred_normal(rng, model.blocks[0] / 2, 1000))
    for n in (200, 100_000):
        pairs = model.sample(rng, n)
        row(f"bayes_rule, n = {n:,}", timed(lambda pairs=pairs: bk.bayes_rule(prior, *pairs))[0])
    states, seen = state_space.oscillator().sample(rng, 700)
    seconds, tracker = timed(lambda: bk.bayes_filter(states[:500], seen[:500]))
    row("bayes_filter, 500 steps", seconds)
    row("first run, 200 steps", timed(lambda: tracker(seen[500:]))[0])
    row("next run, 150 steps", timed(lambda: tracker(seen[550:]))[0])


if __name__ == "__main__":
    main(gaussian, tails, filtering, speed)
