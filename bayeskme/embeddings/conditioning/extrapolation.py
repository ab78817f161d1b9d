"""Telling which queries the training inputs say nothing about."""

import warnings

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, is_traced, namespace


class ExtrapolationWarning(UserWarning):
    """An answer rests on no nearby data."""


class Conditioned(Embedding):
    """An `Embedding` for each query. `extrapolated` marks the queries far from all the data."""

    extrapolated: Array

    def __repr__(self) -> str:
        far = 0 if is_traced(self.extrapolated) else np.sum(self.extrapolated)
        return super().__repr__() + f"\n  NOT RELIABLE: {far} lie(s) outside the data" * bool(far)


class Extent:
    """The range of some rows along each column, and along their principal axes."""

    def __init__(self, x: Array, schema: Schema) -> None:
        columns = x.T.copy()
        self.low, self.high = columns.min(axis=1), columns.max(axis=1)
        self.span = self.high - self.low
        # Few rows understate the range.
        self.margin = self.span * (0.5 + 5 / len(x)) * ~schema.categorical
        self.checked = (self.span > 0) | schema.categorical
        self.axes = None
        if not is_traced(x) and 1 < schema.width <= len(x) / 10:
            scale = ~schema.categorical / np.where(self.span > 0, self.span, np.inf)
            self.centre = columns.mean(axis=1)
            scaled = (columns - self.centre[:, None]) * scale[:, None]
            vectors = np.linalg.eigh(scaled @ scaled.T)[1]
            self.axes = scale[:, None] * vectors
            self.reach = 3 * abs(vectors.T @ scaled).max(axis=1) + 0.01

    def excludes(self, z: Array) -> Array:
        """Which rows lie well beyond a column's range, or break the columns' linear relations."""
        beyond = (z < self.low - self.margin) | (z > self.high + self.margin)
        far = (beyond & self.checked).any(axis=1)
        if self.axes is None:
            return far
        return far | (abs((z - self.centre) @ self.axes) > self.reach).any(axis=1)


def out_of_reach(kernel: Kernel, basis: Array, z: Array) -> Array:
    """Which rows of z a bounded kernel ties to none of the basis."""
    if kernel.bounds is None:
        return namespace(z).zeros(len(z), bool)
    return Gram(kernel, z, basis) @ np.ones(len(basis)) < 1e-3 * kernel.bounds[1]


def warn_if_any(far: Array, what: str) -> None:
    """Warn, at the line that called a public method, if any flag is set."""
    if not is_traced(far) and far.any():
        message = f"{far.sum()} of {far.size} {what} far outside the data: do not rely on them."
        warnings.warn(message, ExtrapolationWarning, stacklevel=4)
