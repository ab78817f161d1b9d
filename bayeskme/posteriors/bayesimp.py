"""The Bayesian conditional embedding and two-stage posterior of BayesIMP (Chau et al., 2021)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding, require_conditional
from bayeskme.interop.summary import Checked, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, read, read_groups, read_vector
from bayeskme.numerics.inverse import CholeskyInverse, Inverse, gaussian_log_density
from bayeskme.numerics.precision import Array, broadcasting, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.robust import standardize
from bayeskme.numerics.row_labels import same_rows
from bayeskme.posteriors.conditioned import ConditionedProcess
from bayeskme.posteriors.errors import Errors
from bayeskme.posteriors.flaxman import Convolved, read_number
from bayeskme.posteriors.functionals import Domain, Functionals
from bayeskme.posteriors.process import GaussianProcess, LinearProcess, row_blocks
from bayeskme.posteriors.published import (
    JITTER,
    NOT_CALIBRATED,
    PublishedPosterior,
    observe,
    observe_share,
)
from bayeskme.posteriors.regression import CheckedCurve, conditional_errors, learned_errors
from bayeskme.regression.features import inverse_root
from bayeskme.regression.landmarks import traceable_nystrom
from bayeskme.regression.select import Range, select
from bayeskme.regression.tuning import Problem

_LIMIT = 5_000  # rows in each stage
_EVIDENCE_ROWS = 200  # settings are chosen on so many, since each trial costs their cube
_OUTPUT_SCALES = np.geomspace(2, 0.07, 10)  # of the default lengthscale on y
# The share of the kernel on y that its basis may leave out. Rounding grows as its inverse.
_TOLERANCE = 1e-7
_ERROR_LANDMARKS = 24  # values of y, through which the error in f is passed to the first stage
_REMEDY = (
    "Give `kernel_x`, `kernel_y` and `regularization` to `conditional`, and `amplitude` and "
    "`noise` to `bayes_imp`; or call it outside `jit`."
)


class TwoStagePosterior(Checked, LinearProcess):
    """The function posterior that `bayes_imp` returns if `amplitude` and `noise` are given.

    This is the published model. Its intervals state a belief; they are not calibrated error bars.
    `kernel_x`, `regularization`, `kernel_y`, `amplitude` and `noise` are its settings.
    """

    # The function is centre + ⟨f, μ(x)⟩. In an orthonormal basis, f has these coefficients, and
    # `embeddings` has the mean of each coordinate of μ(x). The error of μ(x) adds the posterior
    # covariance in x times `seen`, and the prior's times `unseen` for outputs that no row showed.
    embeddings: ConditionedProcess
    centre: Array
    f_mean: Array
    f_covariance: Array
    seen: Array
    unseen: Array
    kernel_x: Kernel
    regularization: Array
    kernel_y: Kernel
    amplitude: Array
    noise: Array

    @property
    def label(self) -> str:
        return "mean_outcome"

    def mean_at(self, z: Array) -> Array:
        first = self.embeddings
        return self.centre + Gram(self.kernel_x, z, self.sites) @ (first.weights @ self.f_mean)

    def variance_at(self, z: Array) -> Array:
        first, means = self.embeddings, self.embeddings.mean_at(z)
        variance = self.seen * first.variance_at(z) + self.unseen * first.prior.variance_at(z)
        variance += (means * (self.f_covariance @ means)).sum(axis=0)
        return namespace(variance).maximum(variance, 0)

    def covariance_between(self, left: Functionals, right: Functionals) -> Array:
        first = self.embeddings
        a, b = (side.of(first.mean_at(side.points).T) for side in (left, right))
        seen, unseen = (p.covariance_between(left, right) for p in (first, first.prior))
        return a @ self.f_covariance @ b.T + self.seen * seen + self.unseen * unseen

    def _summary(self) -> Summary:
        title = f"BayesIMP posterior over the mean outcome given x, from {len(self.sites):,} rows"
        names = "kernel_x", "regularization", "kernel_y", "amplitude", "noise"
        return Summary(title, {name: getattr(self, name) for name in names})

    def _problems(self) -> list[str]:
        return [f"{NOT_CALIBRATED} For those, leave out `amplitude` and `noise`."]


class TwoStageCurve(CheckedCurve):
    """The function posterior that `bayes_imp` returns: BayesIMP's mean, with error bars.

    `published` is the paper's own posterior. Its five settings are attributes here too.
    """

    published: TwoStagePosterior
    second: Errors  # of f. `errors` are those of averaging its fit, and its error, over Y given x

    kernel_x = property(lambda self: self.published.kernel_x)
    regularization = property(lambda self: self.published.regularization)
    kernel_y = property(lambda self: self.published.kernel_y)
    amplitude = property(lambda self: self.published.amplitude)
    noise = property(lambda self: self.published.noise)

    @property
    def schema(self) -> Schema:
        return self.published.schema

    @property
    def sites(self) -> Array:
        return self.published.sites

    @property
    def label(self) -> str:
        return self.published.label

    def mean_at(self, z: Array) -> Array:
        return self.published.mean_at(z)

    def _problems(self) -> Sequence[str]:
        stages = ("First", self.errors), ("Second", self.second)
        found = [f"{name} stage: {reason}" for name, stage in stages for reason in stage.problems()]
        if not np.ptp(self.second.smoother.x, axis=0).any():
            found.append("`y` has a single value, so nothing shows how the outcome varies with it.")
        return found

    def _summary(self) -> Summary:
        return self.published._summary()


@broadcasting()
def bayes_imp(
    conditional: ConditionalEmbedding,
    y: Any,
    outcome: Any,
    *,
    amplitude: Any = None,
    noise: Any = None,
    groups: Any = None,
) -> GaussianProcess:
    """A function posterior over x ↦ E[f(Y) | x], when f is learned from a second data set.

    Its mean is BayesIMP's, and its error bars come from both stages' held-out residuals. If you
    give `amplitude` and `noise`, you have stated the model, and get the published posterior under
    it. That traces, if all three settings of `conditional` are given too.

    Args:
        conditional: Y given x. Its lengthscales are kept; BayesIMP's evidence chooses the rest.
        y: Further rows of Y.
        outcome: f plus noise, at each of those rows.
        amplitude: a in the prior f ~ GP(0, a r), where r is `kernel_y` convolved with itself.
        noise: The variance of `outcome` about f. None selects either from the data.
        groups: A label per row of `y`, for the second data set's independent units.
    """
    same_rows(y=y, outcome=outcome, groups=groups)
    _checked_kernel(require_conditional(conditional))
    sites, schema = read(y, "y", conditional.schema_y)
    values = read_vector(outcome, "outcome", len(sites))
    checks.enough_rows(len(sites), "y", 3, "the second stage")
    checks.dense_size(len(sites), "BayesIMP", "Pass a subsample of `y` and `outcome`.", _LIMIT)
    amplitude, noise = read_number(amplitude, "amplitude"), read_number(noise, "noise")
    units = None if groups is None else read_groups({"groups": (groups, len(sites))})[0]
    if units is not None and not units.any():
        raise ValueError("`groups` names a single unit, but leaving one out needs at least 2.")
    stated = amplitude is not None and noise is not None
    if stated and units is not None:
        raise ValueError(
            "`amplitude` and `noise` state a model of independent rows, which has no `groups`. "
            "Leave either one to be learned."
        )
    published = _two_stages(conditional, Domain(sites, schema), values, amplitude, noise)
    if stated:
        return published
    outcomes = values[:, None]
    second = learned_errors(Problem.of(sites, schema, outcomes, units=units), outcomes)[0]
    first = conditional_errors(conditional, _with_error_roots(second, conditional.y))[0]
    return TwoStageCurve(first, published, second)


def _with_error_roots(errors: Errors, y: np.ndarray) -> np.ndarray:
    """The fit at each row of y, then columns G with G Gᵀ near the covariance of its errors."""
    distinct = np.unique(y, axis=0)
    landmarks = distinct[standardize(distinct).representatives(_ERROR_LANDMARKS)]
    size, inner = len(landmarks), errors.at(landmarks).covariance
    blocks = (errors.at(np.vstack([landmarks, block])).covariance for block in row_blocks(y))
    parts = [(block[size:, :size].copy(), block.diagonal()[size:].copy()) for block in blocks]
    cross, variances = map(np.concatenate, zip(*parts, strict=True))
    roots = cross @ inverse_root(inner, _TOLERANCE)
    # Rows far from any landmark keep their whole variance, as if it were shared.
    roots *= safe_sqrt(safe_divide(variances, (roots**2).sum(axis=1)))[:, None]
    return np.hstack([errors.mean_at(y), roots])


def _two_stages(
    conditional: ConditionalEmbedding, second: Domain, values: Array, amplitude: Array, noise: Array
) -> TwoStagePosterior:
    """The published posterior, given `values` of the outcome at the `second` data set's rows."""
    kernel_y, sites = _checked_kernel(conditional), second.rows
    pooled = namespace(conditional.y, sites).concatenate([conditional.y, sites])
    centred = values - values.mean()
    if conditional.given[1] is None or amplitude is None or noise is None:
        data = pooled, centred, amplitude, noise
        checks.require_concrete(kernel_y, data, what="Tuning BayesIMP", remedy=_REMEDY)
        # The second stage chooses the kernel: in the first, another would mean other data.
        scales = _OUTPUT_SCALES if conditional.given[1] is None else [1.0]
        kernels = [kernel_y.with_lengthscale(scale * kernel_y.lengthscale) for scale in scales]
        rows = _evidence_rows(sites, centred)
        grams = (Gram(convolved(kernel, pooled), sites[rows]).dense() for kernel in kernels)
        fits = [_select_variances(gram, centred[rows, None], amplitude, noise) for gram in grams]
        best = np.argmax([fit.log_evidence for fit in fits])
        kernel_y, amplitude, noise = kernels[best], fits[best].amplitude, fits[best].noise

    # Functions are written in an orthonormal basis of the rows' span, where L⁻¹ is the identity.
    span = traceable_nystrom(kernel_y, pooled, len(pooled), _TOLERANCE)
    prior, basis = convolved(kernel_y, pooled), Functionals(span.points, span.whitener.T)
    f = observe(prior, second, centred, noise / amplitude)
    # One covariance serves both stages: between f's coordinates and its values at all rows.
    cross, n = f.prior.covariance_between(Functionals(pooled), basis), len(conditional.y)
    marginal = f.prior.covariance_between(basis, basis)
    f_mean = f.weights @ cross[n:]
    f_covariance = amplitude * (marginal - cross[n:].T @ f.inverse.solve(cross[n:]))
    f_moment = f_covariance + f_mean[:, None] * f_mean[None]

    # Each row's k(y_i, ·) is seen at the training outputs alone, and interpolated from there.
    interpolated = _interpolator(prior, conditional.y).solve(cross[:n])
    coordinates = Gram(kernel_y, conditional.y) @ interpolated
    seen = (cross[:n].T @ interpolated * f_moment).sum()
    unseen = (marginal * f_moment).sum() - seen
    kernel_x, penalty = _first_stage_settings(conditional, kernel_y, prior)
    inputs = Domain(conditional.x, conditional.schema_x)
    embeddings = observe(kernel_x, inputs, coordinates.T, penalty)
    moments = values.mean(), f_mean, f_covariance, seen, unseen
    settings = kernel_x, penalty / n, kernel_y, amplitude, noise
    return TwoStagePosterior(inputs, embeddings, *moments, *settings)


