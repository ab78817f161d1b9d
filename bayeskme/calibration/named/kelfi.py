"""KELFI: a surrogate likelihood, from regressing each run's nearness to the data on θ."""

from dataclasses import dataclass

import numpy as np

from bayeskme.calibration.named import runs
from bayeskme.calibration.named.draws import least_tolerance, rebalanced, smoothed, uninformed
from bayeskme.calibration.smc import effective_size
from bayeskme.calibration.study import Solution, Study
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.regression.smoother import Smoother
from bayeskme.regression.tuning import Problem, tuned_smoother

_CANDIDATES = 16_384  # draws from the prior that the surrogate weighs
_WIDENINGS = np.geomspace(1, 1e3, 19)  # of the least tolerance
_BAYES_FACTOR = 20  # the customary mark of strong evidence


@dataclass(frozen=True)
class KELFI:
    """KELFI (Hsu and Ramos, 2019). The runs need not follow the prior, but must cover it.

    The tolerance is the smallest whose surrogate evidence is within a factor of 20 of the best:
    the best itself is as wide as the observation is unusual, however many runs lie near it.
    """

    def __call__(self, study: Study) -> Solution:
        rng, prior = study.rng(), study.prior
        table = runs.tabulate(study, rng)
        if table.out_of_reach:
            return uninformed(study, table, rng)
        x, observed = table.rows[:-1], table.rows[-1]
        distances = ((x - observed) ** 2).sum(axis=1) / 2
        # As in density estimation, few outputs let more runs count for the same bias: the
        # best bandwidth for m points in d dimensions holds about m^(4 / (4 + d)) of them.
        width = x.any(axis=0).sum()
        least = max(len(x) ** 0.5, 0.3 * len(x) ** (4 / (4 + max(width, 1))))
        variances = least_tolerance(distances, least) * _WIDENINGS
        nearness = np.zeros((len(study.theta), len(variances)))  # a failed run is not near
        nearness[~study.failed] = np.exp((distances.min() - distances[:, None]) / variances)
        normalizers = distances.min() / variances + width / 2 * np.log(variances)

        theta, points = prior.rounded(study.theta), prior.rounded(prior.sample(_CANDIDATES, rng))
        smoother = _regress(theta, nearness[:, :1])
        masses = _predict(smoother, nearness, points).mean(axis=0)
        evidence = np.log(np.maximum(masses, 1e-300)) - normalizers
        chosen = np.argmax(evidence >= evidence.max() - np.log(_BAYES_FACTOR))
        smoother = _regress(theta, nearness[:, [chosen]]) if chosen else smoother
        likelihood = _predict(smoother, nearness[:, chosen], points)
        # The deepest dip below zero shows how high the fit's ripples are.
        weights = np.where(likelihood > abs(likelihood.min(initial=0)), likelihood, 0)
        if not weights.any():
            return uninformed(study, table, rng)
        weights = rebalanced(study, table, points, weights)
        size = effective_size(nearness[:, chosen])
        return Solution(smoothed(study, points, weights, rng), size, table.p_value)


def _predict(smoother: Smoother, nearness: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The fit without an intercept, so that the likelihood falls to 0 away from the runs."""
    return Gram(smoother.kernel, points, smoother.basis) @ smoother.coefficients(nearness)


def _regress(theta: np.ndarray, nearness: np.ndarray) -> Smoother:
    return tuned_smoother(Problem.of(theta, Schema.numeric(theta.shape[1]), nearness), None, None)
