"""Which rows of pooled samples belong together, and which may trade places."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayeskme.numerics import checks
from bayeskme.numerics.copies import copy_labels_of_samples
from bayeskme.numerics.inputs import read_groups
from bayeskme.numerics.partition import ranks_within, renumbered
from bayeskme.numerics.precision import Array
from bayeskme.numerics.randomness import generator

MAX_PIECES = 512  # beyond this, pieces are resampled in batches
_SLOTS = 256  # about so many batches
_LEAST_BATCHES = 16  # of each sample, so that permutations far outnumber the resamples
_WITHIN, _SERIAL = "rows within groups", "blocks of consecutive rows"
_COPIES = "rows with their copies"


def read_units(groups: Any, rows: int) -> np.ndarray:
    """Each row's unit, from labels, a length of consecutive blocks, or None for single rows."""
    if groups is None:
        return np.arange(rows)
    if isinstance(groups, numbers.Integral):
        return np.arange(rows) * max(rows // checks.count(groups, "groups"), 1) // rows
    return read_groups({"groups": (groups, rows)})[0]


class Slots(NamedTuple):
    """What is resampled: each row's slot, and each slot's sample, stratum and number of pieces."""

    of_row: np.ndarray
    sample: np.ndarray
    stratum: np.ndarray
    mass: np.ndarray
    description: str


@dataclass(frozen=True)
class Design:
    """Each pooled row's sample, independent unit and stratum.

    A piece is a unit's rows in one sample. Pieces trade samples with others of their stratum.
    """

    sample: np.ndarray
    unit: np.ndarray
    stratum: np.ndarray
    pieces: str  # what they are, in words

    @staticmethod
    def read(
        sizes: Sequence[int], names: Sequence[str], groups: Any, within: bool = False
    ) -> "Design":
        for name, size in zip(names, sizes, strict=True):
            checks.enough_rows(size, name, 2, "a comparison")
        sample = np.repeat(np.arange(len(sizes)), sizes)
        rows = np.arange(len(sample))
        if groups is None and not within:
            return Design(sample, rows, 0 * rows, "rows")
        serial = isinstance(groups, numbers.Integral) and not within
        if serial:
            blocks = np.concatenate([read_units(groups, size) for size in sizes])
            labels = renumbered(sample * len(rows) + blocks)
        elif isinstance(groups, tuple | list) and len(groups) == len(sizes):
            given = {f"groups[{i}]": pair for i, pair in enumerate(zip(groups, sizes, strict=True))}
            labels = np.concatenate(read_groups(given))
        else:
            raise TypeError(
                "`groups` must hold labels for each sample, like the pair (groups_x, groups_y). "
                "`compare` and `two_sample_test` also take the name of a column."
            )
        # A label that appears in several samples keeps its pieces to itself.
        shared = _presence(labels, sample).sum(axis=1)[labels] > 1
        if within:
            if not shared.any():
                raise ValueError(
                    "No label in `groups` is in two samples, so no rows can trade places."
                )
            return Design(sample, rows, labels, _WITHIN)
        pieces = _SERIAL if serial else "matched groups" if shared.any() else "whole groups"
        design = Design(sample, labels, np.where(shared, labels + 1, 0), pieces)
        counts = design.overlap.diagonal()
        if counts.min() < 2:
            raise ValueError(
                f"`groups` must name at least 2 units per sample, not {counts.tolist()}: with one, "
                "a difference between samples cannot be told from one between units."
            )
        return design

    def with_copies(self, tables: Sequence[Array]) -> "Design":
        """This design of independent rows, with each sample's copies of a row as one unit."""
        found = copy_labels_of_samples(tables)
        if all(labels is None for labels in found):
            return self
        own = [np.arange(len(t)) if f is None else f for t, f in zip(tables, found, strict=True)]
        units = renumbered(self.sample * len(self.sample) + np.concatenate(own))
        design = Design(self.sample, units, self.stratum, _COPIES)
        # A sample of one repeated row is a constant, like any sample of a discrete variable.
        return design if design.overlap.diagonal().min() > 1 else self

    @property
    def weighted(self) -> bool:
        """Whether pieces differ in weight: a row counts as often as it was copied."""
        return self.pieces == _COPIES

    @property
    def serial(self) -> bool:
        """Whether the units are blocks of time."""
        return self.pieces == _SERIAL

    @property
    def within(self) -> bool:
        """Whether single rows trade places within their groups."""
        return self.pieces == _WITHIN

    @cached_property
    def presence(self) -> np.ndarray:
        """For each unit, which samples it is in."""
        return _presence(self.unit, self.sample)

    @property
    def kinds(self) -> np.ndarray:
        """For each unit of two samples: 1 if it is in x alone, 2 if in y alone, 3 if in both."""
        return self.presence @ np.array([1, 2])

    @cached_property
    def overlap(self) -> np.ndarray:
        """For each pair of samples, how many units are in both."""
        presence = self.presence.astype(float)
        return (presence.T @ presence).astype(int)

    @cached_property
    def piece(self) -> np.ndarray:
        """Each row's piece, numbered from 0."""
        code = self.unit * (self.sample.max() + 1) + self.sample
        return (np.bincount(code) > 0).cumsum()[code] - 1

    @cached_property
    def row_weights(self) -> np.ndarray:
        """Weights that sum to 1 over each piece; if `weighted`, on average in each sample."""
        if self.weighted:
            return (self.overlap.diagonal() / np.bincount(self.sample))[self.sample]
        return 1 / np.bincount(self.piece)[self.piece]

    def take(self, rows: np.ndarray) -> "Design":
        units = renumbered(self.unit[rows])
        return Design(self.sample[rows], units, self.stratum[rows], self.pieces)

    def slots(self, batched: bool = True) -> Slots:
        """The pieces themselves or, if they are many, random batches of equally many.

        Batches are exchangeable whenever pieces are, so the test stays exact, and a few hundred
        of them keep its power (Domingo-Enrich, Dwivedi and Mackey, 2025).
        """
        piece = self.piece
        sample, stratum = np.zeros((2, piece.max() + 1), dtype=int)
        sample[piece], stratum[piece] = self.sample, self.stratum
        if len(sample) <= MAX_PIECES or not batched:
            return Slots(piece, sample, stratum, np.ones(len(sample)), self.pieces)
        order = np.arange(len(sample)) if self.serial else generator(0).permutation(len(sample))
        batch = np.empty_like(order)
        deal = _deal_matched if np.ptp(stratum) else _deal_freely
        batch[order] = deal(sample[order], stratum[order])
        # What is left over in each sample is one more slot, in a stratum of its own.
        samples = sample.max() + 1
        code = (batch + 1) * samples + sample
        mass = np.bincount(code)
        codes = mass.nonzero()[0]
        strata = np.where(codes < samples, -1 - codes, codes // samples if np.ptp(stratum) else 0)
        slot = ((mass > 0).cumsum() - 1)[code]
        words = f"{len(codes)} {'runs' if self.serial else 'random batches'} of {self.pieces}"
        return Slots(slot[piece], codes % samples, strata, mass[codes] * 1.0, words)


def _presence(labels: np.ndarray, sample: np.ndarray) -> np.ndarray:
    presence = np.zeros((labels.max() + 1, sample.max() + 1), dtype=bool)
    presence[labels, sample] = True
    return presence


def _deal_freely(sample: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """Batches of one size for all samples; -1 for the pieces left over."""
    counts = np.bincount(sample)
    size = max(1, min(-(-len(sample) // _SLOTS), counts.min() // _LEAST_BATCHES))
    batch = ranks_within(sample) // size
    return np.where(batch < np.minimum(counts // size, _SLOTS)[sample], batch, -1)


def _deal_matched(sample: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """Match pieces across the samples within each stratum, and deal the matches into batches."""
    samples = sample.max() + 1
    cells = stratum * samples + sample
    counts = np.bincount(cells, minlength=(stratum.max() + 1) * samples).reshape(-1, samples)
    matches = np.where(counts > 0, counts, len(sample)).min(axis=1) * ((counts > 0).sum(axis=1) > 1)
    # Strata share batches only if they are in the same samples.
    kind = np.unique(counts[matches > 0] > 0, axis=0, return_inverse=True)[1].ravel()
    size = max(_SLOTS // (samples * (kind.max() + 1)), _LEAST_BATCHES)
    offset = np.zeros_like(matches)
    offset[matches > 0] = kind * size
    rank = ranks_within(cells)
    batch = offset[stratum] + ((matches.cumsum() - matches)[stratum] + rank) % size
    return np.where(rank < matches[stratum], batch, -1)
