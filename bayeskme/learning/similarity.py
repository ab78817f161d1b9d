"""Kernels between bags: an outer kernel applied to the inner products of their embeddings."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.learning.bags import Bags, read_bags
from bayeskme.learning.features import Landmarks
from bayeskme.learning.gram import inner_products, squared_norms, with_diagonal, with_self_pairs
from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.numerics.randomness import Key

OUTER_KERNELS = ("linear", "cosine", "polynomial", "gaussian")
ROUNDING = 1e-12  # of a matrix's size: smaller distances and eigenvalues count as 0
_LEAST_NORM = 1e-2  # of the median; a small bag's unbiased squared norm can be 0 or below


class Products(NamedTuple):
    """Inner products between two lists of bags, and the squared norms of each list."""

    values: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def squared_distances(self) -> np.ndarray:
        """Unbiased MMD², which can be negative."""
        return self.left[:, None] + self.right[None] - 2 * self.values


@dataclass(frozen=True)
class Reference:
    """Bags that others are compared with: exactly, or through the features of `landmarks`."""

    kernel: Kernel
    own: Products
    bags: Bags | np.ndarray
    landmarks: Landmarks | None

    @staticmethod
    def of(kernel: Kernel, bags: Bags, num_features: int | None, key: Key) -> "Reference":
        if num_features is None:
            values = inner_products(kernel, bags)
            norms = values.diagonal().copy()
            return Reference(kernel, Products(values, norms, norms), bags, None)
        checks.dense_size(len(bags), "A matrix between bags", "Use `BagFeatures`.")
        landmarks = Landmarks.spanning(kernel, bags, num_features, key)
        means, norms = landmarks.means_and_norms(bags)
        values = with_diagonal(means @ means.T, norms)
        return Reference(kernel, Products(values, norms, norms), means, landmarks)

    @property
    def plain_norms(self) -> np.ndarray:
        """The squared norms of the bags' own empirical embeddings, self-pairs included."""
        if not isinstance(self.bags, Bags):
            return (self.bags**2).sum(axis=1)
        return with_self_pairs(self.own.left, self.kernel, self.bags)

    def products(self, new: Bags) -> Products:
        """One row for each new bag."""
        if self.landmarks is None:
            values = inner_products(self.kernel, new, cast(Bags, self.bags))
            return Products(values, squared_norms(self.kernel, new), self.own.right)
        means, norms = self.landmarks.means_and_norms(new)
        return Products(means @ np.asarray(self.bags).T, norms, self.own.right)


@dataclass(frozen=True)
class Outer:
    """A kernel on embeddings. `unit` is a typical squared norm, or squared distance if Gaussian."""

    kind: str
    unit: Array
    width: Array = 1.0
    degree: int = 2

    @staticmethod
    def suiting(
        own: Products, kind: str, width: Array = 1.0, degree: int = 2, quantile: float = 0.5
    ) -> "Outer":
        """With that quantile of the bags' own positive sizes as the unit, or else 1."""
        sizes = abs(own.squared_distances() if kind == "gaussian" else own.left)
        positive, scale = sizes > ROUNDING * abs(own.values).max(), checks.positive(width, "width")
        if is_traced(sizes):
            fill = jnp.where(positive.any(), np.nan, 1)
            unit: Array = jnp.nanquantile(jnp.where(positive, sizes, fill), quantile)
        else:
            unit = float(np.quantile(sizes[positive], quantile)) if positive.any() else 1.0
        width = scale if is_traced(scale) else float(scale)
        return Outer(kind, unit, width, checks.count(degree, "degree"))

    def __call__(self, products: Products) -> Array:
        xp = namespace(products, self.width)
        if self.kind == "gaussian":
            distances = xp.maximum(products.squared_distances(), 0)
            return xp.exp(-distances / (2 * self.width**2 * self.unit))
        if self.kind == "polynomial":
            return (products.values / self.unit + 1) ** self.degree
        if self.kind == "cosine":
            left, right = (xp.maximum(n, _LEAST_NORM * self.unit) ** 0.5 for n in products[1:])
            return products.values / xp.outer(left, right)
        return products.values


def bag_gram(
    bags: Any,
    others: Any = None,
    *,
    kernel: Kernel | None = None,
    outer: str = "linear",
    width: float = 1.0,
    degree: int = 2,
    num_features: int | None = None,
    key: Key = 0,
) -> Array:
    """The matrix of similarities between bags, in which no point is paired with itself.

    A bag is an array, a frame, a NumPyro distribution or an `Embedding`. There is a row for each
    of `bags`, and a column for each of `others`, or else of `bags`. `kernel` compares points.
    `outer` is "linear" for ⟨μ, ν⟩, "cosine" for the same between unit embeddings, "polynomial"
    for (⟨μ, ν⟩ / median ‖μ‖² + 1)^degree, or "gaussian" for a Gaussian kernel of ‖μ - ν‖ whose
    lengthscale is `width` times the median distance. It is exact unless `num_features` is given.

    Every default comes from the columns' bags, so `bag_gram(test, train)` goes with
    `bag_gram(train)`. The latter can be slightly indefinite; the estimators correct for that.
    With `kernel` given, the exact matrix between bags of points traces.
    """
    checks.one_of(outer, "outer", OUTER_KERNELS)
    columns = read_bags(*((bags, "bags") if others is None else (others, "others")), traces=True)
    rows = None if others is None else read_bags(bags, like=columns.schema, traces=True)
    if kernel is None or num_features is not None or columns.gaussians or (rows and rows.gaussians):
        remedy = "Give `kernel`, bags of points and no `num_features`, or call it outside `jit`."
        checks.require_concrete(bags, others, kernel, what="`bag_gram`", remedy=remedy)
    kernel = columns.choose_kernel(kernel)
    if rows is not None and outer == "linear" and num_features is None:
        return inner_products(kernel, rows, columns)
    reference = Reference.of(kernel, columns, num_features, key)
    products = reference.own if rows is None else reference.products(rows)
    return Outer.suiting(reference.own, outer, width, degree)(products)
