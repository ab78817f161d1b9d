"""The learned likelihoods and their weighing, each against an exact answer."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from bayeskme.calibration.data.layout import Layout
from bayeskme.calibration.misfit import outputs_at_fault
from bayeskme.calibration.surrogate import check, network
from bayeskme.calibration.surrogate.contexts import Encoder
from bayeskme.calibration.surrogate.exponential import ExponentialLikelihood
from bayeskme.calibration.surrogate.matching import MatchLikelihood
from bayeskme.calibration.surrogate.training import Training
from bayeskme.calibration.surrogate.weighing import Trial, best_weights, weigh


def training(theta, x, observed, rng):
    layout = Layout.of({"x": observed})
    return Training(theta, x, observed[None], (theta[:0], x[:0]), layout, True, rng)


def normal_trial(rng, noise, *models):
    """300 runs of x ~ N(θ, noise), with likelihoods that assume each (bias, sd)."""
    theta = rng.normal(size=(300, 2))
    x = np.vstack([[0, 0], rng.normal(theta, noise)])

    def likelihood(bias, sd):
        return lambda t, rows: stats.norm.logpdf(x[rows, None], t + bias, sd).sum(axis=2)

    return Trial.among_runs([likelihood(*model) for model in models], theta, 1 + np.arange(300))


def test_an_overconfident_likelihood_is_flattened_and_a_useless_one_left_out(rng):
    contrasts = normal_trial(rng, 0.5, (0, 0.25), (0, 1e3)).contrasts
    weights = weigh([contrasts], np.array([0.0, 1.0]), np.ones(2))
    assert weights == pytest.approx([0.25, 0], abs=0.05)


def test_coverage_is_nominal_only_for_a_right_likelihood(rng):
    contrasts = normal_trial(rng, 0.5, (0, 0.5)).contrasts
    np.testing.assert_allclose(check.coverage([contrasts], np.ones(1)), 0.9, atol=0.05)
    assert check.coverage([contrasts], np.full(1, 4.0)).max() < 0.72


def test_nearer_decoys_find_the_weight_of_a_very_narrow_likelihood(rng):
    trial = normal_trial(rng, 1e-4, (0, 0.5e-4))
    assert best_weights([trial.contrasts])[0] > 0.9  # the runs are too far apart to tell
    near = trial.nearer(np.ones(1), np.ones(2, bool), rng)
    assert best_weights([near])[0] == pytest.approx(0.25, abs=0.06)


def test_the_exponential_family_has_a_binomials_skew(rng):
    theta, grid = rng.normal(2, 1, (20_000, 1)), np.linspace(0.5, 4, 8)[:, None]
    x = 1.0 * rng.binomial(10, expit(theta))
    learned = ExponentialLikelihood.fit(training(theta, x, np.array([9.0]), rng))(grid[None])[0]
    assert np.ptp(learned - stats.binom.logpmf(9, 10, expit(grid[:, 0]))) < 0.25


def test_matching_is_exact_where_runs_equal_the_observation(rng):
    theta, grid = rng.uniform(0, 2, (3000, 1)), np.linspace(0.2, 1.8, 5)[:, None]
    x = rng.poisson(theta) * rng.normal(size=(3000, 3))
    fit = MatchLikelihood.fit(training(theta, x, np.zeros(3), rng))
    assert fit.exact
    np.testing.assert_allclose(fit(grid[None])[0], -grid[:, 0], atol=0.2)


def test_the_step_models_masses_sum_to_one_and_survive_new_inputs(rng):
    observed = np.array([0.0, 2, 1, 0, 3])
    table, runs = Layout.of({"x": observed}).largest, rng.binomial(3, 0.5, (50, 5))
    endings = np.tile(observed, (4, 1))
    endings[:, -1] = np.arange(4)
    steps = Encoder(table, runs, observed)(endings)
    steps = steps._replace(width=steps.width * (np.arange(5) == 4))  # the last value alone
    weights = network.initial_weights(2, steps.context.shape[-1], (5, 1), 1, rng)
    weights["theta"][2] += 0.02 * rng.normal(size=weights["theta"][2].shape).astype(np.float32)
    theta, shift, matrix = np.float32(rng.normal(size=(3, 1, 2))) / 2
    theta, matrix = np.tile(theta, (4, 1)), np.diag(matrix[0])
    logs = network.values_and_scores(weights, shift + theta @ matrix, steps)[0]
    assert np.exp(logs).sum() == pytest.approx(1, abs=1e-4)
    moved = network.with_new_inputs(weights, shift[0], matrix)
    np.testing.assert_allclose(network.values_and_scores(moved, theta, steps)[0], logs, atol=1e-4)


def test_the_outputs_at_fault_are_named_and_the_test_keeps_its_level(rng):
    layout = Layout.of({"prey": np.zeros(100), "wolves": np.zeros(100)})
    runs = rng.normal(size=(300, 200))
    p_values = [outputs_at_fault(runs[:100], row, layout)[0] for row in runs[100:]]
    assert np.mean(np.array(p_values) <= 0.05) <= 0.09
    observed = rng.normal(size=(100, 2))
    observed[3:, 1] = 0.7 * (observed[3:, 1] + observed[:-3, 1])
    p_value, words = outputs_at_fault(runs, observed.ravel(), layout)
    assert p_value < 0.01 and words[0] == "the dependence at lag 3 in wolves is too high"
