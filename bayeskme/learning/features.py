"""Shared features for bags: each embedding's coordinates in the span of a few landmarks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from bayeskme.kernels.base import Kernel
from bayeskme.learning.bags import Bags, read_bags
from bayeskme.learning.gram import closed_forms, without_self_pairs
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.randomness import Key, subset

_CANDIDATES = 4096  # points that landmarks are drawn from
_BLOCK = 2**17  # kernel values at a time: few enough for NumPy, so that nothing compiles


@dataclass(frozen=True)
class Landmarks:
    """The Nyström map φ(x) = k(x, points) @ whitener, with φ(x)ᵀφ(y) near k(x, y)."""

    kernel: Kernel
    points: np.ndarray
    whitener: np.ndarray

    @staticmethod
    def spanning(kernel: Kernel, bags: Bags, size: int, key: Key = 0) -> "Landmarks":
        """At most `size` landmarks; fewer if they already reproduce the kernel."""
        size = checks.count(size, "num_features")
        points = bags.balanced_points()
        points = points[subset(len(points), max(_CANDIDATES, 2 * size))]
        factor = pivoted_cholesky(Gram(kernel, points), max_rank=size, key=key)
        inverse = scipy.linalg.solve_triangular(factor.root, np.eye(factor.rank), lower=True)
        return Landmarks(kernel, points[factor.pivots], inverse.T)

    def means(self, bags: Bags) -> np.ndarray:
        """One row of features for each bag."""
        sums = np.zeros((len(bags), len(self.points)))
        for rows, sections in self._sections(bags):
            bags.add_sums(sums, rows, sections)
        for i, embedding in closed_forms(self.kernel, bags).items():
            sums[i] = embedding.at(self.points)
        return sums @ self.whitener

    def squared_norms(self, bags: Bags, means: np.ndarray) -> np.ndarray:
        """The squared norms of `means`, without each point's product with itself."""
        diagonals = np.zeros(len(bags))
        for rows, sections in self._sections(bags):
            features = sections @ self.whitener
            bags.add_sums(diagonals, rows, np.einsum("ij,ij->i", features, features))
        return without_self_pairs((means**2).sum(axis=1), diagonals, bags)

    def within_covariance(self, bags: Bags, means: np.ndarray) -> np.ndarray:
        """The covariance of one point's features about its bag's, averaged over sampled bags."""
        informative = bags.sampled & (bags.sizes > 1)
        shares = informative / np.maximum(bags.sizes - 1, 1) / max(informative.sum(), 1)
        total = np.zeros((len(self.points),) * 2)
        for rows, sections in self._sections(bags):
            slots = bags.slots[rows]
            deviations = (sections @ self.whitener - means[slots]) * shares[slots, None] ** 0.5
            total += deviations.T @ deviations
        return total

    def _sections(self, bags: Bags) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(1, _BLOCK // len(self.points))
        for at in range(0, len(bags.points), step):
            rows = slice(at, at + step)
            yield rows, Gram(self.kernel, bags.points[rows], self.points).dense()


class BagFeatures(TransformerMixin, BaseEstimator):
    """Turn each bag into a row of at most `num_features` numbers, for any model to follow.

    The dot product of two rows is near the inner product of the bags' embeddings. `scale`
    multiplies the default kernel's lengthscale. The cost is linear in the number of points.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        scale: float = 1.0,
        num_features: int = 256,
        key: Key = 0,
    ) -> None:
        self.kernel, self.scale, self.num_features, self.key = kernel, scale, num_features, key

    def fit(self, bags: Any, y: Any = None) -> Self:
        """Choose the kernel and the landmarks. `y` is not used."""
        bags = read_bags(bags)
        self.kernel_ = bags.choose_kernel(self.kernel, float(checks.positive(self.scale, "scale")))
        self.landmarks_ = Landmarks.spanning(self.kernel_, bags, self.num_features, self.key)
        self.schema_ = bags.schema
        return self

    def transform(self, bags: Any) -> np.ndarray:
        """The features, with one row for each bag."""
        check_is_fitted(self)
        return self.landmarks_.means(read_bags(bags, like=self.schema_))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Names for the columns, so that `set_output` can return frames."""
        check_is_fitted(self)
        return np.array([f"embedding{j}" for j in range(len(self.landmarks_.points))], object)
