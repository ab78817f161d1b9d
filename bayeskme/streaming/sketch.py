"""The embedding of data that never sits in memory, its error bars, and tests."""

from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.discrepancy.result import TestResult
from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.plots import plot_function
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel, require_kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import Array
from bayeskme.numerics.randomness import Key
from bayeskme.posteriors.bands import Spread
from bayeskme.posteriors.process import GaussianProcess
from bayeskme.streaming import significance
from bayeskme.streaming import summary as streamed

_MAX_POINTS = 2_000


class Sketch(GaussianProcess):
    """The posterior over an embedding at fixed points, from one pass. Make one with `sketch`.

    Queries `z` must be rows of `at`. There its mean, covariance and bounds are those of
    `posterior(x, strength=0)` on all of the rows. It can be pickled.
    """

    summary: streamed.Summary

    def merge(self, other: "Sketch") -> "Sketch":
        """The sketch of both sets of rows. Both need the same points and kernel."""
        return Sketch(self.summary.merged(_summary_of(other, Sketch)))

    @property
    def num_rows(self) -> int:
        """How many rows it has seen."""
        return self.summary.moments.size

    @property
    def embedding(self) -> Embedding:
        """The embedding of all rows: exact at the points, and everywhere up to 2,048 rows.

        Elsewhere it rests on 2,048 random rows, corrected by what is known at the points.
        """
        summary = self.summary
        summary.require_rows(1, "an embedding")
        shares = np.full(len(summary.sample), 1 / len(summary.sample))
        sample = Embedding(self.kernel, summary.sample, shares, self.schema)
        if len(shares) == self.num_rows:
            return sample
        features = summary.feature_map()
        correction = features @ (features.T @ (summary.moments.mean - sample.at(summary.points)))
        return sample + Embedding(self.kernel, summary.points, correction, self.schema)

    def two_sample_test(
        self, other: "Sketch", *, num_draws: int = 1999, key: Key = 0
    ) -> TestResult:
        """Test whether both sets of rows have the same distribution, as seen from the points.

        The p-value ranks the statistic among `num_draws` from its large-sample null distribution.
        """
        return significance.two_sample(self.summary, _summary_of(other, Sketch), num_draws, key)

    def plot(self, ax: Any = None) -> Any:
        """Draw the mean and its 95% band at the points."""
        fields = self.mean_at, self.band_at, self.sites, self.schema, self.label
        return plot_function(ax, *fields, between_points=False)

    @property
    def kernel(self) -> Kernel:
        return self.summary.kernels[0]

    @property
    def schema(self) -> Schema:
        return self.summary.schema

    @property
    def sites(self) -> Array:
        return self.summary.points

    def mean_at(self, z: Array) -> Array:
        return self._moments.mean[self._positions(z)]

    def variance_at(self, z: Array) -> Array:
        return self._spread_at(z).variance / (self.summary.worth + 1)

    def covariance_at(self, z: Array) -> Array:
        at = self._positions(z)
        return self._moments.scatter[np.ix_(at, at)] / (self.num_rows * (self.summary.worth + 1))

    def bounds_at(self, z: Array, critical: Array) -> tuple[Array, Array]:
        spread = self._spread_at(z)
        return spread.bounds_with_unseen(critical, self.kernel.bounds, spread.size)

    def _spread_at(self, z: Array) -> Spread:
        (size, mean, scatter, low, high), at = self._moments, self._positions(z)
        return Spread(
            mean[at], scatter.diagonal()[at] / size, low[at], high[at], self.summary.worth
        )

    @property
    def _moments(self) -> streamed.Moments:
        self.summary.require_rows(2, "an error bar")
        return self.summary.moments

    def _positions(self, z: Array) -> np.ndarray:
        checks.require_concrete(
            z, what="Looking up `z`", remedy="Use `.embedding(z)`, which traces."
        )
        # Adding 0 turns -0 into 0, whose bytes differ.
        known = {row.tobytes(): i for i, row in enumerate(self.sites + 0.0)}
        positions = np.array([known.get(row.tobytes(), -1) for row in z + 0.0])
        if (positions < 0).any():
            raise ValueError(
                f"{(positions < 0).sum()} row(s) of `z` are not among the sketch's points. Put "
                "them in `at`, or use `.embedding(z)`, which has no error bar."
            )
        return positions

    def _summary(self) -> Summary:
        return Summary(f"Sketch of {_describe(self.summary)}", {"kernel": self.kernel})


