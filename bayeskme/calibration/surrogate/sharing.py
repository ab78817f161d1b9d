"""Reduced-rank regression: outputs that move together with the parameters are learned together."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayeskme.regression.location_scale import Fit
from bayeskme.regression.ridge import LeastSquares

_ROTATIONS = 20
_FAINT = 0.25  # of an axis's largest loading; a smaller one only brings in another output's noise


def fit_shared(
    regress: Callable[..., Fit], targets: np.ndarray, weights: np.ndarray | None = None
) -> Fit:
    """`regress(targets, weights)`, or, if better, a few common curves plus each target's own.

    Repeated draws, or a smooth curve read at many times, then count as the data that they are.
    """
    separate = regress(targets, weights)
    precisions = np.ones_like(targets) if weights is None else weights / weights.mean(axis=0)
    noise = np.sqrt((precisions * (targets - separate.held_out) ** 2).mean(axis=0)) + 1e-150
    if not (axes := _common_axes(targets / noise, separate.held_out / noise, precisions)).size > 0:
        return separate
    pooled = None if weights is None else 1 / ((1 / precisions) @ axes**2)
    common = regress((targets / noise) @ axes, pooled)
    curves = common.held_out - common.held_out.mean(axis=0)
    loadings = np.column_stack(
        [_loadings(curves, target, w) for target, w in zip(targets.T, precisions.T, strict=True)]
    )
    parts = (part @ loadings for part in (common.intercept, common.slopes, common.held_out))
    common = replace(common, **dict(zip(("intercept", "slopes", "held_out"), parts, strict=True)))
    shared = common + regress(targets - common.held_out, weights)
    errors = np.sqrt((precisions * (targets - shared.held_out) ** 2).mean(axis=0)) + 1e-150
    # The loadings were fitted to these rows, which flatters them by this much.
    return shared if np.log(errors / noise).mean() < -axes.shape[1] / len(targets) else separate


def _common_axes(targets: np.ndarray, held_out: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """The directions in which predictions and targets agree; none unless they are few."""
    (n, width), roots = targets.shape, np.sqrt(precisions.mean(axis=1, keepdims=True))
    targets, held_out = (roots * (a - a.mean(axis=0)) for a in (targets, held_out))
    cross = held_out.T @ (2 * targets - held_out)  # the squared error that the predictions save
    values, vectors = np.linalg.eigh((cross + cross.T) / 2)
    axes = vectors[:, values > max(2 * width + np.log(n), -values[0])]
    if not 0 < axes.shape[1] <= width // 2:
        return axes[:, :0]
    axes = _varimax(axes)
    trimmed = axes * (np.abs(axes) > _FAINT * np.abs(axes).max(axis=0))
    return trimmed / np.linalg.norm(trimmed, axis=0)


def _varimax(axes: np.ndarray) -> np.ndarray:
    """The rotation in which each axis loads on the fewest targets (Kaiser, 1958)."""
    rotated = axes
    for _ in range(_ROTATIONS):
        left, _, right = np.linalg.svd(axes.T @ (rotated**3 - rotated * (rotated**2).mean(axis=0)))
        rotated = axes @ left @ right
    return rotated


def _loadings(curves: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Least squares on the curves, without the terms that BIC would leave out."""
    n = len(target)
    fit = LeastSquares.of(np.c_[np.ones(n), curves], weights, n)
    variances = (weights * fit.residuals(target) ** 2).mean() * fit.covariance.diagonal()
    used = np.r_[True, (fit.coefficients(target) ** 2 > np.log(n) * variances)[1:]]
    loadings = np.zeros(len(used))
    loadings[used] = LeastSquares.of(fit.columns[:, used], weights, n).coefficients(target)
    return loadings[1:]
