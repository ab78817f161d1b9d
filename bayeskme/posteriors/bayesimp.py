"""The Bayesian conditional embedding and two-stage posterior of BayesIMP (Chau et al., 2021)."""

from functools import partial
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding, require_conditional
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read, read_vector
from bayeskme.numerics.inverse import CholeskyInverse, Inverse
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.numerics.robust import standardize
from bayeskme.posteriors.conjugate import ConditionedProcess
from bayeskme.posteriors.flaxman import Convolved
from bayeskme.posteriors.process import GaussianProcess
from bayeskme.regression.select import minimize_on_log_grid

_LIMIT = 5_000  # rows in each stage
_EVIDENCE_ROWS = 200


class TwoStagePosterior(GaussianProcess):
    """The function posterior over the mean outcome given x that `bayes_imp` returns.

    Its intervals state the model's belief; they are not calibrated error bars.
    """

    # With α(x) = (K + nλI)⁻¹ k_x, the mean is centre + α(x) @ fitted, and the covariance is
    # α(x)ᵀ features spread featuresᵀ α(x') + prior k(x, x') - explained k_xᵀ α(x').
    kernel_x: Kernel
    kernel_y: Kernel
    x: Array
    ridge: Inverse
    centre: Array
    fitted: Array
    features: Array
    spread: Array
    prior: Array
    explained: Array
    columns: Schema = eqx.field(static=True)

    @property
    def schema(self) -> Schema:
        return self.columns

    @property
    def sites(self) -> Array:
        return self.x

    @property
    def label(self) -> str:
        return "mean_outcome"

    def mean_at(self, z: Array) -> Array:
        return self.centre + Gram(self.kernel_x, z, self.x) @ self.ridge.solve(self.fitted)

    def variance_at(self, z: Array) -> Array:
        gram = Gram(self.kernel_x, z, self.x)

        def changes(block: Array) -> Array:
            left, right = self._factors(block.T)
            return (left * right).sum(axis=0)

        change = gram.map_row_blocks(changes)
        return namespace(change).maximum(self.prior * gram.diagonal() + change, 0)

    def covariance_at(self, z: Array) -> Array:
        left, right = self._factors(Gram(self.kernel_x, self.x, z).dense())
        change = left.T @ right
        return self.prior * Gram(self.kernel_x, z).dense() + (change + change.T) / 2

    def _factors(self, sections: Array) -> tuple[Array, Array]:
        weights = self.ridge.solve(sections)
        second = self.features @ (self.spread @ (self.features.T @ weights))
        return weights, second - self.explained * sections

    def __repr__(self) -> str:
        return (
            f"BayesIMP posterior over the mean outcome given x, from {len(self.x):,} rows\n"
            f"  kernel_x  {self.kernel_x}\n  kernel_y  {self.kernel_y}\n"
            "  Its intervals state the model's belief; they are not calibrated error bars."
        )


