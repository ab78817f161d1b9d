"""From weighted parameters to distinct, equally weighted draws in the prior's support."""

import warnings
from collections.abc import Callable

import numpy as np

from bayeskme.calibration.checks import follows_prior
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.named.runs import Table
from bayeskme.calibration.smc import effective_size, resample
from bayeskme.calibration.study import Solution, Study
from bayeskme.embeddings.conditioning.conditional import conditional
from bayeskme.embeddings.conditioning.extrapolation import ExtrapolationWarning
from bayeskme.interop.distributions import covariance_root
from bayeskme.regression.select import Range, select

POINTS = 4096  # that stand for a prior or a posterior
_BANDWIDTHS = Range(0.02, 0.95, size=16, rounds=1)  # from nearly no blur to nearly a normal fit
_TUNING_POINTS = 500
_ATTEMPTS = 60  # at a feasible draw; the later half narrows the blur
_NARROWING = 0.7
_FEW_VALUES = 8  # of a discrete site that gets a regression of its own
_MOST_REDRAWN = 0.05  # of the draws, which may land beyond a boundary


def feasibility(study: Study) -> Callable[[np.ndarray], np.ndarray]:
    """A test of which coordinates have prior mass and are not where runs fail.

    Success there must be at least half as likely as at the lowest decile of the successful runs.
    """
    seen = study.prior.rounded(study.theta)
    success = success_log_prob(seen, study.failed)
    least = np.quantile(success(seen[~study.failed]), 0.1) - np.log(2)
    return lambda theta: (
        np.isfinite(study.prior.log_prob(theta)) & (success(study.prior.rounded(theta)) >= least)
    )


def smoothed(
    study: Study, points: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> Callable[[int, np.random.Generator], np.ndarray]:
    """Draws of mean + √(1 - h²) (point - mean) + h N(0, covariance), under non-negative weights.

    This kernel density estimate keeps the mean and covariance. Discrete sites are not blurred, and
    a draw that is not feasible is made again.
    """
    prior, feasible, free = study.prior, feasibility(study), ~study.prior.discrete
    points, position = np.unique(points, axis=0, return_inverse=True)
    weights = np.bincount(position.ravel(), weights) / weights.sum()
    centre = weights @ points
    offsets = (points - centre)[:, free]
    floor = np.diag((1e-7 * study.theta.std(axis=0)[free]) ** 2)
    root, bandwidth = floor, 0.0
    if free.any():
        root = covariance_root((offsets.T * weights) @ offsets + floor)
        bandwidth = _best_bandwidth(np.linalg.solve(root, offsets.T).T, weights, rng)

    def blurred(parents: np.ndarray, width: float, rng: np.random.Generator) -> np.ndarray:
        noise = width * rng.standard_normal((len(parents), free.sum())) @ root.T
        moved = prior.jittered(points[parents], rng)
        moved[:, free] = centre[free] + (1 - width**2) ** 0.5 * offsets[parents] + noise
        return moved

    # Redrawing pushes mass away from a boundary, so the blur must seldom cross one.
    trial = resample(weights, _TUNING_POINTS, rng)
    wanted = (1 - _MOST_REDRAWN) * feasible(points[trial]).mean()
    while bandwidth > _BANDWIDTHS.low and feasible(blurred(trial, bandwidth, rng)).mean() < wanted:
        bandwidth *= _NARROWING

    def draw(size: int, rng: np.random.Generator) -> np.ndarray:
        parents = rng.permutation(resample(weights, size, rng))
        draws, pending = points[parents], np.arange(size)
        for attempt in range(_ATTEMPTS):
            # A point keeps its weight beside a boundary, but one well beyond it is replaced.
            if attempt % 4 == 3:
                parents[pending] = rng.choice(len(points), len(pending), p=weights)
            width = bandwidth * _NARROWING ** max(attempt - _ATTEMPTS // 2, 0)
            moved = blurred(parents[pending], width, rng)
            draws[pending], pending = moved, pending[~feasible(moved)]
            if not len(pending):
                return draws
        raise ValueError(
            "The observation points to parameters that `prior` excludes or whose runs fail. "
            "Widen the prior."
        )

    return draw


def rebalanced(study: Study, table: Table, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights, scaled so that each discrete site with few values has its own best estimate.

    One kernel for all parameters blurs such values into each other, so their probabilities come
    from regressing their indicators on the runs' outputs, if the runs follow the prior.
    """
    if not (study.prior.discrete.any() and follows_prior(study)):
        return weights
    (theta, rows, _), points, sites = table, study.prior.rounded(points), []
    for j in np.flatnonzero(study.prior.discrete):
        if 1 < len(values := np.unique(theta[:, j])) <= _FEW_VALUES:
            with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
                chances = conditional(rows[:-1], 1.0 * (theta[:, [j]] == values)).mean(rows[-1:])[0]
            sites.append((points[:, [j]] == values, np.maximum(chances, 1e-6)))
    for members, chances in sites * 3:  # each scaling disturbs the other sites a little
        weights = weights * (members @ (chances / (weights @ members + 1e-300)))
    return weights


def uninformed(study: Study, table: Table, rng: np.random.Generator) -> Solution:
    """The answer when no run is like the observation: the prior, resting on no runs."""
    points = study.prior.sample(POINTS, rng)
    draw = smoothed(study, points, 1.0 * feasibility(study)(points), rng)
    return Solution(draw, 0.0, table.p_value)


def least_tolerance(distances: np.ndarray, size: float) -> float:
    """The ε at which weights exp(-distance / ε) are most nearly worth `size` runs."""
    excess = distances - distances.min()
    unit = np.median(excess[excess > 0]) if excess.any() else 1.0

    def misses(grid: np.ndarray) -> np.ndarray:
        return np.array([abs(effective_size(np.exp(-excess / e)) - size) for e in grid])

    return select(misses, Range(1e-9 * unit, 1e3 * unit, rounds=2))


def _best_bandwidth(whitened: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> float:
    """The bandwidth with the best leave-one-out likelihood."""
    rows, counts = np.unique(resample(weights, _TUNING_POINTS, rng), return_counts=True)
    if len(rows) < 3:
        return _BANDWIDTHS.high
    products = whitened[rows] @ whitened[rows].T
    squares = products.diagonal().copy()
    np.fill_diagonal(products, -np.inf)

    def score(width: float) -> float:
        pull = (1 - width**2) ** 0.5
        logs = (products - pull / 2 * squares) * (pull / width**2)
        top = logs.max(axis=1)
        densities = np.log(np.exp(np.maximum(logs - top[:, None], -40)) @ counts) + top
        return counts @ (densities - squares / (2 * width**2) - whitened.shape[1] * np.log(width))

    return select(lambda widths: -np.array([*map(score, widths)]), _BANDWIDTHS)
