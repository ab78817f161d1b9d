import jax
import numpy as np
import pytest
from numpyro.infer import Predictive
from scipy.stats import ks_2samp, norm

from benchmarks.field import nats_lost, verdict
from models import field
from models.field import assorted, further
from models.field.reference import tempered_metropolis

pytestmark = pytest.mark.simulation

PROBLEMS = field.PROBLEMS | further.PROBLEMS | assorted.PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_likelihood_obeys_bartletts_identities_under_its_simulator(name):
    problem, rng, repeats, h = PROBLEMS[name](), np.random.default_rng(0), 300, 1e-4
    truth, steps = np.hstack([*problem.truth.values()]), h * np.eye(problem.dimension)
    points = problem.split(np.vstack([truth, truth + steps, truth - steps]))
    datasets = (problem.record(problem.simulator(rng, problem.truth)) for _ in range(repeats))
    values = np.array([problem.log_likelihood(data, **points) for data in datasets])
    up, down = np.split(values[:, 1:] - values[:, :1], 2, axis=1)
    score, curvature = (up - down) / (2 * h), (up + down) / h**2
    assert score.any()
    for centred in (score, score**2 + curvature):
        assert np.all(abs(centred.mean(0)) <= 4 * centred.std(0) / np.sqrt(repeats))


@pytest.mark.parametrize("name", ["fermenter", "gaps", "hierarchy"])
def test_normal_scores_map_to_the_prior(name):
    problem, key, size = PROBLEMS[name](), jax.random.key(0), 2000
    if callable(problem.prior):
        draws = Predictive(problem.prior, num_samples=size)(key)
    else:
        draws = {site: law.sample(key, (size,)) for site, law in problem.prior.items()}
    z = np.random.default_rng(0).standard_normal((size, problem.dimension))
    test = ks_2samp(problem.flatten(draws), problem.flatten(problem.from_normal(z)))
    assert test.pvalue.min() > 0.001 / problem.dimension


def test_reference_sampler_matches_a_conjugate_regression():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(8, 6)) * np.geomspace(0.3, 100, 6)
    y = design @ rng.normal(size=6) + rng.normal(size=8)
    draws = tempered_metropolis(lambda z: -((z @ design.T - y) ** 2).sum(1) / 2, 6).reshape(-1, 6)
    precision = np.eye(6) + design.T @ design
    white = (draws - np.linalg.solve(precision, design.T @ y)) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(white.T), np.eye(6), atol=0.08)


def test_reference_sampler_weighs_two_modes():
    def log_likelihood(z):
        return np.logaddexp(*norm.logpdf(z, [-0.5, 1.5], 0.1).T)

    left, right = norm.pdf([-0.5, 1.5], 0, np.hypot(1, 0.1))
    share = np.mean(tempered_metropolis(log_likelihood, 1) > 0.5)
    assert share == pytest.approx(right / (left + right), abs=0.03)


@pytest.mark.parametrize(
    ("shift", "scale", "expected"),
    [
        (0.3, 1.2, "accurate"),
        (0.8, 1, "honest"),
        (0, 2, "honest"),
        (2, 1, "wrong"),
        (0, 0.4, "wrong"),
    ],
)
def test_scores_of_a_shifted_and_scaled_normal(shift, scale, expected):
    reference, draws = np.random.default_rng(0).standard_normal((2, 50_000, 2))
    draws[:, 0] = shift + scale * draws[:, 0]
    divergence = np.log(scale) + (1 + shift**2) / (2 * scale**2) - 0.5
    assert verdict(reference, draws) == expected
    assert nats_lost(reference, draws) == pytest.approx(divergence, rel=0.05, abs=0.01)
