import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayeskme as bk
from bayeskme.calibration.data import summaries as learned
from bayeskme.calibration.data.layout import Layout
from models.long_outputs import MODELS, PRIOR

pytestmark = pytest.mark.simulation


def learn_summaries(theta, x, observed):
    rows = np.vstack([x.reshape(len(x), -1), observed.ravel()])
    found = learned.learn_summaries(theta, rows, Layout.of({"x": observed}))
    values = np.column_stack([found.values, found.misfit])
    return values[:-1], values[-1]


def runs(name, rng, size, length):
    theta = rng.uniform(-0.9, 0.9, (size, 2))
    return theta, np.array([MODELS[name].output(rng.normal(size=length), *row) for row in theta])


def linear_error(theta, summaries):
    design = np.column_stack([np.ones(len(theta)), summaries])
    return (theta - design @ np.linalg.lstsq(design, theta, rcond=None)[0]).std(axis=0)


@pytest.mark.parametrize("name", MODELS)
def test_long_outputs_give_nearly_the_exact_posterior(name, rng):
    model = MODELS[name]
    observed = model.output(rng.normal(size=200), 0.4, -0.3)
    fit = bk.calibrate(PRIOR, model.simulator(200), observed, num_simulations=600)
    draws = np.column_stack([*fit.sample(1000, key=0).values()])
    mean, sd = model.posterior_moments(observed)
    assert np.all(abs(draws.mean(axis=0) - mean) < sd)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.3)
    assert fit.fits


def test_noise_with_more_outputs_than_runs_says_nothing(rng):
    theta, x = rng.normal(size=(100, 3)), rng.normal(size=(101, 3000))
    assert np.all(linear_error(theta, learn_summaries(theta, x[1:], x[0])[0]) > 0.9 * theta.std(0))


def test_parameters_seen_only_through_their_sum_are_not_told_apart(rng):
    theta = rng.normal(size=(300, 2))
    x = rng.normal(theta.sum(axis=1, keepdims=True), size=(300, 100))
    summaries = learn_summaries(theta[1:], x[1:], x[0])[0]
    np.testing.assert_allclose(linear_error(theta[1:], summaries), 0.5**0.5, rtol=0.15)


def test_the_correlation_of_two_channels_is_found(rng):
    rho = rng.uniform(-0.8, 0.8, (400, 1))
    first, noise = rng.normal(size=(2, 400, 200))
    x = np.stack([first, 50 + 10 * (rho * first + np.sqrt(1 - rho**2) * noise)], -1)
    assert linear_error(rho[1:], learn_summaries(rho[1:], x[1:], x[0])[0]) < 200**-0.5


def test_a_misfit_that_no_parameter_affects_stays_visible(rng):
    theta, x = runs("normal sample", rng, 300, 400)
    summaries, observed = learn_summaries(theta, x, rng.exponential(size=400) - 1)
    assert observed[-1] > summaries[:, -1].max()


@pytest.mark.parametrize("kind", ["constant", "deterministic", "sparse", "cauchy"])
def test_awkward_outputs_give_finite_summaries(kind, rng):
    theta = rng.uniform(size=(61, 2))
    x = {
        "constant": np.ones((61, 50)),
        "deterministic": np.exp(-theta[:, :1] * np.arange(50)),
        "sparse": rng.poisson(0.03 * theta[:, :1], (61, 50)).astype(float),
        "cauchy": theta[:, :1] + rng.standard_cauchy((61, 50)),
    }[kind]
    summaries, observed = learn_summaries(theta[1:], x[1:], x[0])
    assert np.isfinite(summaries).all() and np.isfinite(observed).all()


@given(st.integers(-8, 8), st.integers(-8, 8))
def test_units_do_not_matter(output_power, parameter_power):
    theta, x = runs("AR(1) series", np.random.default_rng(0), 80, 60)
    expected = learn_summaries(theta[1:], x[1:], x[0])[1]
    theta, x = theta * 10.0**parameter_power, x * 10.0**output_power
    np.testing.assert_allclose(learn_summaries(theta[1:], x[1:], x[0])[1], expected, atol=1e-5)
