"""A second route to the posterior mean in Bayes' rule: learn the likelihood, then weigh the prior.

Weighted regression has almost no rows in the tails of what the prior predicts. How `seen` depends
on `hidden` is the same under every prior, so all rows inform it, and it reaches those tails.
"""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.precision import Array, namespace, safe_divide
from bayeskme.numerics.robust import standardize
from bayeskme.regression.smoother import Smoother, fit_smoother
from bayeskme.regression.tuning import Problem, tuned_smoother

# Student's degrees of freedom, and the power of the squared norm: normal, heavier, then lighter.
_TAILS = (1e3, 1), (30, 1), (12, 1), (7, 1), (4, 1), (2.5, 1), (1e3, 1.5), (1e3, 2.5), (1e3, 4)
_BELOW_MODE = np.array([0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9])
_EVEN_NOISE = 0.25  # a standard deviation of the log scale that is not worth a second fit
_FOLDS = 5
_QUERY_BLOCK = 256


class Noise(NamedTuple):
    """Noise with density (1 + (‖e‖² / variance)^power / degrees)^(-(degrees + columns) / 2).

    Its first coordinate has another scale on each side of its mode.
    """

    mode: Array
    below: Array  # the probability of falling below the mode
    degrees: Array
    power: Array
    variance: Array

    @staticmethod
    def fit(rows: np.ndarray, shares: np.ndarray) -> "Noise":
        """By maximum likelihood over a grid. Skew and other tails each have to earn a unit."""
        first, rest, width = rows[:, 0], (rows[:, 1:] ** 2).sum(axis=1), rows.shape[1]
        modes = np.quantile(first, _BELOW_MODE, weights=shares, method="inverted_cdf")
        modes[0] = 0
        degrees, powers = np.array(_TAILS).T[:, :, None, None]
        squares = rest + _folded(first - modes[:, None], _BELOW_MODE[:, None]) ** 2
        raised, shapes = squares**powers + 1e-100, width / (2 * powers)
        exponents = (degrees + width) / 2
        spreads = degrees * (raised @ shares)[..., None] / (2 * shapes)
        for _ in range(6):  # the likelihood's fixed point
            spreads *= exponents / shapes * ((raised / (spreads + raised)) @ shares)[..., None]
        volumes = scipy.special.betaln(shapes, exponents - shapes) - np.log(powers)
        misfits = volumes + shapes * np.log(spreads) + exponents * np.log1p(raised / spreads)
        fits = -(misfits @ shares) / (shares @ shares)
        fits[0] += 1
        fits[:, 0] += 1
        i, j = np.unravel_index(fits.argmax(), fits.shape)
        freedom, power = degrees[i, 0, 0], powers[i, 0, 0]
        variance = (spreads[i, j, 0] / freedom) ** (1 / power)
        return Noise(modes[j], _BELOW_MODE[j], freedom, power, variance)

    def log_density(self, z: Array, centres: np.ndarray, scales: np.ndarray) -> Array:
        """Of each row of z about each centre, up to a constant."""
        xp, width = namespace(self, z), z.shape[1]
        squares = _folded((z[:, :1] - centres[:, 0]) / scales - self.mode, self.below) ** 2
        if width > 1:
            squares += squared_distances(z[:, 1:], centres[:, 1:], np.ones(())) / scales**2
        decay = xp.log1p((squares / self.variance) ** self.power / self.degrees)
        return -width * xp.log(scales) - (self.degrees + width) / 2 * decay


