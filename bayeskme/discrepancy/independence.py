"""Are two variables independent?"""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from bayeskme.discrepancy.design import read_units
from bayeskme.discrepancy.effect import Effect, Parts
from bayeskme.discrepancy.features import KernelFeatures, Pair, conclude_hsic, flipped_between_units
from bayeskme.discrepancy.hsic import Variable, hsic_effect, read_variables, without_copies
from bayeskme.discrepancy.permuted import across_boundaries, permuted_norms
from bayeskme.discrepancy.result import TestResult
from bayeskme.discrepancy.serial import autocorrelation_time, share_within
from bayeskme.interop.summary import Summary
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.partition import centre_within, ranks_within, renumbered
from bayeskme.numerics.precision import (
    Array,
    broadcasting,
    is_traced,
    namespace,
    safe_divide,
    safe_sqrt,
)
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import Resamples
from bayeskme.numerics.row_labels import same_rows

_EFFECT_ROWS = 10_000  # beyond this, the effect is a mean over sets of rows
_PART_ROWS = 2048
_LEAST_SHARE = 0.6  # of the long-run variance inside blocks: they are one autocorrelation time long


class IndependenceResult(TestResult):
    """A `TestResult` with an `effect`: the `Estimate` of HSIC under the pair `kernel`."""

    effect: Effect
    kernel: tuple[Kernel, Kernel]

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
    same_rows(x=x, y=y, groups=groups)
    variables = read_variables(x, y, kernel)
    n, count = len(variables[0].rows), checks.count(num_permutations, "num_permutations")
    checks.enough_rows(n, "x", 4, "an independence test")
    if within_groups and groups is None:
        raise TypeError("`within_groups` needs `groups`: a label for each row.")
    labels, given = read_units(groups, n), n
    # Whole groups already keep their copies together.
    if (groups is None or within_groups) and (kept := without_copies(variables)) is not None:
        variables = variables[0].take(kept), variables[1].take(kept)
        labels, n = renumbered(labels[kept]), len(kept)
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
    resampling += f", without {given - n:,} copies of other rows" * (n < given)
    result = conclude_hsic(statistics, resamples, (first, second), hypothesis, resampling)
    kernels = variables[0].kernel(), variables[1].kernel()
    effect = _effect(kernels, variables, units)
    if groups is not None and not within_groups:
        share = _share_in_blocks((first, second), n / (units.max() + 1)) if serial else 1.0
        effect = _for_dependent_rows(effect, statistics[0, 1:], share)
        if not is_traced(share) and share < _LEAST_SHARE:
            problem = "The series remember more than a block's length of rows. Use longer blocks."
            result = replace(result, problems=(problem,))
    return IndependenceResult(**vars(result), effect=effect, kernel=kernels)


def _share_in_blocks(sides: Pair, length: float) -> Array:
    """How much of the long-run variance of the leading features' products lies within blocks."""
    left, right = (side.parts()[0][:, -2:] for side in sides)
    products = (left[:, :, None] * right[:, None]).reshape(len(left), -1)
    return share_within(length, autocorrelation_time(products))


def _for_dependent_rows(effect: Effect, null: Array, share: Array) -> Effect:
    """Allow for the noise of whole groups, which the resampled statistics `null` show.

    Groups hold only a `share` of the long-run variance. The rest is in pairs of rows from nearby
    groups, where it biases the estimate, and is missing from every variance.
    """
    xp = namespace(effect, null, share)
    estimate = effect.estimate - (1 / share - 1) * null.mean()
    noise = xp.maximum(effect.noise, null.std() / share)
    influence = effect.influence / safe_sqrt(share)
    return Effect(estimate, noise, influence, effect.degrees, effect.ceiling, "HSIC")


def _at_least_as_for_rows(statistics: Array, sides: Pair) -> Array:
    """Flipped statistics, widened where they vary less than they would for independent rows.

    Where two rare events never coincide, the largest product that could occur is missing from the
    data. Flips then understate the variance, and the lack of coincidences looks significant.
    """
    xp, n = namespace(statistics), len(sides[0].values)
    left, right = (xp.stack([((a.T @ a / n) ** 2).sum() for a in s.parts()]) for s in sides)
    least = safe_sqrt(2 * xp.outer(left, right).ravel()) / n
    factors = xp.maximum(safe_divide(least, statistics[:, 1:].std(axis=1)), 1)
    return xp.column_stack([statistics[:, 0], factors[:, None] * statistics[:, 1:]])


def _resampled(
    sides: Pair, units: np.ndarray, strata: np.ndarray, serial: bool, count: int, key: Key
) -> tuple[Array, Resamples, str]:
    """Units of one size are permuted, and others flipped. Blocks of time are cut to one size."""
    sizes = np.bincount(units)
    if np.ptp(sizes) and not serial:
        statistics, resamples = flipped_between_units(sides, units, count, key)
        return _at_least_as_for_rows(statistics, sides), resamples, "sign flips of"
    rows = np.flatnonzero(ranks_within(units) < sizes.min())
    layout = rows[np.argsort(units[rows], kind="stable")].reshape(len(sizes), -1)
    statistics, resamples, how = permuted_norms(sides, layout, strata[layout[:, 0]], count, key)
    if serial:
        observed = np.arange(statistics.shape[1]) == 0
        statistics = statistics - across_boundaries(sides, layout)[:, None] * observed
    return statistics, resamples, how


def _effect(
    kernels: tuple[Kernel, Kernel], variables: tuple[Variable, Variable], units: np.ndarray
) -> Effect:
    (x, _, _), (y, _, _) = variables
    count = 1 if len(x) <= _EFFECT_ROWS else -(-len(x) // _PART_ROWS)
    parts = Parts.deal(units, units, 0 * units, count)
    effects = [hsic_effect(kernels, x[at], y[at], renumbered(units[at])) for at in parts.rows]
    return Effect.average(effects, parts, int(units.max()))
