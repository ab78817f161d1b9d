"""Ridge regression, which is also Gaussian-process regression, from features or a Gram matrix."""

import abc
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from bayeskme.numerics.inverse import CholeskyInverse, Inverse, gaussian_log_density, scale_rows
from bayeskme.numerics.partition import cell_members, renumbered
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt

LEAST_SLACK = 1e-12  # of 1 - leverage: a row that is interpolated has no held-out error
_COLLINEAR = 1e-12  # the relative eigenvalue at which a trend's direction is dropped


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LeastSquares:
    """Weighted least squares on a few unpenalised `columns`, which may be collinear or absent."""

    columns: Array
    weights: Array | None
    covariance: Array  # (TᵀWT)⁺
    rank: Array
    log_determinant: Array  # of TᵀWT, over its range

    @staticmethod
    def of(columns: Array | None, weights: Array | None, rows: int) -> "LeastSquares":
        if columns is None:
            return LeastSquares(np.empty((rows, 0)), weights, np.empty((0, 0)), 0, 0.0)
        xp, moments = namespace(columns, weights), columns.T @ scale_rows(weights, columns)
        values = xp.linalg.eigvalsh(moments)
        kept = values > _COLLINEAR * values[-1]
        inverse = xp.linalg.pinv(moments, rtol=_COLLINEAR, hermitian=True)
        volume = xp.log(xp.where(kept, values, 1)).sum()
        return LeastSquares(columns, weights, inverse, kept.sum(), volume)

    def coefficients(self, targets: Array) -> Array:
        return self.covariance @ (scale_rows(self.weights, self.columns).T @ targets)

    def residuals(self, targets: Array) -> Array:
        if not self.columns.shape[1]:
            return targets
        return targets - self.columns @ self.coefficients(targets)

    @property
    def leverage(self) -> Array:
        return scale_rows(self.weights, row_forms(self.columns, self.covariance))

    def log_evidence(self, squares: Array, volume: Array, noise: Array | None) -> Array:
        """The restricted likelihood, from the penalised sum of `squares` and log det(I + K/λ)."""
        rows, volume = len(self.columns), volume + self.log_determinant
        if self.weights is not None:
            xp, used = namespace(self.weights), self.weights > 0
            rows, volume = used.sum(), volume - xp.log(xp.where(used, self.weights, 1)).sum()
        return gaussian_log_density(squares, volume, rows - self.rank, noise)


