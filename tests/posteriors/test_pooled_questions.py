"""Questions across the groups of a pooled posterior, against exact embeddings and slow sums."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayeskme as bk
from bayeskme.posteriors.pooled.norms import squared_norm
from benchmarks.pooled_questions import (
    exact_between,
    exact_distance,
    exact_scores,
    inner_products,
    sample,
)
from models import groups as families
from models.groups import Mixture

_ODD = "_a $b$ <i>"


def _first(x):
    return x[:, 0]


def _fitted(rng, truths, sizes, **options):
    pooled = bk.pooled_posterior(*sample(rng, truths, sizes), **options)
    return pooled, inner_products(truths, pooled.kernel.lengthscale)


def _holds(estimate, truth):
    lower, upper = estimate.interval()
    return (lower <= truth) & (truth <= upper)


@pytest.fixture(scope="module")
def shifted():
    """Forty groups that differ in the mean of their second column, and their exact embeddings."""
    rng = np.random.default_rng(0)
    truths = [Mixture.normal(np.array([0, move])) for move in np.linspace(-1.5, 1.5, 40)]
    sizes = rng.integers(1, 40, 40)
    return *_fitted(rng, truths, sizes), truths, sizes


@pytest.fixture(scope="module")
def daily():
    """A mean that swings over 30 days, one of which is far off."""
    day = np.repeat(np.arange(30), 10)
    mass = np.random.default_rng(0).normal(1.5 * np.sin(day / 5) + 5 * (day == 20))
    table = pd.DataFrame({"day": pd.date_range("2024-03-01", periods=30)[day], "mass": mass})
    return bk.pooled_posterior(table, "day", inputs="day")


@pytest.fixture(scope="module")
def nested():
    """Sites differ, and the donors in a site do not."""
    rng, site = np.random.default_rng(0), np.repeat(np.arange(6), 60)
    table = {
        "site": np.array([_ODD, *"bcdef"])[site],
        "donor": np.arange(360) // 10 % 6,
        "size $": rng.normal(0.6 * site),
        "kind": rng.choice(["x", "y"], 360),
    }
    return bk.pooled_posterior(pl.DataFrame(table), ["site", "donor"])


def test_tables_agree_with_each_group_alone(shifted, daily, nested):
    for pooled in (shifted[0], daily, nested):
        column = list(pooled._rows.mixture.schema.names)[0]
        means, medians = pooled.expect(_first), pooled.quantile(0.5, column)
        for at, name in list(enumerate(pooled))[::9]:
            mean, median = pooled[name].expect(_first), pooled[name].quantile(0.5, column)
            assert means.estimate[at] == pytest.approx(mean.estimate, abs=1e-8)
            assert means.standard_error[at] == pytest.approx(mean.standard_error, rel=0.3)
            assert medians.estimate[at] == pytest.approx(median.estimate, abs=0.05)
            errors = pooled._fit.covariance([pooled._target(name)])[:, 0, 0]
            widths = [*pooled._fit.widths, 1]
            np.testing.assert_allclose(pooled._sweep.variances[at], np.repeat(errors, widths))


def test_tables_beat_the_plain_estimates_that_they_show(shifted):
    pooled, _, truths, sizes = shifted
    rows = pd.Series(pooled[0].embedding.points[:, 1]).groupby(np.repeat(range(40), sizes))
    truth = np.array([own.means[0, 1] for own in truths])
    cases = [
        (pooled.expect(lambda x: x[:, 1]), rows.mean(), truth),
        (pooled.quantile(0.8, 1), rows.quantile(0.8), truth + 0.8416),
    ]
    for found, plain, exact in cases:
        frame = found.to_frame()
        np.testing.assert_allclose(frame["plain"], plain)
        assert ((frame["estimate"] - exact) ** 2).sum() < ((plain - exact) ** 2).sum()
        assert _holds(found, exact).mean() >= 0.9


def test_an_event_that_never_happened_keeps_some_probability(shifted):
    lower, upper = shifted[0].expect(lambda x: x[:, 0] > 99).interval()
    assert (lower == 0).all() and ((upper > 0) & (upper < 0.2)).all()


def test_distances_hold_the_exact_ones(shifted):
    pooled, inner, *_ = shifted
    pairs = [(a, b) for a in (0, 13, 26) for b in (1, 14, 27, 39)]
    assert sum(_holds(pooled.distance(*p), exact_distance(inner, *p)) for p in pairs) >= 11
    far = pooled.distance(0, 39)
    assert far.interval()[0] > 0.3 * exact_distance(inner, 0, 39)
    assert pooled.distance(pooled[39], 0).estimate == pytest.approx(far.estimate)
    assert pooled.distance(3, pooled[3]).interval() == (0, 0)
    unseen = pooled.distance(pooled.predict(), pooled.predict())
    assert unseen.estimate == pytest.approx(2 * (inner.diagonal().mean() - inner.mean()), rel=0.4)


def test_distances_of_parents_neighbours_and_forecasts(nested, daily):
    assert nested.distance(_ODD, "f").interval()[0] > 0
    assert nested.distance("b", "b").estimate == 0
    assert nested.distance(("b", 0), nested.predict(within="b")).interval()[0] == 0
    days = list(daily)
    near, far = daily.distance(days[7], days[8]), daily.distance(days[7], days[24])
    assert near.interval()[0] == 0 and near.interval()[1] < far.interval()[0]
    ahead = daily.distance(days[-1], daily.predict(pd.Timestamp("2024-03-31")))
    assert ahead.interval()[1] < far.estimate


def test_a_norm_from_sampled_pairs_is_near_the_sum_over_all(rng):
    x, by = rng.normal(size=(3000, 10)), np.arange(3000) % 10
    pooled = bk.pooled_posterior(x, by, kernel=bk.kernels.Gaussian(2.0))
    difference = pooled[0].embedding.with_weights(((by == 0) - 0.1) / 300)
    found, coordinates = squared_norm(difference, pooled._fit.axes.features)
    assert found == pytest.approx(difference.squared_norm(), rel=0.05)
    assert coordinates @ coordinates < 0.7 * found  # so the pairs matter here


def test_the_share_between_groups(shifted):
    pooled, inner, _, sizes = shifted
    assert _holds(pooled.between, exact_between(inner, sizes))
    assert np.ptp(pooled.between.interval()) < 0.1


def test_the_share_under_a_linear_kernel_is_that_of_the_analysis_of_variance(rng):
    x = rng.normal(rng.normal(size=(12, 1)), size=(12, 20))
    pooled = bk.pooled_posterior(x.ravel(), np.arange(240) // 20, kernel=bk.kernels.Linear())
    within = x.var(axis=1, ddof=1).mean()
    assert pooled.between.estimate == pytest.approx(1 - within / (x.var() + within / 240))


def test_the_share_counts_what_the_axes_leave_out(rng):
    truths, sizes = families.unrelated(rng, 100, 10), np.full(100, 4)
    pooled, inner = _fitted(rng, truths, sizes, kernel=bk.kernels.Gaussian(6.0))
    assert pooled._spectrum.rest > 0.1 * pooled._spectrum.total
    assert pooled.between.estimate == pytest.approx(exact_between(inner, sizes), abs=0.015)
    assert len(pooled.unusual().flagged) < 15  # all differ, so few stand out


def test_copied_rows_are_no_difference_between_groups(rng):
    x, by = rng.normal(size=(200, 2)), np.arange(200) % 40
    once, thrice = (bk.pooled_posterior(x.repeat(k, 0), by.repeat(k)) for k in (1, 3))
    assert thrice.between.estimate == pytest.approx(once.between.estimate, abs=0.005)
    assert thrice.between.interval()[0] == 0
    assert not once.modes().reliable and not once.unusual().flagged


def test_lone_rows_cannot_tell_the_share(rng):
    pooled = bk.pooled_posterior(rng.normal(size=20), np.arange(20))
    assert pooled.between.interval() == (0, 1)
    results = pooled.between, pooled.variation(), pooled.distance(0, 1), pooled.expect(_first)
    assert not any(result.reliable for result in (pooled, *results))
    assert "NOT RELIABLE" in repr(pooled)
    times = np.arange(30)
    pooled = bk.pooled_posterior(rng.normal(times / 3), times, inputs=times)
    assert pooled.between.interval()[0] > 0.3 and not pooled.distance(0, 1).reliable


def test_variation_finds_its_source(nested, daily):
    shares = nested.variation().to_frame()["share"]
    assert shares.sum() == pytest.approx(1)
    assert shares["between site"] > 5 * shares["between donor"]
    assert shares["within groups"] == pytest.approx(1 - nested.between.estimate)
    shares = daily.variation().shares
    assert shares["along inputs"] > 2 * shares["between day, beyond inputs"]


def test_the_first_mode_is_the_exact_one(shifted):
    pooled, inner, truths, sizes = shifted
    modes, centring = pooled.modes(2), np.eye(40) - 1 / 40
    values, vectors = np.linalg.eigh(centring @ inner @ centring)
    assert modes.descriptions[0] == "higher column 1"
    assert modes.shares[0] == pytest.approx(values[-1] / values.sum(), abs=0.1)
    scores = exact_scores(modes, truths, sizes)
    assert abs(np.corrcoef(scores, vectors[:, -1])[0, 1]) > 0.99
    assert _holds(modes, scores[:, None])[:, 0].mean() >= 0.9
    products = [[f.inner(g) for f in modes.functions] for g in modes.functions]
    np.testing.assert_allclose(products, np.eye(2), atol=0.01)
    assert modes.to_frame()["mode 2 error"].tolist() == modes.standard_errors[:, 1].tolist()


def test_modes_name_spreads_and_categories(rng):
    by = np.arange(900) % 30
    wide = {"u": rng.normal(size=900), "v": rng.normal(0, np.exp(by / 15))}
    assert bk.pooled_posterior(wide, by).modes().descriptions[0] == "v further out"
    kinds = np.where(rng.random(900) < by / 30, "red", rng.choice(["blue", "green"], 900))
    pooled = bk.pooled_posterior({"colour": kinds}, by)
    assert pooled.modes().descriptions[0] == "more colour = red"
    assert [t.get_text() for t in pooled.plot().get_xticklabels()] == ["blue", "green", "red"]
    plt.close("all")


def test_the_odd_day_is_flagged(daily):
    unusual = daily.unusual()
    assert unusual.flagged == [pd.Timestamp("2024-03-21")]
    assert unusual.to_frame().iloc[0][["flagged", "how"]].tolist() == [True, "higher mass"]
    assert "2024-03-21\n" in repr(daily)
    assert daily.to_frame()["flagged"].idxmax() == unusual.order[0]


def test_every_result_prints_and_plots(shifted, daily, nested):
    for pooled in (shifted[0], daily, nested):
        for result in (pooled, pooled.expect(_first), pooled.variation(), pooled.unusual()):
            assert "<i>" not in result._repr_html_()
            assert len(result.to_frame()) in (len(pooled), len(pooled.variation().shares))
            _, ax = plt.subplots()
            assert result.plot(ax) is ax and ax.has_data()
            plt.close("all")
    assert nested.to_frame().index.names == ["site", "donor"]
    names = [text.get_text() for text in nested.modes(2).plot().get_legend().get_texts()]
    assert names[0] == _ODD.replace("$", r"\$")
    ax = daily.modes().plot()
    ax.figure.canvas.draw()
    assert "2024" in ax.xaxis.get_offset_text().get_text()
    plt.close("all")


def test_dated_inputs_stay_dates(rng):
    by = np.arange(60) % 12
    days = np.datetime64("2024-01-01") + by
    pooled = bk.pooled_posterior(rng.normal(by / 4), by, inputs=days)
    assert pooled.expect(_first).to_frame()["input"].iloc[2] == pd.Timestamp("2024-01-03")


def test_a_stored_fit_gives_the_same_answers(daily):
    day, stored = next(iter(daily)), pickle.loads(pickle.dumps(daily))
    assert repr(stored) == repr(daily)
    assert stored.distance(day, daily[day]).estimate == 0


def test_bad_questions_are_refused_by_name(shifted, nested):
    pooled = shifted[0]
    for call, error, message in [
        (lambda: pooled.distance(0, "x"), ValueError, "`b`: No group is called 'x'"),
        (lambda: pooled.distance([1.0, 2.0], 0), TypeError, "`a` must be a group's name"),
        (lambda: pooled.distance(nested.predict(), 0), TypeError, "from this fit's"),
        (lambda: pooled.expect(lambda x: x), ValueError, "one number per row"),
        (lambda: pooled.expect(lambda x: x[:, 0] * np.inf), ValueError, "NaN or infinity"),
        (lambda: pooled.quantile(0.5), ValueError, "Give the `column`"),
        (lambda: pooled.quantile(50, 0), ValueError, "`level`"),
        (lambda: nested.quantile(0.5, "kind"), ValueError, "holds categories"),
        (lambda: pooled.modes(99), ValueError, "`count` is 99"),
        (lambda: pooled.modes(0), ValueError, "`count`"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.simulation
def test_identical_groups_rarely_seem_to_differ(rng):
    apart, shared, flags = 0, 0, 0
    for _ in range(12):
        pooled = bk.pooled_posterior(rng.normal(size=(90, 2)), np.arange(90) % 15)
        apart += pooled.distance(0, 1).interval()[0] > 0
        shared += pooled.between.interval()[0] > 0
        flags += bool(pooled.unusual().flagged)
    assert max(apart, shared, flags) <= 2  # at a rate of 0.05, more has a chance of 0.02
