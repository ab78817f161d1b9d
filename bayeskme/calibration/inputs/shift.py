"""Calibration under covariate shift, by Kisamori et al.'s importance-weighted kernel."""

import numpy as np

from bayeskme.calibration.inputs.emulation import Score


class Shift:
    """The kernel exp(-Σ b_j (y_j - r(x_j, θ))² / 2σ²) as a likelihood, with density ratios b."""

    def __init__(self, ratios: np.ndarray) -> None:
        self.shares = ratios / ratios.sum()

    def score_for(self, plausible: np.ndarray, num_parameters: int) -> Score:
        """Set the kernel's width, so that the posterior's spread is the weighted fit's own error.

        The model may be wrong, so that error is a sandwich estimate. It gives each direction in
        which θ moves the outputs a width of its own, and the other directions their mean.
        """
        scaling = np.sqrt(self.shares)
        rows = plausible * scaling
        _, sizes, directions = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        rank = np.clip(np.sum(sizes > 1e-6 * sizes[0]), 1, num_parameters)
        moved = directions[:rank].T
        best = rows[(rows**2).sum(axis=1).argmin()]
        leverage = (moved**2).sum(axis=1)
        held_out = (best - moved @ (best @ moved)) / np.maximum(1 - leverage, 0.05)
        variances, rotation = np.linalg.eigh((moved.T * held_out**2) @ moved)
        variances, moved = np.maximum(variances, 0), moved @ rotation

        def score(residuals: np.ndarray, error: float) -> np.ndarray:
            rows = residuals * scaling
            along = rows @ moved
            across = ((rows - along @ moved.T) ** 2).sum(axis=1)
            widths = variances + error * self.shares.max() + 1e-300
            return -(along**2 @ (1 / widths) + across / widths.mean()) / 2

        return score

    def departures(
        self,
        residuals: np.ndarray,
        error: float,
        z: np.ndarray,
        repeats: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """No discrepancy, and as noise the residuals that the target's inputs would have."""
        shape = len(residuals), repeats, len(z)
        rows = rng.choice(len(self.shares), shape, p=self.shares)
        return np.zeros(shape), residuals.mean(axis=0)[rows]
