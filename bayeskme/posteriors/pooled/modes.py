"""The directions in which groups differ most, as far as held-out groups confirm them."""

import numpy as np

from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.randomness import Key, generator
from bayeskme.posteriors.pooled.axes import Axes
from bayeskme.posteriors.pooled.blocks import Block

_MOST_MODES = 8
_FOLDS, _SHUFFLES = 3, 4  # pairs of neighbours must often be held out together
_SMOOTHINGS = (1.0, 0.1, 0.01, 0.001)  # of the largest energy: fainter axes are damped
_STANDARD_ERRORS = 2.0  # by which a mode must stand out


def find_modes(axes: Axes, pilot: Block, key: Key) -> np.ndarray:
    """Leading directions of the variance between groups against that within, as columns.

    This is regularised canonical correlation between a row and its group. `pilot` says how the
    groups covary, so that neighbours in time and members of one parent confirm each other.
    """
    scatter, groups = _Scatter(axes, pilot), len(axes.means)
    count = min(_MOST_MODES, len(axes) - 1, groups // _FOLDS)
    ranks = (axes.means**2 @ axes.energies).round(9).argsort(stable=True).argsort()
    folds = [
        deal_folds(groups, _FOLDS, key=seed)[ranks]  # by the data, so that labels do not matter
        for seed in generator(key).integers(2**31, size=_SHUFFLES)
    ]
    pairs = [pair for dealt in folds for pair in splits(dealt)]
    parts = [(scatter.between(kept), scatter.between(held)) for kept, held in pairs]
    noise = np.sqrt(_SHUFFLES * sum(scatter.null_variance(held) for _, held in pairs))
    whole = sum(held.trace() for _, held in parts)
    best, chosen = 0.0, np.empty((len(axes), 0))
    for smoothing in _SMOOTHINGS if count else ():
        damping = (axes.energies / (axes.energies + smoothing * axes.energies[0])) ** 0.5
        found = np.zeros(count)
        for kept, held in parts:
            directions = _leading(kept, damping, count)
            found += (directions * (held @ directions)).sum(axis=0)
        # Against the mean variance between groups along the directions that are left.
        rest = np.maximum((whole - found.cumsum()) / (len(axes) - 1 - np.arange(count)), 0)
        clear = (found - rest > _STANDARD_ERRORS * noise).cumprod().astype(bool)
        if (gain := (found - rest)[clear].sum()) > best:
            best, chosen = gain, _leading(scatter.between(np.arange(groups)), damping, clear.sum())
    return chosen


def _leading(scatter: np.ndarray, damping: np.ndarray, count: int) -> np.ndarray:
    vectors = np.linalg.eigh(scatter * np.outer(damping, damping))[1][:, ::-1]
    return np.linalg.qr(damping[:, None] * vectors[:, :count])[0]


class _Scatter:
    """Yᵀ A Y for the groups' centred means Y, where A = D⁻¹ K D⁻¹ is the score test's weighting.

    K is the pilot's covariance between groups, and D the variance of a mean about the shared part.
    """

    def __init__(self, axes: Axes, pilot: Block) -> None:
        precision, self.within = 1 / pilot.noise, axes.within(axes.means)
        shares = precision / precision.sum()
        shared = pilot.design * pilot.variances[pilot.components] ** 0.5
        self.means = axes.means - shares @ axes.means
        self.roots = (shared - shares @ shared) * precision[:, None]
        self.own, self.sampling = pilot.own * precision**2, 1 / pilot.observed.sizes
        self.diagonal = self.own + (self.roots**2).sum(axis=1)

    def between(self, groups: np.ndarray) -> np.ndarray:
        """Over these groups, less what sampling noise alone would give."""
        means = self.means[groups]
        shared, noise = self.roots[groups].T @ means, self.diagonal[groups] @ self.sampling[groups]
        return means.T * self.own[groups] @ means + shared.T @ shared - noise * self.within

    def null_variance(self, groups: np.ndarray) -> float:
        """The variance of `between` along a direction of noise of variance V: 2 ‖V^½ A V^½‖²."""
        variances = self.sampling[groups] * max(self.within.diagonal().mean(), 0)
        roots, own = self.roots[groups] * variances[:, None] ** 0.5, self.own[groups] * variances
        return 2 * (((roots.T @ roots) ** 2).sum() + own @ (own + 2 * (roots**2).sum(axis=1)))
