"""How the size of a regression's residuals varies with its inputs and its fitted value."""

from functools import partial

import equinox as eqx
import numpy as np

from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, namespace, safe_divide
from bayeskme.numerics.robust import Standardized, squash, standardize, z_scores
from bayeskme.regression.path import RidgePath
from bayeskme.regression.select import Range, select
from bayeskme.regression.smoother import Smoother

_ROWS = 4096  # that fit the few slopes
_MOST_LEVELS = 32  # of a categorical column that gets a slope for each
_CURVATURE = 0.3  # the prior size of a square's slope, relative to its column's
_SCORING_STEPS = 4
_LARGEST_PULL = 10.0  # squared standard deviations; one outlier must not raise a whole region
_PENALTIES = Range(0.1, 1e5, size=20, rounds=1)


class _Terms(eqx.Module):
    """Each numeric column and the fitted value's rank, their squares, and categories."""

    table: Standardized
    fitted: Array  # sorted
    schema: Schema = eqx.field(static=True)

    def __call__(self, x: Array, fitted: Array) -> Array:
        xp, seen = namespace(self, x, fitted), self.table.values
        inside = xp.clip(self.table.transform(x), seen.min(axis=0)[None], seen.max(axis=0)[None])
        # Uniform ranks have variance 1 between ±√3.
        ranks = xp.interp(fitted, self.fitted, 3**0.5 * np.linspace(-1, 1, len(self.fitted)))
        numeric = xp.column_stack([squash(inside[:, ~self.schema.categorical], 1.0) / 1.2, ranks])
        indicators = [
            1.0 * (column[:, None] == np.arange(len(levels))[None])
            for column, levels in zip(x.T, self.schema.levels, strict=True)
            if levels is not None and len(levels) <= _MOST_LEVELS
        ]
        return xp.hstack([numeric, _CURVATURE * numeric**2, *indicators])


class NoiseLevel(eqx.Module):
    """The variance of residuals relative to its average, by a penalised Gamma regression.

    It has a few slopes and no lengthscale, so it costs little and cannot chase single rows.
    """

    terms: _Terms
    slopes: Array
    intercept: Array
    floor: Array

    @staticmethod
    def fit(x: Array, schema: Schema, fitted: Array, squares: Array) -> "NoiseLevel":
        """From each row's held-out fitted value and squared residual."""
        squares = safe_divide(squares, squares.mean())
        floor = _floor(squares)
        if len(x) > _ROWS:
            rows = standardize(np.column_stack([x, fitted])).representatives(_ROWS)
            x, fitted, squares = x[rows], fitted[rows], squares[rows]
        terms = _Terms(standardize(x), np.sort(fitted), schema)
        design = terms(x, fitted)
        design = design - design.mean(axis=0, keepdims=True)
        slopes = _gamma_slopes(design, squares + 1e-12)
        total = np.exp(terms(x, fitted) @ slopes).mean()
        return NoiseLevel(terms, slopes, -np.log(total), floor)

    def __call__(self, x: Array, fitted: Array) -> Array:
        logs = self.intercept + self.terms(x, fitted) @ self.slopes
        return self.floor + (1 - self.floor) * namespace(logs).exp(logs)


class SmoothedLevel(eqx.Module):
    """The same level by the regression's own smoother. It tunes nothing, so it traces."""

    smoother: Smoother
    squares: Array

    def __call__(self, x: Array, fitted: Array) -> Array:
        squares = safe_divide(self.squares, self.smoother.shares @ self.squares)
        floor, level = _floor(squares), self.smoother.predict(squares, x)
        return floor + (1 - floor) * namespace(level).maximum(level, 0)


def _floor(squares: Array) -> Array:
    """One over the effective number of rows behind the mean of these squares, which is 1.

    One more row like the largest could turn up anywhere, so a region where rare events happen to
    be missing is not that quiet.
    """
    return namespace(squares).clip((squares**2).mean() / len(squares), 1e-12, 1)


def _gamma_slopes(design: Array, squares: Array) -> Array:
    """Fisher scoring for the log of their mean, with each step's penalty chosen by the evidence."""
    path = RidgePath.from_features(design, trend=np.ones((len(design), 1)))
    slopes = np.zeros(design.shape[1])

    def loss(targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        return -path.log_evidence(targets, penalties)[:, 0]

    for _ in range(_SCORING_STEPS):
        logs = design @ slopes
        ratios = squares * np.exp(-logs)
        working = (logs + np.minimum(ratios / ratios.mean(), _LARGEST_PULL))[:, None]
        working = z_scores(working)
        penalty = select(partial(loss, working.values), _PENALTIES)
        slopes = path.coefficients(working.values, penalty)[0][:, 0] * working.scale[0]
    return slopes
