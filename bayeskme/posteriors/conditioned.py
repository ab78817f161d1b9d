"""A Gaussian process, conditioned on noisy linear functionals of it."""

import numpy as np

from bayeskme.interop.summary import Summary
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.precision import Array, broadcasting, namespace, scientific
from bayeskme.posteriors.functionals import (
    Domain,
    Functionals,
    noise_matrix,
)
from bayeskme.posteriors.process import BLOCK_ENTRIES, GaussianProcess, LinearProcess, row_blocks


class ConditionedProcess(LinearProcess):
    """A prior GP(m, C) given `values` = L f + noise, where L is the `observed` functionals.

    With A = L C Lᵀ + noise, the mean is m + C Lᵀ A⁻¹ (values - L m) and the covariance is
    C - C Lᵀ A⁻¹ L C. Values of shape `(k, observations)` are k data sets with one covariance.
    """

    prior: GaussianProcess
    observed: Functionals
    values: Array
    noise: Array  # needed only to condition again
    inverse: Inverse  # A⁻¹
    weights: Array  # A⁻¹ (values - L m), with a column for each data set

    @staticmethod
    @broadcasting()
    def of(
        prior: GaussianProcess,
        observed: Functionals,
        values: Array,
        noise: Array,
        *,
        inverse: Inverse | None = None,
        schema: Schema | None = None,
    ) -> "ConditionedProcess":
        """Factorise A, unless its `inverse` is at hand."""
        if inverse is None:
            checks.dense_size(observed.size, "Conditioning", "Observe fewer `values`.")
            covariance = prior.covariance_between(observed, observed)
            if np.ndim(noise):
                covariance = covariance + noise_matrix(noise, observed.size)
            # The floor keeps exact values of a function that is already known from giving NaN.
            inverse = Inverse.cholesky(covariance, (0 if np.ndim(noise) else noise) + 1e-30)
        weights = inverse.solve((values - observed.of(prior.mean_at(observed.points))).T)
        domain = Domain(prior.sites, schema or prior.schema)
        return ConditionedProcess(domain, prior, observed, values, noise, inverse, weights)

    @property
    @broadcasting()
    def log_evidence(self) -> Array:
        """The log density of the values under the prior."""
        expected = self.observed.of(self.prior.mean_at(self.observed.points))
        return self.inverse.log_density((self.values - expected).T)

    @property
    def label(self) -> str:
        return self.prior.label

    @property
    def signed(self) -> bool:
        return self.prior.signed

    def mean_at(self, z: Array) -> Array:
        return self.prior.mean_at(z) + self.prior.covariance_times(z, self.observed, self.weights).T

    def variance_at(self, z: Array) -> Array:
        def explained(block: Array) -> Array:
            cross = self.prior.covariance_between(Functionals(block), self.observed).T
            return (cross * self.inverse.solve(cross)).sum(axis=0)

        parts = list(map(explained, row_blocks(z, max(1, BLOCK_ENTRIES // self.observed.size))))
        variance = self.prior.variance_at(z) - namespace(parts).concatenate(parts)
        return namespace(variance).maximum(variance, 0)

    def covariance_between(self, left: Functionals, right: Functionals) -> Array:
        first = self.prior.covariance_between(left, self.observed)
        second = first if left is right else self.prior.covariance_between(right, self.observed)
        return self.prior.covariance_between(left, right) - first @ self.inverse.solve(second.T)

    def condition_on(
        self, observed: Functionals, values: Array, noise: Array, schema: Schema | None = None
    ) -> GaussianProcess:
        """Condition the prior on both sets at once, so that a chain of calls stays one deep."""
        values = namespace(self.values, values).concatenate([self.values, values], axis=-1)
        blocks = noise_matrix(self.noise, self.observed.size), noise_matrix(noise, observed.size)
        noise, both = scientific(blocks).linalg.block_diag(*blocks), self.observed.joined(observed)
        return self.prior.condition_on(both, values, noise, schema or self.schema)

    def _summary(self) -> Summary:
        title = f"Gaussian process, conditioned on {self.observed.size:,} observation(s)"
        return Summary(title, {"log evidence": self.log_evidence})
