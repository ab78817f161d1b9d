"""Quantiles and draws from points with signed weights that sum to 1."""

import numpy as np

from bayeskme.numerics.precision import Array, namespace


def quantiles(points: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each column's quantiles, with shape `(len(levels), len(weights), columns)`.

    `weights` has one row per distribution; `levels` has one column, or one per distribution.
    """
    levels = np.broadcast_to(levels, (len(levels), len(weights)))
    found = np.empty((*levels.shape, points.shape[1]))
    for j, column in enumerate(points.T):
        values, position = np.unique(column, return_inverse=True)
        # Sorting is the monotone rearrangement of a distribution function that may dip.
        places = [
            np.sort(np.bincount(position, row).cumsum()).searchsorted(own)
            for row, own in zip(weights, levels.T, strict=True)
        ]
        found[..., j] = values.take(places, mode="clip").T
    return found


def draws(points: np.ndarray, weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Rows of `points` picked by `uniforms`; shape `(len(uniforms), len(weights), columns)`."""
    if points.shape[1] == 1:
        return quantiles(points, weights, uniforms)
    positions = np.arange(len(points), dtype=float)[:, None]
    return points[
        quantiles(positions, nearest_probabilities(weights), uniforms)[..., 0].astype(int)
    ]


def nearest_probabilities(weights: Array) -> Array:
    """The Euclidean projection of the last axis onto the simplex: max(w - τ, 0), summing to 1."""
    xp = namespace(weights)
    descending = -xp.sort(-weights, axis=-1)
    cuts = (descending.cumsum(axis=-1) - 1) / np.arange(1, weights.shape[-1] + 1)
    return xp.maximum(weights - cuts.max(axis=-1, keepdims=True), 0)
