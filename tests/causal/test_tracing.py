"""What traces gives its eager value, and what cannot trace says so."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

import bayeskme as bk
from models.instruments import low_dimensional

pytestmark = pytest.mark.usefixtures("quick_compile")
Y, X, Z, *_ = low_dimensional(np.random.default_rng(0), 150, "sin")
TREATED = Z[:, 0] > 0
QUERIES = np.array([-1.3, 0.2, 0.9])
KERNEL = bk.kernels.Gaussian(1.0)


@pytest.fixture(scope="module")
def curve():
    return bk.iv_regression(Y, X, Z)


def test_a_fitted_curve_gives_its_eager_values_under_jit(curve):
    def answers(z):
        joint, effect = curve.distribution(z), curve.contrast(z[:2], z[2:])
        found = joint.mean, joint.scale_tril.ravel(), *curve.interval(z), *effect.interval()
        return found, curve.band(z)

    with jax.enable_x64():
        (found, band), (expected, eager_band) = jax.jit(answers)(QUERIES), answers(QUERIES)
    assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-8)
    assert_allclose(band, eager_band, atol=1e-6)  # its critical value comes from float32 draws


def test_a_fitted_curve_has_gradients_and_maps_over_queries(curve):
    def upper(point):
        return curve.interval(point[None])[1][0]

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        slopes = jax.jit(jax.vmap(jax.grad(upper)))(QUERIES)
    above, below = (curve.interval(QUERIES + step)[1] for step in (1e-5, -1e-5))
    assert_allclose(slopes, (above - below) / 2e-5, rtol=1e-4)


def test_a_fitted_curve_works_in_a_float32_numpyro_model(curve):
    def model():
        dose = numpyro.sample("dose", dist.Normal())[None]
        numpyro.sample("y", dist.Normal(curve.mean(dose), curve.variance(dose) ** 0.5), obs=0.1)

    found = jax.jit(lambda dose: log_density(model, (), {}, {"dose": dose})[0])(jnp.float32(0.2))
    variance = curve.variance([0.2])[0]
    squares = 0.2**2 + (0.1 - curve.mean([0.2])[0]) ** 2 / variance
    assert found == pytest.approx(-(squares + np.log(4 * np.pi**2 * variance)) / 2, abs=0.01)


@pytest.mark.parametrize("traced", range(3))
def test_moment_statistics_trace_in_each_argument(traced):
    def answers(value):
        residuals, x, z = (value if j == traced else a for j, a in enumerate((Y, X, QUERIES)))
        embedding = bk.moment_embedding(residuals, x, kernel=KERNEL, groups=5)
        return *embedding.interval(z), bk.mmr_squared(residuals, x, kernel=KERNEL)

    value = (Y, X, QUERIES)[traced]
    with jax.enable_x64():
        assert_allclose(np.hstack(jax.jit(answers)(value)), np.hstack(answers(value)), atol=1e-8)


def test_the_factor_serves_both_precisions_in_either_order():
    factor = bk.fit_moments(offset, 0.0, Y, X).factor()
    with jax.numpy_rank_promotion("raise"):
        values = [f(0.1) for f in (factor.log_density, jax.jit(factor.log_density)) * 2]
    assert_allclose(values, values[0], rtol=1e-4)


def offset(params, data):
    return data - params


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
@pytest.mark.parametrize(
    "call",
    [
        lambda t: bk.iv_regression(t * Y, X, Z),
        lambda t: bk.iv_regression(Y, t * X, Z),
        lambda t: bk.iv_regression(Y, X, Z, controls=t * X),
        lambda t: bk.iv_regression(Y, X, Z, kernel_treatment=bk.kernels.Gaussian(t)),
        lambda t: bk.iv_regression(Y, X, Z, kernel_treatment=KERNEL, regularization=t),
        lambda t: bk.fit_moments(offset, t, Y, X),
        lambda t: bk.fit_moments(offset, 0.0, {"y": t * Y}, X),
        lambda t: bk.fit_moments(offset, 0.0, Y, t * X),
        lambda t: bk.fit_moments(lambda params, data: data - t * params, 0.0, Y, X),
        lambda t: bk.moment_test(offset, 0.0, t * Y, X),
        lambda t: bk.moment_test(offset, 0.0, Y, X, kernel=bk.kernels.Gaussian(t)),
        lambda t: bk.counterfactual(t * Y, TREATED, X),
        lambda t: bk.counterfactual(Y, TREATED, X, propensity=t / 2),
        lambda t: bk.policy_value(X, TREATED, t * Y, ~TREATED),
        lambda t: bk.policy_value(X, Y, Y, t * X),
    ],
)
def test_fits_refuse_traced_input_in_plain_words(call, transform):
    with pytest.raises(TypeError, match=r"traced values.*outside `jit`"):
        transform(call)(1.0)
