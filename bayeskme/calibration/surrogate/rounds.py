"""The default method: alternate between learning the likelihood and running where it is high."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.study import Solution, Study
from bayeskme.calibration.summaries import MAX_OUTPUTS, learn_summaries
from bayeskme.calibration.surrogate.likelihood import Likelihood, fit_likelihood
from bayeskme.calibration.surrogate.regression import whitening
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.threads import blas_threads

_ROUNDS = 8
_FLATTENING = 0.5  # the likelihood's power in the proposals
_PARTICLES = 1024


class _Surrogate(NamedTuple):
    """The posterior under one fitted likelihood, trusted only near its runs."""

    study: Study
    likelihood: Likelihood
    fitted: np.ndarray
    outputs: np.ndarray
    outside: Callable[[np.ndarray], np.ndarray]
    success: Callable[[np.ndarray], np.ndarray]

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
        # How often a run's held-out residuals are as unusual as the observation's.
        p_value = (1 + runs.searchsorted(observed, "right").mean()) / (1 + len(runs))
        if np.median(observed) < runs[0]:  # the likelihood's sharpness then means nothing
            power = min(power, 1 / (np.median(runs) - np.median(observed)))
            particles = self.particles(power, size, rng, sweeps)
        return _Posterior(self, power, particles, float(p_value))


class _Posterior(NamedTuple):
    surrogate: _Surrogate
    power: float
    particles: np.ndarray
    fit_p_value: float

    def draw(self, size: int, rng: np.random.Generator, sweeps: int = 8) -> np.ndarray:
        with blas_threads():
            return smc.refresh(self.surrogate.target(self.power), self.particles, size, rng, sweeps)


def solve(study: Study) -> Solution:
    """Spend the budget in rounds, each drawn from a flattened posterior."""
    rng, prior = study.rng(), study.prior
    first, *later = _schedule(study)
    if first:
        study.run(prior.sample(first, rng))
    focus = None
    for size in later:
        with blas_threads():
            if surrogate := _refit(study, focus, rng, final=False):
                count = int(np.clip(size, _PARTICLES // 2, 2 * _PARTICLES))
                focus = surrogate.temper(_FLATTENING, count, rng, 4)
        if size:
            study.run(prior.sample(size, rng) if focus is None else focus.draw(size, rng, 2))
    with blas_threads():
        return _conclude(study, _refit(study, focus, rng, final=True), rng)


def _schedule(study: Study) -> list[int]:
    """The runs in each round. The first, from the prior, counts double."""
    rounds = min(study.budget // _least_runs(study), _ROUNDS)
    if rounds < 2:
        return [study.budget, 0, 0, 0]  # the fit still narrows, without new runs
    ends = np.round(study.budget * np.arange(2, rounds + 2) / (rounds + 1)).astype(int)
    return np.diff(ends, prepend=0).tolist()


def _least_runs(study: Study) -> int:
    return 10 * (study.prior.width + 2)


def _conclude(study: Study, surrogate: _Surrogate | None, rng: np.random.Generator) -> Solution:
    succeeded = study.outputs[~study.failed]
    if surrogate is None and np.ptp(succeeded, axis=0).any():
        raise ValueError(
            f"Only {len(succeeded)} of {len(study.theta)} runs succeeded, too few to learn "
            f"{study.prior.width} parameter(s) from. Raise `num_simulations`."
        )
    fitted = succeeded if surrogate is None else surrogate.outputs
    # An output that never varied says nothing about θ, unless the observation contradicts it.
    constant = np.ptp(fitted, axis=0) == 0
    agrees = np.allclose(fitted[0, constant], study.observed[constant], rtol=1e-6, atol=0)
    p_value = 1.0 if agrees else 1 / (1 + len(fitted))
    if surrogate is None:
        return Solution(study.prior.sample, float(len(fitted)), p_value)
    posterior = surrogate.temper(1.0, 2 * _PARTICLES, rng, 6)
    return Solution(posterior.draw, float(len(fitted)), min(p_value, posterior.fit_p_value))


def _refit(
    study: Study,
    focus: _Posterior | None,
    rng: np.random.Generator,
    *,
    final: bool,
) -> _Surrogate | None:
    """Fit to the runs near the last proposals; None if there is nothing to learn from yet.

    The runs are chosen by θ alone, which leaves p(x | θ) as it is.
    """
    everywhere = study.prior.rounded(study.theta)
    theta, outputs = everywhere[~study.failed], study.outputs[~study.failed]
    if len(theta) < 2 * study.prior.width + 8 or not np.ptp(outputs, axis=0).any():
        return None
    if focus is not None:
        scores = focus.surrogate.log_likelihood(theta, focus.power)
        cut = np.quantile(focus.surrogate.log_likelihood(focus.particles, focus.power), 0.01) - 0.5
        least = max(_least_runs(study), 8 * min(outputs.shape[1], MAX_OUTPUTS), len(theta) // 8)
        near = np.argsort(-scores)[: max(np.sum(scores >= cut), least)]
        if np.ptp(outputs[near], axis=0).any():
            theta, outputs = theta[near], outputs[near]
    # A repeated output would count its evidence twice.
    distinct = np.sort(np.unique(outputs, axis=1, return_index=True)[1])
    useful = distinct[np.ptp(outputs[:, distinct], axis=0) > 0]
    x, observed = outputs[:, useful], study.observed[useful]
    if x.shape[1] > min(MAX_OUTPUTS, len(x) // 2):
        x, observed = learn_summaries(theta, x, observed)
    likelihood = fit_likelihood(theta, x, observed, rng, final=final)
    outside = _distrust(theta, likelihood.features.landmarks)
    success = success_log_prob(everywhere, study.failed)
    return _Surrogate(study, likelihood, theta, outputs, outside, success)


def _distrust(theta: np.ndarray, landmarks: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A penalty that is 0 among the runs, and grows with the distance beyond them."""
    centre, metric = theta.mean(axis=0), whitening(theta)
    anchors = (landmarks - centre) @ metric

    def gaps(rows: np.ndarray) -> np.ndarray:
        return np.sqrt(
            squared_distances(anchors, (rows - centre) @ metric, np.ones(())).min(axis=0)
        )

    reach = max(1.1 * gaps(theta).max(), 0.3)
    return lambda rows: (np.maximum(gaps(rows) - reach, 0) / min(0.3 * reach, 0.5)) ** 2
