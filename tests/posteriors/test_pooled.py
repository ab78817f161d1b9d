"""The pooled posterior's core: its Gaussian process, what it reads, and what it refuses."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayeskme as bk
from bayeskme.posteriors.pooled.blocks import Block, Observed
from bayeskme.posteriors.pooled.structure import Target

Z = np.linspace(-2, 2, 7)[:, None]


def shifted(rng, groups=20, rows=6, columns=1, spread=0.7):
    by, shifts = np.repeat(np.arange(groups), rows), rng.normal(0, spread, groups)
    return rng.normal(size=(len(by), columns)) + shifts[by, None], by


def mean_of(post):
    return post.expect(lambda rows: rows[:, 0])


def width(bounds):
    return np.mean(bounds[1] - bounds[0])


@pytest.fixture(scope="module")
def fitted():
    x, by = shifted(np.random.default_rng(0))
    return x, by, bk.pooled_posterior(x, by)


@pytest.fixture(scope="module")
def drifting():
    rng, day = np.random.default_rng(0), np.repeat(np.arange(24), 8)
    y = np.sin(day / 4) + rng.normal(0, 0.7, len(day))
    return y, day, bk.pooled_posterior(y, day, inputs=day)


@pytest.fixture
def block(rng):
    observed = Observed(rng.normal(size=(9, 2)), rng.integers(1, 9, 9) * 1.0, 0.8, 20.0)
    variances, extra = np.array([0.5, 0.2, 0.1, 0.7]), np.append(2.0, np.zeros(8))
    return Block(observed, rng.normal(size=(9, 5)), np.array([0, 0, 1, 1, 1]), variances, extra)


def dense_prior(block, design, own):
    """The covariance of true coordinates, where a large variance stands for the flat intercept."""
    return 1e6 + design * block.variances[block.components] @ design.T + np.diag(own)


def test_a_block_is_the_gaussian_process_with_sampling_noise(block, rng):
    new = Target(rng.normal(size=5), np.array([0.0, 0.3]))
    targets = [Target(row, np.zeros(2), g) for g, row in enumerate(block.design)] + [new]
    own = block.own + np.append(block.extra, 0.4 + 0.3 * 0.2)
    prior = dense_prior(block, np.vstack([block.design, new.design]), own)
    noisy = prior[:9, :9] + np.diag(block.within / block.observed.sizes)
    weights = np.linalg.solve(noisy, prior[:9]).T
    covariance = prior - weights @ prior[:9]
    np.testing.assert_allclose([block.group_weights(t) for t in targets], weights, atol=1e-5)
    np.testing.assert_allclose(block.scores, weights[:9] @ block.observed.means, atol=1e-5)
    np.testing.assert_allclose(block.covariance(targets, 0.4), covariance, atol=1e-5)
    np.testing.assert_allclose(block.score_variances, covariance.diagonal()[:9], atol=1e-5)


def test_a_blocks_evidence_is_the_dense_one_up_to_a_constant(block):
    def dense(b):
        means, sizes, within, degrees = b.observed
        noisy = dense_prior(b, b.design, b.own + b.extra + b.within / sizes)
        volume = np.linalg.slogdet(noisy)[1] + degrees * (np.log(b.within) + within / b.within)
        return -(means * np.linalg.solve(noisy, means)).sum() / 2 - means.shape[1] * volume / 2

    other = replace(block, variances=np.array([0.1, 0.9, 0.4, 1.1]))
    gap = dense(other) - dense(block)
    assert other.log_evidence - block.log_evidence == pytest.approx(gap, abs=1e-4)


def test_a_blocks_gradient_matches_finite_differences(block):
    def at(step):
        return replace(block, variances=block.variances * np.exp(step)).log_evidence

    numeric = [(at(-step) - at(step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(block._slopes, numeric, atol=1e-6)


@settings(max_examples=4)
@given(st.floats(-6, 6), st.floats(-100, 100))
def test_units_do_not_matter(fitted, power, origin):
    (x, by, pooled), unit = fitted, 10**power
    other = bk.pooled_posterior((x + origin) * unit, by)[3]
    np.testing.assert_allclose(
        other.interval((Z + origin) * unit), pooled[3].interval(Z), atol=1e-3
    )


@settings(max_examples=4)
@given(st.integers(0, 2**31))
def test_the_order_of_rows_does_not_matter(fitted, seed):
    x, by, pooled = fitted
    order = np.random.default_rng(seed).permutation(len(x))
    other = bk.pooled_posterior(x[order], by[order])[3]
    np.testing.assert_allclose(other.interval(Z), pooled[3].interval(Z), atol=1e-3)


@settings(max_examples=4)
@given(
    st.sampled_from(
        [st.text(), st.integers(-(2**62), 2**62), st.dates(), st.floats(-9, 9)]
    ).flatmap(lambda labels: st.lists(labels, min_size=20, max_size=20, unique=True))
)
def test_the_labels_do_not_matter(fitted, labels):
    x, by, pooled = fitted
    other = bk.pooled_posterior(x, [labels[g] for g in by])
    assert set(other) == set(labels)
    np.testing.assert_allclose(other[labels[3]].interval(Z), pooled[3].interval(Z), atol=1e-3)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_tables_give_the_arrays_result(fitted, table):
    x, by, pooled = fitted
    other = bk.pooled_posterior(table({"site": [f"s{g}" for g in by], "y": x[:, 0]}), "site")
    np.testing.assert_allclose(other["s3"].mean({"y": Z[:, 0]}), pooled[3].mean(Z), atol=1e-6)


def test_categories_and_dates_are_measured_too(rng):
    by = np.repeat(np.arange(16), 12)
    kind = np.where(rng.random(len(by)) < np.where(by % 2, 0.9, 0.1), "a", "b")
    seen = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=len(by)), "D")
    frame = pd.DataFrame({"kind": pd.Categorical(kind), "seen": seen, "site": pd.Categorical(by)})
    pooled = bk.pooled_posterior(frame, "site")
    drawn = np.array([pooled[g].sample_rows(100, key=g)["kind"] for g in range(16)]) == "a"
    np.testing.assert_allclose([drawn[::2].mean(), drawn[1::2].mean()], [0.1, 0.9], atol=0.1)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_dates_may_be_both_the_groups_and_their_inputs(drifting, table):
    y, day, pooled = drifting
    dates = np.datetime64("2024-03-01", "us") + day.astype("timedelta64[D]")
    other = bk.pooled_posterior(table({"day": dates, "y": y}), "day", inputs="day")
    fifth, later = other[pd.Timestamp("2024-03-06")], other.predict(pd.Timestamp("2024-03-27"))
    np.testing.assert_allclose(fifth.mean(Z), pooled[5].mean(Z), atol=1e-3)
    np.testing.assert_allclose(later.mean(Z), pooled.predict(26).mean(Z), atol=1e-3)


def test_several_inputs_and_categories_among_them_fill_a_gap(rng):
    cells = pd.MultiIndex.from_product([["drug", "placebo"], [0, 1, 2, 3, 5, 6, 7]])
    frame = cells.repeat(10).to_frame(index=False, name=["arm", "dose"])
    frame["y"] = 0.3 * frame["dose"] + 2 * (frame["arm"] == "drug") + rng.normal(size=len(frame))
    pooled = bk.pooled_posterior(frame, ["arm", "dose"], inputs=["arm", "dose"])
    for arm, truth in (("drug", 3.2), ("placebo", 1.2)):
        mean = mean_of(pooled.predict({"arm": arm, "dose": 4}, within=arm))
        low, high = mean.interval()
        assert low < truth < high < low + 3


def test_a_far_forecast_is_wide_or_unreliable(drifting):
    y, _, pooled = drifting
    for day in (60, 1000, -1e6):
        far = pooled.predict(day)
        assert not far.reliable or width(mean_of(far).interval()) > 2 * y.std()
        assert abs(mean_of(far).estimate) < 2
    assert pooled.predict(24).reliable


def test_a_donor_borrows_from_its_own_site(rng):
    site, donor = np.repeat(np.arange(6), 24), np.tile(np.repeat(np.arange(6), 4), 6)
    y = np.linspace(-2, 2, 6)[site] + rng.normal(size=len(site))
    pooled = bk.pooled_posterior({"site": site, "donor": donor, "y": y}, ["site", "donor"])
    assert len(pooled) == 36
    known = [mean_of(post) for post in (pooled[5, 0], pooled[5], pooled.predict(within=5))]
    np.testing.assert_allclose([mean.estimate for mean in known], 2, atol=0.5)
    assert width(mean_of(pooled.predict()).interval()) > 2 * width(known[2].interval())


def test_a_group_of_one_row_lies_between_it_and_the_rest(fitted):
    x, by, _ = fitted
    mean = mean_of(bk.pooled_posterior(np.append(x, 1.5), np.append(by, 20))[20])
    assert x.mean() < mean.estimate < 1.2
    assert 1 < width(mean.interval()) < 4


def test_groups_of_one_row_each_need_inputs(rng):
    time = np.arange(120)
    y = np.sin(time / 15) + rng.normal(0, 0.4, 120)
    assert not bk.pooled_posterior(y, time)[0].reliable
    peak = bk.pooled_posterior(y, time, inputs=time)[24]
    assert peak.reliable
    assert mean_of(peak).estimate == pytest.approx(1, abs=0.3)


def test_binary_rows_get_the_beta_binomial_answer(rng):
    rates, by = rng.beta(3, 6, 150), np.repeat(np.arange(150), 10)
    y = rng.random(len(by)) < rates[by]
    pooled, exact = bk.pooled_posterior(y, by), (3 + np.bincount(by, y)) / 19
    found = [mean_of(pooled[g]).estimate for g in range(10)]
    np.testing.assert_allclose(found, exact[:10], atol=0.05)


def test_copies_of_rows_add_nothing(fitted):
    x, by, pooled = fitted
    tripled = bk.pooled_posterior(x.repeat(3, axis=0), by.repeat(3))
    np.testing.assert_allclose(tripled[3].interval(Z), pooled[3].interval(Z), atol=0.01)


def test_an_outlying_group_is_left_alone(rng):
    x, by = shifted(rng, spread=0.1)
    x[by == 0] += 6
    pooled = bk.pooled_posterior(x, by)
    assert mean_of(pooled[0]).estimate == pytest.approx(x[by == 0].mean(), abs=0.4)
    without = bk.pooled_posterior(x[by > 0], by[by > 0], kernel=pooled.kernel)
    assert mean_of(pooled[1]).estimate == pytest.approx(mean_of(without[1]).estimate, abs=0.1)


def test_a_lone_extreme_row_does_not_bound_its_groups_mean_or_median(fitted):
    x, by, _ = fitted
    post = bk.pooled_posterior(np.append(x, 9.0), np.append(by, 20))[20]
    assert mean_of(post).interval()[1] > 10.5
    assert post.quantile(0.5).interval()[1] > 10.5


def test_rows_from_a_long_tail_do_not_make_their_groups_unusual(rng):
    x = rng.normal(size=(200, 6)) * rng.lognormal(0, 0.8, (200, 1))
    pooled = bk.pooled_posterior(x, np.append(np.arange(150) // 3, np.arange(50, 100)))
    assert (pooled._fit.tails.probability > 0.5).sum() <= 3


def test_a_linear_kernel_gives_the_james_stein_means(rng):
    x, by = shifted(rng, groups=100)
    pooled, plain = (
        bk.pooled_posterior(x, by, kernel=bk.kernels.Linear()),
        x.reshape(100, 6).mean(axis=1),
    )
    kept = 1 - x.reshape(100, 6).var(axis=1, ddof=1).mean() / 6 / plain.var(ddof=1)
    found = [mean_of(pooled[g]).estimate for g in range(8)]
    np.testing.assert_allclose(found, plain.mean() + kept * (plain[:8] - plain.mean()), atol=0.05)
    assert np.isfinite(pooled[0].band(Z)).all()


def test_a_rough_kernel_is_used_as_given(fitted):
    x, by, _ = fitted
    post = bk.pooled_posterior(x, by, kernel=bk.kernels.Laplace(0.5))[3]
    exact = np.exp(-abs(Z - x.T) / 0.5) @ post.embedding.weights
    np.testing.assert_allclose(post.mean(Z), exact)


def test_a_fitted_group_traces(fitted, quick_compile):
    post = fitted[2][3]
    mean, bounds = jax.jit(lambda z: (post.mean(z), post.interval(z)))(Z)
    np.testing.assert_allclose(mean, post.mean(Z), atol=1e-4)
    np.testing.assert_allclose(bounds, post.interval(Z), atol=1e-3)


_Y, _BY = np.linspace(0, 1, 12) ** 2, np.arange(12) // 3


@pytest.mark.parametrize(
    ("x", "by", "inputs", "message"),
    [
        (_Y, _BY // 2, None, "at least 3"),
        (_Y, _BY[:-1], None, "`by`"),
        (_Y, np.where(_BY, _BY, np.nan), None, "`by`"),
        (_Y, None, None, "`by`"),
        ({"y": _Y, "site": _BY}, "sight", None, "sight"),
        ({"site": _BY}, "site", None, "no column to describe"),
        (np.append(_Y[1:], np.nan), _BY, None, "`x`"),
        (np.ones(12), _BY, None, "the same to the kernel"),
        (_Y, _BY, _Y, "same in all rows of a group"),
        (_Y, _BY, _BY[:-1], "`inputs`"),
        (_Y, _BY, np.where(_BY, _BY, np.nan), "`inputs`"),
        (_Y, _BY, np.ones(12), "`inputs` are the same"),
        (np.arange(2001.0), np.c_[np.arange(2001), np.zeros(2001)], None, "outer levels"),
    ],
)
def test_bad_data_is_refused(x, by, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bk.pooled_posterior(x, by, inputs=inputs)


def test_bad_questions_are_refused(fitted):
    post = fitted[2][3]
    with pytest.raises(ValueError, match="`levels`"):
        post.quantile(1.5)
    with pytest.raises(ValueError, match="NaN or infinity"):
        post.expect(lambda rows: np.nan * rows[:, 0])
    with pytest.raises(ValueError, match="`num_draws`"):
        post.sample_rows(0, key=0)
    table = {"y": _Y, "kind": ["a", "b"] * 6}
    mixed = bk.pooled_posterior(table, _BY)[0]
    with pytest.raises(ValueError, match="Give the `column`"):
        mixed.quantile(0.5)
    with pytest.raises(ValueError, match="holds categories"):
        mixed.quantile(0.5, "kind")


def test_groups_without_spread_keep_their_own_values():
    by = np.arange(160) % 20
    pooled = bk.pooled_posterior(1.0 * (by % 2), by)
    means = [pooled[g].expect(lambda rows: rows[:, 0]).estimate for g in (0, 1)]
    np.testing.assert_allclose(means, [0, 1], atol=1e-3)
