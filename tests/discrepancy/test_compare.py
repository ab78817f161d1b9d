import itertools

import numpy as np
import pytest

import bayeskme as bk
from bayeskme.posteriors.estimate import Estimate
from tests.oracles import (
    assert_rate_at_least,
    close,
    gaussian,
    holds,
    mmd_squared,
    normal_embedding,
)

K, Z = bk.kernels.Gaussian(), np.linspace(-3, 3, 7)


def test_few_splits_are_enumerated(rng):
    pooled = rng.normal(size=7)
    subsets = map(list, itertools.combinations(range(7), 3))
    statistics = np.array([mmd_squared(pooled[s], np.delete(pooled, s)) for s in subsets])
    result = bk.compare(pooled[:3], pooled[3:], kernel=K)
    close(result.mmd_squared, statistics[0])
    close(np.sort(result.test.null), np.sort(statistics[1:]))
    close(result.p_value, np.mean(statistics >= statistics[0]))


@pytest.mark.parametrize("shift", [0, 1.5])
def test_level_power_and_coverage(rng, shift):
    samples = rng.normal(size=(150, 2, 30))
    results = [bk.compare(x + shift, y, kernel=K, num_permutations=99) for x, y in samples]
    assert_rate_at_least([(r.p_value <= 0.05) == (shift > 0) for r in results], 0.95)
    truth = 2 * (1 - np.exp(-(shift**2) / 6)) / np.sqrt(3)
    assert_rate_at_least([holds(r.interval(), truth) for r in results], 0.95)
    other = 0 if shift else 0.36  # the truth at the other shift
    assert_rate_at_least([not holds(r.interval(), other) for r in results], 0.8)
    witness = normal_embedding(Z, shift) - normal_embedding(Z)
    assert_rate_at_least([holds(r.witness.band(Z), witness).all() for r in results], 0.95)


def test_groups_are_relabelled_whole(rng):
    x, y = rng.normal(size=(2, 4))
    groups = np.repeat(np.arange(4), [1, 3, 2, 5])
    grouped = bk.compare(x[groups], y[groups], kernel=K, groups=(groups, groups + 4))
    plain = bk.compare(x, y, kernel=K)
    close(grouped.mmd_squared, plain.mmd_squared)
    close(grouped.p_value, plain.p_value)
    close(grouped.witness.covariance(Z), plain.witness.covariance(Z))


def test_matched_pairs_swap_within_pairs(rng):
    x = rng.normal(size=6)
    y, names = x + 0.1, list("abcdef")
    paired = bk.compare(x, y[::-1], kernel=K, groups=(names, names[::-1]))
    terms = gaussian(x) + gaussian(y) - gaussian(x, y) - gaussian(y, x)
    close(paired.mmd_squared, terms[~np.eye(6, dtype=bool)].mean())
    assert len(paired.test.null) == 2**6 - 1
    close(paired.witness.variance(Z), (gaussian(Z, x) - gaussian(Z, y)).var(axis=1) / 7)


def test_the_rows_that_differ_are_found(rng):
    x, y = rng.normal(size=(2, 60))
    x[:15], y[-15:] = 6 + x[:15] / 9, -6 + y[-15:] / 9
    result = bk.compare(x, y, kernel=K, num_permutations=99)
    assert (result.over_represented() < 15).all() and (result.under_represented() >= 45).all()
    close(result.witness.mean(Z), gaussian(Z, x).mean(axis=1) - gaussian(Z, y).mean(axis=1))
    draws = result.witness.sample(Z, 4000, key=0)
    close(holds(result.witness.interval(Z), draws).mean(axis=0) - 0.95, np.zeros(7), 0.02)


@pytest.mark.parametrize("shift", [0, 1])
def test_the_effect_is_an_estimate_whose_error_is_its_spread(rng, shift):
    samples = rng.normal(size=(100, 2, 40))
    effects = [bk.compare(x + shift, y, kernel=K, num_permutations=1).effect for x, y in samples]
    assert isinstance(effects[0], Estimate) and repr(effects[0]).startswith("MMD²: ")
    errors, estimates = np.array([(e.standard_error, e.estimate) for e in effects]).T
    assert 2 / 3 < np.median(errors) / estimates.std() < 3 / 2
