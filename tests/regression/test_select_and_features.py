import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayeskme.kernels import Gaussian
from bayeskme.numerics.folds import consecutive_folds, deal_folds, splits
from bayeskme.numerics.inputs import read
from bayeskme.numerics.robust import whitening, z_scores
from bayeskme.regression.features import Concatenation, Monomials, Nystrom, Trend, intercept
from bayeskme.regression.select import Box, Lattice, Range, select

BEST = np.array([0.25, 8.0])


def test_each_space_finds_a_known_minimum():
    assert select(lambda c: np.log(c / 8) ** 2, Range(1e-3, 1e3)) == pytest.approx(8, rel=0.01)
    bowl = lambda s: (np.log(s / BEST) ** 2).sum()  # noqa: E731
    np.testing.assert_allclose(select(bowl, Lattice([1, 1], [2, 2])), BEST)
    np.testing.assert_allclose(select(bowl, Lattice([1, 1], [1, 2], reach=2)), [1, 4])
    found = select(lambda s: (bowl(s), 2 * np.log(s / BEST)), Box(np.ones(2), 0.01, 5.0))
    np.testing.assert_allclose(found, [0.25, 5], rtol=1e-4)


def test_a_traced_search_gives_the_eager_answer_or_refuses():
    def best(target):
        return select(lambda c: (c - target) ** 2, Range(1e-3, 1e3))

    with jax.enable_x64():
        assert float(jax.jit(best)(8.0)) == pytest.approx(best(8.0), rel=1e-12)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda t: select(lambda s: (s[0] - t) ** 2, Lattice([1], [2])))(8.0)


@pytest.mark.parametrize("make", [Nystrom.at, lambda kernel, x: Nystrom.among(kernel, x, 50)])
def test_nystrom_features_reproduce_the_kernel(make):
    x, kernel = np.random.default_rng(0).normal(size=(50, 2)), Gaussian(2.0)
    features = make(kernel, x)(x)
    np.testing.assert_allclose(features @ features.T, kernel.gram(x), atol=1e-6)


def test_maps_concatenate():
    rows, schema = read({"dose": [1.0, 2, 6], "site": ["a", "b", "a"], "same": [3, 3, 3]}, "x")
    trend = Trend.of(rows, schema)
    features = Concatenation([intercept, trend, Monomials(trend)])(rows)
    assert features.shape == (3, 1 + 4 + 10)
    np.testing.assert_allclose(features[:, 1:5].var(axis=0), [1, 1, 1, 0])
    np.testing.assert_allclose(features[:, 6], features[:, 1] * features[:, 2])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(-1e4, 1e4), st.floats(1e-3, 1e6))
def test_scalings_are_free_of_units(seed, origin, unit):
    x = np.random.default_rng(seed).normal(size=(30, 3)).cumsum(axis=1) * [1, 1, 0]
    moved = origin + unit * x
    np.testing.assert_allclose(z_scores(moved).values, z_scores(x).values, atol=1e-6)
    white = np.cov((moved @ whitening(moved)).T, bias=True)
    np.testing.assert_allclose(white, np.diag([1, 1, 0]), atol=1e-6)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_folds_keep_units_whole_and_spread_strata(key):
    units = np.repeat(np.arange(40), 3)
    folds = deal_folds(120, units=units, strata=units < 10, key=key)
    assert (folds.reshape(40, 3).std(axis=1) == 0).all()
    assert np.bincount(folds, units < 10).tolist() == [6] * 5
    assert [held.tolist() for _, held in splits(consecutive_folds(5, 2))] == [[0, 1, 2], [3, 4]]
