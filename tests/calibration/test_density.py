import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import bayeskme as bk
from bayeskme.calibration.questions.density import bridge
from bayeskme.calibration.questions.mode import climb

pytestmark = pytest.mark.simulation

PRIOR = {"p": dist.Beta(2.0, 2.0), "rate": dist.Gamma(2.0, 0.5), "k": dist.Bernoulli(0.3)}
OBSERVED = {"heads": 12, "count": 9, "reading": 0.8}
SHARE, RATE = stats.beta(14, 30), stats.gamma(11, scale=1 / 2.5)
CHANCE = special.expit(special.logit(0.3) + (0.8**2 - 0.2**2) / (2 * 0.5**2))


def simulator(rng, params):
    return {
        "heads": rng.binomial(40, params["p"]),
        "count": rng.poisson(2 * params["rate"]),
        "reading": rng.normal(params["k"], 0.5),
    }


def exact_draws(size, rng):
    k = rng.binomial(1, CHANCE, size)
    return {"p": SHARE.rvs(size, rng), "rate": RATE.rvs(size, rng), "k": k}


def exact_log_prob(at):
    return SHARE.logpdf(at["p"]) + RATE.logpdf(at["rate"]) + stats.bernoulli.logpmf(at["k"], CHANCE)


def from_draws(prior, draws, **fields):
    """A calibration by a method that has nothing but these draws."""

    def method(study):
        study.run(study.prior.sample(study.budget, study.rng()))
        space = study.prior

        def draw(size, rng):
            return space.jittered(space.coordinates(draws(size, rng)), rng)

        return bk.Solution(draw, 20.0, 1.0, **fields)

    return bk.calibrate(prior, lambda rng, _: rng.normal(), 0.0, method=method, num_simulations=20)


@pytest.fixture(scope="module")
def default():
    return bk.calibrate(PRIOR, simulator, OBSERVED, progress=False)


@pytest.fixture(scope="module")
def drawn():
    return from_draws(PRIOR, exact_draws)


@pytest.fixture(params=["default", "drawn"])
def fit(request):
    return request.getfixturevalue(request.param)


def test_density_and_mode_match_closed_forms_for_bounded_positive_and_discrete_sites(fit, rng):
    at = exact_draws(1000, rng)
    errors = fit.log_prob(at) - exact_log_prob(at)
    assert abs(errors.mean()) < 0.1 and errors.std() < 0.35
    # The mode of the rate's logarithm would be 0.3 standard deviations higher.
    assert fit.mode["rate"] == pytest.approx(10 / 2.5, abs=0.25 * RATE.std())
    assert fit.mode["p"] == pytest.approx(13 / 42, abs=0.25 * SHARE.std())
    assert fit.mode["k"] == 1
    assert fit.log_prob(fit.mode) >= fit.log_prob(at).max()


def test_density_sums_to_one_and_is_that_of_the_draws(fit):
    p, rate = np.linspace(0.005, 0.995, 100), np.linspace(0.1, 15.9, 80)
    logs = fit.log_prob({"p": p[:, None, None], "rate": rate[:, None], "k": np.arange(2)})
    masses, draws = np.exp(logs) * 0.01 * 0.2, fit.sample(4000, key=1)
    assert masses.sum() == pytest.approx(1, abs=0.02)
    assert masses[..., 1].sum() == pytest.approx(draws["k"].mean(), abs=0.04)
    assert masses.sum(axis=(0, 2)) @ rate == pytest.approx(draws["rate"].mean(), rel=0.03)


@pytest.mark.parametrize(
    "change", [{"p": 1.2}, {"rate": -1}, {"rate": np.inf}, {"k": 2}, {"k": 0.5}]
)
def test_density_is_zero_outside_the_support(fit, change):
    assert fit.log_prob({"p": 0.3, "rate": 4, "k": 1} | change) == -np.inf


def test_values_may_be_a_frame_and_bad_ones_are_refused(drawn):
    at = drawn.sample(3, key=0)
    np.testing.assert_array_equal(drawn.log_prob(pd.DataFrame(at)), drawn.log_prob(at))
    with pytest.raises(TypeError, match="dict or frame"):
        drawn.log_prob([0.3, 4, 1])
    for bad, message in [
        ({"z": 1}, "sites are"),
        ({"p": np.nan}, "missing"),
        ({"k": [0, 1]}, "broad"),
    ]:
        with pytest.raises(ValueError, match=message):
            drawn.log_prob(at | bad)


def test_a_simplex_a_dependent_site_and_a_fixed_one(rng):
    def prior():
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        numpyro.sample("u", dist.Uniform(0, 1 + shares[0]))
        numpyro.sample("c", dist.Delta(2.0))

    def draws(size, rng):
        shares = rng.dirichlet([9, 5, 3], size)
        return {"shares": shares, "u": rng.beta(8, 12, size), "c": np.full(size, 2.0)}

    fit, at = from_draws(prior, draws), draws(500, rng)
    exact = stats.dirichlet.logpdf(at["shares"].T, [9, 5, 3]) + stats.beta.logpdf(at["u"], 8, 12)
    errors = fit.log_prob({"shares": at["shares"], "u": at["u"]}) - exact
    assert abs(errors.mean()) < 0.05 and np.abs(errors).mean() < 0.2
    np.testing.assert_allclose(fit.mode["shares"], np.array([8, 4, 2]) / 14, atol=0.04)
    assert fit.log_prob({"shares": [0.5, 0.3, 0.3], "u": 0.4}) == -np.inf
    with pytest.raises(ValueError, match="own shape"):
        fit.log_prob({"shares": [0.5, 0.5], "u": 0.4})
    assert len(fit.learned().combinations) == 3


def test_counts_alone_have_their_frequencies():
    fit = from_draws({"n": dist.Poisson(5.0)}, lambda size, rng: {"n": rng.poisson(2.5, size)})
    found = np.exp(fit.log_prob({"n": np.arange(12)}))
    np.testing.assert_allclose(found, stats.poisson.pmf(np.arange(12), 2.5), atol=0.02)
    assert fit.mode["n"] == 2


def test_another_observation_has_a_density_of_its_own(default):
    assert default.mode["rate"] < default.given(OBSERVED | {"count": 15}).mode["rate"] - 1


def test_a_point_estimate_has_no_density():
    with pytest.raises(ValueError, match="point estimate"):
        _ = from_draws(PRIOR, exact_draws, point_estimate=True).mode


def test_bridge_finds_a_known_constant(rng):
    def log_weights(x):
        return 7 + stats.norm.logpdf(x, 1) - stats.norm.logpdf(x, 0, 1.5)

    found = bridge(log_weights(rng.normal(1, 1, 4000)), log_weights(rng.normal(0, 1.5, 4000)))
    assert found == pytest.approx(7, abs=0.04)


def test_climb_finds_the_top_of_a_thin_ridge_in_many_dimensions(rng):
    root = rng.standard_normal((20, 20)) * np.geomspace(1e-3, 1, 20)
    draws = rng.standard_normal((2000, 20)) @ root.T

    def target(x):
        return -(np.linalg.solve(root, x.T) ** 2).sum(axis=0) / 2

    assert target(draws).max() < -1 and target(climb(target, draws, np.zeros(20, bool))) > -1e-3
