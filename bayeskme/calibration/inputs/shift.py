"""Calibration under covariate shift, by Kisamori et al.'s importance-weighted kernel."""

import numpy as np
import scipy
from numpy.random import Generator

from bayeskme.calibration.inputs.emulation import Emulator
from bayeskme.calibration.smc import LogDensity, effective_size

_LEAST_SLACK = 0.05  # of 1 - leverage, so that one row that fixes a parameter has a finite error
_LEVEL = 0.975  # the quantile at which the normal kernel is as wide as Student's distribution


class Shift:
    """The kernel exp(-Σ b_j (y_j - r(x_j, θ))² / 2σ²) as a likelihood, with density ratios b."""

    def __init__(self, ratios: np.ndarray, units: np.ndarray | None, worth: float) -> None:
        """Estimated ratios are `worth` fewer rows than exact ones, as they miss the target."""
        self.shares = ratios / ratios.sum()
        self.units = np.arange(len(ratios)) if units is None else units
        self.inflation = effective_size(self.shares) / worth

    def scoring(self, emulator: Emulator, plausible: np.ndarray) -> LogDensity:
        """Set the kernel's width, so that the posterior's spread is the weighted fit's own error.

        The model may be wrong, so that error is a sandwich estimate. It gives each direction in
        which θ moves the outputs a width of its own, and the other directions their mean.
        """
        frame, triangle = np.linalg.qr((emulator.basis * np.sqrt(self.shares)).T)
        rows = emulator(plausible) @ triangle.T  # the weighted residuals, in that frame
        _, sizes, directions = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        moved = directions[: np.clip(np.sum(sizes > 1e-6 * sizes[0]), 1, plausible.shape[1])].T
        best, effects = rows[(rows**2).sum(axis=1).argmin()], frame @ moved
        residuals = frame @ (best - moved @ (best @ moved))
        variances, rotation = np.linalg.eigh(self._sandwich(effects, residuals))
        widths = np.maximum(variances, 0) + emulator.error * self.shares.max() + 1e-300
        moved = moved @ rotation

        def score(values: np.ndarray) -> np.ndarray:
            rows = values @ triangle.T
            along = rows @ moved
            across = ((rows - along @ moved.T) ** 2).sum(axis=1)
            return -(along**2 @ (1 / widths) + across / widths.mean()) / 2

        return score

    def _sandwich(self, effects: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """The jackknife covariance over units (HC3, for single rows), for orthonormal `effects`.

        Few units leave it uncertain, so it is widened by Satterthwaite's degrees of freedom.
        """

        def by_unit(values: np.ndarray) -> np.ndarray:
            totals = np.zeros((self.units.max() + 1, *values.shape[1:]))
            np.add.at(totals, self.units, values)
            return totals

        leverages, axes = np.linalg.eigh(by_unit(effects[:, :, None] * effects[:, None]))
        scores = np.einsum("uij,ui->uj", axes, by_unit(effects * residuals[:, None]))
        changes = np.einsum("uij,uj->ui", axes, scores / np.maximum(1 - leverages, _LEAST_SLACK))
        parts = by_unit(np.sqrt(self.shares * (effects**2).sum(axis=1))) ** 2
        student = scipy.special.stdtrit(max(effective_size(parts), 2), _LEVEL)
        return changes.T @ changes * self.inflation * (student / scipy.special.ndtri(_LEVEL)) ** 2

    def departures(
        self, emulator: Emulator, values: np.ndarray, z: np.ndarray, shape: tuple, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """No discrepancy, and as noise the residuals that the target's inputs would have."""
        rows = rng.choice(len(self.shares), shape, p=self.shares)
        return np.zeros(shape), (values.mean(axis=0) @ emulator.basis)[rows]
