"""Regression on the parameters, for the surrogate's means, scales and correlations.

Each target takes the better of two models, by leave-one-out error: a sum of polynomials in a few
parameters, or a linear trend plus a Matérn Gaussian process in all of them.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from bayeskme.interop.distributions import covariance_root
from bayeskme.kernels.radial import Matern
from bayeskme.numerics.distances import squared_distances

_DEGREE = 10
_RATIOS = np.geomspace(1e-10, 1e3, 40)  # noise to signal, per unit of the largest eigenvalue
_MATERN = Matern()


class Features(NamedTuple):
    """A constant, each parameter's Chebyshev polynomials, and kernels at the landmarks."""

    centre: np.ndarray
    radius: np.ndarray
    metric: np.ndarray  # from centred parameters to lengthscales
    landmarks: np.ndarray

    def polynomials(self, theta: np.ndarray) -> np.ndarray:
        """Shape `(n, parameters, degree)`. Only the linear term extrapolates."""
        scaled = (theta - self.centre) / self.radius
        terms = chebvander(np.clip(scaled, -1, 1), _DEGREE)[..., 1:]
        terms[..., 0] = scaled
        return terms

    def kernels(self, theta: np.ndarray) -> np.ndarray:
        a, b = ((rows - self.centre) @ self.metric for rows in (theta, self.landmarks))
        return _MATERN.profile(squared_distances(a, b, np.ones(())))

    def predict(self, theta: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        polynomial, kernel = np.split(coefficients[1:], [len(self.centre) * _DEGREE])
        values = coefficients[0] + self.polynomials(theta).reshape(len(theta), -1) @ polynomial
        return values + self.kernels(theta) @ kernel if kernel.any() else values


class Fit(NamedTuple):
    """Coefficients on the `Features`, and leave-one-out predictions, a column for each target."""

    coefficients: np.ndarray
    held_out: np.ndarray


class _Process:
    """A linear trend plus a Gaussian process, with one eigendecomposition for all targets."""

    def __init__(self, theta: np.ndarray, features: Features) -> None:
        self.features = features
        trend = np.column_stack([np.ones(len(theta)), (theta - features.centre) / features.radius])
        self.trend, self.to_trend = trend, np.linalg.pinv(trend, rtol=1e-12)
        whitener = np.linalg.inv(
            np.linalg.cholesky(
                features.kernels(features.landmarks) + 1e-11 * np.eye(len(features.landmarks))
            )
        ).T
        kernels = features.kernels(theta)
        self.overlap = self.to_trend @ kernels
        curved = (kernels - trend @ self.overlap) @ whitener
        values, rotation = np.linalg.eigh(curved.T @ curved)
        kept = values > 1e-13 * max(values[-1], 1e-6)
        self.values, rotation = values[kept], rotation[:, kept] / np.sqrt(values[kept])
        self.vectors, self.to_landmarks = curved @ rotation, whitener @ rotation

    def evidence(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each target's best log evidence, the shrinkage that gives it, and its projection."""
        rest = targets - self.trend @ (self.to_trend @ targets)
        projected, total = self.vectors.T @ rest, (rest**2).sum(axis=0)
        signal = self.values / (_RATIOS[:, None] * self.values.max(initial=0))
        kept = signal / (1 + signal)
        unexplained = np.maximum(total - kept @ projected**2, 1e-14 * total) + 1e-200
        degrees = len(targets) - self.trend.shape[1]
        scores = -(degrees * np.log(unexplained) + np.log1p(signal).sum(axis=1)[:, None]) / 2
        return scores.max(axis=0), kept[scores.argmax(axis=0)].T, projected

    def fit(self, targets: np.ndarray) -> Fit:
        _, kept, projected = self.evidence(targets)
        linear, curved = self.to_trend @ targets, kept * projected
        residuals = targets - self.trend @ linear - self.vectors @ curved
        leverage = (self.trend * self.to_trend.T).sum(axis=1)[:, None] + self.vectors**2 @ kept
        on_kernels = self.to_landmarks @ curved
        linear = linear - self.overlap @ on_kernels
        polynomial = np.zeros((len(linear) - 1, _DEGREE, targets.shape[1]))
        polynomial[:, 0] = linear[1:]
        coefficients = np.vstack([linear[:1], *polynomial, on_kernels])
        return Fit(coefficients, targets - residuals / np.maximum(1 - leverage, 1e-3))

    def curvature(self, theta: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The covariance of the fit's gradients, in lengthscales and units of noise."""
        fit = self.fit(targets)
        coefficients = fit.coefficients / ((targets - fit.held_out).std(axis=0) + 1e-100)
        rows, steps = (
            theta[:: max(1, len(theta) // 100)],
            0.02 * np.linalg.pinv(self.features.metric),
        )
        here = self.features.predict(rows, coefficients)
        slopes = np.stack(
            [self.features.predict(rows + step, coefficients) - here for step in steps]
        )
        slopes = (slopes - slopes.mean(axis=1, keepdims=True)).reshape(len(steps), -1)
        return slopes @ slopes.T


class Regressor:
    """Fits any number of targets to one set of parameters. The `pilot` targets set the metric."""

    def __init__(self, theta: np.ndarray, pilot: np.ndarray, num_landmarks: int) -> None:
        low, high = theta.min(axis=0), theta.max(axis=0)
        radius = np.where(high > low, (high - low) / 2, 1.0)
        whitener = whitening(theta) / np.sqrt(theta.shape[1])
        features = Features(
            (low + high) / 2, radius, whitener, _landmarks(theta, whitener, num_landmarks)
        )

        def best(metric: np.ndarray, lengths: tuple[float, ...], *rivals: _Process) -> _Process:
            options = [_Process(theta, features._replace(metric=metric / s)) for s in lengths]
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
    ridge = np.concatenate([[0.0], np.tile(1e-9 + 1e-5 * np.arange(_DEGREE) ** 3, width), [0.0]])
    moments += np.diag(ridge)
    blocks = 1 + np.arange(width * _DEGREE).reshape(width, _DEGREE)
    rest, active = moments.copy(), np.zeros(len(moments), dtype=bool)
    added = np.zeros(1, dtype=int)
    while len(added):
        active[added] = True
        rest -= rest[:, added] @ np.linalg.solve(rest[np.ix_(added, added)], rest[added])
        free = ~active[blocks]
        grams = rest[blocks[:, :, None], blocks[:, None]] * free[:, :, None] * free[:, None]
        roots = np.linalg.cholesky(grams + (~free + 1e-11 * n)[:, :, None] * np.eye(_DEGREE))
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
