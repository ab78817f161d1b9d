"""The weighted regressions behind kernel Bayes' rule, and their tuning."""

from functools import partial

import numpy as np

from bayeskme.embeddings.conditioning.density_ratio import DensityRatio
from bayeskme.embeddings.conditioning.problem import Settings
from bayeskme.embeddings.conditioning.resampling import distinct_rows
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.caching import concrete_cache
from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.partition import renumbered
from bayeskme.numerics.precision import Array, namespace
from bayeskme.regression.select import Lattice, select
from bayeskme.regression.smoother import Smoother
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

_EVIDENCE_ROWS = 300  # each evaluation of the evidence is cubic in them
_TUNING_ROWS = 700  # and so is each leave-one-out error
_FLATTENING = 0.3  # the odds of flat shares that the search starts from
_LEAST_FLATTENING = 0.03  # smaller odds count as none
_GAIN = 0.3  # over the effective rows: a smaller fall in the log error is not worth a step
_NEARLY_LINEAR = 4, 0.01  # a multiple of the median lengthscale, and a penalty


class SquaredSmoother(Smoother):
    """The 2013 rule: weights ΛL((ΛL)² + δI)⁻¹Λ l_y, with Λ = diag(`ratios`) and δ = penalty².

    The ratios may be negative, so the system is not symmetric and `Ridge` cannot solve it.
    """

    ratios: Array

    @concrete_cache
    def _operator(self) -> Array:
        product = self.ratios[:, None] * Gram(self.kernel, self.x).dense()
        system = product @ product + self.penalty**2 * np.eye(len(product))
        return namespace(system).linalg.solve(system, product) * self.ratios[None]

    def coefficients(self, centred: Array) -> Array:
        return self._operator.T @ centred

    def pull_back(self, sections: Array) -> Array:
        return self._operator @ sections

    @concrete_cache
    def leverage(self) -> Array:
        return (self._operator * Gram(self.kernel, self.x).dense()).sum(axis=1)


def weighted_smoother(
    problem: Problem, ratio: DensityRatio, method: str, given: Settings, *, flatten: bool
) -> Smoother:
    """The regression under the prior's weights, tuning whatever `given` leaves open."""
    kernel, _, regularization = given
    shares, tuned = problem.shares, regularization is None
    if kernel is None or tuned:
        flatten = flatten and tuned and method == "importance"
        kernel, regularization, shares = _select(
            problem, kernel, regularization, flatten, ratio.reached
        )
    if method == "importance":
        return problem._replace(shares=shares).fit(kernel, regularization, slack=0.1)
    ratios = len(problem.x) * ratio.signed
    if tuned:
        regularization = _select_squared(problem, ratios, kernel, regularization)
    return SquaredSmoother(kernel, problem.x, shares, regularization, ratios, units=problem.units)


def _select(
    problem: Problem, kernel: Kernel | None, given: float | None, flatten: bool, reached: np.ndarray
) -> tuple[Kernel, float, np.ndarray]:
    """The kernel, regularisation and shares with the least weighted leave-one-out error.

    To `flatten` is to mix in shares that ignore `hidden`: a little bias for less variance.
    """
    flat = _flat_shares(problem, reached) if flatten else problem.shares
    sample, sample_flat = _tuning_sample(problem, flat)
    size, sample_size = (1 / (p.shares @ p.shares) for p in (problem, sample))

    def settings(start: tuple, factors: np.ndarray, full: bool) -> tuple[Kernel, float, Array]:
        (widths, penalty), rows = start, size if full else sample_size
        odds = factors[2] * sample_size / rows if flatten and factors[2] > _LEAST_FLATTENING else 0
        shares = problem.shares + odds * flat if full else sample.shares + odds * sample_flat
        scaled = kernel or kernel_with(widths * factors[0], problem.schema)
        return scaled, given or penalty * factors[1] / rows, shares / (1 + odds)

    def loss(start: tuple, factors: np.ndarray) -> float:
        scaled, regularization, shares = settings(start, factors, full=False)
        return sample.loss(sample._replace(shares=shares).fit(scaled, regularization, slack=0.1))

    steps = [1 if kernel else 1.5, 1 if given else 3, 3 if flatten else 1]
    space, found = Lattice([1, 1, _FLATTENING], steps, _GAIN / sample_size, 8 if kernel else 4), []
    for start in [(None, 0.1)] if kernel else _starts(problem):
        factors = select(partial(loss, start), space)
        found.append((loss(start, factors), start, factors))
    return settings(*min(found, key=lambda fit: fit[0])[1:], full=True)


def _starts(problem: Problem) -> list[tuple[np.ndarray, float]]:
    """Lengthscales and penalties to search from: a nearly linear fit, and the evidence's.

    The evidence is of rows drawn by weight, since it would take a small weight for a large noise.
    """
    rows = distinct_rows(problem.x, problem.shares, _EVIDENCE_ROWS)[0]
    drawn = problem.at(rows, np.ones(len(rows)))
    wide = _NEARLY_LINEAR[0] * starting_lengthscale(problem.x, problem.schema)
    return [(wide, _NEARLY_LINEAR[1]), maximize_evidence(drawn, Gaussian())]


def _flat_shares(problem: Problem, reached: np.ndarray) -> np.ndarray:
    """The shares averaged over the `reached` rows with similar `seen`.

    Equal shares would not do: they would swamp the prior wherever it predicts few rows.
    """
    x, equal = problem.x, np.ones(len(problem.x))
    weighted, plain = (distinct_rows(x, w, _EVIDENCE_ROWS) for w in (problem.shares, equal))
    kernel = kernel_with(starting_lengthscale(x[weighted[0]], problem.schema) / 2, problem.schema)
    above, below = (Gram(kernel, x, x[rows]) @ shares for rows, shares in (weighted, plain))
    flat = reached * above / (below + 1 / _EVIDENCE_ROWS)
    return flat / flat.sum()


def _tuning_sample(problem: Problem, flat: np.ndarray) -> tuple[Problem, np.ndarray]:
    """Few enough rows to tune on, and their part of the `flat` shares."""
    if len(problem.x) <= _TUNING_ROWS:
        return problem, flat
    # Mostly where the prior is, but every row that the flat shares use needs a chance too.
    chances = 0.8 * problem.shares + 0.2 * flat
    rows, drawn = distinct_rows(problem.x, chances, _TUNING_ROWS)
    shares, flat = (drawn * w[rows] / chances[rows] for w in (problem.shares, flat))
    return problem.at(rows, shares), flat / flat.sum()


def _select_squared(problem: Problem, ratios: np.ndarray, kernel: Kernel, start: Array) -> float:
    """The 2013 rule has no closed-form leave-one-out error, so hold out folds."""
    rows = distinct_rows(problem.x, np.ones(len(ratios)), _EVIDENCE_ROWS)[0]
    x, targets, shares = problem.x[rows], problem.targets[rows], problem.shares[rows]
    units = None if problem.units is None else renumbered(problem.units[rows])

    def loss(settings: np.ndarray) -> float:
        errors, penalty = np.full(targets.shape[1], 1e-30), len(ratios) * settings[0]
        for kept, held in splits(deal_folds(len(rows), units=units)):
            own = shares[kept] / (shares[kept].sum() + 1e-300)
            fit = SquaredSmoother(kernel, x[kept], own, penalty / len(kept), ratios[rows][kept])
            errors += shares[held] @ (fit.predict(targets[kept], x[held]) - targets[held]) ** 2
        return problem.importance @ np.log(errors)

    return select(loss, Lattice([start], [3], gain=1e-3, reach=6))[0]
