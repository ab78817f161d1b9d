"""The conditional embedding of a simulator's output in location-scale form, as a likelihood.

    warp(x) = mean(θ) + scale(θ) z,    pairs of z have correlation ρ(θ),    the rest has one shape

Every part is fitted to leave-one-out residuals, so the likelihood includes its own error.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bayeskme.calibration.surrogate import outputs
from bayeskme.calibration.surrogate.regression import Regressor
from bayeskme.calibration.surrogate.sharing import fit_shared
from bayeskme.calibration.surrogate.training import OBSERVED, Training
from bayeskme.numerics.mixture import Mixture
from bayeskme.regression.location_scale import Fit, LocationScale, fit_log_variance, side_by_side
from bayeskme.regression.shapes import Student, fit_shape

_COMPONENTS = {False: 4, True: 15}  # at most, in the residuals' shape, by whether the fit is final
_SCORING_STEPS, _CORRELATION_STEPS = 3, 6
_CAUTION = (
    2.0  # standard errors by which a process must win, for a scale's or angle's noisy targets
)
_MOVING = 6.0  # the z-score at which a correlation moves with θ; there are very many pairs to try
_EXTREME = 0.001  # of the predicted scales and angles at each end, beyond which they are held
_LARGEST_Z, _LARGEST_ANGLE, _LARGEST_SCORE = 4.0, 3.0, 5.0  # so that one run cannot set an angle


class Noise(NamedTuple):
    """How warped outputs scatter, given their means, log variances and the pairs' atanh ρ."""

    continuous: np.ndarray  # the other outputs are small counts
    pairs: np.ndarray
    shape: Student | Mixture | None = None
    counts: outputs.Counts | None = None

    def standardize(
        self, values: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The continuous outputs' z, and the log Jacobian of making it."""
        means, log_variances, angles = np.split(
            predicted, [values.shape[1], 2 * values.shape[1]], axis=1
        )
        z = (values - means) * np.exp(-log_variances / 2)
        first, second = self.pairs.T
        z[:, second] = z[:, second] * np.cosh(angles) - z[:, first] * np.sinh(angles)
        jacobian = np.log(np.cosh(angles)).sum(axis=1) - log_variances @ self.continuous / 2
        return z[:, self.continuous], jacobian

    def log_prob(self, values: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, and its part that says how typical the residuals are."""
        z, jacobian = self.standardize(values, predicted)
        typical = np.zeros(len(z)) if self.shape is None else self.shape.log_prob(z)
        if self.counts is not None:
            roots = predicted[:, : values.shape[1]][:, ~self.continuous]
            typical += self.counts.log_prob(_unroot(values[:, ~self.continuous]), roots).sum(axis=1)
        return typical + jacobian, typical


class LocationScaleLikelihood(NamedTuple):
    """The model, with the warped `queries` whose likelihoods it gives."""

    curves: Fit  # the means, log variances and angles
    limits: np.ndarray  # on each prediction: scales are not extrapolated
    leverage: Callable[[np.ndarray], np.ndarray]
    noise: Noise
    queries: np.ndarray
    score: float  # the held-out log likelihood of all runs
    typical: np.ndarray  # how typical each run's held-out residuals are

    @staticmethod
    def fit(runs: Training) -> "LocationScaleLikelihood":
        """To outputs that all vary."""
        return _fit(_warp(runs), runs.rng, runs.final)

    def __call__(self, theta: np.ndarray, queries: np.ndarray = OBSERVED) -> np.ndarray:
        predicted = self._predict(theta.reshape(-1, theta.shape[2])).reshape(*theta.shape[:2], -1)
        if len(queries) == 1:
            return self.noise.log_prob(self.queries[queries], predicted[0])[0][None]
        predicted = np.broadcast_to(predicted, (len(queries), *predicted.shape[1:]))
        values = self.queries[queries].repeat(theta.shape[1], axis=0)
        return self.noise.log_prob(values, predicted.reshape(len(values), -1))[0].reshape(
            len(queries), -1
        )

    def typical_at(self, theta: np.ndarray) -> np.ndarray:
        """How typical the observation's residuals are at each θ."""
        return self.noise.log_prob(self.queries[OBSERVED], self._predict(theta))[1]

    def _predict(self, theta: np.ndarray) -> np.ndarray:
        predicted, width = np.clip(self.curves(theta), *self.limits), self.queries.shape[1]
        predicted[:, width : 2 * width] += np.log1p(self.leverage(theta))
        return predicted


class _Runs(NamedTuple):
    """Warped runs, with what every fit to them shares."""

    regressor: Regressor
    x: np.ndarray
    values: np.ndarray
    observed: np.ndarray
    log_slopes: np.ndarray
    rounding: np.ndarray  # the width that a whole number stands for, once warped
    countable: np.ndarray
    leverage: Callable[[np.ndarray], np.ndarray]
    inflation: np.ndarray  # the log of each held-out error's variance over the noise's


def _fit(runs: _Runs, rng: np.random.Generator, final: bool) -> LocationScaleLikelihood:
    regress, fit_scale = (
        partial(fit_shared, runs.regressor.fit, runs.values),
        partial(_fit_scale, runs),
    )
    mean, scale, _, _ = LocationScale.fit(runs.values, regress(), fit_scale, regress)
    best, predicted = _fit_noise(runs, mean, scale, _COMPONENTS[final], rng)
    rival = best
    # Least squares wastes the sharp edges of a non-Gaussian shape; Fisher scoring uses them.
    for _ in range(_SCORING_STEPS if final and isinstance(best.noise.shape, Mixture) else 0):
        targets = _scoring_step(rival.noise, runs.values, predicted)
        mean = runs.regressor.fit(targets, np.exp(-scale.held_out))
        rival, predicted = _fit_noise(
            runs, mean, fit_scale((runs.values - mean.held_out) ** 2), _COMPONENTS[final], rng
        )
        best = max(best, rival, key=lambda likelihood: likelihood.score)
    return best


def _warp(runs: Training) -> _Runs:
    theta, x, observed = runs.theta, runs.outputs, runs.queries
    n, columns = len(x), np.arange(x.shape[1])
    options, slopes = outputs.warps(x, observed)
    pilot = options[np.isfinite(slopes[1, 0]).astype(int), :n, columns].T
    regressor = Regressor(theta, pilot, runs.num_landmarks)
    countable = outputs.small_counts(x, observed)
    warp = np.where(countable, 1, outputs.choose_warps(regressor, options[:, :n], slopes[:, :n]))
    values, target = np.split(options[warp, :, columns].T, [n])
    log_slopes = slopes[warp, :n, columns].T
    rounding = (x == np.round(x)).all(axis=0) * np.exp(log_slopes)
    leverage = partial(regressor.process.variance, penalties=regressor.process.penalties(values))
    inflation = -np.log(np.maximum(1 - leverage(theta), 1e-3))
    return _Runs(regressor, x, values, target, log_slopes, rounding, countable, leverage, inflation)


def _fit_scale(runs: _Runs, squares: np.ndarray) -> Fit:
    floor = runs.rounding**2 / 12 + (1e-7 * runs.values.std(axis=0)) ** 2
    squares = squares * np.exp(-runs.inflation) + floor + 1e-200
    return fit_log_variance(
        partial(fit_shared, partial(runs.regressor.fit, caution=_CAUTION)), squares
    )


def _fit_noise(
    runs: _Runs, mean: Fit, scale: Fit, max_components: int, rng: np.random.Generator
) -> tuple[LocationScaleLikelihood, np.ndarray]:
    """The likelihood around this mean and scale, and its held-out predictions for the runs."""
    scale, bare = replace(scale, held_out=scale.held_out + runs.inflation), scale.held_out
    spread = runs.values + runs.rounding * rng.uniform(-0.5, 0.5, runs.x.shape)
    z = (spread - mean.held_out) * np.exp(-scale.held_out / 2)
    counts, counted = _fit_counts(
        runs.x, mean.held_out, z, runs.log_slopes - scale.held_out / 2, runs.countable
    )
    pairs, angle = _fit_correlations(runs.regressor, z * ~counted)
    curves = side_by_side(mean, scale, angle)
    held_out = curves.held_out
    noise, seen = Noise(~counted, pairs, counts=counts), np.where(counted, runs.values, spread)
    if not counted.all():
        noise = noise._replace(
            shape=fit_shape(noise.standardize(seen, held_out)[0], max_components, rng)
        )
    density, typical = noise.log_prob(seen, held_out)
    limits = np.quantile(
        np.hstack([mean.held_out, bare, angle.held_out]), [_EXTREME, 1 - _EXTREME], axis=0
    )
    limits[:, : len(counted)] = [[-np.inf], [np.inf]]
    score = density.sum() + runs.log_slopes[:, ~counted].sum()
    return LocationScaleLikelihood(
        curves, limits, runs.leverage, noise, runs.observed, score, typical
    ), held_out


def _scoring_step(noise: Noise, values: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Working targets for the mean: its current value plus the score over the information."""
    width = values.shape[1]
    scales, here = np.exp(predicted[:, width : 2 * width] / 2), noise.log_prob(values, predicted)[0]
    nudges = 1e-5 * np.eye(width, predicted.shape[1])
    scores = (
        np.column_stack(
            [
                noise.log_prob(values, predicted + s[:, None] * nudge)[0] - here
                for s, nudge in zip(scales.T, nudges, strict=True)
            ]
        )
        / 1e-5
    )
    return predicted[:, :width] + scales * (
        scores @ np.linalg.pinv(scores.T @ scores / len(scores))
    )


def _fit_counts(
    x: np.ndarray, roots: np.ndarray, z: np.ndarray, log_slopes: np.ndarray, candidates: np.ndarray
) -> tuple[outputs.Counts | None, np.ndarray]:
    """Treat as counts the candidates that are likelier so, than as correlated Gaussians."""
    counted = candidates.copy()
    if candidates.any():
        n, width = z.shape
        as_counts = outputs.Counts.fit(x[:, candidates], roots[:, candidates])
        scores = as_counts.log_prob(x[:, candidates], roots[:, candidates]).mean(axis=0)
        precision = np.linalg.inv(z.T @ z / n + 1e-6 * np.eye(width)).diagonal()
        gaussian = log_slopes.mean(axis=0) + (np.log(precision / (2 * np.pi)) - 1 - width / n) / 2
        counted[candidates] = scores > gaussian[candidates] - 0.01
    return (
        outputs.Counts.fit(x[:, counted], roots[:, counted]) if counted.any() else None
    ), counted


def _fit_correlations(regressor: Regressor, z: np.ndarray) -> tuple[np.ndarray, Fit]:
    """Find disjoint pairs whose correlation moves with the parameters, and fit atanh ρ."""
    n, z = len(z), np.clip(z, -_LARGEST_Z, _LARGEST_Z)
    first, second = np.triu_indices(z.shape[1], 1)
    products = z[:, first] * z[:, second]
    products = (products - products.mean(axis=0)) / (products.std(axis=0) + 1e-300)
    terms = regressor.terms[..., :2].reshape(n, -1)
    terms = (terms - terms.mean(axis=0)) / (terms.std(axis=0) + 1e-12)
    strength = np.abs(terms.T @ products).max(axis=0) / np.sqrt(n)
    chosen: list[list[int]] = []
    for k in np.argsort(-strength)[: np.sum(strength > _MOVING)]:
        if not np.isin([first[k], second[k]], chosen).any():
            chosen.append([first[k], second[k]])
    pairs = np.array(chosen, dtype=int).reshape(-1, 2)
    a, b = z[:, pairs[:, 0]], z[:, pairs[:, 1]]
    fit = Fit(
        regressor.basis, np.zeros(len(pairs)), np.zeros((regressor.basis.size, len(pairs))), 0 * a
    )
    for _ in range(_CORRELATION_STEPS if chosen else 0):
        angle = np.clip(fit.held_out, -_LARGEST_ANGLE, _LARGEST_ANGLE)
        rho = np.tanh(angle)
        score = rho + (a * b * (1 + rho**2) - rho * (a**2 + b**2)) / (1 - rho**2)
        fit = fit_shared(
            partial(regressor.fit, caution=_CAUTION),
            angle + np.clip(score / (1 + rho**2), -_LARGEST_SCORE, _LARGEST_SCORE),
            1 + rho**2,
        )
    return pairs, replace(fit, held_out=np.clip(fit.held_out, -_LARGEST_ANGLE, _LARGEST_ANGLE))


def _unroot(values: np.ndarray) -> np.ndarray:
    return np.round(values**2 - 0.375)
