"""Feature maps: functions from a matrix of rows to a matrix of features."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayeskme.numerics.gram import Gram, Pairwise
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.robust import standardize
from bayeskme.numerics.tiles import NUMPY_PAIRS


@dataclass(frozen=True)
class Nystrom:
    """Features φ(x) = k(x, points) @ whitener, orthonormal in the kernel's Hilbert space."""

    kernel: Any
    points: np.ndarray
    whitener: np.ndarray

    @classmethod
    def among(
        cls, kernel: Pairwise, points: np.ndarray, size: int, key: Key = 0, tolerance: float = 1e-8
    ) -> Self:
        """At most `size` of the points; fewer if they already reproduce the kernel."""
        factor = pivoted_cholesky(Gram(kernel, points), tolerance=tolerance, max_rank=size, key=key)
        return cls(kernel, points[factor.pivots], np.linalg.inv(factor.root).T)

    def __call__(self, rows: Array) -> Array:
        gram = Gram(self.kernel, rows, self.points)
        return gram.map_row_blocks(lambda block: block @ self.whitener, NUMPY_PAIRS)

    def moments(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """weights.T @ self(rows), without storing the latter."""
        return (Gram(self.kernel, self.points, rows) @ weights).T @ self.whitener


def principal_features(kernel: Pairwise, x: Array, size: int = 8, num_landmarks: int = 64) -> Array:
    """The rows' coordinates along the leading principal axes of the kernel's features."""
    xp = namespace(kernel, x)
    landmarks = xp.asarray(x)[standardize(x).representatives(num_landmarks)]
    block = Gram(kernel, landmarks).dense()
    centring = np.eye(len(block)) - 1 / len(block)
    values, vectors = xp.linalg.eigh(centring @ block @ centring)
    # A faint axis mixes with the constant one, which dividing by its length would magnify.
    values, vectors = values[-size:], centring @ vectors[:, -size:]
    resolved = values > 1e3 * xp.finfo(values.dtype).eps * block.trace()
    return Gram(kernel, x, landmarks) @ (
        vectors * resolved / xp.sqrt(xp.where(resolved, values, 1))
    )
