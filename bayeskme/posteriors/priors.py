"""Gaussian-process priors: from a kernel, from finitely many features, or from both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bayeskme.interop.summary import Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import Array, broadcasting, is_traced, namespace
from bayeskme.numerics.rowwise import apply_to_rows
from bayeskme.numerics.tiles import NUMPY_PAIRS
from bayeskme.posteriors.coefficients import Coefficients, noise_whitener
from bayeskme.posteriors.functionals import Domain, Functionals
from bayeskme.posteriors.process import GaussianProcess, LinearProcess


class KernelProcess(LinearProcess):
    """GP(0, kernel)."""

    kernel: Kernel

    def mean_at(self, z: Array) -> Array:
        return np.zeros(len(z))

    def variance_at(self, z: Array) -> Array:
        return Gram(self.kernel, z).diagonal()

    def covariance_between(self, left: Functionals, right: Functionals) -> Array:
        if right.weights is None and left.weights is not None:
            return self.covariance_between(right, left).T
        gram = Gram(self.kernel, left.points, right.points)
        if right.weights is None or len(gram.x) * len(gram.y) <= NUMPY_PAIRS:
            return left.of(right.of(gram.dense().T).T)
        return left.of(gram @ right.weights.T)

    def covariance_times(self, z: Array, right: Functionals, weights: Array) -> Array:
        spread = weights if right.weights is None else right.weights.T @ weights
        return Gram(self.kernel, z, right.points) @ spread

    def _summary(self) -> Summary:
        return Summary("Gaussian process prior", {"kernel": self.kernel})


class FeatureProcess(LinearProcess):
    """f(z) = features(z) @ β, with Gaussian coefficients. It is conditioned in weight space."""

    features: Callable[[Array], Array]
    coefficients: Coefficients
    log_evidence: Array = 0.0

    def mean_at(self, z: Array) -> Array:
        return self.features(z) @ self.coefficients.mean

    def variance_at(self, z: Array) -> Array:
        return (self.coefficients.loadings(self.features(z)) ** 2).sum(axis=1)

    def covariance_between(self, left: Functionals, right: Functionals) -> Array:
        root = self.coefficients.loadings(left.of(self.features(left.points)))
        if left is right:
            return root @ root.T
        return root @ self.coefficients.loadings(right.of(self.features(right.points))).T

    def condition_on(
        self, observed: Functionals, values: Array, noise: Array, schema: Schema | None = None
    ) -> "FeatureProcess":
        design, xp = observed.of(self.features(observed.points)), namespace(values)
        # Exact values get a little more noise than their own rounding, whose variance is eps².
        precision = xp.finfo(values.dtype).eps ** 1.5
        whitener = noise_whitener(noise, len(values), precision * (values @ values + precision))
        update = self.coefficients.condition(design, values, whitener)
        return replace(
            self,
            domain=Domain(self.sites, schema or self.schema),
            coefficients=update.posterior,
            log_evidence=self.log_evidence + update.log_evidence,
        )

    def _summary(self) -> Summary:
        facts = {"log evidence": self.log_evidence or None}
        return Summary(f"Gaussian process in {len(self.coefficients.mean):,} feature(s)", facts)


class SumProcess(LinearProcess):
    """The sum of independent processes."""

    terms: tuple[GaussianProcess, ...]

    def mean_at(self, z: Array) -> Array:
        return sum(term.mean_at(z) for term in self.terms)

    def variance_at(self, z: Array) -> Array:
        return sum(term.variance_at(z) for term in self.terms)

    def covariance_between(self, left: Functionals, right: Functionals) -> Array:
        return sum(term.covariance_between(left, right) for term in self.terms)


class RemainderProcess(LinearProcess):
    """What orthonormal `features` leave of a kernel: amplitude (k(z, z') - φ(z) @ φ(z'))."""

    kernel: Kernel
    features: Callable[[Array], Array]
    amplitude: Array = 1.0

    def mean_at(self, z: Array) -> Array:
        return np.zeros(len(z))

    def variance_at(self, z: Array) -> Array:
        whole = Gram(self.kernel, z).diagonal()
        return self.amplitude * (whole - (self.features(z) ** 2).sum(axis=1))

    def covariance_between(self, left: Functionals, right: Functionals) -> Array:
        whole = KernelProcess(self.domain, self.kernel).covariance_between(left, right)
        first = left.of(self.features(left.points))
        second = first if left is right else right.of(self.features(right.points))
        return self.amplitude * (whole - first @ second.T)


@broadcasting()
def gaussian_process(
    x: Any,
    *,
    kernel: Kernel | None = None,
    features: Callable[[Array], Array] | None = None,
    variances: Any = None,
) -> GaussianProcess:
    """A zero-mean prior over functions of rows like `x`. Update it with `.condition`.

    Its covariance is k(z, z') + Σ_j variances[j] φ_j(z) φ_j(z'), or either term alone.

    Args:
        x: Rows that fix the columns, and the range of plots. Nothing is observed at them.
        kernel: k. With neither it nor `features`, one is chosen that is free of units.
        features: φ. It takes all rows at once, as in `Embedding.expect`, and gives `(n, p)`.
        variances: The prior variance of the features' coefficients, or of each. By default 1.
    """
    rows, schema = read(x, "x")
    domain = Domain(rows, schema)
    if features is None:
        if variances is not None:
            raise ValueError("`variances` belongs to `features`; scale a kernel as `2.0 * kernel`.")
        return KernelProcess(domain, choose_kernel(kernel, [rows], schema))
    if not callable(features):
        raise TypeError(f"`features` must be a function of the rows, not {features!r}.")

    def design(z: Array) -> Array:
        values = apply_to_rows(features, z, schema).reshape(len(z), -1)
        if not is_traced(values) and not np.isfinite(values).all():
            raise ValueError("`features` gives missing or infinite values for some rows.")
        return values

    size = design(rows).shape[1]
    variances = checks.positive(1.0 if variances is None else variances, "variances")
    if variances.shape not in ((), (size,)):
        raise ValueError(f"`variances` must be one number, or one for each of {size} features.")
    coefficients = Coefficients(np.zeros(size), variances**0.5 * np.ones(size))
    finite = FeatureProcess(domain, jax.tree_util.Partial(design), coefficients)
    if kernel is None:
        return finite
    return SumProcess(
        domain, (finite, KernelProcess(domain, choose_kernel(kernel, [rows], schema)))
    )
