"""Learn how far, and in which directions, groups differ."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from bayeskme.kernels.radial import Gaussian, Matern
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.threads import blas_threads
from bayeskme.posteriors.pooled.axes import Axes
from bayeskme.posteriors.pooled.blocks import Block, Observed
from bayeskme.posteriors.pooled.grouping import Grouping
from bayeskme.posteriors.pooled.modes import find_modes
from bayeskme.posteriors.pooled.structure import Leader, Structure, Target
from bayeskme.posteriors.pooled.unusual import Tails
from bayeskme.regression.select import Lattice, select

_PILOT_ENERGY = 0.8  # the leading axes with this share of it show how groups covary
_CUT_GAIN = 5.0  # nats, which the best of some dozen cuts rarely gains by chance
_STRONG = 0.03  # of the energy: an axis with more would dominate its block's errors, so is alone
_ROUNDS = 2  # of finding the unusual groups, then fitting the variances without their pull
_SCALES = (1 / 27, 1 / 9, 1 / 3, 1, 3)  # of the median lengthscale over the inputs
_LENGTHSCALE_STEP, _LENGTHSCALE_REACH = 1.5, 4


@dataclass(frozen=True)
class Fit:
    """The covariance B between groups, as variances along `axes`, and the groups' posterior.

    The first `num_modes` axes are learned, and each is a block. The others are principal axes, in
    ever longer blocks, so B may fall off with roughness. One more block stands for every
    function that the axes leave out.
    """

    axes: Axes
    structure: Structure
    blocks: list[Block]
    num_modes: int
    tails: Tails

    @staticmethod
    def of(axes: Axes, grouping: Grouping, key: Key) -> "Fit":
        """From the principal axes."""
        with blas_threads():
            shares, extra = axes.energies.cumsum() / axes.energies.sum(), 0 * grouping.sizes
            leading = slice(np.searchsorted(shares, _PILOT_ENERGY) + 1)
            observed = Observed.on(axes, leading)
            pilot = _with_lengthscale(observed, grouping, extra)[1]
            whole = replace(pilot, observed=Observed.on(axes, slice(None)))
            extra = Tails.fit([whole], axes, first=True).extra
            pilot = pilot.under(extra)
            modes = find_modes(axes, pilot, key)
            axes, count = axes.led_by(modes), modes.shape[1]
            parts = [Observed.on(axes, part) for part in [*_blocks(count, axes), None]]
            structure, first = _with_lengthscale(parts[0], grouping, extra)
            if count and grouping.inputs is not None:
                structure = replace(structure, leader=Leader(first.ridge, parts[0].means[:, 0]))
            blocks = [first, *(Block.fit(part, structure, extra) for part in parts[1:])]
            for _ in range(_ROUNDS):
                tails = Tails.fit(blocks[:-1], axes)
                blocks = [block.under(tails.extra) for block in blocks]
        return Fit(axes, structure, blocks, count, tails)

    @cached_property
    def widths(self) -> np.ndarray:
        """The number of axes in each block but the last."""
        return np.array([block.observed.means.shape[1] for block in self.blocks[:-1]])

    @cached_property
    def scores(self) -> np.ndarray:
        """Each group's posterior mean coordinates."""
        return np.hstack([block.scores for block in self.blocks[:-1]])

    def score(self, target: Target) -> np.ndarray:
        """The target's posterior mean coordinates."""
        return np.concatenate(
            [b.group_weights(target) @ b.observed.means for b in self.blocks[:-1]]
        )

    def covariance(self, targets: list[Target]) -> np.ndarray:
        """The targets' posterior covariance on an axis of each block: `(blocks, targets, targets)`.

        It includes the error of B itself. A mode's direction is in effect a regression of the
        other axes on its scores, so a target far along it inherits that regression's error.
        """
        modes = slice(self.num_modes)
        covariances = np.stack([b.covariance(targets, self.tails.unseen) for b in self.blocks])
        along = np.stack([self.score(target)[modes] for target in targets]).T
        moments = along[:, :, None] * along[:, None] + covariances[modes]
        for block, covariance in zip(
            self.blocks[modes.stop :], covariances[modes.stop :], strict=True
        ):
            borrowed = np.array([1 - block.kept(target) for target in targets])
            information = (1 / block.noise) @ self.scores[:, modes] ** 2
            covariance += np.outer(borrowed, borrowed) * np.tensordot(1 / information, moments, 1)
        return covariances


def _blocks(modes: int, axes: Axes) -> list[slice]:
    """Each mode and strong axis alone, then runs that double. The last takes in a remainder."""
    edges = modes + 2 ** np.arange(len(axes).bit_length()) - 1
    edges = edges[(edges == modes) | (len(axes) - edges > (edges - modes) / 2)]
    shares = axes.energies / axes.energies.sum()
    edges = np.union1d(edges, modes + 1 + np.flatnonzero(shares[modes:-1] > _STRONG))
    runs = pairwise([*range(modes), *edges.tolist(), len(axes)])
    return [part for run in runs for part in _alike(slice(*run), axes)]


def _alike(run: slice, axes: Axes) -> list[slice]:
    """The run, cut wherever the groups' means clearly change their spread (binary segmentation)."""
    spreads = np.maximum(axes.shares @ axes.means[:, run] ** 2, 1e-12)
    if len(spreads) == 1:
        return [run]
    before, sums = np.arange(1, len(spreads)), spreads.cumsum()[:-1]
    after, rest = len(spreads) - before, spreads[::-1].cumsum()[-2::-1]
    apart = before * np.log(sums / before) + after * np.log(rest / after)
    gains = (len(spreads) * np.log(spreads.mean()) - apart) / (2 * axes.shares @ axes.shares)
    if gains.max() < _CUT_GAIN:
        return [run]
    cut = run.start + int(before[gains.argmax()])
    return _alike(slice(run.start, cut), axes) + _alike(slice(cut, run.stop), axes)


def _with_lengthscale(
    observed: Observed, grouping: Grouping, extra: np.ndarray
) -> tuple[Structure, Block]:
    """The structure whose lengthscales over the inputs have the most evidence, and its fit."""
    structure = Structure.of(grouping)
    if structure.lengthscale is None:
        return structure, Block.fit(observed, structure, extra)
    fits: list[tuple[Structure, Block]] = []

    def loss(kind: type, lengthscale: np.ndarray) -> float:
        candidate = replace(structure, lengthscale=lengthscale, kind=kind)
        start = max(fits, key=_merit)[1].variances if fits else None
        fits.append((candidate, Block.fit(observed, candidate, extra, start)))
        return -fits[-1][1].log_posterior

    steps = np.where(np.isfinite(structure.lengthscale), _LENGTHSCALE_STEP, 1.0)
    # The evidence is flat in lengthscales that are far too long, so a local search needs a start.
    start = min((structure.lengthscale * scale for scale in _SCALES), key=partial(loss, Matern))
    for kind in (Matern, Gaussian):
        start = select(partial(loss, kind), Lattice(start, steps, reach=_LENGTHSCALE_REACH))
    return max(fits, key=_merit)


def _merit(fit: tuple[Structure, Block]) -> float:
    return fit[1].log_posterior
