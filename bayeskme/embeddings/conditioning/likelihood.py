"""A learnt likelihood, which corrects the posterior mean of Bayes' rule where few rows are near.

Weighted regression has almost no rows in the tails of what the prior predicts. How `seen` depends
on `hidden` is the same under every prior, so all rows inform it, and it reaches those tails.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bayeskme.embeddings.conditioning.resampling import (
    condensed,
    distinct_rows,
    weighted_lengthscale,
)
from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.precision import Array, constant, namespace, safe_divide
from bayeskme.numerics.robust import standardize
from bayeskme.regression.location_scale import (
    LocationScale,
    fit_log_variance,
    log_squares,
    smoother_fit,
)
from bayeskme.regression.skewed import SkewedT
from bayeskme.regression.smoother import Smoother, fit_smoother
from bayeskme.regression.tuning import Problem, kernel_with, tuned_smoother

_LEAST_ROWS, _MOST_ROWS = 20, 700  # for a mean, a scale and a shape; and for their cubic cost
_ATOMS, _QUERY_BLOCK = 1024, 256  # the sides of each block of likelihoods
_LIKELIHOOD_WORTH = 20  # in rows near a query: with so many, it and the regression count equally
_REACH = 1.25  # of the prior's extent; rows beyond would set the fit's smoothness for a curved mean
_ROWS_PER_COLUMN = 30  # are used even if they lie beyond that
_BENEFIT_OF_DOUBT = 2.5  # standard errors, in favour of the learnt likelihood
_EVEN_NOISE = 0.5  # a standard deviation of the log variance that is not worth a second fit


class Likelihood(NamedTuple):
    """At each point of the prior, `seen` is a mean plus one scale times `noise`."""

    prior: Embedding
    means: Array
    scales: Array
    noise: SkewedT

    @staticmethod
    def of(prior: Embedding, model: LocationScale, shares: np.ndarray) -> "Likelihood":
        means, scales = model.at(prior.points)
        return Likelihood(prior, means, scales[:, 0], SkewedT.fit(model.residuals, shares))

    def posterior_mean(self, z: Array) -> Array:
        """The mean of the prior's points, reweighted by the likelihood of each row of z."""
        xp, means = namespace(self, z), []
        for at in range(0, len(z), _QUERY_BLOCK):
            logs = self.noise.log_densities(z[at : at + _QUERY_BLOCK], self.means, self.scales)
            peaks = constant(logs).max(axis=1, keepdims=True)  # it cancels, gradient and all
            weights = self.prior.weights[None] * xp.exp(logs - peaks)
            means.append(weights @ self.prior.points / weights.sum(axis=1, keepdims=True))
        return xp.concatenate(means)


class LikelihoodBlend(NamedTuple):
    """Moves the regression's mean towards a learnt likelihood's, where few rows are near."""

    likelihood: Likelihood
    nearby: Embedding  # counts the effective rows near a query
    trust: Array = 1.0

    def share(self, z: Array) -> Array:
        """A column with the likelihood's part in the answer at each row."""
        return self.trust * _LIKELIHOOD_WORTH / (_LIKELIHOOD_WORTH + self.nearby.at(z))[:, None]

    def shift(self, z: Array, means: Array) -> Array:
        """What to add to the regression's `means` at z."""
        return self.share(z) * (self.likelihood.posterior_mean(z) - means)


