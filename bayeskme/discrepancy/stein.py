"""Do these draws follow this density, known only up to a constant?"""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayeskme.discrepancy.design import read_units
from bayeskme.discrepancy.result import TestResult, conclude
from bayeskme.discrepancy.scores import Scored, read_scored
from bayeskme.discrepancy.serial import autocorrelation_time, correlation_length, share_within
from bayeskme.discrepancy.stein_kernel import SteinKernels
from bayeskme.numerics import checks
from bayeskme.numerics.copies import copy_labels
from bayeskme.numerics.folds import consecutive_folds
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.pooling import pooled_gram
from bayeskme.numerics.precision import Array
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import quadratic_forms, sign_flips
from bayeskme.numerics.row_labels import same_rows

_MULTIPLES = (2.0, 0.8, 0.3)  # of the median distance
_EXACT_ROWS = 5_000  # past this, the statistic uses landmarks
_MAX_ROWS = 200_000  # of `ksd_squared`
_LEAST_ROWS = 20
_LEAST_BLOCKS = 12  # which have 2,048 distinct sign flips
_MAX_SLOTS = 256
_BLOCK_TIMES = 5  # autocorrelation times in a block
_STUCK_STAYS = 50  # median stays in one place; a geometric stay outlasts that once in 2⁵⁰
_STUCK_SHARE = 1 / 64  # of the draws; a shorter stay cannot be a whole chain, and matters little
_CHANCE_TIME = 10  # an autocorrelation time that a few independent draws can show by chance


def ksd_squared(
    draws: Any,
    target: Any,
    *,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    kernel: Any = None,
    unbiased: bool = True,
) -> Array:
    """The squared kernel Stein discrepancy of the draws from the target, over all pairs.

    The arguments are those of `stein_test`; the default kernel is the inverse multiquadric at the
    median distance. The estimate is unbiased only for independent draws, and can be negative.
    Time grows with the square of the draws, which are limited to 200,000. It works under
    `jit`, `grad` and `vmap`, in the draws, the kernel and whatever the target depends on.
    """
    scored = read_scored(draws, target, model_args, model_kwargs)
    n = len(scored.points)
    checks.enough_rows(n, "draws", 1 + unbiased, "this estimate of the Stein discrepancy")
    checks.few_pairs(n, "`ksd_squared`", _MAX_ROWS, "Thin the draws, or use `stein_test`.")
    family, rows, _ = SteinKernels.of(scored, kernel, (1.0,))
    total = Gram(family, rows).quadratic(np.ones(n), np.arange(n) if unbiased else None)
    return total / (n * (n - 1.0 * unbiased))


def stein_test(
    draws: Any,
    target: Any,
    *,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    kernel: Any = None,
    num_permutations: int = 1999,
    groups: Any = None,
    key: Key = 0,
) -> TestResult:
    """Test whether the draws follow the target. They may be autocorrelated.

    Args:
        draws: An array, a frame, a dict of arrays or ArviZ output, with or without a leading axis
            of chains. Keep them in the order in which they were drawn.
        target: A NumPyro model or distribution, tested in unconstrained space; or a JAX function
            from one draw to its log density, smooth on all real numbers. It gets a dict if the
            draws are a dict or ArviZ output, and otherwise an array in the order of the columns.
            One that looks a frame's columns up by name gets a dict too.
        model_args: The model's arguments, observed data included.
        model_kwargs: Its keyword arguments.
        kernel: An `InverseMultiquadric` or a `Gaussian`. None fuses three inverse multiquadrics,
            free of units.
        num_permutations: The number of sign flips.
        groups: A label per draw for the independent units, or the length of consecutive blocks.
            None chooses the length from the autocorrelation.
        key: Seeds the sign flips.
    """
    count = checks.count(num_permutations, "num_permutations")
    same_rows(draws=draws, groups=groups)
    scored = read_scored(draws, target, model_args, model_kwargs)
    checks.require_concrete(scored, kernel, key, what="`stein_test`")
    return run_stein_test(scored, kernel, groups, count, key)


