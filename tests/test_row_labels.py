"""Every call that pairs rows refuses each of its arguments if that one's index differs."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayeskme as bk

N = 40
RNG = np.random.default_rng(0)
X, Y, Z = (pd.Series(column) for column in RNG.normal(size=(3, N)))
UNITS, ARM, HALF = pd.Series(np.arange(N) // 2), X > 0, pd.Series(np.full(N, 0.5))
TABLE = pd.DataFrame({"x": X, "site": UNITS // 5})
PRIOR = {"a": dist.Normal(0, 1)}
KERNEL = bk.kernels.Gaussian(1.0)


def residuals(a, data):
    return data - a


def simulator(rng, params, x):
    raise AssertionError("The refusal must come before any run.")


def fitted():
    return bk.conditional(X, Y, kernel_x=KERNEL, regularization=0.1)


# Each row makes a call from its row-aligned arguments, and lists them.
CALLS = {
    "embed": (lambda x, w: bk.embed(x, weights=w), X, HALF),
    "a dict of columns": (lambda a, b: bk.embed({"a": a, "b": b}), X, Y),
    "covariance_operator": (bk.covariance_operator, X, Y),
    "posterior": (lambda x, g: bk.posterior(x, groups=g), X, UNITS),
    "condition": (lambda x, v, s: bk.gaussian_process(X).condition(x, v, noise=s), X, Y, HALF),
    "condition, weights": (
        lambda x, w: bk.gaussian_process(X).condition(x, [0.0], noise=1.0, weights=w),
        X,
        HALF,
    ),
    "bayes_imp": (lambda y, outcome: bk.bayes_imp(fitted(), y, outcome), Y, Z),
    "conditional": (lambda x, y, g: bk.conditional(x, y, groups=g), X, Y, UNITS),
    "bayes_rule": (lambda hidden, seen: bk.bayes_rule(bk.embed(X), hidden, seen), X, Y),
    "bayes_filter": (bk.bayes_filter, X, Y),
    "mmd_squared, x": (lambda x, w: bk.mmd_squared(x, Y, weights=(w, None)), X, HALF),
    "mmd_squared, y": (lambda y, w: bk.mmd_squared(X, y, weights=(None, w)), Y, HALF),
    **{
        f"{call.__name__}, by": (lambda x, b, g, f=call: f(x, by=b, groups=g), X, ARM, UNITS)
        for call in (bk.compare, bk.two_sample_test, bk.witness_locations)
    },
    **{
        f"{call.__name__}, groups": (lambda y, g, f=call: f(X, y, groups=(UNITS, g)), Y, UNITS + N)
        for call in (bk.compare, bk.two_sample_test, bk.witness_locations)
    },
    "hsic": (bk.hsic, X, Y),
    "independence_test": (lambda x, y, g: bk.independence_test(x, y, groups=g), X, Y, UNITS),
    "conditional_independence_test": (
        lambda x, y, z, g: bk.conditional_independence_test(x, y, z, groups=g),
        X,
        Y,
        Z,
        UNITS,
    ),
    "conditional_two_sample_test, first": (
        lambda x, y, g: bk.conditional_two_sample_test(x, y, Z, Y, groups=(g, UNITS + N)),
        X,
        Y,
        UNITS,
    ),
    "conditional_two_sample_test, second": (
        lambda x, y, g: bk.conditional_two_sample_test(Z, Y, x, y, groups=(UNITS + N, g)),
        X,
        Y,
        UNITS,
    ),
    "stein_test": (lambda x, g: bk.stein_test(x, dist.Normal(0, 1), groups=g), X, UNITS),
    "counterfactual": (
        lambda y, t, x, p, g: bk.counterfactual(y, t, x, propensity=p, groups=g),
        Y,
        ARM,
        X,
        HALF,
        UNITS,
    ),
    "policy_value": (
        lambda x, a, r, b, p, g: bk.policy_value(x, a, r, b, propensity=p, groups=g),
        *(X, ARM, Y, ~ARM, HALF, UNITS),
    ),
    "iv_regression": (
        lambda y, x, z, w, g: bk.iv_regression(y, x, z, controls=w, groups=g),
        Y,
        X,
        Z,
        HALF,
        UNITS,
    ),
    "mmr_squared": (bk.mmr_squared, Y, X),
    "moment_embedding": (lambda r, x, g: bk.moment_embedding(r, x, groups=g), Y, X, UNITS),
    "fit_moments": (lambda d, x, g: bk.fit_moments(residuals, 0.0, (d,), x, groups=g), Y, X, UNITS),
    "moment_test": (lambda d, x, g: bk.moment_test(residuals, 0.0, d, x, groups=g), Y, X, UNITS),
    "calibrate_with_discrepancy": (
        lambda x, y: bk.calibrate_with_discrepancy(PRIOR, simulator, x, y),
        X,
        Y,
    ),
    "calibrate_under_shift": (
        lambda x, y, r: bk.calibrate_under_shift(PRIOR, simulator, x, y, ratios=r),
        X,
        Y,
        HALF,
    ),
    "distributional_variance": (lambda x, g: bk.learning.distributional_variance(x, g), X, UNITS),
    "DomainRegressor": (lambda x, y: bk.learning.DomainRegressor("site").fit(x, y), TABLE, Y),
    "DomainClassifier": (lambda x, y: bk.learning.DomainClassifier("site").fit(x, y), TABLE, ARM),
    "score": (lambda x, y, w: bk.learning.DomainRegressor("site").score(x, y, w), TABLE, Y, HALF),
    "DICA": (lambda x, y: bk.learning.DICA("site").fit(x, y), TABLE, Y),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_argument_in_another_order_is_refused(name):
    call, *arguments = CALLS[name]
    for moved in range(len(arguments)):
        with pytest.raises(ValueError, match=r"different indexes.*by label.*by position"):
            call(*(a[::-1] if i == moved else a for i, a in enumerate(arguments)))


def test_a_series_of_bags_is_matched_to_its_labels_by_index():
    bags = pd.Series([RNG.normal(mean, 0.1, 5) for mean in X[:12]])
    fits = [bk.learning.DistributionRegressor().fit(bags, y) for y in (X[:12], X[:12][::-1])]
    assert np.array_equal(*(fit.predict(bags) for fit in fits))
