import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from bayeskme.interop.priors import Prior, read_prior


def every_kind():
    top = numpyro.sample("top", dist.Gamma(3.0, 2.0))
    numpyro.sample("below", dist.Uniform(0, top))
    numpyro.deterministic("twice", 2 * top)
    numpyro.sample("shares", dist.Dirichlet(np.array([2.0, 3.0, 4.0])))
    numpyro.sample("count", dist.Poisson(3.0))
    with numpyro.plate("units", 2):
        numpyro.sample("effect", dist.Normal(0, top))


@pytest.fixture(scope="module")
def prior():
    return Prior(every_kind)


def test_draws_follow_the_model_and_skip_deterministic_sites(prior, rng):
    draws = prior.values(prior.sample(4000, rng))
    assert list(draws) == ["top", "below", "shares", "count", "effect"]
    assert stats.kstest(draws["top"], stats.gamma(3, scale=0.5).cdf).pvalue > 1e-3
    assert stats.kstest(draws["below"] / draws["top"], "uniform").pvalue > 1e-3
    assert draws["count"].dtype.kind == "i" and draws["effect"].shape == (4000, 2)
    np.testing.assert_allclose(draws["shares"].mean(axis=0), np.array([2, 3, 4]) / 9, atol=0.01)


def test_density_matches_scipy_with_its_jacobian(prior, rng):
    theta = prior.sample(20, rng)
    v = prior.values(theta)
    expected = (
        stats.gamma(3, scale=0.5).logpdf(v["top"])  # log's Jacobian cancels the uniform's density
        + stats.dirichlet([2, 3, 4]).logpdf(v["shares"].T)
        + np.log(v["shares"]).sum(axis=1)
        + stats.poisson(3).logpmf(v["count"])
        + stats.norm(0, v["top"][:, None]).logpdf(v["effect"]).sum(axis=1)
    )
    np.testing.assert_allclose(prior.log_prob(theta), expected, rtol=1e-6)
    np.testing.assert_allclose(prior.coordinates(v), prior.rounded(theta), atol=1e-9)


def test_no_density_outside_a_dependent_or_discrete_support(prior, rng):
    theta = prior.sample(3, rng)
    theta[0, 1], theta[1, 4] = 1.01 * np.exp(theta[0, 0]), -1
    assert np.isfinite(prior.log_prob(theta)).tolist() == [False, False, True]


def test_only_the_same_distributions_share_their_compiled_functions():
    sites = {"a": dist.Normal()}
    first = read_prior(sites)
    assert read_prior(dict(sites)) is first
    sites["a"] = dist.Normal(5)
    assert read_prior(sites).log_prob(np.zeros((1, 1))) == pytest.approx(stats.norm(5).logpdf(0))


def with_factor():
    numpyro.factor("penalty", -(numpyro.sample("a", dist.Normal()) ** 2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (with_factor, "factor"),
        (lambda: None, "no `numpyro.sample`"),
        (lambda x: None, "no arguments"),
        (dist.Normal(), "dict of NumPyro"),
        ({"a": stats.norm()}, "dict of NumPyro"),
        ({"a": dist.ImproperUniform(dist.constraints.real, (), ())}, "proper"),
    ],
)
def test_unusable_priors_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Prior(given)
