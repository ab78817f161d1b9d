"""Where in parameter space do runs fail?

Failures are explained by the simplest of three accounts that fits: they are random, they lie
beyond limits on single parameters, or they follow a smooth score that is learned from the runs.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.kernels.radial import Laplace
from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import z_scores
from bayeskme.regression.features import Concatenation, Monomials, Nystrom, Trend, intercept
from bayeskme.regression.logistic import fit_logistic, log_likelihood
from bayeskme.regression.select import Range, select

Score = Callable[[np.ndarray], np.ndarray]
_EVIDENCE = 7.0  # nats by which an account must beat chance: odds of about 1,000 to 1
_RICHER = 2.0  # nats by which richer features must beat simpler ones, lest noise choose them
_WORST = 5.0  # nats that one held-out run may cost, since a sharp boundary always misplaces a few
_PENALTIES = (1.0, 1e-2, 1e-4)  # from a gentle slope to a nearly sharp boundary
_CEILINGS = Range(0.1, 1 - 1e-9, size=10, rounds=2)
_WALL = 0.25  # the share of runs beyond a limit that must look viable for it to count
_FOLDS = 3
_MAX_ROWS, _LANDMARKS, _MAX_INTERACTING = 2000, 80, 12  # these bound the cost of a fit
_NEIGHBOURS = 16  # successes that mark the edge near a point


class _Logistic(NamedTuple):
    """Runs succeed with probability `ceiling * expit(score(rows))`."""

    features: Score
    weights: np.ndarray
    ceiling: float = _CEILINGS.high

    def score(self, rows: np.ndarray) -> np.ndarray:
        return self.features(rows) @ self.weights

    def refit(self, design: np.ndarray, success: np.ndarray, penalty: float) -> "_Logistic":
        """Fit the weights and the ceiling in turn, starting from these.

        The ceiling takes up random failures, which would otherwise blur a sharp boundary.
        """
        _, weights, ceiling = self
        for _attempt in range(_CEILINGS.size):
            weights = fit_logistic(
                design, success, penalty, ceiling=ceiling, start=weights, tolerance=0.1
            ).coefficients
            last, ceiling = ceiling, _best_ceiling(design @ weights, success)
            if ceiling == last:
                break
        return _Logistic(self.features, weights, ceiling)


def _best_ceiling(scores: np.ndarray, success: np.ndarray) -> float:
    # The log likelihood is concave in the ceiling, so a rising slope at 1 settles it.
    if np.logaddexp.reduce(scores[~success]) < np.log(success.sum()):
        return _CEILINGS.high
    return select(lambda c: -log_likelihood(scores, success, c[:, None]).sum(axis=1), _CEILINGS)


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
    limits, model, rate = _explain(theta, failed)

    def log_prob(rows: np.ndarray) -> np.ndarray:
        values = np.full(len(rows), np.log(model.ceiling if model else max(rate, 1e-300)))
        if model:
            values += scipy.special.log_expit(model.score(rows))
        for score, first_failure, last_success, _ in limits:
            values[score(rows) < (first_failure + last_success) / 2] = -np.inf
        return values

    return log_prob


def known_to_run(theta: np.ndarray, failed: np.ndarray) -> Score:
    """A function that tells which rows lie no further out than runs that succeeded."""
    limits = _explain(theta, failed)[0]
    tests: list[Score] = [partial(_within, limits)]
    tests += [_local_edge(limit, theta, failed) for limit in limits if limit.learned]
    return lambda rows: np.all([test(rows) for test in tests], axis=0)


def _within(limits: list[_Limit], rows: np.ndarray) -> np.ndarray:
    inside = [limit.score(rows) >= limit.last_success for limit in limits]
    return np.all([np.ones(len(rows), bool), *inside], axis=0)


def _local_edge(limit: _Limit, theta: np.ndarray, failed: np.ndarray) -> Score:
    """A test that, beside failures, two of the nearest successes lie further out than a row.

    A learned score has the boundary's shape only roughly, so its edge is set place by place.
    """
    table, scores = z_scores(theta), limit.score(theta)
    successes, walls = (
        scipy.spatial.KDTree(table.values[rows]) for rows in (~failed, failed & (scores < 0))
    )

    def test(rows: np.ndarray) -> np.ndarray:
        gaps, nearest = successes.query(
            scaled := table.transform(rows), min(_NEIGHBOURS, successes.n)
        )
        further_out = scores[~failed][nearest] <= limit.score(rows)[:, None]
        return (further_out.sum(axis=1) >= 2) | (walls.query(scaled)[0] > gaps[:, -1])

    return test


def _explain(theta: np.ndarray, failed: np.ndarray) -> tuple[list[_Limit], _Logistic | None, float]:
    """The limits; and within them the model of success, if it has a pattern, and its rate."""

    def learn() -> tuple[_Logistic | None, np.ndarray]:
        kept = _within(limits, theta)
        return _learn(theta[kept], ~failed[kept]), kept

    limits = _axis_limits(theta, failed)
    model, kept = learn()
    if model and limits:
        # What is left has a pattern, so those limits may be mere corners of a slanted boundary.
        # A true wall is one beyond which the model expects a good share of runs to succeed.
        hopeful, before = model.score(theta) > 0, len(limits)
        limits = [limit for limit in limits if hopeful[~_within([limit], theta)].mean() > _WALL]
        model, kept = learn() if len(limits) < before else (model, kept)
    if model:
        values = model.score(theta)
        edge = values[~failed].min()
        if (beyond := kept & (values < edge)).any():
            limits.append(_Limit(model.score, values[beyond].max(), edge, learned=True))
            model, kept = learn()
    return limits, model, np.mean(~failed[kept])


def _axis_limits(theta: np.ndarray, failed: np.ndarray) -> list[_Limit]:
    """Limits on single coordinates with more failures beyond them than chance would put there."""
    limits: list[_Limit] = []
    kept = np.ones(len(theta), bool)
    if failed.all() or not failed.any():
        return limits
    axes = np.vstack([np.eye(theta.shape[1]), -np.eye(theta.shape[1])])
    values = theta @ axes.T
    edges = values[~failed].min(axis=0)
    while True:
        beyond = (values < edges) & kept[:, None]
        best = beyond.sum(axis=0).argmax()
        count, failures, total = beyond[:, best].sum(), failed[kept].sum(), kept.sum()
        # Minus the log chance that so many runs, picked at random, would all be failures.
        surprise = np.log((total - np.arange(count)) / (failures - np.arange(count))).sum()
        if surprise < _EVIDENCE + np.log(len(axes)):
            return limits
        nearest = values[beyond[:, best], best].max()
        limits.append(_Limit(partial(np.dot, b=axes[best]), nearest, edges[best]))
        kept &= ~beyond[:, best]


def _learn(theta: np.ndarray, success: np.ndarray) -> _Logistic | None:
    """The logistic model that predicts held-out runs best; None if none beats a constant."""
    if min(success.sum(), (~success).sum()) <= _FOLDS:
        return None
    rows = subset(len(theta), _MAX_ROWS)
    theta, success = theta[rows], success[rows]
    folds = [*splits(deal_folds(len(theta), _FOLDS, strata=success))]
    constant = len(theta) * scipy.special.entr([success.mean(), 1 - success.mean()]).sum()
    best, best_loss = None, constant - _EVIDENCE
    for features in _feature_maps(theta, success):
        design, previous = features(theta), np.inf
        fits = [_Logistic(features, np.zeros(design.shape[1]))] * _FOLDS
        for penalty in _PENALTIES:
            loss = 0.0
            for k, (seen, held) in enumerate(folds):
                _, weights, ceiling = fits[k] = fits[k].refit(design[seen], success[seen], penalty)
                held_out = log_likelihood(design[held] @ weights, success[held], ceiling)
                loss += np.minimum(-held_out, _WORST).sum()
            if loss > previous:
                break
            previous = loss
            if loss < best_loss:
                best, best_loss = partial(fits[0].refit, design, success, penalty), loss
        best_loss -= _RICHER * (best is not None)
        if best_loss <= 0:  # no loss is negative
            break
    return best() if best else None


def _feature_maps(theta: np.ndarray, success: np.ndarray) -> list[Score]:
    """Linear, quadratic and local features, in that order."""
    trend, width = Trend.of(theta), theta.shape[1]
    sides = (theta[success], theta[~success])
    landmarks = trend(np.vstack([side[subset(len(side), _LANDMARKS // 2)] for side in sides]))
    local = Nystrom.at(Laplace(width**0.5), landmarks)
    extras: tuple[list, ...] = (
        [],
        [Monomials(trend, interactions=width <= _MAX_INTERACTING)],
        [lambda t: local(trend(t))],
    )
    return [Concatenation([intercept, trend, *extra]) for extra in extras]
