"""Are two variables independent?"""

from typing import Any

import numpy as np

from bayeskme.discrepancy.design import read_units
from bayeskme.discrepancy.effect import Effect, disjoint_parts
from bayeskme.discrepancy.features import (
    Features,
    flipped_norms,
    pair_names,
    rounding_error,
    squared_norms,
)
from bayeskme.discrepancy.hsic import Variable, hsic_effect, read_variables
from bayeskme.discrepancy.result import TestResult, conclude
from bayeskme.numerics import checks
from bayeskme.numerics.partition import centre_within, ranks_within
from bayeskme.numerics.precision import Array, is_traced, matmul, namespace
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.resampling import Resamples, relabellings

_BATCHES = 24
_DIRECT_ROWS = 600  # beyond this, rows are permuted in batches
_EFFECT_ROWS = 10_000  # beyond this, the effect is a mean over disjoint sets of rows
_PART_ROWS = 2048


class IndependenceResult(TestResult):
    """A `TestResult` with an effect size: `hsic`, under the given or the default kernels."""

    effect: Effect

    @property
    def hsic(self) -> Array:
        return self.effect.estimate

    def interval(self, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)` for the true HSIC."""
        return self.effect.interval(prob)

    def _lines(self) -> list[str]:
        lower, upper = self.interval()
        return [
            *super()._lines(),
            f"HSIC        {self.hsic:.3g}, 95% interval [{lower:.3g}, {upper:.3g}]",
        ]


def independence_test(
    x: Any,
    y: Any,
    *,
    kernel: Any = None,
    num_permutations: int = 1999,
    groups: Any = None,
    within_groups: bool = False,
    key: Key = 0,
) -> IndependenceResult:
    """Test whether paired rows of `x` and `y` are independent.

    Args:
        x: One variable.
        y: The other, row for row.
        kernel: One kernel for both, or a pair. None fuses three lengthscales on each side.
        num_permutations: All are used if there are fewer.
        groups: A label per row for the independent units, or the length of consecutive blocks.
            Equally large groups are permuted, which is exact; others get a wild bootstrap.
        within_groups: Permute rows within each label instead: independence given the label.
        key: Seeds the resampling.
    """
    variables = read_variables(x, y, kernel)
    n, count = len(variables[0].rows), checks.count(num_permutations, "num_permutations")
    checks.enough_rows(n, "x", 4, "an independence test")
    if within_groups and groups is None:
        raise TypeError("`within_groups` needs `groups`: a label for each row.")
    labels = read_units(groups, n)
    units, strata = (np.arange(n), labels) if within_groups else (labels, np.zeros(n, dtype=int))
    sizes = np.bincount(units)
    if len(sizes) < 2:
        raise ValueError("`groups` names a single unit, but a test needs at least 2.")
    first, second = map(Features.of, variables)
    if within_groups:  # dependence between the groups could mask that within them
        first, second = (
            f._replace(values=centre_within(f.values, strata).astype(f.values.dtype))
            for f in (first, second)
        )
    what = "rows within groups" if within_groups else "rows" if groups is None else "whole groups"
    if np.ptp(sizes):
        statistics, resamples = flipped_norms(first, second, units, count, key)
        resampling = f"sign flips of {what}"
    else:
        layout = np.argsort(units, kind="stable").reshape(len(sizes), -1)
        statistics, resamples, batched = _permuted_norms(
            first, second, layout, strata[layout[:, 0]], count, key
        )
        resampling = f"permutations of {'random batches of ' * batched}{what}"
    ranks = f"{first.values.shape[1]} and {second.values.shape[1]}"
    result = conclude(
        statistics,
        rounding_error(statistics, first),
        hypothesis="x and y are independent" + " within each group" * within_groups,
        method=f"{'fused ' * (len(statistics) > 1)}HSIC on {ranks} principal features",
        resampling=resampling,
        exhaustive=resamples.exhaustive,
        kernels=pair_names(first, second),
    )
    effect = _effect(variables, units)
    if groups is not None and not within_groups:  # dependent rows are noisier than independent ones
        effect = effect._replace(
            noise=namespace(statistics).maximum(effect.noise, statistics[0, 1:].std())
        )
    return IndependenceResult(**vars(result), effect=effect)


def _permuted_norms(
    first: Features, second: Features, layout: np.ndarray, strata: np.ndarray, count: int, key: Key
) -> tuple[Array, Resamples, bool]:
    """HSIC with y's units, the rows of `layout`, permuted within their strata."""
    xp, n = namespace(first.values, second.values), layout.size
    a, b = first.values / n, xp.asarray(second.values)
    batches = _deal(strata) if n > _DIRECT_ROWS else None
    if batches is None:
        resamples = relabellings(np.arange(len(layout)), strata, count, key)
        a, b = a[layout.ravel()].T, b[layout]
        xp = namespace(a, b, resamples.columns)

        def covariances(orders: Array) -> Array:
            return matmul(a, xp.asarray(b)[orders].reshape(len(orders), n, -1))

        step = max(1, 2**21 // b.size)
    else:
        size = len(batches)
        resamples = relabellings(np.arange(size), np.zeros(size, dtype=int), count, key)
        rows, fixed = (
            layout[batches].reshape(size, -1),
            np.delete(layout, batches.ravel(), axis=0).ravel(),
        )
        left, right = (side[rows.T].reshape(rows.shape[1], -1) for side in (a, b))
        # Every batch of x against every batch of y; a permutation then only sums some of these.
        table = matmul(left.T, right).reshape(size, a.shape[1], size, -1).swapaxes(1, 2)
        table = (table + matmul(a[fixed].T, b[fixed]) / size).reshape(size**2, -1)

        def covariances(orders: Array) -> Array:
            chosen = (orders[:, :, None] == np.arange(size)).reshape(len(orders), -1)
            return matmul(chosen.astype(table.dtype), table).reshape(len(orders), a.shape[1], -1)

        step = 250
    orders = resamples.columns.T.astype(int)
    norms = [
        squared_norms(covariances(orders[at : at + step]), first, second)
        for at in range(0, len(orders), step)
    ]
    return namespace(norms).concatenate(norms, axis=1), resamples, batches is not None


def _deal(strata: np.ndarray) -> np.ndarray | None:
    """Units as `(batches, size)`, each column in one stratum; None if many are left over."""
    order, counts = generator(0).permutation(len(strata)), np.bincount(strata)
    dealt = order[ranks_within(strata[order]) < (counts - counts % _BATCHES)[strata[order]]]
    if len(dealt) < 0.9 * len(strata):
        return None
    return dealt[np.argsort(strata[dealt], kind="stable")].reshape(-1, _BATCHES).T


def _effect(variables: tuple[Variable, Variable], units: np.ndarray) -> Effect:
    (x, _, _), (y, _, _) = variables
    kernels, size = (variables[0].kernel(), variables[1].kernel()), int(units.max()) + 1
    whole = len(x) <= _EFFECT_ROWS or is_traced(x, y, kernels)
    parts = disjoint_parts(units, 1 if whole else min(-(-len(x) // _PART_ROWS), size // 4))
    return Effect.average(
        [
            hsic_effect(kernels, x[rows], y[rows], np.unique(units[rows], return_inverse=True)[1])
            for rows in parts
        ]
    )
