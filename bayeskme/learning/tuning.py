"""Candidate kernels between bags, and their blend by leave-one-out error."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.learning.bags import Bags
from bayeskme.learning.gram import with_diagonal
from bayeskme.learning.similarity import OUTER_KERNELS, ROUNDING, Outer, Reference
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key
from bayeskme.regression.features import intercept
from bayeskme.regression.path import RidgePath

SCALES = (1.0, 0.5, 2.0, 0.25)  # of the default lengthscale; a tie goes to the earlier one
REGULARIZATIONS = np.logspace(-8, 1, 19)  # for a kernel of variance 1

_WIDTHS = (1.0, 0.5, 2.0)  # of the median distance between embeddings
_EXACT_POINTS, _AUTO_FEATURES = 5000, 256  # the exact cost is quadratic in the points
_MAX_BAGS = 5000  # each candidate costs an eigendecomposition
_MOST_BLENDED = 6  # each one adds its cost to every prediction
_NEGLIGIBLE = 0.02  # of the best candidate's weight


class BagComponents(NamedTuple):
    """Kernel PCA of the reference bags, without negative eigenvalues, scaled to variance 1.

    Their coordinates are `vectors * roots`, and a new bag's are (its kernel row - centre) @
    projection.
    """

    reference: Reference
    outer: Outer
    vectors: np.ndarray
    roots: np.ndarray
    projection: np.ndarray
    centre: np.ndarray | float = 0.0

    @staticmethod
    def scored(
        reference: Reference, outer: Outer, targets: np.ndarray, penalties: np.ndarray
    ) -> tuple[float, "BagComponents"]:
        """The least leave-one-out error of a ridge regression on them, and the components."""
        matrix = outer(reference.own)
        if outer.kind == "linear":
            # This diagonal makes the matrix semi-definite and leaves every other entry as it is.
            # No prediction reads it, so a new bag's size still cannot shift its expected score.
            matrix = with_diagonal(matrix, reference.plain_norms)
        path = RidgePath.from_gram(matrix, trend=intercept(matrix))
        values = path.values * (path.values > ROUNDING * matrix.trace())
        variance = values.sum() / len(matrix) or 1.0
        errors = replace(path, values=values / variance).held_out_errors(targets, penalties)
        kept = slice(-(np.count_nonzero(values) or 1), None)  # eigenvalues are in rising order
        vectors, roots = path.vectors[:, kept].copy(), np.sqrt(values[kept] / variance)
        return errors.sum(axis=1).min() / targets.size, BagComponents(
            reference, outer, vectors, roots, path.loadings[:, kept] * roots, path.overlap[0]
        )


@dataclass(frozen=True)
class Blend:
    """Coordinates for bags, whose dot products are a weighted sum of kernels: the best first."""

    charts: list[BagComponents]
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
        kinds = ("linear", "gaussian") if outer == "auto" else (outer,)
        scored = (
            BagComponents.scored(bags, replace(base, width=width), targets, count * regularizations)
            for bags in candidates
            for base in [Outer.suiting(bags.own, kind, degree=degree) for kind in kinds]
            for width in (_WIDTHS if base.kind == "gaussian" else (1.0,))
        )
        best = heapq.nsmallest(_MOST_BLENDED, scored, key=lambda pair: round(pair[0], 9))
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
            [(c.outer(products[id(c.reference)]) - c.centre) @ c.projection for c in self.charts]
        )

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.hstack([part * w**0.5 for part, w in zip(parts, self.weights, strict=True)])


def blend_weights(errors: Sequence[float], count: int) -> np.ndarray:
    """Weights for the leading candidates, from their sorted errors on `count` held-out examples.

    Among few examples the single best is largely the luckiest. The weights are the errors'
    Gaussian likelihood, error^(-count / 2), at half strength because the errors are dependent.
    Negligible ones are left off the end.
    """
    floored = np.maximum(errors, np.finfo(float).tiny)
    weights = (floored[0] / floored) ** (count / 4)
    weights = weights[weights > _NEGLIGIBLE]
    return weights / weights.sum()


def point_kernels(kernel: Kernel | None, bags: Bags, scales: Sequence[float]) -> list[Kernel]:
    """The user's kernel alone, or the default at each scale."""
    return [bags.choose_kernel(kernel, s) for s in (scales if kernel is None else [1.0])]


def references(
    kernels: Sequence[Kernel], bags: Bags, num_features: int | str | None, key: Key
) -> Iterator[Reference]:
    """The bags under each kernel. "auto" is exact while that is quick."""
    if len(bags) > _MAX_BAGS:
        raise ValueError(
            f"`bags` holds {len(bags):,} bags, over the limit of {_MAX_BAGS:,}. Put `BagFeatures` "
            "before a linear model in a pipeline instead."
        )
    if isinstance(num_features, str):
        checks.one_of(num_features, "num_features", ["auto"])
        num_features = None if len(bags.points) <= _EXACT_POINTS else _AUTO_FEATURES
    return (Reference.of(kernel, bags, num_features, key) for kernel in kernels)
