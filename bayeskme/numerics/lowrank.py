"""A low-rank factor of a Gram matrix, by blocked, randomly pivoted Cholesky."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.numerics.gram import Gram
from bayeskme.numerics.randomness import Key, generator

_BLOCK = 64


class LowRank(NamedTuple):
    """K ≈ factor @ factor.T, exact in the rows and columns of the pivots.

    `error` is the measured trace of the remainder, relative to the trace of K.
    """

    factor: np.ndarray
    pivots: np.ndarray
    error: float

    @property
    def rank(self) -> int:
        return len(self.pivots)

    @property
    def root(self) -> np.ndarray:
        """The lower Cholesky factor of the pivots' own Gram matrix."""
        return np.tril(self.factor[self.pivots])


def pivoted_cholesky(
    gram: Gram, *, tolerance: float = 1e-6, max_rank: int = 2048, key: Key = 0
) -> LowRank:
    """Add pivots until the relative trace error is at most `tolerance`, or up to `max_rank`.

    Pivots are drawn in proportion to the unexplained variance. Costs O(n rank²).
    """
    rng = generator(key)
    residual = np.array(gram.diagonal(), dtype=np.float64)
    trace, rows = residual.sum(), len(residual)
    max_rank = min(max_rank, rows)
    factor = np.empty((max_rank, rows))  # pages that are never written cost no memory
    pivots = np.empty(0, dtype=int)
    points = gram.x.astype(float, copy=False)
    whole = Gram(gram.kernel, points).dense() if rows <= 4 * _BLOCK else None

    def entries(chosen: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        if whole is not None:
            return whole[chosen][:, columns]
        return Gram(gram.kernel, points[chosen], points[columns]).dense()

    while residual.sum() > tolerance * trace and (rank := len(pivots)) < max_rank:
        proposed = np.unique(rng.choice(rows, _BLOCK, p=residual / residual.sum()))
        known = factor[:rank, proposed]
        block = entries(proposed, proposed) - known.T @ known
        # A pivot that the rest of its block nearly explains would only amplify rounding.
        floor = max(1e-2 * residual.mean(), 1e-14 * trace / rows)
        root, order, kept, _ = scipy.linalg.lapack.dpstrf(block, tol=floor, lower=True)
        kept = min(kept, max_rank - rank)
        if kept == 0 or block.diagonal().max() <= floor:
            break
        chosen = proposed[order[:kept] - 1]
        new = entries(chosen, slice(None))
        new -= factor[:rank, chosen].T @ factor[:rank]
        added = factor[rank : rank + kept]
        np.matmul(np.linalg.inv(np.tril(root[:kept, :kept])), new, out=added)
        residual = np.maximum(residual - np.einsum("ij,ij->j", added, added), 0)
        residual[chosen] = 0
        pivots = np.concatenate([pivots, chosen])
    return LowRank(factor[: len(pivots)].T, pivots, float(residual.sum() / trace) if trace else 0.0)
