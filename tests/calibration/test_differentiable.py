from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import bayeskme as bk
from bayeskme.calibration.differentiable.model import read_model
from bayeskme.calibration.differentiable.objective import MultiScale, batch_loss
from bayeskme.calibration.differentiable.steps import step_basis
from bayeskme.numerics.inputs import Schema

NOISE = np.random.default_rng(0).normal(size=200)
START = {"mean": 0, "log_sd": 0}


def normal(key, params):
    return params["mean"] + jnp.exp(params["log_sd"]) * jax.random.normal(key)


@pytest.mark.parametrize("width", [2, 6])
def test_batch_loss_has_the_gradient_of_the_unbiased_mmd(width, rng):
    x, y = rng.normal(size=(2, 6, width))
    kernel = sum(map(bk.kernels.Gaussian, (1, 0.5, 0.25)), bk.kernels.Gaussian(2)) * 0.25
    mine = jax.jit(jax.grad(lambda x: batch_loss(MultiScale(np.ones(width)).pairwise, x, y)))(x)
    step = 1e-5 * rng.normal(size=x.shape)
    up, down = (bk.mmd_squared(x + s, y, kernel=kernel) for s in (step, -step))
    assert 2 * (np.asarray(mine) * step).sum() == pytest.approx(up - down, rel=1e-3)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e6, 1e3), (1e-6, 1e-8), (1e6, 1)])
def test_far_starts_odd_units_and_outliers(origin, unit):
    fit = bk.minimum_mmd(normal, origin + unit * np.append(NOISE, np.full(50, 30)), START)
    assert fit.converged
    assert fit.outlier_share == pytest.approx(0.2, abs=0.02)
    assert (fit.params["mean"] - origin) / unit == pytest.approx(NOISE.mean(), abs=0.1)
    assert np.exp(fit.params["log_sd"]) / unit == pytest.approx(NOISE.std(), abs=0.1)


def test_a_scale_with_little_effect_does_not_hold_back_the_mean():
    noise = NOISE[:64, None] + 0.2
    rows = jax.jit(lambda v: step_basis(lambda p: (p[0] + jnp.exp(p[1]) * noise) / 1e4, v, [1, 1]))
    steps = abs(np.asarray(rows(np.zeros(2))))
    assert steps[0, 0] > 1e3 and steps[1, 0] < 0.01  # the mean's direction leaves the scale alone


def test_a_trial_step_that_overflows_does_not_freeze_its_parameter():
    # A step of 2¹⁶ gives rows near 1e200: finite, but their squares are not.
    with jax.enable_x64():
        step = step_basis(lambda p: jnp.exp(0.007 * p) * NOISE[:8].reshape(4, 2), jnp.zeros(1), [1])
    assert 10 < abs(float(step[0, 0])) < 1000


def test_bootstrap_spread_is_the_sampling_error():
    posterior = bk.mmd_bootstrap(normal, NOISE, START, num_draws=64)
    # A robust estimate is somewhat less efficient than the mean.
    assert 0.8 < posterior.draws["mean"].std() * 200**0.5 < 1.6
    assert posterior.to_arviz().posterior["mean"].shape == (1, 64)
    assert posterior.embedding.points.shape == (64, 2)
    assert posterior.plot().get_xlabel() == "log_sd"
    assert "converged" in repr(posterior)