def fit_blend(
    prior: Embedding, hidden: np.ndarray, problem: Problem, fit: Smoother, predictive: Embedding
) -> LikelihoodBlend | None:
    """The blend, for numeric data that has enough rows and does not refute it."""
    if prior.schema.categorical.any() or problem.schema.categorical.any():
        return None
    atoms = condensed(prior.discretized(_ATOMS), 2 * _ATOMS)
    positive = atoms.weights > 0
    atoms = Embedding(atoms.kernel, atoms.points[positive], atoms.weights[positive], atoms.schema)
    # All rows near the prior inform the likelihood, and those that it favours count more.
    near = _near(atoms.points, hidden)
    if len(hidden) < _LEAST_ROWS or not problem.shares[near].any():
        return None
    chances = near * (problem.shares + 1 / near.sum())
    rows, counts = near.nonzero()[0], chances[near] / chances.sum()
    if len(rows) > _MOST_ROWS:
        rows, counts = distinct_rows(hidden, chances, _MOST_ROWS)
    hidden, seen = hidden[rows], problem.x[rows]
    if not (np.ptp(hidden, axis=0).any() and np.ptp(seen, axis=0).any()):
        return None
    shares, own = (_shares(counts * s[rows] / chances[rows]) for s in (problem.shares, fit.shares))
    errors = fit_smoother(fit.kernel, seen, fit.regularization, own).residuals(hidden - hidden[0])
    likelihood, held_out = _cross_fit(atoms, hidden, seen, counts)
    narrow = kernel_with(weighted_lengthscale(predictive) / 2, problem.schema)
    blend = LikelihoodBlend(likelihood, predictive.under(narrow))
    trust = trusted_part(errors, blend.share(seen) * (held_out - hidden + errors), shares)
    return blend._replace(trust=trust) if trust > 0 else None


def _cross_fit(
    prior: Embedding, hidden: np.ndarray, seen: np.ndarray, shares: np.ndarray
) -> tuple[Likelihood, np.ndarray]:
    """The likelihood, and each row's posterior mean under one that was learnt without it."""
    precisions = None
    for _ in range(2):  # where the noise varies, the second fit weighs the quiet rows more
        means = tuned_smoother(Problem.of(hidden, prior.schema, seen, precisions), None, None)
        logs = log_squares(_pooled(means.residuals(seen - seen[0]) ** 2))
        spread = tuned_smoother(Problem.of(hidden, prior.schema, logs), None, None)
        model = _location_scale(seen, means, spread)
        if model.log_variance.held_out.std() < _EVEN_NOISE:
            break
        precisions = _shares(np.exp(-model.log_variance.held_out[:, 0]))

    held_out, ranks = np.empty_like(hidden), standardize(np.c_[hidden, seen]).row_order().argsort()
    for kept, held in splits(deal_folds(len(hidden), strata=ranks)):
        smoothers = (
            fit_smoother(s.kernel, hidden[kept], s.penalty / len(kept), _shares(s.shares[kept]))
            for s in (means, spread)
        )
        rest = Likelihood.of(prior, _location_scale(seen[kept], *smoothers), _shares(shares[kept]))
        held_out[held] = rest.posterior_mean(seen[held])
    return Likelihood.of(prior, model, shares), held_out


def _location_scale(seen: np.ndarray, means: Smoother, spread: Smoother) -> LocationScale:
    seen = seen * (np.ptp(seen, axis=0) > 0)  # a constant column's rounding is not noise
    scale = partial(fit_log_variance, partial(smoother_fit, spread))
    return LocationScale.fit(seen, smoother_fit(means, seen), lambda sq: scale(_pooled(sq)))


def _pooled(squares: np.ndarray) -> np.ndarray:
    """One column of squared residuals, to which each column gives equally."""
    return safe_divide(squares, squares.mean(axis=0)).sum(axis=1, keepdims=True) + 1e-24


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _near(atoms: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which rows lie not much further out than the atoms do, or are needed to have enough."""
    centre, inverse = atoms.mean(axis=0), safe_divide(1.0, np.ptp(atoms, axis=0))
    own, theirs = (np.linalg.norm((a - centre) * inverse, axis=1) for a in (atoms, rows))
    enough = np.sort(theirs)[: _ROWS_PER_COLUMN * rows.shape[1]][-1]
    return theirs <= max(_REACH * own.max(), enough)


def trusted_part(errors: np.ndarray, shifts: np.ndarray, shares: np.ndarray) -> float:
    """The largest part of the `shifts` that the regression's held-out `errors` do not refute."""
    precisions = safe_divide(1.0, shares @ errors**2)
    agreement, size = (shares * ((shifts * other) @ precisions) for other in (errors, shifts))
    slope = safe_divide(agreement.sum(), size.sum())
    doubt = safe_divide(np.linalg.norm(agreement - slope * size), size.sum())
    # In many columns the prior's points are too sparse to deserve the benefit of the doubt.
    return np.clip(slope + _BENEFIT_OF_DOUBT * doubt / max(np.count_nonzero(precisions), 1), 0, 1)
