"""The regularised solve behind most weights: S (SᵀKS + penalty I)⁻¹ Sᵀ, factorised once."""

import abc
from dataclasses import dataclass

import jax
import numpy as np

from bayeskme.numerics.precision import Array, namespace, scientific
from bayeskme.numerics.threads import blas_threads


# Plain dataclasses: searches build thousands, and a `Module` costs more than a small solve.
@dataclass(frozen=True, eq=False)
class Inverse(abc.ABC):
    """A factorised S (SᵀKS + penalty I)⁻¹ Sᵀ.

    `scaling` is S: None for the identity, a vector for a diagonal, or a matrix.
    """

    penalty: Array
    scaling: Array | None

    @staticmethod
    def cholesky(matrix: Array, penalty: Array, scaling: Array | None = None) -> "CholeskyInverse":
        """For one penalty. The cheapest form, and the one to use where gradients flow."""
        xp = namespace(matrix, penalty, scaling)
        system = _sandwich(scaling, matrix)
        # Rounding leaves a Gram matrix slightly indefinite; no penalty may be smaller than that.
        penalty = xp.maximum(penalty, 4 * xp.finfo(xp.result_type(float)).eps * xp.trace(system))
        return CholeskyInverse(penalty, scaling, cholesky(system, penalty))

    @staticmethod
    def spectral(matrix: Array, penalty: Array, scaling: Array | None = None) -> "SpectralInverse":
        """For many penalties, from one eigendecomposition."""
        xp = namespace(matrix, scaling)
        values, vectors = xp.linalg.eigh(_sandwich(scaling, matrix))
        return SpectralInverse(penalty, scaling, xp.maximum(values, 0), vectors)

    @staticmethod
    def low_rank(factor: Array, penalty: Array, scaling: Array | None = None) -> "SpectralInverse":
        """For K = factor @ factor.T and many penalties, in O(n rank²)."""
        xp = namespace(factor, scaling)
        factor = _transposed_times(scaling, factor)
        values, rotation = xp.linalg.eigh(factor.T @ factor)
        resolved = values > xp.finfo(values.dtype).eps * values[-1] * 16
        vectors = factor @ (rotation * resolved / xp.sqrt(xp.where(resolved, values, 1)))
        return SpectralInverse(penalty, scaling, xp.where(resolved, values, 0), vectors)

    def solve(self, right: Array) -> Array:
        """Apply the operator to a vector, or to each column of a matrix."""
        solution = self._solve(_transposed_times(self.scaling, right))
        return _transposed_times(None if self.scaling is None else self.scaling.T, solution)

    @abc.abstractmethod
    def _solve(self, right: Array) -> Array: ...

    @abc.abstractmethod
    def log_determinant(self) -> Array:
        """log det(SᵀKS + penalty I)."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CholeskyInverse(Inverse):
    lower: Array

    def inverse(self) -> np.ndarray:
        """(SᵀKS + penalty I)⁻¹, of a concrete factor."""
        with blas_threads(len(self.lower) ** 3):
            upper = scientific().linalg.lapack.dpotri(self.lower.T)[0]
        inverse = upper + upper.T  # the factor's other triangle holds zeros
        inverse.flat[:: len(inverse) + 1] /= 2
        return inverse

    def inverse_diagonal(self) -> Array:
        """The diagonal of (SᵀKS + penalty I)⁻¹."""
        xp, linalg = namespace(self.lower), scientific(self.lower).linalg
        if xp is np:
            with blas_threads(len(self.lower) ** 3 / 3):
                root = linalg.lapack.dtrtri(self.lower.T)[0]
        else:
            root = linalg.solve_triangular(self.lower.T, xp.eye(len(self.lower)))
        return xp.einsum("ij,ij->i", root, root)

    def _solve(self, right: Array) -> Array:
        # The transpose is in LAPACK's memory order, which saves a copy.
        linalg = scientific(self.lower, right).linalg
        with blas_threads(2 * len(right) * right.size):
            return linalg.cho_solve((self.lower.T, False), right, check_finite=False)

    def log_determinant(self) -> Array:
        return 2 * namespace(self.lower).log(self.lower.diagonal()).sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SpectralInverse(Inverse):
    values: Array
    vectors: Array  # orthonormal; directions outside their span have eigenvalue 0

    def with_penalty(self, penalty: Array) -> "SpectralInverse":
        return SpectralInverse(penalty, self.scaling, self.values, self.vectors)

    def _solve(self, right: Array) -> Array:
        explained = self.values / (self.values + self.penalty)
        return (right - self.vectors @ (explained * (self.vectors.T @ right).T).T) / self.penalty

    def log_determinant(self) -> Array:
        xp = namespace(self.values, self.penalty)
        return xp.log1p(self.values / self.penalty).sum() + len(self.vectors) * xp.log(self.penalty)


def cholesky(matrix: Array, jitter: Array) -> Array:
    """The lower Cholesky factor of matrix + jitter I."""
    xp = namespace(matrix, jitter)
    if xp is not np:
        return xp.linalg.cholesky(matrix + jitter * xp.eye(len(matrix)))
    system = matrix.copy()
    system.flat[:: len(system) + 1] += jitter
    with blas_threads(len(system) ** 3 / 3):
        return scientific().linalg.cholesky(system.T, overwrite_a=True, check_finite=False).T


def _transposed_times(scaling: Array | None, right: Array) -> Array:
    if scaling is None:
        return right
    return (scaling * right.T).T if scaling.ndim == 1 else scaling.T @ right


def _sandwich(scaling: Array | None, matrix: Array) -> Array:
    if scaling is None or (
        isinstance(scaling, np.ndarray) and scaling.ndim == 1 and np.abs(scaling - 1).max() < 1e-15
    ):
        return matrix
    return _transposed_times(scaling, _transposed_times(scaling, matrix).T).T
