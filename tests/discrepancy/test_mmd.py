import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayeskme as bk
from tests import oracles
from tests.oracles import close, gaussian

K = bk.kernels.Gaussian()
SAMPLES = st.lists(st.floats(-5, 5), min_size=2, max_size=8)


@given(SAMPLES, SAMPLES)
def test_matches_the_definition(x, y):
    close(bk.mmd_squared(x, y, kernel=K), oracles.mmd_squared(x, y))
    difference = bk.embed(x, kernel=K) - bk.embed(y, kernel=K)
    close(bk.mmd_squared(y, x, kernel=K, unbiased=False), difference.squared_norm())


def test_weights(rng):
    x, y, counts = rng.normal(size=4), rng.normal(size=3), np.array([2, 0, 1, 3])
    close(
        bk.mmd_squared(x, y, kernel=K, unbiased=False, weights=(counts, None)),
        bk.mmd_squared(np.repeat(x, counts), y, kernel=K, unbiased=False),
    )
    within = np.average(gaussian(x), weights=np.outer(counts, counts) * (1 - np.eye(4)))
    expected = within + (gaussian(y).sum() - 3) / 6 - 2 * (counts @ gaussian(x, y)).mean() / 6
    close(bk.mmd_squared(x, y, kernel=K, weights=(counts, None)), expected)
    with pytest.raises(ValueError, match="`weights` of x"):
        bk.mmd_squared(x, y, weights=(-counts, None))


def test_a_tiny_biased_value_of_float32_rows_is_right(rng):
    x = rng.normal(size=(1500, 2)).astype("f4")
    y, kernel = x + np.float32(1e-3), bk.kernels.Gaussian(8.0)
    single, double = (
        bk.mmd_squared(x.astype(t), y.astype(t), kernel=kernel, unbiased=False) for t in "fd"
    )
    assert single == pytest.approx(double, rel=1e-3)
    assert double == pytest.approx(2e-6 / 64, rel=0.1)
