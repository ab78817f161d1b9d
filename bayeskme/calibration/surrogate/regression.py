"""Regression on the parameters, for the surrogate's means, scales and correlations.

Each target takes the better of two models, by leave-one-out error: a sum of polynomials in a few
parameters, or a linear trend plus a Matérn Gaussian process in all of them.
"""

from functools import partial

import numpy as np

from bayeskme.calibration.surrogate.process import DEGREE, Features, Fit, Process
from bayeskme.interop.distributions import covariance_root
from bayeskme.numerics.distances import squared_distances

_MAX_CELLS = 500_000  # in the moments of the targets that are fitted together


class Regressor:
    """Fits any number of targets to one set of parameters. The `pilot` targets set the metric."""

    def __init__(self, theta: np.ndarray, pilot: np.ndarray, num_landmarks: int) -> None:
        low, high = theta.min(axis=0), theta.max(axis=0)
        radius = np.where(high > low, (high - low) / 2, 1.0)
        whitener = whitening(theta) / np.sqrt(theta.shape[1])
        features = Features(
            (low + high) / 2, radius, whitener, _landmarks(theta, whitener, num_landmarks)
        )

        def best(metric: np.ndarray, lengths: tuple[float, ...], *rivals: Process) -> Process:
            options = [Process(theta, features._replace(metric=metric / s)) for s in lengths]
            return max([*rivals, *options], key=lambda option: option.evidence(pilot)[0].sum())

        self.process = best(whitener, (0.8, 2.5, 8.0))
        if theta.shape[1] > 1:
            # Stretch the directions in which the fit bends, and flatten the others.
            values, vectors = np.linalg.eigh(self.process.curvature(theta, pilot))
            stretch = (np.maximum(values, 0) / (values.mean() + 1e-300) + 1e-3) ** 0.35
            self.process = best(
                self.process.features.metric @ (vectors * stretch), (0.6, 1.6), self.process
            )
        self.features = self.process.features
        self.terms = self.features.polynomials(theta)

    def fit(
        self, targets: np.ndarray, weights: np.ndarray | None = None, *, caution: float = 1.0
    ) -> Fit:
        """The process is taken where it wins by `caution` standard errors.

        `weights` are inverse variances. Only the polynomials use them in fitting.
        """
        weights = np.ones_like(targets) if weights is None else weights
        fit = self.process.fit(targets)
        additive = _fit_additive(self.terms, targets, weights / weights.mean(axis=0))
        gain = weights * ((targets - additive.held_out) ** 2 - (targets - fit.held_out) ** 2)
        # One wild held-out prediction must not hide a clear win on the other rows.
        gain = np.clip(gain, *np.quantile(gain, [0.002, 0.998], axis=0))
        simple = gain.mean(axis=0) <= caution * gain.std(axis=0) / np.sqrt(len(gain))
        padded = np.zeros_like(fit.coefficients)
        padded[: len(additive.coefficients)] = additive.coefficients
        return Fit(
            np.where(simple, padded, fit.coefficients),
            np.where(simple, additive.held_out, fit.held_out),
        )


def whitening(theta: np.ndarray) -> np.ndarray:
    """The matrix that gives centred rows an identity covariance. Constant columns get 0."""
    varies = np.ptp(theta, axis=0) > 0
    scale = np.where(varies, theta.std(axis=0), np.inf)
    scaled = (theta - theta.mean(axis=0)) / scale
    root = covariance_root(scaled.T @ scaled / len(theta) + np.diag(~varies + 1e-12))
    return np.linalg.inv(root).T / scale[:, None]


def _landmarks(theta: np.ndarray, metric: np.ndarray, size: int) -> np.ndarray:
    """Distinct rows: half spread out to the edges, and half wherever the runs are dense."""
    rows = np.unique(theta, axis=0)
    if len(rows) <= size:
        return rows
    scaled = (rows - rows.mean(axis=0)) @ metric
    chosen = list(np.linspace(0, len(rows) - 1, size // 2).astype(int))
    gaps = squared_distances(scaled[chosen], scaled, np.ones(())).min(axis=0)
    for _ in range(size - len(chosen)):
        chosen.append(gaps.argmax())
        offsets = scaled - scaled[chosen[-1]]
        gaps = np.minimum(gaps, np.einsum("ij,ij->i", offsets, offsets))
    return rows[chosen]


def _fit_additive(terms: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Fit:
    """Weighted least squares of each target on the polynomials that it selects."""
    n, width, _ = terms.shape
    design = np.column_stack([np.ones(n), terms.reshape(n, -1)])
    levels = (weights * targets).mean(axis=0)
    centred, size = targets - levels, design.shape[1]
    if targets.shape[1] > max(1, _MAX_CELLS // size**2):
        halves = (np.array_split(table, 2, axis=1) for table in (targets, weights))
        return Fit(*map(np.hstack, zip(*map(partial(_fit_additive, terms), *halves), strict=True)))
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
        leverage[:, j] = weights[:, j] * np.einsum("ij,ij->i", columns @ inverse, columns)
    coefficients[0] += levels
    residuals = targets - design @ coefficients
    return Fit(coefficients, targets - residuals / np.maximum(1 - leverage, 1e-3))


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
