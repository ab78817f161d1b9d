import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import integrate, stats

import bayeskme as bk
from bayeskme.kernels import Gaussian, default_kernel
from bayeskme.posteriors.flaxman import Convolved
from tests.oracles import close, gaussian

K = Gaussian()


@pytest.mark.parametrize("regularization", [None, 0.1])
@pytest.mark.parametrize(("model", "method"), [("scalar", "r-kmse"), ("spectral", "s-kmse")])
def test_rubenstein_s_models_are_shrinkage_estimators(rng, model, method, regularization):
    x, z = rng.normal(size=(2, 8, 2))
    options = {"kernel": K, "regularization": regularization}
    post = bk.posterior(x, model=f"rubenstein_{model}", **options)
    shrunk = bk.shrink(x, method=method, **options)
    close(post.mean(z), shrunk(z), 1e-8)
    noise = shrunk.regularization * (gaussian(x) if model == "scalar" else 8 * np.eye(8))
    gain = gaussian(z, x) @ np.linalg.inv(gaussian(x) + noise)
    close(post.mean(z), gain @ gaussian(x).mean(axis=1), 1e-8)
    close(post.covariance(z), gaussian(z) - gain @ gaussian(x, z), 1e-6)
    close(post.variance(z), post.covariance(z).diagonal())


def convolved(x, lengthscale, width):
    """Flaxman's prior covariance by quadrature, one column at a time."""
    u = np.linspace(-15, 15, 601)
    factors = [gaussian(column, u, lengthscale) for column in x.T]
    window = np.exp(-(u**2) / (2 * width**2))
    return np.prod([integrate.trapezoid(f[:, None] * f * window, u) for f in factors], axis=0)


def test_flaxman_s_prior_matches_quadrature(rng):
    x, prior = rng.normal(size=(4, 2)), Convolved(0.7, 1.3, np.zeros(2), np.ones(2))
    close(prior.gram(x), convolved(x, 0.7, 1.3))


def test_flaxman_s_likelihood_matches_the_dense_gaussian(rng):
    x, z = rng.normal(size=(5, 2)), rng.normal(size=(3, 2))
    features = gaussian(x, z, 0.9)
    covariance = np.kron(np.ones((5, 5)), convolved(z, 0.9, 1.3)) + 0.2 * np.eye(15)
    jacobians = features[:, :, None] * (x[:, None] - z) / 0.9**2
    volume = sum(np.linalg.slogdet(j.T @ j)[1] for j in jacobians) / 2
    expected = stats.multivariate_normal(cov=covariance).logpdf(features.ravel()) + volume
    close(bk.flaxman_log_likelihood(x, z, 0.9, 0.2, width=1.3), expected)


def test_too_many_landmarks_are_refused():
    with pytest.raises(ValueError, match="`landmarks` .* limited to 2,000"):
        bk.flaxman_log_likelihood([0, 1], np.arange(2001), 1, 1)


def test_flaxman_s_posterior_is_the_conditioned_prior(rng):
    x = rng.normal(size=(9, 1))
    post = bk.posterior(x, kernel=K, model="flaxman", regularization=0.01)
    prior = convolved(x - np.median(x), 1.0, 2.0)
    gain = prior @ np.linalg.inv(prior + 9 * 0.01 * np.eye(9))
    close(post.mean(x), gain @ gaussian(x).mean(axis=1))
    close(post.covariance(x), prior - gain @ prior)


@pytest.mark.usefixtures("quick_compile")
def test_flaxman_s_lengthscale_finds_small_clusters_and_nuts_agrees(rng):
    x = 10 * rng.integers(4, size=60) + rng.normal(size=60)
    learned = bk.posterior(x, model="flaxman").kernel.lengthscale
    assert learned < default_kernel(x).lengthscale / 3
    mcmc = MCMC(
        NUTS(lambda: bk.flaxman_model(x)), num_warmup=100, num_samples=100, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    errors = np.log(mcmc.get_samples()["lengthscale"] / learned)
    assert abs(errors.mean()) < errors.std() < 0.3


@pytest.mark.parametrize("model", ["flaxman", "rubenstein_scalar", "rubenstein_spectral"])
def test_the_result_says_that_it_is_no_error_bar(rng, model):
    post = bk.posterior(rng.normal(size=20), model=model)
    twice = post.condition([0.0], [0.5], noise=0.1).condition([1.0], [0.4], noise=0.1)
    for result in (post, twice):
        assert not result.reliable and "NOT RELIABLE: Its intervals state" in repr(result)
