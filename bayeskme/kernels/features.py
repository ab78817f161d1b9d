"""Explicit feature maps φ, with φ(x)ᵀφ(y) equal to or near k(x, y)."""

import itertools
import math
from collections import Counter
from typing import Any

import numpy as np

from bayeskme.kernels.base import Kernel, Scaled
from bayeskme.kernels.dot import Polynomial
from bayeskme.kernels.radial import Radial
from bayeskme.numerics import checks
from bayeskme.numerics.gram import MAX_ENTRIES
from bayeskme.numerics.inputs import read
from bayeskme.numerics.precision import Array, broadcasting, matmul, namespace
from bayeskme.numerics.randomness import Key, draw


@broadcasting()
def polynomial_features(kernel: Polynomial, x: Any) -> Array:
    """Exact features: C(d + degree, degree) columns, or C(d + degree - 1, degree) at offset 0."""
    if not isinstance(kernel, Polynomial):
        raise TypeError(f"`kernel` must be a Polynomial kernel, not {kernel!r}.")
    points, schema = read(x, "x")
    kernel.bind(schema)
    xp = namespace(points, kernel)
    if namespace(kernel) is not np or kernel.offset > 0:
        points = xp.concatenate([points, xp.full((len(points), 1), xp.sqrt(kernel.offset))], axis=1)
    width, degree = points.shape[1], kernel.degree
    _check_size(len(points), math.comb(width + degree - 1, degree))
    monomials = list(itertools.combinations_with_replacement(range(width), degree))
    orderings = [
        math.factorial(degree) / math.prod(map(math.factorial, Counter(monomial).values()))
        for monomial in monomials
    ]
    first, *others = np.array(monomials).T
    columns = points.T.copy()
    features = columns[first] * np.sqrt(orderings)[:, None]
    for factor in others:
        features *= columns[factor]
    return features.T


@broadcasting()
def fourier_features(kernel: Kernel, x: Any, num_features: int = 1024, *, key: Key = 0) -> Array:
    """Random Fourier features of a radial kernel, with error of order num_features^(-1/2).

    The same kernel, key and column order give the same map for any `x`.
    """
    if isinstance(kernel, Scaled):
        return kernel.amplitude**0.5 * fourier_features(kernel.kernel, x, num_features, key=key)
    if not isinstance(kernel, Radial):
        raise TypeError(f"`kernel` must be radial, like Gaussian or Matern, not {kernel!r}.")
    if checks.count(num_features, "num_features", 2) % 2:
        raise ValueError(
            f"`num_features` counts sine-cosine pairs, so {num_features} must be even."
        )
    points, schema = read(x, "x")
    kernel.bind(schema)
    if kernel.names and schema.named:
        points = points[:, np.array([schema.names.index(name) for name in kernel.names])]
    _check_size(len(points), num_features)
    shape = num_features // 2, schema.width
    frequencies = draw(key, shape, lambda rng: kernel.frequencies(rng, *shape))
    halves = matmul(points, (frequencies / (2 * kernel.lengthscale)).T)
    # One tangent gives both the cosine and the sine, several times faster than either.
    xp, norm = namespace(halves), 1 / math.sqrt(shape[0])
    tangents = xp.tan(halves)
    ratios = 2 * norm / (1 + tangents**2)
    return xp.concatenate([ratios - norm, ratios * tangents], axis=1)


def _check_size(rows: int, features: int) -> None:
    if rows * features > MAX_ENTRIES:
        raise ValueError(
            f"{rows:,} rows of {features:,} features are over the limit of {MAX_ENTRIES:,} "
            "entries. Pass the rows in batches, or use the kernel itself."
        )
