import numpy as np
import pandas as pd
import pytest

import bayeskme as bk
from bayeskme.kernels import Gaussian
from bayeskme.posteriors.regression import error_covariance
from bayeskme.regression.smoother import fit_smoother
from tests.oracles import assert_rate_at_least, close, gaussian, holds


def kinked(rng, n):
    x = rng.uniform(-2, 2, n)
    return x, rng.normal(abs(x), 0.3 * np.exp(x / 2))


def test_error_covariance_is_bias_plus_noise(rng):
    x, z, noise = rng.normal(size=(20, 1)), rng.normal(size=(3, 1)), rng.random(20)
    shares = rng.dirichlet(np.ones(20))
    smoother = fit_smoother(Gaussian(1.0), x, np.float64(0.02), shares)
    ridge = np.linalg.solve(gaussian(x) + np.diag(0.02 / shares), gaussian(x, z)).T
    errors, weights = np.hstack([ridge, -np.eye(3)]), smoother.weights(smoother.sections(z))
    expected = 2 * errors @ gaussian(np.vstack([x, z])) @ errors.T + weights * noise @ weights.T
    close(error_covariance(smoother, z, 2.0, noise), expected)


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
