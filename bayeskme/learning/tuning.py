"""Candidate kernels between bags, and the choice among them by leave-one-out error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import RidgeCV

from bayeskme.kernels.base import Kernel
from bayeskme.learning.bags import Bags
from bayeskme.learning.similarity import OUTER_KERNELS, Outer, Reference, positive_part
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key

SCALES = (1.0, 0.5, 2.0, 0.25)  # of the default lengthscale; a tie goes to the earlier one
_WIDTHS = (1.0, 0.5, 2.0)
_REGULARIZATIONS = np.logspace(-8, 1, 19)
_EXACT_POINTS = 5000
_MAX_BAGS = 5000  # each candidate costs an eigendecomposition


@dataclass(frozen=True)
class Chart:
    """Coordinates for bags whose dot products are a kernel's positive semi-definite part."""

    reference: Reference
    outer: Outer
    projection: np.ndarray

    def __call__(self, bags: Bags) -> np.ndarray:
        return self.outer(self.reference.products(bags)) @ self.projection


class Choice(NamedTuple):
    """A chart, the training bags' coordinates in it, and the ridge regression on those."""

    chart: Chart
    coordinates: np.ndarray
    ridge: RidgeCV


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


def chart(reference: Reference, outer: Outer) -> tuple[Chart, np.ndarray]:
    """The chart, and the reference bags' coordinates in it, scaled to a total variance of 1."""
    matrix = outer(reference.own).copy()
    if outer.kind == "linear":
        # This diagonal makes the matrix semi-definite and leaves every other entry as it is.
        # No prediction reads it, so a new bag's size still cannot shift its expected score.
        np.fill_diagonal(matrix, reference.plain_norms())
    values, vectors = positive_part(matrix)
    if not len(values):
        return Chart(reference, outer, np.zeros((len(vectors), 1))), np.zeros((len(vectors), 1))
    coordinates = vectors * values**0.5
    spread = max(coordinates.var(axis=0).sum(), 1e-12 * values.mean()) ** 0.5
    return Chart(reference, outer, vectors / values**0.5 / spread), coordinates / spread


def best_chart(
    candidates: Iterator[Reference],
    targets: np.ndarray,
    outer: str,
    degree: int,
    regularization: float | None = None,
) -> Choice:
    """The kernel under which ridge regression predicts each held-out bag's targets best."""
    checks.one_of(outer, "outer", ("auto", *OUTER_KERNELS))
    checks.enough_rows(len(targets), "y", 2, "fitting")
    grid = _REGULARIZATIONS
    if regularization is not None:
        grid = checks.positive(regularization, "regularization").reshape(1)

    def choices() -> Iterator[Choice]:
        for reference in candidates:
            for kind in ("linear", "gaussian") if outer == "auto" else (outer,):
                for width in _WIDTHS if kind == "gaussian" else (1.0,):
                    found, coordinates = chart(
                        reference, Outer.suiting(reference.own, kind, width, degree)
                    )
                    ridge = RidgeCV(len(targets) * grid).fit(coordinates, targets)
                    yield Choice(found, coordinates, ridge)

    return max(choices(), key=lambda choice: round(choice.ridge.best_score_, 9))
