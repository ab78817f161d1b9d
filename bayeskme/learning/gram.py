"""Exact inner products between the embeddings of bags.

A point paired with itself would add about 1/n to a sampled bag's squared norm, so that small bags
would look unlike large ones from the same distribution. Those pairs are left out. A bag of one
point has no other pair, and counts as a point mass.
"""

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.families import Listed
from bayeskme.kernels.gaussian_means import has_gaussian_mean
from bayeskme.learning.bags import Bags
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.pooling import pooled_gram
from bayeskme.numerics.precision import Array, is_traced, namespace

_MAX_PAIRS = 1e12
_SHARED_ROWS = 128  # smaller bags share a tile, since a call costs more than their own pairs do
_COMPILED_PAIRS = 5e7  # below this, NumPy finishes before the tiles would have compiled


def inner_products(kernel: Kernel, bags: Bags, others: Bags | None = None) -> Array:
    """⟨μ_i, μ_j⟩ for each pair of bags, under a bound kernel.

    Without `others`, the diagonal is `squared_norms`, which can leave the matrix indefinite.
    """
    right = bags if others is None else others
    checks.dense_size(max(len(bags), len(right)), "A matrix between bags", "Use `BagFeatures`.")
    if (pairs := len(bags.points) * len(right.points)) > _MAX_PAIRS:
        raise ValueError(
            f"Exact products between these bags need {pairs:.1e} pairs of points, over the limit "
            f"of {_MAX_PAIRS:.0e}. Use `num_features` or `BagFeatures`, or fewer points."
        )
    exact = [closed_forms(kernel, side) for side in (bags, right)]
    if is_traced(kernel, bags.points, bags.weights, right.points, right.weights):
        members = (right.slots[:, None] == np.arange(len(right))[None]) * right.weights[:, None]
        products = bags.sums(Gram(kernel, bags.points, right.points) @ members)
    elif len(exact[0]) == len(bags) or len(exact[1]) == len(right):
        products = np.empty((len(bags), len(right)))
    elif others is None and pairs > _COMPILED_PAIRS:
        rows = np.arange(len(bags.points))
        products = pooled_gram(Listed((kernel,)), bags.points, bags.weights, bags.slots, rows)[0]
        own = bags.sums(bags.weights * Gram(kernel, bags.points).diagonal())
        products[np.diag_indices(len(bags))] += own
    else:
        products = _cross_sums(kernel, bags, right)
    for i, embedding in exact[0].items():
        products[i] = _against(embedding, right, exact[1])
    for j, embedding in exact[1].items():
        if others is None:
            products[:, j] = products[j]
        elif len(exact[0]) < len(bags):
            products[:, j] = _against(embedding, bags, exact[0])
    if others is not None:
        return products
    norms = without_self_pairs(products.diagonal(), self_pairs(kernel, bags), bags)
    return with_diagonal(products, norms)


def with_diagonal(matrix: Array, diagonal: Array) -> Array:
    """A copy of the matrix with another diagonal."""
    return namespace(matrix).where(np.eye(len(matrix), dtype=bool), diagonal[None], matrix)


def squared_norms(kernel: Kernel, bags: Bags) -> np.ndarray:
    """‖μ_i‖² for each bag; unbiased for a sampled bag of two points or more."""
    if is_traced(kernel, bags.points, bags.weights):
        return inner_products(kernel, bags).diagonal()
    norms, small = np.zeros(len(bags)), bags.sizes <= _SHARED_ROWS
    for i, (points, weights) in enumerate(bags):
        if not small[i]:
            norms[i] = Gram(kernel, points).quadratic(weights)
    rows = small[bags.slots].nonzero()[0]
    runs = ((bags.sizes * small).cumsum() // _SHARED_ROWS)[bags.slots[rows]]
    for run in np.split(rows, np.diff(runs).nonzero()[0] + 1) if len(rows) else ():
        slots, weights = bags.slots[run], bags.weights[run]
        block = Gram(kernel, bags.points[run]).dense() * (slots[:, None] == slots)
        np.add.at(norms, slots, block @ weights * weights)
    for i, embedding in closed_forms(kernel, bags).items():
        norms[i] = embedding.squared_norm()
    return without_self_pairs(norms, self_pairs(kernel, bags), bags)


def self_pairs(kernel: Kernel, bags: Bags) -> np.ndarray:
    """Each bag's mean of k(x, x)."""
    return bags.sums(Gram(kernel, bags.points).diagonal())


def with_self_pairs(norms: np.ndarray, kernel: Kernel, bags: Bags) -> np.ndarray:
    """The squared norms of the bags' own empirical embeddings, from unbiased ones."""
    return norms + bags.sampled * (self_pairs(kernel, bags) - norms) / bags.sizes


def without_self_pairs(norms: np.ndarray, diagonals: np.ndarray, bags: Bags) -> np.ndarray:
    """Unbiased squared norms, from plain ones and each bag's mean of k(x, x)."""
    excess = (diagonals - norms) / np.maximum(bags.sizes - 1, 1)
    return norms - bags.sampled * excess


def _cross_sums(kernel: Kernel, left: Bags, right: Bags) -> np.ndarray:
    """The plain inner products, self-pairs included. A symmetric matrix costs half."""
    size = 256 if len(left.points) * len(right.points) <= 4 * _COMPILED_PAIRS else 1024
    total, symmetric = np.zeros((len(left), len(right))), left is right
    for rows, slots, a in left.runs(size):
        for columns, others, b in right.runs(size):
            if not symmetric or columns.start <= rows.start:
                block = a @ Gram(kernel, left.points[rows], right.points[columns]).dense() @ b.T
                total[slots, others] += block / 2 if symmetric and rows == columns else block
    return total + total.T if symmetric else total


def closed_forms(kernel: Kernel, bags: Bags) -> dict[int, Embedding]:
    """The bags with Gaussian parts that this kernel integrates exactly, in the bags' columns."""
    if not bags.gaussians or not has_gaussian_mean(kernel):
        return {}
    reference = Embedding(kernel, bags.points[:1], np.ones(1), bags.schema)
    return {i: reference.aligned(e.under(kernel)) for i, e in bags.gaussians.items()}


def _against(embedding: Embedding, bags: Bags, exact: dict[int, Embedding]) -> np.ndarray:
    products = np.empty(len(bags))
    if len(exact) < len(bags):
        products = bags.sums(embedding.at(bags.points))
    for j, other in exact.items():
        products[j] = embedding.inner(other)
    return products
