"""The weights on given points that come closest to an embedding."""

from typing import Any

import numpy as np
import scipy

from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.samples.recovery import require_embedding
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.precision import broadcasting, namespace

_SIMPLEX_LIMIT = 2048  # an active-set method: cubic, with a far larger constant than Cholesky's


@broadcasting()
def quadrature(
    embedding: Embedding, points: Any, *, simplex: bool = False, regularization: Any = None
) -> Embedding:
    """The embedding on `points` with the least MMD from `embedding`; use its `.expect(f)`.

    The weights solve (K + nλI) w = μ(points) + λ m, where m is the embedding's total weight, so
    λ = `regularization` draws them towards equal weights. The default, 1e-9 of the kernel's mean
    diagonal, only settles the directions that the kernel barely sees. With `simplex`, they are
    non-negative and sum to 1; that is a search, and does not run under `jit`.
    """
    nodes, schema = read(points, "points", require_embedding(embedding).schema)
    size, remedy = len(nodes), "Choose fewer `points` with bk.thin."
    checks.dense_size(size, "Quadrature", remedy, _SIMPLEX_LIMIT if simplex else checks.DENSE_LIMIT)
    if simplex:
        checks.require_concrete(embedding, nodes, regularization, what="`simplex=True`")
    gram = Gram(embedding.kernel, nodes).dense()
    if regularization is None:
        height = gram.diagonal().mean()
        regularization = 1e-9 * namespace(height).where(height > 0, height, 1)
    inverse = Inverse.cholesky(gram, size * checks.positive(regularization, "regularization"))
    mass = 1 if simplex else embedding.weights.sum(axis=-1, keepdims=True)
    values = embedding.at(nodes) + inverse.penalty * mass / size
    columns = values.reshape(-1, size).T
    if simplex:
        whitened = scipy.linalg.solve_triangular(inverse.lower, columns, lower=True)
        weights = np.stack([_on_simplex(inverse.lower.T, column) for column in whitened.T])
    else:
        weights = inverse.solve(columns).T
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
