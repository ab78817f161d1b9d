"""Kennedy and O'Hagan's model: y = r(x, θ) + δ(x) + noise, where δ is a Gaussian process."""

import itertools
from collections.abc import Callable

import numpy as np
import scipy
from numpy.random import Generator

from bayeskme.calibration.inputs.emulation import Emulator
from bayeskme.calibration.inputs.measurements import Measurements
from bayeskme.calibration.smc import LogDensity
from bayeskme.interop.distributions import covariance_root
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel, median_lengthscale
from bayeskme.kernels.radial import Matern
from bayeskme.numerics.inverse import Inverse, gaussian_log_density
from bayeskme.numerics.robust import z_scores
from bayeskme.posteriors.conditioned import ConditionedProcess
from bayeskme.posteriors.functionals import Domain, Functionals
from bayeskme.posteriors.priors import KernelProcess

_SCALES = (0.15, 0.3, 0.6, 1.2, 2.4)  # lengthscales, in median distances
_SHARED = np.geomspace(0.01, 6, 5)  # the variance of a group's own effect over that of δ
RATIOS = np.geomspace(1e-2, 1e6, 25)  # the variance of δ over that of the noise
# The data shows only the part of δ that θ cannot mimic. A prior that is flat in δ's logarithm takes
# the rest to be as small as it can, so this one is flat in δ's size, up to 100 times the noise.
LOG_ODDS = np.log(np.minimum(RATIOS, 1e4)) / 2


class Discrepancy:
    """Residuals N(0, s² (K + I / ratio)), with kernels at equal odds, `LOG_ODDS`, and s at 1/s.

    The default kernels are free of units: Matérn, unless x has categories. With several columns,
    half of δ varies with all of them alike, and half smoothly with those that y follows. With
    groups, K also has an effect for each group, which is noise and no part of δ.
    """

    def __init__(self, data: Measurements, kernel: Kernel | None) -> None:
        x, schema = data.x, data.schema
        if kernel is not None:
            kernels = [choose_kernel(kernel, [x], schema)]
        elif schema.categorical.any():
            kernels = [choose_kernel(None, [x], schema, scale=scale) for scale in _SCALES]
        else:
            kernels = [Matern().with_lengthscale(s * median_lengthscale(x), None) for s in _SCALES]
        if kernel is None and x.shape[1] > 1 and not schema.categorical.all():
            smooth = Matern().with_lengthscale(_focused_lengthscale(data), None)
            kernels = [0.5 * (whole + smooth) for whole in kernels]
        priors = [KernelProcess(Domain(x, schema), kernel) for kernel in kernels]
        together = 0.0 if data.units is None else data.units[:, None] == data.units
        cells = [*itertools.product(priors, [0.0] if data.units is None else _SHARED)]
        self.x, self.priors, self.shared = x, *zip(*cells, strict=True)
        self.spectra = [Inverse.spectral(p.covariance_at(x) + s * together, 1.0) for p, s in cells]

    def scoring(self, emulator: Emulator, plausible: np.ndarray) -> LogDensity:
        """The log marginal likelihood, summed over the kernels and ratios."""
        evidence = self._evidence(emulator)

        def score(values: np.ndarray) -> np.ndarray:
            cells = evidence(values)[0]
            top = cells.max(axis=1, keepdims=True)
            return top[:, 0] + np.log(np.exp(np.maximum(cells - top, -200)).sum(axis=1))

        return score

    def departures(
        self, emulator: Emulator, values: np.ndarray, z: np.ndarray, shape: tuple, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws of δ and of the noise, of `shape` (rows of the emulator's `values`, repeats, z)."""
        evidence, squares = self._evidence(emulator)(values)
        # Gumbel noise makes the argmax a draw of the kernel and ratio.
        cells = (evidence + rng.gumbel(size=evidence.shape)).argmax(axis=1)
        totals = squares[np.arange(len(values)), cells, None, None]
        scales = np.sqrt(totals / rng.chisquare(len(self.x), (*shape[:2], 1)))
        residuals, delta = values @ emulator.basis, np.empty(shape)
        for cell in np.unique(cells):
            (k, r), rows = divmod(cell, len(RATIOS)), cells == cell
            inverse = self.spectra[k].with_penalty(noise := 1 / RATIOS[r])
            observed = Functionals(self.x), residuals[rows], noise
            process = ConditionedProcess.of(self.priors[k], *observed, inverse=inverse)
            root = covariance_root(process.covariance_at(z))
            spread = rng.standard_normal(delta[rows].shape) @ root.T
            delta[rows] = process.mean_at(z)[:, None] + scales[rows] * spread
        variances = np.add.outer(self.shared, 1 / RATIOS).ravel()
        sigma = scales * np.sqrt(variances[cells, None, None])
        return delta, sigma * rng.standard_normal(shape)

    def _evidence(self, emulator: Emulator) -> Callable[[np.ndarray], tuple]:
        """From the emulator's values to the log evidence and the whitened sum of squares.

        Both have a column for each kernel and ratio. The sums are quadratic forms in the few
        values, so unlike `log_evidence` they cost the sampler nothing for each measurement.
        """
        first, second = np.triu_indices(len(emulator.basis))
        precisions = np.array([1 / (s.values[:, None] + 1 / RATIOS) for s in self.spectra])
        rotated = np.array([emulator.basis @ spectrum.vectors for spectrum in self.spectra])
        products = rotated[:, first] * rotated[:, second] * np.where(first < second, 2, 1)[:, None]
        forms = np.hstack(list(products @ precisions))
        floor = emulator.error * precisions.sum(axis=1).ravel() + 1e-300
        volumes = (-np.log(precisions).sum(axis=1) - 2 * LOG_ODDS).ravel()

        def evidence(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            squares = np.maximum((values[:, first] * values[:, second]) @ forms, 0) + floor
            # Integrating s out differs from taking its best value by a constant.
            return gaussian_log_density(squares, volumes, len(self.x), None), squares

        return evidence


def _focused_lengthscale(data: Measurements) -> np.ndarray:
    """Lengthscales that give each numeric column its share of what the columns say about y.

    A simulator errs along the inputs that it uses. A kernel that treats thirty columns alike would
    leave almost none of δ there, and so take what mimics θ for θ itself.
    """
    ranks, target = (
        z_scores(scipy.stats.rankdata(v, axis=0)).values for v in (data.x, data.y[:, None])
    )
    trends = np.stack([ranks, z_scores(ranks**2).values])
    explained = ((trends * target).mean(axis=1) ** 2).sum(axis=0) + 1 / len(target) ** 2
    shares = np.where(data.schema.categorical, 0, explained)
    own = np.hstack([median_lengthscale(column[:, None]) for column in data.x.T])
    with np.errstate(divide="ignore"):
        return own / np.sqrt(shares / shares.sum())
