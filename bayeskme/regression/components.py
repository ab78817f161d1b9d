"""A regression for error bars: it allows for as much structure as the data cannot rule out.

A kernel that is tuned to predict well sets to 0 whatever it cannot see, so its error bars are
short just where the fit is poor. Here the kernel is a sum of a smooth and a rough part, and
their variances are kept off 0 by a prior, as in a mixed model.
"""

from functools import reduce
from operator import add

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.categorical import Categorical
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Matern, UnitStationary
from bayeskme.numerics.distances import summed_differences
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inverse import CholeskyInverse, Inverse
from bayeskme.numerics.precision import Array, namespace
from bayeskme.numerics.robust import standardize
from bayeskme.regression.path import RidgePath
from bayeskme.regression.select import Box, Range, select
from bayeskme.regression.smoother import Smoother
from bayeskme.regression.tuning import Problem, kernel_with, maximize_evidence

_ROWS = 400  # on which settings are chosen, since each trial costs their cube
_FAMILY = Matern(nu=1.5)  # it allows kinks, which a Gaussian kernel rules out
_ROUGH = 0.75  # median deviations, or half a standard deviation: a few turns across a column
# Each part's share of the variance has a Dirichlet prior: Jeffreys' for structure, and a flat one
# for noise. The mode is taken in log shares, which leaves an unseen part about its standard error.
_STRUCTURE_COUNT, _NOISE_COUNT = 0.5, 1.0
_SHARES = 1e-6, 1e3  # of the targets' variance, for any part
_FIRST_SHARE = 0.1
_LEVEL_VARIANCE = 10.0  # the prior's, on the overall level, relative to all the parts together
_PENALTIES = Range(1e-4, 1e3, rounds=1)  # noise to signal, to compare two kernels roughly


class Additive(UnitStationary):
    """The mean over columns of a Matérn-3/2 kernel on each: curves without interactions."""

    lengthscale: Array

    def pairwise(self, x: Array, y: Array) -> Array:
        xp = namespace(x, y, self)

        def profile(difference: Array) -> Array:
            r = abs(difference)
            return (1 + r) * xp.exp(-r)

        return summed_differences(profile, x, y, self.lengthscale / 3**0.5) / x.shape[1]

    @property
    def is_characteristic(self) -> bool:
        return False


def cautious_smoother(problem: Problem) -> Smoother:
    """The posterior mean under a smooth kernel, rough curves of single columns, and categories.

    With many columns, rough interactions look just like noise, so they could not be bounded.
    """
    sample, n = problem.thinned(_ROWS), len(problem.x)
    smooth, penalty = _smooth_kernel(sample)
    kernels = [smooth, *_rough_kernels(sample)]
    grams = [Gram(kernel, sample.x).dense() for kernel in kernels]
    sizes = np.array([gram.diagonal().mean() - gram.mean() for gram in grams]) + _SHARES[0]
    signal, noise = _variances(sample, np.array(grams) / sizes[:, None, None], sizes[0] / penalty)
    amplitudes = signal / sizes
    kernel = reduce(
        add, (k * a for k, a in zip(kernels, amplitudes / amplitudes.sum(), strict=True))
    )
    noise = noise + unseen_noise(problem.targets, problem.importance)
    return problem.fit(kernel, np.float64(noise / amplitudes.sum() / n), slack=0.1).approximation


def unseen_noise(targets: Array, importance: Array) -> Array:
    """The variance of one more row that lay a step of the targets' values off the curve.

    Counts and rare events can agree exactly by chance, which must not pass for a lack of noise.
    """
    xp = namespace(targets, importance)
    gaps = xp.diff(xp.sort(targets, axis=0), axis=0)
    widest = gaps.max(axis=0, keepdims=True)
    steps = xp.where(gaps > _SHARES[0] * widest, gaps, widest).min(axis=0)
    return importance @ steps**2 / len(targets)


