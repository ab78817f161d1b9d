"""A curve may have one break: a jump, a steep rise or a kink, at an unknown place.

A stationary prior that is rough enough for a break is too rough everywhere else.
"""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.bases import Table

_PLACES = 40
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
        if treatment.schema.categorical.tolist() != [False] or len(np.unique(column)) < 10:
            return None
        return Breaks(np.quantile(column, (np.arange(_PLACES) + 0.5) / _PLACES), column.std())

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        offsets = (rows[:, :1] - self.places) / self.scale
        return np.hstack([np.abs(offsets), *(np.tanh(offsets / width) for width in _WIDTHS)])


def weigh_breaks(design: np.ndarray, observed: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The gain in log evidence, and the means and mean squares of the breaks' coefficients.

    `design` and `observed` are moments, whitened by their covariance without a break. At most one
    coefficient is not 0, so their covariance is `diag(squares) - outer(mean, mean)`.
    """
    precisions = 1 / _VARIANCE + np.einsum("ij,ij->j", design, design)
    sizes = observed @ design / precisions
    logs = (
        np.log(_CHANCE / len(sizes)) + (sizes**2 * precisions - np.log(_VARIANCE * precisions)) / 2
    )
    total = np.logaddexp.reduce(logs, initial=np.log1p(-_CHANCE))
    chances = np.exp(logs - total)
    return total, chances * sizes, chances * (sizes**2 + 1 / precisions)
