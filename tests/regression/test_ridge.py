import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression

from bayeskme.regression.blocks import select_block_penalties
from bayeskme.regression.logistic import fit_logistic, log_likelihood
from bayeskme.regression.path import MomentPath, RidgePath, second_moments
from bayeskme.regression.ridge import Ridge

PENALTY = 0.7


def problem(width, weighted, with_trend, seed=0, rows=24):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.3, 2, rows) if weighted else None
    trend = np.c_[np.ones(rows), rng.normal(size=rows)] if with_trend else None
    return rng.normal(size=(rows, width)), rng.normal(size=(rows, 2)), weights, trend


def normal_equations(x, y, weights, trend, penalty=PENALTY, rows=slice(None)):
    """The whole design, its coefficients and their covariance."""
    free = np.empty((len(x), 0)) if trend is None else trend
    design, w = np.c_[x, free], np.ones(len(x)) if weights is None else weights
    prior = np.diag(np.r_[np.broadcast_to(penalty, x.shape[1]), np.zeros(free.shape[1])])
    covariance = np.linalg.inv(design[rows].T * w[rows] @ design[rows] + prior)
    return design, covariance @ (design[rows].T * w[rows]) @ y[rows], covariance


def refitted_residuals(x, y, weights, trend, groups):
    residuals = np.empty_like(y)
    for held in groups == np.unique(groups)[:, None]:
        design, slopes, _ = normal_equations(x, y, weights, trend, rows=~held)
        residuals[held] = y[held] - design[held] @ slopes
    return residuals


def vague_evidence(x, y, weights, trend, noise):
    """A flat prior on the trend, as the limit of a wide normal one."""
    w, wide = np.ones(len(x)) if weights is None else weights, 1e7
    covariance, flat = noise * (x @ x.T / PENALTY + np.diag(1 / w)), 0
    if trend is not None:
        covariance, flat = covariance + wide * trend @ trend.T, np.log(2 * np.pi * wide)
    cov = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
    return stats.multivariate_normal(cov=cov).logpdf(y.T) + flat


@pytest.mark.parametrize("width", [4, 60])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("with_trend", [False, True])
@pytest.mark.parametrize("form", ["features", "gram"])
def test_every_form_agrees_with_the_normal_equations(width, weighted, with_trend, form):
    x, y, weights, trend = problem(width, weighted, with_trend)
    new, _, _, new_trend = problem(width, False, with_trend, seed=1, rows=5)
    own, design, prior = (
        (x, new, ()) if form == "features" else (x @ x.T, new @ x.T, (new @ new.T,))
    )
    options = {"weights": weights, "trend": trend}
    ridge = getattr(Ridge, f"from_{form}")(own, PENALTY, **options)
    path = getattr(RidgePath, f"from_{form}")(own, **options)
    _, slopes, covariance = normal_equations(x, y, weights, trend)
    queries = new if trend is None else np.c_[new, new_trend]
    close = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8)  # noqa: E731

    close(ridge.predict(y, design, new_trend), queries @ slopes)
    close(ridge.predict(y[:, 0], design, new_trend), queries @ slopes[:, 0])
    close(ridge.row_weights(design, new_trend) @ y, queries @ slopes)
    close(ridge.covariance(design, *prior, new_trend), expected := queries @ covariance @ queries.T)
    close(ridge.variance(design, *map(np.diag, prior), new_trend), expected.diagonal())
    on_design, on_trend = path.coefficients(y, PENALTY)
    close(design @ on_design + queries[:, width:] @ on_trend, queries @ slopes)

    alone = refitted_residuals(x, y, weights, trend, np.arange(24))
    close(ridge.held_out_residuals(y), alone)
    close(path.held_out_residuals(y, PENALTY), alone)
    errors = (np.ones(24) if weights is None else weights) @ alone**2
    close(path.held_out_errors(y, np.array([9.0, PENALTY]))[1], errors)
    for groups in (np.arange(24) % 3, np.arange(24) // 2):
        close(ridge.held_out_residuals(y, groups), refitted_residuals(x, y, weights, trend, groups))

    evidence = vague_evidence(x, y, weights, trend, 1.3)
    np.testing.assert_allclose(ridge.log_evidence(y, 1.3), evidence, atol=1e-5)
    close(path.log_evidence(y, np.array([PENALTY]), 1.3)[0], ridge.log_evidence(y, 1.3))
    best = np.max([ridge.log_evidence(y, noise) for noise in np.geomspace(1e-3, 5, 900)], axis=0)
    np.testing.assert_allclose(ridge.log_evidence(y), best, atol=1e-3)


@pytest.mark.parametrize(("width", "with_trend"), [(4, False), (4, True), (60, False)])
def test_a_fold_can_be_left_out_under_block_penalties(width, with_trend):
    x, y, weights, trend = problem(width, True, with_trend)
    penalties, held = np.linspace(0.1, 5, width), np.arange(0, 24, 4)
    ridge = Ridge.from_features(x, 1.0, weights=weights, trend=trend).with_penalty(penalties)
    design, slopes, _ = normal_equations(x, y, weights, trend, penalties, np.arange(24) % 4 > 0)
    np.testing.assert_allclose(ridge.without(held).fitted(y), design @ slopes, atol=1e-9)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(-1e6, 1e6), st.floats(1e-3, 1e3))
