import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayeskme as bk
from bayeskme.kernels import Gaussian
from bayeskme.numerics.inputs import Schema
from bayeskme.posteriors.errors import Errors
from bayeskme.regression.smoother import fit_smoother
from tests.oracles import assert_rate_at_least, close, gaussian, holds


def kinked(rng, n):
    x = rng.uniform(-2, 2, n)
    return x, rng.normal(abs(x), 0.3 * np.exp(x / 2))


@pytest.mark.parametrize("units", [None, np.arange(20) // 4])
def test_error_covariance_is_bias_plus_noise(rng, units):
    x, z, shares = rng.normal(size=(20, 1)), rng.normal(size=(3, 1)), rng.dirichlet(np.ones(20))
    smoother = fit_smoother(Gaussian(1.0), x, np.float64(0.02), shares, units=units)
    y = np.sin(x) + rng.normal(size=(20, 1)) + rng.normal(size=(5, 1)).repeat(4, axis=0)
    errors = Errors.of(smoother, Schema.numeric(1), y, learned=False)
    ridge = np.linalg.solve(gaussian(x) + np.diag(0.02 / shares), gaussian(x, z)).T
    misses, weights = np.hstack([ridge, -np.eye(3)]), smoother.weights(smoother.sections(z))
    bias, local = misses @ gaussian(np.vstack([x, z])) @ misses.T, errors.at(z)
    scale = (local.bias / bias.diagonal()) ** 0.5
    together = np.eye(20) if units is None else units[:, None] == units
    modelled = errors.correlation * together + (1 - errors.correlation) * np.eye(20)
    noise = modelled * np.outer(errors.smooth, errors.smooth) ** 0.5
    noise = (noise + together * np.outer(errors.own, errors.own)) / 2
    close(local.covariance, bias * np.outer(scale, scale) + weights @ noise @ weights.T)


def test_on_prices_it_has_the_conditional_mean_and_is_narrower_than_a_prediction(rng):
    x = rng.normal(size=(600, 4))
    truth = np.exp(7 + x[:, 0] + 0.2 * x[:, 1] + 0.1 * x[:, 2])
    c, z = bk.conditional(x[100:], (truth * rng.gamma(25, 1 / 25, 600))[100:]), x[:100]
    post = bk.conditional_posterior(c)
    close(post.mean(z), c.mean(z))
    (low, high), predictive = post.interval(z), np.ptp(c.quantile(z, [0.025, 0.975]), axis=0)
    assert np.median((high - low) / predictive) < 1
    assert_rate_at_least(holds((low, high), truth[:100]), 0.95)


def test_copies_add_no_certainty(rng):
    (x, y), z = kinked(rng, 40), np.linspace(-1, 1, 5)
    fits = [bk.conditional(np.tile(x, k), np.tile(y, k), kernel_y=Gaussian(1.0)) for k in (1, 3)]
    close(*(np.array(bk.conditional_posterior(c).interval(z)) for c in fits), 1e-4)
    # Copies move the landmarks of y's features, and so the tuning, a little.
    close(*(np.array(bk.conditional_embedding_posterior(c, [0]).band(z)) for c in fits), 1e-2)


def test_clusters_are_the_units(rng):
    groups, effects = np.arange(300) // 25, rng.normal(size=12)
    x, y = rng.uniform(-2, 2, 300), effects[groups] + 0.3 * rng.normal(size=300)
    c = bk.conditional(x, y, groups=groups)
    assert 0.8 < bk.conditional_posterior(c).variance([0.0]) / (effects.var(ddof=1) / 12) < 3
    between = c.kernel_y.gram([0.0], y).reshape(12, 25).mean(axis=1).var(ddof=1) / 12
    assert 0.8 < bk.conditional_embedding_posterior(c, [0.0]).variance([0.0]) / between < 3


def test_one_event_does_not_rule_out_others(rng):
    x = rng.normal(size=(40, 5))
    post = bk.conditional_posterior(bk.conditional(x, 1.0 * (np.arange(40) == 0)))
    assert post.interval(x[1:] / 2)[1].min() > stats.beta.ppf(0.975, 1.5, 39.5)
    lower, upper = post.band(x)
    assert lower.min() >= 0 and upper.max() <= 1


def test_noise_in_many_columns_is_not_taken_for_a_known_curve(rng):
    x = rng.normal(size=(130, 30))
    truth = np.sin(4 * x[:, 0])
    post = bk.conditional_posterior(bk.conditional(x[:30], rng.normal(truth[:30], 0.7)))
    assert_rate_at_least(holds(post.interval(x[30:]), truth[30:]), 0.95)


def test_says_when_the_data_cannot_show_the_noise(rng):
    x, y = kinked(rng, 30)
    assert bk.conditional_posterior(bk.conditional(x, y)).reliable
    never = bk.conditional_posterior(bk.conditional(x, y), lambda y: y[:, 0] > 100)
    few = bk.conditional_posterior(bk.conditional(x, y, groups=np.arange(30) % 3))
    assert not never.reliable and "same value" in repr(never)
    assert not few.reliable and "Only 3 independent" in repr(few)


def test_widens_with_noise_and_distance_in_any_units(rng):
    x, y = kinked(rng, 200)
    post = bk.conditional_posterior(bk.conditional(x, y))
    quiet, noisy, beyond = post.variance([-1.5, 1.5, -3.5])
    assert noisy > 3 * quiet and beyond > 20 * quiet
    other = bk.conditional_posterior(bk.conditional(1e3 * x, 5 + y / 1e3))
    close(1e3 * (np.array(other.interval([1e3])) - 5), np.array(post.interval([1.0])), 1e-3)
    with pytest.warns(bk.ExtrapolationWarning):
        post.interval([50.0])


def test_coverage(rng):
    events = []
    for _ in range(25):
        c, z = bk.conditional(*kinked(rng, 80)), rng.uniform(-2, 2, 1)
        variance, y = 0.09 * np.exp(z), rng.uniform(0, 2, 1)
        scale = c.kernel_y.lengthscale**2
        embedding = np.exp(-0.5 * (y - abs(z)) ** 2 / (scale + variance))
        events.append(
            [
                holds(bk.conditional_posterior(c).interval(z), abs(z)),
                holds(bk.conditional_posterior(c, np.square).interval(z), z**2 + variance),
                holds(
                    bk.conditional_embedding_posterior(c, z).interval(y),
                    embedding / np.sqrt(1 + variance / scale),
                ),
            ]
        )
    for column in np.array(events)[..., 0].T:
        assert_rate_at_least(column, 0.95)


def test_bounds_stretch_towards_the_long_tail_of_the_noise(rng):
    x = rng.uniform(-2, 2, 100)
    c = bk.conditional(x, rng.normal(0, 0.3 + 0.3 * x**2))
    post, mirrored = (bk.conditional_posterior(c, lambda y, s=s: s * y**2) for s in (1, -1))
    (low, high), mean = post.interval([2.0]), post.mean([2.0])
    assert high - mean > 1.2 * (mean - low)
    close(np.array(mirrored.interval([2.0])), -np.array([high, low]), 1e-3)
    with pytest.raises(ValueError, match="`z` has missing"):
        post.mean([np.nan])


def test_categories_and_refusals(rng):
    x = pd.DataFrame({"age": rng.normal(size=90), "arm": list("abc") * 30})
    c = bk.conditional(x, {"state": np.where(x.arm == "a", "ill", "well")})
    post = bk.conditional_posterior(c, lambda y: y["state"] == "ill")
    close(post.mean(x[:3]), np.array([1.0, 0, 0]), 0.02)
    with pytest.raises(ValueError, match="`f` must give one number"):
        bk.conditional_posterior(c)
    with pytest.raises(ValueError, match="single row"):
        bk.conditional_embedding_posterior(c, x[:2])
