import numpy as np
import numpyro.distributions as dist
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
    scores = (post.sample_embeddings(2000, key=0)(Z) - post.mean(Z)) / np.sqrt(post.variance(Z))
    close(scores.mean(axis=0), np.zeros(9), 0.08)
    close(scores.std(axis=0), np.ones(9), 0.08)


def test_exact_draws_are_embeddings(rng):
    post = bk.posterior(rng.normal(size=10), groups=np.arange(10) % 4)
    draws = post.sample_embeddings(5, key=1)
    close(draws.weights.sum(axis=1), np.ones(5))
    assert draws.weights.min() >= 0 and draws(Z).shape == (5, 9)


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
    lower, upper = bk.posterior(x).expect(lambda x: x[:, 0] > 99).interval()
    assert lower == 0 and 0.03 < upper < 0.08
    with pytest.raises(ValueError, match="one value per row"):
        bk.posterior(x).expect(np.sum)


@pytest.mark.parametrize("groups", [None, np.arange(20) % 6])
@pytest.mark.parametrize("prior", [dist.Normal(200.0, 10.0), None])
def test_a_chosen_prior_counts_in_expectations(rng, prior, groups):
    x = rng.normal(size=20)
    post = bk.posterior(x, kernel=K, prior=prior, strength=1000, groups=groups)
    close(post.expect(np.ravel).estimate, post.embedding.expect(np.ravel))
    if prior is not None and groups is None:
        mean, square = (2e5 + x.sum()) / 1020, (1000 * 40_100 + x @ x) / 1020
        close(post.expect(np.ravel).estimate, mean, 0.01)
        close(post.expect(np.ravel).variance, (square - mean**2) / 1021, 0.01)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_only_a_chosen_prior_needs_f_to_be_defined_on_it(rng):
    x = rng.exponential(size=20)
    close(bk.posterior(x).expect(np.log).estimate, [np.log(x).mean()])
    with pytest.raises(ValueError, match="where the prior has mass"):
        bk.posterior(x, prior=dist.Normal()).expect(np.log)
    with pytest.raises(ValueError, match="at some rows"):
        bk.posterior(x - 1).expect(np.log)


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
