import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, stats

import bayeskme as bk
from bayeskme.kernels import Gaussian, Laplace, Linear, Polynomial
from tests.oracles import close, gaussian, normal_embedding

K = Gaussian()


def test_algebra(rng):
    x, y, z = rng.normal(size=(3, 6, 2))
    v, w = rng.normal(size=(4, 6)), rng.normal(size=6)
    a, b = bk.embed(x, kernel=K, weights=v), bk.embed(y, kernel=K, weights=w)
    close(a(z), v @ gaussian(x, z))
    close((np.float64(2) * a - b / 4 + -a)(z), a(z) - b(z) / 4)
    close(a.inner(b), v @ gaussian(x, y) @ w)
    close((a - b).squared_norm(), a.inner(a) - 2 * b.inner(a) + b.inner(b))
    close(a.expect(np.square), v @ x**2)


def test_frames_are_matched_by_name(rng):
    frame = pd.DataFrame({"a": rng.normal(size=6), "b": rng.normal(size=6), "c": list("uvuvww")})
    for columns in (["a", "b"], ["a", "b", "c"]):
        first = bk.embed(frame[columns])
        second = bk.embed(frame[columns[::-1]], kernel=first.kernel)
        close((first - second).squared_norm(), 0.0)
    close(first.expect(lambda x: x["a"] * (x["c"] == "u")), (frame.a * (frame.c == "u")).mean())


def test_different_kernels_do_not_mix():
    with pytest.raises(ValueError, match="different kernel"):
        bk.embed([0, 1], kernel=K) + bk.embed([0, 1], kernel=Gaussian(2))


def hermite(mean, covariance):
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    grid = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    return mean + grid @ np.linalg.cholesky(covariance).T, np.outer(
        weights, weights
    ).ravel() / 2 / np.pi


@pytest.mark.parametrize(
    "kernel", [Gaussian([1, 2]), Polynomial(2), Polynomial(3, 0.5), 2 * K + Linear()], ids=str
)
def test_gaussian_mixtures_match_quadrature(rng, kernel):
    means, z = np.array([[0.5, -1], [1, 0.25]]), rng.normal(size=(3, 2))
    covariances = np.array([[[0.5, 0.25], [0.25, 1]], [[0.25, -0.125], [-0.125, 0.5]]])
    parts = dist.MultivariateNormal(means, scale_tril=np.linalg.cholesky(covariances))
    mixture = dist.MixtureSameFamily(dist.Categorical(np.array([0.25, 0.75])), parts)
    (a, u), (b, v) = map(hermite, means, covariances)
    points, weights = np.concatenate([a, b]), np.concatenate([u / 4, 3 * v / 4])
    exact, sample = bk.embed_distribution(mixture, kernel=kernel), bk.embed(z, kernel=kernel)
    numerical = bk.embed(points, kernel=kernel, weights=weights)
    close(exact(z), numerical(z), 1e-6)
    close((sample - exact).squared_norm(), (sample - numerical).squared_norm(), 1e-6)
    close(exact.expect(np.square), weights @ points**2, 1e-6)


@pytest.mark.parametrize(
    ("distribution", "density", "tolerance"),
    [
        (dist.Normal(1, 2), stats.norm(1, 2), 1e-3),
        (dist.Exponential(2.0), stats.expon(scale=0.5), 1e-4),
        (dist.Gamma(2.0), stats.gamma(2), 0.02),
    ],
)
def test_other_distributions_match_quadrature(distribution, density, tolerance):
    grid = np.linspace(*density.ppf([1e-9, 1 - 1e-9]), 20_001)
    expected = integrate.trapezoid(np.exp(-abs(grid - 1)) * density.pdf(grid), grid)
    close(bk.embed_distribution(distribution, kernel=Laplace())([1]), [expected], tolerance)


def test_a_finite_support_is_exact():
    expected = stats.binom.pmf(range(4), 3, 0.25) @ gaussian(range(4), [1])
    close(bk.embed_distribution(dist.Binomial(3, 0.25), kernel=K)([1]), expected, 1e-7)


def test_error_bound(rng):
    x = rng.normal(size=100)
    bound = bk.error_bound(x, kernel=4 * K)
    close(bound, 2 * (2 + np.sqrt(2 * np.log(20))) / 10)
    assert 4 * (gaussian(x).mean() - 2 * normal_embedding(x).mean() + 3**-0.5) < bound**2
    with pytest.raises(ValueError, match="`kernel` must have a known maximum"):
        bk.error_bound(x, kernel=Linear())
