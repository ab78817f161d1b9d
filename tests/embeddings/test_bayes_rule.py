import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayeskme as bk
from bayeskme.kernels import Gaussian
from bayeskme.regression.skewed import SkewedT
from benchmarks.bayes_rule import published_rule
from models.conjugate import GaussianPairs, centred_normal, normal_posterior

SEEN = np.array([0.0, 1.0, 2.0])


def pairs(n=400):
    rng = np.random.default_rng(0)
    hidden = rng.normal(0, 2, n)
    return hidden, hidden + rng.normal(0, 1, n)


def gram(a, b):
    return np.exp(-((a[:, None] - b) ** 2) / 2)


@pytest.mark.parametrize("method", ["importance", "original"])
def test_fixed_settings_follow_the_published_formulas(method, rng):
    (hidden, seen), prior, n = pairs(80), rng.normal(0.5, 1, 50), 80
    fixed = {"kernel_hidden": Gaussian(1.0), "kernel_seen": Gaussian(1.0), "method": method}
    rule = bk.bayes_rule(
        bk.embed(prior), hidden, seen, prior_regularization=0.01, regularization=0.02, **fixed
    )
    signed = np.linalg.solve(
        gram(hidden, hidden) + n * 0.01 * np.eye(n), gram(hidden, prior).mean(1)
    )
    signed += (1 - signed.sum()) / n
    np.testing.assert_allclose(rule.ratio.signed, signed, atol=1e-10)
    shares, between, sections = rule.ratio.weights, gram(seen, seen), gram(seen, SEEN)
    if method == "importance":
        weights = np.linalg.solve(
            shares[:, None] * between + 0.02 * np.eye(n), shares[:, None] * sections
        )
    else:
        product = n * signed[:, None] * between
        system = product @ product + (n * 0.02) ** 2 * np.eye(n)
        weights = product @ np.linalg.solve(system, n * signed[:, None] * sections)
    weights = weights.T + (1 - weights.sum(0))[:, None] * shares
    np.testing.assert_allclose(rule(SEEN).weights, weights, atol=1e-8)
    np.testing.assert_allclose(rule.mean(SEEN), weights @ hidden, atol=1e-8)


@pytest.mark.parametrize(("method", "n"), [("importance", 3000), ("original", 600)])
def test_recovers_a_conjugate_posterior(method, n):
    rule = bk.bayes_rule(dist.Normal(1.0, 0.7), *pairs(n), method=method)
    mean, scale = normal_posterior(SEEN, 1.0, 1.0, 0.7)
    tolerance = 4 * scale / (rule.effective_sample_size / 3) ** 0.5
    np.testing.assert_allclose(rule.mean(SEEN), mean, atol=tolerance)
    exact = stats.norm(mean, scale).ppf([[0.1], [0.9]])
    np.testing.assert_allclose(rule.quantile(SEEN, [0.1, 0.9]), exact, atol=1.7 * tolerance)
    assert rule.reliable and not rule(SEEN).extrapolated.any()
    np.testing.assert_allclose(jax.jit(lambda z: rule.mean(z))(SEEN), rule.mean(SEEN), atol=0.01)


def test_the_far_tail_of_the_predictive_is_right_and_all_answers_agree(rng):
    grid, query, errors = np.linspace(-4, 6, 1001), [5.6], []
    exact = stats.norm(1, 0.6).pdf(grid) * stats.norm(grid + grid**3 / 5, 0.7).pdf(query)
    mean = np.average(grid, weights=exact)
    scale = np.average((grid - mean) ** 2, weights=exact) ** 0.5
    for _ in range(5):
        hidden = rng.normal(0, 2, 200)
        rule = bk.bayes_rule(dist.Normal(1.0, 0.6), hidden, rng.normal(hidden + hidden**3 / 5, 0.7))
        errors.append((rule.mean(query) - mean) / scale)
    assert np.mean(np.square(errors)) ** 0.5 < 0.5
    weights = rule(query).weights
    np.testing.assert_allclose(weights.sum(), 1)
    summed = rule.marginalize(bk.embed(query)).weights
    for other in (weights @ hidden, summed @ hidden, rule.expect(lambda h: h[:, 0], query)):
        np.testing.assert_allclose(other, rule.mean(query)[0])


def test_the_noise_model_finds_skew_and_tails(rng):
    shares = np.full(2000, 1 / 2000)
    normal, skewed, heavy = (
        SkewedT.fit(rows[:, None], shares)
        for rows in (rng.normal(0, 2, 2000), rng.gamma(2, size=2000) - 2, rng.standard_t(4, 2000))
    )
    assert (
        normal.below == 0.5
        and normal.degrees >= 30
        and abs(normal.variance / normal.whitener.item() ** 2 - 4) < 0.5
    )
    assert skewed.below <= 0.2 and skewed.whitener.item() > 0 and heavy.degrees == 4
    assert SkewedT.fit(rng.uniform(-1, 1, (2000, 1)), shares).power == 4


