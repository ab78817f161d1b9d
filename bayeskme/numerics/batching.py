"""Calling a compiled function on any number of rows, with one compilation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bayeskme.numerics.precision import float64_scope


def in_batches(function: Callable, size: int, rows: Any, *shared: Any) -> Any:
    """`function(batch, *shared)` on batches of exactly `size` rows, joined as NumPy arrays.

    `rows` and the result are pytrees of arrays with rows on their first axis. The last batch is
    filled by repeating its last row.
    """
    count = len(jax.tree.leaves(rows)[0])
    padded = np.minimum(np.arange(max(1, -(-count // size)) * size), count - 1)
    with float64_scope():
        parts = [
            function(jax.tree.map(lambda a, at=at: a.take(at, axis=0), rows), *shared)
            for at in padded.reshape(-1, size)
        ]
    return jax.tree.map(lambda *pieces: np.concatenate([*map(np.asarray, pieces)])[:count], *parts)
