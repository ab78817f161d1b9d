"""The default method: alternate between learning the likelihood and running where it is high."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.failures import success_log_prob
from bayeskme.calibration.study import Solution, Study
from bayeskme.calibration.summaries import learn_summaries
from bayeskme.calibration.surrogate.likelihood import Likelihood, fit_likelihood
from bayeskme.calibration.surrogate.regression import whitening
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.threads import blas_threads

_ROUNDS = 8
_FLATTENING = 0.5  # the likelihood's power in the proposals
_MAX_OUTPUTS = 32  # longer outputs are replaced by learned summaries
_PARTICLES = 1024


class _Surrogate(NamedTuple):
    """The posterior under one fitted likelihood, trusted only near the runs that it was fitted to."""

    study: Study
    likelihood: Likelihood
    fitted: np.ndarray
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

    def fit_p_value(self, particles: np.ndarray) -> float:
        """How often a run's residuals are as unusual as the observation's, over the posterior."""
        observed = self.likelihood.evaluate(self.study.prior.rounded(particles))[1]
        runs = np.sort(self.likelihood.typical)
        return float((1 + runs.searchsorted(observed, "right")).mean() / (1 + len(runs)))


def solve(study: Study) -> Solution:
    """Spend the budget in rounds, each drawn from a flattened posterior."""
    rng, prior = study.rng(), study.prior
    least = 12 * (prior.width + 2)  # runs that a first fit needs
    rounds = int(np.clip(study.budget // least, 1, _ROUNDS))
    sizes = np.diff(
        np.round(study.budget * np.linspace(0, 1, rounds + 2)[[0, *range(2, rounds + 2)]])
    ).astype(int)
    study.run(prior.sample(sizes[0], rng)) if sizes[0] else None
    surrogate, proposals = None, None
    # Runs made elsewhere get the same narrowing, without new runs.
    for size in sizes[1:] if rounds > 1 else [0] * 3:
        with blas_threads():
            surrogate = _refit(study, surrogate, proposals, least, rng, final=False)
            proposals = surrogate.particles(
                _FLATTENING, max(_PARTICLES // 2, min(size, 2 * _PARTICLES)), rng, 4
            )
            chosen = (
                smc.refresh(surrogate.target(_FLATTENING), proposals, size, rng, 2)
                if size
                else None
            )
        if chosen is not None:
            study.run(chosen)
    with blas_threads():
        final = _refit(study, surrogate, proposals, least, rng, final=True)
        particles = final.particles(1.0, 2 * _PARTICLES, rng, 6)
        p_value, power = final.fit_p_value(particles), 1.0
        if p_value < 2 / len(final.fitted):
            # No parameter explains the data, so the likelihood's sharpness means nothing.
            misfit = np.median(final.likelihood.typical) - np.median(
                final.likelihood.evaluate(prior.rounded(particles))[1]
            )
            power = 1 / max(misfit, 1.0)
            particles = final.particles(power, 2 * _PARTICLES, rng, 6)

    def draw(size: int, rng: np.random.Generator) -> np.ndarray:
        with blas_threads():
            return smc.refresh(final.target(power), particles, size, rng)

    return Solution(draw, effective_sample_size=float(len(final.fitted)), fit_p_value=p_value)


def _refit(
    study: Study,
    previous: _Surrogate | None,
    proposals: np.ndarray | None,
    least: int,
    rng: np.random.Generator,
    *,
    final: bool,
) -> _Surrogate:
    """Fit to the runs near the proposals. They are chosen by θ alone, which leaves p(x | θ) as it is."""
    everywhere = study.prior.rounded(study.theta)
    theta, x = everywhere[~study.failed], study.outputs[~study.failed]
    if previous is not None and proposals is not None:
        scores = previous.log_likelihood(theta, _FLATTENING)
        cut = np.quantile(previous.log_likelihood(proposals, _FLATTENING), 0.01) - 0.5
        near = np.argsort(-scores)[: max(np.sum(scores >= cut), least, len(theta) // 8)]
        theta, x = theta[near], x[near]
    varies = np.ptp(x, axis=0) > 0
    x, observed = x[:, varies], study.observed[varies]
    if x.shape[1] > _MAX_OUTPUTS:
        x, observed = learn_summaries(theta, x, observed)
    likelihood = fit_likelihood(theta, x, observed, rng, final=final)
    outside = _distrust(
        theta, likelihood.features.landmarks[:: max(1, len(likelihood.features.landmarks) // 100)]
    )
    return _Surrogate(study, likelihood, theta, outside, success_log_prob(everywhere, study.failed))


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
