"""Heavy tails across groups: how much further than the rest each group may stray."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.posteriors.pooled.axes import LEAST_SHARE, Axes
from bayeskme.posteriors.pooled.blocks import Block
from bayeskme.regression.ridge import LEAST_SLACK

# Extra variances, in units of a row's: none, or from a mild departure to one far outside all rows.
_EXTRAS = np.array([0.0, 0.3, 1.0, 3.0, 10.0, 30.0])
# The prior on their shares, as so many groups: one group in twenty is unusual.
_PSEUDO_GROUPS = np.array([9.5, 0.1, 0.1, 0.1, 0.1, 0.1])
_UNEQUAL_NOISE = 1 / 3  # how far groups' sampling variances differ, relative to their mean
_MEDIAN_SQUARE = 0.455  # of a standard normal
_STEPS = 20  # of expectation maximisation, for those shares


class Tails(NamedTuple):
    """Each group's `extra` variance on every axis and its `probability` of having any.

    `surprise` is its squared distance from what the others predict, over the expected one.
    `unseen` is the extra variance of a new group.
    """

    extra: np.ndarray
    probability: np.ndarray
    surprise: np.ndarray
    unseen: float

    @staticmethod
    def fit(blocks: Sequence[Block], axes: Axes, first: bool = False) -> "Tails":
        """Learn a scale mixture from each group's residual when it is left out.

        The residual is measured in the kernel's norm, which a single odd row cannot blow up as it
        would a Mahalanobis distance. Its square is taken as a gamma variable (Satterthwaite, 1946).
        The `first` blocks were fitted to all groups alike, so an axis may owe its variance to one
        of them. Each axis is then scaled to its median group.
        """
        errors, variances, energies = [], [], axes.energies
        for block in blocks:
            slack = np.maximum(1 - block.ridge.leverage, LEAST_SLACK)[:, None]
            errors.append(block.residuals / slack)
            usual = block.noise[:, None] / slack - block.extra[:, None] + block.doubt
            variances.append(np.broadcast_to(usual, block.residuals.shape))
        error, variance = np.hstack(errors), np.hstack(variances)
        if first:
            typical = np.median(error**2 / variance, axis=0) / _MEDIAN_SQUARE
            # Where most groups agree exactly, the spread of rows still sets a scale.
            variance = variance * np.maximum(typical, LEAST_SHARE)[None]
        statistic = np.maximum(error**2 / variance @ energies, 1e-300)
        # The axes were fitted to the groups too. Without one that has an axis to itself, the others
        # would hardly vary along it.
        by_chance = axes.within(axes.means).trace() / axes.sizes
        leverage = (
            ((axes.means**2).sum(axis=1) - by_chance).clip(0) * axes.shares / (1 - axes.shares)
        )
        statistic /= np.maximum(1 - leverage, LEAST_SHARE)
        terms = [energies[None] * (1 + extra / variance) for extra in _EXTRAS]
        mean, spread = (np.column_stack([(t**k).sum(axis=1) for t in terms]) for k in (1, 2))
        shape = 1 / (2 * spread / mean**2 + _UNEQUAL_NOISE**2)
        # A group that lies closer than expected is no evidence for any departure.
        ratio = np.maximum(statistic, mean[:, 0])[:, None] * shape / mean
        logs = shape * np.log(ratio) - ratio - scipy.special.gammaln(shape)
        # One row from a long tail moves a small group's mean further than Gaussian noise would,
        # so the evidence is divided by that overdispersion (Wedderburn, 1974).
        logs /= (1 + shape[:, 0] * axes.kurtosis / axes.sizes)[:, None]
        counts = _PSEUDO_GROUPS
        for _ in range(_STEPS):
            posterior = scipy.special.softmax(logs + np.log(counts)[None], axis=1)
            counts = _PSEUDO_GROUPS + posterior.sum(axis=0)
        # The one extra variance that keeps as much of a residual as the mixture does.
        usual = variance @ energies / energies.sum()
        extra = 1 / (posterior / (usual[:, None] + _EXTRAS[None])).sum(axis=1) - usual
        unseen = float(np.minimum(extra, 1).mean())
        return Tails(extra.clip(0), 1 - posterior[:, 0], statistic / mean[:, 0], unseen)
