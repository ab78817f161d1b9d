"""Any function posterior as a latent site in a user's model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model, potential_energy
from scipy import stats

import bayeskme as bk
from tests.oracles import close
from tests.posteriors.kinds import CLOSE, KINDS, K, X

pytestmark = pytest.mark.usefixtures("quick_compile")


@jax.jit
def energy_and_values(normal, coordinates):
    def energy(u):
        return potential_energy(lambda: numpyro.sample("f", normal), (), {}, {"f": u})

    values = dist.biject_to(normal.support)(coordinates)
    return *jax.vmap(jax.value_and_grad(energy))(coordinates), values


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_sampler_sees_a_standard_normal(name, double):
    post, u = KINDS[name](), np.vstack([np.zeros(40), np.eye(40)])
    with jax.enable_x64(double):
        energy, slopes, values = map(np.asarray, energy_and_values(post.distribution(CLOSE), u))
    close(energy + stats.norm.logpdf(u).sum(axis=1), np.zeros(41), 1e-3)
    close(slopes, u, 0.01)
    scale, root = np.sqrt(post.variance(CLOSE)), values[1:] - values[0]
    close((values[0] - post.mean(CLOSE)) / scale, np.zeros(40), 1e-3)
    close((root.T @ root - post.covariance(CLOSE)) / np.outer(scale, scale), 0 * root, 1e-3)


def test_nuts_with_a_likelihood_gives_the_closed_form():
    post, seen = bk.posterior(X, kernel=K), np.array([0.4, 0.7, 0.3])

    def model():
        f = numpyro.sample("f", post.distribution(CLOSE))
        numpyro.sample("seen", dist.Normal(f[::19], 0.03), obs=seen)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=1500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws, exact = mcmc.get_samples()["f"], post.condition(CLOSE[::19], seen, noise=0.03**2)
    scores = (np.asarray(draws) - exact.mean(CLOSE)) / np.sqrt(exact.variance(CLOSE))
    assert draws.dtype == jnp.float32 and not mcmc.get_extra_fields()["diverging"].any()
    close(scores.mean(axis=0), np.zeros(40), 0.15)
    close(scores.std(axis=0) - 1, np.zeros(40), 0.1)


@pytest.mark.parametrize("copies", [False, True])
def test_draws_follow_the_other_sites_that_the_posterior_depends_on(copies):
    prior, z = bk.embed([3.0], kernel=K), np.array([0.0, 3.0])

    def model():
        strength = numpyro.sample("strength", dist.LogNormal())
        normal = bk.posterior(X, kernel=K, prior=prior, strength=strength).distribution(z)
        numpyro.sample("f", normal.expand([2]).to_event(1) if copies else normal)

    @jax.jit
    def constrained(values):
        return initialize_model(jax.random.key(0), model).postprocess_fn(values)["f"]

    found = constrained({"strength": jnp.log(500.0), "f": jnp.zeros((2,) * (1 + copies))})
    expected = bk.posterior(X, kernel=K, prior=prior, strength=500).mean(z)
    close(found, np.broadcast_to(expected, found.shape), 1e-5)


def test_it_is_still_a_multivariate_normal():
    post, z = bk.posterior(X, kernel=K), CLOSE[::13]
    normal, exact = (
        post.distribution(z),
        stats.multivariate_normal(post.mean(z), post.covariance(z)),
    )
    assert isinstance(normal, dist.MultivariateNormal)
    close(normal.mean, exact.mean, 1e-6)
    close(normal.covariance_matrix, exact.cov, 1e-8)
    draws = jax.jit(lambda key: normal.sample(key, (3,)))(jax.random.key(0))
    close(jax.jit(normal.log_prob)(draws), exact.logpdf(draws), 1e-3)
