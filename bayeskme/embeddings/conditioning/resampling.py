"""A few rows that stand for many weighted ones."""

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.resampling import systematic_picks
from bayeskme.numerics.robust import standardize

_OFFSET = 0.382  # an uneven start, so that no pick lands on the boundary between two equal weights
_MEDIAN_ROWS = 512  # as many as the median heuristic reads


def systematic_rows(points: Array, weights: Array, size: int) -> Array:
    """`size` indices, with repeats, by systematic resampling in an order that the contents fix."""
    xp, order = namespace(points, weights), standardize(points).row_order()
    return xp.asarray(order)[systematic_picks(xp.asarray(weights)[order].cumsum(), size, _OFFSET)]


def distinct_rows(points: np.ndarray, weights: np.ndarray, size: int) -> tuple[Array, Array]:
    """The same rows without repeats, and their shares. Their number varies, so it cannot trace."""
    rows = systematic_rows(points, weights, size)
    first = np.flatnonzero(np.diff(rows, prepend=-1))
    return rows[first], np.diff(first, append=size) / size


def condensed(embedding: Embedding, size: int) -> Embedding:
    """Nearly the same embedding, on at most `size` points."""
    if len(embedding.points) <= size:
        return embedding
    xp, sizes = namespace(embedding), abs(embedding.weights)
    rows = systematic_rows(embedding.points, sizes, size)
    weights = xp.sign(embedding.weights)[rows] * sizes.sum() / size
    return Embedding(
        embedding.kernel, xp.take(embedding.points, rows, 0), weights, embedding.schema
    )


def weighted_lengthscale(embedding: Embedding) -> Array:
    """The median heuristic for each column of weighted points."""
    points = embedding.points
    rows = systematic_rows(points, abs(embedding.weights), min(len(points), _MEDIAN_ROWS))
    return starting_lengthscale(namespace(rows).take(points, rows, 0), embedding.schema)
