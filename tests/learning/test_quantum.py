import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayeskme as bk
from bayeskme.learning.quantum import quantum_embed


def samples(width):
    rng = np.random.default_rng(width)
    return rng.normal(size=(70, width)), rng.normal(0.7, 1.2, size=(20, width))


def gram(x, y, lengthscale):
    return np.exp(-0.5 * (((x[:, None] - y) / lengthscale) ** 2).sum(axis=-1))


@pytest.mark.parametrize(
    "lengthscale", [[1.0], [0.03], [1e6], [0.5, 2.0], [1.0, np.inf, 2.0], [3.0] * 4]
)
def test_exact_values_are_the_classical_ones(lengthscale):
    x, y = samples(len(lengthscale))
    p, q = quantum_embed(x, y, kernel=bk.kernels.Gaussian(lengthscale))
    xx, xy, yy = (gram(a, b, lengthscale).mean() for a, b in [(x, x), (x, y), (y, y)])
    found = [p.state @ p.state, p.norm(), p.overlap(q), p.inner(q), p.mmd_squared(q)]
    expected = [1, xx**0.5, xy / (xx * yy) ** 0.5, xy, xx + yy - 2 * xy]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)
    states = p.features(x[:5])
    np.testing.assert_allclose(states @ states.T, gram(x[:5], x[:5], lengthscale), atol=1e-8)


@settings(max_examples=8, deadline=None)
@given(st.floats(1e-6, 1e6), st.floats(-1e4, 1e4))
def test_units_origin_and_column_order_do_not_matter(scale, shift):
    x, y = samples(2)
    a, b = (pd.DataFrame((z + shift) * [scale, 1], columns=["u", "v"]) for z in (x, y))
    p, q = quantum_embed(a, b[["v", "u"]])
    assert p.mmd_squared(q) == pytest.approx(bk.mmd_squared(x, y, unbiased=False), abs=1e-8)


def test_swap_test_has_the_binomial_error():
    p, q = quantum_embed(*samples(1), kernel=bk.kernels.Gaussian(0.5))
    exact = p.overlap(q)
    for shots in 10**3, 10**7:
        errors = [p.overlap(q, shots=shots, key=key) - exact for key in range(400)]
        expected = np.sqrt((1 - exact**4) / shots) / (2 * exact)
        assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(expected, rel=0.15)


def test_recovered_values_converge_as_the_root_of_shots():
    p, q = quantum_embed(*samples(1))
    for method in p.inner, p.mmd_squared:
        few, many = (
            np.linalg.norm([method(q, shots=shots, key=key) - exact for key in range(100)])
            for shots, exact in [(10**3, method(q)), (10**7, method(q))]
        )
        assert 70 < few / many < 140


def test_one_shot_stays_in_range():
    p, q = quantum_embed([0.0, 5, 10], [30.0], kernel=bk.kernels.Gaussian(1.0))
    assert all(0 < p.norm(shots=1, key=key) <= 1 for key in range(20))
    assert all(0 <= p.mmd_squared(q, shots=1, key=key) <= 2 for key in range(20))


def test_pickle_and_summary():
    p, q = quantum_embed(*samples(2))
    assert pickle.loads(pickle.dumps(p)).inner(q, shots=99) == p.inner(q, shots=99)
    assert "70 points" in repr(p)


def test_refusals():
    x, y = samples(1)
    (p,), (q,) = quantum_embed(x), quantum_embed(y)
    for call, message in [
        (lambda: p.inner(q), "one call"),
        (lambda: p.inner(y), "QuantumEmbedding"),
        (lambda: p.norm(shots=0), "shots"),
        (lambda: p.features([100.0]), "outside the range"),
        (lambda: quantum_embed(*samples(30)), "qubits"),
        (lambda: quantum_embed(x, kernel=bk.kernels.Gaussian(1e-200)), "qubits"),
        (lambda: quantum_embed(np.arange(5000), kernel=bk.kernels.Gaussian(1.0)), "rows"),
        (lambda: quantum_embed(x, kernel=bk.kernels.Laplace()), "Gaussian"),
        (lambda: quantum_embed(["a", "b"]), "categories"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
