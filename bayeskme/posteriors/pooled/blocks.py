"""The Gaussian process over groups, for a block of axes that share their variances.

On each axis, group g's true coordinate is s_g = a + design_g @ b + e_g, and its rows' mean is
s_g plus noise of variance within / n_g. The intercept a is flat, each component of b has its own
variance, and e_g has the variance `own` plus the group's `extra`. Over all rows, an axis has
variance 1.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.precision import Array, namespace
from bayeskme.posteriors.pooled.axes import Axes
from bayeskme.posteriors.pooled.structure import Structure, Target
from bayeskme.regression.ridge import FeatureRidge, Ridge
from bayeskme.regression.select import Box, select

_START, _LEAST, _MOST = 0.05, 1e-9, 1e2  # variances, in the search
_PRIOR_POWER = 0.25  # a variance that the data puts at 0 comes out at half its standard error
_SPARSE_POWER = 0.005  # an optional variance all but vanishes, yet its search still ends
_NEGLIGIBLE = 0.25  # of one group's weight, which moves no variance by much of its error
_PRIOR_SCALE = 4.0  # a variance's prior is v^¼ exp(-v / 4): of the order of the axis's own


class Observed(NamedTuple):
    """The groups' means on some axes, and the spread of rows about them."""

    means: np.ndarray
    sizes: np.ndarray
    within: float
    degrees: float

    @staticmethod
    def on(axes: Axes, chosen: slice | None) -> "Observed":
        """On the chosen axes; None is what all of them leave."""
        means = axes.rest if chosen is None else axes.means[:, chosen]
        within = max(axes.within(means).diagonal().mean(), _LEAST)
        return Observed(means, axes.sizes, within, axes.degrees)


