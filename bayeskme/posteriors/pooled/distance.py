"""The squared MMD between two groups, from their joint posterior."""

import equinox as eqx
import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Checked
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import safe_divide
from bayeskme.numerics.resampling import systematic_picks
from bayeskme.posteriors.bands import pointwise_critical, student_critical
from bayeskme.posteriors.estimate import Estimate
from bayeskme.posteriors.pooled.norms import Spectrum, squared_norm
from bayeskme.posteriors.pooled.rows import Rows
from bayeskme.posteriors.pooled.structure import Target

LONE_ROWS = "No group has two rows, so differences between groups cannot be told from noise."
_CONTRAST = np.array([1.0, -1.0])
_SPREAD_ROWS = 128  # which show in how many directions two groups vary


class Distance(Checked, Estimate):
    """‖δ‖², where δ = μ_a - μ_b has the posterior mean m and covariance V.

    The estimate ‖m‖² + tr V and the upper bound are the posterior's. That posterior never holds 0,
    so the lower bound is the least distance from which its error could have given this m.
    """

    seen: float  # ‖m‖²
    along: float  # the variance of δ in the direction of m
    noise: tuple[float, float]  # the mean and the variance of ‖m‖² if δ = 0
    ceiling: float
    reasons: tuple[str, ...] = eqx.field(static=True)

    def _bounds(self, prob: float) -> tuple[float, float]:
        critical = student_critical(pointwise_critical(prob), self.degrees)
        upper = _gamma_quantile(self.estimate, self.standard_error**2, critical)
        by_chance = _gamma_quantile(*self.noise, critical)
        margin = by_chance - self.noise[0]
        lower = score_bound(self.seen - self.noise[0], margin, 4 * critical**2 * self.along, -1)
        return np.clip(lower, 0, self.estimate), min(upper, self.ceiling)

    def _problems(self) -> tuple[str, ...]:
        return self.reasons


def distance(
    rows: Rows, spectrum: Spectrum, targets: list[Target], name: str, reasons: tuple[str, ...]
) -> Distance:
    """Between two targets. Two equal ones that are unseen are still two groups."""
    (a, b), fit, mixture = targets, rows.fit, rows.mixture
    is_new, alike = a.alone and a.group is None, (a.group, a.alone) == (b.group, b.alone)
    if a is b or alike and not is_new and np.array_equal(a.design, b.design):
        return Distance(name, 0.0, 0.0, np.inf, 0.0, 0.0, (0.0, 0.0), 0.0, ())
    if not fit.axes.degrees and (a.alone or b.alone):
        reasons = tuple(dict.fromkeys([*reasons, LONE_ROWS]))
    weights = [rows.weights(target) for target in targets]
    seen, coordinates = squared_norm(mixture.with_weights(_CONTRAST @ weights), fit.axes.features)
    errors, widths = (fit.covariance(targets) @ _CONTRAST @ _CONTRAST).clip(0), [*fit.widths, 1]
    variances = np.repeat(errors, widths)
    steps = fit.axes.loadings @ coordinates
    outside = max(seen - steps @ np.linalg.solve(spectrum.overlaps, steps), 0)
    linear = variances @ np.append(steps**2, outside * spectrum.faintest)
    first, second = spectrum.traces(variances)
    # The fit may take noise for a real difference, most of all where groups have one row each.
    gaps = np.array([_CONTRAST @ [*map(block.group_weights, targets)] for block in fit.blocks])
    sampling = gaps**2 @ (1 / fit.axes.sizes) * [block.observed.within for block in fit.blocks]
    noise, squares = spectrum.traces(np.repeat(np.maximum(errors, sampling), widths))
    # The rows of two groups may vary in far fewer directions than those of all groups do.
    squares = max(squares, noise**2 * _concentration(mixture, weights[0] + weights[1]))
    bounds = mixture.kernel.bounds
    ceiling = np.inf if bounds is None else 2.0 * (bounds[1] - bounds[0])
    # The variances between groups were learned from this many differences.
    degrees = len(fit.axes.sizes) - 1
    moments = min(seen + first, ceiling), np.sqrt(4 * linear + 2 * second), degrees
    along = safe_divide(linear, seen)
    return Distance(name, *moments, seen, along, (noise, 2 * squares), ceiling, reasons)


def _concentration(mixture: Embedding, weights: np.ndarray) -> float:
    """tr C² / (tr C)² for the covariance C of k(X, ·) under these weights: 1 / its dimension."""
    shares = weights.clip(0) / weights.clip(0).sum()
    picks = systematic_picks(shares.cumsum(), _SPREAD_ROWS, 0.5)
    gram = Gram(mixture.kernel, mixture.points[picks]).dense()
    centred = gram - gram.mean(axis=0)[None] - gram.mean(axis=1)[:, None] + gram.mean()
    return min(safe_divide((centred**2).sum(), centred.trace() ** 2), 1)


def score_bound(estimate: float, margin: float, slope: float, side: int) -> float:
    """The θ with (estimate - θ)² = margin² + slope θ, on that `side`, as in Wilson (1927)."""
    estimate = max(estimate, 0)
    return estimate + slope / 2 + side * np.sqrt(slope**2 / 4 + slope * estimate + margin**2)


def _gamma_quantile(mean: float, variance: float, critical: float) -> float:
    """At a z-score, after Wilson and Hilferty (1931). No sum of squares is more skewed than one."""
    ninth = min(safe_divide(variance, mean**2), 2) / 9
    return mean * (1 - ninth + critical * np.sqrt(ninth)) ** 3
