"""Pairwise distances between two tiles of rows."""

from collections.abc import Callable

import numpy as np

from bayeskme.numerics.precision import Array, branch, constant, matmul, namespace

# The largest absolute error accepted in a squared distance, by bytes per float.
_TOLERANCE = {4: 3e-5, 8: 1e-11}
_UNROLLED_COLUMNS = 8
_FOLDED_COLUMNS = 64  # in NumPy, wider copies cost more than further passes over the result


def summed_differences(term: Callable[[Array], Array], x: Array, y: Array, scale: Array) -> Array:
    """Σ_j term((x_j - y_j) / scale_j) for every pair of rows. Exact, but slow in many columns."""
    xp = namespace(x, y, scale)
    inverse = xp.broadcast_to(1 / scale, x.shape[1:]).astype(x.dtype)
    if xp is np or x.shape[1] <= _UNROLLED_COLUMNS:
        return sum(term((x[:, j, None] - y[None, :, j]) * inverse[j]) for j in range(x.shape[1]))
    return term((x[:, None, :] - y[None, :, :]) * inverse).sum(axis=-1)


def squared_distances(x: Array, y: Array, scale: Array) -> Array:
    """‖(x - y) / scale‖² for every pair of rows, as one matrix product where that is accurate.

    The product cancels for close points far from the centre. Tiles that may hold such a pair
    take differences instead.
    """
    xp = namespace(x, y, scale)
    if xp is not np and len(x) == 1:  # one fused pass over y beats preparing it for a product
        return summed_differences(xp.square, x, y, scale)
    inverse = xp.asarray(1 / scale, dtype=x.dtype)
    centre = constant(x.mean(axis=0))
    left, right = x - centre, y - centre
    left *= inverse
    right *= inverse
    left_norms, right_norms = (xp.einsum("ij,ij->i", a, a)[:, None] for a in (left, right))
    error = xp.minimum(left_norms.max(), right_norms.max()) * xp.finfo(x.dtype).eps

    def by_product() -> Array:
        if xp is np and x.shape[1] > _FOLDED_COLUMNS:
            product = left @ right.T
            product *= -2
            product += left_norms
            product += right_norms.T
            return product
        # Two more columns make the product add the norms too.
        return matmul(
            xp.concatenate([-2 * left, left_norms, xp.ones_like(left_norms)], axis=1),
            xp.concatenate([right, xp.ones_like(right_norms), right_norms], axis=1).T,
        )

    accurate = error < _TOLERANCE[x.dtype.itemsize]
    distances = branch(accurate, by_product, lambda: summed_differences(xp.square, x, y, scale))
    return np.maximum(distances, 0, out=distances) if xp is np else xp.maximum(distances, 0)
