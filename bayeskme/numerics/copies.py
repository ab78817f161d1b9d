"""Rows that are copies of one another, as from a bootstrap or a join, and not ties by chance."""

import numpy as np
import scipy

from bayeskme.numerics.precision import Array, is_traced
from bayeskme.numerics.randomness import generator, subset

_LEAST_DISTINCT = 8  # fewer distinct rows are taken for the levels of a discrete variable
_SURPRISE = 1e-3  # how unlikely, by chance, a count of ties must be
_EXCESS = 3.0  # and by what factor it must exceed its expectation, which is only rough
_LEAST_SINGLE = 0.2  # of the distinct rows; a bootstrap leaves 0.58 of them without a copy
_PROBES = 128  # distinct rows, whose neighbours show how often rows tie by chance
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
    # No multiplicity of a resample stands out from a Poisson distribution's.
    atoms = scipy.stats.poisson.sf(counts - 2, np.median(counts)) < _SURPRISE / len(counts)
    if not _copied(np.asarray(points[first], float), counts, atoms):
        return None
    apart = np.where(atoms[labels], len(first) + np.arange(len(labels)), labels)
    return np.unique(apart, return_inverse=True)[1]


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One position of each distinct row, each row's number among them, and their counts."""
    rows = np.arange(len(points))
    if np.diff(np.sort(points[:, 0])).all():  # the usual case, at the cost of one sort
        return rows, rows, np.ones_like(rows)
    if points.shape[1] == 1:
        return np.unique(points[:, 0], True, True, True)[1:]
    cells = np.ascontiguousarray(points + 0.0)  # adding 0 makes -0.0 the same bytes as 0.0
    return np.unique(cells.view(f"V{cells[0].nbytes}")[:, 0], True, True, True)[1:]


def _copied(rows: np.ndarray, counts: np.ndarray, atoms: np.ndarray) -> bool:
    """Whether distinct `rows` with these `counts`, apart from the atoms, repeat beyond chance."""
    own = counts[~atoms]
    if len(own) < _LEAST_DISTINCT or own.max() == 1:
        return False
    if np.gcd.reduce(own) > 1:  # every row as often as a join would repeat it
        return bool(np.gcd.reduce(own) ** -float(len(own)) < _SURPRISE or own.min() == own.max())
    if (own == 1).mean() < _LEAST_SINGLE:  # the values have run out, so they are discrete
        return False
    expected = len(own) * _chance_of_tie(rows, counts, (~atoms).nonzero()[0])
    repeated = (own > 1).sum()
    return bool(
        repeated > _EXCESS * expected and scipy.stats.poisson.sf(repeated - 1, expected) < _SURPRISE
    )


def _chance_of_tie(rows: np.ndarray, counts: np.ndarray, among: np.ndarray) -> float:
    """An upper estimate of the share of the distinct rows `among` that tie by chance.

    Distances are in steps of each column's resolution. If a row's nearest neighbour is r steps
    away, it could have fallen on any of at least 2r other places, of which the row is one.
    """
    gaps = np.diff(np.sort(rows, axis=0), axis=0)
    steps = rows / np.where(gaps > 0, gaps, np.inf).min(axis=0)
    probes = generator(0).permutation(among)[:_PROBES]
    others = subset(len(rows), _NEIGHBOURS)
    distances = scipy.spatial.distance.cdist(steps[probes], steps[others], "cityblock")
    distances[probes[:, None] == others] = np.inf
    crowd = counts[others][distances.argmin(axis=1)] * len(rows) / len(others)
    return float(-np.expm1(-crowd / (2 * distances.min(axis=1))).mean())
