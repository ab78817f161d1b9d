"""The squared MMD between two groups, from their joint posterior."""

import numpy as np

from bayeskme.numerics.precision import safe_divide
from bayeskme.posteriors.bands import pointwise_critical, student_critical
from bayeskme.posteriors.estimate import Estimate
from bayeskme.posteriors.pooled.norms import Spectrum, squared_norm
from bayeskme.posteriors.pooled.rows import Rows
from bayeskme.posteriors.pooled.structure import Target

_CONTRAST = np.array([1.0, -1.0])


class Distance(Estimate):
    """‖δ‖², where δ = μ_a - μ_b has the posterior mean m and covariance V.

    The estimate ‖m‖² + tr V and the upper bound are the posterior's. That posterior never holds 0,
    so the lower bound is the least distance from which sampling noise could have given this m.
    """

    seen: float  # ‖m‖²
    along: float  # the variance of δ in the direction of m
    noise: tuple[float, float]  # the mean and the variance of ‖m‖² if δ = 0
    ceiling: float

    def _bounds(self, prob: float) -> tuple[float, float]:
        critical = student_critical(pointwise_critical(prob), self.degrees)
        upper = _gamma_quantile(self.estimate, self.standard_error**2, critical)
        by_chance = _gamma_quantile(*self.noise, critical)
        margin = by_chance - self.noise[0]
        lower = score_bound(self.seen - self.noise[0], margin, 4 * critical**2 * self.along, -1)
        return np.clip(lower, 0, self.estimate), min(upper, self.ceiling)


def distance(rows: Rows, spectrum: Spectrum, targets: list[Target], name: str) -> Distance:
    """Between two distinct targets."""
    fit, mixture = rows.fit, rows.mixture
    difference = mixture.with_weights(rows.weights(targets[0]) - rows.weights(targets[1]))
    seen, coordinates = squared_norm(difference, fit.axes.features)
    widths = [*fit.widths, 1]
    variances = np.repeat((fit.covariance(targets) @ _CONTRAST @ _CONTRAST).clip(0), widths)
    sampling = [
        block.within
        * (_CONTRAST @ [*map(block.group_weights, targets)]) ** 2
        @ (1 / fit.axes.sizes)
        for block in fit.blocks
    ]
    steps = fit.axes.loadings @ coordinates
    outside = max(seen - steps @ np.linalg.solve(spectrum.overlaps, steps), 0)
    linear = variances @ np.append(steps**2, outside * spectrum.faintest)
    (first, second), noise = (
        spectrum.traces(variances),
        spectrum.traces(np.repeat(sampling, widths)),
    )
    bounds = mixture.kernel.bounds
    ceiling = np.inf if bounds is None else 2.0 * (bounds[1] - bounds[0])
    # The variances between groups were learned from this many differences.
    degrees = len(fit.axes.sizes) - 1
    moments = min(seen + first, ceiling), np.sqrt(4 * linear + 2 * second), degrees
    along = safe_divide(linear, seen)
    return Distance(name, *moments, seen, along, (noise[0], 2 * noise[1]), ceiling)


def score_bound(estimate: float, margin: float, slope: float, side: int) -> float:
    """The θ with (estimate - θ)² = margin² + slope θ, on that `side`, as in Wilson (1927)."""
    estimate = max(estimate, 0)
    return estimate + slope / 2 + side * np.sqrt(slope**2 / 4 + slope * estimate + margin**2)


def _gamma_quantile(mean: float, variance: float, critical: float) -> float:
    """At a z-score, after Wilson and Hilferty (1931). No sum of squares is more skewed than one."""
    ninth = min(safe_divide(variance, mean**2), 2) / 9
    return mean * (1 - ninth + critical * np.sqrt(ninth)) ** 3
