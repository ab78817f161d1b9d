"""Sums of polynomials in a few parameters, chosen by forward selection.

Every target has its own weights and its own terms, so all are swept together in their moments: a
`Ridge` for each would pass over the runs again.
"""

from functools import partial

import numpy as np

from bayeskme.calibration.surrogate.process import DEGREE
from bayeskme.regression.ridge import row_forms

_MAX_CELLS = 500_000  # in the moments of the targets that are fitted together


def fit_additive(
    terms: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each target's coefficients on a constant and the terms, and its held-out predictions."""
    n, width, _ = terms.shape
    design = np.column_stack([np.ones(n), terms.reshape(n, -1)])
    levels = (weights * targets).mean(axis=0)
    centred, size = targets - levels, design.shape[1]
    if targets.shape[1] > max(1, _MAX_CELLS // size**2):
        halves = (np.array_split(table, 2, axis=1) for table in (targets, weights))
        return tuple(map(np.hstack, zip(*map(partial(fit_additive, terms), *halves), strict=True)))
    moments = np.empty((targets.shape[1], size + 1, size + 1))  # of the design, then the target
    if (weights == 1).all():
        moments[:, :-1, :-1] = design.T @ design
    else:
        moments[:, :-1, :-1] = [(s := design * root[:, None]).T @ s for root in np.sqrt(weights.T)]
    moments[:, -1, :-1] = moments[:, :-1, -1] = (weights * centred).T @ design
    moments[:, -1, -1] = (weights * centred**2).sum(axis=0)
    # A slight ridge keeps high degrees calm in gaps between the runs.
    moments += np.diag(np.r_[0, np.tile(1e-9 + 1e-5 * np.arange(DEGREE) ** 3, width), 0])
    coefficients, leverage = np.zeros((size, len(moments))), np.empty_like(targets)
    for j, active in enumerate(_select(moments, n)):
        inverse, columns = np.linalg.inv(moments[j, active][:, active]), design[:, active[:-1]]
        coefficients[active[:-1], j] = inverse @ moments[j, active, -1]
        leverage[:, j] = weights[:, j] * row_forms(columns, inverse)
    coefficients[0] += levels
    residuals = targets - design @ coefficients
    return coefficients, targets - residuals / np.maximum(1 - leverage, 1e-3)


def _select(moments: np.ndarray, n: int) -> np.ndarray:
    """Forward selection by BIC, for all targets. A step adds one parameter's next few degrees."""
    blocks = np.arange(1, moments.shape[1] - 1).reshape(-1, DEGREE)
    active = np.zeros(moments.shape[:2], dtype=bool)
    active[:, 0] = True
    rest = moments - moments[:, :, :1] * moments[:, :1] / moments[:, :1, :1]
    floors, live = 1e-13 * moments[:, -1, -1:, None] + 1e-200, np.arange(len(moments))
    while True:
        free = ~active[live][:, blocks]
        grams = rest[:, blocks[:, :, None], blocks[:, None]] * free[..., None] * free[:, :, None]
        roots = np.linalg.cholesky(grams + (~free + 1e-11 * n)[..., None] * np.eye(DEGREE))
        explained = np.linalg.solve(roots, (rest[:, blocks, -1] * free)[..., None])[..., 0] ** 2
        total, floor = rest[:, -1, -1:, None], floors[live]
        left = np.maximum(total - explained.cumsum(axis=2), floor) / np.maximum(total, floor)
        scores = -n * np.log(left) - (np.log(n) + np.log(len(blocks)) / 2) * free.cumsum(axis=2)
        scores = scores.reshape(len(live), -1)
        going = np.flatnonzero((scores.max(axis=1) > 1e-6) & (active[live].sum(axis=1) < n // 4))
        if not len(going):
            return active
        best, degree = np.divmod(scores[going].argmax(axis=1), DEGREE)
        added = free[going, best] & (np.arange(DEGREE) <= degree[:, None])
        live, rest = live[going], rest[going]
        active[live[:, None], blocks[best]] |= added
        # Sweep the added columns out. The block's others are masked into an identity.
        swept = rest[np.arange(len(live))[:, None], blocks[best]] * added[..., None]
        pivots = np.take_along_axis(swept, blocks[best][:, None], 2) * added[:, None]
        pivots += ~added[..., None] * np.eye(DEGREE)
        rest -= swept.swapaxes(1, 2) @ (np.linalg.inv(pivots) @ swept)
