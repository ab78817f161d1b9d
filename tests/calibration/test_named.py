import numpy as np
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme.calibration.methods import NAMED
from bayeskme.calibration.named.draws import smoothed
from bayeskme.calibration.named.k2_abc import _distances
from bayeskme.calibration.study import Study
from bayeskme.interop.priors import Prior

pytestmark = pytest.mark.simulation

PRIOR = Prior({"mu": dist.Normal(0.0, 1.0)})
MIXED = Prior(
    {"p": dist.Dirichlet(np.ones(3)), "u": dist.Uniform(0.0, 1.0), "k": dist.Bernoulli(0.3)}
)
CATEGORY = Prior({"k": dist.Categorical(np.ones(3) / 3), "m": dist.Normal(np.zeros(3))})
ROWS = np.random.default_rng(1).normal(0, 1.5, 25)
ROWS += 0.8 - ROWS.mean()
MEAN, SD = 0.8 / 1.09, 0.3 / 1.09**0.5  # the posterior, when 0.8 is seen with noise of 0.3


def solve(method, observed, *, unit=1.0, fails_above=np.inf, table=None):
    rng, observed = np.random.default_rng(0), np.atleast_1d(observed)

    def simulate(theta):
        outputs = theta + 0.3 * len(observed) ** 0.5 * rng.normal(size=(len(theta), len(observed)))
        return np.where(theta > fails_above, np.nan, unit * outputs)

    study = Study(PRIOR, unit * observed, simulate, 400, 0)
    if table is not None:
        study.run(table)
    solution = (NAMED[method] if isinstance(method, str) else method)(study)
    assert study.budget == 0
    return solution, solution.draw(2000, rng)[:, 0]


def data(name):
    return ROWS if name == "k2_abc" else 0.8


@pytest.mark.parametrize("name", NAMED)
def test_matches_the_closed_form_in_any_unit(name):
    solution, draws = solve(name, data(name))
    assert len(np.unique(draws)) == len(draws)
    assert 5 < solution.effective_sample_size < 400 and solution.fit_p_value > 0.05
    assert solution.point_estimate == (name == "recursive_abc")
    assert draws.mean() == pytest.approx(0.8 if solution.point_estimate else MEAN, abs=SD / 2)
    if not solution.point_estimate:
        assert 0.75 < draws.std() / SD < (1.6 if name == "k2_abc" else 1.3)
    np.testing.assert_allclose(solve(name, data(name), unit=2.0**20)[1], draws, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMED if name != "recursive_abc"])  # it walks
def test_an_impossible_observation_gives_no_confident_answer(name):
    solution, draws = solve(name, data(name) + 1e3)
    assert solution.fit_p_value < 0.005 and solution.effective_sample_size == 0
    assert draws.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", NAMED)
def test_no_mass_where_runs_fail(name):
    assert np.mean(solve(name, data(name), fails_above=0.7)[1] > 0.75) < 0.01


def test_bayes_rule_undoes_a_proposal_or_a_table_and_kernel_abc_refuses_one():
    table = np.random.default_rng(2).normal(1.5, 1.5, (400, 1))
    proposed = bk.methods.KernelBayes(proposal={"mu": dist.Normal(1.5, 1.5)})
    for _, draws in (solve(proposed, 2.0), solve("kernel_bayes", 2.0, table=table)):
        # Under the proposal itself the mean would be 1.98.
        assert draws.mean() == pytest.approx(2 / 1.09, abs=0.1)
    with pytest.raises(ValueError, match="kernel_bayes"):
        solve("kernel_abc", 2.0, table=table)
    with pytest.raises(ValueError, match="do not cover"):
        solve("kernel_bayes", 2.0, table=table / 10 + 3)


@pytest.mark.parametrize("name", ["kernel_abc", "kelfi"])
def test_categories_in_no_order_get_their_probabilities(name, rng):
    means, observed = np.array([0, 2, 1]), np.array([1.9, 0.3, -0.5, 0.2])

    def simulate(theta):
        centres = np.column_stack([means[theta[:, 0].round().astype(int)], theta[:, 1:]])
        return rng.normal(centres, 0.4)

    draws = NAMED[name](Study(CATEGORY, observed, simulate, 300, 0)).draw(2000, rng)
    exact = np.exp(-(((observed[0] - means) / 0.4) ** 2) / 2)
    shares = np.bincount(CATEGORY.values(draws)["k"], minlength=3) / 2000
    np.testing.assert_allclose(shares, exact / exact.sum(), atol=0.1)


def test_k2_distances_are_mmds(rng):
    sets, kernel = rng.normal(size=(4, 9, 2)), bk.kernels.Gaussian(1.3)
    exact = np.array([bk.mmd_squared(rows, sets[0], kernel=kernel) for rows in sets])
    assert np.ptp(_distances(kernel, sets, sets[0]) - exact) < 1e-12


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="`proposal` must have the sites"):
        solve(bk.methods.KernelBayes(proposal={"nu": dist.Normal(0.0, 1.0)}), 0.8)
    with pytest.raises(ValueError, match="independent rows"):
        solve("k2_abc", 0.8)
    with pytest.raises(ValueError, match="num_rounds"):
        bk.methods.RecursiveABC(num_rounds=0)


def test_draws_from_weights_are_distinct_supported_and_keep_the_moments():
    rng = np.random.default_rng(0)
    study = Study(MIXED, np.zeros(1), lambda theta: theta[:, :1], 1000, 0)
    study.run(MIXED.sample(1000, rng))
    points = MIXED.rounded(study.theta)
    weights = MIXED.values(points)["u"] ** 2  # so u is Beta(3, 1)
    draws = smoothed(study, points, weights, rng)(4000, rng)
    values = MIXED.values(draws)
    assert len(np.unique(draws, axis=0)) == 4000 and np.isfinite(MIXED.log_prob(draws)).all()
    assert values["u"].mean() == pytest.approx(0.75, abs=0.04)
    assert values["u"].std() == pytest.approx((3 / 80) ** 0.5, rel=0.1)
    assert values["k"].mean() == pytest.approx(0.3, abs=0.06)
