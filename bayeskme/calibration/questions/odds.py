"""The odds that the observation came from one set of runs and not from another.

A logistic regression tells the two sets apart on one shared set of features. Its score at the
observation is the log of Σ p(x | θ) over the first set's parameters, less that over the second's.
"""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.calibration.data.features import describe
from bayeskme.calibration.data.layout import Layout
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import squash, whitening, z_scores
from bayeskme.regression.blocks import select_block_penalties, updated_penalties
from bayeskme.regression.features import Nystrom, intercept
from bayeskme.regression.logistic import LogisticFit, fit_logistic
from bayeskme.regression.ridge import LeastSquares, Ridge

_DISTINCT = 0.05  # the variance that a summary must add; rivals' summaries often nearly coincide
_MOST_SUMMARIES, _LANDMARKS, _CANDIDATES = 30, 40, 500  # these bound the cost of a fit
_OCTAVES, _LEAST_STEPS, _MOST_CHANNELS = (1, 2, 4), 16, 16  # of trends: half of the waves at most
_REACH = 3.0  # the mean square distance, in the summaries' spreads, at which a run counts 1 / e
_NEAREST = 0.2  # of the runs, which count at least that much however odd the observation is
_PENALTIES = 1e-2, 1e6  # from nearly free, but finite where the runs separate, to dropped
_UPDATES = 5  # of the penalties, before pruning and again with it
_LEAST_OVERLAP = 5.0  # runs that are expected on the wrong side; with fewer, the sets are apart
_TAIL, _TINY = 0.1, 1e-9  # the share of runs that shows a tail's decay; a spread that is none
_PRUNING = 0.5  # degrees of freedom that a block is charged, since chance favours half of them

_Weighted = tuple[np.ndarray, np.ndarray]


class Odds(NamedTuple):
    """The log odds of the first set, with any side on which the runs set them no limit.

    A `floor` means that the second set's runs stop short of the observation: the odds may be any
    amount higher, but are at least that. A `ceiling` says the same of the first set.
    """

    estimate: float
    variance: float
    floor: float | None = None
    ceiling: float | None = None


def log_odds(
    theta: tuple[np.ndarray, np.ndarray],
    outputs: tuple[np.ndarray, np.ndarray],
    observed: np.ndarray,
    layout: Layout,
) -> Odds:
    """From each set's parameters and outputs, with the variance by Laplace's approximation."""
    rows = np.vstack([*outputs, observed])
    first = np.arange(len(rows) - 1) < len(outputs[0])
    if not np.ptp(rows, axis=0).any():
        return Odds(np.log(first.sum() / (~first).sum()), 0.0)
    blocks = describe(rows, layout) + _trends(rows, layout)
    (summaries, errors), linear = _shared_summaries(theta, blocks), np.hstack(blocks)
    blocks.append(_products(np.hstack(blocks[:3])))
    # The designs differ along the summaries whatever the rivals are, so those terms always stay.
    kept, weights = [intercept(rows)], np.ones(len(first))
    if summaries.size:
        kept += [summaries, _products(summaries)]
        blocks.append(_bumps(summaries))
        # Weights that depend on the output alone make the fit local, and keep the odds.
        distances = ((summaries[:-1] - summaries[-1]) ** 2).mean(axis=1)
        weights = np.exp(-distances / max(_REACH, np.quantile(distances, _NEAREST))) + _TINY
    scores, variance = _classify(kept, blocks, first, weights)
    variance += np.sum((errors @ _bend(summaries, scores, weights)) ** 2)
    short = [weight[lead <= 0].sum() < 1 for lead, weight in _leads(scores, first, weights)]
    estimate, floor, ceiling = scores[-1], -np.inf, np.inf
    if weights @ scipy.special.expit(-np.abs(scores[:-1])) < _LEAST_OVERLAP:
        # Sets that are apart leave the scores' scale to the penalty, but not their order. A linear
        # discriminant has lighter tails, if it parts the sets as well.
        options = scores, _discriminant(linear, first, weights)
        leads = max((_leads(option, first, weights) for option in options), key=_separation)
        # Leaving a run out moves its score by about this much, so no spread is known to be less.
        least = abs(sum(_moments(*lead)[0] for lead in leads)) / min(map(len, theta)) + _TINY
        usual, most = np.transpose([_densities_at_zero(*lead, least) for lead in leads])
        floor, ceiling = usual[0] - most[1], most[0] - usual[1]
        estimate = (floor + ceiling) / 2  # a tail between the two kinds
    return Odds(estimate, variance, floor if short[1] else None, ceiling if short[0] else None)


