"""Reading bags: many samples of the same columns, one for each example."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayeskme.embeddings.distributions import embed_distribution
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.dot import Linear
from bayeskme.learning.frames import by_id, in_order
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, align, read, read_weights
from bayeskme.numerics.inverse import scale_rows
from bayeskme.numerics.partition import cell_sums
from bayeskme.numerics.precision import Array, namespace

_GAUSSIAN_POINTS = 512  # that stand in for a Gaussian where there is no closed form
_KERNEL_POINTS = 64  # of each bag, to choose a kernel from


@dataclass(frozen=True)
class Bags:
    """The rows of all bags, one bag after another. Make one with `read_bags`.

    A `sampled` bag is a set of draws, weighted 1/n each, from a distribution that is not seen.
    Any other bag is the measure itself. `gaussians` holds the exact form of those with Gaussian
    parts, whose rows here are quasi-random stand-ins. `ids` are the keys of a mapping or group-by.
    """

    points: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray
    sampled: np.ndarray
    schema: Schema
    gaussians: Mapping[int, Embedding]
    ids: list[Hashable] | None = None

    @staticmethod
    def of_points(points: np.ndarray, sizes: np.ndarray, schema: Schema) -> "Bags":
        """Sampled bags, from clean rows that are already one bag after another."""
        weights = np.repeat(1 / sizes, sizes)
        return Bags(points, weights, sizes, np.ones(len(sizes), dtype=bool), schema, {})

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each bag's points and weights."""
        cuts = self.sizes.cumsum()[:-1]
        return zip(np.split(self.points, cuts), np.split(self.weights, cuts), strict=True)

    @cached_property
    def slots(self) -> np.ndarray:
        """The bag of each row."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, chosen: np.ndarray) -> "Bags":
        """The bags at these increasing positions."""
        rows = np.isin(self.slots, chosen)
        gaussians = {i: self.gaussians[at] for i, at in enumerate(chosen) if at in self.gaussians}
        ids = None if self.ids is None else [self.ids[at] for at in chosen]
        own = self.sizes[chosen], self.sampled[chosen], self.schema, gaussians, ids
        return Bags(self.points[rows], self.weights[rows], *own)

    def sums(self, values: Array) -> Array:
        """The weighted sum over each bag, of values with one entry or row per point."""
        return cell_sums(scale_rows(self.weights, values), self.slots)

    def runs(self, size: int) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Runs of rows: the rows, the bags that they touch, and the matrix that sums into those."""
        for at in range(0, len(self.points), size):
            rows = slice(at, at + size)
            first, last = self.slots[rows][[0, -1]]
            members = self.slots[rows] == np.arange(first, last + 1)[:, None]
            yield rows, slice(first, last + 1), members * self.weights[rows]

    @cached_property
    def balanced_points(self) -> np.ndarray:
        """A few rows of each bag, so that large bags do not decide alone. Row order is ignored."""
        keep = []
        for points, _ in self:
            size = min(len(points), _KERNEL_POINTS)
            ranks = ((np.arange(size) + 0.5) * len(points) / size).astype(int)
            keep.append(points[np.lexsort(points.T)[ranks]])
        return np.concatenate(keep)

    def choose_kernel(self, kernel: Kernel | None, scale: float = 1.0) -> Kernel:
        """The user's kernel on points, or the default at `scale` times the median lengthscale."""
        points = self.balanced_points if kernel is None else self.points
        return choose_kernel(kernel, [points], self.schema, scale=scale)


def read_bags(
    bags: Any, name: str = "bags", like: Schema | None = None, *, traces: bool = False
) -> Bags:
    """Read a 3-d array, a group-by, or a list or dict of tables, distributions or Embeddings.

    An Embedding brings its own weights, but not its kernel. With `like`, the columns come in that
    schema's order. Traced bags are refused unless the caller `traces`.
    """
    if not traces:
        checks.require_concrete(bags, what="A scikit-learn estimator")
    if isinstance(bags, Bags):
        points, aligned = align(bags.points, bags.schema, like or bags.schema, name)
        return replace(bags, points=points, schema=aligned)
    named = by_id(bags, name)
    ids = None if named is None else list(named)
    items = _as_list(bags if named is None else list(named.values()), name)
    parts, gaussians, schema = [], {}, like
    for i, item in enumerate(items):
        label = f"{name}[{i if ids is None else ids[i]!r}]"
        own: Any = None
        if type(item).__module__.startswith("numpyro") or hasattr(item, "log_prob"):
            item = embed_distribution(item, kernel=Linear(), num_points=_GAUSSIAN_POINTS)
        if isinstance(item, Embedding):
            if item.covariances is not None:
                gaussians[i] = item
            item = item.discretized(_GAUSSIAN_POINTS)
            points, schema = align(item.points, item.schema, schema or item.schema, label)
            own = item.weights
        else:
            points, schema = read(item, label, schema, listing=True)
        if own is not None and own.ndim > 1:
            raise ValueError(f"`{label}` has weights of shape {np.shape(own)}; give one vector.")
        parts.append((points, read_weights(own, len(points), label), own is None))
    rows, masses, sampled = zip(*parts, strict=True)
    return Bags(
        namespace(rows).concatenate(rows),
        namespace(masses).concatenate(masses),
        np.array([len(points) for points in rows]),
        np.array(sampled),
        schema or Schema.numeric(0),
        gaussians,
        ids,
    )


class ScoredById:
    """Makes a scikit-learn estimator's `score` match labels to bags as its `fit` does."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy or R². Labels indexed by the ids of a dict or group-by are matched by id."""
        bags = read_bags(X)
        y, sample_weight = in_order(y, bags.ids), in_order(sample_weight, bags.ids, "sample_weight")
        return super().score(bags, y, sample_weight)  # type: ignore[misc]


def one_per_bag(length: int, bags: int) -> None:
    """Refuse labels that do not have one entry for each bag."""
    if length != bags:
        fault = f"bag {length} has none" if length < bags else f"there is no bag {bags}"
        raise ValueError(
            f"`y` has {length} entries for {bags} bags: {fault}. Give one for each bag."
        )


def read_targets(y: Any, bags: Bags) -> np.ndarray:
    """One number, or one row of numbers, for each bag: `(len(bags), outputs)`."""
    targets, schema = read(in_order(y, bags.ids), "y")
    one_per_bag(len(targets), len(bags))
    if schema.categorical.any():
        raise TypeError("`y` must hold numbers. For classes, use SupportMeasureClassifier.")
    return targets


def _as_list(bags: Any, name: str) -> list[Any]:
    if hasattr(bags, "columns"):
        raise TypeError(
            f"`{name}` is one frame, but must be a list of bags. Split a long frame with "
            "bk.learning.split_bags(frame, by=...)."
        )
    if getattr(bags, "ndim", None) == 2 and bags.dtype != object:
        raise ValueError(
            f"`{name}` has shape {bags.shape}, but must be a list of bags or a 3-d array. Use "
            f"`{name}[:, :, None]` if each row is a bag of scalars, or `[{name}]` for one bag."
        )
    if isinstance(bags, str) or not hasattr(bags, "__iter__"):
        raise TypeError(f"`{name}` must be a list of bags, not {type(bags).__name__}.")
    items = list(bags)
    if not items:
        raise ValueError(f"`{name}` is empty. Give at least one bag.")
    if np.isscalar(items[0]):
        raise TypeError(f"`{name}[0]` is one value, not a bag. For one bag, write `[{name}]`.")
    return items
