"""NumPyro distributions as weighted points or Gaussian components, and back."""

import copy
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from bayeskme.numerics.inverse import cholesky
from bayeskme.numerics.precision import Array, as_float, constant, in_float64, namespace
from bayeskme.numerics.randomness import Key, generator


class Atoms(NamedTuple):
    """A mixture of points, or of Gaussians if there are `covariances`."""

    points: Array
    weights: Array
    covariances: Array | None = None


def is_distribution(value: Any) -> bool:
    import numpyro.distributions as dist

    return isinstance(value, dist.Distribution)


def gaussian_components(distribution: Any) -> Atoms | None:
    """The components of a Gaussian or a mixture of Gaussians; None for anything else."""
    import numpyro.distributions as dist

    if isinstance(distribution, dist.MixtureSameFamily) and not distribution.batch_shape:
        batch = distribution.component_distribution
        parts = [_gaussians(batch, batch.batch_shape[0])]
    elif isinstance(distribution, dist.MixtureGeneral) and not distribution.batch_shape:
        parts = [_gaussians(part, 1) for part in distribution.component_distributions]
    else:
        return _gaussians(distribution, 1)
    found = [part for part in parts if part is not None]
    if len(found) < len(parts):
        return None
    weights = as_float(distribution.mixing_distribution.probs)
    means, _, covariances = (namespace(found).concatenate(a) for a in zip(*found, strict=True))
    return Atoms(means, weights / weights.sum(), covariances)


def _gaussians(distribution: Any, count: int) -> Atoms | None:
    """`count` equally weighted Gaussians; a further batch axis is independent columns."""
    import numpyro.distributions as dist

    shape = distribution.shape()
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    width, xp = math.prod(shape) // count, namespace(distribution)
    if isinstance(distribution, dist.Normal):
        scale = xp.broadcast_to(as_float(distribution.scale), shape).reshape(count, width)
        covariances = scale[:, :, None] ** 2 * np.eye(width)
    elif isinstance(distribution, dist.MultivariateNormal) and shape[-1] == width:
        root = xp.broadcast_to(as_float(distribution.scale_tril), (count, width, width))
        covariances = root @ root.swapaxes(1, 2)
    else:
        return None
    means = xp.broadcast_to(as_float(distribution.loc), shape).reshape(count, width)
    return Atoms(means, np.full(count, 1 / count), covariances)


def discretize(distribution: Any, size: int, key: Key) -> Atoms:
    """A finite support exactly, a scalar by evenly spaced quantiles, anything else by draws."""
    seed = int(generator(key).integers(2**31))
    # NumPyro stores what it derives, such as `probs`, on the object, and would do so in float64.
    points, weights = in_float64(_discretize, copy.deepcopy(distribution), size, seed)
    return Atoms(as_float(points).reshape(len(points), -1), as_float(weights))


def _discretize(distribution: Any, size: int, seed: int) -> tuple[Array, Array]:
    equal = np.full(size, 1 / size)
    if not distribution.shape():
        if distribution.has_enumerate_support:
            support = distribution.enumerate_support()
            return support, jax.nn.softmax(distribution.log_prob(support))
        try:
            return distribution.icdf((np.arange(size) + 0.5) / size), equal
        except (NotImplementedError, ImportError):
            pass  # NumPyro has no quantile function for it
    return distribution.sample(jax.random.key(seed), (size,)), equal


def covariance_root(covariance: Array) -> Array:
    """A lower-triangular root of a covariance that rounding may have left indefinite."""
    xp = namespace(covariance)
    variances = covariance.diagonal()
    # Jitter is relative to each column, whatever its units.
    scale = xp.sqrt(xp.where(variances > 1e-30, variances, 1e-30))
    correlation = xp.clip(covariance / xp.outer(scale, scale), -2, 2)
    rounding = 8 * xp.finfo(covariance.dtype).eps * len(scale)
    jitter = xp.maximum(-2 * xp.linalg.eigvalsh(constant(correlation))[0], 0) + rounding
    return scale[:, None] * cholesky(correlation, jitter)
