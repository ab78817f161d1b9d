"""A curve may have one break: a jump, a steep rise or a kink, at an unknown place.

A stationary prior that is rough enough for a break is too rough everywhere else.
"""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table
from bayeskme.numerics.precision import Array, namespace
from bayeskme.posteriors.coefficients import Update

_PLACES = 40  # at even quantiles
_LEAST_VALUES = 10  # with fewer, a kernel can fit each value on its own
_WIDTHS = (0.03, 0.2)  # of a rise, in sds of the treatment
_CHANCE = 0.05  # that there is a break at all
_VARIANCE = 0.5  # of a break's coefficient, for a standardised outcome


class Breaks(NamedTuple):
    """The candidate breaks, as functions of a one-column treatment."""

    places: np.ndarray
    scale: float

    @staticmethod
    def of(treatment: Table) -> "Breaks | None":
        """There are none for categories, few values or several columns."""
        column = treatment.rows[:, 0]
        if (
            treatment.schema.categorical.tolist() != [False]
            or len(np.unique(column)) < _LEAST_VALUES
        ):
            return None
        return Breaks(np.quantile(column, (np.arange(_PLACES) + 0.5) / _PLACES), column.std())

    def __call__(self, rows: Array) -> Array:
        xp, offsets = namespace(rows), (rows[:, :1] - self.places[None]) / self.scale
        return xp.hstack([abs(offsets), *(xp.tanh(offsets / width) for width in _WIDTHS)])


def weigh_breaks(
    update: Update, design: np.ndarray, moments: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The log Bayes factor for allowing a break, and its coefficients' means and mean squares.

    `design` holds the breaks' moments, and `update` is the fit without one. At most one coefficient
    is not 0, so their covariance is `diag(squares) - outer(mean, mean)`.
    """
    # Inner products under `update.solve`, as sums of squares that cannot cancel on clean data.
    white = update.whitener @ np.column_stack([moments, design])
    absorbed = update.top.T @ white
    roots = np.vstack([white - update.top @ absorbed, update.upper_inverse @ absorbed])
    observed, design = roots[:, 0], roots[:, 1:]
    precisions = 1 / _VARIANCE + np.einsum("ij,ij->j", design, design)
    sizes = observed @ design / precisions
    log_factors = (sizes**2 * precisions - np.log(_VARIANCE * precisions)) / 2
    logs = np.log(_CHANCE / len(sizes)) + log_factors
    total = np.logaddexp.reduce(logs, initial=np.log1p(-_CHANCE))
    chances = np.exp(logs - total)
    return total, chances * sizes, chances * (sizes**2 + 1 / precisions)
