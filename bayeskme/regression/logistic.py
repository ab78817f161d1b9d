"""Penalised logistic regression, as a sequence of ridge regressions."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.regression.ridge import FeatureRidge, Ridge


class LogisticFit(NamedTuple):
    """The coefficients, and the last step's ridge, whose `inverse` is their covariance."""

    coefficients: np.ndarray
    ridge: FeatureRidge


def log_likelihood(
    scores: np.ndarray, labels: np.ndarray, ceiling: np.ndarray | float = 1.0
) -> np.ndarray:
    """Of each yes-or-no label, when yes has probability ceiling · expit(score)."""
    with np.errstate(divide="ignore"):
        no = np.logaddexp(0, scores + np.log1p(-ceiling))
    return np.where(labels, scores + np.log(ceiling), no) - np.logaddexp(0, scores)


def fit_logistic(
    features: np.ndarray,
    labels: np.ndarray,
    penalty: np.ndarray | float,
    *,
    weights: np.ndarray | float = 1.0,
    offset: np.ndarray | float = 0.0,
    ceiling: float = 1.0,
    start: np.ndarray | None = None,
    steps: int = 25,
    tolerance: float = 1e-4,
) -> LogisticFit:
    """Maximise Σ weights · `log_likelihood` - Σ penalty · β² / 2, by damped Fisher scoring.

    Scores are offset + features @ β. A `ceiling` below 1 takes up labels that are no at random.
    It stops after `steps`, or when a step promises less than `tolerance` / 2 nats.
    """

    def loss(slopes: np.ndarray) -> float:
        fits = weights * log_likelihood(offset + features @ slopes, labels, ceiling)
        return (penalty * slopes) @ slopes / 2 - fits.sum()

    slopes = np.zeros(features.shape[1]) if start is None else start
    current = loss(slopes)
    for _ in range(steps):
        scores = offset + features @ slopes
        chance, rest = ceiling * scipy.special.expit(scores), scipy.special.expit(-scores)
        # d logit(chance) / d score, which is 1 without a ceiling.
        link = 1.0 if ceiling == 1 else rest / (1 - chance)
        ridge = Ridge.from_features(features, penalty, weights=weights * chance * rest * link)
        gradient = features.T @ (weights * link * (labels - chance)) - penalty * slopes
        step = ridge.inverse.solve(gradient)
        if gradient @ step < tolerance:
            break
        while (trial := loss(slopes + step)) > current:
            step = step / 2
        slopes, current = slopes + step, trial
    return LogisticFit(slopes, ridge)
