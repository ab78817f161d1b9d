"""Feature maps: functions from a matrix of rows to a matrix of features."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import scipy

from bayeskme.numerics.gram import MAX_ENTRIES, Gram, Pairwise
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.lowrank import LowRank, pivoted_cholesky
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.robust import standardize, z_scores
from bayeskme.numerics.threads import blas_threads
from bayeskme.numerics.tiles import NUMPY_PAIRS

FeatureMap = Callable[[Array], Array]
_MAX_COLUMNS = 5000  # once categories are indicators; a fit's cost is cubic in them


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nystrom:
    """Features φ(x) = k(x, points) @ whitener, orthonormal in the kernel's Hilbert space."""

    kernel: Any
    points: Array
    whitener: Array

    @classmethod
    def among(
        cls, kernel: Pairwise, points: np.ndarray, size: int, key: Key = 0, tolerance: float = 1e-8
    ) -> Self:
        """At most `size` of the points; fewer if they already reproduce the kernel."""
        gram = Gram(kernel, points)
        factor = pivoted_cholesky(gram, tolerance=tolerance, max_rank=size, key=key)
        return cls.from_factor(kernel, points, factor)

    @classmethod
    def from_factor(cls, kernel: Pairwise, points: np.ndarray, low_rank: LowRank) -> Self:
        """The map whose features at the points are `low_rank.factor`."""
        with blas_threads():
            whitener = scipy.linalg.lapack.dtrtri(low_rank.root.T)[0] if low_rank.rank else None
        return cls(kernel, points[low_rank.pivots], low_rank.root if whitener is None else whitener)

    @classmethod
    def at(cls, kernel: Pairwise, landmarks: Array, floor: float = 1e-10) -> Self:
        """At given landmarks. Axes whose eigenvalue is below `floor` times the largest are 0."""
        return cls(kernel, landmarks, inverse_root(Gram(kernel, landmarks).dense(), floor))

    @classmethod
    def principal(cls, kernel: Pairwise, x: Array, size: int = 8, num_landmarks: int = 64) -> Self:
        """Along the leading principal axes of the rows' features, in rising order (kernel PCA)."""
        xp = namespace(kernel, x)
        landmarks = xp.asarray(x)[standardize(x).representatives(num_landmarks)]
        block = Gram(kernel, landmarks).dense()
        centring = np.eye(len(block)) - 1 / len(block)
        values, vectors = xp.linalg.eigh(centring @ block @ centring)
        # A faint axis mixes with the constant one, which dividing by its length would magnify.
        values, vectors = values[-size:], centring @ vectors[:, -size:]
        resolved = values > 1e3 * xp.finfo(values.dtype).eps * block.trace()
        return cls(kernel, landmarks, vectors * _inverse_roots(values, resolved))

    def __call__(self, rows: Array) -> Array:
        gram = Gram(self.kernel, rows, self.points)
        return gram.map_row_blocks(lambda block: block @ self.whitener, NUMPY_PAIRS)

    def moments(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """weights.T @ self(rows), without storing the latter."""
        return (Gram(self.kernel, self.points, rows) @ weights).T @ self.whitener


def principal_features(kernel: Pairwise, x: Array, size: int = 8, num_landmarks: int = 64) -> Array:
    """The rows' own coordinates under `Nystrom.principal`."""
    basis = Nystrom.principal(kernel, x, size, num_landmarks)
    return Gram(kernel, x, basis.points) @ basis.whitener


def inverse_root(gram: Array, floor: float) -> Array:
    """W with WᵀKW = I, but with columns of 0 for eigenvalues below `floor` times the largest.

    A negative eigenvalue measures the matrix's noise, so those no larger than it get 0 too.
    """
    xp = namespace(gram)
    values, vectors = xp.linalg.eigh(gram)
    return vectors * _inverse_roots(values, values > xp.maximum(-values[0], floor * values[-1]))


def _inverse_roots(values: Array, resolved: Array) -> Array:
    return safe_divide(1.0, safe_sqrt(values * resolved))[None]


@dataclass(frozen=True)
class Trend:
    """Centred columns, with an indicator for each category. A constant column is 0."""

    schema: Schema
    centre: np.ndarray
    scale: np.ndarray  # infinite for a constant column

    @staticmethod
    def of(rows: np.ndarray, schema: Schema | None = None, *, scaled: bool = True) -> "Trend":
        """With variance 1 on these rows, if `scaled`."""
        schema = schema or Schema.numeric(rows.shape[1])
        _check_width(len(rows), schema)
        table = z_scores(_indicators(rows, schema))
        scale = np.where(table.scale > 0, table.scale if scaled else 1, np.inf)
        return Trend(schema, table.centre, scale)

    def __call__(self, rows: Array) -> Array:
        return (_indicators(rows, self.schema) - self.centre[None]) / self.scale[None]


def _indicators(rows: Array, schema: Schema) -> Array:
    if not schema.indicated.any():
        return rows
    columns = [
        column[:, None] == np.arange(width)[None] if indicated else column[:, None]
        for column, width, indicated in zip(
            rows.T, trend_widths(schema), schema.indicated, strict=True
        )
    ]
    return namespace(rows).hstack(columns).astype(float)


def trend_widths(schema: Schema) -> np.ndarray:
    """How many of a `Trend`'s features each column gives."""
    return np.where(schema.indicated, [len(levels or ()) for levels in schema.levels], 1)


def _check_width(rows: int, schema: Schema) -> None:
    widths = trend_widths(schema)
    limit = min(_MAX_COLUMNS, MAX_ENTRIES // rows)
    if sum(widths) > limit:
        raise ValueError(
            f"These columns make {sum(widths):,} numbers per row, one for each category, over the "
            f"limit of {limit:,} for {rows:,} rows. The widest is "
            f"{schema.labels[np.argmax(widths)]!r}: merge its categories or, if it names "
            "clusters, pass it as `groups`."
        )


@dataclass(frozen=True)
class Monomials:
    """Products of `degree` of another map's features: all of them, or only each one's own power."""

    inputs: FeatureMap
    degree: int = 2
    interactions: bool = True

    def __call__(self, rows: Array) -> Array:
        columns = self.inputs(rows)
        if not self.interactions:
            return columns**self.degree
        terms = itertools.combinations_with_replacement(range(columns.shape[1]), self.degree)
        return columns[:, np.array(list(terms))].prod(axis=2)


def intercept(rows: Array) -> np.ndarray:
    """A column of ones."""
    return np.ones((len(rows), 1))


@dataclass(frozen=True)
class Concatenation:
    """Several maps side by side."""

    maps: Sequence[FeatureMap]

    def __call__(self, rows: Array) -> Array:
        parts = [features(rows) for features in self.maps]
        return namespace(parts).hstack(parts)
