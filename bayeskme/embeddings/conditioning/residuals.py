"""Conditional quantiles and draws: a location-scale model whose residuals are reweighted by x."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bayeskme.embeddings import signed
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics.inputs import Schema
from bayeskme.regression.features import principal_features
from bayeskme.regression.location_scale import LocationScale, fit_log_variance, smoother_fit
from bayeskme.regression.smoother import Smoother

_BLOCK_ENTRIES = 2**24
_FEW_VALUES = 30  # a column with no more is a set of levels, which a shift or a scale would leave
_DETAIL = 0.7  # of the median lengthscale, so that the features see more than a residual's size


class ResidualModel:
    """Y given x. Residuals vary with x far less than Y does, so they can be pooled more widely.

    `tune` fits one smoother to their kernel features, which gives both the scale and the weights.
    Columns with few distinct values are reweighted as they are.
    """

    def __init__(self, mean: Smoother, y: np.ndarray, schema: Schema, tune: Callable) -> None:
        distinct = np.array([len(np.unique(column)) for column in y.T])
        self.continuous = (distinct > min(_FEW_VALUES, 0.8 * len(y))) & ~schema.categorical
        self.y, location = y, smoother_fit(mean, y)
        raw = y - location.held_out * self.continuous
        kernel = choose_kernel(None, [raw], schema, scale=_DETAIL)
        self.smoother = tune(principal_features(kernel, raw))
        scale = partial(fit_log_variance, partial(smoother_fit, self.smoother))
        self.model = LocationScale.fit(y, location, lambda squares: scale(squares + 1e-300))
        self.residuals = np.where(self.continuous, self.model.residuals, y)

    def quantiles(self, z: np.ndarray, means: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Each column's quantiles about its `means` at z; shape `(len(levels), *means.shape)`."""
        return self._values(z, means, partial(self._residual_quantiles, levels[:, None]))

    def draws(
        self, z: np.ndarray, means: np.ndarray, size: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws of all columns together; shape `(size, *means.shape)`."""

        def pick(weights: np.ndarray) -> np.ndarray:
            uniforms = rng.random((size, len(weights)))
            if self.y.shape[1] == 1:
                return self._residual_quantiles(uniforms, weights)
            return signed.draws(self.residuals, weights, uniforms)

        return self._values(z, means, pick)

    def _residual_quantiles(self, levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        wider = _predictive_levels(levels, weights)
        columns = zip(self.residuals.T, self.continuous, strict=True)
        found = [signed.quantiles(e[:, None], weights, wider if c else levels) for e, c in columns]
        return np.concatenate(found, axis=2)

    def _values(self, z: np.ndarray, means: np.ndarray, pick: Callable) -> np.ndarray:
        """`means` + scale · `pick(weights)` at z, within the range Y was seen in."""
        blocks = np.array_split(z, min(len(z), -(-len(z) * len(self.y) // _BLOCK_ENTRIES)))
        weights = (self.smoother.weights(self.smoother.sections(block)) for block in blocks)
        picked = np.concatenate([pick(w) for w in weights], axis=1)
        values = np.where(self.continuous, means + self.model.at(z)[1] * picked, picked)
        whole = (self.y == self.y.round()).all(axis=0)
        return np.where(whole, values.round(), values).clip(self.y.min(axis=0), self.y.max(axis=0))


def _predictive_levels(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The levels at which to read each row of weights, for a new value to fall below at `levels`.

    A new value falls below the k-th of n with probability k / (n + 1), so plain quantiles lie too
    far in. Here n is the weights' effective size, which is small where the noise varies with x.
    """
    share = np.minimum((weights**2).sum(axis=1), 1)  # of one effective row
    # Past the outermost of those rows lie only residuals from elsewhere.
    low, high = np.minimum(levels, share / 2), np.maximum(levels, 1 - share / 2)
    return np.clip(levels + (levels - 0.5) * share, low, high)
