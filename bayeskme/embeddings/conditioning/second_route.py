"""How far Bayes' rule follows a learnt likelihood, in place of its weighted regression."""

from typing import NamedTuple

import numpy as np

from bayeskme.embeddings.conditioning.density_ratio import condensed, resampled
from bayeskme.embeddings.conditioning.likelihood import Likelihood, learn_likelihood
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics.precision import Array, safe_divide
from bayeskme.regression.smoother import Smoother, fit_smoother
from bayeskme.regression.tuning import Problem, kernel_with

_LEAST_ROWS, _MOST_ROWS = 20, 700
_LIKELIHOOD_WORTH = 20  # in rows near a query: with so many, both routes count equally
_REACH, _ROWS_PER_COLUMN = 1.25, 30
_BENEFIT_OF_DOUBT = 2.5  # standard errors, in favour of the learnt likelihood


class SecondRoute(NamedTuple):
    """Moves the regression's mean towards a learnt likelihood's, where few rows are near."""

    likelihood: Likelihood
    nearby: Embedding  # counts the effective rows near a query
    trust: Array = 1.0

    def share(self, z: Array) -> Array:
        """A column with the likelihood's part in the answer at each row."""
        return self.trust * _LIKELIHOOD_WORTH / (_LIKELIHOOD_WORTH + self.nearby.at(z))[:, None]


def second_route(
    prior: Embedding, hidden: np.ndarray, problem: Problem, fit: Smoother, predictive: Embedding
) -> SecondRoute | None:
    """The learnt likelihood, for numeric data that has enough rows."""
    if prior.schema.categorical.any() or problem.schema.categorical.any():
        return None
    atoms = condensed(prior.discretized(1024))
    positive = atoms.weights > 0
    atoms = Embedding(atoms.kernel, atoms.points[positive], atoms.weights[positive], atoms.schema)
    # All rows near the prior inform the likelihood, and those that it favours count more.
    near = _near(atoms.points, hidden)
    if len(hidden) < _LEAST_ROWS or not problem.shares[near].any():
        return None
    chances = near * (problem.shares + 1 / near.sum())
    rows, counts = near.nonzero()[0], chances[near] / chances.sum()
    if len(rows) > _MOST_ROWS:
        _, counts, rows = resampled(hidden, chances, _MOST_ROWS)
    hidden, seen = hidden[rows], problem.x[rows]
    shares, own = (counts * s[rows] / chances[rows] for s in (problem.shares, fit.shares))
    if not (np.ptp(hidden, axis=0).any() and np.ptp(seen, axis=0).any()):
        return None
    shares /= shares.sum()
    regression = fit_smoother(fit.kernel, seen, fit.regularization, own / own.sum())
    errors = regression.residuals(hidden) * (np.ptp(hidden, axis=0) > 0)
    narrow = kernel_with(
        starting_lengthscale(predictive.points, problem.schema) / 2, problem.schema
    )
    likelihood, held_out = learn_likelihood(atoms, hidden, seen, counts)
    route = SecondRoute(likelihood, predictive.under(narrow))
    trust = _trust(errors, route.share(seen) * (held_out - hidden + errors), shares)
    return route._replace(trust=trust) if trust > 0 else None


def _near(atoms: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which rows lie not much further out than the atoms do, or are needed to have enough."""
    centre, inverse = atoms.mean(axis=0), safe_divide(1.0, np.ptp(atoms, axis=0))
    own, theirs = (np.linalg.norm((a - centre) * inverse, axis=1) for a in (atoms, rows))
    enough = np.sort(theirs)[: _ROWS_PER_COLUMN * rows.shape[1]][-1]
    return theirs <= max(_REACH * own.max(), enough)


def _trust(errors: np.ndarray, shifts: np.ndarray, shares: np.ndarray) -> float:
    """The largest part of the `shifts` that the regression's held-out `errors` do not refute."""
    precisions = safe_divide(1.0, shares @ errors**2)
    agreement, size = (shares * ((shifts * other) @ precisions) for other in (errors, shifts))
    slope = safe_divide(agreement.sum(), size.sum())
    doubt = safe_divide(np.linalg.norm(agreement - slope * size), size.sum())
    # In many columns the prior's points are too sparse to deserve the benefit of the doubt.
    return np.clip(slope + _BENEFIT_OF_DOUBT * doubt / max(np.count_nonzero(precisions), 1), 0, 1)
