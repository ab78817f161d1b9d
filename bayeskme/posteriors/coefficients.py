"""Gaussian conditioning in weight space, which stays accurate under a nearly flat prior."""

from typing import NamedTuple

import numpy as np

from bayeskme.numerics.inverse import cholesky, gaussian_log_density, scale_rows
from bayeskme.numerics.precision import Array, namespace


class Coefficients(NamedTuple):
    """β ~ N(mean, root rootᵀ). A vector `root` holds independent standard deviations."""

    mean: Array
    root: Array

    def loadings(self, design: Array) -> Array:
        """A root of the covariance of design @ β."""
        return design * self.root[None] if self.root.ndim == 1 else design @ self.root

    def condition(self, design: Array, values: Array, whitener: Array) -> "Update":
        """Observe values = design @ β + noise, where whitener @ noise is standard normal.

        `whitener` is triangular or a diagonal's vector: see `noise_whitener`. With A the whitened
        design in units of the prior, [A; I] = QR gives I + AᵀA = RᵀR without squaring A.
        """
        xp, size = namespace(self, design, whitener), len(self.mean)
        whitened = _times(whitener, self.loadings(design))
        orthogonal, upper = xp.linalg.qr(xp.concatenate([whitened, np.eye(size)]))
        # The last rows of `orthogonal` are R⁻¹ too, but only to an absolute error.
        inverse = xp.linalg.inv(upper)
        top, residuals = orthogonal[: len(design)], _times(whitener, values - design @ self.mean)
        projected = top.T @ residuals
        step = inverse @ projected
        squares = ((residuals - top @ projected) ** 2).sum() + step @ step
        scales = whitener if whitener.ndim == 1 else whitener.diagonal()
        log_determinant = 2 * (xp.log(abs(upper.diagonal())).sum() - xp.log(abs(scales)).sum())
        posterior = Coefficients(self.mean + _times(self.root, step), _times(self.root, inverse))
        evidence = gaussian_log_density(squares, log_determinant, len(values))
        return Update(posterior, evidence, whitener, top, inverse)


class Update(NamedTuple):
    """The result of conditioning coefficients on values = design @ β + noise."""

    posterior: Coefficients
    log_evidence: Array
    whitener: Array
    top: Array  # the rows of Q that belong to A, so that (I + AAᵀ)⁻¹ = I - top topᵀ
    upper_inverse: Array  # R⁻¹

    @property
    def gain(self) -> Array:
        """G, with posterior mean = prior mean + G @ (values - design @ prior mean)."""
        return self.posterior.root @ _times(self.whitener.T, self.top).T

    @property
    def bias_root(self) -> Array:
        """B, a root of the error's covariance under noise-free values.

        If the noise's true covariance is V, the error's is the sandwich B Bᵀ + G V Gᵀ.
        """
        return self.posterior.root @ self.upper_inverse.T

    def solve(self, right: Array) -> Array:
        """Apply the inverse of the values' prior covariance, noise included."""
        whitened = _times(self.whitener, right)
        return _times(self.whitener.T, whitened - self.top @ (self.top.T @ whitened))


def noise_whitener(noise: Array, size: int, floor: Array = 0.0) -> Array:
    """W with W N Wᵀ = I, for one variance, `size` of them, or a matrix; none under `floor`."""
    xp = namespace(noise, floor)
    if np.ndim(noise) < 2:
        return xp.maximum(noise, floor) ** -0.5 * np.ones(size)
    return xp.linalg.inv(cholesky(noise, floor).T).T  # an upper triangle needs no pivoting


def _times(operator: Array, right: Array) -> Array:
    return scale_rows(operator, right) if operator.ndim == 1 else operator @ right