class DependenceSketch(Summarized, eqx.Module):
    """How two sets of columns vary together, from one pass. Make one with `dependence_sketch`."""

    summary: streamed.Summary

    def merge(self, other: "DependenceSketch") -> "DependenceSketch":
        """The sketch of both sets of rows. Both need the same points, columns and kernels."""
        return DependenceSketch(self.summary.merged(_summary_of(other, DependenceSketch)))

    def independence_test(self, *, num_draws: int = 1999, key: Key = 0) -> TestResult:
        """Test whether x and y are independent, as seen from the points.

        The p-value ranks the statistic among `num_draws` from its large-sample null distribution.
        """
        return significance.independence(self.summary, num_draws, key)

    def _summary(self) -> Summary:
        kernels = dict(zip("xy", self.summary.kernels, strict=True))
        return Summary(f"Dependence sketch of {_describe(self.summary)}", kernels)


def sketch(batches: Any, at: Any, *, kernel: Kernel | None = None) -> Sketch:
    """Summarise independent rows in one pass, in memory that does not grow with their number.

    Args:
        batches: An iterator or list of arrays or frames, in any order; or a single one.
        at: The rows where the embedding and its error bars are wanted, at most 2,000. For a
            test they should be spread over the data, like those of `sample_rows`.
        kernel: None is the default for the rows of `at`, so that all parts get the same one.
    """
    points, schema = _read_points(at)
    chosen = choose_kernel(kernel, [points], schema)
    fixed = _without_scale(points, schema) & (kernel is None)
    return Sketch(streamed.Summary.of(batches, [chosen], points, schema, fixed))


def dependence_sketch(
    batches: Any, at: Any, *, x: Any, y: Any, kernel: Any = None
) -> DependenceSketch:
    """Summarise in one pass how the columns `x` and `y` of independent rows vary together.

    Args:
        batches: An iterator or list of arrays or frames, in any order; or a single one.
        at: At most 2,000 rows spread over the data, like those of `sample_rows`. Half of them
            serve `x`, and half `y`.
        x: A column's name or position, or a list of them.
        y: The other columns.
        kernel: One kernel for both sides, or a pair. None is the default for the rows of `at`.
    """
    points, schema = _read_points(at)
    checks.enough_rows(len(points), "at", 2, "x and y to have a point each")
    given = checks.pair(kernel, "kernel") if isinstance(kernel, tuple | list) else (kernel, kernel)
    kernels, fixed = [], np.zeros(schema.width, bool)
    for name, side, own in zip("xy", (x, y), given, strict=True):
        columns: Sequence[Hashable] = side if isinstance(side, list | tuple) else [side]
        positions = [schema.position(column, name) for column in columns]
        if own is None:
            own = choose_kernel(None, [points[:, positions]], schema.select(positions))
            fixed[positions] = _without_scale(points, schema)[positions]
        kernels.append(require_kernel(own).on(*columns).bind(schema))
    return DependenceSketch(streamed.Summary.of(batches, kernels, points, schema, fixed))


def _read_points(at: Any) -> tuple[np.ndarray, Schema]:
    points, schema = read(at, "at")
    checks.require_concrete(points, what="A sketch")
    checks.dense_size(len(points), "`at`", "A few hundred points serve most data.", _MAX_POINTS)
    return points, schema


def _without_scale(points: np.ndarray, schema: Schema) -> np.ndarray:
    return (points == points[0]).all(axis=0) & ~schema.nominal


def _summary_of(other: Any, kind: type) -> streamed.Summary:
    if not isinstance(other, kind):
        raise TypeError(f"`other` must be a {kind.__name__}, not {type(other).__name__}.")
    return other.summary  # type: ignore[attr-defined]


def _describe(summary: streamed.Summary) -> str:
    rows, width = summary.moments.size, summary.schema.width
    copies = f" (with copies, worth {summary.worth:,.0f})" * (summary.worth < rows)
    return f"{rows:,} rows{copies} of {width} column(s), at {len(summary.points):,} points"
