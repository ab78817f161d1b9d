import numpy as np
import pandas as pd
import pytest

import bayeskme as bk
from bayeskme.kernels import Gaussian, Linear
from tests.oracles import close, gaussian


@pytest.mark.parametrize("centered", [True, False])
def test_matches_dense_matrices(rng, centered):
    x, y, z = rng.normal(size=(30, 2)), rng.normal(size=30), rng.normal(size=4)
    k = Gaussian(1.0)
    operator = bk.covariance_operator(x, y, kernel_x=k, kernel_y=k, centered=centered)
    middle = (np.eye(30) - centered / 30) / 30
    f, g = bk.embed(x[:3], kernel=k, weights=rng.normal(size=(5, 3))), bk.embed(z, kernel=k)
    close(operator(f)(z), f(x) @ middle @ gaussian(y, z))
    close(operator.bilinear(f, g), f(x) @ middle @ g(y))
    close(operator.adjoint()(g).inner(f), operator(f).inner(g))
    square = np.trace(gaussian(x) @ middle @ gaussian(y) @ middle)
    close(operator.hilbert_schmidt_norm(), square**0.5)


def test_linear_kernel_gives_the_covariance_matrix(rng):
    x = rng.normal(size=(40, 3)) + 2
    operator, matrix = bk.covariance_operator(x, kernel_x=Linear()), np.cov(x.T, bias=True)
    close(operator(lambda rows: rows)(np.eye(3)), matrix)
    close(operator.hilbert_schmidt_norm(), np.linalg.norm(matrix))


def test_frames_units_and_bad_input(rng):
    x = pd.DataFrame({"mass": rng.normal(size=30), "site": list("abc") * 10})
    y = x.mass + rng.normal(size=30)
    operator = bk.covariance_operator(x, y)
    rescaled = bk.covariance_operator(x.assign(mass=1e3 * x.mass + 5), y / 7)
    close(operator.hilbert_schmidt_norm(), rescaled.hilbert_schmidt_norm())
    close(operator.bilinear(lambda r: r["mass"], lambda r: r), np.cov(x.mass, y, bias=True)[0, 1])
    assert bk.covariance_operator(x).hilbert_schmidt_norm() > 0
    with pytest.raises(ValueError, match="different kernel"):
        operator.adjoint()(bk.embed(y, kernel=Gaussian(9.0)))
    with pytest.raises(ValueError, match="`y` has 5 rows"):
        bk.covariance_operator(x, y[:5])
