"""Rows that come in domains: reading them, embedding the domains and holding some out."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bayeskme.numerics import checks
from bayeskme.numerics.folds import deal_folds
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.partition import renumbered, summing
from bayeskme.numerics.randomness import Key

MAX_DOMAINS = 2000  # each width costs an eigendecomposition of this size
_BLOCK_ROWS = 8192


class Domains(NamedTuple):
    """A table, split into its inputs and its domain column."""

    points: np.ndarray
    codes: np.ndarray  # each row's domain, from 0
    schema: Schema  # of the whole table
    column: int

    @property
    def point_schema(self) -> Schema:
        return self.schema.select([j for j in range(self.schema.width) if j != self.column])

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes)

    @property
    def shares(self) -> np.ndarray:
        """Row weights that sum to 1 and count every domain equally."""
        sizes = self.sizes
        return 1 / (len(sizes) * sizes[self.codes])

    def means(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The mean of each column in each domain, or the part of it that comes from `rows`."""
        sizes, codes = self.sizes, self.codes[rows]
        return summing(codes, 1 / sizes[codes], len(sizes)) @ values

    def folds(self, key: Key) -> np.ndarray:
        """Each row's fold. A domain is never split, and its label plays no part."""
        first_rows = np.unique(self.codes, return_index=True)[1]
        return deal_folds(len(self.codes), units=renumbered(first_rows)[self.codes], key=key)


def read_domains(table: Any, domain: Hashable, like: Schema | None = None) -> Domains:
    """Read `X`, in which `domain` is the name or position of the column of domain labels."""
    checks.require_concrete(table, what="A scikit-learn estimator")
    values, schema = read(table, "X", like, labels=[domain])
    try:
        column = schema.position(domain, "domain")
    except ValueError:
        raise ValueError(
            "`domain` must be the name or position of the column of `X` that labels the domains. "
            f"`X` has columns {list(schema.names)}."
        ) from None
    if schema.width < 2:
        raise ValueError("`X` holds only the `domain` column. Add at least one input column.")
    if np.abs(values[:, column]).max() >= 2**53:
        raise ValueError("The `domain` labels are too long to tell apart. Convert them to text.")
    index = renumbered(values[:, column])
    return Domains(np.delete(values, column, axis=1), index, schema, column)


def read_training_domains(table: Any, domain: Hashable) -> Domains:
    """As `read_domains`, for data from which the differences between domains are learned."""
    data = read_domains(table, domain)
    sizes = data.sizes
    if not 2 <= len(sizes) <= MAX_DOMAINS or np.median(sizes) < 2:
        raise ValueError(
            f"`domain`={domain!r} splits {len(data.codes):,} rows into {len(sizes):,} domain(s). "
            f"It must label 2 to {MAX_DOMAINS:,} groups of several rows, such as sites or patients."
        )
    return data


def row_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """The row numbers, few enough at a time to keep memory small."""
    return (rows[at : at + _BLOCK_ROWS] for at in range(0, len(rows), _BLOCK_ROWS))
