"""What the searches for points that represent an embedding share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.supports import Support
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import to_host
from bayeskme.numerics.resampling import systematic_picks

_LEAST_MASS = 0.01  # dividing by less would magnify the weights' errors over a hundredfold


def require_embedding(embedding: Any) -> Embedding:
    """The embedding, with its concrete arrays in NumPy. Anything else is refused."""
    if not isinstance(embedding, Embedding):
        raise TypeError(
            f"`embedding` must be an Embedding, not {type(embedding).__name__}. "
            "Make one with bk.embed or bk.embed_distribution."
        )
    return to_host(embedding)


def concrete(embedding: Any, *others: Any) -> Embedding:
    """`require_embedding` for a search, which cannot take it or its other arguments traced."""
    checks.require_concrete(embedding, others, what="A search for points")
    return require_embedding(embedding)


def normalized(embedding: Embedding) -> Embedding:
    """The embedding over its total weight, which must not be so small that this invents mass."""
    mass = embedding.weights.sum()
    if mass < _LEAST_MASS:
        raise ValueError(
            f"The weights of `embedding` sum to {mass:.3g}, so it is not near any distribution: "
            "it may be a difference, or a query far from the data. If only the weights' ratios "
            "matter, divide it by their positive sum first."
        )
    return embedding / mass


def for_each(embedding: Embedding, solve: Callable[[Embedding], np.ndarray]) -> np.ndarray:
    """Stack the answers for every index of the weights' leading axes."""
    rows = embedding.weights.reshape(-1, len(embedding.points))
    found = np.stack([solve(embedding.with_weights(row)) for row in rows])
    return found.reshape(*embedding.weights.shape[:-1], *found.shape[1:])


def read_candidates(candidates: Any, support: Any, schema: Schema) -> tuple[np.ndarray, Schema]:
    if support is not None:
        raise ValueError("Give `candidates` or `support`, not both: drop the candidates outside.")
    return read(candidates, "candidates", schema)


def decoded(points: np.ndarray, schema: Schema) -> np.ndarray:
    """The points as floats, or as objects with categories in place of their codes."""
    if not schema.categorical.any():
        return points
    columns = schema.decode(points.reshape(-1, schema.width)).values()
    return np.stack(list(columns), axis=1, dtype=object).reshape(points.shape)


class Proposals:
    """Random points near an embedding's positive mass, inside a support.

    Moves are differences between its points, so they follow its units, its correlations and any
    linear constraint that its points obey, and need no gradient of the kernel.
    """

    def __init__(self, embedding: Embedding, support: Support, rng: np.random.Generator) -> None:
        atoms = embedding.discretized()
        positive = np.maximum(atoms.weights, 0)
        if not positive.any():
            raise ValueError("`embedding` has no positive weight, so no point represents it.")
        self.points, self.cumulative = atoms.points, positive.cumsum() / positive.sum()
        self.numeric, self.support, self.rng = ~embedding.schema.categorical, support, rng

    def anchors(self, size: int) -> np.ndarray:
        """A systematic resample of the points, in random order."""
        order = self.rng.permutation(size)
        return self.points[systematic_picks(self.cumulative, size, self.rng.random())[order]]

    def near(self, centres: np.ndarray, size: int, least: float, most: float) -> np.ndarray:
        """`size` moved copies of the centres; steps are from `least` to `most` times the spread."""
        found = np.empty((0, centres.shape[1]))
        batch = max(size, 256)
        for _ in range(64):
            steps = least * (most / least) ** self.rng.random((batch, 1))
            moved = centres[np.arange(batch) % len(centres)] + steps * self._moves(batch)
            moved = self.support.fold(moved)
            found = np.concatenate([found, moved[np.isfinite(moved).all(axis=1)]])
            if len(found) >= size:
                return found[:size]
        raise ValueError(
            "`embedding` has almost no mass in or near `support`. Check the bounds and the order "
            "of their columns, or pass `candidates`."
        )

    def _moves(self, size: int) -> np.ndarray:
        rows = len(self.points)
        first = self.rng.integers(rows, size=size)
        second = (first + self.rng.integers(1, max(rows, 2), size)) % rows
        # The second term keeps draws distinct where one point holds nearly all the weight.
        moves = self.anchors(size) - self.anchors(size)
        return (moves + 1e-3 * (self.points[first] - self.points[second])) * self.numeric
