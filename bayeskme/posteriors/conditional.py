"""Posteriors over E[f(Y) | x], and over the conditional embedding at one x."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding, require_conditional
from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Checked, Summary
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import (
    Array,
    broadcasting,
    is_traced,
    namespace,
    safe_divide,
    safe_sqrt,
)
from bayeskme.numerics.rowwise import apply_to_rows
from bayeskme.posteriors import bayesimp
from bayeskme.posteriors.bands import Spread, student_critical
from bayeskme.posteriors.errors import Errors, unit_sums
from bayeskme.posteriors.process import EmbeddingPosterior, GaussianProcess
from bayeskme.posteriors.regression import RegressionPosterior, conditional_errors
from bayeskme.regression.features import principal_features


class ConditionalEmbeddingPosterior(Checked, EmbeddingPosterior):
    """The posterior over y ↦ E[k(y, Y) | x] at one x."""

    embedding: Embedding
    errors: Errors  # of the regression of Y's features, whose weights the embedding has
    bias: Array  # the smoothing bias's variance, per unit of marginal variance

    def variance_at(self, z: Array) -> Array:
        gram = Gram(self.embedding.kernel, z, self.sites)
        return gram.map_row_blocks(lambda block: (self._root(block.T) ** 2).sum(axis=0))

    def covariance_at(self, z: Array) -> Array:
        root = self._root(Gram(self.embedding.kernel, self.sites, z).dense())
        return root.T @ root

    def bounds_at(self, z: Array, critical: Array) -> tuple[Array, Array]:
        """Skewed bounds, which leave room for outputs that no row near x has shown."""
        limits = self.embedding.kernel.bounds
        critical = student_critical(critical, self.errors.degrees)
        if limits is None:
            return super().bounds_at(z, critical)
        weights, correlation = self.embedding.weights, self.errors.correlation
        shared = self._by_unit(weights)
        squares = (1 - correlation) * weights @ weights + correlation * shared @ shared
        size = namespace(self).maximum(1 / (squares + self.bias), 1.0)
        spread = Spread(self.mean_at(z), size * self.variance_at(z), *limits, size)
        return spread.bounds(critical, limits)

    def _root(self, values: Array) -> Array:
        smoother = self.errors.smoother
        noise = self._by_unit(self.embedding.weights[:, None] * smoother.residuals(values))
        centred = values - (smoother.shares @ values)[None]
        return namespace(noise).concatenate(
            [noise, safe_sqrt(self.bias * smoother.shares[:, None]) * centred]
        )

    def _by_unit(self, values: Array) -> Array:
        units = self.errors.smoother.units
        return values if units is None else unit_sums(values, units)

    def _problems(self) -> Sequence[str]:
        return self.errors.problems()

    def _summary(self) -> Summary:
        return Summary("Posterior over the embedding of Y at one x", {"kernel": self.kernel})


@broadcasting()
def conditional_posterior(
    conditional: ConditionalEmbedding, f: Callable[[Array], Array] | None = None
) -> RegressionPosterior:
    """A function posterior over x ↦ E[f(Y) | x]; `f` defaults to Y itself.

    `conditional` is the result of that call, and `f` takes all rows of y at once and gives one
    number for each. Ask the result for `.mean(z)`, `.interval(z)` or `.band(z)`.

    It widens away from the data, follows noise that varies with x, and counts the conditional's
    `groups` as its independent units. Without `f`, its mean is `conditional.mean`.
    """
    require_conditional(conditional)
    y, schema = conditional.y, conditional.schema_y
    values = (y if f is None else apply_to_rows(f, y, schema)).reshape(len(y), -1)
    if values.shape[1] != 1 or f is None and schema.categorical.any():
        raise ValueError("`f` must give one number per row of y, like `lambda y: y[:, 0]`.")
    if not is_traced(values) and not np.isfinite(values).all():
        raise ValueError("`f` gives missing or infinite values for some rows of y.")
    return RegressionPosterior(conditional_errors(conditional, values)[0], conditional, f is None)


@broadcasting()
def conditional_embedding_posterior(
    conditional: ConditionalEmbedding, x_new: Any, *, model: str = "residual"
) -> GaussianProcess:
    """A function posterior over y ↦ E[k(y, Y) | x], at the single row `x_new`.

    Args:
        conditional: The result of `conditional`, whose `kernel_y` is the kernel k.
        x_new: One row of x. The posterior's own queries are values of y.
        model: "residual", whose intervals are error bars, or "bayesimp" (Chau et al., 2021).
    """
    checks.one_of(model, "model", ("residual", "bayesimp"))
    require_conditional(conditional)
    z = conditional.read_queries(x_new)[0]
    if len(z) != 1:
        raise ValueError(f"`x_new` must be a single row, not {len(z)}.")
    if model == "bayesimp":
        return bayesimp.embedding_posterior(conditional, z)
    features = principal_features(conditional.kernel_y, conditional.y)
    errors, rows = conditional_errors(conditional, features)
    weights = errors.smoother.weights(errors.smoother.sections(z))[0]
    bias = safe_divide(errors.at(z).bias[0], errors.targets.var(axis=0).sum())
    embedding = Embedding(conditional.kernel_y, conditional.y[rows], weights, conditional.schema_y)
    return ConditionalEmbeddingPosterior(embedding, errors, bias)
