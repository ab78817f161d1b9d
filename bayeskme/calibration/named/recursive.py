"""Kernel recursive ABC: condition on the same data again and again, and herd the next runs."""

from dataclasses import dataclass

import numpy as np

from bayeskme.calibration.checks import comparable, novelty_p_value, summarized
from bayeskme.calibration.named import runs
from bayeskme.calibration.named.draws import feasibility, smoothed, uninformed
from bayeskme.calibration.rounds import split_budget
from bayeskme.calibration.study import Solution, Study
from bayeskme.kernels.default import default_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.selection import Pool
from bayeskme.regression.tuning import Problem, tuned_smoother

_LEAST_ROUND = 50  # runs
_POOL = 2048  # candidates to herd from
_GROWTH = (
    3.0  # of the spread in a round of search: fast, yet the next round's kernels still overlap
)
_RESOLUTION = 1e-3  # of the draws around the estimate, in spreads of the last round


@dataclass(frozen=True)
class RecursiveABC:
    """Kernel recursive ABC (Kajihara et al., 2018), which seeks the maximum of the likelihood.

    The draws are a tight cloud around the estimate, not a posterior.

    Args:
        num_rounds: The most rounds to split the budget into. Each gets at least 50 runs.
    """

    num_rounds: int = 8

    def __post_init__(self) -> None:
        checks.count(self.num_rounds, "num_rounds")

    def __call__(self, study: Study) -> Solution:
        rng = study.rng()
        first, *later = split_budget(study.budget, _LEAST_ROUND, self.num_rounds)
        if first:
            study.run(study.prior.sample(first, rng))
        recent = len(runs.successes(study)[0])
        searching = True
        for size in later:
            searching = searching and _out_of_reach(study)
            theta = _search(study, recent, size, rng) if searching else None
            outputs = study.run(_herd(study, recent, size, rng)[0] if theta is None else theta)
            recent = max(np.isfinite(outputs).all(axis=1).sum(), runs.LEAST_RUNS)
        table = runs.tabulate(study, rng)
        if table.out_of_reach:
            return uninformed(study, table, rng)._replace(point_estimate=True)
        estimate, worth = _herd(study, recent, 1, rng)
        offsets = (
            table.theta[-recent:] - table.theta[-recent:].mean(axis=0)
        ) * ~study.prior.discrete
        cloud = study.prior.rounded(estimate) + _RESOLUTION * offsets
        draw = smoothed(study, cloud, np.ones(recent), rng)
        return Solution(draw, worth, table.p_value, point_estimate=True)


def _out_of_reach(study: Study) -> bool:
    theta, outputs = runs.successes(study)
    rows = summarized(study, theta, outputs)
    return runs.Table(theta, rows, novelty_p_value(rows)).out_of_reach


def _search(study: Study, recent: int, size: int, rng: np.random.Generator) -> np.ndarray | None:
    """A wider round, about the run that came nearest. None if the prior's support has no room.

    Far from every run the weights vanish, and herding from nothing spreads its points apart. That
    is how the paper leaves a prior that is far off; here the rate is fixed.
    """
    theta, outputs = (table[-recent:] for table in runs.successes(study))
    x, observed = np.split(comparable(outputs, study.observed), [-1])
    nearest = theta[((x - observed) ** 2).sum(axis=1).argmin()]
    offsets = _GROWTH * theta.std(axis=0) * rng.standard_normal((_pool_size(size), len(nearest)))
    pool = study.prior.jittered(nearest + offsets, rng)
    pool = pool[feasibility(study)(pool)]
    return pool[:size] if len(pool) >= size else None


def _pool_size(size: int) -> int:
    return max(_POOL, 4 * size)


def _herd(
    study: Study, recent: int, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Points herded from kernel ABC on the `recent` runs, and its effective sample size."""
    prior = study.prior
    theta, outputs = (table[-recent:] for table in runs.successes(study))
    x, observed = np.split(summarized(study, theta, outputs), [-1])
    kernel = default_kernel(theta, scale=0.5)
    problem = Problem.of(x, Schema.numeric(x.shape[1]), Gram(kernel, theta, theta[:100]).dense())
    smoother = tuned_smoother(problem, None, None)
    weights = smoother.weights(smoother.sections(observed))[0]
    # The pool reaches past the last round, so the rounds can follow the likelihood outwards.
    count = _pool_size(size)
    parents, first, second = theta[rng.integers(len(theta), size=(3, count))]
    pool = prior.jittered(parents + rng.exponential(0.5, (count, 1)) * (first - second), rng)
    pool = np.vstack([pool, prior.sample(max(size, 256), rng)])
    pool = pool[feasibility(study)(pool)]
    seen = prior.rounded(pool)
    rows = Pool(kernel, seen).select(
        Gram(kernel, seen, theta) @ weights, min(size, len(pool)), sweeps=0
    )
    return pool[rows], float(min(1 / (weights @ weights), len(theta)))
