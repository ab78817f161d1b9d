"""Candidate kernels between bags, and their blend by leave-one-out error."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.learning.bags import Bags
from bayeskme.learning.similarity import OUTER_KERNELS, Outer, Reference, positive_part
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key

SCALES = (1.0, 0.5, 2.0, 0.25)  # of the default lengthscale; a tie goes to the earlier one
REGULARIZATIONS = np.logspace(-8, 1, 19)

_WIDTHS = (1.0, 0.5, 2.0)
_EXACT_POINTS = 5000
_MAX_BAGS = 5000  # each candidate costs an eigendecomposition
_MOST_BLENDED = 6


class BagChart(NamedTuple):
    """A kernel's positive semi-definite part, scaled to variance 1 over the reference bags.

    Their coordinates are `vectors * roots`, and a new bag's are its kernel row times `projection`.
    """

    reference: Reference
    outer: Outer
    vectors: np.ndarray
    roots: np.ndarray
    projection: np.ndarray

    @staticmethod
    def of(reference: Reference, outer: Outer) -> "BagChart":
        matrix = outer(reference.own).copy()
        if outer.kind == "linear":
            # This diagonal makes the matrix semi-definite and leaves every other entry as it is.
            # No prediction reads it, so a new bag's size still cannot shift its expected score.
            np.fill_diagonal(matrix, reference.plain_norms)
        values, vectors = positive_part(matrix)
        variance = vectors.var(axis=0) @ values
        if variance <= 1e-12 * values.sum():  # the kernel cannot tell the bags apart
            nothing = np.zeros((len(vectors), 1))
            return BagChart(reference, outer, nothing, np.zeros(1), nothing)
        spread = variance**0.5
        roots = np.sqrt(values)
        return BagChart(reference, outer, vectors, roots / spread, vectors / (roots * spread))

    def held_out_error(self, targets: np.ndarray, penalties: np.ndarray) -> float:
        """The least leave-one-out error of ridge regression with a free intercept."""
        shrinkage = self.roots**2 / (self.roots**2 + penalties[:, None])
        columns = np.column_stack([np.ones(len(targets)), targets - targets.mean(axis=0)])
        rest = columns - self.vectors @ (shrinkage[..., None] * (self.vectors.T @ columns))
        level = rest[..., :1] / rest[..., :1].sum(axis=1, keepdims=True)
        residuals = rest[..., 1:] - level * rest[..., 1:].sum(axis=1, keepdims=True)
        unexplained = 1 - shrinkage @ self.vectors.T**2 - (level * rest[..., :1])[..., 0]
        errors = (residuals / np.maximum(unexplained, 1e-13)[..., None]) ** 2
        return float(errors.mean(axis=(1, 2)).min())


@dataclass(frozen=True)
class Blend:
    """Coordinates for bags, whose dot products are a weighted sum of kernels: the best first."""

    charts: list[BagChart]
    weights: np.ndarray

    @staticmethod
    def suiting(
        candidates: Iterator[Reference],
        targets: np.ndarray,
        outer: str,
        degree: int,
        regularizations: np.ndarray = REGULARIZATIONS,
    ) -> "Blend":
        """Weigh kernels by how well ridge regression predicts each held-out bag's targets."""
        checks.one_of(outer, "outer", ("auto", *OUTER_KERNELS))
        checks.enough_rows(count := len(targets), "y", 2, "fitting")
        charts = (
            BagChart.of(reference, Outer.suiting(reference.own, kind, width, degree))
            for reference in candidates
            for kind in (("linear", "gaussian") if outer == "auto" else (outer,))
            for width in (_WIDTHS if kind == "gaussian" else (1.0,))
        )
        scored = ((round(c.held_out_error(targets, count * regularizations), 9), c) for c in charts)
        best = heapq.nsmallest(_MOST_BLENDED, scored, key=lambda pair: pair[0])
        weights = blend_weights([error for error, _ in best], count)
        return Blend([chart for _, chart in best[: len(weights)]], weights)

    @property
    def coordinates(self) -> np.ndarray:
        """Those of the training bags."""
        return self._joined([chart.vectors * chart.roots for chart in self.charts])

    def __call__(self, bags: Bags) -> np.ndarray:
        distinct = {id(chart.reference): chart.reference for chart in self.charts}
        products = {key: reference.products(bags) for key, reference in distinct.items()}
        return self._joined(
            [c.outer(products[id(c.reference)]) @ c.projection for c in self.charts]
        )

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.hstack([part * w**0.5 for part, w in zip(parts, self.weights, strict=True)])


def blend_weights(errors: Sequence[float], count: int) -> np.ndarray:
    """Weights for the leading candidates, from their sorted errors on `count` held-out examples.

    Among few examples the single best is largely the luckiest. The weights are the errors'
    Gaussian likelihood, at half strength; negligible ones are left off the end.
    """
    floored = np.maximum(errors, 1e-300)
    weights = (floored[0] / floored) ** (count / 4)
    weights = weights[weights > 0.02]
    return weights / weights.sum()


def point_kernels(kernel: Kernel | None, bags: Bags, scales: Sequence[float]) -> list[Kernel]:
    """The user's kernel alone, or the default at each scale."""
    return [bags.choose_kernel(kernel, s) for s in (scales if kernel is None else [1.0])]


def references(
    kernels: Sequence[Kernel], bags: Bags, num_features: int | str | None, key: Key
) -> Iterator[Reference]:
    """The bags under each kernel. "auto" is exact while that is quick, else 256 features."""
    if len(bags) > _MAX_BAGS:
        raise ValueError(
            f"`bags` holds {len(bags):,} bags, over the limit of {_MAX_BAGS:,}. Put `BagFeatures` "
            "before a linear model in a pipeline instead."
        )
    if isinstance(num_features, str):
        checks.one_of(num_features, "num_features", ["auto"])
        num_features = None if len(bags.points) <= _EXACT_POINTS else 256
    return (Reference.of(kernel, bags, num_features, key) for kernel in kernels)
