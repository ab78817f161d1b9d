"""Sequential design: fit a likelihood to the runs, and make the next ones where it is high."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.study import Study
from bayeskme.numerics.threads import blas_threads

_TAIL = 0.01  # of the particles, which are too few to mark the edge of the posterior
_MARGIN = 1.0  # nats beyond that edge, so that a fit has runs on both sides of it


class Approximation:
    """The posterior under a likelihood that was learned from the runs at `fitted`.

    Its density is prior * likelihood^power * P(a run succeeds) * exp(-penalty). The `penalty` is 0
    among those runs and grows beyond them, where the likelihood is an extrapolation.
    """

    def __init__(
        self, study: Study, likelihood: smc.LogDensity, fitted: np.ndarray, penalty: smc.LogDensity
    ) -> None:
        self.study, self.likelihood, self.fitted, self.penalty = study, likelihood, fitted, penalty
        self.success = success_log_prob(study.prior.rounded(study.theta), study.failed)

    def log_likelihood(self, theta: np.ndarray, power: float) -> np.ndarray:
        """The log density, less the prior's."""
        seen = self.study.prior.rounded(theta)
        return power * self.likelihood(seen) - self.penalty(seen) + self.success(seen)

    def target(self, power: float) -> smc.LogDensity:
        """The unnormalised log density."""
        return lambda theta: self.study.prior.log_prob(theta) + self.log_likelihood(theta, power)

    def particles(self, power: float, size: int, rng: np.random.Generator) -> "Particles":
        """Anneal `size` particles from a mixture over the runs."""
        start = smc.cover(self.study.prior.jittered(self.fitted, rng), rng)
        with blas_threads():
            return Particles(self, power, smc.anneal(self.target(power), start, size, rng))


@dataclass(frozen=True)
class Particles:
    """Equally weighted points that follow an `Approximation` at this power."""

    source: Approximation
    power: float
    points: np.ndarray

    def __call__(self, size: int, rng: np.random.Generator, sweeps: int = 8) -> np.ndarray:
        """Distinct draws, by Metropolis moves from the points."""
        with blas_threads():
            return smc.refresh(self.source.target(self.power), self.points, size, rng, sweeps)

    def nearest_runs(self, least: int) -> np.ndarray:
        """The rows of the successful runs that lie among the points, and at least `least` rows.

        They are chosen by θ alone, which leaves p(x | θ) as it is.
        """
        source, rows = self.source, np.flatnonzero(~self.source.study.failed)
        scores = source.log_likelihood(source.study.theta[rows], self.power)
        edge = np.quantile(source.log_likelihood(self.points, self.power), _TAIL) - _MARGIN
        return rows[np.argsort(-scores)[: max(np.sum(scores >= edge), least)]]


def split_budget(budget: int, least_runs: int, most_rounds: int) -> list[int]:
    """The sizes of nearly equal rounds, each of `least_runs` or more if there are several."""
    rounds = int(np.clip(budget // least_runs, 1, most_rounds))
    return [*map(len, np.array_split(np.arange(budget), rounds))]


def run_rounds(
    study: Study,
    sizes: Sequence[int],
    refit: Callable[[Particles | None], Particles | None],
    rng: np.random.Generator,
) -> Particles | None:
    """Make the first round from the prior, and each later one from `refit(the last proposal)`.

    Returns the last proposal. None stands for the prior.
    """
    proposal = None
    for number, size in enumerate(sizes):
        if number:
            with blas_threads():
                proposal = refit(proposal)
        if size:
            study.run(proposal(size, rng, 2) if proposal else study.prior.sample(size, rng))
    return proposal
