"""Do two samples differ, by how much, and where?"""

from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.discrepancy.design import Design
from bayeskme.discrepancy.effect import Effect, disjoint_parts, sum_by_unit, value_range
from bayeskme.discrepancy.relabelled import relabelled_mmd_squared
from bayeskme.discrepancy.result import TestResult
from bayeskme.discrepancy.two_sample import run_two_sample_test
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.families import Listed
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read_samples, read_weights
from bayeskme.numerics.pooling import pooled_gram
from bayeskme.numerics.precision import Array, is_traced, namespace, safe_sqrt
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.resampling import relabellings
from bayeskme.posteriors.witness import Witness

_EXACT_ROWS = 40_000  # beyond this, MMD² is a mean over disjoint sets of rows
_PART_ROWS = 8192


class Comparison(eqx.Module):
    """The result of `compare`.

    Attributes:
        test: The `two_sample_test` that gives the p-value.
        witness: The function posterior over μ_x - μ_y.
        scores: The witness at the rows of x and of y, each without its own unit.
        parts: How many disjoint sets of rows `mmd_squared` is a mean over; 1 up to 40,000 rows.
    """

    test: TestResult
    effect: Effect
    witness: Witness
    scores: tuple[Array, Array]
    parts: int = eqx.field(static=True)

    @property
    def mmd_squared(self) -> Array:
        """The unbiased estimate: negative when the samples are closer than chance predicts."""
        return self.effect.estimate

    @property
    def p_value(self) -> Array:
        return self.test.p_value

    @property
    def kernel(self) -> Kernel:
        """The kernel of `mmd_squared` and the witness."""
        return self.witness.kernel

    def interval(self, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)` for the true MMD². It always holds the estimate."""
        return self.effect.interval(prob)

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
            f"p-value    {self.p_value:.3g} ({self.test.resampling})",
            f"MMD²       {self.mmd_squared:.3g}, 95% interval [{lower:.3g}, {upper:.3g}]",
            f"more in x  rows {self.over_represented().tolist()} of x",
            f"more in y  rows {self.under_represented().tolist()} of y",
            f"kernel     {self.kernel}",
        ]
        if self.witness.matched:
            lines.append(
                f"design     {len(self.witness.matched[0])} labels in both samples: matched pairs"
            )
        if self.parts > 1:
            lines.insert(3, f"           (averaged over {self.parts} disjoint sets of rows)")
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
        kernel: None chooses one from the pooled rows, free of units, and takes the p-value from
            a range of lengthscales.
        groups: A pair of label arrays for the independent units, each of which then gets the
            same weight. A label that appears in both samples is a matched pair.
        num_permutations: Relabellings for the p-value; all are used if there are fewer.
        key: Seeds the relabellings.
    """
    samples, schema = read_samples({"x": x, "y": y}, keep_float32=True)
    design = Design.read([len(sample) for sample in samples], ["x", "y"], groups)
    chosen, rows = choose_kernel(kernel, samples, schema), len(samples[0])
    test = run_two_sample_test(samples, schema, design, kernel, False, num_permutations, key)
    pooled = Gram(chosen, namespace(samples).concatenate(samples)).x
    whole = len(pooled) <= _EXACT_ROWS or is_traced(pooled, chosen)
    # Each part needs its share of both samples.
    count = min(-(-len(pooled) // _PART_ROWS), design.overlap.diagonal().min() // 64)
    parts = disjoint_parts(design.unit, 1 if whole else count)
    effects, values = zip(
        *(_measure(chosen, pooled[part], design.take(part)) for part in parts), strict=True
    )
    scores = namespace(values).concatenate(values)[np.argsort(np.concatenate(parts))]
    first, second = (
        Embedding(chosen, s.astype(float), read_weights(None, len(s)), schema) for s in samples
    )
    witness = Witness.between(
        first, second, None if groups is None else np.split(design.unit, [rows])
    )
    return Comparison(
        test, Effect.average(effects), witness, (scores[:rows], scores[rows:]), len(parts)
    )


def _measure(kernel: Kernel, pooled: Array, design: Design) -> tuple[Effect, Array]:
    """The unbiased MMD², and the witness at each row without its own unit."""
    slots, weights, counts = design.slots(), design.row_weights, design.overlap.diagonal()
    gram = pooled_gram(Listed((kernel,)), pooled, weights, slots.of_row, design.unit)
    resamples = relabellings(slots.sample, slots.stratum, 399, 0)
    statistics = relabelled_mmd_squared(gram, design, slots, resamples, pooled.dtype)[0][0]

    member = design.sample[:, None] == np.arange(2)
    present = np.column_stack([np.isin(design.unit, design.unit[column]) for column in member.T])
    shares = weights[:, None] * member
    values = (Gram(kernel, pooled).times(shares, design.unit) / (counts - present)) @ np.array(
        [1.0, -1.0]
    )
    deviations = values - member @ (values @ shares / counts)
    influence = sum_by_unit(deviations * (shares @ (np.array([2, -2]) / counts)), design.unit)
    noise, degrees = safe_sqrt(statistics[1:].var()), int(counts.min()) - 1
    return Effect(statistics[0], noise, influence, degrees, 2 * value_range(kernel)), values