def test_constant_and_noiseless_columns_are_harmless():
    hidden, seen = pairs(80)
    prior, constant = bk.embed(np.linspace(-1, 2, 40)), np.full(80, 0.1)
    padded = bk.bayes_rule(prior, hidden, np.c_[constant, seen]).mean(np.c_[constant[:3], SEEN])
    np.testing.assert_allclose(padded, bk.bayes_rule(prior, hidden, seen).mean(SEEN), atol=0.01)
    np.testing.assert_allclose(bk.bayes_rule(prior, hidden, hidden).mean([0.3]), 0.3, atol=0.05)


def test_halves_the_published_rules_error(rng):
    model = GaussianPairs.random(rng, 4)
    (hidden, seen), spread = model.sample(rng, 200), model.blocks[0] / 2
    prior, queries = centred_normal(rng, spread, 200), model.sample(rng, 100)[1]
    truth = model.posterior_mean(queries, spread)
    ours = bk.bayes_rule(bk.embed(prior), hidden, seen).mean(queries)
    theirs = published_rule(prior, hidden, seen, queries)
    assert ((ours - truth) ** 2).mean() < ((theirs - truth) ** 2).mean() / 2


@pytest.mark.parametrize(("centre", "scale"), [(30.0, 1.0), (7.0, 1.0), (0.0, 30.0), (0.0, 1e-3)])
def test_a_prior_that_is_not_covered_is_reported_everywhere(centre, scale):
    with pytest.warns(bk.ExtrapolationWarning, match="does not cover `prior`"):
        rule = bk.bayes_rule(dist.Normal(centre, scale), *pairs(150))
    with pytest.warns(bk.ExtrapolationWarning):
        posterior = rule(SEEN)
    assert posterior.extrapolated.all() and rule.effective_sample_size < 10
    assert "NOT RELIABLE" in repr(rule) and "NOT RELIABLE" in repr(posterior)


def test_a_constant_hidden_column_does_not_cover_another_value():
    with pytest.warns(bk.ExtrapolationWarning):
        assert not bk.density_ratio(np.ones(50), bk.embed([5.0])).reliable


def test_an_observation_that_the_prior_rules_out_is_flagged():
    hidden = np.linspace(-10, 10, 300)
    rule = bk.bayes_rule(dist.Normal(-5.0, 0.7), hidden, hidden + 0.2 * np.sin(50 * hidden))
    with pytest.warns(bk.ExtrapolationWarning):
        assert rule([-5.0, 8.0]).extrapolated.tolist() == [False, True]


@settings(max_examples=3)
@given(st.floats(1e-3, 1e3), st.floats(-1e3, 1e3))
def test_units_origin_and_row_order_do_not_matter(scale, shift):
    (hidden, seen), prior = pairs(80), np.linspace(-1, 2, 40)
    plain = bk.bayes_rule(bk.embed(prior), hidden, seen).mean(SEEN)
    moved = bk.bayes_rule(
        bk.embed(scale * prior + shift), scale * hidden[::-1] + shift, seen[::-1] / scale
    )
    np.testing.assert_allclose((moved.mean(SEEN / scale) - shift) / scale, plain, atol=0.01)


def test_categories_follow_bayes_theorem():
    hidden = pd.DataFrame({"status": ["ill"] * 100 + ["well"] * 100})
    seen = pd.DataFrame({"test": ["+"] * 90 + ["-"] * 10 + ["+"] * 20 + ["-"] * 80})
    prior = bk.embed(pd.DataFrame({"status": ["well", "ill"]}), weights=[0.9, 0.1])
    rule = bk.bayes_rule(prior, hidden, seen)
    found = rule.expect(lambda h: h["status"] == "ill", pd.DataFrame({"test": ["+"]}))
    np.testing.assert_allclose(found, 0.09 / (0.09 + 0.18), atol=0.04)


@pytest.mark.parametrize("n", [500, 30_000])
def test_density_ratio_is_near_the_exact_one(n):
    x = pairs(n)[0]
    exact = stats.norm(1, 1).pdf(x) / stats.norm(0, 2).pdf(x)
    ratio = bk.density_ratio(x, dist.Normal(1.0, 1.0))
    assert ratio.reliable and ratio.weights.min() >= 0
    assert np.abs(ratio.weights - exact / exact.sum()).sum() < 0.2
    assert ratio.weights @ x == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prior": np.zeros(5)}, "`prior` must be an Embedding"),
        ({"prior": bk.embed(np.eye(2))}, "`prior` has shape"),
        ({"prior": bk.embed(SEEN, weights=np.eye(3))}, "`prior` is a batch"),
        ({"prior": -bk.embed(SEEN)}, "`prior` has total weight"),
        ({"seen": SEEN}, "`seen` has 3 rows"),
        ({"method": "2013"}, "`method` must be one of"),
        ({"regularization": [1, 2]}, "`regularization` must be one number"),
        ({"hidden": np.ones(6000), "seen": np.ones(6000), "method": "original"}, "limited to"),
    ],
)
def test_bad_input_is_named(change, message):
    hidden, seen = pairs(20)
    with pytest.raises((TypeError, ValueError), match=message):
        bk.bayes_rule(**{"prior": bk.embed(SEEN), "hidden": hidden, "seen": seen} | change)
