"""Inputs that are easy to get wrong, each with its right result."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import lfilter

import bayeskme as bk
from bayeskme.kernels import Gaussian, Linear, Matern, default_kernel
from tests import oracles
from tests.oracles import assert_rate_at_least, close, holds, normal_embedding

K = Gaussian()
X, Y = np.random.default_rng(0).exponential(size=(2, 16, 2))


def compared(x, y):
    result = bk.compare(x, y, num_permutations=99)
    return [result.mmd_squared, result.p_value, *result.interval(), *result.witness.band(y)[0]]


# Each takes a sample, and a second sample or query.
CALLS = {
    "embed": lambda x, y: bk.embed(x)(y),
    "shrink": lambda x, y: bk.shrink(x)(y),
    "s-kmse": lambda x, y: bk.shrink(x, method="s-kmse")(y),
    "posterior": lambda x, y: bk.posterior(x).band(y),
    "flaxman": lambda x, y: bk.posterior(x, model="flaxman").interval(y),
    "mmd_squared": bk.mmd_squared,
    "compare": compared,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_units_origin_and_constant_columns_do_not_matter(call):
    x, y = (np.column_stack([np.full(16, 0.1), 1000 * s[:, 0] + 273, s[:, 1]]) for s in (X, Y))
    close(call(x, y), call(X, Y), 1e-6)


@every_call
def test_integers_and_booleans_are_floats(call):
    x, y = (pd.DataFrame({"a": (9 * s[:, 0]).astype("uint8"), "b": s[:, 1] > 1}) for s in (X, Y))
    close(call(x, y), call(x.to_numpy(float), y.to_numpy(float)))


@every_call
def test_frames_are_matched_by_name(call):
    x, y = pd.DataFrame(X, columns=["a", "b"]), pl.DataFrame({"b": Y[:, 1], "a": Y[:, 0]})
    close(call(x, y), call(X, Y))
    with pytest.raises(ValueError, match=r"lacks \['b'\] and adds \['c'\]"):
        call(x, y.rename({"b": "c"}))


@every_call
def test_empty_missing_and_misshapen_data(call):
    with pytest.raises(ValueError, match="`x` is empty"):
        call([], Y)
    for bad in (np.nan, np.inf, pd.NA):
        with pytest.raises(ValueError, match=r"`x`.* 2 row\(s\) of column 'b'"):
            call(pd.DataFrame({"a": [1, 2, 3], "b": [1, bad, bad]}), Y)
    with pytest.raises(ValueError, match=r"\(2,\).*\(n, 2\)"):
        call(X, Y[0])
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(n, 2\)"):
        call(X, np.ones((4, 3)))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "flaxman"])
def test_text_beside_numbers(name):
    def frame(sample, labels):
        return pd.DataFrame({"a": sample[:, 0], "kind": np.resize(labels, 16)})

    text = CALLS[name](frame(X, ["u", "v"]), frame(Y, ["v", "new"]))
    coded = frame(X, [3, 4]), frame(Y, [4, 0])
    close(text, CALLS[name](*(f.astype({"kind": "category"}) for f in coded)))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "flaxman"])
def test_a_sample_of_one_repeated_row(name):
    assert np.isfinite(CALLS[name](np.ones((8, 2)), np.ones((8, 2)))).all()


def test_mostly_tied_rows():
    close(default_kernel([0] * 80 + [1] * 20).lengthscale, [1.0])


def test_constant_samples_differ():
    close(bk.compare(np.ones((5, 2)), np.zeros((5, 2))).p_value, 2 / 252)


def test_small_counts_beside_huge_ones(rng):
    counts = np.append(rng.integers(11, size=100), 1e9 + np.arange(3))
    assert default_kernel(counts).gram(counts)[counts == 0][:, counts == 10].max() < 0.2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_float32_far_from_the_origin(wrap):
    x = np.float32([1e5, 1e5 + 1])
    close(wrap(K.gram)(x)[0, 1], np.exp(-0.5), 1e-6)
    value = wrap(lambda x: bk.mmd_squared(x, x + 1, kernel=K))(x)
    close(value, oracles.mmd_squared([0, 1], [1, 2]), 1e-6)


def test_no_overflow_in_large_counts():
    n, ones = 46_400, 23_200
    expected = ones * (ones - 1) / (n * (n - 1))
    close(bk.mmd_squared(np.arange(n, dtype=np.int32) % 2, [0, 0], kernel=Linear()), expected)


def test_p_values_at_the_extremes(rng):
    x = rng.normal(size=30)
    assert bk.compare(x, x + 9, kernel=K, num_permutations=199).p_value == 0.005
    close(bk.compare(x[:4], x[4:8] + 99, kernel=K).p_value, 2 / 70)
    for dtype in ("f4", "f8"):
        rows = np.array([[1, 1, 1]] * 7 + [[9, 1, 1]], dtype)
        assert bk.compare(rows[:4], rows[4:], kernel=K).p_value == 1
        assert bk.compare(rows[4:], rows[:4]).p_value == 1


def test_a_traced_nan_gives_a_nan_p_value():
    p_value = jax.jit(lambda x: bk.compare(x, [0, 2, 4], kernel=K).p_value)
    assert np.isnan(p_value(np.array([0, 1, np.nan])))


def test_known_values():
    close(bk.mmd_squared([0, 1], [0, 2, 4], kernel=K), -0.0897476845)
    close(bk.mmd_squared([0, 1], [0, 2, 4], kernel=K, unbiased=False), 0.4102085379)
    assert "below 0" in repr(bk.compare([0, 1], [0, 2, 4], kernel=K))
    close(Matern(nu=2.5).gram([[1, 1]], [[2, 2]]), [[0.3172833640]])


def test_unequal_sizes_and_sorted_rows(rng):
    x, y = np.sort(rng.normal(size=600)), rng.normal(size=7)
    close(bk.mmd_squared(x, y, kernel=K), oracles.mmd_squared(x, y))
    close(bk.mmd_squared(x, y), bk.mmd_squared(rng.permutation(x), y[::-1]))


def test_one_row_against_many():
    with pytest.raises(ValueError, match="`x` has 1 row"):
        bk.mmd_squared([0], np.ones(5000), kernel=K)
    close(bk.mmd_squared([0], np.ones(5000), kernel=K, unbiased=False), 2 - 2 * np.exp(-0.5))


@pytest.mark.parametrize("kind", ["series", "donors"])
def test_dependent_rows_with_groups(rng, kind):
    if kind == "series":
        noise = rng.normal(size=(60, 2, 500)) * np.sqrt(1 - 0.9**2)
        samples = lfilter([1], [1, -0.9], noise)[..., 100::4]
    else:
        donors = np.repeat(rng.normal(size=(60, 2, 5)), 20, axis=2)
        samples = 0.8 * donors + 0.6 * rng.normal(size=(60, 2, 100))
    groups, z = np.arange(100) // 20, np.linspace(-3, 3, 7)
    results = [bk.compare(x, y, kernel=K, groups=(groups, groups + 5)) for x, y in samples]
    assert_rate_at_least([result.p_value > 0.05 for result in results], 0.95)
    bands = [bk.posterior(x, kernel=K, groups=groups).band(z) for x in samples.reshape(-1, 100)]
    assert_rate_at_least([holds(band, normal_embedding(z)).all() for band in bands], 0.95)


@pytest.mark.parametrize(
    "model", ["dirichlet", "rubenstein_scalar", "rubenstein_spectral", "flaxman"]
)
@pytest.mark.parametrize("x", [np.linspace(0, 10, 1000), np.repeat([0.0, 1, 2], 10)], ids=len)
def test_singular_gram_matrices(model, x):
    post, z = bk.posterior(x, kernel=K, model=model), np.repeat(np.linspace(0, 10, 50), 2)
    assert np.isfinite(post.sample(z, 3, key=0)).all() and (post.variance(z) >= 0).all()


def test_choosing_a_kernel_for_large_samples_takes_little_memory(rng):
    x = rng.random((100_000, 79), dtype=np.float32)
    tracemalloc.start()
    kernel = default_kernel(x[:7000], x[7000:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e9
    close(kernel.lengthscale, np.full(79, np.sqrt(79 / 6)), 0.03)


def test_dense_methods_refuse_a_million_rows():
    x = np.arange(1e6)
    with pytest.raises(ValueError, match="limited to 5,000 rows.*default method"):
        bk.shrink(x, kernel=K, method="s-kmse")
    with pytest.raises(ValueError, match="limited to 5,000 rows.*default model"):
        bk.posterior(x, kernel=K, model="flaxman")
    with pytest.raises(ValueError, match="limit.*embedding"):
        K.gram(x)
