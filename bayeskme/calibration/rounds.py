"""Sequential design: fit a likelihood to the runs, and make the next ones where it is high."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.study import Study
from bayeskme.interop.priors import Prior
from bayeskme.numerics.robust import standardize
from bayeskme.numerics.threads import blas_threads

_WIDE_SHARE = 0.2
# How far draws may still correlate with the particles that they started from. Those that a user
# sees should be nearly independent; those that only place runs need just to be spread out.
_DRAW_MEMORY, _PROPOSAL_MEMORY = 0.15, 0.6
_TAIL = 0.01  # of the particles, which are too few to mark the edge of the posterior
_STRAY = 5.0  # times the median run's distance from the middle; normal draws lie within it
_MARGIN = 1.0  # nats beyond that edge, so that a fit has runs on both sides of it


def no_penalty(theta: np.ndarray) -> np.ndarray:
    return np.zeros(len(theta))


class Approximation:
    """The posterior under a likelihood that was learned from the runs at `fitted`.

    Its density is prior * likelihood^power * P(a run succeeds) * exp(-penalty). The `penalty` is 0
    among those runs and grows beyond them, where the likelihood is an extrapolation.
    """

    def __init__(
        self,
        study: Study,
        likelihood: smc.LogDensity,
        fitted: np.ndarray,
        penalty: smc.LogDensity = no_penalty,
    ) -> None:
        self.study, self.likelihood, self.fitted, self.penalty = study, likelihood, fitted, penalty
        self.starts = fitted  # the points that particles are annealed from
        self.success = success_log_prob(study.prior.rounded(study.theta), study.failed)

    def log_likelihoods(self, theta: np.ndarray, *powers: float) -> np.ndarray:
        """The log density less the prior's, with a row for each power."""
        seen = self.study.prior.rounded(theta)
        with np.errstate(all="ignore"):  # a proposal may lie absurdly far out
            logs = np.outer(powers, self.likelihood(seen)) - self.penalty(seen) + self.success(seen)
        return np.where(np.isfinite(logs), logs, -np.inf)

    def log_densities(self, theta: np.ndarray, *powers: float) -> np.ndarray:
        """The unnormalised log density, with a row for each power."""
        logs = np.tile(self.study.prior.log_prob(theta), (len(powers), 1))
        if (inside := np.isfinite(logs[0])).any():
            logs[:, inside] += self.log_likelihoods(theta[inside], *powers)
        return logs

    def target(self, power: float) -> smc.LogDensity:
        return lambda theta: self.log_densities(theta, power)[0]

    def particles(self, power: float, size: int, rng: np.random.Generator) -> "Particles":
        """Anneal `size` particles from a mixture over the runs."""
        near = self.study.prior.jittered(self.starts, rng)
        with blas_threads():
            points = sampler_for(self.study.prior, rng).from_points(self.target(power), near, size)
        return Particles(self, power, points)


def sampler_for(prior: Prior, rng: np.random.Generator) -> smc.Sampler:
    """One that moves in the prior's unbounded, non-centred coordinates as well as in its own."""
    return smc.Sampler(rng, [smc.Chart(prior.to_latent, prior.from_latent), smc.IDENTITY])


@dataclass(frozen=True)
class Particles:
    """Equally weighted points that follow an `Approximation` at this power."""

    source: Approximation
    power: float
    points: np.ndarray

    def __call__(
        self, size: int, rng: np.random.Generator, memory: float = _DRAW_MEMORY
    ) -> np.ndarray:
        """Distinct draws, moved from the points until their correlation with them is `memory`."""
        with blas_threads():
            sampler = sampler_for(self.source.study.prior, rng)
            return sampler.refresh(self.source.target(self.power), self.points, size, memory)

    def at(self, power: float, rng: np.random.Generator) -> "Particles":
        """The same particles, carried to another power."""
        sampler = sampler_for(self.source.study.prior, rng)
        points = sampler.anneal(
            self.points, lambda t: self.source.log_densities(t, self.power, power)
        )
        return Particles(self.source, power, points)

    def nearest_runs(self, least: int, wanted: int = 0) -> np.ndarray:
        """The rows of the successful runs that lie among the points, and at least `least` rows.

        Further ones make up the `wanted` number, unless they are strays: a few runs that lie far
        beyond the rest would set a fit's shape and its error. All are chosen by θ alone, which
        leaves p(x | θ) as it is.
        """
        source, rows = self.source, np.flatnonzero(~self.source.study.failed)
        scores = source.log_likelihoods(source.study.theta[rows], self.power)[0]
        edge = np.quantile(source.log_likelihoods(self.points, self.power), _TAIL) - _MARGIN
        count = max(np.sum(scores >= edge), least)
        nearest = rows[np.argsort(-scores)[: max(count, wanted)]]
        if len(nearest) <= count:
            return nearest
        # Not by the scores: a likelihood that was fitted to strays is too flat to show them.
        latent = source.study.prior.to_latent(source.study.theta[nearest])[0]
        distances = np.linalg.norm(standardize(latent).values, axis=1)
        stray = distances > _STRAY * np.median(distances)
        return np.r_[nearest[:count], nearest[count:][~stray[count:]]]


@dataclass(frozen=True)
class Proposal:
    """Where to run next. A share of `wide` draws shows whether the `narrow` ones were too sure."""

    narrow: Particles
    wide: Particles

    def __call__(self, size: int, rng: np.random.Generator) -> np.ndarray:
        wide = int(size * _WIDE_SHARE)
        parts = (self.narrow, size - wide), (self.wide, wide)
        return rng.permutation(
            np.vstack([draw(n, rng, _PROPOSAL_MEMORY) for draw, n in parts if n])
        )


def split_budget(budget: int, least_runs: int, most_rounds: int) -> list[int]:
    """The sizes of nearly equal rounds, each of `least_runs` or more if there are several."""
    rounds = int(np.clip(budget // least_runs, 1, most_rounds))
    return [*map(len, np.array_split(np.arange(budget), rounds))]


def run_rounds(
    study: Study,
    sizes: Sequence[int],
    refit: Callable[[Proposal | None], Proposal | None],
    rng: np.random.Generator,
) -> Proposal | None:
    """Make the first round from the prior, and each later one from `refit(the last proposal)`.

    Returns the last proposal. None stands for the prior.
    """
    proposal = None
    for number, size in enumerate(sizes):
        if number:
            study.report(f"fitting for round {number + 1} of {len(sizes)}")
            with blas_threads():
                proposal = refit(proposal)
        if size:
            study.report("")
            study.run(proposal(size, rng) if proposal else study.prior.sample(size, rng))
    return proposal
