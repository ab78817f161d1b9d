"""Do these samples come from the same distribution?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayeskme.discrepancy.design import Design, Slots
from bayeskme.discrepancy.relabelled import relabelled_mmd_squared
from bayeskme.discrepancy.result import Moments, TestResult, conclude
from bayeskme.kernels.families import Ladder, Listed
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read_samples
from bayeskme.numerics.pooling import Family, pooled_gram, pooled_sections
from bayeskme.numerics.precision import Array, in_float64, is_traced, namespace, safe_divide
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import relabellings
from bayeskme.numerics.robust import standardize

_EXACT_VALUES = 2e9  # kernel values; past this, the statistic uses landmarks
_PROBE_ROWS = 512


def two_sample_test(
    x: Any,
    y: Any,
    *more: Any,
    kernel: Any = None,
    method: str = "fuse",
    num_permutations: int = 1999,
    groups: Any = None,
    within_groups: bool = False,
    key: Key = 0,
) -> TestResult:
    """Test whether two or more samples come from the same distribution. The level is exact.

    Args:
        x: The first sample.
        y: The second, with the same columns.
        more: Further samples.
        kernel: One kernel or a list. None is Gaussian and Laplace kernels over a range of
            lengthscales, free of units.
        method: How kernels are combined: "fuse" (MMD-FUSE, a soft maximum) or "agg" (MMDAgg,
            the smallest p-value, over twice as many kernels).
        num_permutations: All are used if there are fewer.
        groups: One array of labels per sample; whole groups are then permuted, and a label in
            several samples is matched. An integer cuts each sample into blocks of that many
            consecutive rows, for time series.
        within_groups: Permute rows within each label instead, to compare like with like.
        key: Seeds the permutations.
    """
    named = {"x": x, "y": y} | {f"sample {i}": data for i, data in enumerate(more, 3)}
    samples, schema = read_samples(named, keep_float32=True)
    design = Design.read([len(sample) for sample in samples], list(named), groups, within_groups)
    checks.one_of(method, "method", ("fuse", "agg"))
    return run_two_sample_test(
        samples, schema, design, kernel, method == "agg", num_permutations, key
    )


def run_two_sample_test(
    samples: Sequence[Array],
    schema: Schema,
    design: Design,
    kernel: Any,
    aggregate: bool,
    count: int,
    key: Key,
) -> TestResult:
    """`two_sample_test` for clean samples."""
    slots = design.slots()
    resamples = relabellings(
        slots.sample, slots.stratum, checks.count(count, "num_permutations"), key
    )
    family, rows, probe, exact = _prepare(
        namespace(samples).concatenate(samples), schema, kernel, aggregate
    )
    if exact:
        gram = pooled_gram(family, rows, design.row_weights, slots.of_row, design.unit)
    else:
        gram = _landmark_gram(family, probe, rows, design, slots)
    statistics, rounding = relabelled_mmd_squared(gram, design, slots, resamples, rows.dtype)
    # For independent rows, moments from the rows themselves do not depend on order or key.
    moments = (
        _null_moments(family, probe, design)
        if exact and design.pieces == "rows" and len(family) > 1
        else None
    )
    single = "within-group MMD²" if design.within else "unbiased MMD²"
    name = single if len(family) == 1 else "MMDAgg" if aggregate else "MMD-FUSE"
    return conclude(
        statistics,
        rounding,
        hypothesis="the samples have the same distribution",
        method=name if exact else f"{name}, projected on {len(probe)} landmarks",
        resampling=f"permutations of {slots.description}",
        exhaustive=resamples.exhaustive,
        kernels=family.names(),
        handicaps=family.handicaps,
        moments=moments,
        aggregate=aggregate,
    )


def _prepare(
    pooled: Array, schema: Schema, kernel: Any, aggregate: bool
) -> tuple[Ladder | Listed, Array, Array, bool]:
    """The kernels, the rows that they read, a label-blind subset, and whether to be exact."""
    xp, n = namespace(pooled), len(pooled)
    size = 20 if aggregate else 10
    listed = None if kernel is None else Listed.of(kernel, schema)
    exact = (size if listed is None else len(listed)) * n**2 / 2 <= _EXACT_VALUES or is_traced(
        pooled, listed
    )
    if listed is not None:
        rows = pooled if all(k.stationary for k in listed.kernels) else pooled.astype(float)
        needs_probe = len(listed) > 1 or not exact
        return (
            listed,
            rows,
            rows[standardize(rows).representatives(_PROBE_ROWS)] if needs_probe else rows[:0],
            exact,
        )
    table = standardize(pooled)
    rows = (
        xp.where(schema.categorical, pooled, table.values)
        if schema.categorical.any()
        else table.values
    )
    probe = rows[table.representatives(_PROBE_ROWS)]
    # L1 distances are too slow to take between every row and landmark in many columns.
    laplaces = size // 2 if exact else 0
    ladder = Ladder.spanning(probe, schema, n, size // 2 + (not exact), laplaces)
    if xp is np and n > _PROBE_ROWS and np.abs(rows).max() < 1e3:
        rows = rows.astype(np.float32, order="C")
    return ladder, rows, probe, exact


def _landmark_gram(
    family: Family, landmarks: Array, rows: Array, design: Design, slots: Slots
) -> Array:
    """The slots' Gram matrix after projecting every row on the landmarks, which ignore labels."""
    sums = pooled_sections(
        family, landmarks.astype(rows.dtype), rows, design.row_weights, slots.of_row
    )
    mean = sums.sum(axis=2, keepdims=True) / slots.mass.sum()
    values, vectors = np.linalg.eigh(
        np.stack(in_float64(family.blocks, *[landmarks.astype(float)] * 2))
    )
    scaling = (np.maximum(values, 0) + 1e-7 * values[:, -1:] + 1e-300) ** -0.5
    features = scaling[..., None] * (vectors.swapaxes(1, 2) @ (sums - mean * slots.mass))
    gram = features.swapaxes(1, 2) @ features
    # Rows' pairings with themselves cannot be picked out, but the batches' scatter estimates them.
    scatter = 0.0
    for c in range(slots.sample.max() + 1):
        mass, part = slots.mass[slots.sample == c], features[..., slots.sample == c]
        scatter += ((part - part.sum(axis=2, keepdims=True) * mass / mass.sum()) ** 2 / mass).sum(
            axis=(1, 2)
        )
    return gram - np.multiply.outer(scatter / (len(slots.mass) - c - 1), np.diag(slots.mass))


def _null_moments(family: Family, probe: Array, design: Design) -> Moments:
    """The null's moments, from the spectrum of the centred Gram matrix of the probe rows."""
    xp, m, sizes = namespace(family, probe), len(probe), np.bincount(design.sample)
    off_diagonal = 1 - np.eye(m)
    blocks = xp.stack(in_float64(family.blocks, probe, probe)) * off_diagonal
    means = blocks.sum(axis=2, keepdims=True) / (m - 1)
    centred = (
        blocks - means - means.swapaxes(1, 2) + means.mean(axis=1, keepdims=True)
    ) * off_diagonal
    second, third = (centred**2).sum(axis=(1, 2)), (centred @ centred * centred).sum(axis=(1, 2))
    freedom, total = len(sizes) - 1, sizes.sum()
    scale = total * freedom / (sizes * (total - sizes)).sum() * 2
    deviation = scale * xp.sqrt(2 * second / (freedom * m * (m - 1)))
    skewness = 8 * safe_divide(third, (2 * second) ** 1.5) / freedom**0.5
    return Moments(0.0, deviation[:, None], skewness[:, None])
