"""What every kernel must satisfy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm

from bayeskme import kernels as k
from bayeskme.numerics import tiles
from bayeskme.numerics.gram import Gram
from tests.oracles import close

SCALES = np.array([0.5, 1.0, 2.0])


class Cauchy(k.Kernel):
    width: float

    def evaluate(self, x, y):
        return 1 / (1 + ((x - y) ** 2).sum() / self.width)


def bell(x, y):
    return np.exp(-(norm(x - y) ** 2) / 2)


def matern(order, polynomial):
    def value(x, y):
        r = np.sqrt(order) * norm(x - y) / 2
        return polynomial(r) * np.exp(-r)

    return k.Matern(2.0, nu=order / 2), value, True


# The kernel, its value for one pair, and whether it is characteristic.
CASES = {
    "gaussian": (k.Gaussian(SCALES), lambda x, y: bell(x / SCALES, y / SCALES), True),
    "laplace": (k.Laplace(SCALES), lambda x, y: np.exp(-norm((x - y) / SCALES, 1)), True),
    "matern12": matern(1, lambda r: 1),
    "matern32": matern(3, lambda r: 1 + r),
    "matern52": matern(5, lambda r: 1 + r + r**2 / 3),
    "imq": (k.InverseMultiquadric(2.0), lambda x, y: (1 + norm(x - y) ** 2 / 4) ** -0.5, True),
    "linear": (k.Linear(), np.dot, False),
    "polynomial": (k.Polynomial(3, 0.5), lambda x, y: (x @ y + 0.5) ** 3, False),
    "exponential": (k.ExponentialDot(2.0), lambda x, y: np.exp(x @ y / 4), True),
    "categorical": (k.Categorical(0.3), lambda x, y: 0.3 ** (x != y).sum(), True),
    "sum": (k.Gaussian() + np.float64(2) * k.Linear(), lambda x, y: bell(x, y) + 2 * x @ y, True),
    "product": (
        k.Gaussian().on(0, -1) * k.Categorical().on(1) * 3,
        lambda x, y: 3 * bell(x[::2], y[::2]) * (x[1] == y[1]),
        True,
    ),
    "additive": (
        k.Gaussian().on(0) + k.Gaussian().on(1, 2),
        lambda x, y: bell(x[:1], y[:1]) + bell(x[1:], y[1:]),
        False,
    ),
    "transformed": (k.Gaussian().after(jnp.sin), lambda x, y: bell(np.sin(x), np.sin(y)), False),
    "custom": (
        k.Custom(lambda c, x, y: jnp.exp(c * x @ y), 0.1),
        lambda x, y: np.exp(x @ y / 10),
        False,
    ),
    "subclass": (Cauchy(2.0), lambda x, y: 1 / (1 + norm(x - y) ** 2 / 2), False),
}
ROWS = np.random.default_rng(0).normal(size=(11, 3)).round(1)
ROWS[:, 1], ROWS[1] = ROWS[:, 1] > 0, 0
X, Y = ROWS[[0, 0, 1, 2, 3, 4, 5]], ROWS[5:]  # with a duplicate, a shared row and a row of zeros

pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def slow(value, x, y):
    return np.array([[value(a, b) for b in y] for a in x])


def test_values(case):
    kernel, value, characteristic = case
    matrix = kernel.gram(X)
    assert type(matrix) is np.ndarray and matrix.dtype == np.float64
    close(matrix, slow(value, X, X), 1e-12)
    close(Gram(kernel, X).diagonal(), matrix.diagonal())
    assert np.linalg.eigvalsh(matrix)[0] > -1e-10
    assert kernel.is_characteristic == characteristic


def test_stated_properties(case):
    kernel, value, _ = case
    low, high = kernel.bounds or (-np.inf, np.inf)
    assert low <= kernel.gram(X).min() and kernel.gram(X).max() <= high + 1e-12
    if kernel.stationary:
        close(kernel.gram(X + 3, Y + 3), slow(value, X, Y))
    assert kernel.equals(kernel) and not kernel.equals(2 * kernel)
    assert "array" not in repr(kernel)


@pytest.mark.usefixtures("quick_compile")
def test_compiled_tiles(case, monkeypatch):
    monkeypatch.setattr(tiles, "NUMPY_PAIRS", 0)
    close(case[0].gram(X, Y), slow(case[1], X, Y), 1e-12)


@pytest.mark.usefixtures("quick_compile")
def test_traced_values_and_finite_gradients_at_distance_zero(case):
    def total(arguments):
        matrix = arguments[0].gram(arguments[1], Y)
        return matrix.sum(), matrix

    gradients, matrix = jax.jit(jax.grad(total, has_aux=True))((case[0], X.copy()))
    close(matrix, slow(case[1], X, Y), 1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
