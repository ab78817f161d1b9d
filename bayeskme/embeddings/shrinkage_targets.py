"""Smooth distributions fitted to a sample, as clouds of points: the targets of shrinkage.

Each takes standardised rows of shape `(fits, n, d)` and standard normal noise of shape
`(fits, n, copies, MAX_NEIGHBOURS + d)`, and gives `copies` new points for each row.
"""

import numpy as np

from bayeskme.numerics.precision import Array, constant, namespace, safe_divide, safe_sqrt

MAX_NEIGHBOURS = 24


def gaussian(rows: Array, noise: np.ndarray) -> Array:
    """A Gaussian with a Ledoit-Wolf covariance."""
    mean = rows.mean(axis=1, keepdims=True)
    return mean[:, None] + _correlated(rows - mean, noise)


def copula(rows: Array, noise: np.ndarray) -> Array:
    """Each column's own values, paired anew by a Gaussian copula, which keeps skew and counts."""
    xp, (fits, n, copies, _) = namespace(rows), noise.shape
    scores = xp.tanh(constant(rows) / 2)  # as good as ranks for this, and ties stay tied
    cloud = _correlated(scores - scores.mean(axis=1, keepdims=True), noise)
    columns = cloud.reshape(fits, n * copies, -1).swapaxes(1, 2)
    ranks = columns.argsort(axis=2).argsort(axis=2) // copies
    values = xp.take_along_axis(xp.sort(rows.swapaxes(1, 2), axis=2), ranks, axis=2)
    return values.swapaxes(1, 2).reshape(cloud.shape)


def elliptical(rows: Array, noise: np.ndarray) -> Array:
    """Each row's distance from the mean in a fresh direction, which keeps heavy tails."""
    centre = rows.mean(axis=1, keepdims=True)
    radii = _norms(rows - centre)
    directions = _correlated(safe_divide(rows - centre, radii), noise)
    return centre[:, None] + directions * safe_divide(radii[:, :, None], _norms(directions))


def local(rows: Array, noise: np.ndarray) -> Array:
    """Each row pulled halfway to a Gaussian of its neighbours, which keeps clusters and curves."""
    xp, count = namespace(rows), min(max(rows.shape[1] // 4, 3), MAX_NEIGHBOURS)
    # Rounding keeps tied neighbours tied under a change of units.
    distances = xp.round((rows**2).sum(axis=2)[:, None] - 2 * rows @ rows.swapaxes(1, 2), 7)
    nearest = xp.argsort(constant(distances), axis=2, stable=True)[:, :, :count]
    neighbours = rows[np.arange(len(rows))[:, None, None], nearest]
    means = xp.einsum("fikd->fid", neighbours)[:, :, None] / count
    offsets = (neighbours - means) / (count - 1) ** 0.5
    spread = safe_sqrt(xp.einsum("fikd,fikd->fid", offsets, offsets))[:, :, None]
    along, across = noise[..., :count] @ offsets, spread * noise[..., MAX_NEIGHBOURS:]
    # The noise restores the 3/4 of the variance that pulling halfway removes.
    return (rows[:, :, None] + means) / 2 + 0.75 * along + 0.75**0.5 / 2 * across


def _norms(rows: Array) -> Array:
    return safe_sqrt(namespace(rows).einsum("...i,...i->...", rows, rows))[..., None]


def _correlated(centred: Array, noise: np.ndarray) -> Array:
    """Noise with the rows' scales and their Ledoit-Wolf correlations."""
    xp, (_, n, width) = namespace(centred), centred.shape
    scale = safe_sqrt((centred**2).mean(axis=1, keepdims=True))
    units, identity = centred * safe_divide(1.0, scale), np.eye(width)
    correlations, fourth = (a.swapaxes(1, 2) @ a / n * (1 - identity) for a in (units, units**2))
    signal = (correlations**2).sum(axis=(1, 2))
    kept = xp.clip(1 - safe_divide(fourth.sum(axis=(1, 2)) - signal, n * signal), 0, 1)
    jitter = 1e4 * xp.finfo(scale.dtype).eps
    root = xp.linalg.cholesky(kept[:, None, None] * correlations + (1 + jitter) * identity)
    normals = noise.reshape(len(noise), -1, noise.shape[3])[..., MAX_NEIGHBOURS:]
    return (normals @ (root.swapaxes(1, 2) * scale)).reshape(*noise.shape[:3], width)
