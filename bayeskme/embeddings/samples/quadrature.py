"""The weights on given points that come closest to an embedding."""

from typing import Any

import numpy as np
import scipy

from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.samples.recovery import concrete
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read
from bayeskme.numerics.inverse import cholesky

_SIMPLEX_LIMIT = 2048  # an active-set method: cubic, with a far larger constant than Cholesky's


def quadrature(
    embedding: Embedding,
    points: Any,
    *,
    simplex: bool = False,
    regularization: float | None = None,
) -> Embedding:
    """The embedding on `points` with the least MMD from `embedding`; use its `.expect(f)`.

    With `simplex`, the weights are non-negative and sum to 1. They are drawn towards equal weights
    by K + n * regularization * I. The default, 1e-9 of the kernel's mean diagonal, only settles
    the directions that the kernel barely sees.
    """
    embedding = concrete(embedding)
    nodes, schema = read(points, "points", embedding.schema)
    size, remedy = len(nodes), "Choose fewer `points` with bk.thin."
    checks.dense_size(size, "Quadrature", remedy, _SIMPLEX_LIMIT if simplex else checks.DENSE_LIMIT)
    gram = Gram(embedding.kernel, nodes).dense()
    if regularization is None:
        regularization = 1e-9 * (gram.diagonal().mean() or 1)
    penalty = size * checks.positive(regularization, "regularization")
    penalty = max(penalty, 4 * np.finfo(float).eps * gram.trace())
    root = cholesky(gram, penalty)
    mass = 1 if simplex else embedding.weights.sum(axis=-1, keepdims=True)
    values = embedding.at(nodes) + penalty * mass / size
    whitened = scipy.linalg.solve_triangular(root, values.reshape(-1, size).T, lower=True)
    if simplex:
        weights = np.stack([_on_simplex(root.T, column) for column in whitened.T])
    else:
        weights = scipy.linalg.solve_triangular(root.T, whitened).T
    return Embedding(embedding.kernel, nodes, weights.reshape(values.shape), schema)


def _on_simplex(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Minimise ‖matrix @ w - target‖ over the simplex.

    There the residual is (matrix - target 1ᵀ) w, which is homogeneous in w. So a soft constraint
    on the sum changes only the solution's scale.
    """
    centred = matrix - target[:, None]
    system = np.vstack([centred / (np.abs(centred).max() or 1), np.ones(len(matrix))])
    weights = scipy.optimize.nnls(system, np.r_[0 * target, 1], maxiter=30 * len(matrix))[0]
    return weights / weights.sum()
