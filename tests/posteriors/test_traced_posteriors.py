"""Tracing gives the eager answer, or says which setting to give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayeskme as bk
from bayeskme.kernels import Gaussian

RNG = np.random.default_rng(0)
X, OTHER, Z = RNG.normal(size=40), RNG.normal(size=30), np.linspace(-1.5, 1.5, 4)
Y, OUTCOME = np.sin(2 * X) + 0.3 * RNG.standard_t(3, 40), OTHER**2 + 0.1 * RNG.normal(size=30)
K = Gaussian(1.0)


def given(x=X, y=Y, kernel_y=K):
    return bk.conditional(x, y, kernel_x=K, kernel_y=kernel_y, regularization=1e-2)


def two_stage(c=None, y=OTHER, outcome=OUTCOME, noise=0.05):
    return bk.bayes_imp(c or given(), y, outcome, amplitude=2.0, noise=noise)


def published(model):
    return lambda t: bk.posterior(t * X, kernel=K, model=model, regularization=0.01)


POSTERIORS = {
    "curve, x": lambda t: bk.conditional_posterior(given(x=t * X)),
    "curve, y": lambda t: bk.conditional_posterior(given(y=t * Y)),
    "embedding": lambda t: bk.conditional_embedding_posterior(given(x=t * X), [1.5]),
    "first stage": lambda t: bk.conditional_embedding_posterior(
        given(x=t * X), [0.5], model="bayesimp"
    ),
    "bayes_imp, x": lambda t: two_stage(given(x=t * X)),
    "bayes_imp, y": lambda t: two_stage(y=t * OTHER),
    "bayes_imp, kernel_y": lambda t: two_stage(given(kernel_y=Gaussian(t))),
    "bayes_imp, noise": lambda t: two_stage(noise=t / 20),
    "strength": lambda t: bk.posterior(X, kernel=K, strength=t),
    "flaxman": published("flaxman"),
    "rubenstein_scalar": published("rubenstein_scalar"),
}


@pytest.mark.parametrize("name", POSTERIORS)
@pytest.mark.usefixtures("quick_compile")
def test_traced_bounds_and_their_slopes_are_the_eager_ones(name):
    def bounds(t):
        return POSTERIORS[name](t).interval(Z)

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        found, slopes = jax.jit(lambda t: jax.jvp(bounds, (t,), (1.0,)))(1.1)
    np.testing.assert_allclose(found, bounds(1.1), atol=1e-8, rtol=0)
    steps = np.subtract(bounds(1.1001), bounds(1.0999)) / 2e-4
    np.testing.assert_allclose(slopes, steps, atol=1e-4)


@pytest.mark.usefixtures("quick_compile")
def test_a_key_gives_the_same_draws_of_traced_data():
    def draws(x):
        return bk.posterior(x, kernel=K).sample(Z, 3, key=0)

    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(draws)(X), draws(X), atol=1e-8)


@pytest.mark.usefixtures("quick_compile")
def test_a_traced_strength_of_zero_ignores_the_centre():
    def bounds(strength):
        post = bk.posterior(X, kernel=bk.kernels.Linear(), strength=strength)
        return jnp.append(jnp.array(post.interval(Z)), jnp.array(post.expect(jnp.ravel).interval()))

    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(bounds)(0.0), bounds(0.0), atol=1e-8)


@pytest.mark.parametrize(
    ("call", "setting"),
    [
        (lambda t: bk.bayes_imp(given(), OTHER, t * OUTCOME), "`amplitude`"),
        (lambda t: bk.posterior(t * X, kernel=K, model="flaxman"), "`regularization`"),
        (lambda t: bk.conditional_posterior(bk.conditional(X, Y), lambda y: t * y), "`kernel_x`"),
    ],
)
def test_open_settings_are_named(call, setting):
    with pytest.raises(TypeError, match=setting):
        jax.jit(call)(jnp.array(1.0))
