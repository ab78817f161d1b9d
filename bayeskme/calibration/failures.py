"""Where in parameter space do runs fail?

Failures are explained by the simplest of three accounts that fits: they are random, they lie
beyond limits on single parameters, or they follow a smooth score that is learned from the runs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from bayeskme.numerics.randomness import subset

Score = Callable[[np.ndarray], np.ndarray]
_EVIDENCE = 7.0  # nats by which an account must beat chance
_MAX_ROWS = 2000
_LANDMARKS = 80
_NEIGHBOURS = 16
_CEILINGS = np.linspace(0.1, 1 - 1e-9, 31)


class _Odds(NamedTuple):
    """Runs succeed with probability `ceiling * expit(score(rows))`."""

    score: Score
    ceiling: float


class _Limit(NamedTuple):
    """Every run with a score below `last_success` failed, the nearest at `first_failure`."""

    score: Score
    first_failure: float
    last_success: float
    learned: bool = False  # or else the score is one coordinate


def success_log_prob(theta: np.ndarray, failed: np.ndarray) -> Score:
    """A function from rows of coordinates to log P(a run succeeds); -inf where runs always fail.

    A boundary is put halfway between the runs on its two sides, so that new runs can narrow it.
    """
    limits, inside = _explain(theta, failed)

    def log_prob(rows: np.ndarray) -> np.ndarray:
        values = inside(rows)
        for score, first_failure, last_success, _ in limits:
            values[score(rows) < (first_failure + last_success) / 2] = -np.inf
        return values

    return log_prob


def known_to_run(theta: np.ndarray, failed: np.ndarray) -> Score:
    """A function that tells which rows lie no further out than runs that succeeded."""
    limits = _explain(theta, failed)[0]
    tests = [_shielded(limit, theta, failed) for limit in limits if limit.learned]

    def known(rows: np.ndarray) -> np.ndarray:
        kept = np.ones(len(rows), bool)
        for limit in limits:
            kept &= limit.score(rows) >= limit.last_success
        for test in tests:
            kept &= test(rows)
        return kept

    return known


def _shielded(limit: _Limit, theta: np.ndarray, failed: np.ndarray) -> Score:
    """A test that, beside failures, two of the nearest successes lie further out than a row.

    A learned score has the boundary's shape only roughly, so its edge is set place by place.
    """
    scale, scores = theta.std(axis=0) + 1e-300, limit.score(theta)
    successes, walls = (
        scipy.spatial.KDTree(theta[rows] / scale) for rows in (~failed, failed & (scores < 0))
    )

    def test(rows: np.ndarray) -> np.ndarray:
        gaps, nearest = successes.query(rows / scale, min(_NEIGHBOURS, successes.n))
        further_out = scores[~failed][nearest] <= limit.score(rows)[:, None]
        return (further_out.sum(axis=1) >= 2) | (walls.query(rows / scale)[0] > gaps[:, -1])

    return test


def _explain(theta: np.ndarray, failed: np.ndarray) -> tuple[list[_Limit], Score]:
    """The limits, and the log probability of success within them."""
    limits, kept = _axis_limits(theta, failed)
    odds = _learn_odds(theta[kept], failed[kept])
    if odds is not None and limits:
        # What is left has a pattern, so those limits may be mere corners of a slanted boundary.
        limits = [limit for limit in limits if _is_wall(limit, theta, odds.score)]
        kept = np.ones(len(theta), bool)
        for limit in limits:
            kept &= limit.score(theta) >= limit.last_success
        odds = _learn_odds(theta[kept], failed[kept])
    if odds is not None:
        values = odds.score(theta)
        edge = values[~failed].min()
        if (beyond := kept & (values < edge)).sum() >= 5:
            limits.append(_Limit(odds.score, values[beyond].max(), edge, learned=True))
            kept &= ~beyond
            odds = _learn_odds(theta[kept], failed[kept])
    if odds is None:
        rate = np.log(max(np.mean(~failed[kept]), 1e-300))
        return limits, lambda rows: np.full(len(rows), rate)
    return limits, lambda rows: np.log(odds.ceiling) + scipy.special.log_expit(odds.score(rows))


def _axis_limits(theta: np.ndarray, failed: np.ndarray) -> tuple[list[_Limit], np.ndarray]:
    """Limits on single coordinates with more failures beyond them than chance would put there."""
    limits: list[_Limit] = []
    kept = np.ones(len(theta), bool)
    if failed.all() or not failed.any():
        return limits, kept
    axes = np.vstack([np.eye(theta.shape[1]), -np.eye(theta.shape[1])])
    values = theta @ axes.T
    edges = values[~failed].min(axis=0)
    while True:
        beyond = (values < edges) & kept[:, None]
        best = beyond.sum(axis=0).argmax()
        count, failures, total = beyond[:, best].sum(), failed[kept].sum(), kept.sum()
        surprise = np.log((total - np.arange(count)) / (failures - np.arange(count))).sum()
        if surprise < _EVIDENCE + np.log(len(axes)):
            return limits, kept
        nearest = values[beyond[:, best], best].max()
        limits.append(_Limit(lambda rows, axis=axes[best]: rows @ axis, nearest, edges[best]))  # type: ignore[misc]
        kept &= ~beyond[:, best]


def _is_wall(limit: _Limit, theta: np.ndarray, score: Score) -> bool:
    """Whether the score, learned within the limit, is surprised by the failures beyond it."""
    beyond = theta[limit.score(theta) < limit.last_success]
    return bool(np.mean(score(beyond) > 0) > 0.25)


def _learn_odds(theta: np.ndarray, failed: np.ndarray) -> _Odds | None:
    """The logistic model that predicts held-out runs best; None if none beats a constant."""
    if min(failed.sum(), (~failed).sum()) < 4:
        return None
    rows = subset(len(theta), _MAX_ROWS)
    theta, success = theta[rows], ~failed[rows]
    folds = np.argsort(np.argsort(success, kind="stable")) % 3
    rate = np.clip(success.mean(), 1e-9, 1 - 1e-9)
    best_loss = -np.log(np.where(success, rate, 1 - rate)).sum() - _EVIDENCE
    best = None
    for features in _feature_maps(theta, success):
        design = features(theta)
        starts = np.zeros((3, design.shape[1]))
        previous = np.inf
        for penalty in (1.0, 1e-2, 1e-4):
            loss = 0.0
            for k in range(3):
                seen = folds != k
                starts[k], ceiling = _logistic(design[seen], success[seen], penalty, starts[k])
                held_out = _log_likelihood(design[~seen] @ starts[k], success[~seen], ceiling)
                loss -= np.maximum(held_out, -5).sum()
            if loss > previous - 0.5:
                break
            previous = loss
            if loss < best_loss:
                best, best_loss = (features, penalty, starts.mean(axis=0)), loss
        best_loss -= 2 * (best is not None)  # a richer model must do clearly better
    if best is None:
        return None
    chosen, penalty, start = best
    weights, ceiling = _logistic(chosen(theta), success, penalty, start)
    return _Odds(lambda rows: chosen(rows) @ weights, ceiling)


def _feature_maps(theta: np.ndarray, success: np.ndarray) -> list[Score]:
    """Linear, quadratic and local features, in that order."""
    centre, scale = theta.mean(axis=0), theta.std(axis=0) + 1e-300
    width = theta.shape[1]
    pairs = np.triu_indices(width) if width <= 12 else np.diag_indices(width)
    sides = (theta[success], theta[~success])
    anchors = (np.vstack([s[subset(len(s), _LANDMARKS // 2)] for s in sides]) - centre) / scale

    def linear(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(rows)), (rows - centre) / scale])

    def quadratic(rows: np.ndarray) -> np.ndarray:
        z = (rows - centre) / scale
        return np.column_stack([linear(rows), z[:, pairs[0]] * z[:, pairs[1]]])

    def local(rows: np.ndarray) -> np.ndarray:
        distances = scipy.spatial.distance.cdist((rows - centre) / scale, anchors)
        return np.column_stack([linear(rows), 3 * np.exp(-distances / width**0.5)])

    return [linear, quadratic, local]


def _log_likelihood(scores: np.ndarray, success: np.ndarray, ceiling: Any) -> np.ndarray:
    p = ceiling * scipy.special.expit(scores)
    return np.log(np.where(success, p, 1 - p) + 1e-300)


def _logistic(
    design: np.ndarray, y: np.ndarray, penalty: float, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Ridge logistic regression under a ceiling, by damped Fisher scoring.

    The ceiling takes up random failures, which would otherwise blur a sharp boundary.
    """

    def loss(weights: np.ndarray, ceiling: float) -> float:
        return penalty * weights @ weights / 2 - _log_likelihood(design @ weights, y, ceiling).sum()

    ceiling, current = _CEILINGS[-1], np.inf
    for iteration in range(25):
        scores = design @ weights
        if iteration > 1 or (not iteration and weights.any()):
            ceiling = _CEILINGS[_log_likelihood(scores, y, _CEILINGS[:, None]).sum(axis=1).argmax()]
        p = ceiling * scipy.special.expit(scores)
        share = scipy.special.expit(-scores) / (1 - p)
        curvature = design.T * (p * (1 - p) * share**2) @ design + penalty * np.eye(len(weights))
        step = np.linalg.solve(curvature, design.T @ ((y - p) * share) - penalty * weights)
        before = loss(weights, ceiling)
        while (trial := loss(weights + step, ceiling)) > before + 1e-9:
            step /= 2
        weights, gain, current = weights + step, current - trial, trial
        if gain < 1e-2:
            break
    return weights, ceiling
