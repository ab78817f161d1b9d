"""The user's own arrays, JAX settings and thread pools are as they were after our calls."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import bayeskme as bk
from bayeskme.interop.distributions import discretize
from bayeskme.interop.priors import read_prior
from bayeskme.kernels import Custom, Gaussian
from bayeskme.numerics.precision import in_float64
from bayeskme.numerics.threads import blas_threads
from tests.oracles import close, gaussian

pytestmark = pytest.mark.usefixtures("quick_compile")

X = np.random.default_rng(0).normal(size=(30, 2))
SCALES = (1.1, 2.3)  # float32 holds neither exactly


def prior_density(s):
    return read_prior({"b": dist.Normal(0, s)}).log_prob(X[:2])


def model_density(s):
    return read_prior(lambda: numpyro.sample("b", dist.Normal(0, s))).log_prob(X[:2])


READERS = {
    "prior": prior_density,
    "prior model": model_density,
    "distribution": lambda s: bk.embed_distribution(dist.Laplace(0, s), kernel=Gaussian())(X),
    "expect": lambda s: bk.embed(X).expect(lambda v: jax.vmap(lambda row: row @ s)(v)),
    "custom kernel": lambda s: Custom(lambda a, b: (a * s) @ b).gram(X),
    "transform": lambda s: Gaussian().after(lambda row: row / s).gram(X),
    "log density": lambda s: bk.ksd_squared(X, lambda v: -((v / s) ** 2).sum() / 2),
    "moments": lambda s: bk.fit_moments(
        lambda params, data: data["y"] - (params["a"] * s).sum(),
        {"a": 0.0},
        {"y": X[:, 0]},
        X[:, 1],
    ).params["a"],
    "generator": lambda s: bk.minimum_mmd(
        lambda key, params: params["a"] + s * jax.random.normal(key, (2,)), X, {"a": 0.0}
    ).params["a"],
}


def users_own(array):
    """A float32 program that holds the array, having checked that it and eager code work."""
    program = jax.jit(lambda v: v * array)
    for product in program(jnp.ones(array.shape)), jnp.ones(array.shape) * array:
        assert product.dtype == np.float32
        close(product, array, 1e-6)
    return program


@pytest.mark.parametrize("name", READERS)
def test_an_array_serves_us_and_float32_code_in_either_order(name):
    ours_first, theirs_first = np.array(SCALES), np.array(SCALES)
    expected = READERS[name](ours_first)
    programs = users_own(ours_first), users_own(theirs_first)
    close(READERS[name](theirs_first), expected, 0)
    close(programs[1](jnp.full(2, 2)), 2 * theirs_first, 1e-6)


def test_an_array_that_float32_code_holds_reaches_us_in_float64():
    s = np.array(SCALES)
    held = users_own(s)
    close(Gaussian().after(lambda row: row / s).gram(X), gaussian(X / s), 1e-13)
    close(
        prior_density(s), (-((X[:2] / s) ** 2) / 2 - np.log(s * (2 * np.pi) ** 0.5)).sum(1), 1e-13
    )
    assert held(jnp.ones(2)).dtype == np.float32


def test_arrays_that_we_return_can_enter_the_users_programs():
    embedding = bk.embed(X, kernel=Gaussian(np.array(SCALES)).after(jnp.sin))
    before = embedding(X)
    arrays = embedding.points, embedding.weights, embedding.kernel.kernel.lengthscale
    held = [users_own(array) for array in arrays]
    close(embedding(X), before, 0)
    assert len(held) == 3


def test_a_kernel_can_be_traced_in_both_modes_before_any_other_call():
    script = """
import jax, numpy as np, bayeskme as bk
kernel = bk.kernels.Gaussian([1.1, 2.3])
program = jax.jit(lambda x: kernel.gram(x))
with jax.enable_x64(True):
    double = program(np.eye(2))
single = program(np.eye(2))
assert (double.dtype, single.dtype) == (np.float64, np.float32) and np.allclose(double, single)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_trace_still_stores_a_constant_once():
    s = np.arange(50.0)
    in_float64(jnp.sum, s)
    assert (
        len(jax.make_jaxpr(lambda v: jax.lax.add(jax.lax.mul(v, s), s))(jnp.ones(50)).consts) == 1
    )


def test_a_distribution_keeps_no_float64_of_ours():
    coins = dist.Bernoulli(logits=jnp.zeros(2))
    discretize(coins, 8, 0)
    assert coins.probs.dtype == np.float32


def test_a_prior_edited_in_place_is_read_again():
    s = np.array(SCALES)
    prior = {"b": dist.Normal(np.zeros(2), s)}
    before = read_prior(prior).log_prob(np.zeros((1, 2)))
    s *= 2
    close(read_prior(prior).log_prob(np.zeros((1, 2))), before - 2 * np.log(2), 1e-12)


def test_a_regression_with_a_numpy_covariate_is_calibrated():
    def model(x):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(0, 3)) * x, 0.5))

    x = np.linspace(-1, 1, 8)
    y, whole = 2 * x + 0.5 * X[:8, 0], partial(model, x)
    fit = bk.calibrate(whole, whole, {"y": y}, num_simulations=200, progress=False)
    variance = 1 / (1 / 9 + x @ x / 0.25)
    draws = fit.sample(1000, key=0)["b"]
    assert abs(draws.mean() - variance * x @ y / 0.25) < 0.5 * variance**0.5
    assert 0.75 < draws.std() / variance**0.5 < 1.33
    users_own(x)


def test_large_calls_work_where_rank_promotion_is_forbidden(rng):
    x, y = rng.normal(size=(2, 1100, 2))
    with jax.numpy_rank_promotion("raise"):
        value = bk.mmd_squared(x, y, kernel=Gaussian(), unbiased=False)
    close(value, gaussian(x).mean() + gaussian(y).mean() - 2 * gaussian(x, y).mean(), 1e-12)


def test_overlapping_calls_give_blas_its_threads_back():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def outlast():
        with blas_threads():
            entered.set()
            assert first_left.wait(60)

    entered, first_left = threading.Event(), threading.Event()
    with blas_threads():
        pass  # loads SciPy's BLAS, so that the next line reaches it
    # Inside a `with` block of its own, threadpoolctl would let no other thread set a limit.
    before = threadpool_limits(2, "blas")
    try:
        with ThreadPoolExecutor(1) as pool:
            with blas_threads():
                assert threads() == {1}
                second = pool.submit(outlast)
                assert entered.wait(60)
            first_left.set()
            second.result()
        assert threads() == {2}
    finally:
        before.restore_original_limits()
