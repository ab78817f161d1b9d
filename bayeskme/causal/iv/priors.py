"""Gaussian-process priors on the structural curve, and their posteriors given the moments."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table, Trend, kernel_basis
from bayeskme.causal.iv.breaks import Breaks, weigh_breaks
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.dot import Linear
from bayeskme.kernels.radial import Gaussian, Matern
from bayeskme.numerics.gram import Gram
from bayeskme.regression.features import Nystrom
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

_VAGUE = 5.0  # the prior sd of a slope, in sds of outcome per sd of treatment
_FLAT = 1e4  # the same for the intercept
_AMPLITUDES = np.geomspace(1e-2, 1e2, 9)  # prior variances, relative to the outcome's
_PLAUSIBILITY = (1 + _AMPLITUDES) ** -0.8  # a curve rarely varies more than the outcome does
_FAMILIES = (  # with multiples of the median lengthscale, and of the amplitudes
    (Gaussian(), 0.6, 0.3),
    (Gaussian(), 1.2, 1.0),
    (Matern(nu=0.5), 2.0, 0.3),
    (Matern(nu=1.5), 0.7, 0.3),
    (Matern(nu=1.5), 6.0, 10.0),  # nearly a cubic spline, which extrapolates along a line
)


class Space(NamedTuple):
    """Curves: a constant, a trend, and a kernel's functions. Outcomes are standardised."""

    trend: Trend | None
    basis: Nystrom | None
    design: np.ndarray  # the moments of each function
    fixed: np.ndarray  # the leading functions' prior sds; the others share an amplitude
    breaks: Breaks | None = None  # their functions come last
    break_design: np.ndarray | None = None

    @staticmethod
    def of(
        kernel: Kernel | None, treatment: Table, vectors: np.ndarray, with_trend: bool
    ) -> "Space":
        rows = treatment.rows
        trend = (
            Trend.of(treatment, with_trend) if with_trend or isinstance(kernel, Linear) else None
        )
        space = Space(trend, None, np.empty(0), np.empty(0))
        design = vectors.T @ space(rows)
        fixed = np.array([_FLAT] + [_VAGUE] * (design.shape[1] - 1) * with_trend)
        if kernel is None or isinstance(kernel, Linear):
            return Space(trend, None, design, fixed)
        basis = kernel_basis(kernel, rows, 100 if rows.shape[1] == 1 else 400)
        curved = basis.moments(rows, vectors)
        if kernel.stationary:  # functions that no moment sees keep their prior, in closed form
            seen = np.linalg.svd(curved, full_matrices=False)[2].T
            basis, curved = replace(basis, whitener=basis.whitener @ seen), curved @ seen
        return Space(trend, basis, np.hstack([design, curved]), fixed)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        parts = [part(rows) for part in (self.trend, self.basis, self.breaks) if part is not None]
        return np.hstack([np.ones((len(rows), 1)), *parts])

    def unseen(self, rows: np.ndarray, joint: bool) -> np.ndarray | float:
        """The prior covariance, or its diagonal, that the basis leaves out."""
        if self.basis is None or not self.basis.kernel.stationary:
            return 0.0
        gram, values = Gram(self.basis.kernel, rows), self.basis(rows)
        return (
            gram.dense() - values @ values.T if joint else gram.diagonal() - (values**2).sum(axis=1)
        )

    def unseen_variance(self, rows: np.ndarray, weights: np.ndarray) -> float:
        """The same for a weighted sum over the rows, in linear memory."""
        if self.basis is None or not self.basis.kernel.stationary:
            return 0.0
        seen = self.basis.moments(rows, weights[:, None])
        return float(Gram(self.basis.kernel, rows).quadratic(weights) - (seen**2).sum())

    def scales(self, amplitude: float) -> np.ndarray:
        return np.append(
            self.fixed, np.full(self.design.shape[1] - len(self.fixed), amplitude**0.5)
        )


