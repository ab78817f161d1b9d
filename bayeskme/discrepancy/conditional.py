"""Are two variables independent given a third? Do two samples share a conditional distribution?"""

from typing import Any

import numpy as np

from bayeskme.discrepancy.design import Design, read_units
from bayeskme.discrepancy.features import KernelFeatures, conclude_hsic, flipped_norms
from bayeskme.discrepancy.hsic import Variable, read_variables
from bayeskme.discrepancy.permuted import permuted_norms
from bayeskme.discrepancy.residuals import residualize, squashed, variance_inflation
from bayeskme.discrepancy.result import TestResult
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read, read_samples, same_length
from bayeskme.numerics.randomness import Key

_LEAST_ROWS = 20  # for a regression
_ROWS_PER_VALUE = 10  # numbers that repeat this often serve as categories
_INTERACTING = 4  # features of x that are multiplied by those of z
_Z_SCALES = {0.7: 8}  # the lengthscale and number of those: a few smooth changes of sign


def conditional_independence_test(
    x: Any,
    y: Any,
    z: Any,
    *,
    kernel: Any = None,
    num_permutations: int = 1999,
    groups: Any = None,
    key: Key = 0,
) -> TestResult:
    """Test whether `x` and `y` are independent once `z` is known.

    The level is exact if z is categorical and rows are independent. Otherwise it is approximate,
    and needs enough rows to learn how x or y depends on z.

    Args:
        x: One variable.
        y: The other, row for row.
        z: What to condition on, row for row.
        kernel: One kernel for x and y, or a pair. None fuses several lengthscales, free of units.
            The kernel on z is always tuned.
        num_permutations: The number of resamples.
        groups: A label per row for the independent units, or the length of consecutive blocks.
        key: Seeds the resampling.
    """
    first, second = read_variables(x, y, kernel)
    given = Variable(*read(z, "z"), None)
    same_length("z", len(given.rows), len(first.rows))
    units = None if groups is None else read_units(groups, len(first.rows))
    hypothesis = "x and y are independent given z"
    return _test(first, second, given, "z", units, num_permutations, key, hypothesis)


def conditional_two_sample_test(
    x1: Any,
    y1: Any,
    x2: Any,
    y2: Any,
    *,
    kernel: Any = None,
    num_permutations: int = 1999,
    groups: Any = None,
    key: Key = 0,
) -> TestResult:
    """Test whether y given x is distributed alike in two samples, whose x may differ.

    This is the independence of y and the sample's label, given x. Only values of x that both
    samples reach carry evidence.

    Args:
        x1: The first sample's covariates.
        y1: Its outcomes, row for row.
        x2: The second sample's covariates, with the same columns as `x1`.
        y2: Its outcomes, with the same columns as `y1`.
        kernel: A kernel for y. None fuses several lengthscales, free of units.
        num_permutations: The number of resamples.
        groups: A pair of labels for the independent units, or the length of consecutive blocks.
        key: Seeds the resampling.
    """
    xs, x_schema = read_samples({"x1": x1, "x2": x2})
    ys, y_schema = read_samples({"y1": y1, "y2": y2})
    for name, x, y in zip(("y1", "y2"), xs, ys, strict=True):
        same_length(name, len(y), len(x))
    checks.require_concrete(xs, ys, what="A conditional test")
    design = Design.read([len(x) for x in xs], ("x1", "x2"), groups)
    label = Variable(design.sample[:, None] * 1.0, Schema(("sample",), ((1, 2),)), None)
    outcome = Variable(np.concatenate(ys), y_schema, kernel)
    given = Variable(np.concatenate(xs), x_schema, None)
    units = None if groups is None else design.unit
    hypothesis = "y given x has the same distribution in both samples"
    return _test(label, outcome, given, "x", units, num_permutations, key, hypothesis)


def _test(
    x: Variable,
    y: Variable,
    z: Variable,
    name: str,
    units: np.ndarray | None,
    count: int,
    key: Key,
    hypothesis: str,
) -> TestResult:
    """HSIC between the residuals of x's and y's features on z, which the user calls `name`."""
    checks.require_concrete(x, y, z, key, what="A conditional test")
    n, count = len(z.rows), checks.count(count, "num_permutations")
    if units is not None and not units.any():
        raise ValueError("`groups` names a single unit, but a test needs at least 2.")
    strata = np.unique(z.rows, axis=0, return_inverse=True)[1].ravel()
    values = strata.max() + 1
    discrete = values < n if z.schema.categorical.all() else values * _ROWS_PER_VALUE <= n
    if not discrete:
        checks.enough_rows(n, name, _LEAST_ROWS, "a conditional test")
    z = z._replace(rows=squashed(z))
    left, right = residualize(x, y, z, strata if discrete else None)
    sides = _with_interactions(left.features, z, name), right.features
    if discrete and units is None:
        rows = np.arange(n)[:, None]
        statistics, resamples, how = permuted_norms(sides, rows, strata, count, key)
        resampling = f"{how} rows with equal {name}"
    else:
        resampling = f"sign flips of {'rows' if units is None else 'whole groups'}"
        units = np.arange(n) if units is None else units
        statistics, resamples = flipped_norms(*sides, units, count, key)
        statistics[:, 1:] *= variance_inflation(left, right, units)
    remark = f", less what {name} explains"
    return conclude_hsic(statistics, resamples, sides, hypothesis, resampling, remark)


def _with_interactions(features: KernelFeatures, z: Variable, name: str) -> KernelFeatures:
    """Add products with features of z, for a dependence whose sign changes with z."""
    leading = features.parts()[0][:, -_INTERACTING:]
    products = leading[:, :, None] * KernelFeatures.of(z, _Z_SCALES).values[:, None]
    values = np.hstack([features.values, products.reshape(len(leading), -1)])
    members = np.pad(features.members, ((0, 1), (0, products[0].size)))
    members[-1, features.values.shape[1] :] = 1
    return KernelFeatures(
        values, members, [*features.names, f"{features.names[0]} varying in {name}"]
    )
