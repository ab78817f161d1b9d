"""Choosing rows of a pool so that their mean embedding is close to a target."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.numerics.gram import Gram, Pairwise
from bayeskme.numerics.precision import Array, in_float64
from bayeskme.numerics.tiles import bucket

_DENSE_POOL = 1024  # up to here, the whole matrix costs less than compiling a loop


def select(
    kernel: Pairwise,
    pool: np.ndarray,
    target: np.ndarray,
    size: int,
    *,
    sweeps: int,
    placed: int = 0,
    distinct: bool = True,
) -> np.ndarray:
    """The indices of `size` rows, given the `target` embedding's values on the pool.

    The first `placed` rows of the pool start as chosen, and herding adds the rest. Each sweep then
    swaps every choice in turn for the row that lowers the MMD most. Costs O(pool × size) a sweep.
    """
    if len(pool) <= _DENSE_POOL:
        return _select_in_matrix(Gram(kernel, pool).dense(), target, size, sweeps, placed, distinct)
    sums = Gram(kernel, pool, pool[:placed]) @ np.ones(placed) if placed else np.zeros(len(pool))
    cost = sums + Gram(kernel, pool).diagonal() / 2
    # Padding, which an infinite cost keeps from being chosen, lets sizes share compiled code.
    extra = (0, bucket(len(pool), 2**40, smallest=2048, growth=2) - len(pool))
    arrays = (
        np.pad(pool, (extra, (0, 0)), mode="edge"),
        np.pad(target, extra),
        np.pad(cost, extra, constant_values=np.inf),
        np.arange(bucket(size, 2**40, smallest=4096)),
    )
    scalars = map(np.asarray, (placed, size, sweeps, distinct))
    return np.array(in_float64(_herd_and_swap, kernel, *arrays, *scalars)[:size])


def _select_in_matrix(
    matrix: np.ndarray, target: np.ndarray, size: int, sweeps: int, placed: int, distinct: bool
) -> np.ndarray:
    """The steps of `_herd_and_swap`, in NumPy."""
    chosen, barrier = list(range(size)), np.inf if distinct else 0.0
    cost, barred = matrix[:placed].sum(axis=0) + matrix.diagonal() / 2, np.zeros(len(matrix))
    barred[:placed] = barrier
    for slot in range(placed, size):
        chosen[slot] = new = (cost + barred - (slot + 1) * target).argmin()
        cost += matrix[new]
        barred[new] = barrier
    rounding = 1e-14 * abs(cost).max()
    cost -= size * target
    for slot in list(range(size)) * sweeps:
        scores = cost - matrix[old := chosen[slot]]
        best = scores[old]
        scores += barred
        if scores[new := scores.argmin()] < best - rounding:
            cost += matrix[new] - matrix[old]
            chosen[slot], barred[old], barred[new] = new, 0, barrier
    return np.array(chosen)


@eqx.filter_jit
def _herd_and_swap(
    kernel: Pairwise,
    pool: Array,
    target: Array,
    cost: Array,
    chosen: Array,
    placed: Array,
    size: Array,
    sweeps: Array,
    distinct: Array,
) -> Array:
    """`cost[j]` is k(j, j) / 2 plus the sum of k(j, i) over the chosen rows i."""

    def column(row: Array) -> Array:
        return kernel.pairwise(pool[row][None], pool)[0]

    def step(turn: Array, state: tuple) -> tuple:
        chosen, taken, cost = state
        slot, swapping = turn % size, turn >= size
        old = chosen[slot]
        without = cost - swapping * column(old)
        taken = taken.at[old].set(taken[old] & ~swapping)
        scores = jnp.where(taken, jnp.inf, without - jnp.minimum(turn + 1, size) * target)
        new = jnp.argmin(scores)
        # Rounding must not decide between rows that the kernel cannot tell apart.
        tied = scores[old] - scores[new] <= 1e-14 * jnp.abs(cost[old])
        new = jnp.where(swapping & tied, old, new)
        return chosen.at[slot].set(new), taken.at[new].set(distinct), without + column(new)

    taken = distinct & (jnp.arange(len(pool)) < placed)
    return jax.lax.fori_loop(placed, size * (1 + sweeps), step, (chosen, taken, cost))[0]
