"""Kernel ABC and kernel Bayes' rule: the conditional embedding of the parameters, given outputs."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.named import runs
from bayeskme.calibration.named.draws import POINTS, rebalanced, smoothed, uninformed
from bayeskme.calibration.study import Solution, Study
from bayeskme.embeddings.conditioning.bayes_rule import bayes_rule
from bayeskme.embeddings.conditioning.conditional import ConditionalEmbedding, conditional
from bayeskme.embeddings.conditioning.extrapolation import ExtrapolationWarning
from bayeskme.embeddings.embedding import embed
from bayeskme.interop.priors import Prior, read_prior


@dataclass(frozen=True)
class KernelABC:
    """Kernel ABC (Nakagome et al., 2013): regress θ on the outputs of runs from the prior."""

    def __call__(self, study: Study) -> Solution:
        rng = study.rng()
        runs.require_prior_runs(study, "kernel_abc")
        table = runs.tabulate(study, rng)
        if table.out_of_reach:
            return uninformed(study, table, rng)
        fit = conditional(table.rows[:-1], table.theta)
        return _condition(study, table, fit, len(table.theta), rng)


@dataclass(frozen=True)
class KernelBayes:
    """Kernel Bayes' rule (Xu et al., 2022), for runs that do not follow the prior.

    Args:
        proposal: Where to simulate: a prior with the same sites. None simulates from the prior.
    """

    proposal: Any = None

    def __call__(self, study: Study) -> Solution:
        rng, prior = study.rng(), study.prior
        if self.proposal is not None and study.budget:
            study.run(_propose(prior, self.proposal, study.budget, rng))
        table = runs.tabulate(study, rng)
        # The successful runs stand for the prior times the chance of success.
        points = prior.rounded(prior.sample(POINTS, rng))
        chances = np.exp(success_log_prob(prior.rounded(study.theta), study.failed)(points))
        possible = embed(points, weights=chances / chances.sum())
        with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
            rule = bayes_rule(possible, table.theta, table.rows[:-1])
        if not rule.ratio.reliable:
            raise ValueError(
                f"The runs do not cover `prior`: {rule.ratio.overlap}. Make more runs where it "
                "has its mass."
            )
        if table.out_of_reach:
            return uninformed(study, table, rng)
        return _condition(study, table, rule, rule.effective_sample_size, rng)


def _condition(
    study: Study, table: runs.Table, fit: ConditionalEmbedding, most: float, rng: Generator
) -> Solution:
    """The posterior at the observation. Its signed weights are worth 1 / Σw² runs."""
    weights = fit.weights_at(observed := table.rows[-1:])[0]
    size = float(min(1 / (weights @ weights), most))
    if size < 1:
        return uninformed(study, table, rng)
    # The effective size and the p-value already say how far the runs are.
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        points = fit.sample(observed, POINTS, key=int(rng.integers(2**31)))[:, 0]
    shares = rebalanced(study, table, points, np.ones(POINTS))
    return Solution(smoothed(study, points, shares, rng), size, table.p_value)


def _propose(prior: Prior, proposal: Any, size: int, rng: Generator) -> np.ndarray:
    """The prior's coordinates of draws from `proposal`. No run is spent outside its support."""
    source = read_prior(proposal, "proposal")
    ours, theirs = ({s.name: (s.shape, s.discrete) for s in p.sites} for p in (prior, source))
    if ours != theirs:
        raise ValueError(
            "`proposal` must have the sites of `prior`. As {name: (shape, discrete)}, it has "
            f"{theirs}, and `prior` has {ours}."
        )
    kept = np.empty((0, prior.width))
    for _ in range(100):
        theta = prior.jittered(prior.coordinates(source.values(source.sample(size, rng))), rng)
        kept = np.vstack([kept, theta[np.isfinite(prior.log_prob(theta))]])
        if len(kept) >= size:
            return kept[:size]
    raise ValueError("Under 1% of `proposal` lies in the support of `prior`. Move it closer.")
