"""Held-out predictions that the search for settings has not seen either."""

from collections.abc import Callable

import numpy as np

from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.partition import renumbered
from bayeskme.numerics.robust import standardize
from bayeskme.regression.smoother import Smoother
from bayeskme.regression.tuning import Problem

# Tuning makes leave-one-out variances too small by about twice the settings over the rows. With
# this many rows for each setting, that moves a 95% interval's coverage by less than 0.01.
_ROWS_PER_SETTING = 25
_LEAST_ROWS, _MOST_ROWS = 8, 400  # to tune without a fold; and that the evidence reads at all


def retuned_predictions(
    problem: Problem, targets: np.ndarray, tune: Callable[[Problem], Smoother]
) -> np.ndarray | None:
    """Each row's prediction of `targets`, by a smoother that was tuned and fitted without its fold.

    None if the rows are so many that leave-one-out predictions are nearly as honest.
    """
    rows = np.arange(len(targets)) if problem.copies is None else np.unique(problem.copies)
    problem, targets, copies = problem.distinct(), targets[rows], problem.copies
    size = 1 / (problem.shares @ problem.shares)
    enough = _ROWS_PER_SETTING * (problem.schema.width + 1)
    if not _LEAST_ROWS <= round(size) <= min(enough, _MOST_ROWS) or len(rows) > 2 * _MOST_ROWS:
        return None
    # The folds follow the inputs alone: spreading the targets evenly would flatter a flat fit.
    ranks = standardize(problem.x).row_order().argsort()
    units = None if problem.units is None else renumbered(problem.units)
    found = np.empty_like(targets)
    for kept, held in splits(deal_folds(len(rows), units=units, strata=ranks)):
        smoother = tune(problem.at(kept, problem.shares[kept] + 1e-300))
        # About the mean of all rows, or one far value would shift four folds against the fifth.
        shift = problem.shares @ targets - smoother.shares @ targets[kept]
        found[held] = smoother.predict(targets[kept], problem.x[held]) + shift
    return found if copies is None else found[renumbered(copies)]
