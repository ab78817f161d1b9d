"""A few learned summaries of long outputs: regressions of the parameters on the runs' features.

Each parameter is a Gaussian process on the blocks of `features.describe`, with an amplitude for
each block by the evidence. A run's summaries are leave-one-out predictions, so an output that is
not among the runs is summarised just as they are.
"""

from typing import NamedTuple

import numpy as np

from bayeskme.calibration.data.features import describe, linear_response
from bayeskme.calibration.data.layout import Layout
from bayeskme.numerics.robust import squash, whitening, z_scores
from bayeskme.regression.blocks import select_block_penalties
from bayeskme.regression.features import intercept
from bayeskme.regression.ridge import LeastSquares, Ridge

MAX_OUTPUTS = 32  # beyond this, methods that compare whole outputs compare summaries instead
_UPDATES = 12
_SPARSITY = 1.0  # a block that chance could have favoured only adds noise, and reacts to misfit
_NEW = 0.3  # the spread of a square that the earlier summaries must leave unexplained
_ARTEFACT = 4.0  # times the leave-one-out corrections, for a summary to count as new


class Summaries(NamedTuple):
    """For every row: its summaries, the same without leaving a run out, and its features."""

    values: np.ndarray
    fitted: np.ndarray
    features: np.ndarray

    @property
    def misfit(self) -> np.ndarray:
        """The size of what the summaries leave of the features. A few large ones dominate."""
        design = _quadratic(np.clip(self.values, -2.5, 2.5))[:, : len(self.values) // 4 + 1]
        residuals = _unexplained(self.features, design)
        scale = np.maximum(np.quantile(np.abs(residuals), 0.98, axis=0), 1e-2)
        return ((residuals / scale) ** 4).sum(axis=1) ** 0.25

    def offered(self, fitted: np.ndarray, values: np.ndarray) -> "Summaries":
        """With one more summary, if it is far from a combination of the others.

        Two predictions from the same features would differ only by their leave-one-out corrections,
        which the observation lacks, and which give away a run's parameters.
        """
        known = LeastSquares.of(np.c_[intercept(fitted), self.fitted], None, len(fitted))
        overlap = known.coefficients(fitted)[1:]
        artefact = values - fitted - (self.values - self.fitted) @ overlap
        if known.residuals(fitted).std() <= _ARTEFACT * artefact.std() + 1e-3 * fitted.std():
            return self
        values, fitted = ((v - fitted.mean()) / fitted.std() for v in (values, fitted))
        return self._replace(values=np.c_[self.values, values], fitted=np.c_[self.fitted, fitted])


def learn_summaries(
    theta: np.ndarray,
    rows: np.ndarray,
    layout: Layout,
    distant: tuple[np.ndarray, np.ndarray] | None = None,
) -> Summaries:
    """Up to two summaries for each parameter. The first `len(theta)` rows are the runs.

    `distant` are the parameters and outputs of further runs, which only suggest features.
    """
    n, blocks, nothing = len(theta), describe(rows, layout), np.empty((len(rows), 0))
    if not blocks:
        return Summaries(nothing, nothing, nothing)
    if distant is not None and len(distant[0]) > 2 * (theta.shape[1] + 1):
        blocks += filter(np.size, [linear_response(*distant, rows)])
    features = np.hstack(blocks)
    numbers = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    centred = features - features[:n].mean(axis=0)
    start = Ridge.from_features(centred[:n], float(features.shape[1]))

    def predict(target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The mean is not left out: that alone would make a weak summary a copy of -θ.
        target = (target - target.mean()) / target.std()
        ridge = select_block_penalties(
            start, target, numbers, 1e-6, 1e7, iterations=_UPDATES, sparsity=_SPARSITY
        )[0]
        fitted = ridge.predict(target, centred)
        return fitted, np.append(target - ridge.held_out_residuals(target), fitted[n:])

    # Whitened, or the errors of two correlated parameters would swamp their narrow difference.
    table = z_scores(squash((theta - theta.mean(axis=0)) @ whitening(theta)))
    theta, summaries = table.values[:, table.scale > 0], Summaries(nothing, nothing, features)
    room = min(2 * theta.shape[1], max(MAX_OUTPUTS - 1, theta.shape[1]))
    for target in theta.T:
        summaries = summaries.offered(*predict(target))
    # Mirrored modes have the same mean. A square earns its place by what is not yet said about it.
    for square in (theta**2).T:
        rest = _unexplained(square, _quadratic(summaries.values[:n]))
        if summaries.values.shape[1] < room and rest.std() > _NEW * square.std() > 1e-9:
            summaries = summaries.offered(*predict(rest))
    # Where the output bends with the parameters, a linear prediction of them is not sufficient.
    leading = np.hstack(blocks[:3])
    for component in leading.T[_unexplained(leading[:n], _quadratic(theta)).var(axis=0) < 0.5]:
        if summaries.values.shape[1] < room:
            summaries = summaries.offered(component, component)
    return summaries


def _quadratic(columns: np.ndarray) -> np.ndarray:
    return np.hstack([intercept(columns), columns, columns**2])


def _unexplained(targets: np.ndarray, design: np.ndarray) -> np.ndarray:
    return LeastSquares.of(design, None, len(design)).residuals(targets)
