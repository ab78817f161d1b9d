"""Which outputs inform which parameter.

Near the posterior, the parameters are regressed on features of each group of outputs. Group g's
part of that regression gives its Fisher information J_g. With Σ the inverse of the prior's
precision plus every J_g, the group's share in what is known about parameter j is

    (Σ J_g Σ)_jj / Σ_jj = -d log Σ_jj / d log (the weight of the group's data).

These shares and the prior's own sum to 1.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayeskme.calibration.data.features import autoregression, describe
from bayeskme.calibration.data.layout import Layout, Table
from bayeskme.calibration.data.records import UNNAMED
from bayeskme.calibration.data.summaries import MAX_OUTPUTS
from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.robust import squash, standardize, whitening, z_scores
from bayeskme.regression.blocks import select_block_penalties
from bayeskme.regression.ridge import Ridge

_STRETCHES, _LEAST_STRETCH = 6, 4  # the most that a channel is cut into, and their fewest steps
_GROUPS = 24  # of a long output; more would each have too small a share to measure
_PAIRED = 2, 6  # the channels whose correlations are read: their number grows with its square
_UPDATES = 6  # of the penalties
_CLEAR = 2.0  # standard errors of a held-out correlation, below which it may be chance


class Sources(NamedTuple):
    """Each group of outputs' share in each parameter, and the variances that they add up to."""

    labels: list[str]
    shares: np.ndarray  # (groups, parameters)
    variances: np.ndarray


def attribute(
    theta: np.ndarray, outputs: np.ndarray, layout: Layout, prior_root: np.ndarray
) -> Sources:
    """From runs near the posterior. The prior's covariance is `prior_root @ prior_root.T`."""
    # Parameters may be collinear, as shares that sum to 1 are; in these coordinates they are not.
    standard = (theta - theta.mean(axis=0)) @ np.linalg.pinv(prior_root).T
    metric = whitening(standard)
    white = standard @ metric
    labels, features = zip(*_groups(white, outputs, layout), strict=True)
    informations = metric @ _informations(white, features) @ metric.T
    loadings = prior_root @ np.linalg.inv(np.eye(len(metric)) + informations.sum(axis=0))
    parts = np.einsum("ja,gab,jb->gj", loadings, informations, loadings).clip(0)
    variances = parts.sum(axis=0) + (loadings**2).sum(axis=1)
    return Sources(list(labels), parts / variances, variances)


def _informations(white: np.ndarray, groups: tuple[np.ndarray, ...]) -> np.ndarray:
    """Each group's Fisher information about parameters whose design has an identity covariance.

    The prediction of them has error covariance S, and group g's part of it has slope S J_g.
    """
    size, width = white.shape
    features = np.hstack(groups)
    owners = np.repeat(np.arange(len(groups)), [group.shape[1] for group in groups])
    parts = np.zeros((len(groups), size, width))
    if features.size:
        start = Ridge.from_features(features, float(features.shape[1]))
        members = owners == np.arange(len(groups))[:, None]
        for j in np.flatnonzero(white.any(axis=0)):
            ridge = select_block_penalties(start, white[:, j], np.arange(len(owners)))[0]
            for _, held in splits(deal_folds(size)):
                slopes = ridge.without(held).coefficients(white[:, j])[0]
                parts[:, held, j] = (members * slopes) @ features[held].T
    errors = white - parts.sum(axis=0)
    informations = np.linalg.pinv(errors.T @ errors, hermitian=True) @ parts.swapaxes(1, 2) @ white
    informations = (informations + informations.swapaxes(1, 2)) / 2
    # Held-out noise can make the total negative in a direction that the outputs say nothing about.
    values, vectors = np.linalg.eigh(informations.sum(axis=0))
    informed = vectors[:, values > 0] @ vectors[:, values > 0].T
    return informed @ informations @ informed


def _groups(
    white: np.ndarray, outputs: np.ndarray, layout: Layout
) -> Iterator[tuple[str, np.ndarray]]:
    """The label and features of each value of a short output, or each stretch of a channel."""
    for table in layout.tables:
        steps, channels = table.positions.shape
        if table.seen.sum() <= MAX_OUTPUTS:
            counts = steps, channels
        else:
            most = min(_STRETCHES, steps // _LEAST_STRETCH, _GROUPS // channels)
            counts = max(most, 1), min(channels, _GROUPS)
        for columns in np.array_split(np.arange(channels), counts[1]):
            for rows in np.array_split(np.arange(steps), counts[0]):
                if (cells := table.positions[np.ix_(rows, columns)]).max() >= 0:
                    features = _features(white, outputs[:, cells[cells >= 0]], cells)
                    yield _label(table, rows, columns), features
        if _PAIRED[0] <= channels <= _PAIRED[1] and steps > MAX_OUTPUTS / channels:
            yield (
                f"correlations of {_label(table, None, np.arange(channels))}",
                _links(table, outputs),
            )


def _features(white: np.ndarray, values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """A value and its square; or what several values alone predict of each parameter."""
    if not np.ptp(values, axis=0).any():
        return values[:, :0]
    if values.shape[1] == 1:
        z = z_scores(squash(standardize(values).values)).values
        return z_scores(np.c_[z, z**2]).values
    blocks = describe(values, Layout.of({UNNAMED: np.where(cells >= 0, 0, np.nan)}))
    features = np.hstack(blocks)
    numbers = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    predictions = np.zeros_like(white)
    # The penalties are cross-fitted too, or their tuning would credit every stretch with a little.
    for kept, held in splits(deal_folds(len(white))):
        start = Ridge.from_features(features[kept], float(features.shape[1]))
        for j, target in enumerate(white[kept].T):
            ridge = select_block_penalties(start, target, numbers, iterations=_UPDATES)[0]
            predictions[held, j] = ridge.predict(target, features[held])
    scaled = z_scores(predictions).values
    return scaled[:, (scaled * white).sum(axis=0) > _CLEAR * np.sqrt(len(white))]


def _links(table: Table, outputs: np.ndarray) -> np.ndarray:
    """Each run's correlations between channels, of what departs from the runs' average."""
    departures = table.read(z_scores(squash(standardize(outputs).values)).values)
    moments = autoregression(departures, 0)[1]
    spreads = np.sqrt(np.einsum("nii->ni", moments))
    left, right = np.triu_indices(spreads.shape[1], 1)
    return z_scores(moments[:, left, right] / (spreads[:, left] * spreads[:, right])).values


def _label(table: Table, rows: np.ndarray | None, columns: np.ndarray) -> str:
    first, last = (table.channels[j] for j in columns[[0, -1]])
    name = first if first == last else f"{first} to {last}"
    if rows is None or len(rows) == len(table.positions):
        return name
    return f"{name} at row {rows[0]}" if len(rows) == 1 else f"{name}, rows {rows[0]}-{rows[-1]}"
