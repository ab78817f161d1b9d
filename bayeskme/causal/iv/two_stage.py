"""Two-stage kernel IV (Singh, Sahani and Gretton, 2019), in low-rank features."""

import numpy as np

from bayeskme.causal.bases import Table, features, kernel_basis, outside
from bayeskme.causal.iv.curve import Component
from bayeskme.causal.iv.first_stage import penalty_range
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.randomness import generator
from bayeskme.regression.features import Concatenation, intercept
from bayeskme.regression.path import MomentPath, second_moments
from bayeskme.regression.select import select

_RANK = 400


def two_stage(
    y: np.ndarray,
    treatment: Table,
    instrument: Table,
    span: np.ndarray,
    kernels: tuple[Kernel, Kernel],
    regularization: float | None,
) -> Component:
    """One half of the rows learns E[φ(x) | z]; the other regresses y on that.

    Each stage's ridge is chosen on the other half, the second by its fit to y, as published. The
    covariance is the second stage's Gaussian-process posterior, and ignores the first's error.
    """

    def stage(own: tuple, held_out: tuple) -> tuple[MomentPath, float]:
        moments, held = second_moments(*own), second_moments(*held_out)
        moments[0, 1:] = moments[1:, 0] = 0  # no intercept: the controls have taken it out
        path = MomentPath.of(moments, own[0].shape[1])
        if regularization:
            return path, len(own[0]) * regularization
        return path, select(lambda grid: path.errors(held, grid), penalty_range(path.values))

    basis = kernel_basis(kernels[0], treatment.rows, _RANK)
    raw = basis(treatment.rows)
    phi, psi, y = (outside(span, a) for a in (raw, features(kernels[1], instrument, _RANK), y))
    # The published estimator's two samples, whose roles differ, unlike those of folds.
    first, second = np.array_split(generator(0).permutation(len(y)), 2)
    path, penalty = stage((psi[first], phi[first]), (psi[second], phi[second]))
    predicted = psi[second] @ path.coefficients(penalty)[0]
    path, penalty = stage((predicted, y[second]), (phi[first], y[first]))
    slopes = path.coefficients(penalty)[0][:, 0]
    noise = np.mean((y[second] - predicted @ slopes) ** 2)
    # The curve passes through the means of the features and the outcome.
    lift = np.vstack([-raw.mean(axis=0), np.eye(len(slopes))])
    root = lift @ path.axes * np.sqrt(noise / (path.values + penalty))
    covariance = root @ root.T
    covariance[0, 0] += noise / len(y)
    design = Concatenation([intercept, basis])
    return Component(1.0, design, lift @ slopes, covariance, basis, noise / penalty)
