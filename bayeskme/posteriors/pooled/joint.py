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
_BLOCK_NORMALS = 2**22  # held at a time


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

    def fitted_draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Shape `(count, groups, len(z))`, under the fit itself."""
        blocks = self.rows.fit.blocks
        shape = self.noise_shape(blocks)
        # The fit's variances allow for the error of its hyperparameters, in each group separately.
        added = [(block.score_variances - _variances(block)).clip(0) for block in blocks]
        scales = np.repeat(added, [len(root) for root in self.roots], axis=0).T[self.groups] ** 0.5
        step, parts = max(_BLOCK_NORMALS // (shape[0] * shape[1]), 1), []
        for size in np.diff([*range(0, count, step), count]):
            errors = self._errors(blocks, rng.standard_normal((size, *shape)))
            errors += scales * rng.standard_normal((size, *scales.shape)) @ np.vstack(self.roots)
            parts.append(self.quantiles.at(errors / self._fitted_deviation))
        return np.concatenate(parts)

    @broadcasting()
    def draw(self, blocks: Sequence[Block], normals: Array) -> Array:
        """Shape `(groups, len(z))`, under these blocks, from normals in `noise_shape`. Traces."""
        deviation = self._deviation([_variances(block) for block in blocks])
        shaped = self.quantiles.at(self._errors(blocks, normals[None]) / deviation)[0] - self.centre
        centre = self.centre - self._fitted_mean + self._mean(blocks)
        values = centre + deviation / self._fitted_deviation * shaped
        if (limits := self.rows.mixture.kernel.bounds) is None:
            return values
        least, most = self.quantiles.table[[0, -1]]
        limits = np.minimum(limits[0], least), np.maximum(limits[1], most)
        return namespace(values).clip(values, *limits)

    def _errors(self, blocks: Sequence[Block], normals: Array) -> Array:
        """The Gaussian model's errors, in units of a row's standard deviation."""
        edges = np.cumsum([len(root) for root in self.roots])[:-1]
        parts = zip(blocks, namespace(normals).split(normals, edges, 2), self.roots, strict=True)
        return sum(_axis_errors(block, own)[:, self.groups] @ root for block, own, root in parts)

    def _deviation(self, variances: Sequence[Array]) -> Array:
        """Their standard deviations, from each block's variance by group."""
        parts = zip(variances, self.roots, strict=True)
        return sum(own[self.groups, None] * (root**2).sum(axis=0) for own, root in parts) ** 0.5

    def _mean(self, blocks: Sequence[Block]) -> Array:
        parts = zip(blocks, self.plain, strict=True)
        return sum(_smoothed(block, plain)[self.groups] for block, plain in parts)

    @cached_property
    def _fitted_mean(self) -> np.ndarray:
        return self._mean(self.rows.fit.blocks)

    @cached_property
    def _fitted_deviation(self) -> np.ndarray:
        return self._deviation([block.score_variances for block in self.rows.fit.blocks])


def _thin_root(root: np.ndarray) -> np.ndarray:
    """As few rows as give the same rootᵀ root, and at least one."""
    _, sizes, directions = np.linalg.svd(root, full_matrices=False)
    return (sizes[:, None] * directions)[: max((sizes**2 > _FAINTEST).sum(), 1)]


def _smoothed(block: Block, means: Array) -> Array:
    """The groups' posterior means, had these been their plain ones."""
    other = replace(block, observed=block.observed._replace(means=means))
    vars(other)["ridge"] = block.ridge  # the factorisation does not depend on the means
    return other.scores


def _variances(block: Block) -> Array:
    """Each group's posterior variance on an axis, if the block's variances are the true ones."""
    shared = (1 - block.gains) ** 2 * block.ridge.leverage * block.noise
    return block.gains * block.within / block.observed.sizes + shared


def _axis_errors(block: Block, normals: Array) -> Array:
    """Posterior errors, `(draws, groups, axes)`: a truth from the prior, less its estimate."""
    (count, _, width), groups = normals.shape, len(block.design)
    flat = normals.swapaxes(0, 1).reshape(-1, count * width)
    own, noise, features = flat[:groups], flat[groups : 2 * groups], flat[2 * groups :]
    features = features[: len(block.components)]  # the leading block may have fewer
    shared = block.design @ (block.variances[block.components, None] ** 0.5 * features)
    truth = shared + (block.own + block.extra)[:, None] ** 0.5 * own
    seen = truth + (block.within / block.observed.sizes)[:, None] ** 0.5 * noise
    return (truth - _smoothed(block, seen)).reshape(groups, count, width).swapaxes(0, 1)
