"""Kernel Bayes' rule: the distribution of a hidden quantity given a seen one, under a new prior."""

import warnings
from functools import cached_property, partial
from typing import Any

import equinox as eqx
import numpy as np
import scipy

from bayeskme.embeddings.conditional import ConditionalEmbedding, is_column
from bayeskme.embeddings.density_ratio import (
    DensityRatio,
    fit_ratio,
    lengthscales,
    optional_kernel,
    optional_penalty,
    read_distribution,
    require_concrete,
    resampled,
)
from bayeskme.embeddings.extrapolation import ExtrapolationWarning
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.kernels.tuning import Problem, kernel_with, maximize_evidence
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read, same_length
from bayeskme.numerics.lowrank import principal_features
from bayeskme.numerics.optimize import coordinate_search
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.numerics.smoother import Smoother, fit_smoother

_EVIDENCE_ROWS = 300
_TUNING_ROWS = 700
_FLATTENING = 0.3  # the odds of flat shares that the search starts from
_SQUARED_ROWS = 5000
_FOLDS = 5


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


class BayesRule(ConditionalEmbedding):
    """The posterior of the hidden quantity (`y`) given the seen one (`x`). See `bayes_rule`.

    `ratio` holds the weights that turn the training rows into the prior.
    """

    ratio: DensityRatio
    method: str = eqx.field(static=True)
    reliable: bool = eqx.field(static=True)  # whether the training rows cover the prior

    @property
    def effective_sample_size(self) -> float:
        """How many pairs drawn under the prior the training pairs are worth."""
        return self.ratio.effective_sample_size

    def outside(self, z: Array) -> Array:
        """Which rows are far from what the prior predicts; all, if the prior is not covered."""
        kernel, points, counts = self._predicted
        return super().outside(z) | (Gram(kernel, z, points) @ counts < 0.01) | (not self.reliable)

    def retuned(self, targets: Array, *, pooled: bool = False) -> Smoother:
        if is_traced(self, targets):
            return self.smoother
        problem = Problem.of(self.x, self.schema_x, targets, self.ratio.weights, pooled=pooled)
        return _smoother(problem, self.ratio, self.method, self.given, flatten=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the posterior mean of the first hidden column."""
        ax = super().plot(ax)
        if not self.reliable:
            ax.set_title("NOT RELIABLE: the prior is not covered", loc="left", fontsize="small")
        return ax

    def __repr__(self) -> str:
        if is_traced(self):
            return "BayesRule (traced)"
        return (
            f"Kernel Bayes' rule ({self.method}) for {self.schema_y.width} hidden column(s) given "
            f"{self.schema_x.width} seen\n  prior           {self.ratio.overlap}\n"
            f"  kernel_seen     {self.kernel_x}\n  regularization  {self.regularization:.3g}"
        ) + "\n  NOT RELIABLE: `hidden` does not cover the prior" * (not self.reliable)

    @cached_property
    def _predicted(self) -> tuple[Kernel, np.ndarray, np.ndarray]:
        """The prior predictive as a kernel, points, and the rows that each point is worth."""
        weights, ascending = self.ratio.weights, np.sort(self.ratio.weights)
        # The lightest rows are ripples of the fit as often as they are the prior's tails.
        least = ascending[ascending.cumsum().searchsorted(0.02)]
        points, shares, _ = resampled(self.x, weights * (weights >= least), _TUNING_ROWS)
        kernel = kernel_with(lengthscales(points, self.schema_x), self.schema_x)
        return kernel, points, shares * self.effective_sample_size


def bayes_rule(
    prior: Any,
    hidden: Any,
    seen: Any,
    *,
    method: str = "importance",
    kernel_hidden: Kernel | None = None,
    kernel_seen: Kernel | None = None,
    prior_regularization: float | None = None,
    regularization: float | None = None,
) -> BayesRule:
    """Learn the posterior of `hidden` given `seen`, under a prior that the pairs do not follow.

    Args:
        prior: An `Embedding`, under any kernel, or a NumPyro distribution, over `hidden`.
        hidden: Values of the hidden quantity, which must cover the prior.
        seen: What was seen for each row of `hidden`.
        method: "importance" (Xu et al., 2022) or "original" (Fukumizu et al., 2013).
        kernel_hidden: Matches the prior, and is the kernel of the embeddings that come out.
        kernel_seen: None learns a Gaussian kernel with one lengthscale per column.
        prior_regularization: λ in K + nλI for matching the prior; None selects it.
        regularization: The same for conditioning on `seen`. The 2013 rule's δ is (nλ)².
    """
    checks.one_of(method, "method", ("importance", "original"))
    (y, schema_y), (x, schema_x) = read(hidden, "hidden"), read(seen, "seen")
    require_concrete(x, kernel_hidden, kernel_seen)
    same_length("seen", len(x), len(y))
    checks.enough_rows(len(y), "hidden", _FOLDS, "Bayes' rule")
    if method == "original":
        checks.dense_size(len(x), "The 2013 rule", 'Use method="importance".', _SQUARED_ROWS)
    kernel_y = optional_kernel(kernel_hidden, "kernel_hidden", schema_y)
    kernel_x = optional_kernel(kernel_seen, "kernel_seen", schema_x)
    regularization = optional_penalty(regularization, "regularization")
    ratio = fit_ratio(
        y,
        schema_y,
        read_distribution(prior, "prior", y, schema_y),
        kernel_y,
        optional_penalty(prior_regularization, "prior_regularization"),
    )
    if not ratio.reliable:
        message = f"`hidden` does not cover `prior`: {ratio.overlap}. Add pairs where it has mass."
        warnings.warn(message, ExtrapolationWarning, stacklevel=2)
    targets, pooled = regression_targets(y, schema_y)
    problem = Problem.of(x, schema_x, targets, ratio.weights, pooled=pooled)
    given = kernel_x, kernel_y, regularization
    return BayesRule(
        smoother=_smoother(problem, ratio, method, given, flatten=True),
        y=y,
        schema_x=schema_x,
        schema_y=schema_y,
        given=given,
        scalar=is_column(hidden, schema_y),
        ratio=ratio,
        method=method,
        reliable=ratio.reliable,
    )


def regression_targets(y: np.ndarray, schema: Schema) -> tuple[np.ndarray, bool]:
    """The numeric columns, or else features of the categories; and whether to pool them."""
    if schema.categorical.all():
        return principal_features(choose_kernel(None, [y], schema), y), True
    return y[:, ~schema.categorical], False


def _smoother(
    problem: Problem, ratio: DensityRatio, method: str, given: tuple, *, flatten: bool
) -> Smoother:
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
        (4 * lengthscales(problem.x, problem.schema), 0.01),
        maximize_evidence(drawn, Gaussian()),
    ]


def _flat_shares(problem: Problem) -> np.ndarray:
    """The shares averaged over rows with similar `seen`.

    Equal shares would not do: they would swamp the prior wherever it predicts few rows.
    """
    x, equal = problem.x, np.ones(len(problem.x))
    weighted, plain = (resampled(x, w, _EVIDENCE_ROWS)[:2] for w in (problem.shares, equal))
    kernel = kernel_with(lengthscales(weighted[0], problem.schema) / 2, problem.schema)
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
    folds = np.arange(len(rows)) % _FOLDS

    def loss(factors: np.ndarray) -> float:
        errors, penalty = np.full(targets.shape[1], 1e-30), len(ratios) * start * factors[0]
        for kept in (folds != fold for fold in range(_FOLDS)):
            own = shares[kept] / (shares[kept].sum() + 1e-300)
            fit = SquaredSmoother(kernel, x[kept], own, penalty / kept.sum(), ratios[rows][kept])
            errors += shares[~kept] @ (fit.predict(targets[kept], x[~kept]) - targets[~kept]) ** 2
        return problem.importance @ np.log(errors)

    return start * coordinate_search(loss, [3], 1e-3, 6)[0]
