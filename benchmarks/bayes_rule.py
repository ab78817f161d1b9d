"""Kernel Bayes' rule and the kernel Bayes filter, against known answers."""

import warnings

import numpy as np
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
    main(gaussian, filtering, speed)
