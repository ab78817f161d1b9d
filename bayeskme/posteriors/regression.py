"""The posterior over a regression curve, under noise that varies with the input."""

from functools import partial

import jax
import numpy as np

from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding
from bayeskme.interop.summary import Summary
from bayeskme.kernels.radial import Gaussian, Matern
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.posteriors.bands import student_critical
from bayeskme.posteriors.process import GaussianProcess, row_blocks
from bayeskme.regression.location_scale import fit_log_variance, log_squares, smoother_fit
from bayeskme.regression.smoother import Smoother, fit_smoother
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence, tuned_smoother

_EVIDENCE_ROWS = 600  # settings are chosen on so many, since each trial costs their cube
_SMOOTHNESS = 1.5  # the roughest Matérn whose draws have a slope
_LEAST_DEGREES = 8  # a sample kurtosis is too noisy to claim heavier tails
_LEAST_NOISE = 1 / 16  # of the average; a run of equal 0/1 outcomes would claim to have none
_LARGEST_PENALTY = 3.0  # so that failing to find a curve never rules one out


class RegressionPosterior(GaussianProcess):
    """The function posterior over x ↦ E[f(Y) | x] that `conditional_posterior` returns.

    Its variance is the smoothing bias, which grows away from the data, plus each row's own noise
    times its squared weight, plus any structure that the fit is known to miss.
    """

    conditional: ConditionalEmbedding
    pilot: Smoother  # a rival fit, which weighs all rows alike
    smoother: Smoother
    targets: Array
    amplitude: Array  # the curve's prior variance, in units of the kernel
    noise: Array  # each row's variance
    missed: Array  # a variance, in units of the conditional's own kernel
    skewness: Array  # the noise's
    kurtosis: Array  # the noise's, in excess of a normal's

    @staticmethod
    def fit(
        conditional: ConditionalEmbedding, pilot: Smoother, values: Array
    ) -> "RegressionPosterior":
        """From `(n, 1)` values, and a first fit to them that treats all rows alike."""
        pilot = pilot.approximation
        residuals = pilot.residuals(values)
        level = _noise_level(conditional, residuals)
        smoother, missed = pilot, np.zeros(())
        if is_open(conditional, values):
            shares = pilot.shares / level
            smoother = rough_smoother(conditional, values, shares / shares.sum())
            missed = _missed_variance(conditional, pilot, smoother, values)
        # A row's own residual shows noise that the smooth level misses.
        noise = (residuals[:, 0] ** 2 + level * (residuals**2).mean()) / 2
        amplitude = prior_amplitude(smoother, values)
        scores = residuals[:, 0] / level**0.5
        scores = safe_divide(scores - scores.mean(), scores.std())
        shape = (scores**3).mean(), (scores**4).mean() - 3
        return RegressionPosterior(
            conditional, pilot, smoother, values[:, 0], amplitude, noise, missed, *shape
        )

    @property
    def schema(self) -> Schema:
        return self.conditional.schema_x

    @property
    def sites(self) -> Array:
        return self.smoother.x

    @property
    def label(self) -> str:
        return "conditional_mean"

    def mean_at(self, z: Array) -> Array:
        return self.smoother.predict(self.targets, z)

    def variance_at(self, z: Array) -> Array:
        variances = [self.covariance_at(block).diagonal() for block in row_blocks(z)]
        xp = namespace(variances)
        return xp.maximum(xp.concatenate(variances), 0)

    def covariance_at(self, z: Array) -> Array:
        missed = self.missed * Gram(self.conditional.kernel_x, z).dense()
        # Either fit may be the right one, so half their squared gap counts as error.
        gap = self.pilot.predict(self.targets, z) - self.mean_at(z)
        missed = missed + gap[:, None] * gap / 2
        return missed + error_covariance(self.smoother, z, self.amplitude, self.noise)

    def bounds_at(self, z: Array, critical: Array) -> tuple[Array, Array]:
        """Student's bounds, stretched on the side of the noise's longer tail.

        Under skewed noise, rows that happen to miss that tail give both a mean too far from it
        and too small a variance. The stretch is the score interval's, to first order.
        """
        stretch = critical * self.skewness / 2 * self._concentration(z)
        # Heavy tails make the local variance noisy, as if it had few degrees of freedom.
        xp, nearby = namespace(self), len(self.sites) / (1 + self.smoother.leverage.sum())
        degrees = xp.maximum(4 * nearby / xp.maximum(self.kurtosis, 1e-12), _LEAST_DEGREES)
        critical = student_critical(critical, degrees)
        mean, margin = self.mean_at(z), critical * safe_sqrt(self.variance_at(z))
        below, above = (1 + namespace(stretch).maximum(side * stretch, 0) for side in (-1, 1))
        return mean - below * margin, mean + above * margin

    def _concentration(self, z: Array) -> Array:
        """One over the root of the effective number of rows behind each prediction."""
        squares = [
            sum((w**2).sum(axis=0) for _, w in self.smoother.weight_blocks(sections))
            for sections in map(self.smoother.sections, row_blocks(z))
        ]
        xp = namespace(squares)
        return (
            xp.minimum(xp.concatenate(squares) + self.smoother.shares @ self.smoother.shares, 1)
            ** 0.5
        )

    def _read(self, z: Array) -> Array:
        return self.conditional.read_queries(z, "z")[0]

    def _summary(self) -> Summary:
        title = f"Posterior over E[f(Y) | x], from {len(self.sites):,} rows"
        return Summary(title, {"kernel": self.smoother.kernel})


