"""The sampler alone: exact likelihoods, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import spatial, stats

from bayeskme.calibration.rounds import sampler_for
from bayeskme.interop.priors import Prior

pytestmark = pytest.mark.simulation

PARTICLES, DRAWS = 2048, 3000
KS = 0.065  # the 99.9% point for 900 independent draws


def posterior(model, log_likelihood, rng):
    """Draws made as `calibrate` makes them, from a mixture over 1,000 of the prior's."""
    prior = Prior(model)

    def target(theta):
        with np.errstate(all="ignore"):
            logs = prior.log_prob(theta) + log_likelihood(prior.values(theta))
        return np.where(np.isfinite(logs), logs, -np.inf)

    particles = sampler_for(prior, rng).from_points(target, prior.sample(1000, rng), PARTICLES)
    draws = sampler_for(prior, rng).refresh(target, particles, DRAWS)
    assert len(np.unique(draws, axis=0)) == DRAWS
    return prior.values(draws)


def distance(draws, cdf):
    return stats.kstest(draws, cdf).statistic


def on_grid(grid, log_density):
    masses = np.cumsum(np.exp(log_density - log_density.max()))
    return lambda x: np.interp(x, grid, masses / masses[-1])


def schools():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    numpyro.sample("effect", dist.Normal(mu, tau).expand([8]))


@pytest.mark.parametrize("noise", [1, 0.02])
def test_eight_schools(noise, rng):
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sd = noise * np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    draws = posterior(schools, lambda v: -(((v["effect"] - y) / sd) ** 2).sum(axis=1) / 2, rng)
    grid = np.linspace(-9, 6, 1000)
    covariances = 25 + np.eye(8) * (np.exp(2 * grid)[:, None, None] + sd**2)
    logs = -(np.linalg.slogdet(covariances)[1] + np.linalg.inv(covariances) @ y @ y) / 2
    exact = on_grid(grid, logs + stats.halfcauchy(0, 5).logpdf(np.exp(grid)) + grid)
    assert distance(np.log(draws["tau"]), exact) < KS


def funnel():
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]))


@pytest.mark.parametrize(("noise", "spread"), [(30, 0), (1, 1), (0.01, 1), (0.01, 0)])
def test_neals_funnel(noise, spread, rng):
    y = np.hypot(noise, spread) * np.linspace(-1.5, 1.5, 9)
    draws = posterior(funnel, lambda v: -(((v["x"] - y) / noise) ** 2).sum(axis=1) / 2, rng)
    grid = np.linspace(-25, 15, 4000)
    logs = stats.norm(0, np.sqrt(np.exp(grid) + noise**2)[:, None]).logpdf(y).sum(axis=1)
    assert distance(draws["v"], on_grid(grid, logs - grid**2 / 18)) < KS


@pytest.mark.parametrize("width", [2, 5, 20])
def test_unequal_separated_modes(width, rng):
    """Their masses differ sixfold and their volumes fivefold."""
    shares, scales = np.array([0.6, 0.3, 0.1]), 0.3 * np.array([1, 0.2, 0.5]) ** (1 / width)
    centres = np.array([np.full(width, 2.0), np.full(width, -2.0), np.resize([2.0, -2], width)])

    def joint(x):
        squares = ((x[:, None] - centres) ** 2).sum(axis=2)
        return np.log(shares) - width * np.log(scales) - squares / (2 * scales**2)

    box = {"x": dist.Uniform(-5, 5).expand([width])}
    x = posterior(box, lambda v: np.logaddexp.reduce(joint(v["x"]), axis=1), rng)["x"]
    modes = joint(x).argmax(axis=1)
    np.testing.assert_allclose(np.bincount(modes, minlength=3) / DRAWS, shares, atol=0.05)
    assert ((x - centres[modes]) / scales[modes, None]).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("informed", "noise"), [(0, 1), (3, 0.05), (100, 0.4)])
