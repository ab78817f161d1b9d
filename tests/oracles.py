"""Slow, obvious versions of formulas, and checks that several test files share."""

import numpy as np
from scipy import stats


def close(actual, desired, tolerance=1e-9):
    assert np.shape(actual) == np.shape(desired)
    np.testing.assert_allclose(actual, desired, rtol=tolerance, atol=tolerance, equal_nan=False)


def table(x):
    return np.asarray(x, dtype=float).reshape(len(x), -1)


def gaussian(x, y=None, lengthscale=1.0):
    differences = table(x)[:, None] - table(x if y is None else y)
    return np.exp(-0.5 * ((differences / lengthscale) ** 2).sum(axis=2))


def normal_embedding(z, mean=0.0, variance=1.0):
    """The embedding of a scalar normal under a Gaussian kernel of lengthscale 1."""
    return np.exp(-0.5 * (z - mean) ** 2 / (1 + variance)) / np.sqrt(1 + variance)


def mmd_squared(x, y):
    within = [(gaussian(s).sum() - len(s)) / (len(s) * (len(s) - 1)) for s in (x, y)]
    return sum(within) - 2 * gaussian(x, y).mean()


def holds(bounds, truth):
    return (bounds[0] <= truth) & (truth <= bounds[1])


def assert_rate_at_least(events, rate):
    """Fails one time in a thousand if each independent event has this probability."""
    assert np.sum(events) >= stats.binom.ppf(0.001, len(events), rate), np.mean(events)


def assert_level(p_values, level=0.1):
    """Fails one time in a thousand if the p-values are valid."""
    assert_rate_at_least(np.array(p_values) > level, 1 - level)
