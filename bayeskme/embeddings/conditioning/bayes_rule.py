"""Kernel Bayes' rule: the distribution of a hidden quantity given a seen one, under a new prior."""

from typing import Any, ClassVar

import equinox as eqx

from bayeskme.embeddings.arguments import (
    is_column,
    optional_kernel,
    optional_penalty,
    require_given,
)
from bayeskme.embeddings.conditioning.bayes_smoother import weighted_smoother
from bayeskme.embeddings.conditioning.conditional_embedding import ConditionalEmbedding
from bayeskme.embeddings.conditioning.density_ratio import (
    DensityRatio,
    fit_ratio,
    read_distribution,
)
from bayeskme.embeddings.conditioning.extrapolation import warn
from bayeskme.embeddings.conditioning.likelihood import LikelihoodBlend, fit_blend
from bayeskme.embeddings.conditioning.problem import Settings, regression_problem
from bayeskme.embeddings.conditioning.resampling import condensed, weighted_lengthscale
from bayeskme.embeddings.conditioning.support import Support
from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Summary
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.caching import concrete_cache
from bayeskme.numerics.folds import FOLDS
from bayeskme.numerics.inputs import Schema, read, same_length, same_rows
from bayeskme.numerics.precision import Array, broadcasting, is_traced, namespace
from bayeskme.regression.smoother import Smoother
from bayeskme.regression.tuning import Problem, kernel_with

_SQUARED_ROWS = 5000  # the 2013 rule multiplies and factorises dense n-by-n matrices
_PREDICTIVE_ROWS = 700  # bounds the cost of a query's check
_LIGHTEST = 0.02  # of the weight: ripples of the fit, which would vouch for queries far away
_FEWEST_NEARBY = 0.01  # effective rows near a query, below which the prior rules it out


class BayesRule(ConditionalEmbedding):
    """The posterior of the hidden quantity (`y`) given the seen one (`x`). See `bayes_rule`.

    It has every method of a `ConditionalEmbedding`. `ratio` holds the weights that turn the
    training rows into the prior, and `reliable` says whether they cover it.
    """

    ratio: DensityRatio
    blend: LikelihoodBlend | None
    method: str = eqx.field(static=True)

    _kernel_name: ClassVar[str] = "kernel_seen"
    __hash__ = object.__hash__  # so that `jax.jit(rule.mean)` works

    @property
    def reliable(self) -> bool:
        """Whether the training rows cover the prior and, unless traced, hold no wild value."""
        return self.ratio.reliable if is_traced(self) else super().reliable

    @property
    def effective_sample_size(self) -> float:
        """How many pairs drawn under the prior the training pairs are worth."""
        return self.ratio.effective_sample_size

    @concrete_cache
    @broadcasting()
    def predictive(self) -> Embedding:
        """What the prior predicts, scaled so that its values count the effective rows nearby."""
        return _predictive(self.x, self.schema_x, self.ratio)

    def outside(self, z: Array) -> Array:
        """Which rows are far from what the prior predicts; all, if the prior is not covered."""
        uncovered = namespace(self).logical_not(self.ratio.reliable)
        return super().outside(z) | (self.predictive.at(z) < _FEWEST_NEARBY) | uncovered

    @property
    def _shares(self) -> Array:
        return self.ratio.weights

    def _without_folds(self, targets: Array) -> Array | None:
        return super()._without_folds(targets) if self.method == "importance" else None

    def _tune(self, problem: Problem) -> Smoother:
        return weighted_smoother(problem, self.ratio, self.method, self.given, flatten=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the posterior mean of the first hidden column."""
        ax = super().plot(ax)
        if not self.ratio.reliable:
            ax.set_title("NOT RELIABLE: the prior is not covered", loc="left", fontsize="small")
        return ax

    def _summary(self) -> Summary:
        settings = {"kernel_seen": self.kernel_x, "regularization": self.regularization}
        return Summary(
            f"Kernel Bayes' rule ({self.method}) for {self.schema_y.width} hidden column(s) given "
            f"{self.schema_x.width} seen",
            {"prior": self.ratio.overlap, **settings},
        )

    def _problems(self) -> list[str]:
        return ["`hidden` does not cover the prior"] * (
            not self.ratio.reliable
        ) + super()._problems()

    def _mean_shift(self, z: Array) -> Array | None:
        return None if self.blend is None else self.blend.shift(z, self._smoothed_mean(z))


@broadcasting()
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

    It weighs the pairs by `density_ratio(hidden, prior)`, then regresses `hidden` on `seen`. It
    works under `jit`, `grad` and `vmap` if both kernels and both regularisations are given.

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
    same_rows(hidden=hidden, seen=seen)
    (y, schema_y), (x, schema_x) = read(hidden, "hidden"), read(seen, "seen")
    same_length("seen", len(x), len(y))
    checks.enough_rows(len(y), "hidden", FOLDS, "Bayes' rule")
    if method == "original":
        checks.dense_size(len(x), "The 2013 rule", 'Use method="importance".', _SQUARED_ROWS)
    kernel_y = optional_kernel(kernel_hidden, "kernel_hidden", schema_y)
    kernel_x = optional_kernel(kernel_seen, "kernel_seen", schema_x)
    penalty = optional_penalty(regularization, "regularization")
    target = read_distribution(prior, "prior", y, schema_y)
    matching = optional_penalty(prior_regularization, "prior_regularization")
    require_given((y, target), kernel_hidden=kernel_y, prior_regularization=matching)
    require_given((x, y, target, kernel_y, matching), kernel_seen=kernel_x, regularization=penalty)
    ratio = fit_ratio(y, target, kernel_y, matching)
    if not is_traced(ratio) and not ratio.reliable:
        warn(f"`hidden` does not cover `prior`: {ratio.overlap}. Add pairs where it has mass.")
    problem = regression_problem(x, schema_x, y, schema_y, shares=ratio.weights)
    given, blend = Settings(kernel_x, kernel_y, penalty), None
    if given.complete:  # a trace cannot look for copies, and it must give the same answer
        problem = problem._replace(units=None, copies=None)
    smoother = weighted_smoother(problem, ratio, method, given, flatten=True)
    if method == "importance" and kernel_x is None and penalty is None:
        blend = fit_blend(target, y, problem, smoother, _predictive(x, schema_x, ratio))
    outcome = is_column(hidden, schema_y), Support.of(y, schema_y, smoother, problem.copies)
    return BayesRule(
        smoother, y, schema_x, schema_y, given, *outcome, problem.copies, ratio, blend, method
    )


def _predictive(seen: Array, schema: Schema, ratio: DensityRatio) -> Embedding:
    xp = namespace(ratio)
    ascending = xp.sort(ratio.weights)
    kept = ratio.weights * (ratio.weights >= ascending[(ascending.cumsum() < _LIGHTEST).sum()])
    counts = kept / kept.sum() * ratio.effective_sample_size
    rows = condensed(Embedding(ratio.kernel, seen, counts, schema), _PREDICTIVE_ROWS)
    return rows.under(kernel_with(weighted_lengthscale(rows), schema))