def bayes_imp(conditional: ConditionalEmbedding, y: Any, outcome: Any) -> TwoStagePosterior:
    """A function posterior over x ↦ E[f(Y) | x], when f is learned from a second data set.

    Args:
        conditional: Y given x. Its lengthscales are kept; BayesIMP's evidence chooses the rest.
        y: Further rows of Y.
        outcome: f plus noise, at each of those rows.
    """
    kernel_y = _checked_kernel(require_conditional(conditional))
    sites = read(y, "y", conditional.schema_y)[0]
    values = read_vector(outcome, "outcome", len(sites))
    if is_traced(conditional, sites, values):
        raise TypeError("`bayes_imp` needs concrete data: fit outside `jit`.")
    checks.enough_rows(len(sites), "y", 3, "the second stage")
    checks.dense_size(len(sites), "BayesIMP", "Pass a subsample of `y` and `outcome`.", _LIMIT)
    pooled, centred = np.concatenate([conditional.y, sites]), values - values.mean()
    if conditional.given[1] is None:
        kernel_y = _best_output_kernel(kernel_y, pooled, sites, centred)
    prior = convolved(kernel_y, pooled)
    kernel_x, ridge = first_stage(conditional, kernel_y, prior)

    # Functions are written in an orthonormal basis of the Hilbert space, where L⁻¹ is the identity.
    basis = pivoted_cholesky(Gram(kernel_y, pooled), tolerance=1e-8)
    pivots, whitener = pooled[basis.pivots], np.linalg.inv(basis.root)
    marginal = whitener @ Gram(prior, pivots).dense() @ whitener.T
    first, second = (whitener @ Gram(prior, pivots, at).dense() for at in (conditional.y, sites))

    _, amplitude, ratio = regression_evidence(prior, sites, centred)
    regression = Inverse.cholesky(Gram(prior, sites).dense(), ratio)
    f_mean = second @ regression.solve(centred)
    f_covariance = amplitude * (marginal - second @ regression.solve(second.T))
    f_moment = f_covariance + np.outer(f_mean, f_mean)

    interpolated = _interpolator(prior, conditional.y).solve(first.T)
    features = Gram(kernel_y, conditional.y) @ interpolated
    return TwoStagePosterior(
        kernel_x,
        kernel_y,
        conditional.x,
        ridge,
        centre=values.mean(),
        fitted=features @ f_mean,
        features=features,
        spread=f_covariance,
        prior=(marginal * f_moment).sum(),
        explained=(first @ interpolated * f_moment).sum(),
        columns=conditional.schema_x,
    )


def embedding_posterior(conditional: ConditionalEmbedding, z: Array) -> ConditionedProcess:
    """μ ~ GP(0, k ⊗ r), seen at the training outputs, at the single clean row z."""
    kernel_y, y = _checked_kernel(conditional), conditional.y
    prior = convolved(kernel_y, y)
    kernel_x, ridge = first_stage(conditional, kernel_y, prior)
    section = Gram(kernel_x, conditional.x, z).dense()[:, 0]
    weights, variance = ridge.solve(section), Gram(kernel_x, z).diagonal()[0] + 1e-30
    scaled = prior * variance
    interpolator = _interpolator(scaled, y)
    mean = Embedding(
        scaled, y, interpolator.solve(Gram(kernel_y, y) @ weights), conditional.schema_y
    )
    return ConditionedProcess(
        "bayesimp", kernel_y, mean, interpolator, section @ weights / variance
    )


def convolved(kernel: Gaussian, y: Array) -> Convolved:
    """The kernel's convolution with itself, under a window that holds the rows of y."""
    xp = namespace(kernel, y)
    unit = xp.broadcast_to(kernel.lengthscale, y.shape[1:])
    # The prior all but rules out a row outside the window, which would then swamp the evidence.
    furthest = abs((y - y.mean(axis=0)) / unit).max()
    width = xp.maximum(2 * xp.maximum((y.std(axis=0) / unit).max(), 1), furthest)
    return Convolved(np.float64(1), width, y.mean(axis=0), unit)


def first_stage(
    conditional: ConditionalEmbedding, kernel_y: Kernel, prior: Kernel
) -> tuple[Kernel, Inverse]:
    """The input kernel and the factorised K + nλI."""
    kernel, _, regularization = conditional.given
    penalty = None if regularization is None else len(conditional.x) * regularization
    if kernel is None or penalty is None:
        if is_traced(conditional):
            raise TypeError("BayesIMP cannot be tuned under `jit`: give `kernel_x` and λ.")
        kernel, penalty = _maximize_evidence(conditional, kernel_y, prior, penalty)
    return kernel, Inverse.cholesky(Gram(kernel, conditional.x).dense(), penalty)


