"""The posterior of functions' means in all groups at once, at a cost linear in rows and groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.partition import summing
from bayeskme.posteriors.pooled.fit import Fit
from bayeskme.posteriors.pooled.structure import Target

_BLOCK_ROWS = 16_384


@dataclass(frozen=True)
class Sweep:
    """`Rows.weights` is linear in the rows, so it can act on a function's moments in its stead."""

    mixture: Embedding
    fit: Fit

    def moments(self, values_at: Callable[[slice], Any]) -> tuple[np.ndarray, np.ndarray]:
        """Each group's plain mean of some functions, and each axis's covariance with them.

        `values_at` gives the functions at a run of rows, as a dense or a sparse matrix.
        """
        grouping, points = self.fit.structure.grouping, self.mixture.points
        width = values_at(slice(1)).shape[1]
        sums, slopes = np.zeros((len(grouping.counts), width)), 0
        for at in range(0, len(points), _BLOCK_ROWS):
            rows = slice(at, at + _BLOCK_ROWS)
            values = values_at(rows)
            present, cells = np.unique(grouping.of_row[rows], return_inverse=True)
            part = summing(cells) @ values
            sums[present] += part.toarray() if scipy.sparse.issparse(part) else part
            slopes += values.T @ (self.fit.axes(points[rows]) * self.mixture.weights[rows, None])
        return sums / grouping.counts[:, None], np.transpose(slopes)

    def means(self, plain: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Each group's posterior mean of the functions, from their `moments`."""
        last, left = self.fit.blocks[-1], plain - self.fit.axes.means @ slopes
        rest = replace(last, observed=last.observed._replace(means=left)).scores
        return self.fit.scores @ slopes + rest

    def mean_of(self, target: Target, plain: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The same for one target, which may be unseen."""
        blend = self.fit.blocks[-1].group_weights(target)
        return blend @ plain + (self.fit.score(target) - blend @ self.fit.axes.means) @ slopes

    def errors(self, slopes: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's posterior variance of those means, and a row's variance in a usual group.

        `variances` are the functions' over all rows.
        """
        parts = np.vstack([slopes**2, (variances - (slopes**2).sum(axis=0)).clip(0)[None]])
        within = np.repeat([block.within for block in self.fit.blocks], [*self.fit.widths, 1])
        return self.variances @ parts, within @ parts

    @cached_property
    def variances(self) -> np.ndarray:
        """Each group's posterior variance on each axis, then on the rest, as `Fit.covariance`."""
        fit, modes = self.fit, slice(self.fit.num_modes)
        variances = np.column_stack([block.score_variances for block in fit.blocks])
        moments = fit.scores[:, modes] ** 2 + variances[:, modes]
        for at, block in enumerate(fit.blocks[modes.stop :], modes.stop):
            information = (1 / block.noise) @ fit.scores[:, modes] ** 2
            variances[:, at] += (1 - block.gains) ** 2 * (moments @ (1 / information))
        return np.repeat(variances, [*fit.widths, 1], axis=1)

    @cached_property
    def witnesses(self) -> np.ndarray:
        """For each group, how many rows vouch that there is no mass where none of them lies."""
        last, sizes, errors = self.fit.blocks[-1], self.fit.axes.sizes, self.variances[:, -1]
        unsure = errors / (errors + last.within)
        return 1 / (1 / sizes.sum() + unsure / len(sizes) + last.gains**2 / sizes)
