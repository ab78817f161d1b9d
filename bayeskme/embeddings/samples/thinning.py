"""Summarising a large sample by a few of its rows."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from bayeskme.interop.arviz import is_mcmc_output, stacked_draws
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.robust import standardize
from bayeskme.numerics.selection import Pool

# Each cell keeps at most _KEPT rows from a pool of _POOL, so the cost is linear in n and in size.
_KEPT, _POOL = 512, 8192
_DENSE_POOL = 2048  # its matrix serves every sweep
_SWEEPS, _OVERSHOOTS = 2, 9  # rounds of swaps from each start, then from the better one
_MOMENTUM = 0.7  # the share of earlier sweeps' errors that the next still aims against


class _Trial(NamedTuple):
    misfit: float  # the squared MMD, less a constant
    rows: np.ndarray
    error: np.ndarray  # the target less the rows' embedding, on the pool


_misfit = attrgetter("misfit")


def thin(x: Any, size: int, *, kernel: Kernel | None = None, key: Key = 0) -> np.ndarray:
    """The sorted indices of `size` distinct rows whose embedding is close to that of all rows.

    Args:
        x: The sample, or ArviZ output, whose rows are the posterior's draws, chain after chain,
            as in `az.extract`.
        size: How many rows to keep, up to all.
        kernel: Decides what counts as close; None chooses one that is free of units.
        key: Seeds the search.
    """
    points, schema = read(stacked_draws(x, "x") if is_mcmc_output(x) else x, "x")
    checks.enough_rows(len(points), "x", checks.count(size, "size"), "that `size`")
    checks.require_concrete(points, kernel, what="`thin`")
    kernel = choose_kernel(kernel, [points], schema)
    shuffled = generator(key).permutation(len(points))
    if size == len(points):
        return np.arange(size)
    values = standardize(points).values if size > _KEPT else points
    kept = [
        rows[_thin_cell(kernel, points[rows], share)]
        for rows, share in _cells(values, shuffled, size)
    ]
    return np.sort(np.concatenate(kept))


def _cells(values: np.ndarray, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Halve along the widest column until each cell's share is small. Rows stay shuffled."""
    if size <= _KEPT:
        yield rows, size
        return
    widest = np.clip(values[rows[:_POOL]], -5, 5).std(axis=0).argmax()
    order = np.argsort(values[rows, widest], kind="stable")
    cut = round(len(rows) * (size // 2) / size)
    yield from _cells(values, rows[np.sort(order[:cut])], size // 2)
    yield from _cells(values, rows[np.sort(order[cut:])], size - size // 2)


def _thin_cell(kernel: Kernel, shuffled: np.ndarray, size: int) -> np.ndarray:
    """Improve a subset by swaps, against the exact embedding of the whole cell."""
    pool = Pool(kernel, shuffled[:_POOL], _DENSE_POOL)
    if pool.matrix is None:
        target = Gram(kernel, pool.rows, shuffled) @ np.full(len(shuffled), 1 / len(shuffled))
    else:
        target = pool.matrix.mean(axis=1)

    def judged(rows: np.ndarray) -> _Trial:
        error = target - pool.sums(rows) / size
        return _Trial(-(target + error)[rows].mean(), rows, error)

    # A random start tends to win on clustered data, and a herded one elsewhere.
    starts = [pool.select(target, size, sweeps=_SWEEPS, start=np.arange(n)) for n in (size, 0)]
    tried, push = [min(map(judged, starts), key=_misfit)], np.zeros(len(target))
    # Single swaps soon stall. Aiming past the target, by the error that persists, frees them;
    # every third sweep aims true again.
    for turn in range(1, _OVERSHOOTS + 1):
        push = _MOMENTUM * push + tried[-1].error
        aim = target + push if turn % 3 else target
        tried.append(judged(pool.select(aim, size, sweeps=1, start=tried[-1].rows)))
    return min(tried, key=_misfit).rows