def run_stein_test(scored: Scored, kernel: Any, groups: Any, count: int, key: Key) -> TestResult:
    """`stein_test` for draws whose scores are known."""
    n = len(scored.points)
    checks.enough_rows(n, "draws", _LEAST_ROWS, "a Stein test")
    family, rows, names = SteinKernels.of(scored, kernel, _MULTIPLES)
    _refuse_stuck(scored.points)
    if groups is None or isinstance(groups, numbers.Integral):
        rows = _beside_originals(rows, scored.points)
    blocks = _Blocks.choose(rows) if groups is None else _Blocks.read(groups, n)
    slots, exact = blocks.slots, n <= _EXACT_ROWS
    if exact:
        gram = pooled_gram(family, rows, np.ones(n), slots, slots)
    else:
        gram = family.landmark_gram(rows, slots)
    sizes = np.bincount(slots).astype(float)
    apart = np.abs(np.subtract.outer(*[np.arange(len(sizes))] * 2)) > blocks.reach
    gram = gram * apart / (sizes @ apart @ sizes)
    signs = sign_flips(len(sizes), count, key)
    statistics = quadratic_forms(gram, signs.columns)
    statistics[:, 1:] /= blocks.share
    result = conclude(
        statistics,
        30 * np.finfo(float).eps * np.abs(gram).sum(axis=(1, 2)),
        hypothesis="the draws follow the target",
        method=f"{'fused ' * (len(family) > 1)}KSD²{' on landmarks' * (not exact)}",
        resampling=f"sign flips of {blocks.description}",
        exhaustive=signs.exhaustive,
        kernels=names,
    )
    if blocks.time <= max(n / _LEAST_BLOCKS, _CHANCE_TIME):
        return result
    problem = (
        f"The {n:,} draws are worth only about {n / blocks.time:.0f} independent ones. Run the "
        "sampler for longer, and check that every chain moves and that the chains agree."
    )
    return replace(result, problems=(problem,))


def _refuse_stuck(points: np.ndarray) -> None:
    """A chain that stands still looks like strong autocorrelation, which would excuse it."""
    n = len(points)
    for column in points.T:
        starts = np.flatnonzero(np.diff(column, prepend=np.nan, append=np.nan))
        stays = np.diff(starts)
        # Where there are hardly any stays, their median says nothing of a working chain.
        usual = np.median(stays) if len(stays) >= _LEAST_ROWS else 1
        if stays.max() >= max(_STUCK_STAYS * usual, _STUCK_SHARE * n) and len(stays) > 1:
            raise ValueError(
                f"`draws` keep one value for {stays.max():,} draws in a row, from draw "
                f"{starts[stays.argmax()]:,} of {n:,} (chain after chain). A chain is stuck, so "
                "they do not follow a density. Retune the sampler, or start that chain elsewhere."
            )


def _beside_originals(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The rows with each copy moved next to its original, so that they share a block.

    Copies are kept, since after importance resampling they are the weights.
    """
    if (labels := copy_labels(points)) is None:
        return rows
    return rows[np.argsort(np.unique(labels, return_index=True)[1][labels], kind="stable")]


class _Blocks(NamedTuple):
    """Each draw's slot. Pairs of slots at most `reach` apart may be dependent, and are dropped."""

    slots: np.ndarray
    reach: int
    share: float  # of the long-run variance that lies within slots, and so is seen by flips
    description: str
    time: float = 1.0  # of autocorrelation, where it was measured

    @staticmethod
    def choose(rows: np.ndarray) -> "_Blocks":
        n, time = len(rows), autocorrelation_time(rows)
        blocks = n / (_BLOCK_TIMES * correlation_length(time))
        size = int(np.clip(blocks, _LEAST_BLOCKS, min(n, _MAX_SLOTS)))
        words = f"{size} blocks of about {n / size:.0f} draws (autocorrelation time {time:.3g})"
        return _Blocks(consecutive_folds(n, size), 1, share_within(n / size, time), words, time)

    @staticmethod
    def read(groups: Any, n: int) -> "_Blocks":
        units, serial = read_units(groups, n), isinstance(groups, numbers.Integral)
        found, least = int(units.max()) + 1, 2 + serial
        if found < least:
            raise ValueError(f"`groups` makes {found} unit(s), but needs at least {least}.")
        size = min(found, _MAX_SLOTS)
        what = f"blocks of about {n / size:.0f} draws" if serial else "sets of whole groups"
        return _Blocks(units * size // found, int(serial), 1.0, f"{size} {what}")
