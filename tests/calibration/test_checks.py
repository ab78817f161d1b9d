import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayeskme as bk
from bayeskme.calibration.checks import misspecification_p_value, novelty_p_value
from bayeskme.interop.priors import Prior

pytestmark = pytest.mark.simulation

PRIOR = {"theta": dist.Normal(np.zeros(2), 1)}


def simulator(rng, params):
    return rng.normal(params["theta"])


def fit_with(covariance, point_estimate=False):
    """A fit whose method knows the posterior mean. The right covariance is I / 2."""

    def method(study):
        if study.budget:
            study.run(study.prior.sample(study.budget, study.rng()))
        mean = study.observed / 2
        return bk.Solution(
            lambda size, rng: rng.multivariate_normal(mean, covariance, size),
            1.0,
            1.0,
            point_estimate,
        )

    return bk.calibrate(PRIOR, simulator, np.zeros(2), method=method, num_simulations=10)


@pytest.mark.parametrize("length", [6, 60])
def test_misspecification_level_and_power(length, rng):
    prior, right, wrong = Prior(PRIOR), [], []
    for _ in range(100):
        theta = rng.normal(size=(100, 2))
        x = rng.normal(3 * theta[:, :1], size=(100, length))
        study = bk.Study(prior, x[0], None, 0, 0)
        study.start_from(theta[1:], x[1:])
        right.append(misspecification_p_value(study))
        wrong.append(misspecification_p_value(study.replace(x[0] + np.linspace(-5, 5, length))))
    assert stats.kstest(right, "uniform").pvalue > 0.001
    assert np.mean(np.array(wrong) <= 0.05) > 0.9


@pytest.mark.parametrize("refit", [False, True])
def test_an_exact_posterior_passes(refit):
    check = bk.simulation_based_calibration(fit_with(np.eye(2) / 2), refit=refit)
    assert check.p_value > 0.01
    assert all(0.8 <= share <= 0.98 for share in check.coverage(0.9).values())
    assert check.widths["theta[0]"] == pytest.approx(0.5**0.5, rel=0.05)


@pytest.mark.parametrize(("variance", "verdict"), [(1 / 8, "too narrow"), (2, "too wide")])
def test_a_wrong_width_is_caught(variance, verdict):
    check = bk.simulation_based_calibration(fit_with(variance * np.eye(2)))
    assert check.p_value < 0.01 and verdict in repr(check)
    ax = check.plot()
    envelope = ax.collections[0].get_paths()[0]
    assert not envelope.contains_points(ax.lines[-1].get_xydata()[1:-1]).all()


def test_only_the_joint_region_catches_a_wrong_correlation():
    coverage = bk.simulation_based_calibration(fit_with([[0.5, 0.48], [0.48, 0.5]])).coverage()
    assert coverage["(joint)"] < 0.6 and min(coverage["theta[0]"], coverage["theta[1]"]) >= 0.8


def test_the_test_of_ranks_keeps_its_level(rng):
    rejected = [
        bk.RankCheck({"a": u, "(joint)": v}, {"a": 1.0}, np.ones(30)).p_value <= 0.1
        for u, v in rng.random((60, 2, 30))
    ]
    assert sum(rejected) <= stats.binom.ppf(0.999, 60, 0.1)


def test_a_table_holds_out_its_runs_and_must_follow_the_prior(rng):
    sizes = []

    def ignore_the_data(study):
        sizes.append(len(study.theta))
        return bk.Solution(study.prior.sample, 1.0, 1.0)

    def check(k, refit=False):
        prior, runs = {"k": dist.Bernoulli(0.3)}, bk.Runs({"k": k}, rng.normal(k))
        fit = bk.calibrate(prior, None, 0.0, runs=runs, method=ignore_the_data)
        return bk.simulation_based_calibration(fit, num_datasets=50, refit=refit)

    result = check(rng.binomial(1, 0.3, 200))
    assert sizes == [200] + [199] * 50
    assert result.p_value > 0.01 and result.widths["k"] == pytest.approx(1, abs=0.1)
    with pytest.raises(ValueError, match="not drawn from its prior"):
        check(rng.binomial(1, 0.8, 200))
    with pytest.raises(ValueError, match="`refit`"):
        check(rng.binomial(1, 0.3, 200), refit=True)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="`fit`"):
        bk.simulation_based_calibration(PRIOR)
    with pytest.raises(ValueError, match="point estimate"):
        bk.simulation_based_calibration(fit_with(np.eye(2), point_estimate=True))
    with pytest.raises(ValueError, match="`num_datasets`"):
        bk.simulation_based_calibration(fit_with(np.eye(2)), num_datasets=1)


def test_the_novelty_p_value_ranks_summed_distances_to_three_neighbours(rng):
    rows = rng.normal(size=(40, 3))
    gaps = np.sort(np.linalg.norm(rows[:, None] - rows, axis=2), axis=1)[:, 1:4].sum(axis=1)
    assert novelty_p_value(rows) == np.mean(gaps >= gaps[-1])


def test_values_that_never_occur_together_are_a_misfit(rng):
    theta = rng.normal(size=(200, 2))
    study = bk.Study(Prior(PRIOR), np.array([0.05, -0.05]), None, 0, 0)
    study.start_from(theta, theta[:, :1] + 0.005 * rng.normal(size=(200, 2)))
    assert misspecification_p_value(study) == 1 / 201


def line(rng, params, x):
    return params["theta"][0] * x


X = np.arange(8.0)
UNTRACEABLE = {
    "observed": lambda v: bk.calibrate(PRIOR, simulator, v[:2]),
    "prior": lambda v: bk.calibrate({"theta": dist.Normal(v[:2], 1)}, simulator, X[:2]),
    "noise": lambda v: bk.calibrate(PRIOR, simulator, X[:2], observation_noise=v[1]),
    "runs": lambda v: bk.Runs({"theta": v}, X),
    "given": lambda v: fit_with(np.eye(2)).given(v[:2]),
    "discrepancy": lambda v: bk.calibrate_with_discrepancy(PRIOR, line, v, X),
    "shift": lambda v: bk.calibrate_under_shift(PRIOR, line, X, X, ratios=v),
    "rows": lambda v: bk.mmd_bootstrap(simulator, v, 0.0),
    "initial": lambda v: bk.minimum_mmd(simulator, X, v),
    "kernel": lambda v: bk.minimum_mmd(simulator, X, 0.0, kernel=bk.kernels.Gaussian(v[1])),
    "centre": lambda v: bk.mmd_bootstrap(simulator, X, 0.0, concentration=1, centre=v),
    "network": lambda v: bk.moment_matching_network(v),
    "temperature": lambda v: bk.mmd_factor(simulator, X, kernel=bk.kernels.Gaussian(v[1])),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_traced_input_is_refused_with_a_remedy(name):
    with pytest.raises(TypeError, match=r"needs concrete.*(outside `jit`|`temperature`)"):
        jax.jit(UNTRACEABLE[name])(X)
