"""Kernel Bayes' rule: the distribution of a hidden quantity given a seen one, under a new prior."""

import warnings
from functools import cached_property
from typing import Any

import equinox as eqx
import numpy as np
import scipy

from bayeskme.embeddings.conditional import ConditionalEmbedding, ExtrapolationWarning, is_column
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
from bayeskme.embeddings.search import coordinate_search
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.kernels.tuning import Problem, kernel_with, maximize_evidence
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read, same_length
from bayeskme.numerics.lowrank import principal_features
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.numerics.smoother import Smoother, fit_smoother

_EVIDENCE_ROWS = 300
_TUNING_ROWS = 1000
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
        return _smoother(problem, self.ratio, self.method, self.given[0], self.given[2])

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
        points, shares, _ = resampled(self.x, self.ratio.weights, _TUNING_ROWS)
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
    return BayesRule(
        smoother=_smoother(problem, ratio, method, kernel_x, regularization),
        y=y,
        schema_x=schema_x,
        schema_y=schema_y,
        given=(kernel_x, kernel_y, regularization),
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
    problem: Problem, ratio: DensityRatio, method: str, kernel: Kernel | None, given: Any
) -> Smoother:
    regularization = given
    if kernel is None or given is None:
        kernel, regularization = _tune(problem, kernel, given)
    if method == "importance":
        return fit_smoother(kernel, problem.x, regularization, problem.shares, slack=0.1)
    ratios = len(problem.x) * ratio.signed
    if given is None:
        regularization = _tune_squared(problem, ratios, kernel, regularization)
    return SquaredSmoother(kernel, problem.x, problem.shares, regularization, ratios)


def _tune(problem: Problem, kernel: Kernel | None, given: float | None) -> tuple[Kernel, float]:
    """Start from the evidence of rows drawn by weight; finish by weighted leave-one-out error.

    The evidence of all rows would take a small weight for a large noise, which it is not.
    """
    size = 1 / (problem.shares @ problem.shares)
    widths, penalty = None, 0.1
    if kernel is None:
        widths, penalty = maximize_evidence(_drawn(problem, _EVIDENCE_ROWS, True), Gaussian())
    sample = _drawn(problem, _TUNING_ROWS, False)
    sample_size = 1 / (sample.shares @ sample.shares)

    def settings(factors: np.ndarray, rows: float) -> tuple[Kernel, float]:
        scaled = kernel or kernel_with(widths * factors[0], problem.schema)
        return scaled, given or penalty * factors[1] / rows

    def loss(factors: np.ndarray) -> float:
        scaled, regularization = settings(factors, sample_size)
        return sample.loss(fit_smoother(scaled, sample.x, regularization, sample.shares, slack=0.1))

    factors = [1 if kernel else 1.5, 1 if given else 3]
    return settings(coordinate_search(loss, factors, 1 / sample_size, 8 if kernel else 4), size)


def _drawn(problem: Problem, size: int, equal: bool) -> Problem:
    """At most `size` rows, drawn by their shares."""
    _, shares, rows = resampled(problem.x, problem.shares, size)
    shares = np.full(len(rows), 1 / len(rows)) if equal else shares
    targets = problem.targets[rows]
    return problem._replace(x=problem.x[rows], targets=targets - shares @ targets, shares=shares)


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
