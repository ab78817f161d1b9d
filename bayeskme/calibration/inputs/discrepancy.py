"""Kennedy and O'Hagan's model: y = r(x, θ) + δ(x) + noise, where δ is a Gaussian process."""

from collections.abc import Callable, Sequence

import numpy as np

from bayeskme.calibration.inputs.emulation import Emulator
from bayeskme.calibration.smc import LogDensity
from bayeskme.interop.distributions import covariance_root
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel, median_lengthscale
from bayeskme.kernels.radial import Matern
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema

_SCALES = (0.15, 0.3, 0.6, 1.2, 2.4)  # lengthscales, in median distances
RATIOS = np.geomspace(1e-2, 1e6, 25)  # the variance of δ over that of the noise
# The data shows only the part of δ that θ cannot mimic. A prior that is flat in δ's logarithm takes
# the rest to be as small as it can, so this one is flat in δ's size, up to 100 times the noise.
LOG_ODDS = np.log(np.minimum(RATIOS, 1e4)) / 2


def candidate_kernels(kernel: Kernel | None, x: np.ndarray, schema: Schema) -> list[Kernel]:
    """The user's kernel, or unit-free ones of several widths: Matérn, unless x has categories."""
    if kernel is not None:
        return [choose_kernel(kernel, [x], schema)]
    if schema.categorical.any():
        return [choose_kernel(None, [x], schema, scale=scale) for scale in _SCALES]
    return [Matern().with_lengthscale(scale * median_lengthscale(x), None) for scale in _SCALES]


class Discrepancy:
    """δ and the noise, integrated out: kernels at equal odds, `RATIOS` at `LOG_ODDS`, σ at 1/σ."""

    def __init__(self, x: np.ndarray, kernels: Sequence[Kernel]) -> None:
        self.x, self.kernels = x, kernels
        spectra = [np.linalg.eigh(Gram(kernel, x).dense()) for kernel in kernels]
        self.vectors = np.array([vectors for _, vectors in spectra])
        values = np.array([np.maximum(values, 0) for values, _ in spectra])
        self.precisions = 1 / (1 + values[:, :, None] * RATIOS)  # kernel, direction, ratio

    def scoring(self, emulator: Emulator, plausible: np.ndarray) -> LogDensity:
        """The marginal likelihood, which needs no tuning."""
        evidence = self._evidence(emulator)

        def score(values: np.ndarray) -> np.ndarray:
            cells = evidence(values)[0]
            top = cells.max(axis=1, keepdims=True)
            return top[:, 0] + np.log(np.exp(np.maximum(cells - top, -200)).sum(axis=1))

        return score

    def departures(
        self,
        emulator: Emulator,
        theta: np.ndarray,
        z: np.ndarray,
        repeats: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws of δ and of the noise at z, each of shape `(len(theta), repeats, len(z))`."""
        values, shape = emulator(theta), (len(theta), repeats, len(z))
        evidence, squares = self._evidence(emulator)(values)
        # Gumbel noise makes the argmax a draw of the kernel and ratio.
        cells = (evidence + rng.gumbel(size=evidence.shape)).argmax(axis=1)
        totals = squares[np.arange(len(theta)), cells, None, None]
        sigma = np.sqrt(totals / rng.chisquare(len(self.x), (*shape[:2], 1)))
        (which, levels), delta = np.divmod(cells, len(RATIOS)), np.empty(shape)
        for k in np.unique(which):
            cross = Gram(self.kernels[k], z, self.x).dense() @ self.vectors[k]
            own, rotated = Gram(self.kernels[k], z).dense(), emulator.basis @ self.vectors[k]
            for r in np.unique(levels[which == k]):
                rows = (which == k) & (levels == r)
                gain = RATIOS[r] * cross * self.precisions[k, :, r]
                root = covariance_root(RATIOS[r] * (own - gain @ cross.T))
                spread = sigma[rows] * (rng.standard_normal((rows.sum(), *shape[1:])) @ root.T)
                delta[rows] = (values[rows] @ (rotated @ gain.T))[:, None] + spread
        return delta, sigma * rng.standard_normal(shape)

    def _evidence(self, emulator: Emulator) -> Callable[[np.ndarray], tuple]:
        """From the emulator's values to the log evidence and the whitened sum of squares.

        Both have a column for each kernel and ratio. The sums are quadratic forms in the values.
        """
        first, second = np.triu_indices(len(emulator.basis))
        rotated = emulator.basis @ self.vectors
        products = rotated[:, first] * rotated[:, second] * np.where(first < second, 2, 1)[:, None]
        forms = np.hstack(list(products @ self.precisions))
        floor = emulator.error * self.precisions.sum(axis=1).ravel() + 1e-300
        constants = (np.log(self.precisions).sum(axis=1) / 2 + LOG_ODDS).ravel()

        def evidence(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            squares = np.maximum((values[:, first] * values[:, second]) @ forms, 0) + floor
            return constants - len(self.x) / 2 * np.log(squares), squares

        return evidence
