"""The Bayes factor of two calibrated simulators, from the runs that they already made.

By Bayes' rule, p(x | θ) = Z · posterior(θ) / prior(θ) at every θ (Chib, 1995). Summed over a
rival's runs, however they were steered, this gives its evidence Z as

    Z = Σ p(x | θ_i) / Σ posterior(θ_i) / prior(θ_i).

The denominator is known. The ratio of two rivals' numerators is the odds that x is one of the first
rival's runs, which one classifier learns on features that they share.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.calibration.data.layout import Layout
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.questions.density import PosteriorDensity
from bayeskme.calibration.questions.odds import log_odds
from bayeskme.calibration.smc import effective_size
from bayeskme.posteriors.estimate import Estimate

LEAST_WORTH = 5.0  # runs within the posterior; a sum over fewer may be off by any factor
_PRIOR_SHARE = 0.25  # of the runs, which the default method draws from the prior


class Evidence(NamedTuple):
    """A rival's runs near its posterior, and the log of Σ posterior / prior over them."""

    theta: np.ndarray
    outputs: np.ndarray
    log_total: float
    variance: float  # of that logarithm
    worth: float  # how many equal terms the sum is worth

    @staticmethod
    def of(density: PosteriorDensity, columns: np.ndarray) -> "Evidence":
        """With outputs in the order of `columns`, and the prior conditioned on a run's success."""
        study, prior, rows = density.study, density.prior, density.near_runs
        success = success_log_prob(prior.rounded(study.theta), study.failed)
        rate = np.exp(success(prior.rounded(density.prior_draws))).mean()
        theta = prior.rounded(study.theta[rows])
        logs = density.log_ratio(theta)
        logs = logs[live := np.isfinite(logs)] - success(theta[live]) + np.log(rate)
        worth = effective_size(np.exp(logs - logs.max()))
        # The classifier smooths over the runs, so their number in the posterior is a Poisson count.
        variance = 1 / worth - 1 / len(rows)
        variance += (1 - rate) / (rate * _PRIOR_SHARE * len(study.theta))
        outputs = study.outputs[rows][:, columns]
        return Evidence(theta, outputs, scipy.special.logsumexp(logs), max(variance, 0), worth)


class BayesFactor(Estimate):
    """A log Bayes factor. Its interval is open on a side where the runs set no limit.

    That happens when one rival's runs all stop short of the observation. The other side then rests
    on `floor` or `ceiling`, which extrapolates those runs' tail cautiously, if it is finite.
    """

    floor: float | None = None
    ceiling: float | None = None

    def _bounds(self, prob: float) -> tuple[float, float]:
        unseen = np.log(-np.log((1 - prob) / 2))  # the most that a Poisson count of 0 allows
        lower, upper = super()._bounds(prob)
        if self.floor is not None:
            lower = min(self.floor - unseen, self.estimate) if self.floor > -np.inf else lower
        if self.ceiling is not None:
            upper = max(self.ceiling + unseen, self.estimate) if self.ceiling < np.inf else upper
        return lower if self.ceiling is None else -np.inf, upper if self.floor is None else np.inf

    def named(self, name: str, *, reverse: bool) -> "BayesFactor":
        """The same factor, or else that of the second rival against the first."""
        if not reverse:
            return replace(self, name=name)
        floor, ceiling = (None if end is None else -end for end in (self.ceiling, self.floor))
        return replace(self, name=name, estimate=-self.estimate, floor=floor, ceiling=ceiling)


def bayes_factor(
    first: Evidence, second: Evidence, observed: np.ndarray, layout: Layout
) -> BayesFactor:
    """The log of the first rival's evidence over the second's."""
    odds = log_odds((first.theta, second.theta), (first.outputs, second.outputs), observed, layout)
    offset = second.log_total - first.log_total
    floor, ceiling = (None if end is None else end + offset for end in (odds.floor, odds.ceiling))
    if min(first.worth, second.worth) < LEAST_WORTH:
        floor, ceiling = -np.inf, np.inf
    error = np.sqrt(odds.variance + first.variance + second.variance)
    return BayesFactor("", float(odds.estimate + offset), float(error), np.inf, floor, ceiling)
