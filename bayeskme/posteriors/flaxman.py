"""Bayesian learning of a Gaussian-kernel embedding and its lengthscale (Flaxman et al., 2016)."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read, read_samples
from bayeskme.numerics.inverse import Inverse, gaussian_log_density
from bayeskme.numerics.precision import Array, broadcasting, namespace
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import standardize
from bayeskme.posteriors.functionals import Domain
from bayeskme.posteriors.process import row_blocks
from bayeskme.posteriors.published import PublishedPosterior, observe
from bayeskme.regression.path import RidgePath
from bayeskme.regression.select import Range, select

_LANDMARKS = 50  # rows held out, at most a quarter; the cost is linear in them
_MAX_LANDMARKS = 2_000
_LEAST_LOG = -300  # its square does not underflow
_BLOCK_ENTRIES = 2**17
_WIDTH = 2.0  # η, in units of the starting lengthscale
# With τ² free, the pseudolikelihood grows without bound as θ → ∞ and τ² → 0. So θ is learned at a
# fixed τ², the largest value of the kernel.
_NOISE = 1.0
_NOISES = Range(1e-10, 10.0)  # τ², for a kernel with values in [0, 1]
_SCALES = Range(0.005, 5.0, size=11, rounds=1)  # θ, in units of the starting lengthscale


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
        return self.diagonal(x)[:, None] ** 0.5 * core * self.diagonal(y)[None] ** 0.5

    @broadcasting()
    def diagonal(self, x: Array) -> Array:
        xp = namespace(self, x)
        volume = 2 * math.pi / (2 / self.lengthscale**2 + 1 / self.width**2)
        norms = (((x - self.centre) / self.unit) ** 2).sum(axis=1)
        log_amplitude = xp.isfinite(self.unit).sum() / 2 * xp.log(volume)
        return xp.exp(log_amplitude - norms / (self.lengthscale**2 + 2 * self.width**2))

    @property
    def numpy_safe(self) -> bool:
        return True


@broadcasting()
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
    lengthscale, width, noise = (read_number(value, name) for name, value in given.items())
    return _Pseudolikelihood.of(points, sites, lengthscale, width).at(noise)


@broadcasting()
def flaxman_model(x: Any) -> None:
    """A NumPyro model of the lengthscale, for NUTS. `x` must be concrete.

    The site "scale" multiplies the default kernel's lengthscales, giving "lengthscale". Its prior
    is log-uniform within a factor of 3 of the best value: a lesser mode at long lengthscales
    would otherwise trap the chain.
    """
    import numpyro
    import numpyro.distributions as dist

    points, schema = read(x, "x")
    checks.require_concrete(points, what="`flaxman_model`", remedy="Make `x` outside `jit`.")
    start = _require_gaussian(choose_kernel(None, [points], schema))
    rows, landmarks = _hold_out(points, start.lengthscale)
    best = _best_scale(rows, landmarks)
    scale = numpyro.sample("scale", dist.LogUniform(best / 3, 3 * best))
    numpyro.deterministic("lengthscale", scale * start.lengthscale)
    numpyro.factor("pseudolikelihood", _Pseudolikelihood.of(rows, landmarks, scale).at(_NOISE))


def flaxman(plain: Embedding, regularization: Array | None, learn: bool) -> PublishedPosterior:
    """μ ~ GP(0, r), seen through white noise τ²/n. `learn` selects the lengthscale."""
    kernel, points, n = _require_gaussian(plain.kernel), plain.points, len(plain.points)
    unit = namespace(kernel).broadcast_to(kernel.lengthscale, points.shape[1:])
    scale = np.float64(1)
    noise = None if regularization is None else n**2 * regularization
    if learn or noise is None:
        remedy = "Give `kernel` and `regularization`, or call it outside `jit`."
        checks.require_concrete(plain, what="Tuning Flaxman's model", remedy=remedy)
        rows, landmarks = _hold_out(points, unit)
        if learn:
            scale = _best_scale(rows, landmarks)
            kernel = kernel.with_lengthscale(scale * kernel.lengthscale)
        if noise is None:
            noise = _Pseudolikelihood.of(rows, landmarks, scale).best_noise()
    prior = Convolved(scale, np.float64(_WIDTH), standardize(points).centre, unit)
    values = Gram(kernel, points) @ plain.weights
    process = observe(prior, Domain(points, plain.schema), values, noise / n)
    return PublishedPosterior(**vars(process), model="flaxman", kernel=kernel)


def read_number(value: Any, name: str, *, or_zero: bool = False) -> Array:
    """None, or one positive number, which may be traced."""
    if np.ndim(value):
        raise ValueError(f"`{name}` must be one number, not shape {np.shape(value)}.")
    return None if value is None else checks.positive(value, name, or_zero=or_zero)[()]


def _best_scale(rows: Array, landmarks: Array) -> Array:
    @cache  # each finer grid shares three of its five scales with the last
    def loss(scale: float) -> float:
        return -_Pseudolikelihood.of(rows, landmarks, np.float64(scale)).at(_NOISE)

    def losses(scales: Array) -> Array:
        return np.array([loss(float(f"{scale:.10g}")) for scale in scales])

    near, step = select(losses, _SCALES), (_SCALES.high / _SCALES.low) ** (1 / (_SCALES.size - 1))
    return select(losses, Range(near / step, near * step, size=5, rounds=5))


def _require_gaussian(kernel: Kernel) -> Gaussian:
    if not isinstance(kernel, Gaussian):
        raise TypeError(f"Flaxman's model needs numbers and a Gaussian `kernel`, not {kernel}.")
    return kernel


def _hold_out(points: Array, unit: Array) -> tuple[Array, Array]:
    """Centred rows in these units, split into data and landmarks; ignored columns are dropped."""
    table = standardize(points)
    rows = ((points - table.centre) / unit)[table.row_order()]
    rows = rows[:, np.isfinite(np.broadcast_to(unit, table.scale.shape))]
    n, width = rows.shape
    if width == 0:
        raise ValueError("`x` is constant, so Flaxman's model has nothing to learn from.")
    checks.enough_rows(n, "x", width + 3, "Flaxman's pseudolikelihood")
    held = np.isin(np.arange(n), subset(n, max(width + 1, min(_LANDMARKS, n // 4))))
    return rows[~held], rows[held]


class _Pseudolikelihood(NamedTuple):
    """The sufficient statistics of the rows' kernel values at the landmarks.

    Their mean is N(0, prior + τ²/n I), and their scatter about it is white noise of variance τ².
    """

    rows: int
    prior: Array
    mean: Array
    scatter: Array
    log_volume: Array  # of the map from rows to those values

    @staticmethod
    def of(
        x: Array, landmarks: Array, lengthscale: Array, width: Array = _WIDTH
    ) -> "_Pseudolikelihood":
        xp, (n, d) = namespace(x, landmarks, lengthscale), x.shape
        step = max(_BLOCK_ENTRIES // landmarks.size, 1) if xp is np else n
        blocks = [_features(block, landmarks, lengthscale) for block in row_blocks(x, step)]
        features, log_volume = xp.concatenate([b[0] for b in blocks]), sum(b[1] for b in blocks)
        mean = features.mean(axis=0)
        prior = Gram(Convolved(lengthscale, width, np.zeros(d), np.ones(d)), landmarks).dense()
        return _Pseudolikelihood(n, prior, mean, ((features - mean[None]) ** 2).sum(), log_volume)

    def at(self, noise: Array) -> Array:
        between = Inverse.cholesky(self.prior, noise / self.rows).log_density(self.mean)
        return between + self._within(noise) + self.log_volume

    def best_noise(self) -> Array:
        path = RidgePath.from_gram(self.prior)

        def losses(noises: Array) -> Array:
            grid = noises / self.rows
            between = path.log_evidence(self.mean[:, None], grid, grid[:, None])
            return -between[:, 0] - self._within(noises)

        return select(losses, _NOISES)

    def _within(self, noise: Array) -> Array:
        n, m = self.rows, len(self.mean)
        return gaussian_log_density(self.scatter, m * math.log(n), m * (n - 1), noise)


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
    jacobian = offsets * xp.exp(xp.maximum(moving - largest, _LEAST_LOG))[:, :, None]
    metric = jacobian.swapaxes(1, 2) @ jacobian
    floor = 10 * xp.finfo(metric.dtype).eps * xp.trace(metric, axis1=1, axis2=2) + ~apart
    log_volume = xp.linalg.slogdet(metric + floor[:, None, None] * np.eye(d))[1].sum() / 2
    log_volume += d * (largest.sum() - 2 * apart.sum() * xp.log(lengthscale))
    return xp.exp(log_features), log_volume
