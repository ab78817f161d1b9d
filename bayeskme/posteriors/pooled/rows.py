"""From a target's coordinates back to weights on the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.resampling import systematic_picks
from bayeskme.posteriors.pooled.fit import Fit
from bayeskme.posteriors.pooled.group import GroupPosterior
from bayeskme.posteriors.pooled.structure import Target

_SUPPORT = 2048  # rows, which are enough for a variance; means use all
_REMOTE = (
    "These inputs lie beyond the groups' by over half of their range, so no data bears on them."
)


@dataclass(frozen=True)
class Rows:
    """The `mixture` of all groups' rows, and the fit that reweights it for each target."""

    mixture: Embedding
    fit: Fit

    def weights(self, target: Target) -> np.ndarray:
        """The posterior mean: the last block's blend of groups, moved along the other axes."""
        fit, grouping = self.fit, self.fit.structure.grouping
        blend = fit.blocks[-1].group_weights(target)
        tilt = self._axes @ (fit.score(target) - blend @ fit.axes.means)
        return (blend / grouping.counts)[grouping.of_row] + self.mixture.weights * tilt

    def posterior(self, target: Target, name: str, problems: tuple[str, ...]) -> GroupPosterior:
        fit, weights = self.fit, self.weights(target)
        errors = fit.covariance([target])[:, 0, 0]
        # Under the group's posterior mean, an axis varies by its error and its spread within.
        scales = np.sqrt(errors / (errors + [block.within for block in fit.blocks]))
        rows, support = self.thinned(weights.clip(0))
        axes = self._axes[rows] * np.repeat(scales[:-1] - scales[-1], fit.widths)[None]
        kept, sizes = fit.blocks[-1].kept(target), fit.axes.sizes
        # Mass can hide from all rows, from all groups if they differ, or from its own few rows.
        hidden = 1 / sizes.sum() + scales[-1] ** 2 / len(sizes) + kept**2 / sizes[target.group or 0]
        problems += (_REMOTE,) * target.remote
        own = support, self._loadings, axes, scales[-1], 1 / hidden, problems
        return GroupPosterior(self.mixture.with_weights(weights), name, kept, *own)

    def thinned(self, weights: np.ndarray) -> tuple[np.ndarray, Embedding]:
        """The positions of at most 2,048 rows that stand for these weights, and their embedding."""
        shares, e = weights / weights.sum(), self.mixture
        rows = np.flatnonzero(shares)
        if len(rows) > _SUPPORT:
            picks = systematic_picks(shares.cumsum(), _SUPPORT, 0.5)
            shares = np.bincount(picks, minlength=len(shares)) / _SUPPORT
            rows = np.flatnonzero(shares)
        return rows, Embedding(e.kernel, e.points[rows], shares[rows], e.schema)

    @cached_property
    def _axes(self) -> np.ndarray:
        return self.fit.axes(self.mixture.points)

    @cached_property
    def _loadings(self) -> Embedding:
        """Least squares on the axes, so that a thinned sample still recovers them exactly."""
        rows, sample = self.thinned(self.mixture.weights)
        roots = sample.weights[:, None] ** 0.5
        solved = np.linalg.pinv(roots * np.c_[np.ones(len(rows)), self._axes[rows]], 1e-3)
        return sample.with_weights(solved[1:] * roots.T)
