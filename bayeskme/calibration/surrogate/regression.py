"""Regression on the parameters, for the surrogate's means, scales and correlations.

Each target takes the better of two models, by leave-one-out error: a sum of polynomials in a few
parameters, or a linear trend plus a Matérn Gaussian process in all of them.
"""

from dataclasses import replace

import numpy as np

from bayeskme.calibration.surrogate.additive import fit_additive
from bayeskme.calibration.surrogate.process import ParameterBasis, Process
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.robust import whitening
from bayeskme.regression.location_scale import Fit

_LENGTHS = 0.8, 2.5, 8.0  # in typical distances between runs: from wiggly to nearly quadratic
_STRETCHED_LENGTHS = 0.6, 1.6  # of the best of those, once the metric is stretched
_STRETCH = 0.35  # the power of the gradients' covariance; 0.5 would trust the pilot fit fully
_WILD = 0.002  # of held-out predictions, which must not hide a clear win on the other rows


class Regressor:
    """Fits any number of targets to one set of parameters. The `pilot` targets set the metric."""

    def __init__(self, theta: np.ndarray, pilot: np.ndarray, num_landmarks: int) -> None:
        low, high = theta.min(axis=0), theta.max(axis=0)
        radius = np.where(high > low, (high - low) / 2, 1.0)
        whitener = whitening(theta) / np.sqrt(theta.shape[1])
        landmarks = _landmarks(theta, whitener, num_landmarks)
        basis = ParameterBasis((low + high) / 2, radius, whitener, landmarks)

        def best(metric: np.ndarray, lengths: tuple[float, ...], *rivals: Process) -> Process:
            options = [Process(theta, replace(basis, metric=metric / s)) for s in lengths]
            return max([*rivals, *options], key=lambda option: option.log_evidence(pilot))

        self.process = best(whitener, _LENGTHS)
        if theta.shape[1] > 1:
            # Stretch the directions in which the fit bends, and flatten the others.
            values, vectors = np.linalg.eigh(self.process.gradient_covariance(pilot))
            stretch = (np.maximum(values, 0) / (values.mean() + 1e-300) + 1e-3) ** _STRETCH
            metric = self.process.basis.metric @ (vectors * stretch)
            self.process = best(metric, _STRETCHED_LENGTHS, self.process)
        self.basis = self.process.basis
        self.terms = self.basis.polynomials(theta)

    def fit(
        self, targets: np.ndarray, weights: np.ndarray | None = None, *, caution: float = 1.0
    ) -> Fit:
        """The process is taken where it wins by `caution` standard errors.

        `weights` are inverse variances. Only the polynomials use them in fitting.
        """
        weights = np.ones_like(targets) if weights is None else weights
        fit = self.process.fit(targets)
        coefficients, held_out = fit_additive(self.terms, targets, weights / weights.mean(axis=0))
        gain = weights * ((targets - held_out) ** 2 - (targets - fit.held_out) ** 2)
        gain = np.clip(gain, *np.quantile(gain, [_WILD, 1 - _WILD], axis=0))
        simple = gain.mean(axis=0) <= caution * gain.std(axis=0) / np.sqrt(len(gain))
        padded = np.pad(coefficients[1:], ((0, len(self.basis.landmarks)), (0, 0)))
        slopes = np.where(simple, padded, fit.slopes)
        intercept = np.where(simple, coefficients[0], fit.intercept)
        held_out = np.where(simple, held_out, fit.held_out)
        return Fit(self.basis, intercept, slopes, held_out, flat=not slopes.any())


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
