"""Kennedy and O'Hagan's model: y = r(x, θ) + δ(x) + noise, where δ is a Gaussian process."""

from collections.abc import Sequence

import numpy as np
import scipy

from bayeskme.calibration.inputs.emulation import Score
from bayeskme.interop.distributions import covariance_root
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel, median_lengthscale
from bayeskme.kernels.radial import Matern
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema

_SCALES = (0.15, 0.3, 0.6, 1.2, 2.4)  # lengthscales, in median distances
RATIOS = np.geomspace(1e-2, 1e6, 25)  # the variance of δ over that of the noise


def candidate_kernels(kernel: Kernel | None, x: np.ndarray, schema: Schema) -> list[Kernel]:
    """The user's kernel, or unit-free ones of several widths: Matérn, unless x has categories."""
    if kernel is not None:
        return [choose_kernel(kernel, [x], schema)]
    if schema.categorical.any():
        return [choose_kernel(None, [x], schema, scale=scale) for scale in _SCALES]
    return [Matern().with_lengthscale(scale * median_lengthscale(x), None) for scale in _SCALES]


class Discrepancy:
    """δ and the noise, integrated out: the kernels and `RATIOS` at equal odds, and σ at 1/σ."""

    def __init__(self, x: np.ndarray, kernels: Sequence[Kernel]) -> None:
        self.x, self.kernels = x, kernels
        spectra = [np.linalg.eigh(Gram(kernel, x).dense()) for kernel in kernels]
        self.vectors = np.array([vectors for _, vectors in spectra])
        values = np.array([np.maximum(values, 0) for values, _ in spectra])
        self.precisions = 1 / (1 + values[:, :, None] * RATIOS)  # kernel, direction, ratio

    def score_for(self, plausible: np.ndarray, num_parameters: int) -> Score:
        """The marginal likelihood, which needs no tuning."""
        return lambda residuals, error: scipy.special.logsumexp(
            self._evidence(residuals, error)[0], axis=(0, 2)
        )

    def departures(
        self,
        residuals: np.ndarray,
        error: float,
        z: np.ndarray,
        repeats: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws of δ and of the noise at z, each of shape `(len(residuals), repeats, len(z))`."""
        evidence, squares = self._evidence(residuals, error)
        shape = len(residuals), repeats, len(z)
        # Gumbel noise makes the argmax a draw of the kernel and ratio.
        noisy = (evidence + rng.gumbel(size=evidence.shape)).swapaxes(0, 1)
        which, level = np.divmod(noisy.reshape(len(residuals), -1).argmax(axis=1), len(RATIOS))
        totals = squares[which, np.arange(len(residuals)), level]
        sigma = np.sqrt(totals[:, None, None] / rng.chisquare(len(self.x), (*shape[:2], 1)))
        delta = np.empty(shape)
        for k, r in np.unique(np.column_stack([which, level]), axis=0):
            rows, kernel = (which == k) & (level == r), self.kernels[k]
            cross = RATIOS[r] * Gram(kernel, z, self.x).dense() @ self.vectors[k]
            gain = cross * self.precisions[k, :, r]
            covariance = RATIOS[r] * Gram(kernel, z).dense() - gain @ cross.T
            spread = rng.standard_normal((rows.sum(), *shape[1:])) @ covariance_root(covariance).T
            delta[rows] = (residuals[rows] @ self.vectors[k] @ gain.T)[:, None] + sigma[
                rows
            ] * spread
        return delta, sigma * rng.standard_normal(shape)

    def _evidence(self, residuals: np.ndarray, error: float) -> tuple[np.ndarray, np.ndarray]:
        """The log evidence and the whitened sum of squares, by kernel, row and ratio."""
        squares = ((residuals @ self.vectors) ** 2 + error + 1e-300) @ self.precisions
        determinants = np.log(self.precisions).sum(axis=1, keepdims=True)
        return (determinants - len(self.x) * np.log(squares)) / 2, squares
