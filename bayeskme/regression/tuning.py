"""Choosing a regression's kernel and regularisation from the data."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.categorical import Categorical
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Gaussian, Radial
from bayeskme.numerics import checks
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.inverse import Inverse, gaussian_log_density
from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.robust import standardize, z_scores
from bayeskme.numerics.threads import blas_threads
from bayeskme.regression.path import RidgePath
from bayeskme.regression.select import Box, Lattice, Range, select
from bayeskme.regression.smoother import Smoother, fit_smoother

# The most rows that each stage reads, since its cost is cubic in them (or in their rank).
_EVIDENCE_ROWS, _SPECTRAL_ROWS, _EXACT_ROWS, _VALIDATION_ROWS = 400, 700, 2_000, 8_000
# Of each log lengthscale, below and above the median's. Tiny lengthscales with no ridge mimic
# white noise, so the evidence alone would often let them interpolate it.
_PRIOR_WIDTHS = 1.0, 2.0
_STARTS = np.exp([0.0, -1.2, -2.4])  # times the median's: the evidence has a mode at each roughness
_REACH = np.exp([-5.0, 6.0])  # three prior widths above the median's, and five below
_PENALTIES = 1e-7, 1e4  # noise to signal: from interpolating to flat
_STEPS = np.exp([-0.35, -1.6])  # of lengthscale and penalty; more rows afford smaller ones
_NOTICEABLE = 4.0  # a gain in deviance below about two parameters' worth of fit is noise


class Problem(NamedTuple):
    """A regression of `(n, k)` targets on x. `importance` weighs the targets, `shares` the rows."""

    x: Array
    schema: Schema
    targets: Array
    importance: Array
    shares: Array

    @staticmethod
    def of(
        x: Array,
        schema: Schema,
        targets: Array,
        shares: Array | None = None,
        *,
        pooled: bool = False,
    ) -> "Problem":
        """Each target counts equally, whatever its units; or by its variance, if `pooled`."""
        shares = np.full(len(x), 1 / len(x)) if shares is None else shares
        scaled, _, spread = z_scores(targets, shares)
        importance = spread**2 if pooled else 1.0 * (spread > 0)
        return Problem(x, schema, scaled, importance / (importance.sum() + 1e-300), shares)

    def thinned(self, size: int) -> "Problem":
        """At most `size` rows, which do not depend on the order of all."""
        if len(self.x) <= size:
            return self
        rows = standardize(
            namespace(self.x).column_stack([self.x, self.targets[:, :1]])
        ).representatives(size)
        shares = self.shares[rows] / self.shares[rows].sum()
        return self._replace(
            x=self.x[rows], targets=self.targets[rows] - shares @ self.targets[rows], shares=shares
        )

    def loss(self, smoother: Smoother) -> float:
        """The leave-one-out error, averaged over the targets on a log scale."""
        return self.importance @ np.log(self.shares @ smoother.residuals(self.targets) ** 2 + 1e-30)


def tuned_smoother(
    problem: Problem, kernel: Kernel | None, regularization: Array | None
) -> Smoother:
    """Fit a smoother, choosing whichever of the kernel and the regularisation is None.

    The evidence of a few hundred rows sets a lengthscale for each column. Leave-one-out error then
    adapts their common size, and the penalty, to all the rows.
    """
    if kernel is not None and regularization is not None:
        return fit_smoother(kernel, problem.x, regularization, problem.shares)
    remedy = "Give both the kernel and `regularization`, or fit outside `jit`."
    checks.require_concrete(problem, kernel, regularization, what="Tuning", remedy=remedy)
    n = len(problem.x)
    penalty = None if regularization is None else float(n * regularization)
    sample, lengthscale = problem.thinned(_VALIDATION_ROWS), None
    if kernel is None:
        lengthscale, penalty = maximize_evidence(
            sample.thinned(_EVIDENCE_ROWS), Gaussian(), penalty
        )
        kernel = kernel_with(lengthscale, problem.schema)
    else:
        penalty = _best_penalty(sample.thinned(_SPECTRAL_ROWS), kernel)
    if n <= _EVIDENCE_ROWS:
        return fit_smoother(kernel, problem.x, penalty / n, problem.shares)
    best = _descend(sample, kernel, lengthscale, penalty, regularization is None)
    if len(best.x) == n:
        return best
    return fit_smoother(best.kernel, problem.x, best.penalty / n, problem.shares, slack=0.1)


def kernel_with(lengthscale: np.ndarray, schema: Schema, family: Radial | None = None) -> Kernel:
    """A radial kernel, by default Gaussian, in which two different categories are at distance 1."""
    family, xp = family or Gaussian(), namespace(lengthscale)
    numeric = (~schema.nominal).nonzero()[0]
    if len(numeric) == schema.width:
        return family.with_lengthscale(lengthscale, schema.names if schema.named else None)
    factors: list[Kernel] = [
        Categorical(xp.exp(-0.5 / xp.minimum(lengthscale[j], 1e6) ** 2)).on(schema.names[j])
        for j in schema.nominal.nonzero()[0]
    ]
    kernel = (
        family.with_lengthscale(lengthscale[numeric]).on(*schema.select(numeric).names)
        if len(numeric)
        else factors.pop()
    )
    for factor in factors:
        kernel = kernel * factor
    return kernel.bind(schema)


def maximize_evidence(
    problem: Problem, family: Radial, penalty: float | None = None
) -> tuple[np.ndarray, float]:
    """Per-column lengthscales and the noise-to-signal ratio with the best marginal likelihood.

    Each target has its own amplitude. A given `penalty` fixes the ratio.
    """
    start = starting_lengthscale(problem.x, problem.schema)
    if not problem.importance.any():
        return start, penalty or 1.0
    objective, ones = _Evidence(problem, family, start), np.ones(len(start))
    guesses = [np.append(scale * ones, penalty or 0.1) for scale in _STARTS]
    limits = (penalty, penalty) if penalty else _PENALTIES
    low, high = (np.append(r * ones, limit) for r, limit in zip(_REACH, limits, strict=True))
    with blas_threads():
        guess = min(guesses, key=lambda guess: objective.value(np.log(guess))[0])
    best = select(lambda s: objective(np.log(s)), Box(guess, low, high, 40, 1e-5))
    return start * best[:-1], float(best[-1])


class _Evidence:
    """The negative log marginal likelihood per row and its gradient, in the log parameters.

    The gradient is written out (Rasmussen and Williams, 2006, eq. 5.9): JAX would compile it anew
    for each number of rows and columns.
    """

    def __init__(self, problem: Problem, family: Radial, start: np.ndarray) -> None:
        self.profile, self.slope = family.profile, family.slope
        self.categorical = problem.schema.nominal
        self.rows = ((problem.x - np.median(problem.x, axis=0)) / start)[:, ~self.categorical]
        self.mismatches = [c[:, None] != c for c in problem.x[:, self.categorical].T]
        scaling = np.sqrt(len(problem.x) * problem.shares)
        self.outer = np.outer(scaling, scaling)
        self.targets = (scaling[:, None] * problem.targets)[:, problem.importance > 0]
        self.importance = problem.importance[problem.importance > 0]

    def __call__(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.value(logs)
        return value, gradient()

    def value(self, logs: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
        """The value, and a function that goes on to the gradient, which costs more."""
        n, scales, penalty = len(self.rows), np.exp(logs[:-1]), np.exp(logs[-1])
        rows = self.rows / scales[~self.categorical]
        parts = [m / s**2 for m, s in zip(self.mismatches, scales[self.categorical], strict=True)]
        distances = sum(parts, squared_distances(rows, rows, np.ones(())))
        values = self.profile(distances)
        ridge = Inverse.cholesky(values * self.outer, penalty)
        solved = ridge.solve(self.targets)
        fits = (self.targets * solved).sum(axis=0) + 1e-300
        precision = np.where(logs[:-1] < 0, *_PRIOR_WIDTHS) ** -2
        evidence = gaussian_log_density(fits, ridge.log_determinant(), n, None)
        value = -2 * self.importance @ evidence - n * np.log(2 * np.pi)

        def gradient() -> np.ndarray:
            pulls = ridge.inverse()
            pulls -= np.dot(solved * (n * self.importance / fits), solved.T)
            noise, slopes = penalty * pulls.trace(), np.empty(len(scales))
            pulls *= self.outer
            pulls *= self.slope(distances, values)
            slopes[~self.categorical] = -4 * (
                pulls.sum(axis=1) @ rows**2 - ((pulls @ rows) * rows).sum(axis=0)
            )
            slopes[self.categorical] = [-2 * np.vdot(pulls, part) for part in parts]
            return np.append(slopes + 2 * precision * logs[:-1], noise) / n

        return (value + precision @ logs[:-1] ** 2) / n, gradient


def _best_penalty(problem: Problem, kernel: Kernel) -> float:
    """The penalty with the least leave-one-out error."""
    gram = Gram(kernel, problem.x).dense()
    path = RidgePath.from_gram(gram, weights=len(gram) * problem.shares)

    def losses(grid: Array) -> Array:
        return np.log(path.held_out_errors(problem.targets, grid) + 1e-30) @ problem.importance

    low, high = np.multiply(_PENALTIES, path.values.mean() + 1e-30)
    return float(select(losses, Range(low, high, rounds=2)))


def _descend(
    problem: Problem,
    kernel: Kernel,
    lengthscale: np.ndarray | None,
    penalty: float,
    free_penalty: bool,
) -> Smoother:
    """Adapt a subsample's choice to all rows: step each setting while leave-one-out error falls."""

    @lru_cache(maxsize=5)  # the best so far, and the failed steps to each side of it
    def fit(scale: float, ridge: float) -> Smoother:
        scaled = kernel if lengthscale is None else kernel_with(lengthscale * scale, problem.schema)
        return fit_smoother(scaled, problem.x, ridge / len(problem.x), problem.shares, slack=0.1)

    first = fit(1.0, penalty)
    if first.approximation is not first:  # no low rank is accurate, so each step would be slow
        return _descend(problem.thinned(_EXACT_ROWS), kernel, lengthscale, penalty, free_penalty)
    steps = np.where([lengthscale is not None, free_penalty], _STEPS, 1)
    space = Lattice([1.0, penalty], steps, _NOTICEABLE / len(problem.x), reach=8, sweeps=1)
    return fit(*select(lambda settings: problem.loss(fit(*settings).approximation), space))
