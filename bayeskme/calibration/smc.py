"""Draws from an unnormalised density, by tempered sequential Monte Carlo."""

from collections.abc import Callable

import numpy as np

from bayeskme.numerics.mixture import Mixture, fit_mixture, spread_labels

LogDensity = Callable[[np.ndarray], np.ndarray]
_MAX_STAGES = 40


def cover(points: np.ndarray, rng: np.random.Generator, iterations: int = 6) -> Mixture:
    """A mixture that is shaped like the points, with wider tails."""
    points = points[rng.permutation(len(points))[:2000]]
    size = int(np.clip(len(points) // (8 * (points.shape[1] + 1) ** 2), 1, 12))
    return fit_mixture(points, spread_labels(points, size, rng), iterations).with_tails(
        0.15, 1 + 1.5 / points.shape[1] ** 0.5
    )


def anneal(
    target: LogDensity, start: Mixture, size: int, rng: np.random.Generator, sweeps: int = 4
) -> np.ndarray:
    """`size` particles, carried from `start` to `target` along their geometric bridge."""
    points, power = start.sample(size, rng), 0.0
    values = np.stack([start.log_prob(points), target(points)])
    for stage in range(_MAX_STAGES):
        gain = values[1] - values[0]
        if not np.isfinite(gain).any():
            raise ValueError("No parameter value has both prior mass and runs that succeed.")
        step = 1 - power if stage == _MAX_STAGES - 1 else _largest_step(gain, 1 - power)
        power += step
        kept = resample(np.exp(step * (gain - gain.max())), size, rng)
        points, values = points[kept], values[:, kept]
        evaluate = lambda t: np.stack([start.log_prob(t), target(t)])  # noqa: E731
        _move(points, values, evaluate, np.array([1 - power, power]), points.copy(), sweeps, rng)
        if power >= 1 - 1e-12:
            break
    return points


def refresh(
    target: LogDensity, particles: np.ndarray, size: int, rng: np.random.Generator, sweeps: int = 8
) -> np.ndarray:
    """`size` distinct draws from `target`, started from particles that already follow it."""
    points = particles[rng.permutation(resample(np.ones(len(particles)), size, rng))]
    values = target(points)[None]
    evaluate = lambda t: target(t)[None]  # noqa: E731
    pending = np.arange(size)
    for attempt in range(50):
        moving, theirs = points[pending], values[:, pending]
        _move(
            moving, theirs, evaluate, np.ones(1), particles, sweeps, rng, 0.5 ** max(attempt - 3, 0)
        )
        points[pending], values[:, pending] = moving, theirs
        pending = np.setdiff1d(np.arange(size), np.unique(points, axis=0, return_index=True)[1])
        if not len(pending):
            break
    return points


def resample(weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: `size` indices, in proportion to non-negative weights."""
    cumulative = np.cumsum(weights)
    return cumulative.searchsorted(
        (np.arange(size) + rng.random()) / size * cumulative[-1], "right"
    )


def effective_size(weights: np.ndarray) -> float:
    """How many equally weighted draws the weights are worth."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _largest_step(gain: np.ndarray, most: float) -> float:
    """The largest rise in power that keeps half of the live particles' worth."""
    live = gain[np.isfinite(gain)] - gain.max()
    step = most
    while effective_size(np.exp(step * live)) < len(live) / 2:
        step *= 0.7
    return step


def _move(
    points: np.ndarray,
    values: np.ndarray,
    evaluate: LogDensity,
    powers: np.ndarray,
    population: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
    stride: float = 1.0,
) -> None:
    """Metropolis sweeps in place: draws from a fitted mixture, then differential evolution."""
    (n, width), proposal = points.shape, cover(population, rng)
    for sweep in range(sweeps):
        if sweep % 2 == 0:
            candidates = proposal.sample(n, rng)
            correction = proposal.log_prob(points) - proposal.log_prob(candidates)
        else:
            first, second = population[rng.integers(len(population), size=(2, n))]
            lengths = stride * 2.4 / np.sqrt(2 * width) * 10 ** -rng.exponential(0.5, (n, 1))
            candidates, correction = points + lengths * (first - second), np.zeros(n)
        proposed = evaluate(candidates)
        accepted = -rng.exponential(size=n) < powers @ (proposed - values) + correction
        points[accepted], values[:, accepted] = candidates[accepted], proposed[:, accepted]
