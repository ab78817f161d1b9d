"""The default method: alternate between learning the likelihood and running where it is high."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.study import Solution, Study
from bayeskme.calibration.summaries import MAX_OUTPUTS, learn_summaries
from bayeskme.calibration.surrogate.likelihood import Likelihood, fit_likelihood
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import whitening
from bayeskme.numerics.threads import blas_threads

_ROUNDS = 8
_FLATTENING = 0.5  # the likelihood's power in the proposals
_PARTICLES = 1024
_MAX_PARAMETERS = 100  # the fits' time grows with their cube
_LEAST_HALF = 80  # runs; fewer would leave each half unsure of the noise
_SPLITS = 2  # of runs that were not placed for this observation, into two halves each


class _Surrogate(NamedTuple):
    """The posterior under one fitted likelihood, trusted only near its runs."""

    study: Study
    likelihood: Likelihood
    fitted: np.ndarray
    outside: smc.LogDensity
    success: smc.LogDensity

    def log_likelihood(self, theta: np.ndarray, power: float = 1.0) -> np.ndarray:
        seen = self.study.prior.rounded(theta)
        return power * self.likelihood.evaluate(seen)[0] - self.outside(seen) + self.success(seen)

    def target(self, power: float) -> smc.LogDensity:
        def log_density(theta: np.ndarray) -> np.ndarray:
            density = self.study.prior.log_prob(theta)
            if (inside := np.isfinite(density)).any():
                density[inside] += self.log_likelihood(theta[inside], power)
            return density

        return log_density

    def particles(
        self, power: float, size: int, rng: np.random.Generator, sweeps: int
    ) -> np.ndarray:
        start = smc.cover(self.study.prior.jittered(self.fitted, rng), rng)
        return smc.anneal(self.target(power), start, size, rng, sweeps)

    def temper(
        self, power: float, size: int, rng: np.random.Generator, sweeps: int
    ) -> "_Posterior":
        """Particles at this power, or a lower one if no parameter explains the observation."""
        particles = self.particles(power, size, rng, sweeps)
        observed = self.likelihood.evaluate(self.study.prior.rounded(particles))[1]
        runs = np.sort(self.likelihood.typical)
        as_unusual = runs.searchsorted(observed, "right").mean() / len(runs)
        if np.median(observed) < runs[0]:  # the likelihood's sharpness then means nothing
            power = min(power, 1 / (np.median(runs) - np.median(observed)))
            particles = self.particles(power, size, rng, sweeps)
        return _Posterior(self, power, particles, float(as_unusual))


class _Posterior(NamedTuple):
    surrogate: _Surrogate
    power: float
    particles: np.ndarray
    as_unusual: float  # the share of runs with held-out residuals as odd as the observation's

    def draw(self, size: int, rng: np.random.Generator, sweeps: int = 8) -> np.ndarray:
        with blas_threads():
            return smc.refresh(self.surrogate.target(self.power), self.particles, size, rng, sweeps)


def solve(study: Study) -> Solution:
    """Spend the budget in rounds, each drawn from a flattened posterior."""
    rng, prior = study.rng(), study.prior
    if prior.width > _MAX_PARAMETERS:
        raise ValueError(
            f"The default method is limited to {_MAX_PARAMETERS} parameters, but `prior` has "
            f"{prior.width:,}. Fix some of them, or use method='kernel_abc' or `bk.minimum_mmd`."
        )
    first, *later = _schedule(study)
    if first:
        study.run(prior.sample(first, rng))
    if not later:
        with blas_threads():
            return _solve_from_table(study, rng)
    focus = None
    for size in later:
        with blas_threads():
            if len(rows := _near(study, focus)):
                count = int(np.clip(size, _PARTICLES // 2, 2 * _PARTICLES))
                focus = _fit(study, rows, rng, final=False).temper(_FLATTENING, count, rng, 4)
        study.run(prior.sample(size, rng) if focus is None else focus.draw(size, rng, 2))
    with blas_threads():
        rows = _near(study, focus)
        return _conclude(
            study, rows, [_fit(study, rows, rng, final=True)] if len(rows) else [], rng
        )


def _solve_from_table(study: Study, rng: np.random.Generator) -> Solution:
    """The posterior from runs that were not placed for this observation.

    Few of them lie in the posterior, so the likelihood's own error matters. Fits to random halves
    differ by about that error: each is flattened by as much as they disagree, and all are mixed.
    """
    rows = _near(study, None)
    for _ in range(3 if len(rows) else 0):
        fit = _fit(study, rows, rng, final=False, others=_others(study, rows))
        wider, rows = (
            rows,
            _near(study, fit.temper(_FLATTENING, _PARTICLES // 2, rng, 4), halved=True),
        )
        if len(rows) > 0.8 * len(wider):
            break
    parts = [half for _ in range(_SPLITS) for half in np.array_split(rng.permutation(rows), 2)]
    if not all(_can_learn(study, part) for part in parts):
        parts = [rows] if len(rows) else []
    others = _others(study, rows)
    fits = [_fit(study, part, rng, final=True, others=others) for part in parts]
    return _conclude(study, rows, fits, rng)


def _schedule(study: Study) -> list[int]:
    """The runs in each round. The first, from the prior, counts double."""
    rounds = min(study.budget // study.least_runs, _ROUNDS)
    if rounds < 2:
        return [study.budget]
    ends = np.round(study.budget * np.arange(2, rounds + 2) / (rounds + 1)).astype(int)
    return np.diff(ends, prepend=0).tolist()


def _conclude(
    study: Study, rows: np.ndarray, fits: list[_Surrogate], rng: np.random.Generator
) -> Solution:
    """The equal mixture of the posteriors under the `fits`, which rest on these `rows`."""
    outputs = study.outputs[rows if fits else ~study.failed]
    constant = np.ptp(outputs, axis=0) == 0
    if not fits and not constant.all():
        raise ValueError(
            f"Only {len(outputs)} of {len(study.theta)} runs succeeded, too few to learn "
            f"{study.prior.width} parameter(s) from. Raise `num_simulations`."
        )
    power = _reliability(fits, rng) if len(fits) > 1 else 1.0
    posteriors = [fit.temper(power, 2 * _PARTICLES // len(fits), rng, 6) for fit in fits]
    as_unusual = np.mean([posterior.as_unusual for posterior in posteriors] or [1])
    # An output that never varied says nothing about θ, unless the observation contradicts it.
    as_unusual *= np.allclose(outputs[0, constant], study.observed[constant], rtol=1e-6, atol=0)
    p_value = float((1 + as_unusual * len(outputs)) / (1 + len(outputs)))
    draw = partial(_draw_evenly, posteriors) if fits else study.prior.sample
    return Solution(draw, float(len(outputs)), p_value)


def _reliability(halves: list[_Surrogate], rng: np.random.Generator) -> float:
    """The share of a log likelihood's variation that the other half of the runs confirms."""
    points = np.vstack([fit.particles(_FLATTENING, _PARTICLES // 4, rng, 4) for fit in halves])
    seen = halves[0].study.prior.rounded(points)
    values = np.array([fit.likelihood.evaluate(seen)[0] for fit in halves])
    values -= values.mean(axis=1, keepdims=True)
    values /= values.std(axis=1, keepdims=True) + 1e-300
    return max(float(np.mean(values[::2] * values[1::2])), 0.1)


def _draw_evenly(posteriors: list[_Posterior], size: int, rng: np.random.Generator) -> np.ndarray:
    if len(posteriors) == 1:
        return posteriors[0].draw(size, rng)
    source = smc.resample(np.ones(len(posteriors)), size, rng)
    parts = zip(*np.unique(source, return_counts=True), strict=True)
    return rng.permutation(np.vstack([posteriors[k].draw(count, rng) for k, count in parts]))


def _can_learn(study: Study, rows: np.ndarray) -> bool:
    return len(rows) >= 2 * study.prior.width + 8 and np.ptp(study.outputs[rows], axis=0).any()


def _near(study: Study, focus: _Posterior | None, halved: bool = False) -> np.ndarray:
    """The successful runs near the last proposals; none if there is nothing to learn from yet.

    They are chosen by θ alone, which leaves p(x | θ) as it is. More are kept to be `halved`.
    """
    rows = np.flatnonzero(~study.failed)
    if not _can_learn(study, rows):
        return rows[:0]
    if focus is None:
        return rows
    scores = focus.surrogate.log_likelihood(study.theta[rows], focus.power)
    cut = np.quantile(focus.surrogate.log_likelihood(focus.particles, focus.power), 0.01) - 0.5
    least = max(study.least_runs, 8 * min(len(study.observed), MAX_OUTPUTS), len(rows) // 8)
    if halved:
        least = 2 * max(least, _LEAST_HALF)
    near = rows[np.argsort(-scores)[: max(np.sum(scores >= cut), least)]]
    return near if _can_learn(study, near) else rows


def _others(study: Study, rows: np.ndarray) -> np.ndarray:
    """The parameters of some of the runs that are not among the `rows`."""
    others = np.delete(study.theta, rows, axis=0)
    return study.prior.rounded(others[subset(len(others), 300)])


def _fit(
    study: Study,
    rows: np.ndarray,
    rng: np.random.Generator,
    *,
    final: bool,
    others: np.ndarray | None = None,
) -> _Surrogate:
    everywhere = study.prior.rounded(study.theta)
    theta, outputs = everywhere[rows], study.outputs[rows]
    # A repeated output would count its evidence twice.
    distinct = np.sort(np.unique(outputs, axis=1, return_index=True)[1])
    useful = distinct[np.ptp(outputs[:, distinct], axis=0) > 0]
    x, observed = outputs[:, useful], study.observed[useful]
    if x.shape[1] > min(MAX_OUTPUTS, len(x) // 2):
        x, observed = learn_summaries(theta, x, observed)
    likelihood = fit_likelihood(theta, x, observed, rng, final=final)
    outside = _distrust(theta, likelihood.curves.basis.landmarks, others)
    return _Surrogate(study, likelihood, theta, outside, success_log_prob(everywhere, study.failed))


def _distrust(
    theta: np.ndarray, landmarks: np.ndarray, others: np.ndarray | None
) -> smc.LogDensity:
    """A penalty that is 0 among the runs, and grows with the distance beyond them.

    Where no new run can follow the posterior outwards, only places that are nearer to the `others`,
    the runs that were ruled out, are penalised.
    """
    centre, metric = theta.mean(axis=0), whitening(theta)

    def gaps(anchors: np.ndarray, rows: np.ndarray) -> np.ndarray:
        whitened = (anchors - centre) @ metric, (rows - centre) @ metric
        return np.sqrt(squared_distances(*whitened, np.ones(())).min(axis=0))

    reach = max(1.1 * gaps(landmarks, theta).max(), 0.3)

    def penalty(rows: np.ndarray) -> np.ndarray:
        excess = np.maximum(gaps(landmarks, rows) - reach, 0)
        if others is not None and (far := excess > 0).any():
            slack = gaps(others, rows[far]) - reach if len(others) else np.inf
            excess[far] = np.maximum(excess[far] - np.maximum(slack, 0), 0)
        return (excess / min(0.3 * reach, 0.5)) ** 2

    return penalty
