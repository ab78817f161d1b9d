"""Kernel ridge regression as a linear map from targets to predictions, at any size.

It shares `Ridge`'s factorisation, but never keeps the Gram matrix, or all the rows' features.
"""

import abc
from collections.abc import Iterator

import equinox as eqx
import numpy as np
import scipy

from bayeskme.numerics.caching import concrete_cache
from bayeskme.numerics.gram import Gram, Pairwise
from bayeskme.numerics.inverse import CholeskyInverse, Inverse, scale_rows
from bayeskme.numerics.lowrank import LowRank, pivoted_cholesky
from bayeskme.numerics.precision import Array, is_traced, namespace, safe_sqrt
from bayeskme.numerics.randomness import subset
from bayeskme.regression.features import Nystrom
from bayeskme.regression.ridge import LEAST_SLACK
from bayeskme.regression.units import without_units

_DENSE_ROWS = 700  # up to here, a low-rank factor is not worth trying
_EXACT_ROWS = 20_000  # past here, the factor is used even if it misses its tolerance
_MAX_RANK = 2048
_ITERATIVE_ROWS = 3000  # up to here, factorising the whole matrix beats conjugate gradients
_BLOCK_ROWS = 4096


class Smoother(eqx.Module):
    """Minimises Σ shares_i (t_i - t̄ - f(x_i))² + regularization ‖f‖², where t̄ = Σ shares_i t_i.

    Predictions t̄ + f(z) are linear in the targets, with weights that sum to 1. The function f is
    a sum of kernels at the rows of `basis`. `units` labels rows that depend on each other, such
    as copies or a cluster; they change no prediction, but `residuals` leaves them out together.
    """

    kernel: Pairwise
    x: Array
    shares: Array
    regularization: Array
    units: Array | None = eqx.field(default=None, kw_only=True)

    @property
    def basis(self) -> Array:
        return self.x

    @property
    def error(self) -> float:
        """The relative trace of the part of the Gram matrix that is left out."""
        return 0.0

    @property
    def approximation(self) -> "Smoother":
        """Itself, or a low-rank stand-in where its leverages would cost n³ on many rows."""
        return self

    @property
    def penalty(self) -> Array:
        return len(self.x) * self.regularization

    @abc.abstractmethod
    def coefficients(self, centred: Array) -> Array:
        """f's coefficients on the basis, for each column of centred targets."""

    def pull_back(self, sections: Array) -> Array:
        """The transpose of `coefficients`, applied to columns of kernel values at the basis."""
        return self.coefficients(sections)

    def explained(self, sections: Array) -> Array:
        """k_zᵀ (K + penalty I)⁻¹ k_z', for the points z whose `sections` these are."""
        return sections.T @ self.coefficients(sections)

    def weight_blocks(self, sections: Array) -> Iterator[tuple[slice, Array]]:
        """`pull_back(sections)`, a few rows at a time."""
        yield slice(None), self.pull_back(sections)

    @property
    @abc.abstractmethod
    def leverage(self) -> Array:
        """The weight of each row's own target in f there."""

    def sections(self, z: Array) -> Array:
        """The kernel between the basis and z."""
        return Gram(self.kernel, self.basis, z).dense()

    def predict(self, targets: Array, z: Array) -> Array:
        """The fit to targets of shape `(n,)` or `(n, k)`, at the rows of z."""
        centre = (self.shares @ targets)[None]
        return centre + Gram(self.kernel, z, self.basis) @ self.coefficients(targets - centre)

    def weights(self, sections: Array, mass: Array = 1.0) -> Array:
        """The rows' weights, which sum to `mass`; shape `(queries, n)`."""
        weights = self.pull_back(sections).T
        return weights + namespace(weights, mass).tensordot(mass - weights.sum(-1), self.shares, 0)

    def residuals(self, targets: Array) -> Array:
        """The errors in `(n, k)` targets with each row, or its unit, left out; in closed form."""
        xp = namespace(self, targets)
        centred = targets - (self.shares @ targets)[None]
        fitted = self._fitted(xp.column_stack([centred, np.ones(len(centred))]))
        errors, from_centre = centred - fitted[:, :-1], 1 - fitted[:, -1]
        if self.units is None:
            slack = 1 - self.leverage - self.shares * from_centre
            return errors / xp.maximum(slack, LEAST_SLACK)[:, None]

        def factors(rows: np.ndarray) -> tuple[Array, Array]:
            left, right = self._hat_factors(rows)
            return (
                xp.column_stack([left, from_centre[rows]]),
                xp.column_stack([right, self.shares[rows]]),
            )

        return without_units(errors, self.units, factors)

    def _hat_factors(self, rows: np.ndarray) -> tuple[Array, Array]:
        """Two matrices: in f at the i-th of these rows, the j-th has weight left[i] @ right[j]."""
        picks = 1.0 * (np.arange(len(self.x))[:, None] == rows)
        return self.sections(self.x[rows]).T, self.coefficients(picks).T

    def _fitted(self, centred: Array) -> Array:
        return Gram(self.kernel, self.x, self.basis) @ self.coefficients(centred)

    @property
    def _scaling(self) -> Array:
        return safe_sqrt(len(self.x) * self.shares)


