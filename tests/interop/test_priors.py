import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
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


def mixture(*parts, **options):
    return dist.MixtureGeneral(dist.Categorical(np.ones(2) / 2), parts, **options)


def backwards():
    scan(lambda last, _: (numpyro.sample("a", dist.Normal(last)), None), 0.0, None, 2, reverse=True)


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
        ({"held": dist.Uniform(2.0, 2.0)}, "'held' has no spread"),
        ({"a": dist.Normal(np.array([0, 1e20]), 1)}, r"no spread in entries \[1\]"),
        ({"a": dist.Pareto(1.0, 0.001)}, "overflows"),
        (
            {"a": mixture(dist.Delta(0.0), dist.Normal(), support=dist.constraints.real)},
            "point masses",
        ),
        ({"a": dist.Delta(1.0)}, "nothing to calibrate"),
        (backwards, "reverse=True"),
    ],
)
def test_unusable_priors_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Prior(given)


def scanned():
    def step(last, _):
        level = numpyro.sample("level", dist.Normal(last, 2.0))
        numpyro.sample("pair", dist.Uniform(level, level + np.array([1.0, 4.0])))
        return level, None

    scan(step, numpyro.sample("start", dist.Normal()), None, length=3)


@pytest.mark.parametrize(
    ("law", "parts"),
    [
        (mixture(dist.Uniform(0, 1), dist.Uniform(5, 7)), [stats.uniform(), stats.uniform(5, 2)]),
        (
            mixture(dist.Pareto(3.0, 2.0), dist.Pareto(1.0, 4.0)).expand([1]).to_event(1),
            [stats.pareto(2, scale=3), stats.pareto(4)],
        ),
        (
            mixture(dist.Exponential(), dist.Normal(), support=dist.constraints.real),
            [stats.expon(), stats.norm()],
        ),
        (
            mixture(dist.DiscreteUniform(0, 1), dist.DiscreteUniform(1, 4)),
            [stats.randint(0, 2), stats.randint(1, 5)],
        ),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_a_mixture_has_the_density_of_all_its_components(law, parts):
    prior, edges = Prior({"t": law}), np.array([1.5, 2.5, 3.5, 6.5])
    grid = np.linspace(-12, 12, 48000)[:, None]
    masses, t = np.exp(prior.log_prob(grid)) * 24 / 48000, prior.values(grid)["t"].ravel()
    expected = np.mean([part.cdf(edges) for part in parts], axis=0)
    np.testing.assert_allclose(masses @ (t[:, None] < edges), expected, atol=2e-3)


def test_a_prior_with_a_scan(rng):
    prior = Prior(scanned)
    v = prior.values(theta := prior.sample(1000, rng))
    steps = np.diff(np.column_stack([v["start"], v["level"]]))
    assert stats.kstest(steps.ravel() / 2, "norm").pvalue > 1e-3
    expected = stats.norm.logpdf(v["start"]) + stats.norm(0, 2).logpdf(steps).sum(1) - np.log(64)
    np.testing.assert_allclose(prior.log_prob(theta), expected, rtol=1e-6)
    np.testing.assert_allclose(prior.coordinates(v), theta)
    latent, log_jacobian = prior.to_latent(theta)  # here, independent standard normals
    np.testing.assert_allclose(expected + log_jacobian, stats.norm.logpdf(latent).sum(1), rtol=1e-6)
    np.testing.assert_allclose(prior.from_latent(latent)[0], theta, atol=1e-9)


@pytest.mark.parametrize(
    ("law", "exact"),
    [
        (dist.Gamma(0.001, 0.001), stats.gamma(0.001, scale=1000)),
        (dist.InverseGamma(0.001, 0.001), stats.invgamma(0.001, scale=0.001)),
        (dist.LogNormal(0, 1000), stats.lognorm(1000)),
        (dist.Beta(0.001, 0.003), stats.beta(0.001, 0.003)),
        (dist.Dirichlet(np.array([0.001, 0.003])), stats.beta(0.001, 0.003)),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_priors_whose_draws_leave_the_floats_keep_all_their_mass(law, exact, rng):
    prior, edges = Prior({"t": law}), np.array([1e-30, 1e-3, 0.9, 1e30])
    grid = np.linspace(-12, 12, 48000)[:, None]
    masses = np.exp(prior.log_prob(grid)) * 24 / 48000
    for theta, weights, error in (grid, masses, 1e-3), (prior.sample(4000, rng), 1 / 4000, 0.03):
        below = prior.values(theta)["t"].reshape(len(theta), -1)[:, 0] < edges[:, None]
        np.testing.assert_allclose((weights * below).sum(axis=1), exact.cdf(edges), atol=error)
    middle = np.array([[-1.0], [0.5]])
    np.testing.assert_allclose(prior.coordinates(prior.values(middle)), middle)


@pytest.mark.usefixtures("quick_compile")
def test_the_latent_chart_has_the_right_jacobian(rng):
    laws = dist.LogUniform(1e-20, 1e3), dist.StudentT(2, 1, 3), dist.Beta(2, 3), dist.HalfNormal(9)
    prior = Prior(dict(zip("abcd", laws, strict=True)))
    latent, log_jacobian = prior.to_latent(theta := prior.sample(50, rng))
    np.testing.assert_allclose(prior.from_latent(latent)[0], theta, rtol=1e-6)
    slopes = (prior.from_latent(latent + 1e-5)[0] - prior.from_latent(latent - 1e-5)[0]) / 2e-5
    np.testing.assert_allclose(log_jacobian, np.log(slopes).sum(axis=1), atol=1e-5)


def test_a_substituted_site_keeps_its_value(rng):
    def model():
        numpyro.sample("t", dist.Normal(numpyro.sample("s", dist.Normal()), 1e-3))

    prior = Prior(numpyro.handlers.substitute(numpyro.handlers.scope(model, "in"), {"in/s": 7.0}))
    values = prior.values(prior.sample(5, rng))
    assert prior.width == 1 and (values["in/s"] == 7).all() and np.allclose(values["in/t"], 7, 0.01)
