"""Closed forms of E k(X, Y) for independent Gaussian X and Y."""

import numpy as np

from bayeskme.kernels.base import Kernel, Scaled, Sum
from bayeskme.kernels.dot import Linear, Polynomial
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.precision import Array, namespace


def has_gaussian_mean(kernel: Kernel) -> bool:
    """Whether `gaussian_mean` knows the kernel."""
    if isinstance(kernel, Scaled):
        return has_gaussian_mean(kernel.kernel)
    if isinstance(kernel, Sum):
        return has_gaussian_mean(kernel.left) and has_gaussian_mean(kernel.right)
    return isinstance(kernel, Gaussian | Linear) or (
        isinstance(kernel, Polynomial) and kernel.degree <= 3
    )


def gaussian_mean(kernel: Kernel, a: Array, cov_a: Array, b: Array, cov_b: Array) -> Array:
    """E k(X, Y) for X ~ N(a, cov_a) and Y ~ N(b[i], cov_b), for each row i of b."""
    xp = namespace(kernel, a, cov_a, b, cov_b)
    if isinstance(kernel, Scaled):
        return kernel.amplitude * gaussian_mean(kernel.kernel, a, cov_a, b, cov_b)
    if isinstance(kernel, Sum):
        return sum(gaussian_mean(k, a, cov_a, b, cov_b) for k in (kernel.left, kernel.right))
    if isinstance(kernel, Gaussian):
        inverse = xp.broadcast_to(1 / kernel.lengthscale, a.shape)
        covariance = cov_a + cov_b
        if xp is np and np.count_nonzero(covariance) == np.count_nonzero(covariance.diagonal()):
            widening = 1 + covariance.diagonal() * inverse**2  # independent columns need no solve
            gaps = b - a
            gaps *= gaps
            return np.exp(-0.5 * (gaps @ (inverse**2 / widening) + np.log(widening).sum()))
        root = xp.linalg.cholesky(xp.eye(len(a)) + covariance * xp.outer(inverse, inverse))
        whitened = ((b - a) * inverse) @ xp.linalg.inv(root).T
        return xp.exp(-0.5 * (whitened**2).sum(axis=1) - xp.log(root.diagonal()).sum())
    if not isinstance(kernel, Polynomial):
        return b @ a
    # The moments of XᵀY + offset, from its cumulants.
    first = b @ a + kernel.offset
    second = (cov_a * cov_b).sum() + a @ cov_b @ a + ((b @ cov_a) * b).sum(axis=1)
    third = 6 * b @ (cov_a @ cov_b @ a)
    return (first, first**2 + second, first**3 + 3 * first * second + third)[kernel.degree - 1]
