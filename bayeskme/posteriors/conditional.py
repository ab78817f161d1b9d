"""Posteriors over E[f(Y) | x], and over the conditional embedding at one x."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from bayeskme.embeddings.conditional import ConditionalEmbedding
from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.lowrank import principal_features
from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.rowwise import apply_to_rows
from bayeskme.numerics.smoother import Smoother
from bayeskme.posteriors.process import GaussianProcess

_QUERY_BLOCK = 512


class RegressionPosterior(GaussianProcess):
    """The error of a smoother's prediction, when the true curve is a Gaussian process.

    It is the smoothing bias, which grows away from the data, plus each row's own noise times its
    squared weight.
    """

    smoother: Smoother
    targets: Array
    amplitude: Array  # the curve's prior variance, in units of the kernel
    noise: Array  # each row's variance
    columns: Schema = eqx.field(static=True)

    @property
    def schema(self) -> Schema:
        return self.columns

    @property
    def sites(self) -> Array:
        return self.smoother.x

    @property
    def label(self) -> str:
        return "conditional_mean"

    def mean_at(self, z: Array) -> Array:
        return self.smoother.predict(self.targets, z)

    def variance_at(self, z: Array) -> Array:
        blocks = [z[at : at + _QUERY_BLOCK] for at in range(0, len(z), _QUERY_BLOCK)]
        variances = [self.covariance_at(block).diagonal() for block in blocks]
        xp = namespace(variances)
        return xp.maximum(xp.concatenate(variances), 0)

    def covariance_at(self, z: Array) -> Array:
        return error_covariance(self.smoother, z, self.amplitude, self.noise)

    def __repr__(self) -> str:
        rows, kernel = len(self.sites), self.smoother.kernel
        return f"Posterior over E[f(Y) | x], from {rows:,} rows\n  kernel  {kernel}"


class ConditionalEmbeddingPosterior(GaussianProcess):
    """The posterior over y ↦ E[k(y, Y) | x] at one x."""

    embedding: Embedding
    smoother: Smoother
    bias: Array  # the smoothing bias's variance, per unit of marginal variance

    @property
    def schema(self) -> Schema:
        return self.embedding.schema

    @property
    def sites(self) -> Array:
        return self.embedding.points

    def mean_at(self, z: Array) -> Array:
        return self.embedding.at(z)

    def variance_at(self, z: Array) -> Array:
        gram = Gram(self.embedding.kernel, z, self.sites)
        return gram.map_row_blocks(lambda block: (self._root(block.T) ** 2).sum(axis=0))

    def covariance_at(self, z: Array) -> Array:
        root = self._root(Gram(self.embedding.kernel, self.sites, z).dense())
        return root.T @ root

    def _root(self, values: Array) -> Array:
        shares = self.smoother.shares
        noise = self.embedding.weights[:, None] * self.smoother.residuals(values)
        bias = (self.bias * shares[:, None]) ** 0.5 * (values - shares @ values)
        return namespace(noise).concatenate([noise, bias])

    def __repr__(self) -> str:
        return f"Posterior over the embedding of Y at one x\n  kernel  {self.embedding.kernel}"


def conditional_posterior(
    conditional: ConditionalEmbedding, f: Callable[[Array], Array] | None = None
) -> RegressionPosterior:
    """A function posterior over x ↦ E[f(Y) | x]; `f` defaults to Y itself.

    It widens away from the data and follows noise that varies with x. Whatever `conditional` was
    left to tune is tuned again for `f`.
    """
    _require_conditional(conditional)
    y, schema = conditional.y, conditional.schema_y
    values = (y if f is None else apply_to_rows(f, y, schema)).reshape(len(y), -1)
    if values.shape[1] != 1 or f is None and schema.categorical.any():
        raise ValueError("`f` must give one number per row of y, like `lambda y: y[:, 0]`.")
    smoother = conditional.smoother if f is None else conditional.retuned(values)
    residuals = smoother.residuals(values)
    noise = _noise_variance(conditional, residuals[:, 0])
    return RegressionPosterior(
        smoother, values[:, 0], _amplitude(smoother, values), noise, conditional.schema_x
    )


def conditional_embedding_posterior(
    conditional: ConditionalEmbedding, x_new: Any
) -> ConditionalEmbeddingPosterior:
    """A function posterior over y ↦ E[k(y, Y) | x], at the single row `x_new`."""
    _require_conditional(conditional)
    z = conditional.read_queries(x_new)[0]
    if len(z) != 1:
        raise ValueError(f"`x_new` must be a single row, not {len(z)}.")
    features = principal_features(conditional.kernel_y, conditional.y)
    smoother = conditional.retuned(features, pooled=True)
    weights = smoother.weights(smoother.sections(z))[0]
    amplitude = _amplitude(smoother, features) / (features.var(axis=0).sum() + 1e-300)
    bias = error_covariance(smoother, z, amplitude, 0 * weights)[0, 0]
    embedding = Embedding(conditional.kernel_y, conditional.y, weights, conditional.schema_y)
    return ConditionalEmbeddingPosterior(embedding, smoother, namespace(bias).maximum(bias, 0))


def error_covariance(smoother: Smoother, z: Array, amplitude: Array, noise: Array) -> Array:
    """The covariance of the smoother's errors at z, given the prior's amplitude and rows' noise."""
    xp, sections, shares = namespace(smoother, z), smoother.sections(z), smoother.shares
    # The usual GP covariance is the bias plus noise of the size that the penalty assumes.
    assumed = amplitude * smoother.regularization / xp.where(shares > 0, shares, xp.inf)
    covariance = amplitude * (Gram(smoother.kernel, z).dense() - smoother.explained(sections))
    rest, overlap = 1.0, 0.0  # the part of the prediction that is the targets' mean
    for rows, weights in smoother.weight_blocks(sections):
        covariance = covariance + (weights.T * (noise - assumed)[rows]) @ weights
        rest, overlap = rest - weights.sum(axis=0), overlap + (noise * shares)[rows] @ weights
    cross = xp.outer(rest, overlap + rest * (noise @ shares**2) / 2)
    return (covariance + covariance.T) / 2 + cross + cross.T


def _amplitude(smoother: Smoother, targets: Array) -> Array:
    """The prior variance, summed over targets: the fit's squared norm per degree of freedom."""
    centred = targets - smoother.shares @ targets
    norm = Gram(smoother.kernel, smoother.basis).quadratic(smoother.coefficients(centred)).sum()
    return norm / (smoother.leverage.sum() + 1e-300)


def _noise_variance(conditional: ConditionalEmbedding, residuals: Array) -> Array:
    """Each row's squared residual, steadied by a smooth fit to their sizes."""
    xp, sizes = namespace(residuals), abs(residuals)
    smooth = conditional.retuned(sizes[:, None]).predict(sizes, conditional.x)
    smooth = xp.maximum(smooth, 0.1 * sizes.mean()) ** 2
    return (residuals**2 + smooth * (residuals**2).mean() / (smooth.mean() + 1e-300)) / 2


def _require_conditional(value: Any) -> None:
    if not isinstance(value, ConditionalEmbedding):
        raise TypeError(
            f"`conditional` must come from bk.conditional, not be a {type(value).__name__}."
        )
