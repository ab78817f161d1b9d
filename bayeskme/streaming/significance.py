"""Tests on sketches. Their null distributions are the large-sample ones: sums of chi-squares."""

import numpy as np

from bayeskme.discrepancy.result import TestResult, conclude
from bayeskme.interop.distributions import covariance_root
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator
from bayeskme.streaming.summary import Summary

MIN_ROWS = 200
_RIDGES = 4  # degrees of whitening that are fused
_SUPPORT = 30  # rows that a direction needs before its mean is nearly normal
_PAIRED_DIRECTIONS = 48  # of each side; their pairs number the square of this
_SMALL_TERM = 0.03  # of the root sum of squares: under 0.1% of the null's variance


def two_sample(first: Summary, second: Summary, num_draws: int, key: Key) -> TestResult:
    """The gap between the feature means, against its covariance."""
    second, features = first.aligned(second), first.feature_map()
    for summary in (first, second):
        summary.require_rows(MIN_ROWS, "a test (`two_sample_test` is exact for fewer)")
    a, b = first.moments, second.moments
    variances, directions = _spectrum((a.scatter + b.scatter) / (a.size + b.size - 2), features)
    # The smaller sample may have missed a rare region, which the pooled covariance knows of. Or
    # its own rows may be the points, and stand out in a way that only its own covariance shows.
    own = (a.scatter * b.size / a.size + b.scatter * a.size / b.size) / (a.size + b.size)
    variances = np.maximum(variances, ((own @ directions) * directions).sum(axis=0))
    worths = np.array([first.worth, second.worth])
    gaps = directions.T @ (a.mean - b.mean) / np.sqrt((1 / worths).sum())
    weights = 1 / (variances + _ridges(first, variances, worths.min())[:, None])
    statistics = _with_null_draws(gaps**2, variances, weights, num_draws, key)
    return _conclude(statistics, first, "the samples have the same distribution", "MMD²")


def independence(summary: Summary, num_draws: int, key: Key) -> TestResult:
    """The cross-covariance of two kernels' features, against the product of their covariances."""
    summary.require_rows(MIN_ROWS, "a test (`independence_test` is exact for fewer)")
    size, middle = summary.worth, summary.gram(0).shape[0]
    covariance = summary.moments.scatter / (summary.moments.size - 1)
    x, y = slice(middle), slice(middle, None)
    a, left = _spectrum(covariance[x, x], summary.feature_map(0), _PAIRED_DIRECTIONS)
    b, right = _spectrum(covariance[y, y], summary.feature_map(1), _PAIRED_DIRECTIONS)
    cross = left.T @ covariance[x, y] @ right
    # A pair of directions needs the rows that both touch.
    first, second = (
        1 / (variances + _ridges(summary, variances, size**0.5 * _SUPPORT**0.5, i)[:, None])
        for i, variances in enumerate((a, b))
    )
    weights = (first[:, :, None] * second[:, None]).reshape(_RIDGES, -1)
    squares, variances = (size - 1) * cross.ravel() ** 2, np.outer(a, b).ravel()
    statistics = _with_null_draws(squares, variances, weights, num_draws, key)
    return _conclude(statistics, summary, "x and y are independent", "HSIC")


def _spectrum(
    covariance: np.ndarray, features: np.ndarray, rank: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The features' principal variances, largest first, and the maps to their directions."""
    values, vectors = np.linalg.eigh(features.T @ covariance @ features)
    return np.maximum(values[::-1][:rank], 0), features @ vectors[:, ::-1][:, :rank]


def _ridges(summary: Summary, variances: np.ndarray, rows: float, index: int = 0) -> np.ndarray:
    """From one that leaves the plain statistic, down to the least that so many rows can bear."""
    scale = summary.gram(index).diagonal().mean()
    lowest = _SUPPORT * scale / rows + 1e-300
    return np.geomspace(max(variances.max(initial=0), lowest), lowest, _RIDGES)


def _with_null_draws(
    squares: np.ndarray, variances: np.ndarray, weights: np.ndarray, num_draws: int, key: Key
) -> np.ndarray:
    """`weights @ squares`, then draws of it for squares of independent N(0, variances)."""
    terms = weights * variances
    # Many small terms add up to a normal, so only those that are large somewhere are drawn.
    large = (terms > _SMALL_TERM * np.linalg.norm(terms, axis=1, keepdims=True)).any(axis=0)
    rng, count = generator(key), checks.count(num_draws, "num_draws")
    small = terms[:, ~large]
    rest = covariance_root(2 * small @ small.T) @ rng.standard_normal((len(terms), count))
    null = terms[:, large] @ rng.standard_normal((large.sum(), count)) ** 2
    return np.column_stack([weights @ squares, null + rest + small.sum(axis=1, keepdims=True)])


def _conclude(statistics: np.ndarray, summary: Summary, hypothesis: str, name: str) -> TestResult:
    return conclude(
        statistics,
        np.full(_RIDGES, 1e-9),
        hypothesis=hypothesis,
        method=f"regularised {name}, projected on {len(summary.points)} points",
        resampling="draws from the large-sample null distribution",
        exhaustive=False,
        kernels=[" with ".join(map(repr, summary.kernels))] * _RIDGES,
    )
