import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayeskme import kernels as k
from tests.oracles import close, gaussian

FRAME = pd.DataFrame({"a": [0.0, 1, 3], "b": [2.0, 0, 1], "kind": ["u", "v", "u"]})


@pytest.mark.parametrize("labelled", [dict, pd.Series])
def test_columns_and_lengthscales_by_name(labelled):
    same = np.equal.outer(*[FRAME.kind.to_numpy(str)] * 2)
    kernel = k.Gaussian(labelled({"b": 2.0, "a": 0.5})).on("a", "b") * k.Categorical().on("kind")
    expected = gaussian(FRAME[["a", "b"]], lengthscale=np.array([0.5, 2])) * same
    close(kernel.gram(FRAME), expected)
    close(kernel.gram(FRAME[["kind", "b", "a"]], FRAME), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: k.Gaussian(0), "`lengthscale` must be a positive"),
        (lambda: k.Gaussian("wide"), "`lengthscale` must be a number"),
        (lambda: k.Matern(nu=1), "`nu`"),
        (lambda: k.Polynomial(1.5), "`degree`"),
        (lambda: k.Categorical(1), "`similarity`"),
        (lambda: -1 * k.Linear(), "`amplitude`"),
        (lambda: k.Gaussian([1, 2]).gram(np.ones((2, 3))), "3 column"),
        (lambda: k.Gaussian().gram(FRAME), "'kind'.*categories"),
        (lambda: k.Gaussian().on("c").gram(FRAME), "column 'c'"),
        (lambda: k.Kernel().gram([1.0]), "evaluate"),
        (lambda: k.fourier_features(k.Linear(), [1.0]), "radial"),
    ],
)
def test_bad_kernels_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_injective_transform_stays_characteristic():
    assert k.Gaussian().after(jnp.exp, injective=True).is_characteristic
    assert not k.Linear().after(jnp.exp, injective=True).is_characteristic


@pytest.mark.parametrize(("offset", "width"), [(0, 10), (0.7, 20)])
def test_polynomial_features_are_exact(rng, offset, width):
    x = rng.normal(size=(5, 3))
    features = k.polynomial_features(k.Polynomial(3, offset), x)
    assert features.shape == (5, width)
    close(features @ features.T, (x @ x.T + offset) ** 3)


@pytest.mark.parametrize(
    "kernel",
    [2 * k.Gaussian([1, 2]), k.Laplace(2), k.Matern(nu=0.5), k.Matern(), k.InverseMultiquadric()],
    ids=str,
)
def test_fourier_features_converge(rng, kernel):
    x, y = rng.normal(size=(2, 5, 2))
    left, right = (k.fourier_features(kernel, rows, 80_000) for rows in (x, y))
    close(left @ right.T, kernel.gram(x, y), 0.025)


@given(st.integers(0, 99), st.sampled_from([5, 40, 600]), st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_default_ignores_units_origin_and_order(seed, rows, power, origin):
    rng = np.random.default_rng(seed)
    x = rng.exponential(size=(rows, 3))
    moved = ((x + [origin, 0, 0]) * [10**power, 1, 7])[:, ::-1]
    kernel = k.default_kernel(rng.permutation(moved))
    close(kernel.gram(moved[:5]), k.default_kernel(x).gram(x[:5]), 1e-7)


def test_default_is_the_median_distance_in_one_column():
    close(k.default_kernel([0, 1, 3]).lengthscale, [2.0])