def test_copies_and_groups_count_as_one_row():
    copies = NOISE[:50].repeat(4)
    for rows, groups in (copies, None), (copies + 0.01 * NOISE, np.arange(200) // 4):
        posterior = bk.mmd_bootstrap(normal, rows, START, groups=groups, num_draws=32)
        assert posterior.reliable and 0.7 < posterior.draws["mean"].std() * 50**0.5 < 1.6


def test_a_prior_gives_the_support_and_a_centre():
    def shifted(key, params):
        return {"x": params["mean"] + jax.random.normal(key)}

    prior = {"mean": dist.Uniform(0.5, 1.5)}
    posterior = bk.mmd_bootstrap(shifted, {"x": NOISE + 0.6}, prior, num_draws=8, concentration=2e3)
    draws = posterior.sample(500, key=0)["mean"]
    assert len(set(draws)) == 500
    assert 0.5 < draws.min() < draws.max() < 1.5
    assert draws.mean() == pytest.approx((200 * 0.6 + 2000 * 1.0) / 2200, abs=0.12)


def test_factor_under_nuts_and_svi_from_far_away():
    factor = bk.mmd_factor(normal, NOISE + 40)

    def model():
        factor({"mean": numpyro.sample("mean", dist.Normal(0, 100)), "log_sd": 0.0})

    mcmc = MCMC(NUTS(model), num_warmup=60, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = np.asarray(mcmc.get_samples()["mean"])
    assert draws.mean() == pytest.approx(40 + NOISE.mean(), abs=0.1)
    assert 0.7 < draws.std() * 200**0.5 < 1.6
    svi = SVI(model, autoguide.AutoDelta(model), numpyro.optim.Adam(0.3), Trace_ELBO())
    fitted = svi.run(jax.random.key(0), 250, progress_bar=False).params
    assert fitted["mean_auto_loc"] == pytest.approx(draws.mean(), abs=0.05)


@dataclass  # which makes it unhashable
class Offset:
    offset: float

    def __call__(self, key, mean):
        return mean + self.offset + jax.random.normal(key)


def test_a_generator_that_changed_is_compiled_again():
    generator = Offset(0.0)
    first = bk.minimum_mmd(generator, NOISE, 0.0)
    generator.offset = 5.0
    assert bk.minimum_mmd(generator, NOISE, 0.0).params == pytest.approx(first.params - 5, abs=0.05)
    assert first.simulate(2000, key=0).mean() == pytest.approx(NOISE.mean(), abs=0.15)


def test_models_are_equal_unless_a_value_or_a_derivative_differs():
    def model(offset, slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return read_model(lambda key, p: identity(p) + offset, 0.0, Schema.numeric(1))[0].row

    assert model(2.0, 3.0) == model(2.0, 3.0)
    assert model(2.0, 3.0) not in (model(4.0, 3.0), model(2.0, 4.0))


@pytest.mark.parametrize("traced", range(3))
def test_the_factor_traces_in_each_setting(traced):
    def density(value):
        mean, width, temperature = [value if j == traced else 0.7 for j in range(3)]
        options = {"kernel": bk.kernels.Gaussian(width), "temperature": temperature}
        return bk.mmd_factor(normal, NOISE[:20], **options).log_density(START | {"mean": mean})

    with jax.enable_x64():
        value, slope = jax.jit(jax.value_and_grad(density))(0.7)
        down, here, up = (float(density(0.7 + step)) for step in (-1e-5, 0, 1e-5))
    assert float(value) == pytest.approx(here, abs=1e-8)
    assert float(slope) == pytest.approx((up - down) / 2e-5, rel=1e-5)


@pytest.mark.parametrize("learn_kernel", [False, True])
def test_network_learns_two_modes_in_the_datas_units(learn_kernel):
    observed = 1e6 + 100 * (NOISE + np.resize([-4, 4], 200))
    network = bk.moment_matching_network(observed, learn_kernel=learn_kernel, num_steps=300)
    rows = (network.sample(2000, key=0)[:, 0] - 1e6) / 100
    assert np.mean(rows > 0) == pytest.approx(0.5, abs=0.1)
    assert np.mean(abs(abs(rows) - 4) < 2) > 0.85  # a fitted normal has 0.48 there


@pytest.mark.parametrize(
    ("generator", "observed", "initial", "message"),
    [
        (normal, np.ones(9), START, "no spread"),
        (normal, ["a", "b"], START, "categories"),
        (normal, NOISE.reshape(-1, 2), START, "Return one row"),
        (normal, NOISE, None, "starting values"),
        (normal, NOISE, {"mean": dist.Poisson(1.0)}, "discrete"),
        (lambda key, p: np.exp(p), NOISE, 0.0, "jax.numpy"),
        (lambda key, p: jnp.log(p), NOISE, -1.0, "NaN"),
        (lambda key, p: jax.random.uniform(key) < p, NOISE, 0.5, "no usable gradient"),
    ],
)
def test_bad_input_is_named(generator, observed, initial, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bk.minimum_mmd(generator, observed, initial)
