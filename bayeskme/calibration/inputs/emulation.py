"""A posterior from a likelihood of the residuals y - r(x, θ), with r emulated from the runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.named import runs
from bayeskme.calibration.study import Solution, Study
from bayeskme.calibration.surrogate.regression import Regressor, whitening
from bayeskme.numerics.randomness import generator
from bayeskme.numerics.threads import blas_threads

_ROUNDS = 4
_FLATTENING = 0.25
_PARTICLES = 1024
_LANDMARKS = 150


class Emulator:
    """The residuals of the simulator's mean output, trusted only around the runs it was given.

    They are `emulator(theta) @ emulator.basis`. The basis has few rows, so a likelihood that is
    written in it costs the same however many measurements there are. `error` is their variance.
    """

    def __init__(self, theta: np.ndarray, outputs: np.ndarray, observed: np.ndarray) -> None:
        residuals, rank = observed - outputs, 16 + 4 * theta.shape[1]
        pilot = _leading(residuals - residuals.mean(axis=0), rank)[0][:, :3]
        regressor = Regressor(theta, pilot, min(_LANDMARKS, len(theta) // 2))
        self.theta, self._features = theta, regressor.features
        coefficients, held_out = regressor.process.fit(residuals)
        fitted = self._features.predict(theta, coefficients)
        # A stochastic simulator's own noise is in both errors, and is no fault of the emulator.
        errors = [((residuals - fit) ** 2).mean(axis=1) for fit in (held_out, fitted)]
        error = max(np.median(errors[0] - errors[1]), 1e-20 * np.mean(outputs**2))
        centre = fitted.mean(axis=0)
        _, sizes, directions = _leading(fitted := fitted - centre, rank)
        directions = directions[sizes**2 / len(theta) > error / 100]
        self.error = error + np.mean((fitted - fitted @ directions.T @ directions) ** 2)
        self.basis = np.vstack([centre, directions])
        coefficients[0] -= centre
        self._coefficients = np.pad(coefficients @ directions.T, ((0, 0), (1, 0)))
        self._coefficients[0, 0] = 1
        self._metric = whitening(theta)
        self._reach = 1.1 * self._radii(theta).max()

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        return self._features.predict(theta, self._coefficients)

    def distrust(self, theta: np.ndarray) -> np.ndarray:
        """A penalty that is 0 among the runs, and grows quickly beyond them."""
        return (3 * np.maximum(self._radii(theta) - self._reach, 0)) ** 2

    def _radii(self, theta: np.ndarray) -> np.ndarray:
        return np.linalg.norm((theta - self.theta.mean(axis=0)) @ self._metric, axis=1)


def _leading(rows: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leading part of an SVD, from a random sketch. It is exact up to that `rank`."""
    sketch = rows @ (rows.T @ generator(0).standard_normal((len(rows), rank)))
    span = np.linalg.qr(rows.T @ np.linalg.qr(sketch).Q).Q
    left, sizes, right = np.linalg.svd(rows @ span, full_matrices=False)
    return left, sizes, right @ span.T


# From an emulator, and parameters that are plausible so far, to the log likelihood of its values.
Scoring = Callable[[Emulator, np.ndarray], smc.LogDensity]


class Emulated(NamedTuple):
    """The posterior under one emulator and one likelihood."""

    study: Study
    emulator: Emulator
    score: smc.LogDensity
    success: smc.LogDensity

    def log_likelihood(self, theta: np.ndarray, power: float) -> np.ndarray:
        seen, emulator = self.study.prior.rounded(theta), self.emulator
        return power * self.score(emulator(seen)) - emulator.distrust(seen) + self.success(seen)

    def target(self, power: float) -> smc.LogDensity:
        return lambda theta: self.study.prior.log_prob(theta) + self.log_likelihood(theta, power)

    def particles(self, power: float, rng: np.random.Generator) -> np.ndarray:
        start = smc.cover(self.study.prior.jittered(self.emulator.theta, rng), rng)
        with blas_threads():
            return smc.anneal(self.target(power), start, _PARTICLES, rng)


@dataclass(frozen=True)
class Sampler:
    """A `Solution`'s `draw`, which keeps the emulator that predictions need."""

    fit: Emulated
    particles: np.ndarray

    def __call__(self, size: int, rng: np.random.Generator) -> np.ndarray:
        with blas_threads():
            return smc.refresh(self.fit.target(1.0), self.particles, size, rng)


def emulate(study: Study, scoring: Scoring) -> Solution:
    """Spend the budget in rounds that close in on the posterior."""
    rng, least = study.rng(), study.least_runs
    rounds = int(np.clip(study.budget // least, 1, _ROUNDS))
    first, *later = map(len, np.array_split(np.arange(study.budget), rounds))
    runs.run_prior(study, first, rng)
    theta, outputs = runs.successes(study)
    fit = _fit(study, theta, outputs, scoring, theta)
    for size in [*later, 0]:
        proposals = fit.particles(_FLATTENING, rng)
        if size:
            study.run(smc.refresh(fit.target(_FLATTENING), proposals, size, rng, 2))
        theta, outputs = runs.successes(study)
        scores = fit.log_likelihood(theta, _FLATTENING)
        cut = np.quantile(fit.log_likelihood(proposals, _FLATTENING), 0.01) - 1
        near = np.argsort(-scores)[: max(np.sum(scores >= cut), least)]
        fit = _fit(study, theta[near], outputs[near], scoring, study.prior.rounded(proposals))
    # These methods expect the simulator to be wrong, so they have no hypothesis to reject.
    return Solution(
        Sampler(fit, fit.particles(1.0, rng)), len(fit.emulator.theta), 1.0, expects_misfit=True
    )


def _fit(
    study: Study, theta: np.ndarray, outputs: np.ndarray, scoring: Scoring, plausible: np.ndarray
) -> Emulated:
    success = success_log_prob(study.prior.rounded(study.theta), study.failed)
    with blas_threads():
        emulator = Emulator(theta, outputs, study.observed)
        return Emulated(study, emulator, scoring(emulator, plausible), success)
