"""The weighted regressions behind kernel Bayes' rule, and their tuning."""

from functools import cached_property, partial

import numpy as np
import scipy

from bayeskme.embeddings.conditioning.density_ratio import DensityRatio, resampled
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array
from bayeskme.regression.select import coordinate_search
from bayeskme.regression.smoother import Smoother, fit_smoother
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

FOLDS = 5
_EVIDENCE_ROWS = 300
_TUNING_ROWS = 700
_FLATTENING = 0.3  # the odds of flat shares that the search starts from


class SquaredSmoother(Smoother):
    """The 2013 rule: weights ΛL((ΛL)² + δI)⁻¹Λ l_y, with Λ = diag(`ratios`) and δ = penalty².

    The ratios may be negative, so the system is not symmetric.
    """

    ratios: np.ndarray

    @cached_property
    def _operator(self) -> np.ndarray:
        product = self.ratios[:, None] * Gram(self.kernel, self.x).dense()
        system = product @ product + self.penalty**2 * np.eye(len(product))
        return scipy.linalg.lu_solve(scipy.linalg.lu_factor(system), product) * self.ratios

    def coefficients(self, centred: Array) -> Array:
        return self._operator.T @ centred

    def pull_back(self, sections: Array) -> Array:
        return self._operator @ sections

    @cached_property
    def leverage(self) -> Array:
        return np.einsum("ij,ij->i", self._operator, Gram(self.kernel, self.x).dense())


def weighted_smoother(
    problem: Problem, ratio: DensityRatio, method: str, given: tuple, *, flatten: bool
) -> Smoother:
    """The regression under the prior's weights, tuning whatever `given` leaves open."""
    kernel, _, regularization = given
    shares, tuned = problem.shares, regularization is None
    if kernel is None or tuned:
        flatten = flatten and tuned and method == "importance"
        kernel, regularization, shares = _tune(problem, kernel, regularization, flatten)
    if method == "importance":
        return fit_smoother(kernel, problem.x, regularization, shares, slack=0.1)
    ratios = len(problem.x) * ratio.signed
    if tuned:
        regularization = _tune_squared(problem, ratios, kernel, regularization)
    return SquaredSmoother(kernel, problem.x, shares, regularization, ratios)


def _tune(
    problem: Problem, kernel: Kernel | None, given: float | None, flatten: bool
) -> tuple[Kernel, float, np.ndarray]:
    """The kernel, regularisation and shares with the least weighted leave-one-out error.

    To `flatten` is to mix in shares that ignore `hidden`: a little bias for less variance.
    """
    flat = _flat_shares(problem) if flatten else problem.shares
    sample, sample_flat = _tuning_sample(problem, flat)
    size, sample_size = (1 / (p.shares @ p.shares) for p in (problem, sample))

    def settings(start: tuple, factors: np.ndarray, full: bool) -> tuple[Kernel, float, Array]:
        (widths, penalty), rows = start, size if full else sample_size
        odds = _FLATTENING * factors[2] * sample_size / rows if flatten and factors[2] > 0.1 else 0
        shares = problem.shares + odds * flat if full else sample.shares + odds * sample_flat
        scaled = kernel or kernel_with(widths * factors[0], problem.schema)
        return scaled, given or penalty * factors[1] / rows, shares / (1 + odds)

    def loss(start: tuple, factors: np.ndarray) -> float:
        scaled, regularization, shares = settings(start, factors, full=False)
        return sample.loss(fit_smoother(scaled, sample.x, regularization, shares, slack=0.1))

    steps = [1 if kernel else 1.5, 1 if given else 3, 3 if flatten else 1]
    found = []
    for start in [(None, 0.1)] if kernel else _starts(problem):
        factors = coordinate_search(
            partial(loss, start), steps, 0.3 / sample_size, 8 if kernel else 4
        )
        found.append((loss(start, factors), start, factors))
    return settings(*min(found, key=lambda fit: fit[0])[1:], full=True)


def _starts(problem: Problem) -> list[tuple[np.ndarray, float]]:
    """Lengthscales and penalties to search from: a nearly linear fit, and the evidence's.

    The evidence is of rows drawn by weight, since it would take a small weight for a large noise.
    """
    rows = resampled(problem.x, problem.shares, _EVIDENCE_ROWS)[2]
    targets = problem.targets[rows] - problem.targets[rows].mean(axis=0)
    shares = np.full(len(rows), 1 / len(rows))
    drawn = problem._replace(x=problem.x[rows], targets=targets, shares=shares)
    return [
        (4 * starting_lengthscale(problem.x, problem.schema), 0.01),
        maximize_evidence(drawn, Gaussian()),
    ]


def _flat_shares(problem: Problem) -> np.ndarray:
    """The shares averaged over rows with similar `seen`.

    Equal shares would not do: they would swamp the prior wherever it predicts few rows.
    """
    x, equal = problem.x, np.ones(len(problem.x))
    weighted, plain = (resampled(x, w, _EVIDENCE_ROWS)[:2] for w in (problem.shares, equal))
    kernel = kernel_with(starting_lengthscale(weighted[0], problem.schema) / 2, problem.schema)
    above, below = (Gram(kernel, x, points) @ shares for points, shares in (weighted, plain))
    flat = above / (below + 1 / _EVIDENCE_ROWS)
    return flat / flat.sum()


def _tuning_sample(problem: Problem, flat: np.ndarray) -> tuple[Problem, np.ndarray]:
    """Few enough rows to tune on, and their part of the `flat` shares."""
    if len(problem.x) <= _TUNING_ROWS:
        return problem, flat
    chances = 0.8 * problem.shares + 0.2 * flat
    x, drawn, rows = resampled(problem.x, chances, _TUNING_ROWS)
    shares, flat = (drawn * w[rows] / chances[rows] for w in (problem.shares, flat))
    sample = problem._replace(x=x, targets=problem.targets[rows], shares=shares / shares.sum())
    return sample, flat / flat.sum()


def _tune_squared(problem: Problem, ratios: np.ndarray, kernel: Kernel, start: float) -> float:
    """The 2013 rule has no closed-form leave-one-out error, so hold out folds."""
    rows = resampled(problem.x, np.ones(len(ratios)), _EVIDENCE_ROWS)[2]
    x, targets, shares = problem.x[rows], problem.targets[rows], problem.shares[rows]
    folds = np.arange(len(rows)) % FOLDS

    def loss(factors: np.ndarray) -> float:
        errors, penalty = np.full(targets.shape[1], 1e-30), len(ratios) * start * factors[0]
        for kept in (folds != fold for fold in range(FOLDS)):
            own = shares[kept] / (shares[kept].sum() + 1e-300)
            fit = SquaredSmoother(kernel, x[kept], own, penalty / kept.sum(), ratios[rows][kept])
            errors += shares[~kept] @ (fit.predict(targets[kept], x[~kept]) - targets[~kept]) ** 2
        return problem.importance @ np.log(errors)

    return start * coordinate_search(loss, [3], 1e-3, 6)[0]
