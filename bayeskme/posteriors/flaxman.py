"""Bayesian learning of a Gaussian-kernel embedding and its lengthscale (Flaxman et al., 2016)."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read, read_samples
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import standardize
from bayeskme.posteriors.conjugate import ConditionedProcess
from bayeskme.regression.select import minimize_on_log_grid

_LANDMARKS = 50
_MAX_LANDMARKS = 2_000
_BLOCK_ENTRIES = 2**17
_WIDTH = 2.0  # η, in units of the starting lengthscale
# With τ² free, the pseudolikelihood grows without bound as θ → ∞ and τ² → 0. So θ is learned at a
# fixed τ², the largest value of the kernel.
_NOISE = 1.0


class Convolved(Kernel):
    """r(x, y) = ∫ k(x, u) k(u, y) exp(-‖u‖² / 2η²) du, for a Gaussian k of lengthscale θ.

    Rows are measured as (x - centre) / unit. Unlike those of GP(0, k), draws of GP(0, r) lie in
    the Hilbert space of k.
    """

    lengthscale: Array
    width: Array
    centre: Array
    unit: Array

    def pairwise(self, x: Array, y: Array) -> Array:
        # The ‖x + y‖² in the closed form is 2‖x‖² + 2‖y‖² - ‖x - y‖², so r is a windowed Gaussian.
        spread = self.lengthscale**2 + 2 * self.width**2
        narrowing = (2 * self.lengthscale**2 * spread / (2 * self.width**2)) ** 0.5
        core = Gaussian().with_lengthscale(narrowing * self.unit).pairwise(x, y)
        return self.diagonal(x)[:, None] ** 0.5 * core * self.diagonal(y) ** 0.5

    def diagonal(self, x: Array) -> Array:
        xp = namespace(self, x)
        volume = 2 * math.pi / (2 / self.lengthscale**2 + 1 / self.width**2)
        norms = (((x - self.centre) / self.unit) ** 2).sum(axis=1)
        log_amplitude = xp.isfinite(self.unit).sum() / 2 * xp.log(volume)
        return xp.exp(log_amplitude - norms / (self.lengthscale**2 + 2 * self.width**2))

    @property
    def numpy_safe(self) -> bool:
        return True


def flaxman_log_likelihood(
    x: Any, landmarks: Any, lengthscale: Any, noise: Any, *, width: Any = _WIDTH
) -> Array:
    """The log marginal pseudolikelihood of a lengthscale θ and a noise variance τ².

    Args:
        x: The sample. The prior's window is centred on 0, so centre it.
        landmarks: The rows at which the embedding is observed: at least as many as columns.
        lengthscale: θ, of the Gaussian kernel.
        noise: τ², the variance of one row's kernel value about the embedding.
        width: The standard deviation of the prior's window.
    """
    (points, sites), schema = read_samples({"x": x, "landmarks": landmarks})
    Gaussian().bind(schema)
    checks.enough_rows(len(sites), "landmarks", schema.width, f"{schema.width} columns")
    checks.dense_size(len(sites), "`landmarks`", "A few dozen are enough.", _MAX_LANDMARKS)
    given = {"lengthscale": lengthscale, "width": width, "noise": noise}
    lengthscale, width, noise = (checks.positive(value, name) for name, value in given.items())
    return _log_likelihood(points, sites, lengthscale, width)(noise)


def flaxman_model(x: Any) -> None:
    """A NumPyro model of the lengthscale, for NUTS. `x` must be concrete.

    The site "scale" multiplies the default kernel's lengthscales, giving "lengthscale". Its prior
    is log-uniform within a factor of 3 of the best value: a lesser mode at long lengthscales
    would otherwise trap the chain.
    """
    import numpyro
    import numpyro.distributions as dist

    points, schema = read(x, "x")
    start = _require_gaussian(choose_kernel(None, [points], schema))
    rows, landmarks = _hold_out(points, start.lengthscale)
    best = _best_scale(rows, landmarks)
    scale = numpyro.sample("scale", dist.LogUniform(best / 3, 3 * best))
    numpyro.deterministic("lengthscale", scale * start.lengthscale)
    numpyro.factor("pseudolikelihood", _log_likelihood(rows, landmarks, scale, _WIDTH)(_NOISE))


def flaxman(plain: Embedding, regularization: Array | None, learn: bool) -> ConditionedProcess:
    """The posterior at the best noise, and also the best lengthscale if `learn`."""
    kernel, points, n = _require_gaussian(plain.kernel), plain.points, len(plain.points)
    unit = namespace(kernel).broadcast_to(kernel.lengthscale, points.shape[1:])
    scale = np.float64(1)
    noise = None if regularization is None else n**2 * regularization
    if learn or noise is None:
        rows, landmarks = _hold_out(points, unit)
        if learn:
            scale = _best_scale(rows, landmarks)
            kernel = kernel.with_lengthscale(scale * kernel.lengthscale)
        if noise is None:
            likelihood = _log_likelihood(rows, landmarks, scale, _WIDTH)
            noise = minimize_on_log_grid(lambda t: -likelihood(t), 1e-10, 10.0)
    prior = Convolved(scale, np.float64(_WIDTH), standardize(points).centre, unit)
    ridge = Inverse.cholesky(Gram(prior, points).dense(), noise / n)
    weights = ridge.solve(Gram(kernel, points) @ plain.weights)
    return ConditionedProcess(
        "flaxman", kernel, Embedding(prior, points, weights, plain.schema), ridge
    )


def _best_scale(rows: Array, landmarks: Array) -> Array:
    def loss(scale: Array) -> Array:
        return -_log_likelihood(rows, landmarks, scale, _WIDTH)(_NOISE)

    def losses(scales: Array) -> Array:
        if is_traced(rows):
            return jax.lax.map(loss, scales)
        return np.array([known(np.float64(f"{scale:.10g}")) for scale in scales])

    known = cache(loss)  # each finer grid shares three of its five scales with the last
    near = minimize_on_log_grid(losses, 0.005, 5.0, size=11, rounds=1)
    step = 1000**0.1
    return minimize_on_log_grid(losses, near / step, near * step, size=5, rounds=5)


def _require_gaussian(kernel: Kernel) -> Gaussian:
    if not isinstance(kernel, Gaussian):
        raise TypeError(f"Flaxman's model needs numbers and a Gaussian `kernel`, not {kernel}.")
    return kernel


def _hold_out(points: Array, unit: Array) -> tuple[Array, Array]:
    """Centred rows in these units, split into data and landmarks; ignored columns are dropped."""
    table = standardize(points)
    rows = ((points - table.centre) / unit)[table.row_order()]
    if not is_traced(rows):
        rows = rows[:, np.isfinite(np.broadcast_to(unit, table.scale.shape))]
    n, width = rows.shape
    if width == 0:
        raise ValueError("`x` is constant, so Flaxman's model has nothing to learn from.")
    checks.enough_rows(n, "x", width + 3, "Flaxman's pseudolikelihood")
    held = np.isin(np.arange(n), subset(n, max(width + 1, min(_LANDMARKS, n // 4))))
    return rows[~held], rows[held]


def _log_likelihood(
    x: Array, landmarks: Array, lengthscale: Array, width: Array
) -> Callable[[Array], Array]:
    """The pseudolikelihood as a vectorised function of the noise."""
    xp, (n, d), m = namespace(x, landmarks, lengthscale, width), x.shape, len(landmarks)
    step = max(_BLOCK_ENTRIES // (m * d), 1) if xp is np else n
    blocks = [_features(x[at : at + step], landmarks, lengthscale) for at in range(0, n, step)]
    features, log_volume = xp.concatenate([b[0] for b in blocks]), sum(b[1] for b in blocks)
    mean = features.mean(axis=0)
    scatter = ((features - mean) ** 2).sum()
    prior = Gram(Convolved(lengthscale, width, np.zeros(d), np.ones(d)), landmarks).dense()

    def at(noise: Array) -> Array:
        xp = namespace(prior, noise)
        jitter = 4 * xp.finfo(prior.dtype).eps * prior.trace()
        root = xp.linalg.cholesky(
            prior + (xp.asarray(noise)[..., None, None] / n + jitter) * np.eye(m)
        )
        fit = (
            xp.linalg.solve(root, xp.broadcast_to(mean[:, None], (*root.shape[:-1], 1))) ** 2
        ).sum(axis=(-2, -1))
        log_determinant = 2 * xp.log(xp.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)
        constant = n * m * math.log(2 * math.pi) + m * math.log(n)
        within = m * (n - 1) * xp.log(noise) + scatter / noise
        return log_volume - (constant + log_determinant + fit + within) / 2

    return at


def _features(x: Array, landmarks: Array, lengthscale: Array) -> tuple[Array, Array]:
    """The kernel between rows and landmarks, and the summed log volume of that map."""
    xp, d = namespace(x, landmarks, lengthscale), x.shape[1]
    offsets = x[:, None, :] - landmarks
    distances = xp.einsum("ijk,ijk->ij", offsets, offsets)
    log_features = -distances / (2 * lengthscale**2)
    # The Jacobian underflows at small lengthscales, so its largest factor is taken out.
    # A row that coincides with every landmark has no volume at any lengthscale, and is left out.
    apart = (distances > 0).any(axis=1)
    moving = xp.where((distances > 0) | ~apart[:, None], log_features, -xp.inf)
    largest = moving.max(axis=1, keepdims=True)
    jacobian = offsets * xp.exp(xp.maximum(moving - largest, -300))[:, :, None]
    metric = jacobian.swapaxes(1, 2) @ jacobian
    floor = 10 * xp.finfo(metric.dtype).eps * xp.trace(metric, axis1=1, axis2=2) + ~apart
    log_volume = xp.linalg.slogdet(metric + floor[:, None, None] * np.eye(d))[1].sum() / 2
    log_volume += d * (largest.sum() - 2 * apart.sum() * xp.log(lengthscale))
    return xp.exp(log_features), log_volume
