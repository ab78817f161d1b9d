"""Under a caller's `jit`, `grad` or `vmap`, each call is the eager estimator or refuses by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme.discrepancy import independence
from tests.oracles import close

pytestmark = pytest.mark.usefixtures("quick_compile")

X, Y = np.random.default_rng(0).normal(size=(2, 24, 2))
K = bk.kernels.Gaussian(1.0)


@pytest.fixture(autouse=True)
def strict_float64():
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        yield


def standard(x):
    return -jnp.sum(x**2) / 2


def model(counts):
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.sample("waits", dist.Exponential(rate), obs=counts)


def weight(x=X, kernel=K, weights=None, points=Y[:5], regularization=None):
    embedding = bk.embed(x, kernel=kernel, weights=weights)
    return bk.quadrature(embedding, points, regularization=regularization).weights[0]


CALLS = {
    "quadrature rows": lambda t: weight(x=t * X),
    "quadrature kernel": lambda t: weight(kernel=bk.kernels.Gaussian(t)),
    "quadrature weights": lambda t: weight(weights=t * Y[:, 0]),
    "quadrature points": lambda t: weight(points=t * Y[:5]),
    "quadrature regularization": lambda t: weight(regularization=t),
    "ksd draws": lambda t: bk.ksd_squared(t * X, standard, kernel=K, unbiased=False),
    "ksd default kernel": lambda t: bk.ksd_squared(t * X, standard),
    "ksd kernel": lambda t: bk.ksd_squared(X, standard, kernel=bk.kernels.InverseMultiquadric(t)),
    "ksd closure": lambda t: bk.ksd_squared(X, lambda x: standard(x - t)),
    "ksd distribution": lambda t: bk.ksd_squared(X[:, 0] ** 2, dist.Gamma(t, 1.0)),
    "ksd model": lambda t: bk.ksd_squared({"rate": X[:, 0] ** 2}, model, model_args=(t,)),
}


@pytest.mark.parametrize("name", CALLS)
def test_traced_values_and_gradients_are_the_eager_ones(name):
    call, at, step = CALLS[name], np.array([0.8, 1.3]), 1e-5
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(call)))(at)
    close(values, np.array([call(t) for t in at]), 1e-8)
    close(slopes[0], (call(at[0] + step) - call(at[0] - step)) / (2 * step), 1e-5)


def test_a_target_model_adds_no_sites_to_the_model_that_calls_it():
    def outer():
        numpyro.factor("fit", -CALLS["ksd model"](numpyro.sample("t", dist.Exponential(1.0))))

    density, sites = numpyro.infer.util.log_density(outer, (), {}, {"t": 0.8})
    assert list(sites) == ["t", "fit"]
    close(density, -0.8 - CALLS["ksd model"](0.8), 1e-8)
    slope = jax.grad(lambda t: numpyro.infer.util.log_density(outer, (), {}, {"t": t})[0])(0.8)
    close(slope, -1 - (CALLS["ksd model"](0.80001) - CALLS["ksd model"](0.79999)) / 2e-5, 1e-5)


def test_a_large_traced_hsic_is_the_same_mean_over_parts(monkeypatch):
    def effect(x):
        result = bk.independence_test(x, X + Y, kernel=K, num_permutations=9)
        return result.hsic, *result.interval(), result.statistic

    whole = effect(X)
    monkeypatch.setattr(independence, "_EFFECT_ROWS", 0)
    monkeypatch.setattr(independence, "_PART_ROWS", 12)
    monkeypatch.setattr("bayeskme.discrepancy.effect._PART_UNITS", 4)
    assert abs(effect(X)[0] - whole[0]) > 1e-4
    close(jax.jit(effect)(X), effect(X), 1e-8)


def test_a_traced_comparison_is_the_eager_one():
    def compare(x):
        return bk.compare(x, Y + 1, kernel=K, num_permutations=9)

    traced, eager = jax.jit(compare)(X), compare(X)
    close((traced.p_value, *traced.interval()), (eager.p_value, *eager.interval()), 1e-8)


REFUSED = {
    "simplex": lambda t: bk.quadrature(bk.embed(X), t * Y, simplex=True),
    "herd": lambda t: bk.herd(bk.embed(X), 3, candidates=t * Y),
    "preimage": lambda t: bk.preimage(bk.embed(X), support=(0, t)),
    "mixture": lambda t: bk.mixture_preimage(bk.embed(t * X, kernel=K), 1),
    "thin": lambda t: bk.thin(t * X, 3),
    "stein": lambda t: bk.stein_test(X, lambda x: standard(x - t)),
    "locations": lambda t: bk.witness_locations(t * X, Y),
    "conditional": lambda t: bk.conditional_independence_test(X, Y, t * X),
    "sketch rows": lambda t: bk.sketch(t * X, Y),
    "sketch points": lambda t: bk.sketch(X, t * Y),
    "sketch kernel": lambda t: bk.sketch(X, Y, kernel=bk.kernels.Gaussian(t)),
    "conditional key": lambda t: bk.conditional_independence_test(X, Y, X, key=t.astype(int)),
    "sample labels": lambda t: bk.two_sample_test(X, by=t * X[:, 0] > 0),
    "landmarks": lambda t: bk.two_sample_test(t * np.ones(10_001), np.ones(10_001)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_searches_refuse_traced_input(name):
    with pytest.raises(TypeError, match="needs concrete data"):
        jax.jit(REFUSED[name])(1.0)
