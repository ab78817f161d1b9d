"""Gaussian-process priors on the structural curve, and their posteriors given the moments.

Outcomes are standardised here. A moment is a linear functional of the curve: its sum over the rows,
weighted by one function of the instruments.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayeskme.causal.bases import Table, kernel_basis
from bayeskme.causal.iv.breaks import Breaks, weigh_breaks
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.dot import Linear
from bayeskme.kernels.radial import Gaussian, Matern
from bayeskme.posteriors.coefficients import Coefficients, Update
from bayeskme.regression.features import Concatenation, Nystrom, Trend, intercept
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

TUNING_ROWS = 300  # for lengthscales, whose evidence costs the cube of the rows
_RANKS = 100, 400  # of a kernel's basis, for one column and for several
_VAGUE = 5.0  # the prior sd of a slope, in sds of outcome per sd of treatment
_FLAT = 1e4  # the same for the intercept
_STRAIGHT = 0.2  # the prior probability that no kernel is needed
_AMPLITUDES = np.geomspace(1e-2, 1e2, 9)  # prior variances, relative to the outcome's
_PLAUSIBILITY = (1 + _AMPLITUDES) ** -0.8  # a curve rarely varies more than the outcome does
_FAMILIES = (  # with multiples of the median lengthscale, and of the amplitudes
    (Gaussian(), 0.6, 0.3),
    (Gaussian(), 1.2, 1.0),
    (Matern(nu=0.5), 2.0, 0.3),
    (Matern(nu=1.5), 0.7, 0.3),
    (Matern(nu=1.5), 6.0, 10.0),  # nearly a cubic spline, which extrapolates along a line
)


class CurveBasis(NamedTuple):
    """A constant, a trend, a kernel's features and any breaks, with the moments of each."""

    features: Concatenation
    curved: Nystrom | None
    design: np.ndarray  # the moments of all but the breaks
    fixed: np.ndarray  # the leading features' prior sds; the others share an amplitude
    break_design: np.ndarray | None = None

    @staticmethod
    def of(
        kernel: Kernel | None, treatment: Table, instruments: np.ndarray, with_trend: bool
    ) -> "CurveBasis":
        """`instruments` has the rows' weights in each moment as a column."""
        rows = treatment.rows
        maps: list[Any] = [intercept]
        if with_trend or isinstance(kernel, Linear):
            maps.append(Trend.of(*treatment, scaled=with_trend))
        design = instruments.T @ Concatenation(maps)(rows)
        fixed = np.array([_FLAT] + [_VAGUE] * (design.shape[1] - 1) * with_trend)
        if kernel is None or isinstance(kernel, Linear):
            return CurveBasis(Concatenation(maps), None, design, fixed)
        basis = kernel_basis(kernel, rows, _RANKS[rows.shape[1] > 1])
        curved = basis.moments(rows, instruments)
        if kernel.stationary:  # functions that no moment sees keep their prior, in closed form
            seen = np.linalg.svd(curved, full_matrices=False)[2].T
            basis, curved = replace(basis, whitener=basis.whitener @ seen), curved @ seen
        return CurveBasis(Concatenation([*maps, basis]), basis, np.hstack([design, curved]), fixed)


class Prior(NamedTuple):
    """A basis, the variance of its kernel's coefficients, and its log weight among the priors."""

    basis: CurveBasis
    amplitude: float
    log_weight: float

    def condition(self, moments: np.ndarray, whitener: np.ndarray) -> "Posterior":
        """Observe the outcome's moments, with noise that `whitener` makes standard normal."""
        _, _, design, fixed, break_design = self.basis
        scales = np.append(fixed, np.full(design.shape[1] - len(fixed), self.amplitude**0.5))
        update = Coefficients(0 * scales, scales).condition(design, moments, whitener)
        mean, log_weight = update.posterior.mean, self.log_weight + update.log_evidence
        if break_design is None:
            return Posterior(self, log_weight, mean, update)
        log_factor, sizes, squares = weigh_breaks(update, break_design, moments)
        mean = np.append(mean - update.gain @ (break_design @ sizes), sizes)
        return Posterior(self, log_weight + log_factor, mean, update, squares)


class Posterior(NamedTuple):
    """One prior's posterior weight and mean coefficients. `update` is that without a break."""

    prior: Prior
    log_weight: float
    mean: np.ndarray
    update: Update
    break_squares: np.ndarray = np.empty(0)

    def covariance(self, moment_covariance: np.ndarray, inflation: float) -> np.ndarray:
        """Of the coefficients: the sandwich, the inflated bias, and any doubt about a break."""
        gain, bias = self.update.gain, self.update.bias_root
        smooth = inflation * bias @ bias.T + gain @ moment_covariance @ gain.T
        if (break_design := self.prior.basis.break_design) is None:
            return smooth
        lift = np.vstack([-gain @ break_design, np.eye(len(self.break_squares))])
        shift = lift @ self.mean[len(smooth) :]
        total = lift * self.break_squares @ lift.T - np.outer(shift, shift)
        total[: len(smooth), : len(smooth)] += smooth
        return total


def candidate_priors(
    kernel: Kernel | None, treatment: Table, outcome: np.ndarray, instruments: np.ndarray
) -> list[Prior]:
    """The user's kernel at each amplitude, or else curves from straight to rough."""
    if kernel is not None:
        basis = CurveBasis.of(kernel, treatment, instruments, with_trend=False)
        size = 1.0 if kernel.bounds else basis.features(treatment.rows)[:, 1:].var(axis=0).sum()
        return [Prior(basis, amplitude / size, 0.0) for amplitude in _AMPLITUDES]
    shapes = [starting_lengthscale(*treatment)]
    if treatment.schema.width > 1:
        # A confounded fit may suggest how the columns compare; only the moments can endorse it.
        problem = Problem.of(*treatment, outcome[:, None]).thinned(TUNING_ROWS)
        shapes.append(maximize_evidence(problem, Gaussian())[0])
    breaks = Breaks.of(treatment)
    break_design = None if breaks is None else instruments.T @ breaks(treatment.rows)

    def basis_of(kernel: Kernel | None) -> CurveBasis:
        basis = CurveBasis.of(kernel, treatment, instruments, with_trend=True)
        if breaks is None:
            return basis
        maps: list[Any] = [*basis.features.maps, breaks]
        return basis._replace(features=Concatenation(maps), break_design=break_design)

    priors = [Prior(basis_of(None), 0.0, np.log(_STRAIGHT))]
    shares = (1 - _STRAIGHT) * _PLAUSIBILITY / (len(shapes) * len(_FAMILIES) * _PLAUSIBILITY.sum())
    for shape in shapes:
        for family, scale, size in _FAMILIES:
            basis = basis_of(kernel_with(scale * shape, treatment.schema, family))
            priors += map(Prior, [basis] * len(shares), size * _AMPLITUDES, np.log(shares))
    return priors