def embedding_posterior(conditional: ConditionalEmbedding, z: Array) -> PublishedPosterior:
    """μ ~ GP(0, k ⊗ r), seen at the training outputs, at the single clean row z."""
    kernel_y, x, y = _checked_kernel(conditional), conditional.x, conditional.y
    prior = convolved(kernel_y, y)
    kernel_x, penalty = _first_stage_settings(conditional, kernel_y, prior)
    section = Gram(kernel_x, x, z).dense()[:, 0]
    weights = Inverse.cholesky(Gram(kernel_x, x).dense(), penalty).solve(section)
    variance, outputs = Gram(kernel_x, z).diagonal()[0] + 1e-30, Domain(y, conditional.schema_y)
    means, share = Gram(kernel_y, y) @ weights, section @ weights / variance
    process = observe_share(prior * variance, outputs, share, lambda _: means)
    return PublishedPosterior(**vars(process), model="bayesimp", kernel=kernel_y)


def convolved(kernel: Gaussian, y: Array) -> Convolved:
    """The kernel's convolution with itself, under a window that holds the rows of y."""
    xp = namespace(kernel, y)
    unit = xp.broadcast_to(kernel.lengthscale, y.shape[1:])
    # The prior all but rules out a row outside the window, which would then swamp the evidence.
    furthest = abs((y - y.mean(axis=0)) / unit).max()
    width = xp.maximum(2 * xp.maximum((y.std(axis=0) / unit).max(), 1), furthest)
    return Convolved(np.float64(1), width, y.mean(axis=0), unit)


