"""Kernel Bayes' rule: the distribution of a hidden quantity given a seen one, under a new prior."""

import warnings
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.arguments import (
    is_column,
    optional_kernel,
    optional_penalty,
    require_concrete,
)
from bayeskme.embeddings.conditioning.bayes_smoother import FOLDS, weighted_smoother
from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding, regression_problem
from bayeskme.embeddings.conditioning.density_ratio import (
    DensityRatio,
    fit_ratio,
    read_distribution,
    resampled,
)
from bayeskme.embeddings.conditioning.extrapolation import ExtrapolationWarning
from bayeskme.embeddings.conditioning.second_route import SecondRoute, second_route
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read, same_length
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.regression.smoother import Smoother
from bayeskme.regression.tuning import Problem, kernel_with

_SQUARED_ROWS = 5000
_SUMMARY_ROWS = 700


class BayesRule(ConditionalEmbedding):
    """The posterior of the hidden quantity (`y`) given the seen one (`x`). See `bayes_rule`.

    It has every method of a `ConditionalEmbedding`. `ratio` holds the weights that turn the
    training rows into the prior, and `reliable` says whether they cover it.
    """

    ratio: DensityRatio
    predictive: Embedding
    route: SecondRoute | None
    method: str = eqx.field(static=True)
    reliable: bool = eqx.field(static=True)  # whether the training rows cover the prior

    @property
    def effective_sample_size(self) -> float:
        """How many pairs drawn under the prior the training pairs are worth."""
        return self.ratio.effective_sample_size

    def outside(self, z: Array) -> Array:
        """Which rows are far from what the prior predicts; all, if the prior is not covered."""
        return super().outside(z) | (self.predictive.at(z) < 0.01) | (not self.reliable)

    def retuned(self, targets: Array, *, pooled: bool = False) -> Smoother:
        if is_traced(self, targets):
            return self.smoother
        problem = Problem.of(self.x, self.schema_x, targets, self.ratio.weights, pooled=pooled)
        return weighted_smoother(problem, self.ratio, self.method, self.given, flatten=False)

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

    def _mean_shift(self, z: Array) -> Array | None:
        if self.route is None:
            return None
        gap = self.route.likelihood.posterior_mean(z) - self._smoothed_mean(z)
        return self.route.share(z) * gap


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

    Returns:
        A `BayesRule`: `.mean(z)`, `.quantile(z, q)` and `.sample(...)` answer for seen values `z`.
    """
    checks.one_of(method, "method", ("importance", "original"))
    (y, schema_y), (x, schema_x) = read(hidden, "hidden"), read(seen, "seen")
    require_concrete(x, kernel_hidden, kernel_seen)
    same_length("seen", len(x), len(y))
    checks.enough_rows(len(y), "hidden", FOLDS, "Bayes' rule")
    if method == "original":
        checks.dense_size(len(x), "The 2013 rule", 'Use method="importance".', _SQUARED_ROWS)
    kernel_y = optional_kernel(kernel_hidden, "kernel_hidden", schema_y)
    kernel_x = optional_kernel(kernel_seen, "kernel_seen", schema_x)
    regularization = optional_penalty(regularization, "regularization")
    target = read_distribution(prior, "prior", y, schema_y)
    matching = optional_penalty(prior_regularization, "prior_regularization")
    ratio = fit_ratio(y, schema_y, target, kernel_y, matching)
    if not ratio.reliable:
        message = f"`hidden` does not cover `prior`: {ratio.overlap}. Add pairs where it has mass."
        warnings.warn(message, ExtrapolationWarning, stacklevel=2)
    problem = regression_problem(x, schema_x, y, schema_y, shares=ratio.weights)
    given = kernel_x, kernel_y, regularization
    smoother = weighted_smoother(problem, ratio, method, given, flatten=True)
    predictive, route = _predictive(problem, ratio), None
    if method == "importance" and kernel_x is None and regularization is None:
        route = second_route(target, y, problem, smoother, predictive)
    return BayesRule(
        smoother=smoother,
        y=y,
        schema_x=schema_x,
        schema_y=schema_y,
        given=given,
        scalar=is_column(hidden, schema_y),
        ratio=ratio,
        predictive=predictive,
        route=route,
        method=method,
        reliable=ratio.reliable,
    )


def _predictive(problem: Problem, ratio: DensityRatio) -> Embedding:
    """What the prior predicts, with each point weighted by the rows that it is worth."""
    weights, ascending = ratio.weights, np.sort(ratio.weights)
    # The lightest rows are ripples of the fit as often as they are the prior's tails.
    least = ascending[ascending.cumsum().searchsorted(0.02)]
    points, shares, _ = resampled(problem.x, weights * (weights >= least), _SUMMARY_ROWS)
    kernel = kernel_with(starting_lengthscale(points, problem.schema), problem.schema)
    return Embedding(kernel, points, shares * ratio.effective_sample_size, problem.schema)
