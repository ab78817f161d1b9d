"""Rows in time order. Resampling blocks of them misses what neighbouring blocks share."""

import numpy as np

from bayeskme.numerics.precision import Array, namespace, safe_divide
from bayeskme.numerics.robust import squash, standardize

_ENTRIES = 2**18  # transformed at once


def autocorrelation_time(rows: Array) -> Array:
    """The longest integrated autocorrelation time of any column or of its distance from the middle.

    Autocorrelations are summed in pairs while those stay positive and falling (Geyer, 1992).
    """
    xp, n, longest = namespace(rows), len(rows), 1.0
    columns, step = squash(standardize(rows).values.T, 1.0), max(_ENTRIES // n, 1)
    for at in range(0, len(columns), step):
        series = xp.concatenate([columns[at : at + step], xp.abs(columns[at : at + step])])
        spectrum = xp.fft.rfft(series - series.mean(axis=1, keepdims=True), 2 << n.bit_length())
        covariances = xp.fft.irfft(spectrum.real**2 + spectrum.imag**2)[:, : n - n % 2]
        pairs = xp.minimum.accumulate(covariances[:, ::2] + covariances[:, 1::2], axis=1)
        times = safe_divide(2 * xp.maximum(pairs, 0).sum(axis=1), covariances[:, 0]) - 1
        longest = xp.maximum(longest, times.max())
    return longest


def correlation_length(time: Array) -> Array:
    """Twice the lag at which the correlation has fallen to 1 / e; about 0 for independent rows."""
    return time - 1 / time + 1e-9


def share_within(length: float, time: Array) -> Array:
    """The share of the long-run variance inside blocks, as in an autoregression of order one."""
    spans = 2 * length / correlation_length(time)
    return 1 + namespace(spans).expm1(-spans) / spans


def without_neighbours(gram: Array, slot_of_row: np.ndarray, mass: np.ndarray) -> Array:
    """Slots' Gram matrices in which pairs of neighbouring slots carry no evidence.

    MMD² ignores any part of the form a[i] + a[j]. That part is fitted to the other pairs and
    removed, which leaves a neutral value to put in the neighbours' place.
    """
    pairs = np.outer(mass, mass)
    apart = 1 - np.eye(len(mass))
    apart[slot_of_row[:-1], slot_of_row[1:]] = apart[slot_of_row[1:], slot_of_row[:-1]] = 0
    weights, kept = apart * pairs, gram * apart
    level = kept.sum(axis=(1, 2))[:, None, None] / weights.sum()
    effects = kept.sum(axis=2) @ np.linalg.pinv(np.diag(weights.sum(axis=1)) + weights, 1e-12, True)
    residuals = kept - weights * (effects[:, :, None] + effects[:, None])
    return residuals + level * (pairs - np.diag(mass))
