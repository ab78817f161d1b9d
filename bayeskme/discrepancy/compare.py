"""Do two samples differ, by how much, and where?"""

from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.discrepancy.pooled import Design, relabelled_mmd_squared, rounding_error
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read_samples, read_weights
from bayeskme.numerics.precision import Array, is_traced, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import p_value, splits
from bayeskme.posteriors.bands import Spread, pointwise_critical, student_critical
from bayeskme.posteriors.witness import Witness


class Comparison(eqx.Module):
    """The result of `compare`.

    Attributes:
        mmd_squared: The unbiased estimate, which is negative when the samples are closer than
            chance would make them.
        p_value: From the permutation test that the distributions are equal.
        witness: The function posterior over μ_x - μ_y.
        null: The estimate under relabellings of the samples.
        scores: The witness at the rows of x and of y, each without its own unit.
    """

    mmd_squared: Array
    p_value: Array
    witness: Witness
    null: Array
    scores: tuple[Array, Array]
    influence: Spread  # of each unit on the estimate, to first order

    @property
    def kernel(self) -> Kernel:
        return self.witness.kernel

    def interval(self, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)` for the true MMD². It always holds the estimate.

        It is the set of values θ that the estimate is not too far from, when its variance is that
        of the null plus a part proportional to θ.
        """
        estimate, xp = self.mmd_squared, namespace(self.null)
        units = min(self.witness.first.observed, self.witness.second.observed)
        critical = student_critical(pointwise_critical(checks.probability(prob)), units - 1)
        noise = safe_sqrt(self.null.var())
        below, above = self.influence.bounds(critical, None)
        centre = xp.maximum(estimate, 0)

        def solve(signal_margin: Array, null_margin: Array, side: int) -> Array:
            """The θ with (centre - θ)² = null_margin² + slope θ."""
            slope = safe_divide(signal_margin**2, xp.maximum(estimate, noise))
            return (
                centre
                + slope / 2
                + side * safe_sqrt(slope**2 / 4 + slope * centre + null_margin**2)
            )

        skewed = xp.maximum(xp.quantile(self.null, (1 + prob) / 2), critical * noise)
        lower, upper = solve(below, skewed, -1), solve(above, critical * noise, 1)
        return xp.where(lower > 0, lower, xp.minimum(estimate, 0))[()], upper

    def over_represented(self, count: int = 5) -> Array:
        """Positions in x of the rows where x most exceeds y, the strongest first."""
        return (-self.scores[0]).argsort(stable=True)[: checks.count(count, "count")]

    def under_represented(self, count: int = 5) -> Array:
        """Positions in y of the rows where x falls most short of y, the strongest first."""
        return self.scores[1].argsort(stable=True)[: checks.count(count, "count")]

    def plot(self, ax: Any = None) -> Any:
        """Draw the witness and its band."""
        return self.witness.plot(ax)

    def __repr__(self) -> str:
        if is_traced(self):
            return "Comparison (traced)"
        lower, upper = self.interval()
        lines = [
            f"Comparison of x ({len(self.scores[0]):,} rows) with y ({len(self.scores[1]):,} rows)",
            f"p-value    {self.p_value:.3g} ({len(self.null):,} relabellings)",
            f"MMD²       {self.mmd_squared:.3g}, 95% interval [{lower:.3g}, {upper:.3g}]",
            f"more in x  rows {self.over_represented().tolist()} of x",
            f"more in y  rows {self.under_represented().tolist()} of y",
            f"kernel     {self.kernel}",
        ]
        if self.witness.matched:
            lines.append(
                f"design     {len(self.witness.matched[0])} labels in both samples: matched pairs"
            )
        if self.mmd_squared < 0:
            lines.insert(3, "           (unbiased, so below 0 when the samples are very alike)")
        return "\n  ".join(lines)


def compare(
    x: Any,
    y: Any,
    *,
    kernel: Kernel | None = None,
    groups: Any = None,
    num_permutations: int = 1999,
    key: Key = 0,
) -> Comparison:
    """Do two samples differ, by how much, and where?

    Args:
        x: The first sample.
        y: The second, with the same columns.
        kernel: None chooses one from the pooled rows, free of units.
        groups: A pair of label arrays for the independent units, each of which then gets the
            same weight. A label that appears in both samples is a matched pair.
        num_permutations: Relabellings for the p-value; all are used if there are fewer.
        key: Seeds the relabellings.
    """
    samples, schema = read_samples({"x": x, "y": y}, keep_float32=True)
    design = Design.read(groups, *map(len, samples))
    checks.count(num_permutations, "num_permutations")
    kernel = choose_kernel(kernel, samples, schema)
    xp, rows = namespace(samples, kernel), len(samples[0])
    gram = Gram(kernel, xp.concatenate(samples))
    in_x = np.arange(len(gram.x)) < rows
    sums = gram.times(design.row_weights[:, None] * np.stack([in_x, ~in_x], axis=1), design.units)
    first = splits(*design, num_permutations, key).first
    statistics = relabelled_mmd_squared(gram, design, first, sums.sum(axis=1))

    others = [len(np.unique(units)) - np.isin(design.units, units) for units in design]
    values = sums[:, 0] / others[0] - sums[:, 1] / others[1]
    plain = [
        Embedding(kernel, s.astype(float), read_weights(None, len(s)), schema) for s in samples
    ]
    witness = Witness.between(plain[0], plain[1], None if groups is None else list(design))
    return Comparison(
        statistics[0],
        p_value(statistics, rounding_error(gram, design)),
        witness,
        statistics[1:],
        (values[:rows], values[rows:]),
        _influence(values, design),
    )


def _influence(values: Array, design: Design) -> Spread:
    """How the units' first-order effects on MMD² vary, given the witness at each row."""
    xp, rows, effects = namespace(values), len(design.x), []
    parts, weights = xp.split(values, [rows]), np.split(design.row_weights, [rows])
    for sign, part, weight, count in zip((2, -2), parts, weights, design.counts, strict=True):
        effects.append(sign * weight * (part - weight @ part / count) / count)
    size = int(design.units.max()) + 1
    length = {} if xp is np else {"length": size}
    scaled = size * xp.bincount(design.units, xp.concatenate(effects), **length)
    return Spread(0.0, scaled.var(), scaled.min(), scaled.max(), size)
