"""Calibration under covariate shift, by Kisamori et al.'s importance-weighted kernel."""

import numpy as np
from numpy.random import Generator

from bayeskme.calibration.inputs.emulation import Emulator
from bayeskme.calibration.smc import LogDensity

_LEAST_SLACK = 0.05  # of 1 - leverage, so that one row that fixes a parameter has a finite error


class Shift:
    """The kernel exp(-Σ b_j (y_j - r(x_j, θ))² / 2σ²) as a likelihood, with density ratios b."""

    def __init__(self, ratios: np.ndarray) -> None:
        self.shares = ratios / ratios.sum()

    def scoring(self, emulator: Emulator, plausible: np.ndarray) -> LogDensity:
        """Set the kernel's width, so that the posterior's spread is the weighted fit's own error.

        The model may be wrong, so that error is a sandwich estimate (HC3). It gives each direction
        in which θ moves the outputs a width of its own, and the other directions their mean.
        """
        frame, triangle = np.linalg.qr((emulator.basis * np.sqrt(self.shares)).T)
        rows = emulator(plausible) @ triangle.T  # the weighted residuals, in that frame
        _, sizes, directions = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        moved = directions[: np.clip(np.sum(sizes > 1e-6 * sizes[0]), 1, plausible.shape[1])].T
        best, effects = rows[(rows**2).sum(axis=1).argmin()], frame @ moved
        leverage = (effects**2).sum(axis=1)
        held_out = frame @ (best - moved @ (best @ moved)) / np.maximum(1 - leverage, _LEAST_SLACK)
        variances, rotation = np.linalg.eigh((effects.T * held_out**2) @ effects)
        widths = np.maximum(variances, 0) + emulator.error * self.shares.max() + 1e-300
        moved = moved @ rotation

        def score(values: np.ndarray) -> np.ndarray:
            rows = values @ triangle.T
            along = rows @ moved
            across = ((rows - along @ moved.T) ** 2).sum(axis=1)
            return -(along**2 @ (1 / widths) + across / widths.mean()) / 2

        return score

    def departures(
        self, emulator: Emulator, values: np.ndarray, z: np.ndarray, shape: tuple, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """No discrepancy, and as noise the residuals that the target's inputs would have."""
        rows = rng.choice(len(self.shares), shape, p=self.shares)
        return np.zeros(shape), (values.mean(axis=0) @ emulator.basis)[rows]