@dataclass(frozen=True)
class Block:
    """That model, conditioned on the data. `variances` are the components', `own`, and `within`."""

    observed: Observed
    design: Array
    components: np.ndarray
    variances: Array
    extra: np.ndarray
    powers: np.ndarray | float = _PRIOR_POWER  # of each variance's prior

    @staticmethod
    def fit(
        observed: Observed, structure: Structure, extra: np.ndarray, start: Array | None = None
    ) -> "Block":
        """The variances with the most evidence, under a prior that keeps them off 0.

        At 0 the intervals would deny any difference that the data cannot rule out (Chung et al.,
        2013). The structure's `optional` variances may vanish, and `doubt` then stands in.
        """
        if start is None:
            start = np.append(np.full(len(structure.titles) + 1, _START), observed.within)
        powers = np.where([*structure.optional, False], _SPARSE_POWER, _PRIOR_POWER)
        parts = structure.design, structure.components
        return Block(observed, *parts, start, extra, powers).refit(extra)

    def under(self, extra: np.ndarray) -> "Block":
        """`refit`, but without a search where the groups' weights hardly change."""
        moved = replace(self, extra=extra)
        change = np.abs(np.log(moved.noise / self.noise)).sum()
        return moved if change < _NEGLIGIBLE else self.refit(extra)

    def refit(self, extra: np.ndarray) -> "Block":
        """The same under other extra variances, searched from these."""

        def loss(variances: np.ndarray) -> tuple[float, np.ndarray]:
            block = replace(self, variances=variances, extra=extra)
            return -block.log_posterior, block._slopes - self.powers + variances / _PRIOR_SCALE

        best = select(loss, Box(self.variances, _LEAST, _MOST, tolerance=1e-6))
        return replace(self, variances=best, extra=extra)

    @property
    def own(self) -> Array:
        return self.variances[-2]

    @property
    def within(self) -> Array:
        return self.variances[-1]

    @cached_property
    def noise(self) -> Array:
        """The variance of each group's mean about its shared part."""
        return self.own + self.extra + self.within / self.observed.sizes

    @cached_property
    def ridge(self) -> FeatureRidge:
        penalty, intercept = 1 / self.variances[self.components], np.ones((len(self.noise), 1))
        return Ridge.from_features(self.design, penalty, weights=1 / self.noise, trend=intercept)

    @cached_property
    def residuals(self) -> Array:
        return self.observed.means - self.ridge.fitted(self.observed.means)

    @cached_property
    def gains(self) -> Array:
        """The share of its own residual that each group keeps."""
        return (self.own + self.extra) / self.noise

    @cached_property
    def doubt(self) -> float:
        """What the usual prior would add to an optional `own`. It enters errors, but no weights.

        A smooth fit averages many groups, so even a little weight on a group's own rows costs much.
        """
        lacking = _PRIOR_POWER - np.broadcast_to(self.powers, self.variances.shape)[-2]
        precisions = (1 - self.ridge.leverage) / self.noise
        information = self.observed.means.shape[1] * (precisions @ precisions) / 2
        return (np.sqrt(self.own**2 + 4 * lacking / information) - self.own) / 2

    @property
    def log_evidence(self) -> Array:
        """The log likelihood of the variances, up to a constant. It traces."""
        means, _, within, degrees = self.observed
        spread = namespace(self.variances).log(self.within) + within / self.within
        return self.ridge.log_evidence(means, 1.0).sum() - means.shape[1] * degrees * spread / 2

    @cached_property
    def log_posterior(self) -> float:
        prior = self.powers * np.log(self.variances) - self.variances / _PRIOR_SCALE
        return self.log_evidence + prior.sum()

    @property
    def scores(self) -> Array:
        """Each group's posterior mean coordinates."""
        return self.observed.means - (1 - self.gains)[:, None] * self.residuals

    @property
    def score_variances(self) -> Array:
        """Their posterior variance, which the axes share."""
        shared = self.ridge.leverage * self.noise + self.doubt
        return self.gains * self.within / self.observed.sizes + (1 - self.gains) ** 2 * shared

    def kept(self, target: Target) -> float:
        """The weight of the target's own rows."""
        return 0.0 if target.group is None else self.gains[target.group]

    def group_weights(self, target: Target) -> np.ndarray:
        """The weights on the groups' means that give the target's posterior mean. They sum to 1."""
        kept = self.kept(target)
        weights = (1 - kept) * self.ridge.row_weights(self._own(target)[None], np.ones((1, 1)))[0]
        weights[target.group or 0] += kept
        return weights

    def covariance(self, targets: list[Target], extra: float) -> np.ndarray:
        """The posterior covariance of distinct targets on one axis. An unseen one has `extra`."""
        borrowed = np.array([1 - self.kept(target) for target in targets])
        design = np.stack([self._own(target) for target in targets])
        ones = np.ones((len(targets), 1))
        private = [
            target.unseen[: len(self.variances) - 2] @ self.variances[:-2]
            + target.alone * (self.own + extra)
            if target.group is None
            else self.kept(target) * self.within / self.observed.sizes[target.group]
            for target in targets
        ]
        shared = self.ridge.covariance(design, ones) + self.doubt * np.eye(len(targets))
        return np.outer(borrowed, borrowed) * shared + np.diag(private)

    def _own(self, target: Target) -> np.ndarray:
        """The target's features; the leading block does without the last, which follow from it."""
        return target.design[: self.design.shape[1]]

    @property
    def _slopes(self) -> np.ndarray:
        """The gradient of -`log_evidence` in the variances' logarithms."""
        (means, sizes, within, degrees), ridge = self.observed, self.ridge
        width, shared = means.shape[1], self.variances[self.components]
        squares = (self.residuals**2).sum(axis=1)
        by_noise = (width * (1 - ridge.leverage) - squares / self.noise) / self.noise
        by_feature = (
            width * ridge.degrees - (ridge.coefficients(means)[0] ** 2).sum(axis=1) / shared
        )
        by_within = self.within * by_noise @ (1 / sizes) + width * degrees * (
            1 - within / self.within
        )
        by_component = np.bincount(self.components, by_feature, len(self.variances) - 2)
        return np.array([*by_component, self.own * by_noise.sum(), by_within]) / 2
