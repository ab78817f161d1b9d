"""Loops over tiles of rows, so that memory is linear in n.

One loop body runs in three ways. Small concrete jobs call it on NumPy arrays, with nothing to
compile. Large ones call it compiled, on tiles padded to a few fixed shapes, so that a new n does
not recompile. Traced jobs scan it, and recompute tiles in the backward pass.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.numerics.precision import Array, float64_scope, is_traced, namespace, to_host

TILE = 1024
_NUMPY_PAIRS = 2**17  # up to here, NumPy finishes before a compiled tile would

Tile = tuple[Array, ...]  # points, then anything else with one entry per row


@partial(jax.jit, static_argnums=(0, 1, 2))
def _call(body: Callable, structure: Any, static: tuple, arrays: list, *args: Any) -> Any:
    leaves = [
        fixed if array is None else array for fixed, array in zip(static, arrays, strict=True)
    ]
    return body(jax.tree.unflatten(structure, leaves), *args)


def bucket(size: int, limit: int, smallest: int = 16, growth: int = 4) -> int:
    """The next of smallest, growth * smallest, ... that holds `size`, at most `limit`."""
    while smallest < min(size, limit):
        smallest *= growth
    return min(smallest, limit)


class Tiling:
    """How to run loop bodies `body(shared, ...)` over the pairs of two sets of rows."""

    def __init__(
        self, shared: Any, left: Tile, right: Tile, *, numpy_safe: bool, tile: int = TILE
    ) -> None:
        self.shared = shared
        self.rows = rows, columns = len(left[0]), len(right[0])
        self.traced = is_traced(shared, left, right)
        self.compiled = self.traced or not numpy_safe or rows * columns > _NUMPY_PAIRS
        if self.traced:
            sizes = [-(-n // -(-n // tile)) for n in self.rows]
        elif self.compiled:
            # A short side leaves room for a longer tile on the other.
            shortest = bucket(min(self.rows), tile)
            sizes = [bucket(n, tile * min(tile // shortest, 16)) for n in self.rows]
        else:
            sizes = [rows, columns]
        self.left = self._split(left, sizes[0])
        self.right = self.left if right is left else self._split(right, sizes[1])

    def fold_rows(self, step: Callable, start: Callable[[int], Any]) -> Any:
        """For each left tile, fold `step(shared, carry, left, right)` over the right tiles."""
        call = self._bind(step)
        if self.traced:

            def row(left: Tile) -> Any:
                carry = jax.tree.map(jnp.asarray, start(len(left[0])))
                return jax.lax.scan(lambda c, t: (call(c, left, t), None), carry, self.right)[0]

            return self._join(jax.lax.map(row, self.left))
        results = []
        with self._scope():
            for left in self.left:
                carry = start(len(left[0]))
                for right in self.right:
                    carry = call(carry, left, right)
                results.append(carry)
            return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.rows[0]], *results)

    def sum_upper(self, term: Callable) -> Any:
        """Sum a symmetric `term(shared, left, right)` over all tile pairs, visiting half."""
        if not self.traced:
            return sum(
                (1 if i == j else 2) * value.astype(float) for i, j, value in self.upper(term)
            )
        call, (first, second) = self._bind(term), np.triu_indices(len(self.left[0]))
        terms = jax.lax.map(
            lambda pair: call(*(tuple(a[i] for a in self.left) for i in pair)), (first, second)
        )
        return jnp.tensordot(2.0 - (first == second), terms, 1, precision="highest")

    def upper(self, term: Callable) -> Iterator[tuple[int, int, np.ndarray]]:
        """`(i, j, term(shared, tile i, tile j))` for i ≤ j, on concrete rows."""
        call = self._bind(term)
        pairs = list(itertools.combinations_with_replacement(range(len(self.left)), 2))
        # Batches keep the device busy while bounding the results that wait to be used.
        for at in range(0, len(pairs), 32):
            with self._scope():
                batch = [(i, j, call(self.left[i], self.left[j])) for i, j in pairs[at : at + 32]]
            yield from ((i, j, np.asarray(value)) for i, j, value in batch)

    def assemble(self, block: Callable) -> Array:
        """The whole matrix, from `block(shared, left, right)`."""
        call = self._bind(block)
        if self.traced:
            blocks = jax.lax.map(lambda a: jax.lax.map(partial(call, a), self.right), self.left)
            matrix = blocks.swapaxes(1, 2).reshape(blocks.shape[0] * blocks.shape[2], -1)
            return matrix[: self.rows[0], : self.rows[1]]
        if not self.compiled:
            return call(self.left[0], self.right[0])
        matrix = np.empty(self.rows)
        height, width = len(self.left[0][0]), len(self.right[0][0])
        with self._scope():
            for i, left in enumerate(self.left):
                for j, right in enumerate(self.right):
                    view = matrix[i * height : (i + 1) * height, j * width : (j + 1) * width]
                    view[:] = np.asarray(call(left, right))[: len(view), : view.shape[1]]
        return matrix

    def _scope(self) -> AbstractContextManager:
        return float64_scope() if self.compiled else nullcontext()

    def _bind(self, body: Callable) -> Callable:
        if not self.compiled:
            return partial(body, to_host(self.shared))
        leaves, structure = jax.tree.flatten(self.shared)
        static = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        call = partial(_call, body, structure, static, arrays)
        return jax.checkpoint(call) if self.traced else call

    def _join(self, stacked: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: self.rows[0]], stacked)

    def _split(self, arrays: Tile, size: int) -> Sequence:
        """Cut into tiles: a list of tuples if concrete, a tuple of stacks if traced."""
        if self.traced:
            padded = _pad(tuple(jnp.asarray(a.copy()) for a in arrays), -len(arrays[0]) % size)
            return tuple(a.reshape(-1, size, *a.shape[1:]) for a in padded)
        tiles = [tuple(a[at : at + size] for a in arrays) for at in range(0, len(arrays[0]), size)]
        tiles[-1] = _pad(tiles[-1], size - len(tiles[-1][0]))
        return tiles


def _pad(arrays: Tile, extra: int) -> Tile:
    """Repeat the last point, which any kernel accepts, and give it weight 0."""
    if not extra:
        return arrays
    xp = namespace(arrays)
    points, *rest = arrays
    fills = [xp.repeat(points[-1:], extra, axis=0)]
    fills += [xp.zeros((extra, *a.shape[1:]), a.dtype) for a in rest]
    return tuple(xp.concatenate(pair) for pair in zip(arrays, fills, strict=True))
