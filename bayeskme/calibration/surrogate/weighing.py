"""Weights for several likelihoods, by how well held-out runs pick out their own parameters.

Each run's θ is set among decoys. The weights maximise the log probability that the weighted sum of
log likelihoods gives to the true one. That needs no normalising constant, so it compares models of
raw outputs and of summaries alike, and it flattens one that is overconfident.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.calibration.smc import largest_step
from bayeskme.calibration.surrogate.training import OBSERVED, Likelihood
from bayeskme.regression.select import Box, select

_TOO_EASY = 0.5  # the truth's mean probability, above which the decoys say little about widths
_NEARER, _MOST_NEARER, _NEAR_DECOYS, _PROBES = 3.0, 10, 32, 12
_SHARPEST = 20.0  # power of the overlap; runs that it cannot tell apart are as good as alike
_LIMITS = 1e-6, 1.25  # of a weight; above 1 it sharpens a model that was too cautious
_WORTH = 2.0  # nats over all held-out runs that each further likelihood must gain, as in AIC
_TOTAL_SPREAD = 0.1  # of the log of the weights' sum, which is 0 for calibrated likelihoods


class Contrasts(NamedTuple):
    """For each held-out run, a set of parameters of which one is its own."""

    theta: np.ndarray  # (runs, decoys, parameters)
    logs: np.ndarray  # (likelihoods, runs, decoys)
    truth: np.ndarray
    emphasis: np.ndarray  # how much each run counts

    def log_posteriors(self, weights: np.ndarray) -> np.ndarray:
        logs = np.tensordot(weights, self.logs, 1)
        logs -= logs.max(axis=1, keepdims=True)
        return logs - np.log(np.exp(np.maximum(logs, -100)).sum(axis=1, keepdims=True))

    def at_truth(self, values: np.ndarray) -> np.ndarray:
        return values[..., np.arange(len(self.truth)), self.truth]

    def loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The emphasised log loss, and its gradient."""
        logs = self.log_posteriors(weights)
        expected = np.einsum("krd,rd->kr", self.logs, np.exp(np.maximum(logs, -100)))
        gradient = (expected - self.at_truth(self.logs)) @ self.emphasis
        return -self.at_truth(logs) @ self.emphasis, gradient

    def only(self, likelihoods: np.ndarray | list[int]) -> "Contrasts":
        return self._replace(logs=self.logs[likelihoods])


class Trial(NamedTuple):
    """One fold of held-out runs. The `observed` row is the observation's, on the same decoys."""

    likelihoods: Sequence[Likelihood]
    contrasts: Contrasts
    observed: np.ndarray
    queries: np.ndarray

    @staticmethod
    def among_runs(
        likelihoods: Sequence[Likelihood], theta: np.ndarray, queries: np.ndarray
    ) -> "Trial":
        """Decoys are the other rows of θ, whose first rows made these queries."""
        held, logs = len(queries), _evaluate(likelihoods, theta[None], np.r_[OBSERVED, queries])
        sets = np.broadcast_to(theta, (held, *theta.shape))
        contrasts = Contrasts(sets, logs[:, 1:], np.arange(held), np.ones(held))
        return Trial(likelihoods, contrasts, logs[:, 0], queries)

    def log_overlaps(self, weights: np.ndarray) -> np.ndarray:
        """The log Bhattacharyya coefficient of each run's posterior with the observation's."""
        observed = scipy.special.log_softmax(weights @ self.observed)
        return scipy.special.logsumexp((self.contrasts.log_posteriors(weights) + observed) / 2, 1)

    def nearer(
        self, weights: np.ndarray, movable: np.ndarray, rng: np.random.Generator
    ) -> Contrasts | None:
        """Decoys drawn in until they are hard to tell from the truth; None if they already are.

        The truth and its decoys scatter alike about a hidden centre, so they stay exchangeable.
        """
        far = self.contrasts
        if _ease(far, weights) < _TOO_EASY:
            return None
        held, runs = len(far.truth), far.theta[0]
        scatter = runs[rng.integers(len(runs), size=(held, _NEAR_DECOYS))] * movable

        def drawn_in(factor: float, count: int) -> Contrasts:
            sets = runs[:count, None] + (scatter - scatter[:, :1])[:count] / factor
            logs = _evaluate(self.likelihoods, sets, self.queries[:count])
            return Contrasts(sets, logs, np.zeros(count, int), far.emphasis[:count])

        for factor in _NEARER ** np.arange(1, _MOST_NEARER):
            if _ease(drawn_in(factor, min(held, _PROBES)), weights) < _TOO_EASY:
                break
        return drawn_in(factor, held)


def emphasizing_the_observed(trials: Sequence[Trial], weights: np.ndarray) -> list[Trial]:
    """Runs count by a power of their posterior's overlap with the observation's.

    The power is the highest that leaves them worth half their number. So a stray run, which says
    nothing of the observation and whose loss may be hundreds of nats, does not count at all.
    """
    parts = [trial.log_overlaps(weights) for trial in trials]
    logs = np.concatenate(parts).round(6)
    logs -= logs.max()
    emphasis = np.exp(largest_step(logs, _SHARPEST) * logs)
    emphasis *= emphasis.sum() / (emphasis @ emphasis)  # so that it sums to the runs' worth
    shares = np.split(emphasis, np.cumsum([*map(len, parts)])[:-1])
    return [
        trial._replace(contrasts=trial.contrasts._replace(emphasis=share))
        for trial, share in zip(trials, shares, strict=True)
    ]


def best_weights(
    sets: Sequence[Contrasts], shares: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """The weights with the least loss, and that loss.

    Given each likelihood's share of the best one's information, a Cauchy prior holds their weighted
    sum near 1 against the noise of a few runs, and gives way to clear evidence.
    """

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = map(sum, zip(*(s.loss(weights) for s in sets), strict=True))
        if shares is not None:
            excess = np.log(shares @ weights) / _TOTAL_SPREAD
            value += np.log1p(excess**2)
            gradient += 2 * excess / (1 + excess**2) * shares / (_TOTAL_SPREAD * shares @ weights)
        return value, weights * gradient

    count = len(sets[0].logs)
    weights = select(loss, Box(np.full(count, 1 / count), *_LIMITS, 40, 1e-5))
    return weights, loss(weights)[0]


def weigh(sets: Sequence[Contrasts], losses: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Add likelihoods in the order of their own `losses`, keeping those that earn their place."""
    first, *others = np.argsort(losses)[: np.isfinite(losses).sum()]
    chosen, least = [first], best_weights([s.only([first]) for s in sets])[1]
    for other in others:
        if (loss := best_weights([s.only([*chosen, other]) for s in sets])[1]) < least - _WORTH:
            chosen, least = [*chosen, other], loss
    weights = np.zeros(len(losses))
    shares = (known := np.maximum(gains[chosen], 1e-9)) / known.max()
    weights[chosen] = best_weights([s.only(chosen) for s in sets], shares)[0]
    # All of them read the same data, so together they may not count it more than once.
    return weights / max(1, shares @ weights[chosen])


def _ease(contrasts: Contrasts, weights: np.ndarray) -> float:
    return np.exp(contrasts.log_posteriors(weights).max(axis=1)).mean()


def _evaluate(likelihoods: Sequence[Likelihood], theta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    logs = np.nan_to_num([likelihood(theta, rows) for likelihood in likelihoods], nan=-np.inf)
    return np.maximum(logs - logs.max(axis=2, keepdims=True), -1e9)
