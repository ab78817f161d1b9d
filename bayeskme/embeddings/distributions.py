"""Embeddings of probability distributions."""

from typing import Any

from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.distributions import discretize, gaussian_components, is_distribution
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.dot import Linear
from bayeskme.kernels.gaussian_means import has_gaussian_mean
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import broadcasting
from bayeskme.numerics.randomness import Key


@broadcasting()
def embed_distribution(
    distribution: Any, *, kernel: Kernel | None = None, num_points: int = 4096, key: Key = 0
) -> Embedding:
    """Embed a NumPyro distribution, whose batch and event axes become the columns.

    Gaussians and their mixtures are exact under Gaussian, linear and polynomial (degree up to 3)
    kernels, and scalars with a finite support under any kernel. The rest use `num_points` points,
    drawn with `key`. `kernel=None` chooses one that is free of the columns' units.
    """
    if not is_distribution(distribution):
        raise TypeError(f"`distribution` must be a NumPyro distribution, not {distribution!r}.")
    checks.count(num_points, "num_points", 2)
    atoms = gaussian_components(distribution) or discretize(distribution, num_points, key)
    schema = Schema.numeric(atoms.points.shape[1])
    exact = Embedding(Linear(), atoms.points, atoms.weights, schema, covariances=atoms.covariances)
    sample = exact.discretized(256).points if kernel is None else atoms.points
    kernel = choose_kernel(kernel, [sample], schema)
    return (exact if has_gaussian_mean(kernel) else exact.discretized(num_points)).under(kernel)


def as_embedding(value: Any, kernel: Kernel | None, name: str) -> Embedding:
    """An embedding as it is, or a NumPyro distribution embedded with this kernel."""
    if isinstance(value, Embedding):
        return value
    if not is_distribution(value):
        raise TypeError(
            f"`{name}` must be an Embedding or a NumPyro distribution, not "
            f"{type(value).__name__}. Embed a sample with bk.embed first."
        )
    return embed_distribution(value, kernel=kernel)


def embed_like(reference: Embedding, value: Any, name: str) -> Embedding:
    """An embedding or a NumPyro distribution, in the kernel and columns of `reference`."""
    return reference.aligned(as_embedding(value, reference.kernel, name), name)
