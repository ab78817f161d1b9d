"""Averaging over priors on the curve, by how well each explains the moments."""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table
from bayeskme.causal.iv.curve import Component
from bayeskme.causal.iv.first_stage import Moments, Shocks, summed_covariance
from bayeskme.causal.iv.priors import Belief, candidate_priors
from bayeskme.kernels.base import Kernel

_DOUBT = 8.0  # the first-stage F at which the errors' size is taken to be unknown
# Evidence cannot see roughness that the instruments smooth away, so a tuned prior's own variance
# is too small for curves with jumps. It is widened by this factor.
_BLOW_UP = 4.0


class MomentErrors(NamedTuple):
    """How the structural errors enter the moments. A `strength` makes weak moments less certain."""

    moments: Moments
    span: np.ndarray
    units: np.ndarray | None
    shocks: Shocks
    strength: float | None

    def covariances(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The moments' covariance given residuals: a steady one to weigh by, and a robust one."""
        vectors, weights = self.moments.directions, self.moments.weights
        residuals = residuals - self.span @ (self.span.T @ residuals)
        parts = [(vectors, self.shocks.removed_from(residuals))]
        parts += zip(
            self.shocks.leaks, (self.shocks.values * self.shocks.slopes(residuals)).T, strict=True
        )
        robust = summed_covariance(
            np.sum([v * errors[:, None] for v, errors in parts], axis=0), self.units
        )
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
    errors: MomentErrors,
    kernel: Kernel | None,
    penalty: float | None,
    reweigh: bool = False,
) -> list[Component]:
    """The posterior for a standardised outcome. The moments' noise is re-estimated from the fit.

    To `reweigh` is to keep the priors' weights, but fit each with the kernel's own eigenvalues.
    """
    vectors = errors.shocks.removed_from(errors.moments.directions)
    priors, observed = candidate_priors(kernel, treatment, y, vectors), vectors.T @ y
    working = np.diag(1 / errors.moments.weights)
    for step in (3, 3, 1):  # the first rounds only find the noise, and a few priors do for that
        if penalty is not None:  # the first moment has weight 1, so its variance is the noise's
            priors = [(priors[0][0], working[0, 0] / penalty, 0.0)]
        whitener = np.linalg.inv(np.linalg.cholesky(working))
        beliefs = [Belief.of(*prior, observed, whitener) for prior in priors[::step]]
        best = max(beliefs, key=lambda belief: belief.log_weight)
        working, robust = errors.covariances(y - best.space(treatment.rows) @ best.mean)
    if reweigh:
        weights = errors.moments.weights[1:]
        whitener = whitener * np.append(1e4, (1 - weights + 1e-12) ** -0.5)
        refits = [Belief.of(*prior, observed, whitener) for prior in priors]
        beliefs = [
            new._replace(log_weight=old.log_weight)
            for new, old in zip(refits, beliefs, strict=True)
        ]
    return _components(beliefs, robust)


def _components(beliefs: list[Belief], moment_covariance: np.ndarray) -> list[Component]:
    """Merge the beliefs that share a space, each with its bias and its sandwich covariance."""
    logs = np.array([belief.log_weight for belief in beliefs])
    weights = np.exp(logs - logs.max()) * (logs > logs.max() - 9)
    by_space: dict[int, list[tuple[float, Belief]]] = {}
    for weight, belief in zip(weights / weights.sum(), beliefs, strict=True):
        if weight:
            by_space.setdefault(id(belief.space), []).append((weight, belief))
    components = []
    for members in by_space.values():
        shares, group = (
            np.array([weight for weight, _ in members]),
            [belief for _, belief in members],
        )
        mean = np.average([b.mean for b in group], 0, shares)
        spreads = [
            b.covariance(moment_covariance, _BLOW_UP) + np.outer(*[b.mean - mean] * 2)
            for b in group
        ]
        amplitude = _BLOW_UP * float(np.average([b.amplitude for b in group], 0, shares))
        components.append(
            Component(group[0].space, shares.sum(), amplitude, mean, np.average(spreads, 0, shares))
        )
    return components
