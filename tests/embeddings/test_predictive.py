"""One distribution lies behind a conditional's `mean`, `expect`, `cdf`, `quantile` and `sample`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayeskme as bk
from tests.oracles import close

pytestmark = pytest.mark.filterwarnings("ignore::bayeskme.ExtrapolationWarning")
Z = np.linspace(-1.8, 1.8, 7)
# How to draw an outcome at x, and which values are possible.
OUTCOMES = {
    "price": (lambda x, r: np.exp(6 + 1.5 * x + 0.2 * r.normal(size=len(x))), lambda v: v > 0),
    "count": (lambda x, r: r.poisson(np.exp(1 + 1.5 * x)), lambda v: (v >= 0) & (v % 1 == 0)),
    "rare": (lambda x, r: r.random(len(x)) < special.expit(2 * x - 4), lambda v: v**2 == v),
    "spending": (
        lambda x, r: (r.random(len(x)) < special.expit(x)) * r.lognormal(x / 2, 0.5),
        lambda v: v >= 0,
    ),
    "share": (lambda x, r: special.expit(r.normal(3 * x)), lambda v: (v > 0) & (v < 1)),
}


@pytest.mark.parametrize(
    "settings", [{}, {"kernel_x": bk.kernels.Gaussian(), "regularization": 1e-3}]
)
@pytest.mark.parametrize("kind", OUTCOMES)
def test_all_answers_describe_one_distribution_on_the_support(rng, kind, settings):
    (draw, possible), x = OUTCOMES[kind], rng.uniform(-2, 2, 150)
    y = 1.0 * draw(x, rng)
    c = bk.conditional(x, y, **settings)
    draws, mean, cut = c.sample(Z, 4000, key=0), c.mean(Z), np.median(y)
    first, second = c.expect(lambda v: v ** [1, 2], Z).T
    assert possible(draws).all() and (second >= first**2 - 1e-9).all()
    close((first - mean) / y.std(), np.zeros(7), 1e-6)
    chances = c.expect(lambda v: v[:, 0] <= cut, Z)
    close(c.cdf(Z, cut), chances)
    close((draws <= cut).mean(axis=0), chances, 0.03)
    quantiles = c.quantile(Z, [0.1, 0.9])
    assert (np.array([0.1, 0.9]) - 1e-9 <= c.cdf(Z, quantiles).T).all()
    assert (c.cdf(Z, np.nextafter(quantiles, -np.inf)).T <= [0.1, 0.9]).all()


def test_zeros_keep_their_own_probability(rng):
    x = rng.uniform(-2, 2, 600)
    c = bk.conditional(x, OUTCOMES["spending"][0](x, rng))
    assert abs(c.cdf(Z, 0) - special.expit(-Z)).mean() < 0.06


def test_the_shape_can_change_with_x(rng):
    """Mean and variance are constant, but the noise has two humps on the right."""
    x, normal = rng.uniform(-2, 2, 600), rng.normal(size=600)
    y = np.where(x < 0, normal, 0.98 * rng.choice([-1, 1], 600) + 0.2 * normal)
    central = bk.conditional(x, y).expect(lambda v: abs(v[:, 0]) < 0.5, [-1.2, 1.2])
    close(central, np.array([0.383, 0.008]), 0.08)


def test_the_score_is_the_crps_the_energy_score_or_half_the_brier_score(rng):
    x, y = rng.normal(size=(2, 200))
    wide = np.c_[x + y, 1e3 * rng.normal(size=200)]
    for outputs, scales in ((wide[:, :1], 1), (wide, wide[10:].std(axis=0))):
        c = bk.conditional(x[10:], outputs[10:])
        one, other = (c.sample(x[:10], 5000, key=key) / scales for key in (0, 1))
        near, apart = (
            np.linalg.norm(one - v, axis=2).mean() for v in (outputs[:10] / scales, other)
        )
        close(c.score(x[:10], outputs[:10]), near - apart / 2, 0.02)
    labels = np.array(list("abc"))[np.digitize(x + y, [-1, 1])]
    c = bk.conditional(x[10:], labels[10:])
    chances = c.expect(lambda v: v == np.array(list("abc")), x[:10])
    assert chances.min() > 0
    brier = ((chances - (labels[:10, None] == np.array(list("abc")))) ** 2).sum(axis=1).mean()
    close(c.score(x[:10], labels[:10]), brier / 2)


def test_a_rare_event_survives_the_thinning_of_many_rows(rng):
    x, y = rng.uniform(-2, 2, 20_000), np.arange(20_000) < 3
    c = bk.conditional(x, y, kernel_x=bk.kernels.Gaussian(), regularization=1.0)
    close(c.expect(lambda v: v[:, 0] == 1, Z) / c.mean(Z), np.ones(7), 1e-4)


def test_repeated_rows_give_the_quantiles_of_the_distinct_rows(rng):
    x = rng.normal(size=100)
    y, rows = np.sin(2 * x) + 0.5 * rng.normal(size=100), rng.integers(100, size=100)
    copied, plain = (bk.conditional(x[r], y[r]) for r in (rows, np.unique(rows)))
    assert abs(copied.quantile(Z, [0.1, 0.9]) - plain.quantile(Z, [0.1, 0.9])).mean() < 0.05


@pytest.mark.simulation
def test_intervals_cover_when_tuning_could_overfit(rng):
    shares = []
    for _ in range(100):
        x, z = rng.normal(size=(2, 30, 10))
        c = bk.conditional(x, np.sin(x[:, 0]) + rng.normal(size=30))
        shares.append(
            np.diff(stats.norm.cdf(c.quantile(z, [0.025, 0.975]) - np.sin(z[:, 0])), axis=0)
        )
    assert 0.93 < np.mean(shares) < 0.98


def test_cdf_matches_columns_by_name_and_names_bad_input(rng):
    x, y = rng.normal(size=60), pd.DataFrame(rng.normal([0, 5], size=(60, 2)), columns=["a", "b"])
    c = bk.conditional(x, y)
    close(c.cdf(x, y[["b", "a"]]), c.cdf(x, y.to_numpy()))
    for call, message in [
        (lambda: c.cdf(x, np.zeros(3)), r"`y` has shape \(3,\)"),
        (lambda: c.cdf(x, np.nan), "`y` has missing"),
        (lambda: c.score(x, y[1:]), "`y_new` has 59 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_wild_hidden_value_outside_the_prior_does_not_matter(rng):
    hidden = rng.normal(0, 2, 200)
    seen, hidden[0] = hidden + rng.normal(size=200), 1e7
    rule = bk.bayes_rule(bk.embed(rng.normal(1, 1, 500)), hidden, seen)
    exact = stats.norm.ppf([0.1, 0.5, 0.9], 1, 0.5**0.5)
    assert abs(rule.quantile([1.0], [0.1, 0.5, 0.9])[:, 0] - exact).max() < 0.3


def test_one_wild_output_is_reported_but_a_rare_event_is_not(rng):
    x, y = rng.normal(size=(2, 60))
    assert bk.conditional(x, y).reliable
    assert bk.conditional(x, np.arange(60) == 0).reliable
    wild = bk.conditional(x, np.append(y[1:], 999))
    assert not wild.reliable
    assert "NOT RELIABLE: One value" in repr(wild)
