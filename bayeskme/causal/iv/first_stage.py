"""The moments that the instruments supply, and how much each can be trusted."""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table, Trend, directions, features
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.partition import summing
from bayeskme.regression.features import principal_features
from bayeskme.regression.select import minimize_on_log_grid
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

_MAX_MOMENTS = 200
_MAX_SHOCKS = 8


class Moments(NamedTuple):
    """Orthonormal functions of the instruments, free of the controls; the first is a constant.

    Together with their `weights` in (0, 1] they make the kernel of the moment restriction.
    """

    kernel: Kernel
    directions: np.ndarray
    weights: np.ndarray
    values: np.ndarray  # the kernel's eigenvalues, for all directions but the first
    evidence: float


def choose_moments(
    treatment: Table,
    instrument: Table,
    span: np.ndarray,
    kernel: Kernel | None,
    penalty: float | None,
    plain: bool,
) -> Moments:
    """Weigh the instruments' Gram matrix K as K (K + penalty I)⁻¹, or as K / n if `plain`.

    The kernel and the penalty are chosen by how well they predict the treatment. The outcome plays
    no part, so confounding cannot sway them.
    """
    n, targets = len(span), _targets(treatment, span)
    kernels = [kernel] if kernel is not None else _candidates(instrument, targets)
    max_rank = int(np.clip(min(n // 4, 4e7 // n), 2, 2 * _MAX_MOMENTS))

    def under(kernel: Kernel) -> Moments:
        vectors, values = directions(features(kernel, instrument, max_rank), span)
        chosen, evidence = _best_penalty(vectors, values, targets, span, penalty)
        weights = values / n if plain else values / (values + chosen)
        kept = np.flatnonzero(weights >= (1e-9 if penalty else 0.01) * weights.max(initial=0))
        kept = kept if penalty else kept[:_MAX_MOMENTS]
        columns = np.hstack([span[:, :1], vectors[:, kept]])
        return Moments(kernel, columns, np.append(1.0, weights[kept]), values[kept], evidence)

    return max(map(under, kernels), key=lambda moments: moments.evidence)


class Shocks(NamedTuple):
    """The part of each treatment column that neither instruments nor controls predict.

    Errors that move with these shocks are predictable, and can be taken out of the moments. What
    is left of them is the first stage's own error: `leaks[c].T @ values[:, c]` for column c.
    """

    values: np.ndarray
    leaks: list[np.ndarray]

    @staticmethod
    def of(moments: Moments, treatment: Table, instrument: Table, span: np.ndarray) -> "Shocks":
        columns = Trend.of(treatment)(treatment.rows)[:, :_MAX_SHOCKS]
        straight = directions(Trend.of(instrument)(instrument.rows), span)[0]
        known = np.hstack([span, straight])
        curved, lengths = directions(moments.directions[:, 1:] * moments.values**0.5, known, 1e-8)
        basis, values, leaks = np.hstack([span[:, :1], straight, curved]), [], []
        for column in (columns - span @ (span.T @ columns)).T[..., None]:
            rest = column - straight @ (straight.T @ column)
            flat = np.ones(straight.shape[1])
            parts = (
                (flat, _best_penalty(straight, flat, column, span)),
                (lengths, _best_penalty(curved, lengths, rest, known)),
            )
            kept = np.concatenate(
                [[1.0], *(sizes / (sizes + ridge) for sizes, (ridge, _) in parts)]
            )
            shock = column[:, 0] - basis @ (kept * (basis.T @ column[:, 0]))
            if shock.var() > 1e-8:
                values.append(shock)
                leaks.append(basis @ (kept[:, None] ** 0.5 * (basis.T @ moments.directions)))
        return Shocks(np.reshape(values, (-1, len(span))).T, leaks)

    def removed_from(self, columns: np.ndarray) -> np.ndarray:
        return columns - self.values @ self.slopes(columns)

    def slopes(self, columns: np.ndarray) -> np.ndarray:
        return np.linalg.pinv(self.values.T @ self.values, rtol=1e-8) @ (self.values.T @ columns)


def summed_covariance(terms: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """The covariance of the rows' sum, robust to unequal variances and to clusters."""
    if units is None:
        return terms.T @ terms
    sums = summing(units) @ terms
    return sums.T @ sums * len(sums) / (len(sums) - 1)


def strength(
    moments: Moments, treatment: Table, span: np.ndarray, units: np.ndarray | None
) -> float:
    """The effective first-stage F of Montiel Olea and Pflueger (2013), for the weakest column."""
    trend = Trend.of(treatment)
    columns, weights = trend(treatment.rows)[:, np.isfinite(trend.scale)], moments.weights[1:]
    if len(weights) < np.linalg.matrix_rank(columns.T @ columns):
        return 0.0
    vectors = moments.directions[:, 1:]
    projected = vectors.T @ columns
    errors = columns - span @ (span.T @ columns) - vectors @ (weights[:, None] * projected)
    noise = [weights @ summed_covariance(vectors * e[:, None], units).diagonal() for e in errors.T]
    return float(np.min(weights @ projected**2 / (np.array(noise) + 1e-12)))


def _best_penalty(
    vectors: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    span: np.ndarray,
    given: float | None = None,
) -> tuple[float, float]:
    """The ridge with the best evidence for targets outside the span, and that evidence."""
    explained, total = ((vectors.T @ targets) ** 2).sum(axis=1), (targets**2).sum() + 1e-300

    def losses(penalties: np.ndarray) -> np.ndarray:
        signal = values / penalties[:, None]
        unexplained = np.maximum(1 - (signal / (1 + signal)) @ explained / total, 1e-12)
        return (len(span) - span.shape[1]) * np.log(unexplained) + np.log1p(signal).sum(axis=1)

    top = values.max(initial=1e-200)
    penalty = given or minimize_on_log_grid(losses, 1e-9 * top, 1e3 * top)
    return penalty, -losses(np.array([penalty]))[0]


def _targets(treatment: Table, span: np.ndarray) -> np.ndarray:
    """The treatment and its leading kernel features, in equal parts, free of the controls."""
    kernel = choose_kernel(None, [treatment.rows], treatment.schema)
    parts = Trend.of(treatment)(treatment.rows), principal_features(kernel, treatment.rows, 12)
    targets = np.hstack([part / np.sqrt(part.var(axis=0).sum() + 1e-300) for part in parts])
    return targets - span @ (span.T @ targets)


def _candidates(instrument: Table, targets: np.ndarray) -> list[Kernel]:
    problem = Problem.of(*instrument, targets, pooled=True).thinned(300)
    lengthscale = maximize_evidence(problem, Gaussian())[0]
    learned = [kernel_with(scale * lengthscale, instrument.schema) for scale in (1.0, 0.65)]
    return [*learned, choose_kernel(None, [instrument.rows], instrument.schema)]
