"""Joint draws of all groups' embeddings at some rows, under any hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, broadcasting, namespace
from bayeskme.posteriors.draws import Quantiles
from bayeskme.posteriors.pooled.blocks import Block
from bayeskme.posteriors.pooled.rows import Rows
from bayeskme.posteriors.pooled.sweep import Sweep

_FAINTEST = 1e-8  # of a variance of 1; a fainter direction is not worth its random numbers


@dataclass(frozen=True)
class Joint:
    """Given the hyperparameters, the groups' errors are jointly Gaussian along each block.

    That gives the draws their correlations. Each group's own posterior gives their skewed shape,
    as in its `sample`. Other hyperparameters than the fit's move and stretch that shape by as much
    as they change the Gaussian model's mean and standard deviation.

    Attributes:
        rows: The fit.
        groups: The numbers of the groups that are drawn.
        plain: For each block, its part of every group's plain mean at z.
        roots: For each block, a root of its part of the correlations of k(z, X) over all rows.
        centre: The fit's posterior mean, by group and row of z.
        quantiles: The fit's quantiles there.
    """

    rows: Rows
    groups: np.ndarray
    plain: list[np.ndarray]
    roots: list[np.ndarray]
    centre: np.ndarray
    quantiles: Quantiles

    @staticmethod
    def at(rows: Rows, z: np.ndarray, groups: np.ndarray) -> "Joint":
        fit, kernel, points = rows.fit, rows.mixture.kernel, rows.mixture.points
        sweep = Sweep(rows.mixture, fit)
        means, slopes = sweep.moments(lambda run: Gram(kernel, points[run], z).dense())
        edges = np.cumsum(fit.widths)[:-1]
        parts = zip(np.split(fit.axes.means, edges, axis=1), np.split(slopes, edges), strict=True)
        plain = [*(own @ part for own, part in parts), means - fit.axes.means @ slopes]

        sample = rows.thinned(rows.mixture.weights)[1]
        left = Gram(kernel, sample.points, z).dense() - fit.axes(sample.points) @ slopes
        left = (left - (sample.weights @ left)[None]) * sample.weights[:, None] ** 0.5
        scale = np.sqrt((slopes**2).sum(axis=0) + (left**2).sum(axis=0))
        # Where no row reaches, only unseen mass is uncertain, and it is the last block's.
        left, scale = np.vstack([left, scale == 0]), np.where(scale == 0, 1, scale)
        roots = [_thin_root(part / scale[None]) for part in [*np.split(slopes, edges), left]]

        posteriors = (rows.posterior(fit.structure.seen(g), "", ()) for g in groups)
        centres, tables = zip(
            *((p.mean_at(z), p.quantiles_at(z).table) for p in posteriors), strict=True
        )
        return Joint(rows, groups, plain, roots, np.stack(centres), Quantiles(np.stack(tables, 1)))

    def noise_shape(self, blocks: Sequence[Block]) -> tuple[int, int]:
        """That of the standard normals which make one draw."""
        groups, features = blocks[-1].design.shape
        return 2 * groups + features, sum(map(len, self.roots))

    @broadcasting()
    def draws(self, blocks: Sequence[Block], normals: Array) -> Array:
        """Shape `(draws, groups, len(z))`, from standard normals `(draws, *noise_shape)`."""
        xp = namespace(normals, [(block.variances, block.design) for block in blocks])
        parts = xp.split(normals, np.cumsum([len(root) for root in self.roots])[:-1], axis=2)
        errors = sum(_errors(b, n) @ r for b, n, r in zip(blocks, parts, self.roots, strict=True))
        (mean, deviation), (own_mean, own_deviation) = self._moments(blocks), self._fitted_moments
        shaped = self.quantiles.at(errors[:, self.groups] / deviation) - self.centre
        values = self.centre + (mean - own_mean) + deviation / own_deviation * shaped
        if (limits := self.rows.mixture.kernel.bounds) is None:
            return values
        least, most = self.quantiles.table[[0, -1]]
        return xp.clip(values, np.minimum(limits[0], least), np.maximum(limits[1], most))

    def _moments(self, blocks: Sequence[Block]) -> tuple[Array, Array]:
        """The Gaussian model's posterior means, and its standard deviations in units of a row's."""
        mean = sum(_smoothed(block, plain) for block, plain in zip(blocks, self.plain, strict=True))
        variance = sum(
            block.score_variances[:, None] * (root**2).sum(axis=0)[None]
            for block, root in zip(blocks, self.roots, strict=True)
        )
        return mean[self.groups], variance[self.groups] ** 0.5

    @cached_property
    def _fitted_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self._moments(self.rows.fit.blocks)


def _thin_root(root: np.ndarray) -> np.ndarray:
    """As few rows as give the same rootᵀ root, and at least one."""
    _, sizes, directions = np.linalg.svd(root, full_matrices=False)
    return (sizes[:, None] * directions)[: max((sizes**2 > _FAINTEST).sum(), 1)]


def _smoothed(block: Block, means: Array) -> Array:
    """The groups' posterior means, had these been their plain ones."""
    other = replace(block, observed=block.observed._replace(means=means))
    vars(other)["ridge"] = block.ridge  # the factorisation does not depend on the means
    return other.scores


def _errors(block: Block, normals: Array) -> Array:
    """Posterior errors, `(draws, groups, axes)`: a truth from the prior, less its estimate."""
    (count, _, width), groups = normals.shape, len(block.design)
    flat = normals.swapaxes(0, 1).reshape(-1, count * width)
    own, noise, features = flat[:groups], flat[groups : 2 * groups], flat[2 * groups :]
    features = features[: len(block.components)]  # the leading block may have fewer
    shared = block.design @ (block.variances[block.components, None] ** 0.5 * features)
    truth = shared + (block.own + block.extra)[:, None] ** 0.5 * own
    seen = truth + (block.within / block.observed.sizes)[:, None] ** 0.5 * noise
    return (truth - _smoothed(block, seen)).reshape(groups, count, width).swapaxes(0, 1)
