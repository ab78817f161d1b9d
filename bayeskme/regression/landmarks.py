"""A Nyström map whose landmarks are the same whether or not the data is traced."""

import jax
import numpy as np

from bayeskme.numerics.gram import Gram, Pairwise
from bayeskme.numerics.inverse import cholesky
from bayeskme.numerics.precision import Array, constant, is_traced, matmul, namespace
from bayeskme.numerics.randomness import generator, subset
from bayeskme.regression.features import Nystrom

_CANDIDATES = 1000  # rows that landmarks are drawn from; their whole Gram matrix is built


def traceable_nystrom(kernel: Pairwise, x: Array, size: int, tolerance: float) -> Nystrom:
    """At most `size` landmarks, by randomly pivoted Cholesky down to a relative trace error.

    `pivoted_cholesky` is faster on many rows, but its blocks have sizes that depend on the data.
    Under a trace there are always `size` features, and those that are not needed are 0.
    Gradients hold the choice of landmarks fixed.
    """
    xp, rows = namespace(kernel, x), x[subset(len(x), _CANDIDATES)]
    matrix = Gram(kernel, rows).dense()
    tolerance = max(tolerance, 1e3 * float(np.finfo(matrix.dtype).eps))
    pivots, used = _pivots(constant(matrix), generator(0).random(min(size, len(rows))), tolerance)
    block = xp.where(xp.outer(used, used), matrix[xp.ix_(pivots, pivots)], xp.eye(len(used)))
    whitener = xp.linalg.inv(cholesky(block, 0.0)).T * used
    return Nystrom(kernel, xp.asarray(rows.copy())[pivots], whitener)


def _pivots(matrix: Array, uniforms: np.ndarray, tolerance: float) -> tuple[Array, Array]:
    """One row for each uniform, drawn by its unexplained variance, and whether it was needed."""
    xp, diagonal = namespace(matrix), matrix.diagonal()
    floor, times = tolerance * diagonal.mean(), np.matmul if xp is np else matmul

    def draw(factor: Array, residual: Array, uniform: Array) -> tuple[Array, Array, Array]:
        # A pivot that is nearly explained would only amplify rounding.
        chances = (residual * (residual > floor)).cumsum()
        pivot = chances.searchsorted(uniform * chances[-1])
        needed = residual.sum() > floor * len(residual)
        column = matrix[pivot] - times(factor[:, pivot], factor)
        return pivot, needed, column * (needed / xp.maximum(residual[pivot], floor) ** 0.5)

    def step(state: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, tuple]:
        (factor, residual), (rank, uniform) = state, inputs
        pivot, needed, column = draw(factor, residual, uniform)
        return (factor.at[rank].set(column), residual - column**2), (pivot, needed)

    factor = xp.zeros((len(uniforms), len(matrix)))
    if is_traced(matrix):
        return jax.lax.scan(step, (factor, diagonal), (np.arange(len(uniforms)), uniforms))[1]
    pivots, residual = [], diagonal
    for rank, uniform in enumerate(uniforms):
        pivot, needed, factor[rank] = draw(factor[:rank], residual, uniform)
        if not needed:
            break
        pivots.append(pivot)
        residual = residual - factor[rank] ** 2
    return np.array(pivots, int), np.ones(len(pivots), bool)