def test_a_fit_follows_the_targets_origin_and_units(seed, origin, unit):
    x, y, weights, trend = problem(4, True, True, seed)
    ridge = Ridge.from_features(x, PENALTY, weights=weights, trend=np.c_[trend, 2 * trend])
    moved = ridge.held_out_residuals(origin + unit * y)
    np.testing.assert_allclose(moved / unit, ridge.held_out_residuals(y), atol=1e-4)


@pytest.mark.parametrize("form", ["features", "gram"])
def test_the_evidence_traces_and_has_a_gradient(form):
    x, y, weights, trend = problem(4, True, True)

    def evidence(scale):
        own = scale * (x if form == "features" else x @ x.T)
        ridge = getattr(Ridge, f"from_{form}")(own, PENALTY, weights=weights, trend=trend)
        return ridge.log_evidence(y).sum() + ridge.held_out_residuals(y).sum()

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        value, slope = map(float, jax.jit(jax.value_and_grad(evidence))(1.0))
    assert value == pytest.approx(evidence(1.0), abs=1e-8)
    assert slope == pytest.approx((evidence(1 + 1e-5) - evidence(1 - 1e-5)) / 2e-5, rel=1e-5)


def test_moments_give_the_same_path_as_rows():
    (x, y, weights, _), (new, seen, _, _) = problem(4, True, False), problem(4, False, False, 1)
    path = MomentPath.of(second_moments(x + 3, y, weights), 4)
    slopes = normal_equations(x + 3, y, weights, np.ones((24, 1)))[1]
    np.testing.assert_allclose(np.vstack(path.coefficients(PENALTY)), slopes)
    error = ((np.c_[new, np.ones(24)] @ slopes - seen) ** 2).sum()
    assert path.errors(second_moments(new, seen), np.array([PENALTY]))[0] == pytest.approx(error)


def test_block_penalties_maximise_the_evidence():
    rng, blocks = np.random.default_rng(0), np.repeat([0, 1], 20)
    x = rng.normal(size=(300, 40))
    y = x @ (rng.normal(size=40) * np.array([1, 0.1])[blocks]) + rng.normal(size=300)
    ridge, noise = select_block_penalties(Ridge.from_features(x, 1.0), y, blocks)
    assert noise == pytest.approx(1, abs=0.2)
    for change in np.array([[1.1, 1], [0.9, 1], [1, 1.1], [1, 0.9]]):
        other = ridge.with_penalty(ridge.penalty * change[blocks])
        assert other.log_evidence(y) < ridge.log_evidence(y)


def test_logistic_regression_agrees_with_scikit_learn():
    x, y, weights, _ = problem(4, True, False, rows=80)
    labels = x[:, 0] + y[:, 0] > 0
    peer = LogisticRegression(C=1 / PENALTY, fit_intercept=False, tol=1e-10).fit(x, labels, weights)
    ours = fit_logistic(x, labels, PENALTY, weights=weights, tolerance=1e-12)
    np.testing.assert_allclose(ours.coefficients, peer.coef_[0], atol=1e-5)


def test_a_ceiling_recovers_a_slope_that_random_failures_would_flatten():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 1))
    chance = 0.7 / (1 + np.exp(-4 * x[:, 0]))
    labels = rng.random(5000) < chance
    assert fit_logistic(x, labels, 1e-3, ceiling=0.7).coefficients[0] == pytest.approx(4, abs=0.5)
    expected = np.log(np.where(labels, chance, 1 - chance))
    np.testing.assert_allclose(log_likelihood(4 * x[:, 0], labels, 0.7), expected, atol=1e-12)