def is_open(conditional: ConditionalEmbedding, targets: Array) -> bool:
    """Whether the kernel on x is ours to choose, which takes concrete data."""
    if conditional.given[0] is not None:
        return False
    remedy = "Give `kernel_x` and `regularization` to `conditional`, or call it outside `jit`."
    checks.require_concrete(conditional, targets, what="Tuning a posterior", remedy=remedy)
    return True


def rough_smoother(conditional: ConditionalEmbedding, targets: Array, shares: Array) -> Smoother:
    """A Matérn fit by evidence. A Gaussian kernel rules out kinks, so its error bars are short."""
    x, schema, regularization = conditional.x, conditional.schema_x, conditional.given[2]
    problem = Problem.of(x, schema, targets, shares, pooled=True).thinned(_EVIDENCE_ROWS)
    given = None if regularization is None else len(x) * regularization
    lengthscale, penalty = maximize_evidence(problem, Matern(nu=_SMOOTHNESS), given)
    kernel = jax.tree.map(
        lambda k: Matern(k.lengthscale, _SMOOTHNESS) if isinstance(k, Gaussian) else k,
        kernel_with(lengthscale, schema),
        is_leaf=lambda k: isinstance(k, Gaussian),
    )
    penalty = given or min(penalty, _LARGEST_PENALTY)
    return fit_smoother(kernel, x, np.float64(penalty / len(x)), shares, slack=0.1).approximation


def error_covariance(smoother: Smoother, z: Array, amplitude: Array, noise: Array) -> Array:
    """The covariance of the smoother's errors at z, given the prior's amplitude and rows' noise."""
    xp, sections, shares = namespace(smoother, z, noise), smoother.sections(z), smoother.shares
    # The usual GP covariance is the bias plus noise of the size that the penalty assumes.
    assumed = amplitude * smoother.regularization / xp.where(shares > 0, shares, xp.inf)
    covariance = amplitude * (Gram(smoother.kernel, z).dense() - smoother.explained(sections))
    rest, overlap = 1.0, 0.0  # the part of the prediction that is the targets' mean
    for rows, weights in smoother.weight_blocks(sections):
        covariance = covariance + (weights.T * (noise - assumed)[rows]) @ weights
        rest, overlap = rest - weights.sum(axis=0), overlap + (noise * shares)[rows] @ weights
    cross = xp.outer(rest, overlap + rest * (noise @ shares**2) / 2)
    return (covariance + covariance.T) / 2 + cross + cross.T


def prior_amplitude(smoother: Smoother, targets: Array) -> Array:
    """The prior variance, summed over targets: the larger of two estimates.

    They are the fit's squared norm per degree of freedom and the evidence's best amplitude, and
    they agree where the penalty maximises the evidence.
    """
    centred, fitted = targets - smoother.shares @ targets, smoother.predict(targets, smoother.x)
    norm = Gram(smoother.kernel, smoother.basis).quadratic(smoother.coefficients(centred)).sum()
    best = smoother.shares @ (centred * (targets - fitted)).sum(axis=1) / smoother.penalty
    return namespace(norm).maximum(norm / (smoother.leverage.sum() + 1e-30), best)


def _noise_level(conditional: ConditionalEmbedding, residuals: Array) -> Array:
    """Each row's noise variance relative to the average, by the location-scale model."""
    squares = residuals**2 / ((residuals**2).mean() + 1e-30) + 1e-30
    smoother = conditional.retuned(log_squares(squares))
    logs = fit_log_variance(partial(smoother_fit, smoother), squares).held_out[:, 0]
    level = namespace(logs).exp(logs - logs.max())
    level = namespace(level).maximum(level / level.mean(), _LEAST_NOISE)
    return level / level.mean()


def _missed_variance(
    conditional: ConditionalEmbedding, pilot: Smoother, smoother: Smoother, values: Array
) -> Array:
    """The smoother's squared bias on plausible curves, beyond what its own error bar allows.

    One curve is the pilot's. The mean of Y is often clear where f(Y) is too noisy to show any
    structure by itself, so one more predicts f(Y) from it. The last is that mean itself, as large
    as the noise in f(Y) could hide.
    """
    x, curves = conditional.x, [values - pilot.residuals(values)]
    y, means = conditional.y, conditional.smoother.approximation
    if pilot is not means and not conditional.schema_y.categorical.any():
        problem = Problem.of(y - means.residuals(y), conditional.schema_y, values, pilot.shares)
        fitted = means.predict(y, x)
        curves.append(tuned_smoother(problem, None, None).predict(values, fitted))
        # The standard error of the variance that a fit with so many degrees of freedom explains.
        unseen = (values - curves[0]).var() * (2 * means.leverage.sum()) ** 0.5 / len(x)
        curves.append(safe_divide(fitted * unseen**0.5, fitted.std(axis=0)))
    plausible = np.column_stack(curves)
    bias = (pilot.shares @ (plausible - smoother.predict(plausible, x)) ** 2).max()
    allowed = prior_amplitude(smoother, values) * smoother.regularization * smoother.leverage.sum()
    return np.maximum(2 * bias - allowed, 0)
