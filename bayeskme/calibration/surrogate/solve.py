"""The default method: alternate between learning the likelihood and running where it is high."""

import numpy as np

from bayeskme.calibration import smc
from bayeskme.calibration.misfit import outputs_at_fault
from bayeskme.calibration.rounds import Approximation, Proposal, run_rounds
from bayeskme.calibration.study import SelfCheck, Solution, Study
from bayeskme.calibration.summaries import MAX_OUTPUTS
from bayeskme.calibration.surrogate import check
from bayeskme.calibration.surrogate.ensemble import Ensemble, Learner
from bayeskme.numerics.threads import blas_threads

_ROUNDS, _ZOOMS, _LEAST_ROUND = 7, 3, 10
_NARROW, _WIDE = 0.5, 0.2  # the likelihood's powers in the proposals
_KEPT = 0.8  # of scarce runs, so that each round still drops the furthest
_PARTICLES, _PROPOSERS = 2048, 384
_MAX_PARAMETERS = 100  # the fits' time grows with their cube
_SLOPE, _MARGIN = 2.0, 1.0  # of the penalty, in the log odds of a run being one that was ruled out
_PREDICTIVE_RUNS = 300


def solve(study: Study) -> Solution:
    """Spend the budget in rounds, each drawn from a flattened posterior, and check the answer."""
    rng, prior = study.rng(), study.prior
    if prior.width > _MAX_PARAMETERS:
        raise ValueError(
            f"The default method is limited to {_MAX_PARAMETERS} parameters, but `prior` has "
            f"{prior.width:,}. Fix some of them, or use method='kernel_abc' or `bk.minimum_mmd`."
        )
    learner = Learner(study, rng)
    # From scarce runs, a likelihood is already flattened by its own error.
    sharpness = 1 / _NARROW if len(study.theta) + study.budget < 2 * _ample(study) else 1

    def refit(last: Proposal | None) -> Proposal | None:
        if not len(rows := _near(study, last)):
            return None
        if last and not study.budget and len(rows) > _KEPT * len(last.narrow.source.fitted):
            return last  # a table of finished runs cannot be narrowed any further
        ensemble = learner.fit(rows, final=False)
        power, source = (
            sharpness * check.agreeing_power(ensemble),
            _approximation(study, ensemble, rows, rng),
        )
        wide = source.particles(power * _WIDE, _PROPOSERS, rng)
        narrow = wide.at(power * _NARROW, rng)
        fitting = check.typicality(ensemble, prior.rounded(narrow.points))[1]
        if fitting < narrow.power:
            narrow = wide = source.particles(fitting, _PROPOSERS, rng)
        return Proposal(narrow, wide)

    last = run_rounds(study, _schedule(study), refit, rng)
    study.report("fitting the posterior")
    with blas_threads():
        if not len(rows := _near(study, last)):
            return _uninformed(study)
        return _conclude(study, learner.fit(rows, final=True), rows, last, rng)


