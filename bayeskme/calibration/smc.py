"""Draws from an unnormalised density, by tempered sequential Monte Carlo (Del Moral et al., 2006).

Particles move by Crank-Nicolson steps about a Gaussian mixture that is fitted to the others (Cotter
et al., 2013). Those steps are reversible under the mixture, so a direction that the mixture has
right costs nothing, however many there are, and no gradient is needed of a likelihood that may have
walls and discrete parameters.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.mixture import Mixture, fit_mixture, spread_labels
from bayeskme.numerics.resampling import systematic_picks

LogDensity = Callable[[np.ndarray], np.ndarray]
_MAX_STAGES, _MAX_SWEEPS = 80, 60
_POINTS_PER_COLUMN, _MAX_COMPONENTS, _FITTED_POINTS = 16, 12, 1000  # of a mixture
_EM_STEPS = 4  # a proposal need only be roughly right
_KINSHIP = 2.0  # distinct particles share ancestors, so about two are worth one independent draw
_USEFUL = 1 / 3  # of the best chart's step; a shorter one mixes over nine times more slowly
_TAIL_SHARE = 0.15  # of a proposal, so that its tails are wider than the target's
_JUMPS = 0.15  # the share of proposals that start afresh, and so can change mode
_ACCEPTANCE = 0.3  # near the optimum for a random walk, and the step is adapted towards it
_FORGOTTEN = 0.3  # the correlation with their last places at which particles count as moved


class Chart(NamedTuple):
    """Other coordinates u for the points θ. Each map also gives log |dθ / du|."""

    forward: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    inverse: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _unchanged(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return points.copy(), np.zeros(len(points))


IDENTITY = Chart(_unchanged, _unchanged)


def outline(points: np.ndarray, rng: np.random.Generator) -> Mixture:
    """A mixture that is shaped like the points. One broad component reaches beyond their edge."""
    points = points[rng.permutation(len(points))[:_FITTED_POINTS]]
    size = np.clip(len(points) // (_POINTS_PER_COLUMN * points.shape[1]), 1, _MAX_COMPONENTS)
    worth = effective_size(np.unique(points.sum(axis=1), return_counts=True)[1]) / _KINSHIP
    whole = fit_mixture(points, np.zeros(len(points))).denoised(worth)
    if size == 1:
        return whole
    parts = fit_mixture(points, spread_labels(points, size, rng), _EM_STEPS).denoised(worth)
    weights = np.append((1 - _TAIL_SHARE) * parts.weights, _TAIL_SHARE)
    return Mixture(weights, *map(np.concatenate, zip(parts[1:], whole[1:], strict=True)))


def cover(points: np.ndarray, rng: np.random.Generator) -> Mixture:
    """The same with wider tails. The widening shrinks with the columns, as a shell does."""
    return outline(points, rng).with_tails(_TAIL_SHARE, 1 + 1.5 / points.shape[1] ** 0.5)


class Sampler:
    """Moves particles in each of the `charts` by turns, since each suits other shapes.

    A hierarchical prior's funnel is round in non-centred coordinates, and the ridge that precise
    data makes is straight in centred ones (Yu and Meng, 2011).
    """

    def __init__(self, rng: np.random.Generator, charts: Sequence[Chart] = (IDENTITY,)) -> None:
        self.rng, self.charts, self._steps = rng, charts, np.ones(len(charts))

    def from_points(self, target: LogDensity, near: np.ndarray, size: int) -> np.ndarray:
        """`size` particles that follow `target`, annealed from a mixture over the points `near`."""
        chart = self.charts[0]
        start = cover(chart.forward(near)[0], self.rng)

        def log_start(points: np.ndarray) -> np.ndarray:
            charted, log_jacobian = chart.forward(points)
            return np.nan_to_num(start.log_prob(charted) - log_jacobian, nan=-np.inf)

        points = chart.inverse(start.sample(size, self.rng))[0]
        return self.anneal(points, lambda rows: np.stack([log_start(rows), target(rows)]))

    def anneal(self, points: np.ndarray, evaluate: LogDensity) -> np.ndarray:
        """Carry particles along the geometric bridge between the two densities that it stacks."""
        size = len(points)
        values, power = evaluate(points), 0.0
        for stage in range(_MAX_STAGES):
            live = np.isfinite(values).all(axis=0)
            if not live.any():
                raise ValueError("No parameter value has both prior mass and runs that succeed.")
            gain = values[1, live] - values[0, live]
            gain -= gain.max()
            step = 1 - power if stage == _MAX_STAGES - 1 else largest_step(gain, 1 - power)
            kept, power = (
                np.flatnonzero(live)[resample(np.exp(step * gain), size, self.rng)],
                power + step,
            )
            points, values = points[kept], values[:, kept]
            # Copies of a particle are adjacent, so no half is guided by its own ancestors.
            guides = np.array_split(points.copy(), 2)[::-1]
            self._move(points, values, evaluate, np.array([1 - power, power]), guides, _FORGOTTEN)
            if power >= 1 - 1e-12:
                break
        return points

    def refresh(
        self, target: LogDensity, particles: np.ndarray, size: int, memory: float = _FORGOTTEN / 3
    ) -> np.ndarray:
        """`size` distinct draws from `target`, started from particles that already follow it.

        They move until their correlation with their starts is `memory`.
        """
        points = particles[resample(np.ones(len(particles)), size, self.rng)]
        guides, values = np.array_split(particles, 2)[::-1], target(points)[None]
        pending = np.arange(size)
        for attempt in range(_MAX_SWEEPS):
            moving, theirs = points[pending], values[:, pending]
            self._move(moving, theirs, lambda t: target(t)[None], np.ones(1), guides, memory)
            points[pending], values[:, pending] = moving, theirs
            pending = np.setdiff1d(np.arange(size), np.unique(points, axis=0, return_index=True)[1])
            if not len(pending):
                break
            self._steps, memory = self._steps / (1 + attempt), max(memory, 0.5)
        return self.rng.permutation(points)

    def _move(
        self,
        points: np.ndarray,
        values: np.ndarray,
        evaluate: LogDensity,
        powers: np.ndarray,
        guides: list[np.ndarray],
        forgotten: float,
    ) -> None:
        """Metropolis sweeps in place. Each half proposes about its guide's mixture."""
        rng, halves = self.rng, np.array_split(np.arange(len(points)), 2)
        memory, mixtures, turn = np.ones(len(points)), dict[int, list[Mixture]](), -1
        for sweep in range(_MAX_SWEEPS):
            last, turn = turn, self._turn(sweep, mixtures)
            chart = self.charts[turn]
            if turn not in mixtures:
                mixtures[turn] = [cover(chart.forward(guide)[0], rng) for guide in guides]
            steps = np.minimum(self._steps[turn] * rng.lognormal(0, 0.5, len(points)), 1)
            steps[jumps := rng.random(len(points)) < _JUMPS] = 1
            if turn != last:
                here, slopes = chart.forward(points)
            charted, odds = here.copy(), slopes.copy()
            for half, mixture in zip(halves, mixtures[turn], strict=True):
                charted[half], log_ratio = _crank_nicolson(mixture, charted[half], steps[half], rng)
                odds[half] -= log_ratio
            candidates, log_jacobian = chart.inverse(charted)
            proposed = evaluate(candidates)
            with np.errstate(invalid="ignore"):
                odds = powers @ (proposed - values) + log_jacobian - odds
            accepted = (-rng.exponential(size=len(points)) < odds) & np.isfinite(odds)
            points[accepted], values[:, accepted] = candidates[accepted], proposed[:, accepted]
            here[accepted], slopes[accepted] = charted[accepted], log_jacobian[accepted]
            memory[accepted] *= np.sqrt(1 - steps[accepted] ** 2)
            rate = (accepted[~jumps].sum() + _ACCEPTANCE) / ((~jumps).sum() + 1)
            self._steps[turn] = min(self._steps[turn] * np.exp(3 * (rate - _ACCEPTANCE)), 2)
            if memory.mean() <= forgotten:
                return

    def _turn(self, sweep: int, tried: Collection[int]) -> int:
        """The chart with the longest steps; every third sweep another, if it may be of use."""
        best, other = int(self._steps.argmax()), sweep // 3 % max(len(self.charts) - 1, 1)
        other = (best + 1 + other) % len(self.charts)
        useful = other not in tried or self._steps[other] > _USEFUL * self._steps[best]
        return other if sweep % 3 == 2 and useful else best


def _crank_nicolson(
    mixture: Mixture, points: np.ndarray, steps: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Proposals, and the mixture's log density at the points over that at the proposals.

    A point moves about a component that may have made it. A step of 1 is a fresh draw.
    """
    before, shares = mixture.responsibilities(points)
    shares[:, steps == 1] = mixture.weights[:, None]
    part = (shares.cumsum(axis=0)[:-1] < rng.random(len(points))).sum(axis=0)
    moved = mixture.means[part] + np.sqrt(1 - steps**2)[:, None] * (points - mixture.means[part])
    moved += steps[:, None] * mixture.deviations(part, rng)
    return moved, before - mixture.log_prob(moved)


def resample(weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: `size` indices in order, in proportion to non-negative weights."""
    return systematic_picks(np.cumsum(weights), size, rng.random())


def effective_size(weights: np.ndarray) -> float:
    """How many equally weighted draws the weights are worth."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def largest_step(gain: np.ndarray, most: float) -> float:
    """The largest rise in power that keeps half of the particles' worth."""
    step = most
    while effective_size(np.exp(step * gain)) < len(gain) / 2:
        step *= 0.7
    return step
