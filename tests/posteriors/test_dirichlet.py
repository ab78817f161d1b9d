import numpy as np
import pytest

import bayeskme as bk
from bayeskme.kernels import Gaussian
from tests.oracles import assert_rate_at_least, close, gaussian, holds, normal_embedding

K, Z = Gaussian(), np.linspace(-4, 4, 9)


@pytest.mark.parametrize("n", [10, 2500])
def test_moments_are_the_dirichlet_process_s(rng, n):
    x, centre = rng.normal(size=n), [-2.0, 3.0]
    post = bk.posterior(x, kernel=K, prior=bk.embed(centre, kernel=K), strength=4)
    values, weights = gaussian(Z, np.append(x, centre)), np.append(np.ones(n), [2, 2]) / (n + 4)
    covariance = np.cov(values, aweights=weights, bias=True) / (n + 5)
    close(post.mean(Z), values @ weights)
    close(post.covariance(Z), covariance)
    close(post.variance(Z), covariance.diagonal())
    scores = (post.sample(Z, 4000, key=0) - post.mean(Z)) / np.sqrt(post.variance(Z))
    close(scores.mean(axis=0), np.zeros(9), 0.08)
    close(scores.std(axis=0), np.ones(9), 0.08)


def test_exact_draws_are_embeddings(rng):
    post = bk.posterior(rng.normal(size=10), groups=np.arange(10) % 4)
    draws = post.sample_embeddings(5, key=1)
    close(draws.weights.sum(axis=1), np.ones(5))
    close(draws(Z), post.sample(Z, 5, key=1))


def test_copies_of_a_row_in_one_group_add_no_information(rng):
    x, groups = rng.normal(size=8), np.repeat(np.arange(8), np.arange(1, 9))
    plain = bk.posterior(x, kernel=K, strength=0)
    grouped = bk.posterior(x[groups], kernel=K, strength=0, groups=groups)
    close(grouped.mean(Z), plain.mean(Z))
    close(grouped.covariance(Z), plain.covariance(Z))


@pytest.mark.parametrize("n", [10, 200])
def test_coverage(rng, n):
    posts = [bk.posterior(x, kernel=K) for x in rng.normal(size=(150, n))]
    truth = normal_embedding(Z)
    pointwise = [holds(post.interval(Z), truth)[i % 9] for i, post in enumerate(posts)]
    assert_rate_at_least(pointwise, 0.95)
    assert_rate_at_least([holds(post.band(Z), truth).all() for post in posts], 0.95)


def test_intervals_are_as_narrow_as_the_oracle_s(rng):
    z, post = Z[2:-2], bk.posterior(rng.normal(size=1000), kernel=K)
    variance = np.exp(-(z**2) / 3) / np.sqrt(3) - normal_embedding(z) ** 2
    (lower, upper), band = post.interval(z), post.band(z)
    close((upper - lower) / (2 * 1.96 * np.sqrt(variance / 1000)), np.ones(5), 0.1)
    assert (band[0] < lower).all() and (upper < band[1]).all()


def test_expectations(rng):
    x = rng.normal(size=(50, 2))
    expectation = bk.posterior(x).expect(np.square)
    close(expectation.mean, (x**2).mean(axis=0))
    close(expectation.variance, (x**2).var(axis=0) / 51)
    close(expectation.sample(4000, key=0).var(axis=0) / expectation.variance, np.ones(2), 0.06)
    lower, upper = bk.posterior(x).expect(lambda x: x[:, 0] > 99).interval()
    assert lower == 0 and 0.03 < upper < 0.08
    with pytest.raises(ValueError, match="one value per row"):
        bk.posterior(x).expect(np.sum)


def test_expectations_cover_a_skewed_mean(rng):
    posts = [bk.posterior(x, kernel=K) for x in rng.exponential(size=(200, 40))]
    assert_rate_at_least([holds(post.expect(np.ravel).interval(), 1) for post in posts], 0.95)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gp"}, "`model`"),
        ({"groups": [0, 1]}, "`groups` has 2 rows"),
        ({"groups": [0, 0, 0]}, "single unit"),
        ({"regularization": 1}, "does not apply"),
        ({"prior": -bk.embed([0], kernel=K)}, "`prior`"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bk.posterior([0, 1, 3], kernel=K, **options)


def test_large_groups_give_the_moments_of_their_own_means(rng):
    x, z, groups = rng.normal(size=3000), np.linspace(-2, 2, 100), rng.integers(4, size=3000)
    kernel = bk.kernels.Gaussian(1.0)
    post = bk.posterior(x, kernel=kernel, groups=groups, strength=0)
    means = np.array([kernel.gram(z, x[groups == g]).mean(axis=1) for g in range(4)])
    np.testing.assert_allclose(post.variance(z), means.var(axis=0) / 5)
    np.testing.assert_allclose(post.band(z), bk.GaussianProcess.band_at(post, z[:, None]))
