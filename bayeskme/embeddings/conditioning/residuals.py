"""Conditional quantiles and draws, as a conditional mean plus reweighted residuals."""

from collections.abc import Callable

import numpy as np

from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics.inputs import Schema
from bayeskme.regression.features import principal_features
from bayeskme.regression.smoother import Smoother

_BLOCK_ENTRIES = 2**24
_FEW_VALUES = 30


class ResidualModel:
    """Y given x. Residuals vary with x far less than Y does, so they can be pooled more widely.

    Columns with few distinct values are reweighted as they are. `tune` fits a smoother to features.
    """

    def __init__(
        self, mean: Smoother, y: np.ndarray, schema: Schema, tune: Callable[[np.ndarray], Smoother]
    ) -> None:
        distinct = np.array([len(np.unique(column)) for column in y.T])
        self.y = y
        self.continuous = (distinct > min(_FEW_VALUES, 0.8 * len(y))) & ~schema.categorical
        self.residuals = np.where(self.continuous, mean.residuals(y), y)
        kernel = choose_kernel(None, [self.residuals], schema, scale=0.7)
        self.smoother = tune(principal_features(kernel, self.residuals))

    def values(
        self, z: np.ndarray, means: np.ndarray, pick: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The `means` at z plus `pick(residuals, weights)`, within the range that Y was seen in."""
        blocks = np.array_split(z, min(len(z), -(-len(z) * len(self.y) // _BLOCK_ENTRIES)))
        weights = (self.smoother.weights(self.smoother.sections(block)) for block in blocks)
        picked = np.concatenate([pick(self.residuals, w) for w in weights], axis=1)
        values = picked + means * self.continuous
        whole = (self.y == self.y.round()).all(axis=0)
        return np.where(whole, values.round(), values).clip(self.y.min(axis=0), self.y.max(axis=0))
