"""The error of a kernel regression: its smoothing bias, and the noise of its rows and units."""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.partition import summing
from bayeskme.numerics.precision import Array, is_traced, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.robust import z_scores
from bayeskme.posteriors.bands import student_critical
from bayeskme.regression.components import unseen_noise
from bayeskme.regression.noise_level import NoiseLevel, SmoothedLevel
from bayeskme.regression.smoother import Smoother

_LEAST_DEGREES = 4.0  # of freedom; fewer would make bands far wider than the outcome's range
_LEAST_UNITS = 6  # fewer cannot show how much units differ


class Local(NamedTuple):
    """The errors at some queries."""

    covariance: Array
    bias: Array  # the smoothing bias's part of the variance
    concentration: Array  # one over the effective number of rows behind each prediction


class Errors(eqx.Module):
    """How far a smoother's fit to some targets may lie from their conditional mean.

    The covariance is the bias under the smoother's prior, plus each row's noise times its weight.
    Both are scaled to the held-out residuals nearby. Several targets' covariances are summed.
    """

    __getattribute__ = object.__getattribute__  # as in `Kernel`: a bound method is no pytree

    smoother: Smoother
    targets: Array  # (n, k)
    amplitude: Array  # the curve's prior variance, in units of the kernel
    level: NoiseLevel | SmoothedLevel
    smooth: Array  # each row's noise variance, by that level
    own: Array  # each row's residual, less the fit's own error; it shows what the level misses
    correlation: Array  # of the noise within a unit
    skewness: Array  # the noise's
    degrees: Array  # of freedom, of the variance

    @staticmethod
    def of(smoother: Smoother, schema: Schema, targets: Array, *, learned: bool) -> "Errors":
        """Of any smoother. Where its penalty was `learned` as noise over signal, that is used."""
        xp, shares, units = namespace(smoother, targets), smoother.shares, smoother.units
        residuals, leverage = smoother.residuals(targets), xp.clip(smoother.leverage, 0, 1)
        squares = (residuals**2).sum(axis=1) * (1 - leverage)
        squares = squares + unseen_noise(targets, np.ones(targets.shape[1]))
        noise, own = shares @ squares, xp.where(residuals[:, 0] < 0, -1, 1) * safe_sqrt(squares)
        fitted = (targets - residuals)[:, 0]
        level: NoiseLevel | SmoothedLevel
        if learned:
            level = NoiseLevel.fit(smoother.x, schema, fitted, squares)
            # What a low-rank fit leaves of its kernel is in the residuals too.
            amplitude = noise / (smoother.penalty + smoother.error)
        else:
            level, amplitude = SmoothedLevel(smoother, squares), prior_amplitude(smoother, targets)
        smooth = noise * level(smoother.x, fitted)
        scores = safe_divide(own, safe_sqrt(smooth))
        scores = z_scores(scores[:, None]).values[:, 0]
        correlation, count = _within_units(scores, units)
        shape = (scores**3).mean(), _degrees(scores, count, 1 + leverage.sum())
        return Errors(smoother, targets, amplitude, level, smooth, own, correlation, *shape)

    def mean_at(self, z: Array) -> Array:
        """The fit to each target."""
        return self.smoother.predict(self.targets, z)

    def at(self, z: Array) -> Local:
        """The errors at the rows of z, whose square must fit in memory."""
        smoother, xp = self.smoother, namespace(self, z)
        sections, shares, noise = smoother.sections(z), smoother.shares, self.smooth
        # The usual GP covariance is the bias plus noise of the size that the penalty assumes.
        assumed = smoother.regularization / xp.where(shares > 0, shares, xp.inf)
        bias = Gram(smoother.kernel, z).dense() - smoother.explained(sections)
        rest: Array = 1 - sum(w.sum(axis=0) for _, w in smoother.weight_blocks(sections))
        alone = (1 - self.correlation) * noise / 2
        alone = alone + (self.own**2 / 2 if smoother.units is None else 0)
        scatter, squares, nearby = 0.0, 0.0, 0.0
        sums: list[Array] = [0.0, 0.0]  # over each unit: its own noise, and the modelled
        for rows, weights in smoother.weight_blocks(sections):
            bias = bias - (weights.T * assumed[rows][None]) @ weights
            weights = weights + shares[rows, None] * rest[None]  # the targets' mean takes the rest
            scatter = scatter + (weights.T * alone[rows][None]) @ weights
            squares, nearby = (
                squares + (weights**2).sum(axis=0),
                nearby + self.own[rows] ** 2 @ weights**2,
            )
            if smoother.units is not None:
                sizes = self.own[rows], safe_sqrt(self.correlation * noise[rows])
                parts = (unit_sums(weights * s[:, None], smoother.units, rows) for s in sizes)
                sums = [total + part for total, part in zip(sums, parts, strict=True)]
        if smoother.units is not None:
            scatter = scatter + sum(total.T @ total for total in sums) / 2
        ratio = safe_divide(nearby / squares, shares @ self.own**2)
        ratio = (ratio + self.level(z, self.mean_at(z)[:, 0])) / 2
        scale = safe_sqrt(self.amplitude * self._bias_factor(ratio))
        bias = (bias + bias.T) / 2 * scale[None] * scale[:, None]
        return Local(bias + scatter, xp.maximum(bias.diagonal(), 0), xp.minimum(squares, 1))

    def margins(
        self, variance: Array, concentration: Array, critical: Array
    ) -> tuple[Array, Array]:
        """How far Student's bounds reach below and above; further on the side of a long tail.

        Under skewed noise, rows that happen to miss that tail give both a mean too far from it
        and too small a variance. The long side is a score interval's, as Wilson's is for a rate.
        """
        xp = namespace(self, variance, critical)
        margin = student_critical(critical, self.degrees) * safe_sqrt(variance)
        shift = critical**2 / 2 * self.skewness * safe_sqrt(variance * concentration)
        below, above = (xp.maximum(side * shift, 0) for side in (-1, 1))
        return below + safe_sqrt(margin**2 + below**2), above + safe_sqrt(margin**2 + above**2)

    def problems(self) -> list[str]:
        """Why these error bars cannot be relied on."""
        units = self.smoother.units
        count = len(self.targets) if units is None else len(np.unique(units))
        if count < _LEAST_UNITS:
            return [f"Only {count} independent unit(s) show the size of the noise."]
        if not np.ptp(self.targets, axis=0).any():
            return [
                "Every row has the same value, so nothing shows how often or how far it varies."
            ]
        return []

    def _bias_factor(self, ratio: Array) -> Array:
        """The bias where residuals are `ratio` times their average, relative to the prior's.

        One amplitude serves everywhere, but the bias is a part of the held-out residuals: where
        they are small it cannot be larger. Its `share` of them rises from half the mean
        leverage, for a smooth fit, to 1 for an interpolant; a low-rank fit's remainder adds to it.
        """
        smoother = self.smoother
        leverage = namespace(self).clip(smoother.leverage.mean(), 1e-12, 1)
        share = 1 - (1 - leverage * (1 + leverage) / 2) / (1 + smoother.error / smoother.penalty)
        return ratio / (share + (1 - share) * ratio)


