from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayeskme as bk
from bayeskme.calibration.inputs.discrepancy import LOG_ODDS, RATIOS

LINE = {"a": dist.Normal(0.0, 3.0), "b": dist.Normal(0.0, 3.0)}
RNG = np.random.default_rng(0)
X = RNG.normal(0.5, 0.5, 200)
Y = X**3 - X + RNG.normal(0, 0.1, 200)
SHIFT = np.exp(((X - 0.5) / 0.5) ** 2 / 2 - (X / 0.3) ** 2 / 2)


def line(rng, params, x):
    return params["a"] + params["b"] * x


def decay(rng, params, x):
    return np.exp(-params["rate"] * x)


def test_shift_matches_weighted_least_squares_and_its_sandwich_error():
    design = np.column_stack([np.ones(200), X])
    hat = np.linalg.solve(design.T * SHIFT @ design, design.T * SHIFT)
    errors = np.sqrt(hat**2 @ (Y - design @ hat @ Y) ** 2)
    fit = bk.calibrate_under_shift(LINE, line, X, Y, ratios=SHIFT, num_simulations=100)
    draws = np.column_stack(list(fit.sample(2000, key=0).values()))
    assert np.all(abs(draws.mean(axis=0) - hat @ Y) < 0.15 * errors)
    np.testing.assert_allclose(draws.std(axis=0), errors, rtol=0.15)
    assert fit.predict([0.0]).mean == pytest.approx((hat @ Y)[0], abs=0.3 * errors[0])
    lower, upper = fit.predict(X, noise=True).interval(0.9)
    assert np.average((lower < Y) & (upper > Y), weights=SHIFT) == pytest.approx(0.9, abs=0.05)


def test_shift_estimates_ratios_from_a_frame_in_odd_units():
    x, target = (pd.DataFrame({"g": 1e3 * v}) for v in (X, RNG.normal(0, 0.3, 500)))
    fit = bk.calibrate_under_shift(
        LINE, lambda r, p, x: line(r, p, x["g"] / 1e3), x, Y, target=target, num_simulations=60
    )
    # The target's best slope is 3 (0.3²) - 1. Ignoring the shift gives 0.5.
    assert fit.sample(500, key=0)["b"].mean() == pytest.approx(-0.73, abs=0.15)
    assert fit.predict(target[:5]).plot().get_xlabel() == "g"


@pytest.mark.parametrize("flaw", ["copies", "wild x", "wild y"])
def test_copies_and_a_wild_value_change_nothing(flaw):
    def draws(x, y):
        fit = bk.calibrate_with_discrepancy(LINE, line, x, y, num_simulations=40)
        assert fit.reliable and fit.given(y).study.observed.shape == (30,)
        return fit.sample(20, key=0)["b"]

    x, y = X[:30], Y[:30]
    if flaw == "copies":
        found = draws(x.repeat(2), y.repeat(2))
    else:
        with pytest.warns(match="Row 30 of `x` and `y` is left out"):
            found = draws(*np.c_[[x, y], [1e4, 0] if flaw == "wild x" else [0, 1e4]])
    np.testing.assert_allclose(found, draws(x, y), atol=1e-6)


def test_groups_give_the_error_of_their_means(rng):
    groups, effects = np.arange(200) // 10, rng.normal(size=20)
    x, y = rng.normal(size=200), effects[groups] + rng.normal(0, 0.3, 200)
    options = {"groups": groups, "num_simulations": 60}
    shifted = bk.calibrate_under_shift(LINE, line, x, y, ratios=np.ones(200), **options)
    error = effects.std(ddof=1) / 20**0.5  # three times that of 200 independent rows
    assert 0.9 < shifted.sample(1000, key=0)["a"].std() / error < 1.3
    predicted = bk.calibrate_with_discrepancy(LINE, line, x, y, **options).predict([0.0])
    assert 0.8 < predicted.draws.std() / error < 1.5


