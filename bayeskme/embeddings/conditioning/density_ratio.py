"""Weights that make one sample stand for another distribution: kernel mean matching."""

import warnings
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.arguments import optional_kernel, optional_penalty, require_concrete
from bayeskme.embeddings.conditioning.extrapolation import ExtrapolationWarning
from bayeskme.embeddings.distributions import as_embedding
from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.signed import nearest_probabilities
from bayeskme.interop.plots import axes
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.robust import standardize
from bayeskme.regression.smoother import fit_smoother
from bayeskme.regression.tuning import kernel_with

_TUNING_ROWS = 2000
_SCALES = (0.25, 0.5, 1.0, 2.0)
_PENALTIES = np.logspace(-3, 2, 11)
_NOISE = 0.1  # the variance of what gets averaged, relative to its smooth part
_LEAST_SIZE = 10
_DRAW_MISMATCH = 0.4  # m draws from a Gaussian miss it by an MMD² of about this over m


class DensityRatio(eqx.Module):
    """Weights on the rows of a sample, under which it follows a target distribution.

    `weights` are non-negative and sum to 1; n times them estimates the density ratio. `signed`
    is the solution before it is made non-negative. `mismatch` is the MMD² left between the
    weighted rows and the target, under a kernel as wide as the target.
    """

    weights: np.ndarray
    signed: np.ndarray
    kernel: Kernel
    regularization: float
    mismatch: float

    @property
    def effective_sample_size(self) -> float:
        """How many draws from the target would be as good, counting variance and mismatch."""
        return float(1 / (self.weights @ self.weights + self.mismatch / _DRAW_MISMATCH))

    @property
    def reliable(self) -> bool:
        """Whether enough rows carry the weight, and together they resemble the target."""
        return self.effective_sample_size >= _LEAST_SIZE

    @property
    def overlap(self) -> str:
        """The figure behind `reliable`, in words."""
        return (
            f"effective sample size {self.effective_sample_size:,.1f} of {len(self.weights):,} "
            f"(at least {_LEAST_SIZE} needed)"
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the ratios from the largest to the smallest."""
        ax = axes(ax)
        ax.plot(-np.sort(-self.weights) * len(self.weights))
        ax.axhline(1, color="0.3", linewidth=0.8)
        ax.set(xlabel="rows, ranked by weight", ylabel="density ratio")
        return ax

    def __repr__(self) -> str:
        verdict = "\n  NOT RELIABLE: the rows do not cover the target" * (not self.reliable)
        return f"Density ratio: {self.overlap}{verdict}"


def density_ratio(
    x: Any, target: Any, *, kernel: Kernel | None = None, regularization: float | None = None
) -> DensityRatio:
    """Weigh the rows of `x` so that they follow `target`.

    Args:
        x: The sample.
        target: An `Embedding`, under any kernel, or a NumPyro distribution.
        kernel: The kernel whose means are matched; None selects a Gaussian one.
        regularization: λ in K + nλI; None selects it from the data.
    """
    points, schema = read(x, "x")
    checks.enough_rows(len(points), "x", 2, "a density ratio")
    ratio = fit_ratio(
        points,
        schema,
        read_distribution(target, "target", points, schema),
        optional_kernel(kernel, "kernel", schema),
        optional_penalty(regularization, "regularization"),
    )
    if not ratio.reliable:
        message = f"`x` does not cover `target`: {ratio.overlap}. Add rows where it has its mass."
        warnings.warn(message, ExtrapolationWarning, stacklevel=2)
    return ratio


def fit_ratio(
    x: np.ndarray,
    schema: Schema,
    target: Embedding,
    kernel: Kernel | None = None,
    regularization: float | None = None,
) -> DensityRatio:
    """`density_ratio` for a clean matrix and a target from `read_distribution`. Does not warn.

    The weights are (K + nλI)⁻¹ μ(x), which is KuLSIF at the rows, projected onto the simplex.
    """
    cloud = condensed(target.discretized(1024))
    own = starting_lengthscale(resampled(cloud.points, abs(cloud.weights), 512)[0], schema)
    # A column in which the target is constant has no width of its own.
    pooled = starting_lengthscale(np.concatenate([x, cloud.points[:1]]), schema)
    widths = np.where(np.isfinite(own), own, pooled / 4)
    if kernel is None or regularization is None:
        penalties = _PENALTIES if regularization is None else np.array([len(x) * regularization])
        rows = x[standardize(x).representatives(_TUNING_ROWS)]
        narrowest = np.minimum(widths, pooled)
        kernels = [kernel] if kernel else [kernel_with(s * narrowest, schema) for s in _SCALES]
        kernel, penalty = _best_match(rows, cloud, kernels, penalties, narrowest)
        regularization = penalty / len(x)
    smoother = fit_smoother(kernel, x, regularization, slack=0.1)
    signed = smoother.weights(target.under(kernel).at(smoother.basis)[:, None])[0]
    weights = nearest_probabilities(signed)
    judge = kernel_with(widths, schema)
    gap = condensed(Embedding(judge, x, weights, target.schema)) - cloud.under(judge)
    return DensityRatio(weights, signed, kernel, regularization, max(float(gap.squared_norm()), 0))


def _best_match(
    x: np.ndarray, target: Embedding, kernels: list[Kernel], penalties: np.ndarray, widths: Any
) -> tuple[Kernel, float]:
    """The settings with the least expected squared error in the mean of a noisy, smooth function.

    That is MMD² + noise Σw². Unlike held-out least squares, it stays bounded where the target
    has no rows near it, and it judges the weights after they are made non-negative.
    """
    candidates = []
    for kernel in kernels:
        factor = pivoted_cholesky(Gram(kernel, x), tolerance=1e-4, max_rank=300).factor
        ridge, values = Inverse.low_rank(factor, 1.0), target.under(kernel).at(x)
        candidates += [ridge.with_penalty(penalty).solve(values) for penalty in penalties]
    weights = nearest_probabilities(np.array(candidates))
    risk = _NOISE * (weights**2).sum(axis=1)
    for scale in (0.4, 1.0):
        judge = kernel_with(scale * widths, target.schema)
        risk += Gram(judge, x).quadratic(weights.T) / 2 - weights @ target.under(judge).at(x)
    which, penalty = divmod(int(risk.argmin()), len(penalties))
    return kernels[which], float(penalties[penalty])


def condensed(embedding: Embedding) -> Embedding:
    """Nearly the same embedding on few enough points for quadratic work."""
    if len(embedding.points) <= 2 * _TUNING_ROWS:
        return embedding
    weights = embedding.weights
    points, shares, rows = resampled(embedding.points, abs(weights), _TUNING_ROWS)
    signed = shares * np.sign(weights[rows])
    return Embedding(embedding.kernel, points, signed * abs(weights).sum(), embedding.schema)


def resampled(
    points: np.ndarray, weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At most `size` distinct rows that stand for weighted ones: points, shares and indices."""
    order = standardize(points).row_order()
    cumulative = weights[order].cumsum()
    picks = cumulative.searchsorted((np.arange(size) + 0.382) / size * cumulative[-1])
    positions, counts = np.unique(picks, return_counts=True)
    return points[order[positions]], counts / size, order[positions]


def read_distribution(value: Any, name: str, x: np.ndarray, schema: Schema) -> Embedding:
    """One embedding or NumPyro distribution, with mass 1, in the columns of x."""
    require_concrete(x, value)
    source = as_embedding(value, None, name)
    if source.weights.size != len(source.points):
        raise ValueError(
            f"`{name}` is a batch of embeddings, of shape {source.weights.shape[:-1]}. Pass one, "
            "such as `e.with_weights(e.weights[0])`."
        )
    weights = source.weights.ravel()
    if not weights.sum() > 1e-9 * abs(weights).sum():
        raise ValueError(
            f"`{name}` has total weight {weights.sum():.3g}, so it is no distribution. Give "
            "weights with a positive sum."
        )
    reference = Embedding(source.kernel, x, np.ones(len(x)), schema)
    return reference.aligned(source.with_weights(weights / weights.sum()), name)