class Likelihood(NamedTuple):
    """At each point of the prior, whitened `seen` is a centre plus a scale times `noise`."""

    prior: Embedding
    origin: np.ndarray
    whitener: np.ndarray
    centres: np.ndarray
    scales: np.ndarray
    noise: Noise

    @staticmethod
    def fit(
        prior: Embedding, seen: np.ndarray, shares: np.ndarray, means: Smoother, spread: Smoother
    ) -> "Likelihood":
        """Given smoothers on `hidden` for the mean of `seen` and for its noise's log size."""
        whitener, residuals, logs = _residuals(means, seen, shares)
        rows = residuals / np.exp(logs - spread.residuals(logs))
        skew = (shares * (rows**2).sum(axis=1)) @ rows
        rotation, origin = np.linalg.qr(skew[:, None], mode="complete")[0], shares @ seen
        centres = means.predict(seen - origin, prior.points) @ whitener @ rotation
        scales = np.exp(spread.predict(logs[:, 0], prior.points))
        noise = Noise.fit(rows @ rotation, shares)
        return Likelihood(prior, origin, whitener @ rotation, centres, scales, noise)

    def posterior_mean(self, z: Array) -> Array:
        xp, means = namespace(self, z), []
        for at in range(0, len(z), _QUERY_BLOCK):
            block = (z[at : at + _QUERY_BLOCK] - self.origin) @ self.whitener
            logs = self.noise.log_density(block, self.centres, self.scales)
            weights = self.prior.weights * xp.exp(logs - logs.max(axis=1, keepdims=True))
            means.append(weights @ self.prior.points / weights.sum(axis=1, keepdims=True))
        return xp.concatenate(means)


def learn_likelihood(
    prior: Embedding, hidden: np.ndarray, seen: np.ndarray, shares: np.ndarray
) -> tuple[Likelihood, np.ndarray]:
    """The likelihood, and each row's posterior mean under one that was learnt without it.

    The prior's weights must be positive. The `shares` say which rows' noise matters most.
    """
    precisions = None
    for _ in range(2):  # where the noise varies, the second fit weighs the quiet rows more
        means = tuned_smoother(Problem.of(hidden, prior.schema, seen, precisions), None, None)
        logs = _residuals(means, seen, shares)[2]
        spread = tuned_smoother(Problem.of(hidden, prior.schema, logs), None, None)
        fitted = (logs - spread.residuals(logs))[:, 0]
        if fitted.std() < _EVEN_NOISE:
            break
        precisions = _normalized(np.exp(-2 * fitted))

    held_out, order = np.empty_like(hidden), standardize(np.c_[hidden, seen]).row_order()
    for held in (order[fold::_FOLDS] for fold in range(_FOLDS)):
        kept = np.delete(np.arange(len(hidden)), held)
        smoothers = (
            fit_smoother(s.kernel, hidden[kept], s.penalty / len(kept), _normalized(s.shares[kept]))
            for s in (means, spread)
        )
        without = Likelihood.fit(prior, seen[kept], _normalized(shares[kept]), *smoothers)
        held_out[held] = without.posterior_mean(seen[held])
    return Likelihood.fit(prior, seen, shares, means, spread), held_out


def _normalized(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _residuals(
    means: Smoother, seen: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The whitener, the whitened leave-one-out residuals, and a column of their log sizes."""
    residuals = means.residuals(seen) * (np.ptp(seen, axis=0) > 0)
    whitener = _whitener(residuals, shares)
    sizes = np.linalg.norm(residuals @ whitener, axis=1, keepdims=True) + 1e-12
    return whitener, residuals @ whitener, np.log(sizes + 0.3 * np.median(sizes))


def _folded(offsets: Array, below: Array) -> Array:
    """Offsets from the mode, each in the scale of its own side."""
    return namespace(offsets).maximum(offsets * (-0.5 / below), offsets * (0.5 / (1 - below)))


def _whitener(residuals: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The map to unit noise. Few rows leave the correlations near 0."""
    scale = np.sqrt(shares @ residuals**2)
    kept = (scale > 0) | ~scale.any()  # a constant column has no noise to measure
    inverse = np.diag(safe_divide(1.0, scale))[:, kept]
    units, doubt = residuals @ inverse, min(kept.sum() * (shares @ shares), 1)
    correlations = (1 - doubt) * (units.T * shares) @ units + doubt * np.eye(units.shape[1])
    return inverse @ np.linalg.inv(np.linalg.cholesky(correlations)).T