def _smooth_kernel(problem: Problem) -> tuple[Kernel, float]:
    """A kernel and its penalty, with a lengthscale for each column if those pay for themselves.

    Tuned lengthscales can explain away a few events or outliers, or any noise in many columns.
    So the fall in held-out error is put to Akaike's criterion, as a score statistic with a
    sandwich variance, which a few rows cannot make large. Its square is a quarter of a deviance.
    """
    tuned = maximize_evidence(problem, _FAMILY)[0]
    scales = tuned, starting_lengthscale(problem.x, problem.schema)
    kernels = [kernel_with(scale, problem.schema, _FAMILY) for scale in scales]
    penalties, errors = zip(*(_held_out_errors(problem, k) for k in kernels), strict=True)
    gains = problem.shares * (errors[1] - errors[0])
    settings = 1 + np.count_nonzero(np.ptp(problem.x, axis=0))
    pays = 4 * max(gains.sum(), 0) ** 2 > 2 * settings * (gains @ gains)
    return kernels[not pays], penalties[not pays]


def _held_out_errors(problem: Problem, kernel: Kernel) -> tuple[float, np.ndarray]:
    """The penalty with the best evidence, and each row's squared leave-one-out error under it."""
    n, targets = len(problem.x), problem.targets
    gram = Gram(kernel, problem.x).dense()
    path = RidgePath.from_gram(gram, weights=n * problem.shares, trend=np.ones((n, 1)))
    used = problem.importance > 0
    weights = problem.importance[used]
    penalty = select(lambda grid: -path.log_evidence(targets[:, used], grid) @ weights, _PENALTIES)
    return float(penalty), path.held_out_residuals(targets, penalty) ** 2 @ problem.importance


def _rough_kernels(problem: Problem) -> list[Kernel]:
    """A sum over the numeric columns, and one over the categorical ones, where there are any."""
    schema, scales = problem.schema, standardize(problem.x).scale
    varying = scales > 0
    numeric, text = (
        (varying & kind).nonzero()[0] for kind in (~schema.categorical, schema.categorical)
    )
    kernels: list[Kernel] = []
    if len(numeric):
        kernels.append(Additive(_ROUGH * scales[numeric]).on(*schema.select(numeric).names))
    if len(text):
        kernels.append(reduce(add, (Categorical().on(schema.names[j]) for j in text)))
    return [kernel.bind(schema) for kernel in kernels]


def _variances(problem: Problem, grams: np.ndarray, ratio: float) -> tuple[np.ndarray, float]:
    """The most probable variance of each of `grams`, and of the noise with any units' effects.

    `ratio` is a guess at the first one's, over the noise's.
    """
    n, used = len(problem.x), problem.importance > 0
    if not used.any():
        return np.ones(len(grams)), 1.0
    targets, importance = problem.targets[:, used], problem.importance[used]
    shared = [] if problem.units is None else [problem.units[:, None] == problem.units]
    noise = np.diag(1 / np.maximum(n * problem.shares, _SHARES[0]))
    parts = np.array([*grams, *shared, noise]).reshape(-1, n * n)
    counts = np.append(np.full(len(parts) - 1, _STRUCTURE_COUNT), _NOISE_COUNT)

    def inverse(variances: np.ndarray) -> CholeskyInverse:
        return Inverse.cholesky(
            (variances @ parts).reshape(n, n) + _LEVEL_VARIANCE * variances.sum(), 0.0
        )

    def loss(variances: np.ndarray) -> tuple[float, np.ndarray]:
        """The deviance per row, at each target's best overall scale, and its gradient."""
        ridge, shares = inverse(variances), variances / variances.sum()
        solved = ridge.solve(targets)
        fits = (targets * solved).sum(axis=0)
        value = (
            n * importance @ np.log(fits) + ridge.log_determinant() - 2 * counts @ np.log(shares)
        )
        pulls = ridge.inverse() - (solved * (n * importance / fits)) @ solved.T
        slopes = variances * (parts @ pulls.ravel() + _LEVEL_VARIANCE * pulls.sum())
        return value / n, (slopes - 2 * (counts - counts.sum() * shares)) / n

    start = np.full(len(parts), _FIRST_SHARE)
    start[[0, -1]] = np.maximum(np.array([ratio, 1]) / (1 + ratio), _FIRST_SHARE**2)
    best = select(loss, Box(start, *_SHARES, evaluations=25, tolerance=1e-4))
    best = best * (importance @ (targets * inverse(best).solve(targets)).sum(axis=0)) / n
    return best[: len(grams)], best[len(grams) :].sum()
