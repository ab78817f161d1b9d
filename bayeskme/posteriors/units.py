"""A weighted sample whose independent units are rows, or groups of rows."""

import equinox as eqx
import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.partition import cell_sums
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.numerics.randomness import subset

_LARGE_UNIT = 2**16  # kernel values, from which a unit is worth a product of its own


class Units(eqx.Module):
    """The embedding's rows, sorted by unit; unit g has `sizes[g]` equally weighted rows.

    `sizes=None` makes every row a unit.
    """

    embedding: Embedding
    sizes: tuple[int, ...] | None = eqx.field(static=True, default=None)

    __getattribute__ = object.__getattribute__  # as in `Kernel`: a bound method is no pytree

    @staticmethod
    def of(plain: Embedding, labels: np.ndarray | None) -> "Units":
        """Give each labelled group the same total weight."""
        if labels is None:
            return Units(plain)
        sizes = np.unique(labels, return_counts=True)[1]
        points = plain.points[np.argsort(labels, kind="stable")]
        weights = np.repeat(1 / (len(sizes) * sizes), sizes)
        return Units(Embedding(plain.kernel, points, weights, plain.schema), tuple(sizes.tolist()))

    def __len__(self) -> int:
        return len(self.sizes or self.embedding.points)

    @property
    def shares(self) -> Array:
        """Each unit's total weight."""
        weights = self.embedding.weights
        return weights if self.sizes is None else self.average(weights) * np.array(self.sizes)

    def average(self, values: Array) -> Array:
        """Average the last axis, which runs over rows, within each unit."""
        if self.sizes is None:
            return values
        sizes = np.array(self.sizes)
        if is_traced(values):
            return cell_sums(values.T, np.repeat(np.arange(len(sizes)), sizes)).T / sizes
        # The rows are in order already, so this saves the sorted copy that `cell_sums` makes.
        return np.add.reduceat(values, np.cumsum(sizes) - sizes, axis=-1) / sizes

    def spread_over_rows(self, shares: Array) -> Array:
        """Row weights from unit weights, along the last axis."""
        if self.sizes is None:
            return shares
        sizes = np.array(self.sizes)
        return namespace(shares).repeat(shares / sizes, sizes, axis=-1)

    def values(self, z: Array) -> Array:
        """Each unit's embedding at each row of z, with shape `(len(z), units)`."""
        gram = self.gram(z)
        if is_traced(self, z) or len(gram.y) * len(z) < _LARGE_UNIT * len(self) or not self.sizes:
            return gram.map_row_blocks(self.average)
        units = np.split(gram.y, np.cumsum(self.sizes)[:-1])
        means = [Gram(gram.kernel, z, rows) @ np.full(len(rows), 1 / len(rows)) for rows in units]
        return np.stack(means, axis=1)

    def gram(self, z: Array) -> Gram:
        return Gram(self.embedding.kernel, z, self.embedding.points)

    def take(self, chosen: np.ndarray) -> "Units":
        """The units at these increasing positions, with their weights unchanged."""
        rows, sizes = chosen, None
        if self.sizes is not None:
            rows = np.repeat(np.isin(np.arange(len(self)), chosen), self.sizes).nonzero()[0]
            sizes = tuple(self.sizes[g] for g in chosen)
        e = self.embedding
        return Units(Embedding(e.kernel, e.points[rows], e.weights[rows], e.schema), sizes)

    def thinned(self, size: int) -> "Units":
        """At most `size` of the units, chosen at random."""
        return self if len(self) <= size else self.take(subset(len(self), size))

    def joined(self, other: Embedding, share: Array) -> "Units":
        """These units with total weight 1 - share, then each point of `other` as a unit."""
        sizes = self.sizes and self.sizes + (1,) * len(other.points)
        mine = self.embedding
        # Weights stay concrete beside traced points, so that a key gives the same draws.
        parts = [mine.points, other.points], [(1 - share) * mine.weights, share * other.weights]
        points, weights = (namespace(part).concatenate(part) for part in parts)
        return Units(Embedding(mine.kernel, points, weights, other.schema), sizes)
