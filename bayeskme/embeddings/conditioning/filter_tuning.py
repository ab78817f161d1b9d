"""Filtering held-out stretches of the recorded sequence, to choose settings and measure errors."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from bayeskme.embeddings.conditioning.filter_step import (
    Recursion,
    forecaster,
    run_in_numpy,
)
from bayeskme.embeddings.conditioning.problem import regression_problem
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics.folds import consecutive_folds
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.regression.select import Lattice, select
from bayeskme.regression.tuning import kernel_with

MAX_RANK, TOLERANCE = 192, 1e-5  # of each kernel's features; a step is quadratic in the rank
_TUNING_ROWS = 1000  # the last steps; they bound the cost of the search
_FOLDS = 8  # stretches; each is filtered by a transition learnt from the others
_STRETCH = 64  # steps of each fold that are filtered
_FAINT = 0.02  # a variance, relative to the regularisation, that tuning can ignore
# Multiples of the states' and the observations' median lengthscales, then both penalties nλ. A
# transition needs detail, while a wide kernel makes the correction nearly a Kalman update.
_START, _FACTORS = (0.3, 2, 0.3, 0.5), (1.6, 2, 4, 3)
LEAST_STEPS = 3 * _FOLDS


class HeldOut(NamedTuple):
    """The filter's answers at some `rows`, each learnt without that row's stretch."""

    rows: np.ndarray
    stretches: np.ndarray
    means: np.ndarray
    spreads: np.ndarray


def spreads(weights: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Each column's mean absolute deviation, under the positive part of each row of weights."""
    shares = np.maximum(weights, 0) + 1e-12
    shares /= shares.sum(axis=1, keepdims=True)
    return np.column_stack(
        [(shares * abs(column - (shares @ column)[:, None])).sum(axis=1) for column in states.T]
    )


def _factor(kernel: Kernel, rows: np.ndarray) -> np.ndarray:
    """The rows' own features. Tuning never traces, so it takes the faster factorisation."""
    return pivoted_cholesky(Gram(kernel, rows), tolerance=TOLERANCE, max_rank=MAX_RANK).factor


def tune_filter(
    x: np.ndarray, schema_x: Schema, y: np.ndarray, schema_y: Schema, given: tuple
) -> tuple[tuple, HeldOut]:
    """The two kernels and regularisations that filter held-out stretches best, and how they did."""
    rows, widths = len(x), (starting_lengthscale(x, schema_x), starting_lengthscale(y, schema_y))
    x, y = x[-_TUNING_ROWS:], y[-_TUNING_ROWS:]
    problem, n = regression_problem(y, schema_y, x, schema_x), len(x)
    kept = consecutive_folds(n, _FOLDS) != np.arange(_FOLDS)[:, None]
    steps = kept.argmin(axis=1) + np.arange(min(_STRETCH, n // _FOLDS))[:, None]

    def kernel(side: int, scale: float) -> Kernel:
        return given[side] or kernel_with(scale * widths[side], (schema_x, schema_y)[side])

    @cache
    def states(scale: float) -> np.ndarray:
        return _factor(kernel(0, scale), x)

    @lru_cache(maxsize=3)
    def forecasts(scale: float, regularization: float) -> np.ndarray:
        """One for each stretch, learnt without it."""
        own = states(scale)
        found = np.zeros((_FOLDS, *own.shape))
        for forecast, used in zip(found, kept, strict=True):
            starts = np.flatnonzero(np.diff(np.flatnonzero(used)) == 1)
            forecast[used] = forecaster(own[used], starts, regularization)
        return found

    @cache
    def observed(scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The features along their principal axes, and the variance along each."""
        centred = (own := _factor(kernel(1, scale), y)) - own.mean(axis=0)
        variances, axes = np.linalg.eigh(centred.T @ centred / n)
        return centred @ axes, variances

    def regularizations(settings: np.ndarray, size: int) -> list[float]:
        return [given[j] or float(settings[j]) / size for j in (2, 3)]

    def filtered(settings: np.ndarray) -> np.ndarray:
        (scale_x, scale_y), (transition, correction) = settings[:2], regularizations(settings, n)
        seen, variances = observed(scale_y)
        seen = seen[:, variances > _FAINT * correction]
        recursion = Recursion(states(scale_x), forecasts(scale_x, transition), seen, correction)
        return run_in_numpy(recursion, kept / kept.sum(axis=1)[:, None], seen[steps])

    def loss(settings: np.ndarray) -> float:
        errors = (filtered(settings) @ problem.targets - problem.targets[steps]) ** 2
        return problem.importance @ np.log(errors.sum(axis=(0, 1)) + 1e-30)

    factors = [1 if fixed else factor for factor, fixed in zip(_FACTORS, given, strict=True)]
    best = select(loss, Lattice(_START, factors, gain=0.01, reach=5))
    weights, stretches = filtered(best).reshape(-1, n), np.arange(steps.size) % _FOLDS
    held_out = HeldOut(steps.ravel() + rows - n, stretches, weights @ x, spreads(weights, x))
    return (kernel(0, best[0]), kernel(1, best[1]), *regularizations(best, rows)), held_out
