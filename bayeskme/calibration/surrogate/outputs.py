"""What each output is like: its best scale, a small count, or no news of the parameters."""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.calibration.surrogate.regression import Regressor
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import squash, standardize, z_scores
from bayeskme.regression.features import Monomials

_CHANCE = 0.01  # of keeping any useless output
_INTERACTING, _PAIRED_CELLS = 12, 2_500_000  # limits on the tests' memory
_MAX_COUNT = 12  # typical counts above this are close enough to Gaussian


def warps(x: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rescalings of the runs and the observation, stacked, and their log Jacobians.

    They are the identity, root, logarithm and arcsinh. One that does not apply has Jacobian -inf.
    """
    rows = np.concatenate([x, observed])
    table = standardize(rows)
    whole = (rows == np.round(rows)).all(axis=0)
    usable = (rows >= 0).all(axis=0)
    smallest = np.where(rows > 0, rows, np.inf).min(axis=0)
    offset = np.where(whole, 0.375, np.where((rows == 0).any(axis=0), smallest / 2, 0))
    positive = np.where(usable, rows + offset, 1.0)
    reach = 3 * table.scale + 1e-300
    squashed = squash((rows - observed[0]) / reach, 1.0)
    values = np.stack([rows, np.sqrt(positive), np.log(positive), squashed])
    barred = np.where(usable, 0, -np.inf)
    slopes = [
        0 * rows,
        barred - np.log(2 * values[1]),
        barred - values[2],
        -np.log(reach * np.cosh(squashed)),
    ]
    return values, np.stack(slopes)


def choose_warps(regressor: Regressor, values: np.ndarray, log_slopes: np.ndarray) -> np.ndarray:
    """For each output, the warp under which a fit with constant noise is most likely."""
    _, n, width = values.shape
    targets = values.swapaxes(0, 1).reshape(n, -1)
    errors = ((targets - regressor.process.fit(targets).held_out) ** 2).mean(axis=0)
    scores = log_slopes.mean(axis=1) - np.log(errors.reshape(-1, width) + 1e-300) / 2
    # Arcsinh flatters any varying noise, which the scale model handles better; it is for outliers.
    return (scores - np.array([0, 4 / n, 4 / n, 0.5])[:, None]).argmax(axis=0)


class Counts(NamedTuple):
    """Small counts, as negative binomials whose mean follows from E √(count + 3/8)."""

    sizes: np.ndarray  # each output's dispersion; large is Poisson
    floor: float  # no mean is resolved below this

    def log_prob(self, counts: np.ndarray, roots: np.ndarray) -> np.ndarray:
        means = (
            np.column_stack(
                [_mean_from_root(r, s) for r, s in zip(roots.T, self.sizes, strict=True)]
            )
            + self.floor
        )
        size, gammaln = self.sizes, scipy.special.gammaln
        constant = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
        return constant - size * np.log1p(means / size) - counts * np.log1p(size / means)

    @staticmethod
    def fit(counts: np.ndarray, roots: np.ndarray) -> "Counts":
        options = [Counts(np.full(counts.shape[1], size), 2 / len(counts)) for size in _SIZES]
        best = np.argmax([option.log_prob(counts, roots).sum(axis=0) for option in options], axis=0)
        return options[0]._replace(sizes=np.array(_SIZES)[best])


_SIZES = (1e4, 30.0, 8.0, 3.0, 1.0)
_MEANS = np.concatenate([[0], np.geomspace(1e-3, 100, 80)])


def _mean_from_root(roots: np.ndarray, size: float) -> np.ndarray:
    table = _expected_roots(size)
    return np.interp(roots, table, _MEANS) * np.maximum(roots / table[-1], 1) ** 2


@cache
def _expected_roots(size: float) -> np.ndarray:
    counts = np.arange(1500)
    ratios = (counts[:-1] + size) / counts[1:] * (_MEANS / (_MEANS + size))[:, None]
    masses = np.column_stack([np.ones(len(_MEANS)), ratios]).cumprod(axis=1)
    return masses @ np.sqrt(counts + 0.375) / masses.sum(axis=1)


def small_counts(x: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Which outputs are whole numbers, at least 0, and small where they were observed."""
    rows = np.concatenate([x, observed])
    whole = ((rows == np.round(rows)) & (rows >= 0)).all(axis=0)
    return whole & (observed[0] <= _MAX_COUNT) & (np.median(x, axis=0) <= 2 * _MAX_COUNT)


def distinct_columns(outputs: np.ndarray) -> np.ndarray:
    """The columns that vary and repeat no earlier one, whose evidence would count twice."""
    first = np.sort(np.unique(outputs, axis=1, return_index=True)[1]) if outputs.size else ()
    return np.array([j for j in first if np.ptp(outputs[:, j]) > 0], int)


def informative_columns(theta: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Which outputs depend on the parameters, or could cancel the noise of one that does.

    The tests are correlations of ranks and their squares, so heavy tails cannot sway them. If most
    outputs pass, or none, all are kept: little would be saved, and a weak one might be lost.
    """
    n, width = outputs.shape
    theta, x = (z_scores(scipy.stats.rankdata(a, axis=0)).values for a in (theta, outputs))

    def related(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        scores = np.abs(z_scores(left).values.T @ z_scores(right).values) / np.sqrt(len(left))
        return scores.max(axis=0, initial=0) > -scipy.special.ndtri(_CHANCE / max(scores.size, 1))

    terms = Monomials(lambda t: np.c_[np.ones(n), t], 2, theta.shape[1] <= _INTERACTING)(theta)
    terms = np.c_[theta, terms]
    kept = np.logical_or(*related(terms, np.c_[x, x**2]).reshape(2, -1))
    first, second = np.triu_indices(width, 1)
    rows = subset(n, _PAIRED_CELLS // max(len(first), 1))
    if 0 < kept.sum() <= width / 2:
        kept |= related(x[:, kept], x)
        moving = related(theta[rows], x[rows][:, first] * x[rows][:, second])
        kept[first[moving]] = kept[second[moving]] = True
    return kept if 0 < kept.sum() <= width / 2 else np.ones(width, bool)