def test_an_outcome_that_hardly_varies_is_not_reliable():
    fit = bk.calibrate_under_shift(LINE, line, X, np.eye(200)[0], ratios=SHIFT, num_simulations=40)
    assert not fit.reliable and "Only 1 value" in str(fit) and not fit.predict([0.0]).reliable


def test_rows_with_other_labels_are_refused():
    with pytest.raises(ValueError, match="y.loc"):
        bk.calibrate_with_discrepancy(LINE, line, pd.Series(X), pd.Series(Y).sort_values())


def test_discrepancy_matches_quadrature_over_the_exact_simulator():
    x, z, kernel = np.linspace(0, 3, 15), np.array([1.1, 3.4]), bk.kernels.Gaussian(0.8)
    y = np.exp(-1.2 * x) + 0.1 * np.sin(2 * x) + np.random.default_rng(1).normal(0, 0.02, 15)
    rates, cells = np.linspace(0.2, 4, 300), []
    residuals = y - np.exp(-rates[:, None] * x)
    for ratio, log_odds in zip(RATIOS, LOG_ODDS, strict=True):
        covariance, cross = ratio * kernel.gram(x) + np.eye(15), ratio * kernel.gram(z, x)
        solved = np.linalg.solve(covariance, residuals.T).T
        squares = (solved * residuals).sum(axis=1)
        mass = np.exp(log_odds - np.linalg.slogdet(covariance)[1] / 2) * squares**-7.5
        mean = np.exp(-rates[:, None] * z) + solved @ cross.T
        spread = ratio - np.diag(cross @ np.linalg.solve(covariance, cross.T))
        cells.append(np.column_stack([mass, rates, mean, mean**2 + np.outer(squares / 13, spread)]))
    mass, values = np.vstack(cells)[:, 0], np.vstack(cells)[:, 1:]
    moments = np.average(values, axis=0, weights=mass)
    rate_sd = np.sqrt(np.cov(values[:, 0], aweights=mass))
    sd = np.sqrt(moments[3:] - moments[1:3] ** 2)

    prior = {"rate": dist.Uniform(0.2, 4.0)}
    fit = bk.calibrate_with_discrepancy(prior, decay, x, y, kernel=kernel, num_simulations=100)
    draws, prediction = fit.sample(2000, key=0)["rate"], fit.predict(z)
    assert draws.mean() == pytest.approx(moments[0], abs=0.15 * rate_sd)
    assert draws.std() == pytest.approx(rate_sd, rel=0.2)
    assert np.all(abs(prediction.mean - moments[1:3]) < 0.15 * sd)
    np.testing.assert_allclose(prediction.draws.std(axis=0), sd, rtol=0.15)
    assert "not tested" in repr(fit) and "2 input(s)" in repr(prediction)


def test_failed_runs_an_executor_and_a_checkpoint(tmp_path):
    calls = []

    def fragile(rng, params, x):
        calls.append(1)
        if params["b"] > 3:
            raise RuntimeError("diverged")
        return line(rng, params, x)

    def fit(executor):
        options = {"num_simulations": 80, "checkpoint": tmp_path / "runs.nc", "executor": executor}
        return bk.calibrate_with_discrepancy(LINE, fragile, X[:20], Y[:20], **options)

    with ThreadPoolExecutor(2) as executor:
        first = fit(executor)
    draws, made = first.sample(200, key=0)["b"], len(calls)
    np.testing.assert_array_equal(fit(None).sample(200, key=0)["b"], draws)
    assert len(first.runs) == 80 and first.num_failed > 0 and draws.max() < 3
    # A few failures are made again, and on resuming so are one success and one failure.
    assert made <= 86 and len(calls) - made <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `target`"),
        ({"ratios": -SHIFT}, "`ratios`"),
        ({"ratios": SHIFT[:9]}, "`ratios` has 9 rows"),
        ({"ratios": np.eye(200)[0]}, "worth 1.0 measurements"),
        ({"target": np.ones((9, 2))}, "`target` has shape"),
    ],
)
def test_bad_targets_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bk.calibrate_under_shift(LINE, line, X, Y, **options)