def _first_stage_settings(
    conditional: ConditionalEmbedding, kernel_y: Kernel, prior: Kernel
) -> tuple[Kernel, Array]:
    """K and nλ. What is open minimises m log det K_λ + tr(K_λ⁻¹ L R⁻¹ L), over K's amplitude.

    m counts the directions of R that rise above its jitter. The others hold no data, and
    counting them would drive λ to 0.
    """
    given, _, regularization = conditional.given
    penalty = None if regularization is None else len(conditional.x) * regularization
    if given is not None and penalty is not None:
        return given, penalty
    checks.require_concrete(conditional, prior, what="Tuning BayesIMP", remedy=_REMEDY)
    rows, kernel = _evidence_rows(conditional.x, conditional.y), conditional.kernel_x
    x, y = conditional.x[rows], conditional.y[rows]
    interpolator, outputs = _interpolator(prior, y), Gram(kernel_y, y).dense()
    count = len(y) - interpolator.penalty * interpolator.inverse_diagonal().sum()
    targets = interpolator.whiten(outputs).T / count**0.5
    fit = _select_variances(Gram(kernel, x).dense(), targets, None if given is None else 1, penalty)
    return kernel * fit.amplitude if given is None else kernel, fit.noise


class _Variances(NamedTuple):
    log_evidence: float
    amplitude: Array
    noise: Array