def test_a_hundred_uniforms(informed, noise, rng):
    centres = np.linspace(0, 1, informed)
    sd = np.append(np.full(informed, noise), np.full(100 - informed, 1e3))
    centres = np.append(centres, np.full(100 - informed, 0.5))
    box = {"x": dist.Uniform(0, 1).expand([100])}
    x = posterior(box, lambda v: -(((v["x"] - centres) / sd) ** 2).sum(axis=1) / 2, rng)["x"]
    ranks = stats.truncnorm(-centres / sd, (1 - centres) / sd, centres, sd).cdf(x)
    assert stats.kstest(ranks, "uniform").statistic.max() < 1.2 * KS  # the worst of a hundred
    assert ranks.std() == pytest.approx(12**-0.5, rel=0.02)


@pytest.mark.parametrize("thickness", [0.02, 0.001])
def test_a_thin_curved_ridge(thickness, rng):
    def gap(v):
        return (v["b"] - v["a"] ** 2) / thickness

    draws = posterior(
        {"a": dist.Normal(), "b": dist.Normal(0, 3)}, lambda v: -(gap(v) ** 2) / 2, rng
    )
    grid = np.linspace(-5, 5, 4000)
    assert distance(draws["a"], on_grid(grid, -(grid**2) / 2 - grid**4 / 18)) < KS
    assert distance(gap(draws), "norm") < KS


def test_discrete_and_simplex_sites(rng):
    counts, chances = np.array([30, 4, 0, 1]), np.array([0.02, 0.9, 0.0001, 0.08])
    sites = {
        "shares": dist.Dirichlet(np.full(4, 0.5)),
        "total": dist.Poisson(20.0),
        "kind": dist.Categorical(np.full(4, 0.25)),
        "on": dist.Bernoulli(0.1).expand([3]),
    }

    def log_likelihood(v):
        logs = np.log(v["shares"]) @ counts + stats.binom(v["total"], 0.8).logpmf(9)
        return logs + np.log(chances.take(v["kind"], mode="clip")) + v["on"] @ np.log([1, 9, 81])

    draws = posterior(sites, log_likelihood, rng)
    for share, count in zip(draws["shares"].T, counts + 0.5, strict=True):
        assert distance(share, stats.beta(count, 37 - count).cdf) < KS
    unseen = np.arange(12)
    found = np.mean(draws["total"][:, None] - 9 <= unseen, axis=0)
    np.testing.assert_allclose(found, stats.poisson(4).cdf(unseen), atol=KS)
    np.testing.assert_allclose(np.bincount(draws["kind"]) / DRAWS, chances, atol=0.03)
    np.testing.assert_allclose(draws["on"].mean(axis=0), [0.1, 0.5, 0.9], atol=0.05)


def test_heavy_tails(rng):
    sites = {"free": dist.Cauchy().expand([4]), "seen": dist.Normal(0, 1e3), "s": dist.HalfCauchy()}
    draws = posterior(sites, lambda v: -np.log1p(v["seen"] ** 2), rng)
    assert distance(draws["free"].ravel(), "cauchy") < KS and distance(draws["seen"], "cauchy") < KS
    assert distance(draws["s"], "halfcauchy") < KS
    assert np.mean(np.abs(draws["free"]) > 63.66) == pytest.approx(0.01, rel=0.4)
    assert np.mean(np.abs(draws["seen"]) > 12.7) == pytest.approx(0.05, rel=0.4)


def test_refreshed_draws_forget_the_few_particles_that_they_start_from(rng):
    prior = Prior({"x": dist.Gamma(2.0).expand([6])})
    starts, exact = np.log(rng.gamma(2, size=(100, 6))), np.log(rng.gamma(2, size=(DRAWS, 6)))
    draws = sampler_for(prior, rng).refresh(prior.log_prob, starts, DRAWS)
    assert len(np.unique(draws, axis=0)) == DRAWS
    gaps = [spatial.KDTree(starts).query(rows)[0] for rows in (draws, exact)]
    assert stats.ks_2samp(*gaps).statistic < KS
    assert stats.kstest(np.exp(draws), stats.gamma(2).cdf).statistic.max() < KS
