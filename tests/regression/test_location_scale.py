from functools import partial

import numpy as np
import pytest
from scipy import stats

from bayeskme.numerics.inputs import Schema
from bayeskme.regression.location_scale import (
    LocationScale,
    fit_log_variance,
    log_squares,
    smoother_fit,
)
from bayeskme.regression.shapes import fit_shape
from bayeskme.regression.tuning import Problem, tuned_smoother

QUERIES = np.array([[-1.5], [0.0], [1.5]])
MEANS, SCALES = np.sin(2 * QUERIES), 0.3 * np.exp(0.7 * QUERIES)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (1500, 1))
    y = np.sin(2 * x) + 0.3 * np.exp(0.7 * x) * rng.normal(size=x.shape)

    def tuned(targets):
        return partial(
            smoother_fit, tuned_smoother(Problem.of(x, Schema.numeric(1), targets), None, None)
        )

    fit = LocationScale.fit(y, tuned(y)(y), lambda s: fit_log_variance(tuned(log_squares(s)), s))
    return fit._replace(shape=fit_shape(fit.residuals, 4, rng))


def test_it_finds_the_mean_and_the_scale(model):
    means, scales = model.at(QUERIES)
    assert np.abs((means - MEANS) / SCALES).max() < 0.25
    np.testing.assert_allclose(scales, SCALES, rtol=0.15)


def test_its_density_is_normalised_and_near_the_truth(model):
    grid = np.linspace(-8, 8, 3201)[:, None]
    density = np.exp(model.log_density(grid, QUERIES))
    np.testing.assert_allclose(density.sum(axis=0) * 0.005, 1, atol=1e-3)
    assert (
        np.abs(density - stats.norm.pdf(grid, MEANS.T, SCALES.T)).sum(axis=0) * 0.005
    ).max() < 0.2


def test_its_draws_and_atoms_follow_that_density(model):
    means, scales = model.at(QUERIES)
    for points in (model.sample(QUERIES, 4000, np.random.default_rng(1)), model.atoms(QUERIES)):
        assert np.abs((points.mean(axis=0) - means) / scales).max() < 0.06
        np.testing.assert_allclose(points.std(axis=0), scales, rtol=0.06)
