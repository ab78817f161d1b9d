"""Draws, export and intervals tell one story."""

import numpy as np
import pytest
from scipy import stats

import bayeskme as bk
from tests.oracles import close, holds
from tests.posteriors.kinds import CLOSE, KINDS, K, X

DRAWS = 4000


def assert_holds_its_share(bounds, draws, prob):
    """Each tail has its share, or none if the bound is itself a limit that draws pile up on."""
    tail = (1 - prob) / 2
    slack = 4 * np.sqrt(tail / DRAWS)
    lower, upper = bounds
    for beyond, reached in ((draws < lower, draws <= lower), (draws > upper, draws >= upper)):
        assert (beyond.mean(axis=0) < tail + slack).all()
        assert (reached.mean(axis=0) > tail - slack).all()


@pytest.mark.parametrize("name", [name for name in KINDS if name != "witness"])
def test_intervals_and_bands_hold_their_share_of_draws(name):
    post, z = KINDS[name](), CLOSE[::5]
    draws = post.sample(z, DRAWS, key=0)
    for prob in (0.8, 0.95):
        assert_holds_its_share(post.interval(z, prob), draws, prob)
    close(holds(post.band(z), draws).all(axis=1).mean() - 0.95, 0, 0.02)


def test_draws_leave_room_for_mass_that_no_row_has_hit():
    post, z = bk.posterior(X, kernel=K), [4.0, 20.0, 1e4]
    assert_holds_its_share(post.interval(z), post.sample(z, DRAWS, key=0), 0.95)


def test_draws_of_many_rows_have_the_posterior_s_moments(rng):
    post, z = bk.posterior(rng.normal(size=2000), kernel=K), CLOSE[::13]
    draws, scale = post.sample(z, DRAWS, key=0), np.sqrt(post.variance(z))
    close((draws.mean(axis=0) - post.mean(z)) / scale, np.zeros(4), 0.06)
    close((np.cov(draws.T) - post.covariance(z)) / np.outer(scale, scale), np.zeros((4, 4)), 0.1)


def test_a_rare_event_s_draws_cover_as_its_interval_does():
    """Over every count of 30 rows, weighted by its probability."""
    counts, covered = np.arange(8), []
    for count in counts:
        rate = bk.posterior(1.0 * (np.arange(30) < count), kernel=K).expect(np.ravel)
        draws = rate.to_arviz(DRAWS).posterior["expectation"].values[0]
        assert_holds_its_share(rate.interval(), draws, 0.95)
        close(np.quantile(draws, 0.975), stats.beta(count + 0.5, 30 - count).ppf(0.975), 0.015)
        covered.append(holds(np.quantile(draws, [0.025, 0.975]), 0.03))
    assert stats.binom(30, 0.03).pmf(counts) @ covered > 0.95


@pytest.mark.parametrize("name", ["dirichlet", "group"])
def test_expectations_are_drawn_jointly(name):
    both = KINDS[name]().expect(lambda v: np.c_[v, -v, v > 9])
    draws = both.sample(DRAWS, key=0)
    assert_holds_its_share(both.interval(), draws, 0.95)
    close(draws[:, 0], -draws[:, 1], 1e-5)


def test_a_group_s_quantiles_have_draws():
    quartiles = KINDS["group"]().quantile([0.25, 0.75])
    draws = quartiles.to_arviz(DRAWS).posterior["quantile"].values[0]
    close(np.quantile(draws, [0.025, 0.975], axis=0), np.array(quartiles.interval()), 0.15)
    assert 0.2 < np.corrcoef(draws.T)[0, 1] < 0.45  # a third, in a Brownian bridge
