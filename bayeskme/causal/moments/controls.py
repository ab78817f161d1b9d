"""Keeping curves in the controls from standing in for the instruments.

E[residual | x] = 0 makes every function of a control an instrument. Such a moment identifies an
effect only through the model's functional form, and a slight error in that form then biases it
by many standard errors. So those moments decide only what the real instruments leave open.
"""

import numpy as np

from bayeskme.causal.bases import Table, constant_span, directions, extended, outside
from bayeskme.causal.moments.conditioning import Conditioning
from bayeskme.causal.moments.linearization import Linearization

_LAST_RESORT = 1e-2  # shrinks the curves in the controls, so that they only break ties
_ROWS_PER_CURVE = 5  # more curves would take up the instruments too


def find_controls(local: Linearization, table: Table) -> np.ndarray:
    """The columns of x with a coefficient in every equation; none if no instrument is left."""
    varying = np.ptp(table.rows, axis=0) > 0
    found = varying.copy()
    centred = table.rows - table.rows.mean(axis=0)
    for gradient in local.gradient.swapaxes(0, 1):
        rest = outside(directions(gradient, constant_span(len(centred)))[0], centred)
        found &= (rest**2).sum(axis=0) <= 1e-12 * (centred**2).sum(axis=0)
    return found & (found != varying).any()


def instrument_features(
    features: np.ndarray, given: Conditioning, controls: np.ndarray
) -> np.ndarray:
    """The controls themselves, and the features with their smooth part in the controls damped."""
    n, columns = len(features), np.flatnonzero(controls)
    table = Table(given.table.rows[:, columns], given.table.schema.select(columns))
    linear = extended(constant_span(n), table.columns())
    alone = given._replace(table=table)
    smooth = alone.features(alone.kernel())
    axes = np.linalg.eigh(smooth.T @ smooth)[1][:, -max(n // _ROWS_PER_CURVE, 1) :]
    curved = directions(smooth @ axes, linear, 1e-8)[0]
    rest = outside(linear, features)
    rest -= (1 - _LAST_RESORT) * curved @ (curved.T @ rest)
    return np.hstack([linear * n**0.5, rest])
