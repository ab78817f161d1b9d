"""Generic features of long, flat outputs, read as curves, as sets of draws and as series."""

import numpy as np

from bayeskme.numerics.randomness import generator, subset

_COMPONENTS = 24
_SMOOTH_COMPONENTS = 12
_BLOCKS = 24
_LEVELS = np.array([0, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1])
_LAGS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_CHANNELS = 8


def describe(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's leading components, and all its features. Every row is treated alike."""
    x = x[:, np.ptp(x, axis=0) > 0]
    if not x.size:
        return x, x
    period, z = _period(x), tamed(_straightened(x))
    scores, residuals = _components(z)
    # Few runs find a smooth curve's directions far better among its block means.
    smooth = _components(np.hstack([_block_means(part) for part in _channels(z, period)]))[0]
    scores = np.hstack([smooth[:, :_SMOOTH_COMPONENTS], scores])
    channels = _channels(x, period)
    parts = [scores, _spreads(residuals), _autocorrelations(residuals)]
    parts += [_as_draws(channel) for channel in channels]
    centred = [channel - channel.mean(axis=1, keepdims=True) for channel in channels]
    parts += [_autocorrelations(channel) for channel in centred]
    parts += [_correlation(a, b)[:, None] for i, a in enumerate(centred) for b in centred[:i]]
    return standardized(scores), standardized(tamed(np.hstack(parts)))


def standardized(columns: np.ndarray) -> np.ndarray:
    """The columns that vary, with mean 0 and variance 1."""
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)


def _straightened(x: np.ndarray) -> np.ndarray:
    """Roots of counts and logarithms of positive values, whose noise tends to grow with them."""
    if x.min() < 0:
        return x
    rows = x[subset(len(x), 50)]
    return np.sqrt(x) if x.min() == 0 or (rows == np.round(rows)).all() else np.log(x)


def tamed(x: np.ndarray) -> np.ndarray:
    """Robustly scaled columns: unchanged in the bulk, and logarithmic far out in the tails."""
    rows = np.sort(x[subset(len(x), 200)], axis=0)
    low, middle, high = rows[(np.array([0.05, 0.5, 0.95]) * len(rows)).astype(int)]
    scale = np.where(high > low, high - low, np.ptp(x, axis=0))
    z = (x - middle) / np.where(scale > 0, scale, 1)
    far = np.abs(z) > 2
    z[far] = np.sign(z[far]) * (2 + np.log(np.abs(z[far]) - 1))
    return z


def _components(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Leading principal components, with each column in units of its noise; and what they leave."""
    z = z[:, np.ptp(z, axis=0) > 0]
    z -= z.mean(axis=0)
    if not z.size:
        return z, z
    size = max(1, min(_COMPONENTS, min(z.shape) // 2))
    total = np.einsum("ij,ij->j", z, z)
    z /= np.sqrt(total)
    basis = _leading(z, z @ generator(0).standard_normal((z.shape[1], size)))
    z /= np.sqrt(np.maximum(1 - ((basis.T @ z) ** 2).sum(axis=0), 1e-4))
    basis = _leading(z, basis)
    loadings = basis.T @ z
    values, rotation = np.linalg.eigh(loadings @ loadings.T)
    kept = values > 1e-12 * values[-1]
    # The Marchenko-Pastur edge separates the signal's components from the noise's.
    signal = rotation[:, values > 1.5 * (1 + np.sqrt(z.shape[1] / len(z))) ** 2]
    scores = z @ (loadings.T @ rotation[:, kept][:, ::-1])
    return scores, z - (basis @ signal) @ (signal.T @ loadings)


def _leading(z: np.ndarray, start: np.ndarray) -> np.ndarray:
    """One step of subspace iteration."""
    return np.linalg.qr(z @ (z.T @ start))[0]


def _period(x: np.ndarray) -> int:
    """The number of interleaved variables: the step that best sorts a row's values into groups."""
    rows = x[subset(len(x), 50)]
    offsets = rows - np.median(rows, axis=1, keepdims=True)
    views = np.vstack([offsets, np.abs(offsets)])

    def contrast(step: int) -> float:
        groups = views.reshape(len(views), -1, step)
        between = groups.shape[1] * groups.mean(axis=1).var(axis=1, ddof=1)
        return float(np.mean(between / (views.var(axis=1) + 1e-300)))

    steps = [d for d in range(2, _MAX_CHANNELS + 1) if x.shape[1] % d == 0 and x.shape[1] >= 8 * d]
    contrasts = {1: 2.0} | {step: contrast(step) for step in steps}
    return max(contrasts, key=lambda step: contrasts[step])


def _channels(x: np.ndarray, period: int) -> list[np.ndarray]:
    return [np.ascontiguousarray(x[:, start::period]) for start in range(period)]


def _block_means(x: np.ndarray) -> np.ndarray:
    blocks = np.array_split(x, min(_BLOCKS, x.shape[1]), axis=1)
    return np.column_stack([block.mean(axis=1) for block in blocks])


def _as_draws(x: np.ndarray) -> np.ndarray:
    """What does not depend on the order: location, scale and shape."""
    quantiles = np.sort(x, axis=1)[:, np.round(_LEVELS * (x.shape[1] - 1)).astype(int)]
    mean, spread = x.mean(axis=1, keepdims=True), x.std(axis=1, keepdims=True)
    widths = np.hstack([spread, (quantiles[:, ::-1] - quantiles)[:, 2:5]])
    shape = (quantiles - quantiles[:, 5:6]) / np.maximum(widths[:, 2:3], 1e-3 * spread + 1e-300)
    return np.hstack([mean, quantiles, widths, _log(widths), shape])


def _spreads(residuals: np.ndarray) -> np.ndarray:
    """The noise's size, overall and in each quarter."""
    parts = [residuals, *np.array_split(residuals, min(4, residuals.shape[1]), axis=1)]
    spreads = np.sqrt(np.column_stack([np.einsum("ij,ij->i", part, part) for part in parts]))
    return np.hstack([spreads[:, :1], _log(spreads)])


def _autocorrelations(x: np.ndarray) -> np.ndarray:
    """Autocorrelations, and the size of what each value adds to the one before."""
    total = np.einsum("ij,ij->i", x, x)[:, None] + 1e-300
    lagged = [np.einsum("ij,ij->i", x[:, lag:], x[:, :-lag]) for lag in _LAGS]
    rho = np.column_stack(lagged) / total
    innovation = np.sqrt(total * np.maximum(1 - rho[:, :1] ** 2, 0))
    return np.hstack([rho, innovation, _log(innovation)])


def _correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.einsum("ij,ij->i", a, b) / (norms + 1e-300)


def _log(sizes: np.ndarray) -> np.ndarray:
    """Logarithms, with 0 taken as a little below the column's least positive value."""
    least = np.where(sizes > 0, sizes, np.inf).min(axis=0)
    return np.log(np.maximum(sizes, np.where(np.isfinite(least), least / 2, 1)))
