"""Weights that make one sample stand for another distribution: kernel mean matching."""

from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.arguments import optional_kernel, optional_penalty, require_given
from bayeskme.embeddings.conditioning.extrapolation import warn
from bayeskme.embeddings.conditioning.resampling import condensed, weighted_lengthscale
from bayeskme.embeddings.distributions import as_embedding
from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.signed import nearest_probabilities
from bayeskme.interop.plots import axes
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics import checks
from bayeskme.numerics.caching import concrete_cache
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.precision import Array, broadcasting, is_traced, namespace
from bayeskme.numerics.robust import standardize
from bayeskme.regression.select import Range, select
from bayeskme.regression.smoother import fit_smoother
from bayeskme.regression.tuning import kernel_with

_TUNING_ROWS = 2000  # the search is quadratic in them
_CLOUD = 1024  # points that stand for each Gaussian of the target
_SCALES = 0.25, 0.5, 1.0, 2.0  # of the median lengthscale
_PENALTIES = Range(1e-3, 1e2, size=11, rounds=1)
_TEST_SCALES = 0.4, 1.0  # of the functions whose means should match: a rough kind and a smooth one
_OUT_OF_REACH = 1e-12  # of the largest kernel mean: over seven lengthscales from the target
_NOISE = 0.1  # the variance of what gets averaged, relative to its smooth part
_LEAST_SIZE = 10  # fewer draws give not even a rough standard deviation
_DRAW_MISMATCH = 0.4  # m draws from a Gaussian miss it by an MMD² of about this over m


class DensityRatio(Summarized, eqx.Module):
    """Weights on the rows of a sample, under which it follows a target distribution.

    `weights` are non-negative and sum to 1; n times them estimates the density ratio. `signed`
    is the solution before it is made non-negative.
    """

    weights: Array
    signed: Array
    reached: np.ndarray  # false for a row so far from the target that it must have no weight
    kernel: Kernel
    regularization: Array
    _target: "_Target"

    @concrete_cache
    @broadcasting()
    def mismatch(self) -> Array:
        """The MMD² left between the weighted rows and the target, under a kernel as wide as it."""
        cloud = self._target.cloud
        kernel = kernel_with(self._target.lengthscale, cloud.schema)
        rows = condensed(
            Embedding(kernel, self._target.x, self.weights, cloud.schema), 2 * _TUNING_ROWS
        )
        square = (rows - cloud.under(kernel)).squared_norm()
        return namespace(square).maximum(square, 0)

    @property
    def effective_sample_size(self) -> Array:
        """How many draws from the target would be as good, counting variance and mismatch."""
        size = 1 / (self.weights @ self.weights + self.mismatch / _DRAW_MISMATCH)
        return size if is_traced(size) else float(size)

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

    def _summary(self) -> Summary:
        problems = ["the rows do not cover the target"] * (not self.reliable)
        return Summary(f"Density ratio: {self.overlap}", problems=problems)


@broadcasting()
def density_ratio(
    x: Any, target: Any, *, kernel: Kernel | None = None, regularization: float | None = None
) -> DensityRatio:
    """Weigh the rows of `x` so that they follow `target`, by kernel mean matching.

    The weights are (K + nλI)⁻¹ μ(x), which is KuLSIF at the rows, projected onto the simplex. It
    works under `jit`, `grad` and `vmap` if `kernel` and `regularization` are given.

    Args:
        x: The sample.
        target: An `Embedding`, under any kernel, or a NumPyro distribution.
        kernel: The kernel whose means are matched; None selects a Gaussian one.
        regularization: λ in K + nλI; None selects it from the data.
    """
    points, schema = read(x, "x")
    checks.enough_rows(len(points), "x", 2, "a density ratio")
    target = read_distribution(target, "target", points, schema)
    kernel = optional_kernel(kernel, "kernel", schema)
    regularization = optional_penalty(regularization, "regularization")
    require_given((points, target), kernel=kernel, regularization=regularization)
    ratio = fit_ratio(points, target, kernel, regularization)
    if not is_traced(ratio) and not ratio.reliable:
        warn(f"`x` does not cover `target`: {ratio.overlap}. Add rows where it has its mass.")
    return ratio


def fit_ratio(
    x: Array, target: Embedding, kernel: Kernel | None, regularization: Array | None
) -> DensityRatio:
    """`density_ratio` for a clean matrix and a target from `read_distribution`. Does not warn."""
    goal = _Target(target, x)
    reached = np.ones(len(x), bool)
    if kernel is None or regularization is None:
        kernel, regularization = _select(x, goal, kernel, regularization)
        reached = goal.reaches(kernel)
    smoother = fit_smoother(kernel, x, regularization, slack=0.1)
    signed = smoother.weights(target.under(kernel).at(smoother.basis)[:, None])[0]
    signed = signed * reached / (signed @ reached)
    weights = nearest_probabilities(signed)
    return DensityRatio(weights * reached, signed, reached, kernel, regularization, goal)