def _schedule(study: Study) -> list[int]:
    """The runs in each round. The first is from the prior, and makes up what given runs lack.

    Rounds of no runs narrow the fit to a table's runs near the posterior.
    """
    known, budget = int(np.sum(~study.failed)), study.budget
    first = max(2 * (known + budget) // (_ROUNDS + 1), 2 * _fewest(study))
    first = int(np.clip(first - known, 0, budget))
    rest = budget - first
    rounds = min(max(rest // _LEAST_ROUND, 1), _ROUNDS - 1, rest)
    later = [*map(len, np.array_split(np.arange(rest), rounds))] if rest else []
    return [first, *[0] * max(_ZOOMS - len(later), 0), *later]


def _conclude(
    study: Study,
    ensemble: Ensemble,
    rows: np.ndarray,
    last: Proposal | None,
    rng: np.random.Generator,
) -> Solution:
    """The posterior, widened by as much as its checks ask for."""
    study.report("checking and sampling")
    coverage, covering = check.covering_power(ensemble)
    agreeing, source = check.agreeing_power(ensemble), _approximation(study, ensemble, rows, rng)
    posterior = source.particles(covering * agreeing, _PARTICLES, rng)
    seen = study.prior.rounded(posterior.points[:: _PARTICLES // 256])
    p_value, fitting = check.typicality(ensemble, seen)
    if fitting < agreeing:
        posterior = source.particles(covering * fitting, _PARTICLES, rng)
    alike = posterior.nearest_runs(_PREDICTIVE_RUNS)
    odd, faults = outputs_at_fault(study.outputs[alike], study.observed, study.layout)
    used = zip(ensemble.likelihoods, ensemble.weights, strict=True)
    report = SelfCheck(
        weights={name: float(weight) for name, weight in used if weight},
        held_out=sum(len(contrasts.truth) for contrasts in ensemble.contrasts),
        coverage=coverage,
        widening=covering**-0.5,
        misfit_widening=min(fitting, agreeing) ** -0.5,
        outputs_at_fault=faults,
        beyond_runs=_beyond(source, seen),
        movement=_movement(ensemble, last, seen),
    )
    return Solution(posterior, float(len(rows)), min(2 * p_value, 2 * odd, 1.0), check=report)


def _movement(ensemble: Ensemble, last: Proposal | None, particles: np.ndarray) -> float:
    """About the KL divergence from the last round's posterior: half the log ratio's variance."""
    earlier = 0 if last is None else last.narrow.source.likelihood(particles)
    return float(np.var(np.nan_to_num(ensemble(particles) - earlier, posinf=1e9)) / 2)


def _uninformed(study: Study) -> Solution:
    """An output that never varied says nothing about θ, unless the observation contradicts it."""
    outputs = study.outputs[~study.failed]
    if np.ptp(outputs, axis=0).any():
        raise ValueError(
            f"Only {len(outputs)} of {len(study.theta)} runs succeeded, too few to learn "
            f"{study.prior.width} parameter(s) from. Raise `num_simulations`."
        )
    same = np.allclose(outputs[0], study.observed, rtol=1e-6, atol=0)
    return Solution(study.prior.sample, float(len(outputs)), 1 if same else 1 / (1 + len(outputs)))


def _fewest(study: Study) -> int:
    """The runs that a line in every parameter needs, with some to spare."""
    return 2 * study.prior.width + 8


def _ample(study: Study) -> int:
    """The runs from which every parameter's effect, and the outputs' covariance, can be learned."""
    return max(study.least_runs, 8 * min(len(study.observed), MAX_OUTPUTS))


def _can_learn(study: Study, rows: np.ndarray) -> bool:
    return len(rows) >= _fewest(study) and np.ptp(study.outputs[rows], axis=0).any()


def _near(study: Study, last: Proposal | None) -> np.ndarray:
    """The successful runs near the last proposals; none if there is nothing to learn from yet."""
    rows = np.flatnonzero(~study.failed)
    if not _can_learn(study, rows):
        return rows[:0]
    if last is None:
        return rows
    least = max(min(_ample(study), int(_KEPT * len(rows))), 2 * _fewest(study), len(rows) // 8)
    near = np.sort(last.narrow.nearest_runs(least))
    return near if _can_learn(study, near) else rows


def _approximation(
    study: Study, ensemble: Ensemble, rows: np.ndarray, rng: np.random.Generator
) -> Approximation:
    """The likelihood is trusted less where its runs give way to runs that were ruled out.

    The penalty grows smoothly, so a later round can follow the posterior outwards.
    """
    prior, ruled_out = study.prior, np.setdiff1d(np.flatnonzero(~study.failed), rows)
    if len(ruled_out) < _fewest(study):
        return Approximation(study, ensemble, study.theta[rows])
    latent = prior.to_latent(study.theta)[0]
    near, far = (smc.outline(latent[part], rng) for part in (rows, ruled_out))
    edge = (near.log_prob(latent[rows]) - far.log_prob(latent[rows])).min() - _MARGIN

    def penalty(theta: np.ndarray) -> np.ndarray:
        points = prior.to_latent(theta)[0]
        return _SLOPE * np.maximum(edge - near.log_prob(points) + far.log_prob(points), 0)

    return Approximation(study, ensemble, study.theta[rows], penalty)


def _beyond(source: Approximation, theta: np.ndarray) -> float:
    """The share of θ that is penalised, or further out than every run in some parameter."""
    runs = source.study.prior.rounded(source.fitted)
    outside = ((theta < runs.min(axis=0)) | (theta > runs.max(axis=0))).mean(axis=0).max()
    return float(max(outside, np.mean(source.penalty(theta) > 0)))
