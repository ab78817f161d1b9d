import numpy as np
import pytest

from bayeskme.calibration.failures import known_to_run, success_log_prob

REGIONS = {
    "wall": lambda t: t[:, 0] > 0.3,
    "slant": lambda t: t[:, 0] + t[:, 1] > 0.2,
    "hole": lambda t: (t[:, :2] ** 2).sum(axis=1) < 0.3,
    "band": lambda t: np.abs(t[:, 0]) < 0.2,
}


@pytest.mark.parametrize("region", REGIONS)
def test_regions_that_always_fail_are_ruled_out(region, rng):
    theta, rows = rng.uniform(-1, 1, (1000, 3)), rng.uniform(-1, 1, (20_000, 3))
    fails = REGIONS[region]
    allowed = known_to_run(theta, fails(theta))(rows)
    assert allowed[fails(rows)].mean() < 0.005 and allowed[~fails(rows)].mean() > 0.9
    assert np.mean(np.isinf(success_log_prob(theta, fails(theta))(rows)) == fails(rows)) > 0.97


def test_a_wavy_boundary_does_not_leak(rng):
    theta, rows = rng.normal(0, 0.15, (1000, 2)), rng.normal(0, 0.13, (20_000, 2))

    def fails(t):
        return t[:, 1] > 0.15 * np.sin(9 * t[:, 0])

    allowed = known_to_run(theta, fails(theta))(rows)
    assert fails(rows[allowed]).mean() < 5e-4 and allowed[~fails(rows)].mean() > 0.9


def test_random_failures_do_not_blur_a_boundary(rng):
    theta, rows = rng.uniform(-1, 1, (1000, 3)), rng.uniform(-1, 1, (20_000, 3))
    fails = REGIONS["slant"]
    allowed = known_to_run(theta, fails(theta) | (rng.random(1000) < 0.2))(rows)
    assert allowed[fails(rows)].mean() < 0.005 and allowed[~fails(rows)].mean() > 0.9


def test_random_failures_give_a_constant_and_graded_ones_their_rate(rng):
    theta, chance = rng.uniform(-1, 1, (1000, 3)), rng.random(1000)
    assert not success_log_prob(theta, chance < 0)(theta).any()
    assert np.ptp(success_log_prob(theta, chance < 0.3)(theta)) == 0
    rate = 1 / (1 + np.exp(-2 * theta[:, 0]))
    assert np.abs(np.exp(success_log_prob(theta, chance > rate)(theta)) - rate).mean() < 0.04
