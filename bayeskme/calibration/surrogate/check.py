"""Did the intervals cover on held-out runs? If not, widen them until they do."""

from collections.abc import Sequence

import numpy as np
import scipy

from bayeskme.calibration.surrogate.ensemble import TURNS, Ensemble
from bayeskme.calibration.surrogate.location import LocationScaleLikelihood
from bayeskme.calibration.surrogate.weighing import Contrasts
from bayeskme.numerics.robust import whitening, z_scores

PROB = 0.9
_FALSE_ALARMS = 0.02  # over all parameters together
_POWERS = 0.8 ** np.arange(30)
_SLACK = 1.0  # the distance of two normals 2.8 standard deviations apart
_USUAL = 0.95  # the quantile of held-out runs' disagreement that is put down to chance


def coverage(sets: Sequence[Contrasts], weights: np.ndarray) -> np.ndarray:
    """How often each parameter's interval holds the truth, and last the joint region.

    The truth's rank among its decoys, weighted by their posterior, is uniform under a right one.
    """
    hits = []
    for contrasts in sets:
        logs = contrasts.log_posteriors(weights)
        values = np.concatenate([contrasts.theta, -logs[..., None]], axis=2)
        gaps = values - contrasts.at_truth(values.transpose(2, 0, 1)).T[:, None]
        below, tied = (
            np.einsum("rd,rdp->rp", np.exp(logs), 1.0 * s) for s in (gaps < 0, gaps == 0)
        )
        low = np.append(np.full(contrasts.theta.shape[2], (1 - PROB) / 2), 0)
        # The rank is spread evenly over the truth's own mass.
        ends = [np.clip((end - below) / (tied + 1e-12), 0, 1) for end in (low, low + PROB)]
        hits.append(contrasts.emphasis @ (ends[1] - ends[0]))
    return np.sum(hits, axis=0) / sum(s.emphasis.sum() for s in sets)


def covering_power(ensemble: Ensemble) -> tuple[np.ndarray, float]:
    """The coverage as it stands, and the likelihood's power at which it is as it should be."""
    sets, weights = ensemble.contrasts, ensemble.weights
    found, runs = coverage(sets, weights), max(round(sum(s.emphasis.sum() for s in sets)), 1)
    failing, usual = scipy.stats.binom.ppf(np.array([_FALSE_ALARMS, 0.5]) / len(found), runs, PROB)
    if found.min() >= (failing - 0.5) / runs:
        return found, 1.0
    enough = (
        p for p in _POWERS if coverage(sets, p * weights).min() >= min(usual / runs, PROB - 0.02)
    )
    return found, next(enough, _POWERS[-1])


def learning_errors(ensemble: Ensemble, particles: np.ndarray) -> tuple[float, float]:
    """The standard error of the worst posterior mean, and its root mean square over directions.

    Both are in posterior standard deviations, from a jackknife over the folds that were held out.
    To first order, a change in the log likelihood moves a mean by its covariance with that
    parameter.
    """
    scores, whole = z_scores(particles).values, ensemble(particles)
    changes = np.array([ensemble.of_turn(trial)(particles) - whole for trial in ensemble.trials])
    shifts = np.nan_to_num(changes, posinf=0, neginf=0) @ scores / len(scores)
    own, whitened = (
        (TURNS - 1) * (s**2).mean(axis=0) for s in (shifts, shifts @ whitening(scores))
    )
    return float(np.sqrt(own.max())), float(np.sqrt(whitened.mean()))


def unchecked_share(ensemble: Ensemble, runs: int, inside: int) -> float:
    """How much of the held-out check fell outside the posterior, which holds `inside` of the runs.

    The weights allow for the likelihood's error where the held-out runs lie. Runs that were placed
    for other data, or not steered at all, mostly lie elsewhere.
    """
    emphasis = np.concatenate([contrasts.emphasis for contrasts in ensemble.contrasts])
    return max(0.0, 1 - inside / (runs * emphasis.mean()))


def divergence(old: np.ndarray, new: np.ndarray) -> float:
    """About the KL divergence between two posteriors, from their log likelihoods at one's draws."""
    return float(np.var(np.nan_to_num(new - old, posinf=1e9, neginf=-1e9)) / 2)


def agreeing_power(ensemble: Ensemble) -> float:
    """The power at which the likelihoods disagree about the observation no more than about runs.

    Unlike models read a misfit in unlike ways, so where they agree it has done no harm. Their
    disagreement is the mean Bhattacharyya distance of their posteriors from the weighed one, which
    grows with the power.
    """
    rivals = ensemble.rivals
    distances = []
    for trial in ensemble.trials:
        logs = np.concatenate([trial.observed[:, None], trial.contrasts.logs], axis=1)
        own = logs[rivals] * ensemble.own_weights[rivals, None, None]
        together = np.tensordot(ensemble.weights, logs, 1)[None]
        own, together = (scipy.special.log_softmax(a, axis=2) for a in (own, together))
        distances.append(-scipy.special.logsumexp((own + together) / 2, axis=2).mean(axis=0))
    observed = np.mean([row[0] for row in distances])
    usual = np.quantile(np.hstack([row[1:] for row in distances]), _USUAL)
    return float(min(1, (usual + _SLACK) / (observed + 1e-12)))


def typicality(ensemble: Ensemble, particles: np.ndarray) -> tuple[float, float]:
    """The share of runs with residuals as odd as the observation's, and the power that suits those.

    Residuals that are too large by some factor overstate the likelihood by the same one, as in a
    quasi-likelihood.
    """
    shares, power = [], 1.0
    for rival, fit in zip(ensemble.rivals, ensemble.likelihoods.values(), strict=True):
        if rival and isinstance(fit, LocationScaleLikelihood):
            observed, runs = fit.typical_at(particles), np.sort(fit.typical)
            shares.append((1 + runs.searchsorted(observed, "right").mean()) / (1 + len(runs)))
            if np.median(observed) < runs[0]:
                expected = fit.queries.shape[1] / 2
                power = min(power, expected / (expected + np.median(runs) - np.median(observed)))
    return min(1.0, len(shares) * min(shares)) if shares else 1.0, power
