"""Rounding is not drift, and a small difference that is real still is."""

import jax
import numpy as np
import pandas as pd
import pytest

import bayeskme as bk
from bayeskme.numerics.inputs import read_samples
from bayeskme.numerics.robust import standardize
from tests.oracles import close

RNG = np.random.default_rng(0)
TIED = RNG.normal(5, 0.5, 200).round(1)
COLUMNS = {
    "tied": TIED,
    "constant": np.c_[TIED, np.full(200, 14.62)],
    "mostly constant": np.where(np.arange(200) % 5, 14.62, TIED),
}


def differ(x, y=None, **options):
    return bk.two_sample_test(x, y, num_permutations=99, **options).p_value <= 0.05


@pytest.mark.parametrize("kind", ["f4", "f2"])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_shorter_copy_does_not_differ(name, kind):
    x = COLUMNS[name]
    copy = x.astype(kind).astype(float)
    assert not differ(x, copy)
    assert not differ(np.concatenate([copy, x]), by=np.arange(400) < 200)
    assert bk.mmd_squared(copy, x, unbiased=False) < 1e-6
    # Within one table too, the gap between the copies is not the column's scale.
    pooled, own = np.concatenate([x, copy]).reshape(400, -1), x.reshape(200, -1)
    close(standardize(pooled).scale, standardize(own).scale, 0.01)


@pytest.mark.parametrize("x", [TIED, np.maximum(TIED, 5.3)])
def test_two_formulas_for_one_value_do_not_differ(x):
    low, span = x.min(), np.ptp(x)
    first, second = (x - low) / span, (x + 1) / span - (low + 1) / span
    assert (first != second).any() and not differ(first, second)
    assert bk.mmd_squared(first, second, unbiased=False) < 1e-9


def test_the_float_type_shows_rounding_that_the_values_do_not():
    x = pd.DataFrame({"id": np.full(20, 123_456_789.0), "price": 1000.1})
    close(*read_samples({"x": x, "y": x.astype({"id": "f4", "price": "f2"})})[0], 0)


@pytest.mark.parametrize(
    ("before", "after"), [(99.99, 100.0), (1.7e9, 1.7e9 + 1), (2459000.25, 2459000.26), (0, 1e-30)]
)
def test_a_constant_that_really_moves_differs(before, after):
    assert differ(np.full(20, before), np.full(20, after))


def embeddings(seed):
    rows = np.random.default_rng(seed).normal(0, 0.05, (150, 64))
    return (rows * [1e-31, 1e-31, 5e-8, *np.ones(61)] - 2e-8 * np.eye(64)[2]).astype("f4")


@pytest.mark.parametrize(
    "stored",
    [
        lambda y: y.astype("f2").astype("f4"),
        lambda y: y + RNG.normal(0, 1e-6, y.shape),
        lambda y: y.round(6),
    ],
)
def test_dead_columns_do_not_count(stored):
    x, y = embeddings(1), embeddings(2)
    assert not differ(x, stored(x))
    close(bk.mmd_squared(x, stored(y)), bk.mmd_squared(x[:, 3:], y[:, 3:]), 5e-4)
    close(bk.embed(x)(stored(y)), bk.embed(x[:, 3:])(y[:, 3:]), 1e-3)


@pytest.mark.parametrize("width", [2, 64])
@pytest.mark.parametrize("change", [lambda v: v + 0.3, lambda v: 3 * v + 0.1])
def test_a_live_column_in_tiny_units_counts(width, change):
    x, y = embeddings(1)[:, -width:], embeddings(2)[:, -width:]
    y[:, -1] = change(y[:, -1])
    units = np.r_[np.ones(width - 1), 1e-20].astype("f4")
    assert differ(x * units, y * units)
    close(bk.mmd_squared(x * units, y * units), bk.mmd_squared(x, y), 1e-5)


def test_dead_columns_do_not_count_under_jit():
    x, y = embeddings(1)[:40], embeddings(2)[:40].astype("f2").astype("f4")
    close(jax.jit(bk.mmd_squared)(x, y), bk.mmd_squared(x, y), 1e-5)


def test_a_sketch_takes_a_shorter_copy_of_a_constant_column():
    x = COLUMNS["constant"]
    first, second = (bk.sketch(batch, x[:9]) for batch in (x, x.astype("f4")))
    close(first.mean(x[:9]), second.mean(x[:9]), 1e-6)


def test_a_kernel_of_the_users_sees_the_values_as_given():
    x, narrow = np.full(20, 14.62), bk.kernels.Gaussian(1e-3)
    assert differ(x, x.astype("f2"), kernel=narrow)
    assert bk.mmd_squared(x, x.astype("f2"), kernel=narrow) > 1
