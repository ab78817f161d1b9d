"""Two-stage kernel IV (Singh, Sahani and Gretton, 2019), in low-rank features."""

import numpy as np

from bayeskme.causal.bases import Table, features, kernel_basis
from bayeskme.causal.iv.curve import Component
from bayeskme.causal.iv.priors import Space
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.randomness import generator
from bayeskme.regression.select import minimize_on_log_grid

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
    basis = kernel_basis(kernels[0], treatment.rows, _RANK)
    raw = basis(treatment.rows)
    phi, psi, y = (
        a - span @ (span.T @ a) for a in (raw, features(kernels[1], instrument, _RANK), y[:, None])
    )
    first, second = np.array_split(generator(0).permutation(len(y)), 2)
    operator = _ridge(psi[first], phi[first], psi[second], phi[second], regularization)[0]
    predicted = psi[second] @ operator
    coefficients, penalty = _ridge(predicted, y[second], phi[first], y[first], regularization)
    noise = np.mean((y[second] - predicted @ coefficients) ** 2)
    covariance = noise * np.linalg.inv(predicted.T @ predicted + penalty * np.eye(phi.shape[1]))
    # The curve passes through the means of the features and the outcome.
    lift = np.vstack([-raw.mean(axis=0), np.eye(phi.shape[1])])
    covariance = lift @ covariance @ lift.T
    covariance[0, 0] += noise / len(y)
    space = Space(None, basis, np.empty(0), np.empty(0))
    return Component(space, 1.0, noise / penalty, lift @ coefficients[:, 0], covariance)


def _ridge(
    x: np.ndarray,
    y: np.ndarray,
    held_x: np.ndarray,
    held_y: np.ndarray,
    regularization: float | None,
) -> tuple[np.ndarray, float]:
    """Ridge coefficients, with the penalty that best predicts the held-out rows."""
    values, vectors = np.linalg.eigh(x.T @ x)
    values, cross, held = np.maximum(values, 0), vectors.T @ (x.T @ y), held_x @ vectors
    linear, quadratic = ((held.T @ held_y) * cross).sum(axis=1), (held.T @ held) * (cross @ cross.T)

    def losses(penalties: np.ndarray) -> np.ndarray:
        inverse = 1 / (values + penalties[:, None])
        return ((inverse @ quadratic - 2 * linear) * inverse).sum(axis=1)

    top = values[-1] + 1e-300
    penalty = (
        len(x) * regularization
        if regularization
        else minimize_on_log_grid(losses, 1e-9 * top, 1e3 * top)
    )
    return vectors @ (cross / (values + penalty)[:, None]), penalty
