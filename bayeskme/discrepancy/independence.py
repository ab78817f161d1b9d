"""Are two variables independent?"""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from bayeskme.discrepancy.design import read_units
from bayeskme.discrepancy.effect import Effect, Parts
from bayeskme.discrepancy.features import KernelFeatures, Pair, conclude_hsic, flipped_between_units
from bayeskme.discrepancy.hsic import Variable, hsic_effect, read_variables
from bayeskme.discrepancy.permuted import across_boundaries, permuted_norms
from bayeskme.discrepancy.result import TestResult
from bayeskme.interop.summary import Summary
from bayeskme.numerics import checks
from bayeskme.numerics.partition import centre_within, ranks_within, renumbered
from bayeskme.numerics.precision import Array, broadcasting, namespace
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import Resamples

_EFFECT_ROWS = 10_000  # beyond this, the effect is a mean over sets of rows
_PART_ROWS = 2048


class IndependenceResult(TestResult):
    """A `TestResult` with an `effect`: the `Estimate` of HSIC under the given or default kernel."""

    effect: Effect

    @property
    def hsic(self) -> Array:
        """The strength of the dependence. It is unbiased, so it can fall below 0."""
        return self.effect.estimate

    def interval(self, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)` for the true HSIC."""
        return self.effect.interval(prob)

    def _summary(self) -> Summary:
        size = "{:.3g}, 95% interval [{:.3g}, {:.3g}]".format(self.hsic, *self.interval())
        test = super()._summary()
        return replace(test, facts={**test.facts, "HSIC": size})


@broadcasting()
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
    if not units.any():
        raise ValueError("`groups` names a single unit, but a test needs at least 2.")
    first, second = map(KernelFeatures.of, variables)
    if within_groups:  # dependence between the groups could mask that within them
        first, second = (
            f._replace(values=centre_within(f.values, strata).astype(f.values.dtype))
            for f in (first, second)
        )
    serial = isinstance(groups, numbers.Integral) and not within_groups
    what = "rows within groups" if within_groups else "rows" if groups is None else "whole groups"
    statistics, resamples, how = _resampled((first, second), units, strata, serial, count, key)
    hypothesis = "x and y are independent" + " within each group" * within_groups
    resampling = f"{how} {'blocks of consecutive rows' if serial else what}"
    result = conclude_hsic(statistics, resamples, (first, second), hypothesis, resampling)
    effect = _effect(variables, units)
    if groups is not None and not within_groups:  # dependent rows are noisier than independent ones
        noise = namespace(statistics).maximum(effect.noise, statistics[0, 1:].std())
        effect = Effect(
            effect.estimate, noise, effect.influence, effect.degrees, effect.ceiling, "HSIC"
        )
    return IndependenceResult(**vars(result), effect=effect)


def _resampled(
    sides: Pair, units: np.ndarray, strata: np.ndarray, serial: bool, count: int, key: Key
) -> tuple[Array, Resamples, str]:
    """Units of one size are permuted, and others flipped. Blocks of time are cut to one size."""
    sizes = np.bincount(units)
    if np.ptp(sizes) and not serial:
        return *flipped_between_units(sides, units, count, key), "sign flips of"
    rows = np.flatnonzero(ranks_within(units) < sizes.min())
    layout = rows[np.argsort(units[rows], kind="stable")].reshape(len(sizes), -1)
    statistics, resamples, how = permuted_norms(sides, layout, strata[layout[:, 0]], count, key)
    if serial:
        observed = np.arange(statistics.shape[1]) == 0
        statistics = statistics - across_boundaries(sides, layout)[:, None] * observed
    return statistics, resamples, how


def _effect(variables: tuple[Variable, Variable], units: np.ndarray) -> Effect:
    (x, _, _), (y, _, _) = variables
    kernels = variables[0].kernel(), variables[1].kernel()
    count = 1 if len(x) <= _EFFECT_ROWS else -(-len(x) // _PART_ROWS)
    parts = Parts.deal(units, units, 0 * units, count)
    effects = [hsic_effect(kernels, x[at], y[at], renumbered(units[at])) for at in parts.rows]
    return Effect.average(effects, parts, int(units.max()))
