"""The moments that the instruments supply, and how much each can be trusted."""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table, directions, features, outside
from bayeskme.causal.iv.priors import TUNING_ROWS
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.inverse import gaussian_log_density
from bayeskme.numerics.partition import summing
from bayeskme.regression.features import principal_features
from bayeskme.regression.select import Range, select
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

_MAX_MOMENTS = 200
_MAX_ENTRIES = 40_000_000  # of the instruments' features: 320 MB
_MAX_ENDOGENOUS = 8  # columns in the control function, each of which costs two searches
_LEAST_WEIGHT = 0.01  # of the strongest moment's; fainter moments are nearly all noise
_TARGET_FEATURES = 12
_SHORTER = 0.65  # all rows may support a shorter lengthscale than the few that tuned it


class Instruments(NamedTuple):
    """Orthonormal functions of the instruments, free of the controls; the first is a constant.

    Together with their `weights` in (0, 1] they make the kernel of the moment restriction.
    """

    kernel: Kernel
    directions: np.ndarray
    weights: np.ndarray
    values: np.ndarray  # the kernel's eigenvalues, for all directions but the first
    evidence: float


def choose_instruments(
    treatment: Table,
    instrument: Table,
    span: np.ndarray,
    kernel: Kernel | None,
    penalty: float | None,
    plain: bool,
) -> Instruments:
    """Weigh the instruments' Gram matrix K as K (K + penalty I)⁻¹, or as K / n if `plain`.

    The kernel and the penalty are chosen by how well they predict the treatment. The outcome plays
    no part, so confounding cannot sway them.
    """
    n, targets = len(span), _targets(treatment, span)
    kernels = [kernel] if kernel is not None else _candidates(instrument, targets)
    max_rank = int(np.clip(min(n // 4, _MAX_ENTRIES // n), 2, 2 * _MAX_MOMENTS))

    def under(kernel: Kernel) -> Instruments:
        vectors, values = directions(features(kernel, instrument, max_rank), span)
        chosen, evidence = _best_penalty(vectors, values, targets, span, penalty)
        weights = values / n if plain else values / (values + chosen)
        kept = np.flatnonzero(
            weights >= (1e-9 if penalty else _LEAST_WEIGHT) * weights.max(initial=0)
        )
        kept = kept if penalty else kept[:_MAX_MOMENTS]
        columns = np.hstack([span[:, :1], vectors[:, kept]])
        return Instruments(kernel, columns, np.append(1.0, weights[kept]), values[kept], evidence)

    return max(map(under, kernels), key=lambda found: found.evidence)


class ControlFunction(NamedTuple):
    """The first-stage residuals: what neither instruments nor controls predict of the treatment.

    Errors that move with these are predictable, and can be taken out of the moments, as in LIML.
    What is left of them is the first stage's own error, `smoothed[c].T @ values[:, c]` for column
    c, where `smoothed[c]` is the instruments under the root of that column's smoother.
    """

    values: np.ndarray
    smoothed: list[np.ndarray]

    @staticmethod
    def of(
        chosen: Instruments, treatment: Table, instrument: Table, span: np.ndarray
    ) -> "ControlFunction":
        """Regress each column on lines and on curves in the instruments, with a ridge for each."""
        straight = directions(instrument.columns(), span)[0]
        known, flat = np.hstack([span, straight]), np.ones(straight.shape[1])
        curved, lengths = directions(chosen.directions[:, 1:] * chosen.values**0.5, known, 1e-8)
        basis, values, smoothed = np.hstack([span[:, :1], straight, curved]), [], []
        for column in outside(span, treatment.columns()[:, :_MAX_ENDOGENOUS]).T[..., None]:
            first = _best_penalty(straight, flat, column, span)[0]
            second = _best_penalty(curved, lengths, outside(straight, column), known)[0]
            kept = np.concatenate([[1.0], flat / (1 + first), lengths / (lengths + second)])
            residuals = column[:, 0] - basis @ (kept * (basis.T @ column[:, 0]))
            if residuals.var() > 1e-8:
                values.append(residuals)
                smoothed.append(basis @ (kept[:, None] ** 0.5 * (basis.T @ chosen.directions)))
        return ControlFunction(np.reshape(values, (-1, len(span))).T, smoothed)

    def removed_from(self, columns: np.ndarray) -> np.ndarray:
        return columns - self.values @ self.slopes(columns)

    def slopes(self, columns: np.ndarray) -> np.ndarray:
        # Not `LeastSquares`, which would keep residuals that differ by a millionth as two controls.
        return np.linalg.pinv(self.values.T @ self.values, rtol=1e-8) @ (self.values.T @ columns)


def summed_covariance(terms: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """The covariance of the rows' sum, robust to unequal variances and to clusters."""
    if units is None:
        return terms.T @ terms
    sums = summing(units) @ terms
    return sums.T @ sums * len(sums) / (len(sums) - 1)


def strength(
    chosen: Instruments, treatment: Table, span: np.ndarray, units: np.ndarray | None
) -> float:
    """The effective first-stage F of Montiel Olea and Pflueger (2013), for the weakest column."""
    columns, weights = treatment.columns(), chosen.weights[1:]
    columns = columns[:, columns.any(axis=0)]
    if len(weights) < np.linalg.matrix_rank(columns.T @ columns, rtol=1e-10):
        return 0.0  # fewer moments than endogenous columns; indicators have one to spare
    vectors = chosen.directions[:, 1:]
    projected = vectors.T @ columns
    errors = outside(span, columns) - vectors @ (weights[:, None] * projected)
    noise = [weights @ summed_covariance(vectors * e[:, None], units).diagonal() for e in errors.T]
    return float(np.min(weights @ projected**2 / (np.array(noise) + 1e-12)))


def penalty_range(values: np.ndarray) -> Range:
    """Penalties from one that keeps all of these eigenvalues to one that leaves none."""
    top = values.max(initial=1e-200)
    return Range(1e-9 * top, 1e3 * top)


def _best_penalty(
    vectors: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    span: np.ndarray,
    given: float | None = None,
) -> tuple[float, float]:
    """The penalty with the best log evidence for targets outside the span, and that evidence.

    Not a `RidgePath`: the targets share one noise variance, and `directions` gives the spectrum.
    """
    explained, total = ((vectors.T @ targets) ** 2).sum(axis=1), (targets**2).sum() + 1e-300

    def losses(penalties: np.ndarray) -> np.ndarray:
        signal, size = values / penalties[:, None], len(span) - span.shape[1]
        unexplained = np.maximum(1 - (signal / (1 + signal)) @ explained / total, 1e-12)
        return -gaussian_log_density(unexplained, np.log1p(signal).sum(axis=1), size, None)

    penalty = given or select(losses, penalty_range(values))
    return penalty, -losses(np.array([penalty]))[0]


def _targets(treatment: Table, span: np.ndarray) -> np.ndarray:
    """The treatment and its leading kernel features, in equal parts, free of the controls."""
    kernel = choose_kernel(None, [treatment.rows], treatment.schema)
    parts = treatment.columns(), principal_features(kernel, treatment.rows, _TARGET_FEATURES)
    targets = np.hstack([part / np.sqrt(part.var(axis=0).sum() + 1e-300) for part in parts])
    return outside(span, targets)


def _candidates(instrument: Table, targets: np.ndarray) -> list[Kernel]:
    problem = Problem.of(*instrument, targets, pooled=True).thinned(TUNING_ROWS)
    lengthscale = maximize_evidence(problem, Gaussian())[0]
    learned = [kernel_with(scale * lengthscale, instrument.schema) for scale in (1.0, _SHORTER)]
    return [*learned, choose_kernel(None, [instrument.rows], instrument.schema)]
