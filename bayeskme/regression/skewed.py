"""A shape for standardised residuals that may be skewed, heavy-tailed or light-tailed."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.inverse import cholesky
from bayeskme.numerics.precision import Array, broadcasting, namespace
from bayeskme.numerics.robust import z_scores

# Degrees of freedom, and the power of the squared norm: normal, heavier, then lighter.
_TAILS = (1e3, 1), (30, 1), (12, 1), (7, 1), (4, 1), (2.5, 1), (1e3, 1.5), (1e3, 2.5), (1e3, 4)
_BELOW_MODE = np.array([0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9])
_SCALE_STEPS = 6  # of the likelihood's fixed-point equation


class SkewedT(NamedTuple):
    """A two-piece generalised t in e = z @ whitener, whose density is proportional to

        (1 + (‖e‖² / variance)^power / degrees)^(-(degrees + columns) / 2)

    once the first coordinate, the direction of the skew, is rescaled on each side of its mode.
    """

    whitener: Array
    mode: Array
    below: Array  # the probability of falling below the mode
    degrees: Array
    power: Array
    variance: Array

    @staticmethod
    def fit(z: np.ndarray, shares: np.ndarray) -> "SkewedT":
        """By maximum likelihood over a grid. Skew and other tails each cost a unit, as in AIC."""
        rows = z @ (whitener := _whitener(z, shares))
        first, rest, width = rows[:, 0], (rows[:, 1:] ** 2).sum(axis=1), rows.shape[1]
        modes = np.quantile(first, _BELOW_MODE, weights=shares, method="inverted_cdf")
        modes[0] = 0
        degrees, powers = np.array(_TAILS).T[:, :, None, None]
        squares = rest + _folded(first - modes[:, None], _BELOW_MODE[:, None]) ** 2
        raised, shapes = squares**powers + 1e-100, width / (2 * powers)
        exponents = (degrees + width) / 2
        spreads = degrees * (raised @ shares)[..., None] / (2 * shapes)
        for _ in range(_SCALE_STEPS):
            spreads *= exponents / shapes * ((raised / (spreads + raised)) @ shares)[..., None]
        volumes = scipy.special.betaln(shapes, exponents - shapes) - np.log(powers)
        misfits = volumes + shapes * np.log(spreads) + exponents * np.log1p(raised / spreads)
        fits = -(misfits @ shares) / (shares @ shares)
        fits[0] += 1
        fits[:, 0] += 1
        i, j = np.unravel_index(fits.argmax(), fits.shape)
        freedom, power = degrees[i, 0, 0], powers[i, 0, 0]
        variance = (spreads[i, j, 0] / freedom) ** (1 / power)
        return SkewedT(whitener, modes[j], _BELOW_MODE[j], freedom, power, variance)

    @broadcasting()
    def log_densities(self, y: Array, means: Array, scales: Array) -> Array:
        """log p(y[i]) for y = means[j] + scales[j] z, up to a constant, for every pair.

        With one scale for all columns, the pairs' distances are a single matrix product.
        """
        xp, width = namespace(self, y, means), self.whitener.shape[1]
        y, means = ((rows - means[0]) @ self.whitener for rows in (y, means))
        squares = _folded((y[:, :1] - means[:, 0]) / scales - self.mode, self.below) ** 2
        if width > 1:
            squares += squared_distances(y[:, 1:], means[:, 1:], np.ones(())) / scales**2
        decay = xp.log1p((squares / self.variance) ** self.power / self.degrees)
        return -width * xp.log(scales) - (self.degrees + width) / 2 * decay


def _folded(offsets: Array, below: Array) -> Array:
    """Offsets from the mode, each in the scale of its own side."""
    return namespace(offsets).maximum(offsets * (-0.5 / below), offsets * (0.5 / (1 - below)))


def _whitener(z: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The map to unit noise with its skew along the first axis. Constant columns are dropped."""
    scale = z_scores(z, shares).scale
    kept = (scale > 0) | ~scale.any()
    inverse = np.diag(1 / np.where(scale > 0, scale, 1))[:, kept]
    # Few rows for their columns leave the correlations near 0.
    units, doubt = z @ inverse, min(kept.sum() * (shares @ shares), 1)
    root = cholesky((1 - doubt) * (units.T * shares) @ units, doubt)
    rows = z @ (whitener := inverse @ np.linalg.inv(root).T)
    skew = (shares * (rows**2).sum(axis=1)) @ rows
    return whitener @ np.linalg.qr(skew[:, None], mode="complete")[0]
