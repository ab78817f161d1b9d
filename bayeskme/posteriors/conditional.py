"""Posteriors over E[f(Y) | x], and over the conditional embedding at one x."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding, require_conditional
from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Summary
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, broadcasting, is_traced, namespace
from bayeskme.numerics.rowwise import apply_to_rows
from bayeskme.posteriors import bayesimp
from bayeskme.posteriors.bands import Spread
from bayeskme.posteriors.process import EmbeddingPosterior, GaussianProcess
from bayeskme.posteriors.regression import (
    RegressionPosterior,
    error_covariance,
    is_open,
    prior_amplitude,
    rough_smoother,
)
from bayeskme.regression.features import principal_features
from bayeskme.regression.smoother import Smoother


class ConditionalEmbeddingPosterior(EmbeddingPosterior):
    """The posterior over y ↦ E[k(y, Y) | x] at one x."""

    embedding: Embedding
    smoother: Smoother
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
        if limits is None:
            return super().bounds_at(z, critical)
        size = namespace(self).maximum(1 / ((self.embedding.weights**2).sum() + self.bias), 1.0)
        spread = Spread(self.mean_at(z), size * self.variance_at(z), *limits, size)
        return spread.bounds(critical, limits)

    def _root(self, values: Array) -> Array:
        shares = self.smoother.shares
        noise = self.embedding.weights[:, None] * self.smoother.residuals(values)
        bias = (self.bias * shares[:, None]) ** 0.5 * (values - (shares @ values)[None])
        return namespace(noise).concatenate([noise, bias])

    def _summary(self) -> Summary:
        return Summary("Posterior over the embedding of Y at one x", {"kernel": self.kernel})


@broadcasting()
def conditional_posterior(
    conditional: ConditionalEmbedding, f: Callable[[Array], Array] | None = None
) -> RegressionPosterior:
    """A function posterior over x ↦ E[f(Y) | x]; `f` defaults to Y itself.

    `conditional` is the result of that call, and `f` takes all rows of y at once and gives one
    number for each. Ask the result for `.mean(z)`, `.interval(z)` or `.band(z)`.

    It widens away from the data and follows noise that varies with x. Unless `kernel_x` was
    given, it is a Matérn fit of its own, so its mean differs a little from `conditional.mean`.
    """
    require_conditional(conditional)
    y, schema = conditional.y, conditional.schema_y
    values = (y if f is None else apply_to_rows(f, y, schema)).reshape(len(y), -1)
    if values.shape[1] != 1 or f is None and schema.categorical.any():
        raise ValueError("`f` must give one number per row of y, like `lambda y: y[:, 0]`.")
    if not is_traced(values) and not np.isfinite(values).all():
        raise ValueError("`f` gives missing or infinite values for some rows of y.")
    pilot = conditional.smoother if f is None else conditional.retuned(values)
    return RegressionPosterior.fit(conditional, pilot, values)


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
    if is_open(conditional, features):
        smoother = rough_smoother(conditional, features, conditional.smoother.shares)
    else:
        smoother = conditional.retuned(features, pooled=True).approximation
    weights = smoother.weights(smoother.sections(z))[0]
    amplitude = prior_amplitude(smoother, features) / (features.var(axis=0).sum() + 1e-300)
    bias = error_covariance(smoother, z, amplitude, 0 * weights)[0, 0]
    embedding = Embedding(conditional.kernel_y, conditional.y, weights, conditional.schema_y)
    return ConditionalEmbeddingPosterior(embedding, smoother, namespace(bias).maximum(bias, 0))