def _select_variances(gram: Array, targets: Array, amplitude: Array, noise: Array) -> _Variances:
    """Fill in whichever is None, by the evidence under N(0, amplitude gram + noise I).

    The targets' squares are summed into one observation's, which `RidgePath` cannot express.
    """
    spectrum = Inverse.spectral(gram, 1.0)
    squares = ((spectrum.vectors.T @ targets) ** 2).sum(axis=1) + 1e-200
    level, size = spectrum.values.mean(), squares.mean()

    def at(ratios: Array) -> _Variances:
        variances = spectrum.values + ratios[..., None]
        fit = (squares / variances).sum(axis=-1)
        best = fit / len(gram) if noise is None else noise / ratios
        scale = best if amplitude is None else amplitude
        evidence = gaussian_log_density(fit, np.log(variances).sum(axis=-1), len(gram), scale)
        return _Variances(evidence, scale, scale * ratios)

    if amplitude is not None and noise is not None:
        return at(noise / amplitude)
    low, high = 1e-7 * level, 1e3 * level  # noise over amplitude, from exact to pure noise
    # One variance alone stays near the targets' own, or it would undo the one that was given.
    if amplitude is not None:
        low, high = 1e-5 * size / amplitude, 20 * size / amplitude
    elif noise is not None:
        low, high = noise * level / (20 * size), noise * level / (1e-4 * size)
    return at(select(lambda ratios: -at(ratios).log_evidence, Range(low, high)))


def _evidence_rows(*columns: Array) -> np.ndarray:
    return standardize(np.column_stack(columns)).representatives(_EVIDENCE_ROWS)


def _interpolator(prior: Kernel, y: Array) -> CholeskyInverse:
    matrix = Gram(prior, y).dense()
    return Inverse.cholesky(matrix, JITTER * matrix.trace())


def _checked_kernel(conditional: ConditionalEmbedding) -> Gaussian:
    checks.dense_size(len(conditional.y), "BayesIMP", "The default model has no limit.", _LIMIT)
    kernel = conditional.kernel_y
    if not isinstance(kernel, Gaussian):
        raise TypeError(f"BayesIMP needs numeric `y` and a Gaussian `kernel_y`, not {kernel}.")
    return kernel
