"""The default method, in parts against exact answers and as a whole against known posteriors."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayeskme as bk
from bayeskme.calibration.data.layout import Layout
from bayeskme.calibration.smc import Sampler
from bayeskme.calibration.surrogate.location import LocationScaleLikelihood
from bayeskme.calibration.surrogate.outputs import informative_columns
from bayeskme.calibration.surrogate.regression import Regressor
from bayeskme.calibration.surrogate.sharing import fit_shared
from bayeskme.calibration.surrogate.training import Training
from bayeskme.numerics.mixture import fit_mixture, spread_labels
from models.benchmark_tasks import TASKS

pytestmark = pytest.mark.simulation


def test_mixture_matches_scipy_and_finds_its_components():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(-4, 0.5, (300, 2)), rng.normal(4, 1, (700, 2))])
    mixture = fit_mixture(x, spread_labels(x, 2, rng))
    parts = [
        w * stats.multivariate_normal(m, r @ r.T).pdf(x) for w, m, r in zip(*mixture, strict=True)
    ]
    np.testing.assert_allclose(mixture.log_prob(x), np.log(sum(parts)))
    np.testing.assert_allclose(np.sort(mixture.weights), [0.3, 0.7], atol=0.01)


def test_sampler_weighs_separated_modes_and_gives_distinct_draws():
    rng = np.random.default_rng(0)

    def target(t):
        return np.logaddexp(
            *(np.log(w) + stats.norm.logpdf(t, m, 0.1).sum(1) for w, m in ((1, -2), (3, 2)))
        )

    sampler = Sampler(rng)
    draws = sampler.refresh(
        target, sampler.from_points(target, rng.normal(0, 2, (500, 2)), 2000), 4000
    )
    assert len(np.unique(draws, axis=0)) == 4000
    assert np.mean(draws[:, 0] > 0) == pytest.approx(0.75, abs=0.03)
    assert draws[draws[:, 0] > 0].std() == pytest.approx(0.1, rel=0.06)


@pytest.mark.parametrize("curve", [lambda t: t[:, 0] ** 2, lambda t: np.sin(t[:, 0] * t[:, 1])])
def test_held_out_error_matches_the_error_on_fresh_rows(curve):
    rng = np.random.default_rng(0)
    theta, fresh = rng.uniform(-2, 2, (2, 600, 3))
    y = (curve(theta) + rng.normal(0, 0.1, 600))[:, None]
    regressor = Regressor(theta, y, 150)
    fit = regressor.fit(y)
    error = np.mean((fit(fresh)[:, 0] - curve(fresh)) ** 2)
    assert error < 0.006
    assert np.mean((y - fit.held_out) ** 2) == pytest.approx(error + 0.01, rel=0.2)


def test_likelihood_learns_a_scale_and_a_correlation_that_move():
    rng = np.random.default_rng(0)
    theta, noise = rng.uniform(-1, 1, (1500, 2)), rng.standard_normal((1500, 2))
    rho = 0.9 * theta[:, 1]
    x = np.column_stack(
        [np.exp(theta[:, 0]) * noise[:, 0], rho * noise[:, 0] + np.sqrt(1 - rho**2) * noise[:, 1]]
    )
    observed, grid = np.array([1.0, 0.8]), rng.uniform(-0.8, 0.8, (50, 2))
    covariances = [
        [[np.exp(2 * a), np.exp(a) * 0.9 * b], [np.exp(a) * 0.9 * b, 1]] for a, b in grid
    ]
    exact = np.array([stats.multivariate_normal(cov=c).logpdf(observed) for c in covariances])
    runs = Training(
        theta, x, observed[None], (theta[:0], x[:0]), Layout.of({"x": observed}), True, rng
    )
    learned = LocationScaleLikelihood.fit(runs)(grid[None])[0]
    assert np.median(np.abs(learned - exact)) < 0.15


def test_outputs_that_share_a_curve_are_learned_together(rng):
    theta, fresh = rng.uniform(-2, 2, (2, 300, 2))
    curves = lambda t: np.sin(2 * t).repeat(6, axis=1)  # noqa: E731
    y = rng.normal(curves(theta))
    regress = Regressor(theta, y, 100).fit
    alone, shared = (
        np.mean((f(fresh) - curves(fresh)) ** 2) for f in (regress(y), fit_shared(regress, y))
    )
    assert shared < 0.6 * alone


def test_outputs_that_ignore_the_parameters_are_dropped_unless_they_cancel_noise(rng):
    theta, x = rng.uniform(-1, 1, (800, 2)), rng.standard_t(2, (800, 40))
    x[:, 0] = theta[:, 0] + x[:, 1]
    x[:, 2] *= theta[:, 1]
    x[:, 3] = x[:, 4] * np.sign(theta[:, 0])
    assert np.flatnonzero(informative_columns(theta, x)).tolist() == [0, 1, 2, 3, 4]


def test_linear_gaussian_posterior():
    observed = np.linspace(-0.6, 0.6, 10)
    draws = bk.calibrate(*TASKS["gaussian_linear"](), observed).sample(4000, key=0)["theta"]
    np.testing.assert_allclose(draws.mean(axis=0), observed / 2, atol=0.05)
    np.testing.assert_allclose(draws.std(axis=0), 0.05**0.5, rtol=0.12)


def test_small_counts_give_the_conjugate_posterior():
    exposure, observed = np.array([0.5, 1, 2]), np.array([0, 1, 0])
    fit = bk.calibrate(
        {"rate": dist.Gamma(2, 1)}, lambda rng, p: rng.poisson(p["rate"] * exposure), observed
    )
    assert (
        stats.kstest(fit.sample(4000, key=0)["rate"], stats.gamma(3, scale=1 / 4.5).cdf).statistic
        < 0.08
    )


def test_a_table_does_not_cut_off_a_posterior_beyond_its_runs(rng):
    a = rng.normal(0, 0.5, 200).clip(-1, 1)
    runs = bk.Runs({"a": a}, rng.normal(a, 0.5))
    draws = bk.calibrate({"a": dist.Normal(0, 2)}, None, 1.2, runs=runs).sample(2000, key=0)["a"]
    exact = stats.norm(1.2 * 16 / 17, (4 / 17) ** 0.5)
    assert np.diff(exact.cdf(np.quantile(draws, [0.05, 0.95])))[0] == pytest.approx(0.9, abs=0.07)


def test_both_moons_are_found_and_thin():
    observed = np.array([-0.3, 0.2])
    a, b = bk.calibrate(*TASKS["two_moons"](), observed).sample(4000, key=0)["theta"].T
    radius = np.hypot(observed[0] - 0.25 + abs(a + b) / 2**0.5, observed[1] - (b - a) / 2**0.5)
    assert np.mean(a + b > 0) == pytest.approx(0.5, abs=0.08)
    assert np.mean(abs(radius - 0.1) < 0.02) == pytest.approx(0.954, abs=0.04)
