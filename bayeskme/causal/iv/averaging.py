"""Bayesian model averaging over priors on the curve, by how well each explains the moments."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table, outside
from bayeskme.causal.iv.curve import Component
from bayeskme.causal.iv.first_stage import ControlFunction, Instruments, summed_covariance
from bayeskme.causal.iv.priors import Posterior, Prior, candidate_priors
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.threads import blas_threads
from bayeskme.posteriors.coefficients import noise_whitener

_DOUBT = 8.0  # the first-stage F at which the errors' size is taken to be unknown
# Evidence cannot see roughness that the instruments smooth away, so a tuned prior's own variance
# is too small for curves with jumps. It is widened by this factor.
_BIAS_INFLATION = 4.0
_NEGLIGIBLE = 9.0  # nats below the best prior, past which a prior is dropped to save work


class MomentNoise(NamedTuple):
    """How the structural errors enter the moments. A `strength` makes weak moments less certain."""

    instruments: Instruments
    span: np.ndarray
    units: np.ndarray | None
    control: ControlFunction
    strength: float | None

    def covariances(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The moments' covariance: a homoskedastic working one to weigh by, and a robust one."""
        vectors, weights = self.instruments.directions, self.instruments.weights
        residuals, control = outside(self.span, residuals), self.control
        parts = [(vectors, control.removed_from(residuals))]
        parts += zip(control.smoothed, (control.values * control.slopes(residuals)).T, strict=True)
        robust = summed_covariance(np.sum([v * e[:, None] for v, e in parts], axis=0), self.units)
        discount, identity = np.outer(weights, weights) ** -0.5, np.eye(len(weights))
        plain = sum(v.T @ v * errors.var() for v, errors in parts) + 1e-14 * identity
        plain *= weights @ robust.diagonal() / (weights @ plain.diagonal()) + 1e-14
        if self.strength is None:
            return plain * discount, robust
        # Weak instruments pull a fit towards the confounded one, whose residuals are too small.
        doubt = max(residuals.var(), 1.0) / (1 + (self.strength / _DOUBT) ** 2) * identity
        return (plain + doubt) * discount, (robust + doubt) * discount


def average_priors(
    y: np.ndarray,
    treatment: Table,
    noise: MomentNoise,
    kernel: Kernel | None,
    penalty: float | None,
    reweigh: bool = False,
) -> list[Component]:
    """The posterior for a standardised outcome. As in iterated GMM, each fit updates the noise.

    To `reweigh` is to keep the priors' weights, but fit each with the kernel's own eigenvalues.
    """
    vectors, weights = noise.instruments.directions, noise.instruments.weights
    vectors = noise.control.removed_from(vectors)
    priors, moments = candidate_priors(kernel, treatment, y, vectors), vectors.T @ y
    working, flops = np.diag(1 / weights), max(sum(priors[-1].basis.design.shape), 100) ** 3
    for step in (3, 3, 1):  # the first rounds only find the noise, and a few priors do for that
        if penalty is not None:  # the first moment has weight 1, so its variance is the noise's
            priors = [Prior(priors[0].basis, working[0, 0] / penalty, 0.0)]
        with blas_threads(flops):
            whitener = noise_whitener(working, len(working))
            fits = [prior.condition(moments, whitener) for prior in priors[::step]]
        best = max(fits, key=lambda fit: fit.log_weight)
        fitted = best.prior.basis.features(treatment.rows) @ best.mean
        working, robust = noise.covariances(y - fitted)
    kept = [fit for fit in fits if fit.log_weight > best.log_weight - _NEGLIGIBLE]
    shares = np.exp([fit.log_weight - best.log_weight for fit in kept])
    if reweigh:
        whitener = whitener * np.append(1e4, (1 - weights[1:] + 1e-12) ** -0.5)
        with blas_threads(flops):
            kept = [fit.prior.condition(moments, whitener) for fit in kept]
    weighted = zip(shares / shares.sum(), kept, strict=True)
    groups = groupby(weighted, lambda pair: id(pair[1].prior.basis))
    return [_merged(list(group), robust) for _, group in groups]


def _merged(members: list[tuple[float, Posterior]], moment_covariance: np.ndarray) -> Component:
    """The mean and covariance of a mixture of posteriors that share a basis."""
    shares, fits = zip(*members, strict=True)
    mean, basis = np.average([fit.mean for fit in fits], 0, shares), fits[0].prior.basis
    spreads = [
        fit.covariance(moment_covariance, _BIAS_INFLATION) + np.outer(*[fit.mean - mean] * 2)
        for fit in fits
    ]
    amplitude = _BIAS_INFLATION * np.average([fit.prior.amplitude for fit in fits], 0, shares)
    covariance = np.average(spreads, 0, shares)
    return Component(sum(shares), basis.features, mean, covariance, basis.curved, float(amplitude))
