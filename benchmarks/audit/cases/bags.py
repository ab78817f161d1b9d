"""Predicting a label from a bag of points."""

import numpy as np

import bayeskme as bk
from benchmarks.audit.case import case, covered

_NEW_BAGS = 60


def _bags(world, rng, x):
    """Each bag is a few rows, whose location is the first input of its label."""
    sizes = rng.integers(1, 60, len(x)) if world.conditions.imbalance else np.full(len(x), 12)
    shifts = np.repeat(np.tanh(world.standard(x)[:, 0]), sizes)[:, None]
    table = world.table(rng, sizes.sum(), shift=2 * shifts)
    return bk.learning.split_bags(table.assign(bag=np.repeat(np.arange(len(x)), sizes)), "bag")[0]


@case(share=0.5)
def bag_regression(world, rng):
    x = world.inputs(rng, min(world.rows, 200) + _NEW_BAGS)
    bags, y = _bags(world, rng, x), world.outcome(rng, x)
    labels, kept = world.as_held(rng, y[_NEW_BAGS:], units=np.arange(_NEW_BAGS, len(x)))
    model = bk.learning.BayesianDistributionRegressor().fit([bags[i] for i in kept], labels)
    bounds, new = model.predict_interval(bags[:_NEW_BAGS]), y[:_NEW_BAGS]
    yield covered("BayesianDistributionRegressor", bounds, new, model, scale=y.std() or 1)
