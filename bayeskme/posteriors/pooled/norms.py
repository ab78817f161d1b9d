"""Norms in the kernel's Hilbert space, at a cost that is linear in the rows."""

from typing import NamedTuple

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.randomness import generator
from bayeskme.posteriors.pooled.axes import Axes
from bayeskme.regression.features import Nystrom

_PAIRED_ROWS = 1024  # whose pairs are summed, for what the features leave of a norm


def squared_norm(embedding: Embedding, features: Nystrom) -> tuple[float, np.ndarray]:
    """‖embedding‖² and its coordinates in the features. Exact up to 1,024 rows.

    What the features leave is summed over the rows of highest priority, with the weights that
    keep the sum unbiased (priority sampling). Rows of large weight are always among them.
    """
    points, weights = embedding.points, embedding.weights
    coordinates = features.moments(points, weights[:, None])[0]
    rows, chances = np.flatnonzero(weights), 1.0
    if not len(rows):
        return 0.0, coordinates
    if len(rows) > _PAIRED_ROWS:
        priorities = abs(weights) / (1 - generator(0).random(len(weights)))
        order = np.argpartition(-priorities, _PAIRED_ROWS)
        rows, threshold = order[:_PAIRED_ROWS], priorities[order[_PAIRED_ROWS]]
        chances = np.minimum(abs(weights[rows]) / threshold, 1)
    values, raised = features(points[rows]), weights[rows] / chances
    left = Gram(embedding.kernel, points[rows]).dense() - values @ values.T
    rest = raised @ left @ raised - (raised**2 * (1 - chances)) @ left.diagonal()
    return coordinates @ coordinates + max(rest, 0.0), coordinates


class Spectrum(NamedTuple):
    """How the kernel's variation over all rows divides between the axes and the rest.

    Attributes:
        total: E ‖k(X, ·) - μ‖² under the mixture of all groups.
        overlaps: The inner products of unit steps along the axes.
        rest: The part of `total` that the axes leave out.
        faintest: A bound on the part that any one direction of the rest has.
    """

    total: float
    overlaps: np.ndarray
    rest: float
    faintest: float

    @staticmethod
    def of(mixture: Embedding, axes: Axes) -> "Spectrum":
        own = mixture.weights @ Gram(mixture.kernel, mixture.points).diagonal()
        total = own - squared_norm(mixture, axes.features)[0]
        overlaps = axes.loadings @ axes.loadings.T
        rest = max(total - overlaps.trace(), 0.0)
        return Spectrum(total, overlaps, rest, min(rest, np.linalg.eigvalsh(overlaps)[0]))

    def traces(self, variances: np.ndarray) -> tuple[float, float]:
        """tr V and tr V², for these variances on each axis and then on the rest."""
        on_axes, on_rest = variances[:-1], variances[-1]
        first = on_axes @ self.overlaps.diagonal() + on_rest * self.rest
        return first, on_axes @ self.overlaps**2 @ on_axes + on_rest**2 * self.rest * self.faintest
