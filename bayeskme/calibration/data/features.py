"""Features of whole runs, in blocks: principal components and kernel mean embeddings.

Nothing here asks whether a run is a curve, a sample or a series. Each reading gives a block, and a
regression's evidence decides which blocks matter.
"""

from collections.abc import Iterator

import numpy as np

from bayeskme.calibration.data.layout import Layout
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.precision import safe_divide
from bayeskme.numerics.randomness import generator, subset
from bayeskme.numerics.robust import squash, standardize, z_scores
from bayeskme.regression.features import Nystrom, intercept
from bayeskme.regression.ridge import LeastSquares

_COMPONENTS, _SIGNAL, _EMBEDDED = (
    128,
    24,
    16,
)  # the most that are kept, as signal, and of an embedding
_LEAST_STEPS, _REWEIGHTINGS = 4, 3
_CHANNELS = 4  # with more, a step is described by its level and spread
_LEVELS = np.array([0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1])
_ORDERS, _STEPS_PER_TERM = (0, 1, 2, 6), 8  # of autoregressions
_LANDMARKS, _EMBEDDED_STEPS, _SCALED_ROWS = 24, 400, 400
_REACH = 6.0  # robust scales, or four standard deviations of a normal


def describe(rows: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """Blocks of standardised features, the leading components first. Every row is treated alike."""
    rows = _straightened(rows, layout)
    scores, residuals = _components(_robust(rows))
    blocks = _octaves(scores)
    for table in layout.tables:
        if len(table.positions) >= _LEAST_STEPS:
            for values in _views(table.read(rows)):
                blocks += _of_series(values, embedded=True)
            blocks += _of_series(next(_views(table.read(residuals))), embedded=False)
    scaled = (z_scores(block) for block in blocks)
    return [block.values[:, block.scale > 0] for block in scaled if block.scale.any()]


def linear_response(theta: np.ndarray, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The rows' coordinates along the outputs' slopes in θ, which are learned from other runs.

    Runs far apart measure those slopes far better than the runs near the posterior can.
    """
    design, outputs = np.c_[intercept(theta), z_scores(theta).values], outputs.clip(-1e100, 1e100)
    variances = np.abs(outputs - np.median(outputs, axis=0)).mean(axis=1) ** 2
    for _ in range(_REWEIGHTINGS):  # some runs are far noisier than others
        weights = 1 / np.maximum(variances / (np.median(variances) + 1e-300), 0.1)
        fit = LeastSquares.of(design, weights, len(design))
        variances = (fit.residuals(outputs) ** 2).mean(axis=1)
    precisions = safe_divide(1.0, weights @ fit.residuals(outputs) ** 2)
    scores = _robust(rows.clip(-1e100, 1e100) @ (fit.coefficients(outputs)[1:] * precisions).T)
    return np.sqrt(len(rows)) * _principal(z_scores(scores).values, len(scores.T))[0]


def autoregression(values: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Each run's own regression of a step on those before: the slopes and error covariance."""
    steps, channels = values.shape[1:]
    centred = values - values.mean(axis=1, keepdims=True)
    windows = np.concatenate([centred[:, order - lag : steps - lag] for lag in range(order + 1)], 2)
    moments = windows.swapaxes(1, 2) @ windows / steps
    sizes = np.einsum("nii->ni", moments)
    sizes += 1e-10 * sizes + 1e-10 * np.median(sizes, axis=0) + 1e-200
    slopes = np.linalg.solve(moments[:, channels:, channels:], moments[:, channels:, :channels])
    return slopes, moments[:, :channels, :channels] - moments[:, :channels, channels:] @ slopes


def _straightened(rows: np.ndarray, layout: Layout) -> np.ndarray:
    """Each channel that is never negative in its roots or logarithms, if it is more normal so."""
    rows = rows.clip(-1e100, 1e100)
    for table in layout.tables:
        for positions in table.positions.T:
            values = rows[:, (cells := positions[positions >= 0])]
            if (lowest := values.min()) >= 0:
                roots = np.sqrt(values + (lowest == 0) * values[values > 0].min(initial=1) / 4)
                logs, varies = 2 * np.log(roots), np.ptp(values, axis=0) > 0
                options = (values, 0 * logs), (2 * roots, logs / 2), (logs, logs)
                costs = [
                    (np.log(v.std(axis=0) + 1e-300) + j.mean(axis=0)) @ varies for v, j in options
                ]
                rows[:, cells] = options[np.argmin(costs)][0]
    return rows


def _robust(columns: np.ndarray) -> np.ndarray:
    """On robust scales, with far values drawn in."""
    scales = standardize(columns[subset(len(columns), _SCALED_ROWS)])
    scale = np.where(scales.scale > 0, scales.scale, np.ptp(columns, axis=0))
    return squash(scales._replace(scale=scale).transform(columns), _REACH)


def leading_span(rows: np.ndarray, rank: int) -> np.ndarray:
    """Orthonormal columns that nearly span the leading right singular vectors; exact up to `rank`.

    This is one step of randomised subspace iteration (Halko, Martinsson and Tropp, 2011).
    scikit-learn's is no faster, and takes longer to import than a small calibration to run.
    """
    sketch = rows @ (rows.T @ generator(0).standard_normal((len(rows), rank)))
    return np.linalg.qr(rows.T @ np.linalg.qr(sketch).Q).Q


def _principal(centred: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal scores on the leading axes, and the sum of squares along each."""
    size = max(1, min(size, len(centred) // 4))
    if centred.shape[1] > 2 * size + 100:
        centred = centred @ leading_span(centred, size + 10)
    values, vectors = np.linalg.eigh(centred.T @ centred)
    kept = np.flatnonzero(values > 1e-11 * values[-1])[::-1][:size]
    return centred @ (vectors[:, kept] / np.sqrt(values[kept])), values[kept]


def _components(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Principal components, with each column in units of its noise; and what the signal leaves."""
    z = z_scores(z).values
    leading = _principal(z, min(_SIGNAL, z.shape[1] // 3))[0]
    z /= np.sqrt(np.maximum(1 - ((leading.T @ z) ** 2).sum(axis=0) / len(z), 1e-8))
    scores, sizes = _principal(z, _COMPONENTS)
    # The Marchenko-Pastur edge separates the signal's components from the noise's.
    edge = 1.5 * len(z) * (1 + np.sqrt(z.shape[1] / len(z))) ** 2
    signal = scores[:, : min(np.sum(sizes > edge), leading.shape[1])]
    return scores, z - signal @ (signal.T @ z)


def _octaves(scores: np.ndarray) -> list[np.ndarray]:
    """Components in blocks that double in size, so that later ones can be trusted less."""
    edges = 2 ** np.arange(1, _COMPONENTS.bit_length())
    return np.split(scores, edges[edges < scores.shape[1]], axis=1)


def _views(values: np.ndarray) -> Iterator[np.ndarray]:
    """A table as series of a few channels."""
    channels = values.shape[2]
    yield values if channels <= _CHANNELS else values.reshape(len(values), -1, 1)
    if channels > 2:
        yield np.stack([values.mean(axis=2), values.std(axis=2)], axis=2)


def _of_series(values: np.ndarray, *, embedded: bool) -> list[np.ndarray]:
    (n, steps, channels), means = values.shape, values.mean(axis=1)
    blocks = [_robust(means)]
    for order in _ORDERS:
        if steps >= _STEPS_PER_TERM * order * channels:
            slopes, errors = autoregression(values, order)
            spreads = np.sqrt(np.maximum(np.einsum("nii->ni", errors), 1e-200))
            correlations = errors / (spreads[:, None] * spreads[..., None])
            first, second = np.triu_indices(channels, 1)
            parts = slopes.reshape(n, -1), spreads, _log(spreads), correlations[:, first, second]
            blocks.append(_robust(np.hstack(parts)))
    if not embedded:
        return blocks
    quantiles = np.sort(values, axis=1)[:, np.round(_LEVELS * (steps - 1)).astype(int)]
    blocks.append(_robust(quantiles.reshape(n, -1)))
    common = _robust(values.reshape(-1, channels)).reshape(values.shape)
    own = (values - means[:, None]) / (values.std(axis=1, keepdims=True) + 1e-200)
    early = common[:, :_EMBEDDED_STEPS]
    for points in (common, own, np.concatenate([early[:, 1:], early[:, :-1]], axis=2)):
        blocks += _octaves(_embeddings(points))
    return blocks


def _embeddings(points: np.ndarray) -> np.ndarray:
    """The principal components of the runs' kernel mean embeddings."""
    pooled, width = points.reshape(-1, points.shape[2]), points.shape[2]
    candidates = pooled[subset(len(pooled), _SCALED_ROWS)]
    kernel = Gaussian().with_lengthscale(np.float64(0.5 * width**0.5))
    features = Nystrom.among(kernel, candidates, _LANDMARKS * min(width, 2), tolerance=1e-4)
    blocks = np.array_split(points, 1 + len(pooled) // 2**15)
    means = np.vstack(
        [
            features(b.reshape(-1, width)).reshape(*b.shape[:2], -1).mean(axis=1)
            for b in blocks
            if len(b)
        ]
    )
    return _principal(means - means.mean(axis=0), _EMBEDDED)[0]


def _log(sizes: np.ndarray) -> np.ndarray:
    """Logarithms, with a size that is only rounding taken as a little below the least real one."""
    least = np.where(sizes > 1e-4 * np.median(sizes, axis=0) + 1e-90, sizes, np.inf).min(axis=0)
    return np.log(np.maximum(sizes, np.where(np.isfinite(least), least / 2, 1)))
