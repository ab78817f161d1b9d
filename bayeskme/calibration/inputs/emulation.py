"""A posterior from a likelihood of the residuals y - r(x, θ), with r emulated from the runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayeskme.calibration.data.features import leading_span
from bayeskme.calibration.named import runs
from bayeskme.calibration.rounds import Approximation, Proposal, run_rounds, split_budget
from bayeskme.calibration.smc import LogDensity
from bayeskme.calibration.study import Solution, Study
from bayeskme.calibration.surrogate.regression import Regressor
from bayeskme.numerics.threads import blas_threads

_ROUNDS = 4
_FLATTENING = 0.25  # the likelihood's power in proposals, which makes them twice as wide
_PARTICLES = 1024
_LANDMARKS = 150
_NEGLIGIBLE = 0.01  # of the emulator's own error: a component with less variance is dropped


class Emulator:
    """The residuals of the simulator's mean output: a regression on θ, in principal components.

    They are `emulator(theta) @ emulator.basis`. The basis has few rows, so a likelihood that is
    written in it costs the same however many measurements there are. `error` is their variance.
    """

    def __init__(self, theta: np.ndarray, outputs: np.ndarray, observed: np.ndarray) -> None:
        residuals, rank = observed - outputs, 16 + 4 * theta.shape[1]
        pilot = _truncated_svd(residuals - residuals.mean(axis=0), rank)[0][:, :3]
        regressor = Regressor(theta, pilot, min(_LANDMARKS, len(theta) // 2))
        fit = regressor.process.fit(residuals)
        fitted = fit(theta)
        # A stochastic simulator's own noise is in both errors, and is no fault of the emulator.
        errors = [((residuals - values) ** 2).mean(axis=1) for values in (fit.held_out, fitted)]
        error = max(np.median(errors[0] - errors[1]), 1e-20 * np.mean(outputs**2))
        centre = fitted.mean(axis=0)
        _, sizes, directions = _truncated_svd(fitted := fitted - centre, rank)
        directions = directions[sizes**2 / len(theta) > _NEGLIGIBLE * error]
        self.error = error + np.mean((fitted - fitted @ directions.T @ directions) ** 2)
        self.basis = np.vstack([centre, directions])
        intercept = np.append(1, (fit.intercept - centre) @ directions.T)
        slopes = np.pad(fit.slopes @ directions.T, ((0, 0), (1, 0)))
        self._fit = replace(fit, intercept=intercept, slopes=slopes)

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        return self._fit(theta)


def _truncated_svd(rows: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    span = leading_span(rows, rank)
    left, sizes, right = np.linalg.svd(rows @ span, full_matrices=False)
    return left, sizes, right @ span.T


@dataclass(frozen=True)
class EmulatedLikelihood:
    """The log likelihood of parameters: the `score` of their emulated residuals."""

    emulator: Emulator
    score: LogDensity

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        return self.score(self.emulator(theta))


def emulate(study: Study, scoring: Callable[[Emulator, np.ndarray], LogDensity]) -> Solution:
    """Spend the budget in rounds that close in on the posterior.

    `scoring(emulator, plausible parameters)` gives the log likelihood of the emulator's values.
    """
    rng = study.rng()

    def refit(last: Proposal | None, power: float = _FLATTENING) -> Proposal:
        theta, outputs = runs.successes(study)
        if last is not None:
            rows = last.narrow.nearest_runs(study.least_runs)
            theta, outputs = study.prior.rounded(study.theta[rows]), study.outputs[rows]
        emulator = Emulator(theta, outputs, study.observed)
        plausible = theta if last is None else study.prior.rounded(last.narrow.points)
        likelihood = EmulatedLikelihood(emulator, scoring(emulator, plausible))
        particles = Approximation(study, likelihood, theta).particles(power, _PARTICLES, rng)
        return Proposal(particles, particles)

    # A last round of no runs narrows the emulator once more, even for a table of finished runs.
    last = run_rounds(
        study, [*split_budget(study.budget, study.least_runs, _ROUNDS), 0], refit, rng
    )
    with blas_threads():
        posterior = refit(last, 1.0).narrow
    # These methods expect the simulator to be wrong, so they have no hypothesis to reject.
    return Solution(posterior, len(posterior.source.fitted), 1.0, expects_misfit=True)