class Belief(NamedTuple):
    """One prior's posterior: coefficients `mean`, and the map from the moments to them."""

    space: Space
    amplitude: float
    log_weight: float
    mean: np.ndarray
    gain: np.ndarray
    bias: np.ndarray  # a root of the covariance that the prior leaves, however clean the moments
    break_means: np.ndarray = np.empty(0)
    break_squares: np.ndarray = np.empty(0)

    @staticmethod
    def of(
        space: Space,
        amplitude: float,
        log_prior: float,
        observed: np.ndarray,
        whitener: np.ndarray,
    ) -> "Belief":
        scales = space.scales(amplitude)
        left, values, right = np.linalg.svd(whitener @ space.design * scales)
        rank, rotated = len(values), left.T @ (whitener @ observed)
        gain = (
            scales[:, None]
            * (right[:rank].T * (values / (1 + values**2)))
            @ left[:, :rank].T
            @ whitener
        )
        remaining = [1 / (1 + np.pad(values, (0, size - rank)) ** 2) for size in space.design.shape]
        evidence = (np.log(remaining[0]).sum() - remaining[0] @ rotated**2) / 2
        bias = scales[:, None] * right.T * remaining[1]
        belief = Belief(space, amplitude, log_prior + evidence, gain @ observed, gain, bias)
        if space.break_design is None:
            return belief
        root = np.sqrt(remaining[0])
        design = root[:, None] * left.T @ whitener @ space.break_design
        gained, means, squares = weigh_breaks(design, root * rotated)
        return belief._replace(
            log_weight=belief.log_weight + gained,
            mean=np.append(gain @ (observed - space.break_design @ means), means),
            break_means=means,
            break_squares=squares,
        )

    def covariance(self, moment_covariance: np.ndarray, blow_up: float) -> np.ndarray:
        """Of the coefficients: the sandwich, the widened bias, and any doubt about a break."""
        smooth = blow_up * self.bias @ self.bias.T + self.gain @ moment_covariance @ self.gain.T
        if self.space.break_design is None:
            return smooth
        lift = np.vstack([-self.gain @ self.space.break_design, np.eye(len(self.break_means))])
        total = lift * self.break_squares @ lift.T - np.outer(*[lift @ self.break_means] * 2)
        total[: len(smooth), : len(smooth)] += smooth
        return total


def candidate_priors(
    kernel: Kernel | None, treatment: Table, outcome: np.ndarray, vectors: np.ndarray
) -> list[tuple[Space, float, float]]:
    """Spaces, amplitudes and log prior weights: the user's kernel, or straight to rough curves."""
    if kernel is not None:
        space = Space.of(kernel, treatment, vectors, with_trend=False)
        size = 1.0 if kernel.bounds else space(treatment.rows)[:, 1:].var(axis=0).sum()
        return [(space, amplitude / size, 0.0) for amplitude in _AMPLITUDES]
    shapes = [starting_lengthscale(*treatment)]
    if treatment.schema.width > 1:
        # A confounded fit may suggest how the columns compare; only the moments can endorse it.
        problem = Problem.of(*treatment, outcome[:, None]).thinned(300)
        shapes.append(maximize_evidence(problem, Gaussian())[0])
    breaks = Breaks.of(treatment)
    break_design = None if breaks is None else vectors.T @ breaks(treatment.rows)

    def space_of(kernel: Kernel | None) -> Space:
        space = Space.of(kernel, treatment, vectors, with_trend=True)
        return space._replace(breaks=breaks, break_design=break_design)

    curved: list[tuple[Space, float, float]] = []
    for shape in shapes:
        for family, scale, size in _FAMILIES:
            space = space_of(kernel_with(scale * shape, treatment.schema, family))
            shares = 0.8 * _PLAUSIBILITY / (len(shapes) * len(_FAMILIES) * _PLAUSIBILITY.sum())
            curved += zip([space] * len(shares), size * _AMPLITUDES, np.log(shares), strict=True)
    return [(space_of(None), 0.0, np.log(0.2)), *curved]
