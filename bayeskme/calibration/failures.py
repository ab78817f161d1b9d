"""Where in parameter space do runs fail?

Failures are explained by the simplest of three accounts that fits: they are random, they lie
beyond limits on single parameters, or they follow a smooth score that is learned from the runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.numerics.randomness import subset

Score = Callable[[np.ndarray], np.ndarray]
_EVIDENCE = 7.0  # nats by which an account must beat chance
_MAX_ROWS = 2000
_LANDMARKS = 80


class _Limit(NamedTuple):
    """Every run with a score below `last_success` failed, the nearest at `first_failure`."""

    score: Score
    first_failure: float
    last_success: float


def success_log_prob(theta: np.ndarray, failed: np.ndarray) -> Score:
    """A function from rows of coordinates to log P(a run succeeds); -inf where runs always fail.

    A boundary is put halfway between the runs on its two sides, so that new runs can narrow it.
    """
    limits, inside = _explain(theta, failed)

    def log_prob(rows: np.ndarray) -> np.ndarray:
        values = inside(rows)
        for score, first_failure, last_success in limits:
            values[score(rows) < (first_failure + last_success) / 2] = -np.inf
        return values

    return log_prob


def known_to_run(theta: np.ndarray, failed: np.ndarray) -> Score:
    """A function that tells which rows lie no further out than a run that succeeded."""
    limits = _explain(theta, failed)[0]
    return lambda rows: np.all(
        [np.ones(len(rows), bool), *(limit.score(rows) >= limit.last_success for limit in limits)],
        axis=0,
    )


def _explain(theta: np.ndarray, failed: np.ndarray) -> tuple[list[_Limit], Score]:
    """The limits, and the log probability of success within them."""
    limits, kept = _axis_limits(theta, failed)
    score = _learn_score(theta[kept], failed[kept])
    if score is not None and limits:
        # What is left has a pattern, so those limits may be mere corners of a slanted boundary.
        limits = [limit for limit in limits if _is_wall(limit, theta, score)]
        kept = np.ones(len(theta), bool)
        for limit in limits:
            kept &= limit.score(theta) >= limit.last_success
        score = _learn_score(theta[kept], failed[kept])
    if score is not None:
        values = score(theta)
        edge = values[~failed].min()
        if (beyond := kept & (values < edge)).sum() >= 5:
            limits.append(_Limit(score, values[beyond].max(), edge))
            kept &= ~beyond
            score = _learn_score(theta[kept], failed[kept])
    if score is None:
        rate = np.log(max(np.mean(~failed[kept]), 1e-300))
        return limits, lambda rows: np.full(len(rows), rate)
    return limits, lambda rows: scipy.special.log_expit(score(rows))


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


def _learn_score(theta: np.ndarray, failed: np.ndarray) -> Score | None:
    """The log odds of success under the best logistic model; None if none beats a constant."""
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
                starts[k] = _logistic(design[folds != k], success[folds != k], penalty, starts[k])
                margins = (design @ starts[k] * (2 * success - 1))[folds == k]
                loss -= np.maximum(scipy.special.log_expit(margins), -5).sum()
            if loss > previous - 0.5:
                break
            previous = loss
            if loss < best_loss:
                best, best_loss = (features, penalty, starts.mean(axis=0)), loss
        best_loss -= 2 * (best is not None)  # a richer model must do clearly better
    if best is None:
        return None
    chosen, penalty, start = best
    weights = _logistic(chosen(theta), success, penalty, start)
    return lambda rows: chosen(rows) @ weights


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


def _logistic(design: np.ndarray, y: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
    """Ridge logistic regression by damped Newton steps."""

    def loss(weights: np.ndarray) -> float:
        fit = scipy.special.log_expit(design @ weights * (2 * y - 1)).sum()
        return penalty * weights @ weights / 2 - fit

    weights, current = start, loss(start)
    for _ in range(25):
        p = scipy.special.expit(design @ weights)
        hessian = design.T * (p * (1 - p)) @ design + penalty * np.eye(len(weights))
        step = np.linalg.solve(hessian, design.T @ (y - p) - penalty * weights)
        while (trial := loss(weights + step)) > current + 1e-9:
            step /= 2
        weights, gain, current = weights + step, current - trial, trial
        if gain < 1e-2:
            break
    return weights
