"""Smooth distributions fitted to a sample, as clouds of points: the targets of shrinkage.

Each takes standardised rows, the parent row of each new point, and standard normal noise.
"""

import numpy as np

from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.precision import Array, constant, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.ridge import cholesky

MAX_NEIGHBOURS = 24  # the noise has this many columns, then one for each of the data's


def gaussian(rows: Array, parents: np.ndarray, noise: np.ndarray) -> Array:
    """A Gaussian with a Ledoit-Wolf covariance."""
    mean = rows.mean(axis=0)
    return mean + _correlated(rows - mean, noise)


def elliptical(rows: Array, parents: np.ndarray, noise: np.ndarray) -> Array:
    """Each row's distance from the centre in a fresh direction, which keeps heavy tails."""
    centre = rows.mean(axis=0)
    for _ in range(3):  # Weiszfeld steps towards the spatial median
        weights = 1 / (_norms(rows - centre) + 0.1)
        centre = (weights * rows).sum(axis=0) / weights.sum()
    radii = _norms(rows - centre)
    directions = _correlated(safe_divide(rows - centre, radii), noise)
    return centre + radii[parents] * safe_divide(directions, _norms(directions))


def local(rows: Array, parents: np.ndarray, noise: np.ndarray) -> Array:
    """Each row pulled halfway to a Gaussian of its neighbours, which keeps clusters and skew."""
    xp, count = namespace(rows), min(max(len(rows) // 4, 3), MAX_NEIGHBOURS)
    # Rounding keeps tied neighbours tied under a change of units.
    distances = xp.round(constant(squared_distances(rows, rows, np.ones(()))), 7)
    neighbours = rows[xp.argsort(distances, axis=1, stable=True)[:, :count]]
    means = neighbours.mean(axis=1)
    offsets = (neighbours - means[:, None]) / (count - 1) ** 0.5
    along = (noise[:, None, :count] @ offsets[parents])[:, 0]
    across = safe_sqrt((offsets**2).sum(axis=1))[parents] * noise[:, MAX_NEIGHBOURS:]
    return ((rows + means) / 2)[parents] + 0.75**0.5 * (0.75**0.5 * along + 0.5 * across)


def _norms(rows: Array) -> Array:
    return safe_sqrt((rows**2).sum(axis=1, keepdims=True))


def _correlated(centred: Array, noise: np.ndarray) -> Array:
    """Noise with the rows' scales and their Ledoit-Wolf correlations."""
    xp, n = namespace(centred), len(centred)
    scale = safe_sqrt((centred**2).mean(axis=0))
    standardized = safe_divide(centred, scale)
    sample, squares = standardized.T @ standardized / n, standardized**2
    gap = xp.diag(sample.diagonal()) - sample
    variances = (squares.T @ squares / n - sample**2) / n
    weight = xp.clip(safe_divide(variances.sum() - variances.trace(), (gap**2).sum()), 0, 1)
    root = cholesky(sample + weight * gap, 1e4 * xp.finfo(sample.dtype).eps)
    return noise[:, MAX_NEIGHBOURS:] @ root.T * scale