class ExactSmoother(Smoother):
    """Solves with the whole Gram matrix, factorised when first needed.

    A `preconditioner` lets a few targets be solved by conjugate gradients instead, matrix-free.
    """

    preconditioner: "LowRankSmoother | None" = None

    @property
    def approximation(self) -> Smoother:
        return self.preconditioner or self

    @concrete_cache
    def ridge(self) -> CholeskyInverse:
        return Inverse.cholesky(Gram(self.kernel, self.x).dense(), self.penalty, self._scaling)

    def coefficients(self, centred: Array) -> Array:
        columns = centred.reshape(len(centred), -1).T
        if (
            self.preconditioner is None
            or "ridge" in vars(self)
            or len(columns) > 3
            or is_traced(columns)
        ):
            return self.ridge.solve(centred)
        return np.column_stack([self._iterate(column) for column in columns]).reshape(centred.shape)

    def _fitted(self, centred: Array) -> Array:
        # (K + penalty / scaling²) c = t gives Kc without K, wherever a row has weight.
        if is_traced(self, centred) or self.shares.min() * len(self.x) < 1e-3:
            return super()._fitted(centred)
        ridge = self.ridge
        return centred - (ridge.penalty / self._scaling**2)[:, None] * ridge.solve(centred)

    def _hat_factors(self, rows: np.ndarray) -> tuple[Array, Array]:
        if is_traced(self):
            return super()._hat_factors(rows)
        return self.sections(self.x[rows]).T, self._solver[rows]

    @concrete_cache
    def _solver(self) -> np.ndarray:
        """`coefficients` as a matrix."""
        return self._scaling[:, None] * self.ridge.inverse() * self._scaling

    def _iterate(self, target: np.ndarray) -> np.ndarray:
        gram, scaling, linalg = Gram(self.kernel, self.x), self._scaling, scipy.sparse.linalg
        system, inverse = (
            linalg.LinearOperator(gram.shape, apply, dtype=float)
            for apply in (
                lambda v: scaling * (gram @ (scaling * v)) + self.penalty * v,
                self.preconditioner and self.preconditioner.precondition,
            )
        )
        solution, failed = linalg.cg(system, scaling * target, rtol=1e-5, maxiter=25, M=inverse)
        return self.ridge.solve(target) if failed else scaling * solution

    @concrete_cache
    def leverage(self) -> Array:
        return 1 - self.ridge.penalty * self.ridge.inverse_diagonal()


