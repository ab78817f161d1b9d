import jax
import numpy as np
import pytest

from bayeskme.kernels import Gaussian, Linear
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.regression.features import principal_features
from tests.oracles import close, gaussian


@pytest.mark.parametrize(
    ("rows", "dtype", "tolerance"), [(30, "f8", 1e-10), (1100, "f8", 1e-10), (1100, "f4", 1e-3)]
)
def test_gram_products(rng, rows, dtype, tolerance):
    x = rng.normal(size=(rows, 2)).astype(dtype)
    gram, matrix = Gram(Gaussian(), x), gaussian(x)
    weights, units = rng.normal(size=(rows, 3)), rng.integers(5, size=rows)
    apart = matrix * (units[:, None] != units)
    close(gram.dense(), matrix, tolerance)
    close(gram @ weights[:, 0], matrix @ weights[:, 0], tolerance)
    close(gram.times(weights, units), apart @ weights, tolerance)
    close(gram.quadratic(weights, units), np.diag(weights.T @ apart @ weights), tolerance)
    shares = rng.dirichlet(np.ones(rows))
    moments = gram.moments(shares, np.ones(rows))
    close(moments, [(matrix - 1) @ shares, (matrix - 1) ** 2 @ shares], tolerance)


def test_traced_products_span_several_tiles(rng):
    x, weights = rng.normal(size=(1101, 2)), rng.random(1101)

    def products(x):
        gram = Gram(Gaussian(), x)
        return gram.dense(), gram @ weights, gram.quadratic(weights)

    matrix = gaussian(x)
    expected = matrix, matrix @ weights, weights @ matrix @ weights
    for actual, desired in zip(jax.jit(products)(x.copy()), expected, strict=True):
        close(actual, desired, 1e-4)


def test_close_points_far_from_the_centre(rng):
    x = rng.normal(size=(20, 2)) + np.repeat([0, 1e8], 10)[:, None]
    close(Gaussian().gram(x), gaussian(x))


@pytest.mark.parametrize(("tolerance", "max_rank"), [(1e-3, 300), (1e-9, 300), (0, 7)])
def test_pivoted_cholesky_reports_its_error(rng, tolerance, max_rank):
    x = rng.normal(size=(300, 2))
    low = pivoted_cholesky(Gram(Gaussian(), x), tolerance=tolerance, max_rank=max_rank)
    remainder = gaussian(x) - low.factor @ low.factor.T
    close(low.error, remainder.trace() / 300, 1e-10)
    assert low.error <= tolerance and low.rank < 200 or low.rank == max_rank == 7
    close(low.root @ low.root.T, gaussian(x[low.pivots]))
    assert np.linalg.eigvalsh(remainder)[0] > -1e-8


def test_pivoted_cholesky_finds_an_exact_rank(rng):
    assert pivoted_cholesky(Gram(Linear(), rng.normal(size=(100, 3)))).rank == 3
    assert pivoted_cholesky(Gram(Gaussian(), np.ones((100, 1)))).rank == 1


@pytest.mark.parametrize("form", ["cholesky", "spectral", "low_rank"])
@pytest.mark.parametrize("shape", [None, (8,), (8, 3), (8, 6)])
def test_ridge(rng, form, shape):
    factor, right = rng.normal(size=(8, 5)), rng.normal(size=(8, 2))
    matrix, scaling = factor @ factor.T, shape and rng.normal(size=shape)
    s = np.eye(8) if shape is None else np.diag(scaling) if len(shape) == 1 else scaling
    system = s.T @ matrix @ s + 0.3 * np.eye(s.shape[1])
    ridge = getattr(Inverse, form)(factor if form == "low_rank" else matrix, 0.3, scaling)
    expected = s @ np.linalg.solve(system, s.T @ right)
    close(ridge.solve(right), expected)
    close(ridge.solve(right[:, 0]), expected[:, 0])
    close(ridge.log_determinant(), np.linalg.slogdet(system)[1])


def test_principal_features_reproduce_the_centred_gram_matrix(rng):
    kernel, centring = Gaussian(1.5), np.eye(8) - 1 / 8
    for x in rng.normal(size=(20, 8, 1)):
        features = centring @ principal_features(kernel, x)
        expected = centring @ kernel.gram(x) @ centring
        np.testing.assert_allclose(features @ features.T, expected, atol=1e-8)
