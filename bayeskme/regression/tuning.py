"""Choosing a regression's kernel and regularisation from the data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.categorical import Categorical
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Gaussian, Radial
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.numerics.robust import standardize
from bayeskme.numerics.threads import blas_threads
from bayeskme.regression.select import minimize_on_log_grid
from bayeskme.regression.smoother import Smoother, fit_smoother

_EVIDENCE_ROWS = 400
_VALIDATION_ROWS = 8_000
_EXACT_ROWS = 2_000
_SPECTRAL_ROWS = 700
# Of each log lengthscale, below and above the median's. Tiny lengthscales with no ridge mimic
# white noise, so the evidence alone would often let them interpolate it.
_PRIOR_WIDTHS = 1.0, 2.0
_LEAST_PENALTY = 1e-7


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
        xp, centred = namespace(targets, shares), targets - shares @ targets
        variance = shares @ centred**2
        varies = variance > (1e-14 * xp.abs(targets).max(axis=0)) ** 2
        importance = variance * varies if pooled else 1.0 * varies
        scaled = centred * varies / xp.sqrt(xp.where(varies, variance, 1))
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
    """Fit a smoother, choosing whichever of the kernel and the regularisation is None."""
    if kernel is not None and regularization is not None:
        return fit_smoother(kernel, problem.x, regularization, problem.shares)
    if kernel is None and is_traced(problem.x, problem.targets, problem.shares, regularization):
        raise TypeError(
            "Lengthscales cannot be tuned on traced data: pass the kernel, or fit outside `jit`."
        )
    n = len(problem.x)
    penalty = None if regularization is None else n * regularization
    sample, lengthscale = problem.thinned(_VALIDATION_ROWS), None
    if kernel is None:
        lengthscale, penalty = maximize_evidence(
            sample.thinned(_EVIDENCE_ROWS), Gaussian(), penalty
        )
        kernel = kernel_with(lengthscale, problem.schema)
    else:
        penalty = _best_penalty(sample.thinned(_SPECTRAL_ROWS), kernel)
    if n <= _EVIDENCE_ROWS or is_traced(penalty):
        return fit_smoother(kernel, problem.x, penalty / n, problem.shares)
    best = _descend(sample, kernel, lengthscale, penalty, regularization is None)
    if len(best.x) == n:
        return best
    return fit_smoother(best.kernel, problem.x, best.penalty / n, problem.shares, slack=0.1)


def kernel_with(lengthscale: np.ndarray, schema: Schema, family: Radial | None = None) -> Kernel:
    """A radial kernel, by default Gaussian, in which two different categories are at distance 1."""
    family, xp = family or Gaussian(), namespace(lengthscale)
    numeric = (~schema.categorical).nonzero()[0]
    if len(numeric) == schema.width:
        return family.with_lengthscale(lengthscale, schema.names if schema.named else None)
    factors: list[Kernel] = [
        Categorical(xp.exp(-0.5 / xp.minimum(lengthscale[j], 1e6) ** 2)).on(schema.names[j])
        for j in schema.categorical.nonzero()[0]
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
    objective = _Evidence(problem, family, start)
    ratio = np.log(penalty or 0.1)
    guesses = [np.append(np.full(len(start), scale), ratio) for scale in (0.0, -1.2, -2.4)]
    limits = (ratio, ratio) if penalty else (np.log(_LEAST_PENALTY), np.log(1e4))
    with blas_threads():
        best = scipy.optimize.minimize(
            objective,
            min(guesses, key=lambda guess: objective.value(guess)[0]),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-5.0, 6.0)] * len(start) + [limits],
            options={"maxfun": 40, "ftol": 1e-5},
        ).x
    return start * np.exp(best[:-1]), float(np.exp(best[-1]))


class _Evidence:
    """The negative log marginal likelihood per row and its gradient, in the log parameters."""

    def __init__(self, problem: Problem, family: Radial, start: np.ndarray) -> None:
        self.profile, self.slope = family.profile, family.slope
        self.categorical = problem.schema.categorical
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
        value = n * self.importance @ np.log(fits / n) + ridge.log_determinant()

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

        return 1 + (value + precision @ logs[:-1] ** 2) / n, gradient


def _best_penalty(problem: Problem, kernel: Kernel) -> Array:
    """The penalty with the least leave-one-out error, from one eigendecomposition."""
    scaling = (len(problem.x) * problem.shares) ** 0.5
    spectrum = Inverse.spectral(Gram(kernel, problem.x).dense(), 1.0, scaling)
    xp, vectors = namespace(spectrum, problem.targets), spectrum.vectors
    projected = vectors.T @ (scaling[:, None] * problem.targets)

    def losses(penalties: Array) -> Array:
        inverse = 1 / (spectrum.values + penalties[:, None])
        residuals = (
            vectors @ (inverse[:, :, None] * projected) / (inverse @ vectors.T**2)[:, :, None]
        )
        return xp.log((residuals**2).mean(axis=1) + 1e-30) @ problem.importance

    scale = spectrum.values.mean() + 1e-30
    return minimize_on_log_grid(losses, _LEAST_PENALTY * scale, 1e4 * scale, rounds=2)


def _descend(
    problem: Problem,
    kernel: Kernel,
    lengthscale: np.ndarray | None,
    penalty: float,
    free_penalty: bool,
) -> Smoother:
    """Adapt a subsample's choice to all rows: step each setting while leave-one-out error falls."""

    def attempt(logs: np.ndarray) -> tuple[float, Smoother]:
        scaled = (
            kernel
            if lengthscale is None
            else kernel_with(lengthscale * np.exp(logs[0]), problem.schema)
        )
        regularization = penalty * np.exp(logs[1]) / len(problem.x)
        smoother = fit_smoother(scaled, problem.x, regularization, problem.shares, slack=0.1)
        return problem.loss(smoother.economical), smoother

    at = np.zeros(2)
    loss, best = attempt(at)
    if best.economical is not best:  # no low rank is accurate, so each step would be slow
        return _descend(problem.thinned(_EXACT_ROWS), kernel, lengthscale, penalty, free_penalty)
    # A gain below about two parameters' worth of fit is noise.
    threshold = 4 / len(problem.x)
    steps = [np.array([-0.35, 0.0])] * (lengthscale is not None) + [
        np.array([0.0, -1.6])
    ] * free_penalty
    for step in steps:
        for direction in (step, -step):
            moves = 0
            while moves < 8 and (trial := attempt(at + direction))[0] < loss - threshold:
                (loss, best), at, moves = trial, at + direction, moves + 1
            if moves:
                break
    return best