@dataclass(frozen=True, eq=False)
class Ridge(abc.ABC):
    """Minimises Σ weights_i (y_i - trend_i · a - f_i)² + penalty ‖f‖², factorised once for any y.

    As a Bayesian model, row i has noise of variance σ² / weights_i, the trend's coefficients `a`
    have a flat prior, and f has covariance σ² K / penalty. Variances are in units of σ².

    Targets are `(n,)` or `(n, k)`. A query is a row of `design`, its features or its kernel values
    at the training rows, with a row of `trend` if the fit has one. All of it traces.
    """

    trend: LeastSquares

    @staticmethod
    def from_features(
        features: Array, penalty: Array, *, weights: Array | None = None, trend: Array | None = None
    ) -> "FeatureRidge":
        """For f = features @ β. The penalty is one number, or one for each feature."""
        fixed = LeastSquares.of(trend, weights, len(features))
        rest, moments = fixed.residuals(features), None
        if 2 * len(rest) >= rest.shape[1]:
            moments = (scaled := _weighted(weights, rest)).T @ scaled
        inverse = _factorize(fixed, rest, moments, penalty)
        return FeatureRidge(fixed, rest, fixed.coefficients(features), moments, inverse)

    @staticmethod
    def from_gram(
        gram: Array, penalty: Array, *, weights: Array | None = None, trend: Array | None = None
    ) -> "KernelRidge":
        """For f = gram @ α, where the kernel's features may be infinitely many."""
        fixed = LeastSquares.of(trend, weights, len(gram))
        inverse = Inverse.cholesky(gram, penalty, None if weights is None else safe_sqrt(weights))
        if trend is None:
            return KernelRidge(fixed, gram, inverse, fixed.columns, fixed.covariance)
        solved = inverse.solve(trend)
        xp = namespace(solved)
        spread = xp.linalg.pinv(trend.T @ solved, rtol=_COLLINEAR, hermitian=True)
        return KernelRidge(fixed, gram, inverse, solved, spread)

    @abc.abstractmethod
    def coefficients(self, targets: Array) -> tuple[Array, Array]:
        """The coefficients on the design's columns, and on the trend's."""

    @abc.abstractmethod
    def fitted(self, targets: Array) -> Array:
        """The predictions at the training rows."""

    @property
    @abc.abstractmethod
    def leverage(self) -> Array:
        """The weight of each row's own target in its prediction."""

    @abc.abstractmethod
    def row_weights(self, design: Array, trend: Array | None = None) -> Array:
        """The `(queries, n)` matrix that turns targets into predictions."""

    @property
    @abc.abstractmethod
    def _volume(self) -> Array:
        """log det(I + K / penalty), in weighted rows and outside the trend."""

    @abc.abstractmethod
    def _left_out(self, rows: np.ndarray, residuals: Array) -> Array:
        """(I - H)⁻¹ residuals, where H is the hat matrix's block for these rows."""

    def predict(self, targets: Array, design: Array, trend: Array | None = None) -> Array:
        """The fit to the targets, at the queries."""
        on_design, on_trend = self.coefficients(targets)
        return design @ on_design + self._trend_at(design, trend) @ on_trend

    def held_out_residuals(self, targets: Array, groups: np.ndarray | None = None) -> Array:
        """Each row's error under a fit without it, or without its group. Exact, with no refit."""
        residuals = targets - self.fitted(targets)
        xp = namespace(residuals)
        if groups is None:
            return scale_rows(1 / xp.maximum(1 - self.leverage, LEAST_SLACK), residuals)
        members = cell_members(renumbered(groups))
        parts = xp.concatenate([self._left_out(rows, residuals[rows]) for rows in members])
        return parts[np.argsort(np.concatenate(members))]

    def penalized_squares(self, targets: Array) -> Array:
        """The minimised objective. Over the rows less the trend's rank, it estimates σ²."""
        rest = self.trend.residuals(targets)
        return (scale_rows(self.trend.weights, rest) * (rest - self.fitted(rest))).sum(axis=0)

    def log_evidence(self, targets: Array, noise: Array | None = None) -> Array:
        """Each target's log marginal likelihood at σ² = `noise`, or else at its best σ²."""
        return self.trend.log_evidence(self.penalized_squares(targets), self._volume, noise)

    def _trend_at(self, design: Array, trend: Array | None) -> Array:
        return np.empty((len(design), 0)) if trend is None else trend


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FeatureRidge(Ridge):
    """Solves in the features, or through the rows if those are far fewer."""

    features: Array  # less their fit on the trend
    overlap: Array  # that fit's coefficients
    moments: Array | None
    inverse: Inverse  # of the moments plus the penalties: the coefficients' covariance

    def with_penalty(self, penalty: Array) -> "FeatureRidge":
        """The same rows under other penalties, without another pass over them."""
        return replace(self, inverse=_factorize(self.trend, self.features, self.moments, penalty))

    def without(self, rows: np.ndarray) -> "FeatureRidge":
        """The fit that gives these rows no weight: one fold of a cross-fit."""
        old, kept = self.trend, np.isin(np.arange(len(self.features)), rows, invert=True)
        weights = scale_rows(old.weights, 1.0 * kept)
        if old.columns.shape[1] or self.moments is None:
            features = self.features + old.columns @ self.overlap
            trend = old.columns if old.columns.shape[1] else None
            return Ridge.from_features(features, self.penalty, weights=weights, trend=trend)
        held = _weighted(None if old.weights is None else old.weights[rows], self.features[rows])
        reduced = replace(
            self, trend=replace(old, weights=weights), moments=self.moments - held.T @ held
        )
        return reduced.with_penalty(self.penalty)

    @property
    def penalty(self) -> Array:
        return self.inverse.penalty

    @cached_property
    def degrees(self) -> Array:
        """How far the data decide each coefficient, from 0 to 1."""
        return 1 - self.penalty * self.inverse.inverse_diagonal()

    def coefficients(self, targets: Array) -> tuple[Array, Array]:
        slopes = self._slopes(targets)
        return slopes, self.trend.coefficients(targets) - self.overlap @ slopes

    def fitted(self, targets: Array) -> Array:
        return targets - self.trend.residuals(targets) + self.features @ self._slopes(targets)

    @property
    def leverage(self) -> Array:
        own = (self.features * self.inverse.solve(self.features.T).T).sum(axis=1)
        return self.trend.leverage + scale_rows(self.trend.weights, own)

    def row_weights(self, design: Array, trend: Array | None = None) -> Array:
        trend, fixed = self._trend_at(design, trend), self.trend
        pulled = self.features @ self.inverse.solve((design - trend @ self.overlap).T)
        return scale_rows(fixed.weights, pulled + fixed.columns @ (fixed.covariance @ trend.T)).T

    def covariance(self, design: Array, trend: Array | None = None) -> Array:
        """The posterior covariance of the predictions."""
        trend = self._trend_at(design, trend)
        rest = design - trend @ self.overlap
        return rest @ self.inverse.solve(rest.T) + trend @ self.trend.covariance @ trend.T

    def variance(self, design: Array, trend: Array | None = None) -> Array:
        """That covariance's diagonal."""
        trend = self._trend_at(design, trend)
        rest = design - trend @ self.overlap
        own = (rest * self.inverse.solve(rest.T).T).sum(axis=1)
        return own + row_forms(trend, self.trend.covariance)

    def _slopes(self, targets: Array) -> Array:
        rest = scale_rows(self.trend.weights, self.trend.residuals(targets))
        return self.inverse.solve(self.features.T @ rest)

    @property
    def _volume(self) -> Array:
        return self.inverse.log_determinant() - namespace(self.penalty).log(self.penalty).sum()

    def _left_out(self, rows: np.ndarray, residuals: Array) -> Array:
        xp, fixed, own = namespace(self, residuals), self.trend, self.features[rows]
        left = xp.hstack([self.inverse.solve(own.T).T, fixed.columns[rows] @ fixed.covariance])
        weights = None if fixed.weights is None else fixed.weights[rows]
        right = scale_rows(weights, xp.hstack([own, fixed.columns[rows]])).T
        if len(rows) <= len(right):
            return xp.linalg.solve(xp.eye(len(rows)) - left @ right, residuals)
        inner = xp.eye(len(right)) - right @ left
        return residuals + left @ xp.linalg.solve(inner, right @ residuals)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KernelRidge(Ridge):
    """Solves with C = K + penalty / weights. The trend is fitted by generalised least squares."""

    gram: Array
    inverse: CholeskyInverse  # C⁻¹
    solved_trend: Array  # C⁻¹T
    trend_spread: Array  # (TᵀC⁻¹T)⁺

    def coefficients(self, targets: Array) -> tuple[Array, Array]:
        on_trend = self.trend_spread @ (self.solved_trend.T @ targets)
        return self.inverse.solve(targets - self.trend.columns @ on_trend), on_trend

    def fitted(self, targets: Array) -> Array:
        return self.predict(targets, self.gram, self.trend.columns)

    @property
    def leverage(self) -> Array:
        weights, trend = self.trend.weights, row_forms(self.solved_trend, self.trend_spread)
        trend = trend if weights is None else safe_divide(trend, weights)
        return 1 - self.inverse.penalty * (self.inverse.inverse_diagonal() - trend)

    def row_weights(self, design: Array, trend: Array | None = None) -> Array:
        gaps = self._trend_gaps(design, trend)
        return self.inverse.solve(design.T).T + gaps @ self.trend_spread @ self.solved_trend.T

    def covariance(self, design: Array, prior: Array, trend: Array | None = None) -> Array:
        """The posterior covariance of the predictions, given the queries' own Gram matrix."""
        root, gaps = self.inverse.whiten(design.T), self._trend_gaps(design, trend)
        return (prior - root.T @ root + gaps @ self.trend_spread @ gaps.T) / self.inverse.penalty

    def variance(self, design: Array, prior: Array, trend: Array | None = None) -> Array:
        """That covariance's diagonal, given the diagonal of the queries' Gram matrix."""
        explained = (self.inverse.whiten(design.T) ** 2).sum(axis=0)
        added = row_forms(self._trend_gaps(design, trend), self.trend_spread)
        return (prior - explained + added) / self.inverse.penalty

    def penalized_squares(self, targets: Array) -> Array:
        rest = self.trend.residuals(targets)
        return self.inverse.penalty * (rest * self.coefficients(rest)[0]).sum(axis=0)

    def _trend_gaps(self, design: Array, trend: Array | None) -> Array:
        return self._trend_at(design, trend) - design @ self.solved_trend

    @property
    def _volume(self) -> Array:
        xp, fixed, penalty = namespace(self), self.trend, self.inverse.penalty
        volume = self.inverse.log_determinant() - len(self.gram) * xp.log(penalty)
        if not (width := fixed.columns.shape[1]):
            return volume
        # The identity stands in for the directions that a collinear trend lacks.
        moments = fixed.columns.T @ scale_rows(fixed.weights, fixed.columns)
        gap = penalty * fixed.columns.T @ self.solved_trend - moments
        return volume + xp.linalg.slogdet(xp.eye(width) + fixed.covariance @ gap)[1]

    def _left_out(self, rows: np.ndarray, residuals: Array) -> Array:
        xp = namespace(self, residuals)
        hat = self.row_weights(self.gram[rows], self.trend.columns[rows])[:, rows]
        return xp.linalg.solve(xp.eye(len(rows)) - hat, residuals)


def _weighted(weights: Array | None, rows: Array) -> Array:
    return rows if weights is None else scale_rows(safe_sqrt(weights), rows)


def _factorize(trend: LeastSquares, rest: Array, moments: Array | None, penalty: Array) -> Inverse:
    penalties = namespace(penalty).broadcast_to(penalty, rest.shape[1:])
    if moments is None:
        return Inverse.wide(_weighted(trend.weights, rest), penalties)
    return Inverse.cholesky(moments, penalties)


def row_forms(rows: Array, matrix: Array) -> Array:
    """rows[i] @ matrix @ rows[i] for each i."""
    return ((rows @ matrix) * rows).sum(axis=1)