class LowRankSmoother(Smoother):
    """Keeps f in the span of a few pivot rows. Memory is linear in n."""

    features: Nystrom
    ridge: Inverse  # of the features' weighted second moments
    trace_error: float
    factor: np.ndarray | None  # the rows' features, kept while they are few

    @property
    def basis(self) -> Array:
        return self.features.points

    @property
    def error(self) -> float:
        return self.trace_error

    def coefficients(self, centred: Array) -> Array:
        weighted = scale_rows(self._scaling**2, centred)
        if self.factor is None:
            projected = self.features.moments(self.x, weighted).T
        else:
            projected = self.factor.T @ weighted
        return self.features.whitener @ self.ridge.solve(projected)

    def pull_back(self, sections: Array) -> Array:
        return namespace(sections).concatenate([w for _, w in self.weight_blocks(sections)])

    def weight_blocks(self, sections: Array) -> Iterator[tuple[slice, Array]]:
        solved = self.ridge.solve(self.features.whitener.T @ sections)
        on_basis, squares = self.features.whitener @ solved, self._scaling**2
        for rows in _blocks(len(self.x)):
            if self.factor is None:
                block = Gram(self.kernel, self.x[rows], self.basis) @ on_basis
            else:
                block = self.factor[rows] @ solved
            yield rows, scale_rows(squares[rows], block)

    def _fitted(self, centred: Array) -> Array:
        if self.factor is None:
            return super()._fitted(centred)
        return self.factor @ self.ridge.solve(self.factor.T @ scale_rows(self._scaling**2, centred))

    def _hat_factors(self, rows: np.ndarray) -> tuple[Array, Array]:
        own = self.features(self.x[rows]) if self.factor is None else self.factor[rows]
        return self.ridge.solve(own.T).T, scale_rows(self._scaling[rows] ** 2, own)

    def precondition(self, vector: np.ndarray) -> np.ndarray:
        """Solve with the stored factor in place of the Gram matrix, up to a constant."""
        assert self.factor is not None
        inner = self.ridge.solve(self.factor.T @ (self._scaling * vector))
        return vector - self._scaling * (self.factor @ inner)

    def explained(self, sections: Array) -> Array:
        features = self.features.whitener.T @ sections
        return features.T @ (features - self.ridge.penalty * self.ridge.solve(features))

    @concrete_cache
    def leverage(self) -> Array:
        inverse = self.ridge.solve(np.eye(len(self.basis)))
        blocks = (
            self.features(self.x[rows]) if self.factor is None else self.factor[rows]
            for rows in _blocks(len(self.x))
        )
        return self._scaling**2 * np.concatenate(
            [np.einsum("ij,ij->i", b @ inverse, b) for b in blocks]
        )


def fit_smoother(
    kernel: Pairwise,
    x: Array,
    regularization: Array,
    shares: Array | None = None,
    *,
    slack: float = 1e-2,
    units: Array | None = None,
) -> Smoother:
    """The cheapest smoother whose left-out trace is at most `slack` times the penalty."""
    n = len(x)
    shares = np.full(n, 1 / n) if shares is None else shares
    settings = kernel, x, shares, regularization
    exact = ExactSmoother(*settings, units=units)
    if n <= _DENSE_ROWS or is_traced(settings):
        return exact
    gram = Gram(kernel, x[subset(n, _EXACT_ROWS)])
    # Errors average out over more rows, so they may be larger.
    tolerance = (
        slack * max(1, n / 10_000) ** 0.5 * regularization / (gram.diagonal().mean() + 1e-300)
    )
    tolerance = float(np.clip(tolerance, 1e-12, 1e-4))
    low_rank = pivoted_cholesky(gram, tolerance=tolerance, max_rank=min(n // 7, _MAX_RANK))
    accurate = low_rank.error <= tolerance or n > _EXACT_ROWS
    if not low_rank.rank or (n <= _ITERATIVE_ROWS and not accurate):
        return exact
    approximate = _low_rank_smoother(exact, gram.x, low_rank)
    return approximate if accurate else ExactSmoother(*settings, approximate, units=units)


def _low_rank_smoother(
    exact: Smoother, candidates: np.ndarray, low_rank: LowRank
) -> LowRankSmoother:
    kernel, x, scaling = exact.kernel, exact.x, exact._scaling
    features = Nystrom.from_factor(kernel, candidates, low_rank)
    factor = low_rank.factor if len(low_rank.factor) == len(x) else None
    moments, uneven = np.zeros((low_rank.rank,) * 2), np.ptp(scaling) > 0
    for rows in _blocks(len(x)):
        block = features(x[rows]) if factor is None else factor[rows]
        scaled = block * scaling[rows, None] if uneven else block
        moments += scaled.T @ scaled
    error = max(1 - moments.trace() / (scaling**2 @ Gram(kernel, x).diagonal()), 0.0)
    ridge = Inverse.cholesky(moments, exact.penalty)
    settings = kernel, x, exact.shares, exact.regularization
    return LowRankSmoother(*settings, features, ridge, error, factor, units=exact.units)


def _blocks(rows: int) -> list[slice]:
    return [slice(at, at + _BLOCK_ROWS) for at in range(0, rows, _BLOCK_ROWS)]
