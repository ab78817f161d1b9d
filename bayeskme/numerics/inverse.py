"""The regularised solve behind most weights: S (SᵀKS + penalty I)⁻¹ Sᵀ, factorised once."""

import abc
import math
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
        xp, factor = namespace(factor, scaling), _transposed_times(scaling, factor)
        values, rotation = xp.linalg.eigh(factor.T @ factor)
        resolved = values > xp.finfo(values.dtype).eps * values[-1] * 16
        vectors = factor @ (rotation * (resolved / xp.sqrt(xp.where(resolved, values, 1)))[None])
        return SpectralInverse(penalty, scaling, xp.where(resolved, values, 0), vectors)

    @staticmethod
    def wide(factor: Array, penalty: Array) -> "WoodburyInverse":
        """For K = factor.T @ factor with few rows, and a positive penalty for each column."""
        scaled = factor / penalty[None]
        inner = Inverse.cholesky(scaled @ factor.T, 1.0)
        return WoodburyInverse(penalty, None, inner.whiten(scaled), inner)

    def log_density(self, values: Array, scale: Array | None = 1.0) -> Array:
        """The log density of N(0, scale (SᵀKS + penalty I)) at Sᵀ times each column of `values`.

        `scale=None` takes each column's most likely scale.
        """
        squares = (values * self.solve(values)).sum(axis=0)
        return gaussian_log_density(squares, self.log_determinant(), len(values), scale)

    def solve(self, right: Array) -> Array:
        """Apply the operator to a vector, or to each column of a matrix."""
        solution = self._solve(_transposed_times(self.scaling, right))
        return _transposed_times(None if self.scaling is None else self.scaling.T, solution)

    @abc.abstractmethod
    def _solve(self, right: Array) -> Array: ...

    @abc.abstractmethod
    def inverse_diagonal(self) -> Array:
        """The diagonal of (SᵀKS + penalty I)⁻¹."""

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

    def whiten(self, right: Array) -> Array:
        """L⁻¹ Sᵀ right, whose columns' inner products are rightᵀ solve(right)."""
        right = _transposed_times(self.scaling, right)
        linalg = scientific(self.lower, right).linalg
        with blas_threads(len(right) * right.size):
            return linalg.solve_triangular(self.lower.T, right, trans=1, check_finite=False)

    def inverse_diagonal(self) -> Array:
        xp, linalg = namespace(self.lower), scientific(self.lower).linalg
        if xp is np and len(self.lower):  # LAPACK complains of an empty matrix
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
        return (right - self.vectors @ scale_rows(explained, self.vectors.T @ right)) / self.penalty

    def inverse_diagonal(self) -> Array:
        return (1 - self.vectors**2 @ (self.values / (self.values + self.penalty))) / self.penalty

    def log_determinant(self) -> Array:
        xp = namespace(self.values, self.penalty)
        return xp.log1p(self.values / self.penalty).sum() + len(self.vectors) * xp.log(self.penalty)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WoodburyInverse(Inverse):
    """diag(1 / penalty) - rootᵀ root, which is never written out."""

    root: Array
    inner: CholeskyInverse

    def _solve(self, right: Array) -> Array:
        return scale_rows(1 / self.penalty, right) - self.root.T @ (self.root @ right)

    def inverse_diagonal(self) -> Array:
        return 1 / self.penalty - namespace(self.root).einsum("ij,ij->j", self.root, self.root)

    def log_determinant(self) -> Array:
        return self.inner.log_determinant() + namespace(self.penalty).log(self.penalty).sum()


def gaussian_log_density(
    squares: Array, log_determinant: Array, size: Array, scale: Array | None = 1.0
) -> Array:
    """log N(v; 0, scale C) in `size` dimensions, from vᵀC⁻¹v and log det C.

    Every marginal likelihood is this. `scale=None` takes the most likely one, squares / size.
    """
    xp = namespace(squares, log_determinant, scale)
    if scale is None:
        scale = xp.maximum(squares / size, xp.finfo(xp.result_type(float)).tiny)
    return -(squares / scale + size * xp.log(2 * math.pi * scale) + log_determinant) / 2


def cholesky(matrix: Array, jitter: Array) -> Array:
    """The lower Cholesky factor of matrix + jitter I."""
    xp = namespace(matrix, jitter)
    if xp is not np:
        return xp.linalg.cholesky(matrix + xp.diag(xp.broadcast_to(jitter, len(matrix))))
    system = matrix.copy()
    system.flat[:: len(system) + 1] += jitter
    with blas_threads(len(system) ** 3 / 3):
        return scientific().linalg.cholesky(system.T, overwrite_a=True, check_finite=False).T


def scale_rows(factors: Array | None, values: Array) -> Array:
    """Each row of a vector or a matrix times its factor. None stands for ones."""
    return values if factors is None else factors.reshape(-1, *[1] * (values.ndim - 1)) * values


def _transposed_times(scaling: Array | None, right: Array) -> Array:
    if scaling is None:
        return right
    return scale_rows(scaling, right) if scaling.ndim == 1 else scaling.T @ right


def _sandwich(scaling: Array | None, matrix: Array) -> Array:
    if scaling is None or (
        isinstance(scaling, np.ndarray) and scaling.ndim == 1 and np.abs(scaling - 1).max() < 1e-15
    ):
        return matrix
    return _transposed_times(scaling, _transposed_times(scaling, matrix).T).T