class _Target(eqx.Module):
    """A distribution beside the rows x that are to follow it, with what tuning and checks share."""

    embedding: Embedding
    x: Array

    @concrete_cache
    def cloud(self) -> Embedding:
        return condensed(self.embedding.discretized(_CLOUD), 2 * _TUNING_ROWS)

    def reaches(self, kernel: Kernel) -> np.ndarray:
        """Which rows the kernel ties to the target at all, or all rows if too few are.

        The others would keep a tiny weight, through which one wild value would rule a mean.
        """
        cloud = self.cloud.with_weights(abs(self.cloud.weights))
        values = abs(cloud.under(kernel).at(self.x))
        near = values >= _OUT_OF_REACH * values.max()
        return near | (near.sum() < _LEAST_SIZE) | (kernel.bounds is None)

    @concrete_cache
    def sample_lengthscale(self) -> Array:
        """One point of the target joins x, so that a constant column of x may still differ."""
        rows = namespace(self).concatenate([self.x, self.cloud.points[:1]])
        return starting_lengthscale(rows, self.embedding.schema)

    @concrete_cache
    def lengthscale(self) -> Array:
        """The target's own; in a column where it is constant, a fraction of the sample's."""
        xp, own = namespace(self), weighted_lengthscale(self.cloud)
        return xp.where(xp.isfinite(own), own, self.sample_lengthscale * min(_SCALES))


def _select(
    x: np.ndarray, target: _Target, given: Kernel | None, regularization: float | None
) -> tuple[Kernel, float]:
    """The settings with the least expected squared error in the mean of a noisy, smooth function.

    That is MMD² + noise Σw². Unlike held-out least squares, it stays bounded where the target
    has no rows near it, and it judges the weights after they are made non-negative.
    """
    rows, cloud = x[standardize(x).representatives(_TUNING_ROWS)], target.cloud
    widths = np.minimum(target.lengthscale, target.sample_lengthscale)
    tests = [kernel_with(scale * widths, cloud.schema) for scale in _TEST_SCALES]
    fixed = regularization and len(x) * regularization
    penalties = Range(fixed, fixed, size=1, rounds=1) if fixed else _PENALTIES
    kernels = [given] if given else [kernel_with(s * widths, cloud.schema) for s in _SCALES]
    winners: dict[float, int] = {}  # the best kernel at each penalty

    def solutions(kernel: Kernel, grid: np.ndarray) -> list[np.ndarray]:
        factor = pivoted_cholesky(Gram(kernel, rows), tolerance=1e-4, max_rank=300).factor
        inverse, values = Inverse.low_rank(factor, 1.0), cloud.under(kernel).at(rows)
        return [inverse.with_penalty(penalty).solve(values) for penalty in grid]

    def risks(grid: np.ndarray) -> np.ndarray:
        w = nearest_probabilities(np.concatenate([solutions(kernel, grid) for kernel in kernels]))
        gaps = [Gram(k, rows).quadratic(w.T) - 2 * w @ cloud.under(k).at(rows) for k in tests]
        table = (np.mean(gaps, axis=0) + _NOISE * (w**2).sum(axis=1)).reshape(len(kernels), -1)
        winners.update(zip(grid, table.argmin(axis=0), strict=True))
        return table.min(axis=0)

    penalty = select(risks, penalties)
    return kernels[winners[penalty]], float(penalty / len(x))


def read_distribution(value: Any, name: str, x: Array, schema: Schema) -> Embedding:
    """One embedding or NumPyro distribution, with mass 1, in the columns of x."""
    source = as_embedding(value, Gaussian(), name)  # only the points and weights are used
    if source.weights.size != len(source.points):
        raise ValueError(
            f"`{name}` is a batch of embeddings, of shape {source.weights.shape[:-1]}. Pass one, "
            "such as `e.with_weights(e.weights[0])`."
        )
    weights = source.weights.ravel()
    if not is_traced(weights) and not weights.sum() > 1e-9 * abs(weights).sum():
        raise ValueError(
            f"`{name}` has total weight {weights.sum():.3g}, so it is no distribution. Give "
            "weights with a positive sum."
        )
    reference = Embedding(source.kernel, x, np.ones(len(x)), schema)
    return reference.aligned(source.with_weights(weights / weights.sum()), name)