def _bend(summaries: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The score's gradient in the summaries at the observation, less that at the runs' centre.

    The features' linear terms make up for an error in a summary only at the usual gradient.
    """
    slopes = []
    for place in summaries[-1], np.average(summaries[:-1], axis=0, weights=weights):
        offsets = summaries[:-1] - place
        design = np.hstack([offsets, intercept(offsets), _products(offsets)])
        fit = LeastSquares.of(design, weights, len(design))
        slopes.append(fit.coefficients(scores[:-1])[: len(place)])
    return slopes[0] - slopes[1]


def _leads(scores: np.ndarray, first: np.ndarray, weights: np.ndarray) -> list[_Weighted]:
    """For each set, how much more its runs look like their own set than the observation does."""
    gaps = scores[:-1] - scores[-1]
    return [(gaps[first], weights[first]), (-gaps[~first], weights[~first])]


def _discriminant(features: np.ndarray, first: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fisher's, by ridge regression: the runs' leave-one-out values, and then the observation's."""
    ones, labels = intercept(features), 1.0 * first
    ridge = Ridge.from_features(features[:-1], 1.0, weights=weights, trend=ones[:-1])
    held_out = labels - ridge.held_out_residuals(labels)
    return np.append(held_out, ridge.predict(labels, features[-1:], ones[-1:]))


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    table = z_scores(values[:, None], weights / weights.sum())
    return table.centre[0], table.scale[0] + _TINY


def _separation(leads: list[_Weighted]) -> float:
    """The gap between the sets' means, over the sum of their spreads."""
    means, spreads = np.transpose([_moments(*lead) for lead in leads])
    return means.sum() / spreads.sum()


def _densities_at_zero(
    values: np.ndarray, weights: np.ndarray, least: float
) -> tuple[float, float]:
    """The log of the weight per unit at 0, under a normal fit and with an exponential tail."""
    mean, spread = _moments(values, weights)
    normal = np.log(weights.sum()) + scipy.stats.norm.logpdf(0, mean, max(spread, least))
    order = np.argsort(values)
    tail = order[: 2 + weights[order].cumsum().searchsorted(_TAIL * weights.sum())]
    edge = values[tail].max()
    scale = max(np.average(edge - values[tail], weights=weights[tail]), least)
    return normal, max(normal, np.log(weights[tail].sum() / scale) - abs(edge) / scale)


def _shared_summaries(
    theta: tuple[np.ndarray, np.ndarray], blocks: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The principal components of what the features predict of either set's parameters.

    Each prediction is applied to every row alike: leave-one-out values would give away the set.
    Second comes how far one standard error in each prediction moves the observation's components.
    """
    features = np.hstack(blocks)
    numbers = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    predictions, errors = [], []
    for own, start in zip(theta, (0, len(theta[0])), strict=True):
        rows = slice(start, start + len(own))
        centred = features - features[rows].mean(axis=0)
        ridge = Ridge.from_features(centred[rows], float(features.shape[1]))
        for target in ((own - own.mean(axis=0)) @ whitening(own)).T:
            tuned, noise = select_block_penalties(ridge, target, numbers, iterations=_UPDATES)
            errors.append(np.sqrt(noise * tuned.variance(centred[-1:])))
            for _ in range(_UPDATES):
                squares = tuned.coefficients(target)[0] ** 2 / noise
                penalties = updated_penalties(tuned, squares, numbers, (_PRUNING, _TINY**2))
                tuned = tuned.with_penalty(penalties.clip(max=1 / _TINY))
            predictions.append(tuned.predict(target, centred))
    # On the scale of the parameters' spread, one that the output says little about drops out.
    scaled = np.transpose(predictions) - np.mean(predictions, axis=1)
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    leading = np.flatnonzero(variances > _DISTINCT)[-_MOST_SUMMARIES:]
    metric = axes[:, leading] / np.sqrt(variances[leading])
    return scaled @ metric, np.array(errors) * metric


def _trends(rows: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """Each channel's slowest cosine waves, in octaves.

    A weak trend over noisy trials does not stand out among the principal components.
    """
    blocks, scaled = [], squash(z_scores(rows).values)
    for table in layout.tables:
        steps, channels = table.positions.shape
        if steps >= _LEAST_STEPS and channels <= _MOST_CHANNELS:
            waves = scipy.fft.dct(table.read(scaled), axis=1)
            blocks += [waves[:, k : 2 * k].reshape(len(rows), -1) for k in _OCTAVES]
    return [z_scores(block).values for block in blocks]


def _products(columns: np.ndarray) -> np.ndarray:
    left, right = np.triu_indices(columns.shape[1])
    return z_scores(columns[:, left] * columns[:, right]).values


def _bumps(summaries: np.ndarray) -> np.ndarray:
    """Gaussian kernel features, for odds that are not quadratic. They have unit mean variance."""
    kernel = Gaussian().with_lengthscale(np.sqrt(np.float64(summaries.shape[1])))
    candidates = summaries[subset(len(summaries), _CANDIDATES)]
    features = Nystrom.among(kernel, candidates, _LANDMARKS, tolerance=1e-4)(summaries)
    features = features - features.mean(axis=0)
    return features / features.std()


def _classify(
    kept: list[np.ndarray], optional: list[np.ndarray], labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """The runs' leave-one-out scores and then the observation's, and the variance of that.

    Each block's penalty is chosen by the evidence, and weak `optional` blocks are then pruned. The
    variance is from before the pruning, since a block that was dropped may yet matter.
    """
    sizes = np.array([block.shape[1] for block in kept + optional])
    features, numbers = np.hstack(kept + optional), np.repeat(np.arange(len(sizes)), sizes)
    design, charges = features[:-1], _PRUNING * (np.arange(len(sizes)) >= len(kept))

    def settle(penalties: np.ndarray, start: np.ndarray | None, charge: np.ndarray) -> LogisticFit:
        for _ in range(_UPDATES):
            penalties = np.where(numbers, penalties, 0).clip(*_PENALTIES)
            start, ridge = fit_logistic(
                design, labels, penalties, weights=weights, start=start, steps=2
            )
            for _ in range(2):  # the second is on the quadratic approximation, at little cost
                pull = ridge.features.T @ (ridge.trend.weights * (design @ start))
                pull += ridge.penalty * start
                penalties = updated_penalties(ridge, start**2, numbers, (charge, _TINY**2))
                ridge = ridge.with_penalty(np.where(numbers, penalties, 0).clip(*_PENALTIES))
                start = ridge.inverse.solve(pull)
        return fit_logistic(design, labels, ridge.penalty, weights=weights, start=start)

    full = settle(1.0 * sizes[numbers], None, 0 * charges)
    slopes, ridge = settle(full.ridge.penalty, full.coefficients, charges)
    scores, spreads = features @ slopes, ridge.variance(design)
    residuals = weights * (labels - scipy.special.expit(scores[:-1]))
    scores[:-1] -= spreads * residuals / (1 - spreads * ridge.trend.weights)
    return scores, float(full.ridge.variance(features[-1:])[0])
