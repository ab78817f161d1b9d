"""Are two variables independent?"""

import numbers
from typing import Any

import numpy as np

from bayeskme.discrepancy.design import read_units
from bayeskme.discrepancy.effect import Effect, Parts
from bayeskme.discrepancy.features import (
    Features,
    flipped_between_units,
    pair_names,
    rounding_error,
)
from bayeskme.discrepancy.hsic import Variable, hsic_effect, read_variables
from bayeskme.discrepancy.permuted import across_boundaries, permuted_norms
from bayeskme.discrepancy.result import TestResult, conclude
from bayeskme.numerics import checks
from bayeskme.numerics.partition import centre_within, ranks_within, renumbered
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import Resamples

_EFFECT_ROWS = 10_000  # beyond this, the effect is a mean over sets of rows
_PART_ROWS = 2048


class IndependenceResult(TestResult):
    """A `TestResult` with an effect size: `hsic`, under the given or the default kernels."""

    effect: Effect

    @property
    def hsic(self) -> Array:
        """The strength of the dependence. It is unbiased, so it can fall below 0."""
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

    Returns:
        A `TestResult` that also has the effect size `.hsic`, and its `.interval(prob)`.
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
    serial = isinstance(groups, numbers.Integral) and not within_groups
    what = "rows within groups" if within_groups else "rows" if groups is None else "whole groups"
    statistics, resamples, how = _resampled(first, second, units, strata, serial, count, key)
    ranks = f"{first.values.shape[1]} and {second.values.shape[1]}"
    result = conclude(
        statistics,
        rounding_error(statistics, first),
        hypothesis="x and y are independent" + " within each group" * within_groups,
        method=f"{'fused ' * (len(statistics) > 1)}HSIC on {ranks} principal features",
        resampling=f"{how} {'blocks of consecutive rows' if serial else what}",
        exhaustive=resamples.exhaustive,
        kernels=pair_names(first, second),
    )
    effect = _effect(variables, units)
    if groups is not None and not within_groups:  # dependent rows are noisier than independent ones
        effect = effect._replace(
            noise=namespace(statistics).maximum(effect.noise, statistics[0, 1:].std())
        )
    return IndependenceResult(**vars(result), effect=effect)


def _resampled(
    first: Features,
    second: Features,
    units: np.ndarray,
    strata: np.ndarray,
    serial: bool,
    count: int,
    key: Key,
) -> tuple[Array, Resamples, str]:
    """Units of one size are permuted, and others flipped. Blocks of time are cut to one size."""
    sizes = np.bincount(units)
    if np.ptp(sizes) and not serial:
        return *flipped_between_units(first, second, units, count, key), "sign flips of"
    rows = np.flatnonzero(ranks_within(units) < sizes.min())
    layout = rows[np.argsort(units[rows], kind="stable")].reshape(len(sizes), -1)
    statistics, resamples, how = permuted_norms(
        first, second, layout, strata[layout[:, 0]], count, key
    )
    if serial:
        observed = np.arange(statistics.shape[1]) == 0
        statistics = statistics - across_boundaries(first, second, layout)[:, None] * observed
    return statistics, resamples, how


def _effect(variables: tuple[Variable, Variable], units: np.ndarray) -> Effect:
    (x, _, _), (y, _, _) = variables
    kernels = variables[0].kernel(), variables[1].kernel()
    whole = len(x) <= _EFFECT_ROWS or is_traced(x, y, kernels)
    parts = Parts.deal(units, units, 0 * units, 1 if whole else -(-len(x) // _PART_ROWS))
    effects = [hsic_effect(kernels, x[at], y[at], renumbered(units[at])) for at in parts.rows]
    return Effect.average(effects, parts, int(units.max()))