def _maximize_evidence(
    conditional: ConditionalEmbedding, kernel_y: Kernel, prior: Kernel, penalty: float | None
) -> tuple[Kernel, float]:
    """Minimise m log det K_λ + tr(K_λ⁻¹ L R⁻¹ L) over K's amplitude and λ, where left open.

    m counts the directions of R that rise above its jitter. The others hold no data, and
    counting them would drive λ to 0.
    """
    rows = _evidence_rows(conditional.x, conditional.y)
    x, y = conditional.x[rows], conditional.y[rows]
    interpolator, outputs = _interpolator(prior, y), Gram(kernel_y, y).dense()
    count = len(y) - interpolator.penalty * interpolator.inverse_diagonal().sum()
    values, vectors = np.linalg.eigh(outputs @ interpolator.solve(outputs) / count)
    kept, kernel = values > 1e-10 * values[-1], conditional.kernel_x
    targets, size = vectors[:, kept] * values[kept] ** 0.5, values.mean()
    spectrum = Inverse.spectral(Gram(kernel, x).dense(), 1.0)
    squares = ((spectrum.vectors.T @ targets) ** 2).sum(axis=1)

    def losses(amplitudes: Array, noises: Array) -> Array:
        variances = np.outer(amplitudes, spectrum.values) + np.reshape(noises, (-1, 1))
        return (np.log(variances) + squares / variances).sum(axis=1)

    def amplitudes(ratios: Array) -> Array:
        return (squares / (spectrum.values + ratios[..., None])).mean(axis=-1)

    if conditional.given[0] is not None:
        return kernel, minimize_on_log_grid(partial(losses, 1.0), 1e-5 * size, 20 * size)
    if penalty is not None:
        scaled = minimize_on_log_grid(lambda a: losses(a, penalty), 1e-4 * size, 20 * size)
        return kernel * scaled, penalty
    ratio = minimize_on_log_grid(lambda r: losses(amplitudes(r), r * amplitudes(r)), 1e-6, 1e3)
    return kernel * amplitudes(ratio), ratio * amplitudes(ratio)


def regression_evidence(prior: Kernel, y: Array, centred: Array) -> tuple[float, float, float]:
    """The least -2 log evidence of a GP regression, its amplitude, and its noise ratio."""
    rows = _evidence_rows(y, centred)
    spectrum = Inverse.spectral(Gram(prior, y[rows]).dense(), 1.0)
    squares, scale = (centred[rows] @ spectrum.vectors) ** 2, spectrum.values.mean()

    def amplitudes(ratios: Array) -> Array:
        return (squares / (spectrum.values + ratios[..., None])).mean(axis=-1) + 1e-300

    def losses(ratios: Array) -> Array:
        log_determinant = np.log(spectrum.values + ratios[..., None]).sum(axis=-1)
        return len(rows) * np.log(amplitudes(ratios)) + log_determinant

    ratio = minimize_on_log_grid(losses, 1e-7 * scale, 1e3 * scale)
    return losses(ratio), amplitudes(ratio), ratio


def _best_output_kernel(start: Gaussian, pooled: Array, y: Array, centred: Array) -> Gaussian:
    """The second stage decides: in the first, another kernel would mean other data."""
    kernels = [start.with_lengthscale(s * start.lengthscale) for s in np.geomspace(2, 0.07, 10)]
    rows = _evidence_rows(y, centred)
    sample = y[rows], centred[rows]
    return min(kernels, key=lambda k: regression_evidence(convolved(k, pooled), *sample)[0])


def _evidence_rows(*columns: Array) -> np.ndarray:
    return standardize(np.column_stack(columns)).representatives(_EVIDENCE_ROWS)


def _interpolator(prior: Kernel, y: Array) -> CholeskyInverse:
    """R⁻¹, with the jitter that so smooth a kernel needs."""
    matrix = Gram(prior, y).dense()
    return Inverse.cholesky(matrix, 1e-11 * matrix.trace())


def _checked_kernel(conditional: ConditionalEmbedding) -> Gaussian:
    checks.dense_size(len(conditional.y), "BayesIMP", "The default model has no limit.", _LIMIT)
    kernel = conditional.kernel_y
    if not isinstance(kernel, Gaussian):
        raise TypeError(f"BayesIMP needs numeric `y` and a Gaussian `kernel_y`, not {kernel}.")
    return kernel