def prior_amplitude(smoother: Smoother, targets: Array) -> Array:
    """The prior variance, summed over targets: the larger of two estimates.

    They are the fit's squared norm per degree of freedom and the evidence's best amplitude, and
    they agree where the penalty maximises the evidence.
    """
    centred = targets - (smoother.shares @ targets)[None]
    residuals = targets - smoother.predict(targets, smoother.x)
    norm = Gram(smoother.kernel, smoother.basis).quadratic(smoother.coefficients(centred)).sum()
    best = smoother.shares @ (centred * residuals).sum(axis=1) / smoother.penalty
    return namespace(norm).maximum(norm / (smoother.leverage.sum() + 1e-30), best)


def unit_sums(values: Array, units: Array, rows: slice = slice(None)) -> Array:
    """Each unit's sum of `values`, which belong to these `rows`. Some sums may be empty."""
    if is_traced(values, units):
        size = len(units) if is_traced(units) else units.max() + 1
        return jax.ops.segment_sum(values, units[rows], size)
    return summing(units[rows], size=units.max() + 1) @ values


def _degrees(scores: Array, units: Array, parameters: Array) -> Array:
    """Satterthwaite's degrees of freedom: 2 over the relative variance of the error's variance.

    Its level is learned from the units. Its bias, up to 1/√2 of it, is learned from the fit's
    parameters. Half of it rests on the rows near a query, whose squares vary with the kurtosis,
    less the part that moves with their mean, which `margins` allows for as skew.
    """
    xp, nearby = namespace(scores, units, parameters), len(scores) / parameters
    excess = xp.maximum((scores**4).mean() - 3 - (scores**3).mean() ** 2, 0)
    return xp.maximum(2 / (2 / units + 1 / parameters + excess / nearby / 4), _LEAST_DEGREES)


def _within_units(scores: Array, units: Array | None) -> tuple[Array, Array]:
    """The correlation of standardised scores within a unit, and the effective number of units."""
    if units is None:
        return np.zeros(()), np.float64(len(scores))
    sums, sizes = (unit_sums(values, units) for values in (scores, np.ones(len(scores))))
    correlation = safe_divide(sums @ sums - scores @ scores, sizes @ (sizes - 1))
    return namespace(correlation).clip(correlation, 0, 1), sizes.sum() ** 2 / (sizes @ sizes)
