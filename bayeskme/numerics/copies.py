"""Rows that are copies of one another, as from a bootstrap or a join, and not ties by chance."""

from collections.abc import Sequence

import numpy as np
import scipy

from bayeskme.numerics.partition import ranks_within, renumbered
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.numerics.randomness import generator, subset

_LEAST_DISTINCT = 8  # fewer distinct rows are taken for the levels of a discrete variable
_SURPRISE = 1e-3  # how unlikely, by chance, a count of ties must be
_EXCESS = 3.0  # and by what factor it must exceed its expectation, which is only rough
_LEAST_SINGLE = 0.2  # of the distinct rows; a bootstrap leaves 0.58 of them without a copy
_PROBES = 128  # distinct rows, whose neighbours show how often rows tie by chance
_WINDOW = 256  # consecutive values of a column, whose least gap is its resolution there
_NEIGHBOURS = 4096  # distinct rows among which those neighbours are sought


def copy_labels(points: Array) -> np.ndarray | None:
    """A unit 0, 1, ... for each row, shared by its copies; None if no row is a copy.

    Counts, categories and rounded values tie by chance, and then rows also nearly tie about as
    often. Equal rows are copies only where they far outnumber such near misses. A value that is
    far more frequent than the other repeated ones, like 0 in spending, is an atom, and not copied.
    Traced rows cannot be looked at, so they count as independent.
    """
    if is_traced(points):
        return None
    first, labels, counts = _distinct(np.asarray(points))
    if len(first) == len(points) or len(first) < _LEAST_DISTINCT:
        return None
    # A join repeats every row equally often, which shows as a common factor of the counts.
    factor = int(np.gcd.reduce(counts))
    factor = factor if float(factor) ** -len(counts) < _SURPRISE else 1
    counts = counts // factor
    # No multiplicity of a resample stands out from a Poisson distribution's.
    atoms = scipy.special.pdtrc(np.maximum(counts - 2, 0), np.median(counts))
    atoms = atoms < _SURPRISE / len(counts)
    whole = ~atoms & _copied(np.asarray(points[first], float), counts, atoms)
    if factor == 1 and not whole.any():
        return None
    return renumbered(labels * len(labels) + ~whole[labels] * (ranks_within(labels) // factor))


def copy_labels_of_samples(samples: Sequence[Array]) -> list[np.ndarray | None]:
    """`copy_labels` for each sample of like rows. One too small to tell learns from the others."""
    found = [copy_labels(sample) for sample in samples]
    if is_traced(samples) or all(labels is not None for labels in found):
        return found
    parts = [
        sample if labels is None else sample[np.unique(labels, return_index=True)[1]]
        for sample, labels in zip(samples, found, strict=True)
    ]
    pooled = copy_labels(np.concatenate(parts))
    if pooled is None and any(labels is not None for labels in found):
        parts = list(samples)  # the others' copies show that ties are no accident here
        pooled = copy_labels(np.concatenate(parts))
    if pooled is None:
        return found
    shares = map(renumbered, np.split(pooled, np.cumsum([len(part) for part in parts])[:-1]))
    return [
        own if own is not None or share.max() + 1 == len(share) else share
        for own, share in zip(found, shares, strict=True)
    ]


def independent_rows(points: Array) -> float:
    """How many independent rows these are worth: n² / Σ m² for copies in sets of m (Kish, 1965)."""
    labels = copy_labels(points)
    return len(points) if labels is None else len(points) ** 2 / (np.bincount(labels) ** 2.0).sum()


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One position of each distinct row, each row's number among them, and their counts."""
    rows = np.arange(len(points))
    if np.diff(np.sort(points[:, 0])).all():  # the usual case, at the cost of one sort
        return rows, rows, np.ones_like(rows)
    # Sorting a 64-bit hash is many times quicker than sorting rows. Adding 0 turns -0 into 0.
    bits = np.add(points, 0.0, dtype=float, order="C").view(np.uint64)
    bits ^= bits >> np.uint64(32)
    hashes = bits @ (generator(0).integers(2**63, size=bits.shape[1], dtype=np.uint64) * 2 + 1)
    first, labels, counts = np.unique(hashes, True, True, True)[1:]
    order = first.argsort()  # by first appearance, which no change of units can alter
    return first[order], order.argsort()[labels], counts[order]


def _copied(rows: np.ndarray, counts: np.ndarray, atoms: np.ndarray) -> bool:
    """Whether distinct `rows` with these `counts`, apart from the atoms, repeat beyond chance."""
    own = counts[~atoms]
    if len(own) < _LEAST_DISTINCT or (own > 1).sum() < 2:  # one repeated value is an atom
        return False
    if (own == 1).mean() < _LEAST_SINGLE:  # the values have run out, so they are discrete
        return False
    expected = len(own) * _chance_of_tie(rows, counts, (~atoms).nonzero()[0])
    repeated = (own > 1).sum()
    return bool(
        repeated > _EXCESS * expected and scipy.special.pdtrc(repeated - 1, expected) < _SURPRISE
    )


def _chance_of_tie(rows: np.ndarray, counts: np.ndarray, among: np.ndarray) -> float:
    """An upper estimate of the share of the distinct rows `among` that tie by chance.

    Distances are in steps of each column's resolution. If a row's nearest neighbour is r steps
    away, it could have fallen on any of at least 2r other places, of which the row is one; or 2r²,
    if further neighbours show that the rows fill at least a plane.
    """
    order, steps = rows.argsort(axis=0), np.zeros(rows.shape)
    gaps = np.diff(np.take_along_axis(rows, order, axis=0), axis=0)
    # Resolution is local, since that of float32, or of rounded values' logarithms, varies.
    finest = scipy.ndimage.minimum_filter1d(np.where(gaps > 0, gaps, np.inf), _WINDOW, axis=0)
    np.put_along_axis(steps, order[1:], (gaps / finest).cumsum(axis=0), axis=0)
    probes = generator(0).permutation(among)[:_PROBES]
    others = subset(len(rows), _NEIGHBOURS)
    distances = scipy.spatial.distance.cdist(steps[probes], steps[others], "cityblock")
    distances[probes[:, None] == others] = np.inf
    crowd = counts[others][distances.argmin(axis=1)] * len(rows) / len(others)
    nearest = np.sort(distances, axis=1)[:, : min(8, len(others) - 1)]
    growth = np.log(nearest[:, -1] / nearest[:, 1]).mean()  # from the second neighbour to the last
    dimension = np.clip(np.log(nearest.shape[1] / 2) / max(growth, 1e-9), 1, min(2, rows.shape[1]))
    return float(-np.expm1(-crowd / (2 * nearest[:, 0] ** dimension)).mean())
