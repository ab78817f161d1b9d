"""Regression on the parameters, for the surrogate's means, scales and correlations.

Each target takes the better of two models, by leave-one-out error: a sum of polynomials in a few
parameters, or a linear trend plus a Matérn Gaussian process in all of them.
"""

import numpy as np

from bayeskme.calibration.surrogate.process import DEGREE, Features, Fit, Process
from bayeskme.interop.distributions import covariance_root
from bayeskme.numerics.distances import squared_distances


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
        for j, (target, weight) in enumerate(zip(targets.T, weights.T, strict=True)):
            coefficients, held_out = _fit_additive(self.terms, target, weight / weight.mean())
            gain = weight * ((target - held_out) ** 2 - (target - fit.held_out[:, j]) ** 2)
            # One wild held-out prediction must not hide a clear win on the other rows.
            gain = np.clip(gain, *np.quantile(gain, [0.002, 0.998]))
            if gain.mean() <= caution * gain.std() / np.sqrt(len(gain)):
                fit.coefficients[:, j] = np.pad(coefficients, (0, len(self.features.landmarks)))
                fit.held_out[:, j] = held_out
        return fit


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


def _fit_additive(
    terms: np.ndarray, target: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Forward selection by BIC. Each step adds one parameter's next few polynomials."""
    n, width, _ = terms.shape
    design = np.column_stack([np.ones(n), terms.reshape(n, -1)])
    level = weight @ target / n
    stacked = np.column_stack([design, target - level]) * np.sqrt(weight)[:, None]
    moments = stacked.T @ stacked
    # A slight ridge keeps high degrees calm in gaps between the runs.
    ridge = np.concatenate([[0.0], np.tile(1e-9 + 1e-5 * np.arange(DEGREE) ** 3, width), [0.0]])
    moments += np.diag(ridge)
    blocks = 1 + np.arange(width * DEGREE).reshape(width, DEGREE)
    rest, active = moments.copy(), np.zeros(len(moments), dtype=bool)
    added = np.zeros(1, dtype=int)
    while len(added):
        active[added] = True
        rest -= rest[:, added] @ np.linalg.solve(rest[np.ix_(added, added)], rest[added])
        free = ~active[blocks]
        grams = rest[blocks[:, :, None], blocks[:, None]] * free[:, :, None] * free[:, None]
        roots = np.linalg.cholesky(grams + (~free + 1e-11 * n)[:, :, None] * np.eye(DEGREE))
        explained = (
            np.linalg.solve(roots, (rest[blocks, -1] * free)[..., None])[..., 0] ** 2
        ).cumsum(axis=1)
        floor = 1e-13 * moments[-1, -1] + 1e-200
        left = np.maximum(rest[-1, -1] - explained, floor) / max(rest[-1, -1], floor)
        scores = -n * np.log(left) - (np.log(n) + np.log(width) / 2) * free.cumsum(axis=1)
        j, degree = np.unravel_index(scores.argmax(), scores.shape)
        room = active.sum() < n // 4
        added = blocks[j, : degree + 1][free[j, : degree + 1] & (scores.max() > 1e-6) & room]
    chosen = active.nonzero()[0]
    inverse = np.linalg.inv(moments[np.ix_(chosen, chosen)])
    coefficients = np.zeros(design.shape[1])
    coefficients[chosen] = inverse @ moments[chosen, -1]
    coefficients[0] += level
    leverage = ((stacked[:, chosen] @ inverse) * stacked[:, chosen]).sum(axis=1)
    return coefficients, target - (target - design @ coefficients) / np.maximum(1 - leverage, 1e-3)
