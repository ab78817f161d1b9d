"""Reading bags: many samples of the same columns, one for each example."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np

from bayeskme.embeddings.distributions import embed_distribution
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.dot import Linear
from bayeskme.numerics.inputs import Schema, align, read, read_groups, read_weights
from bayeskme.numerics.partition import cell_members

_GAUSSIAN_POINTS = 512  # that stand in for a Gaussian where there is no closed form
_KERNEL_POINTS = 64  # of each bag, to choose a kernel from


@dataclass(frozen=True)
class Bags:
    """The rows of all bags, one bag after another. Make one with `read_bags`.

    A `sampled` bag is a set of draws, weighted 1/n each, from a distribution that is not seen.
    Any other bag is the measure itself. `gaussians` holds the exact form of those with Gaussian
    parts, whose rows here are quasi-random stand-ins.
    """

    points: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray
    sampled: np.ndarray
    schema: Schema
    gaussians: Mapping[int, Embedding]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each bag's points and weights."""
        cuts = self.starts[1:]
        return zip(np.split(self.points, cuts), np.split(self.weights, cuts), strict=True)

    @property
    def starts(self) -> np.ndarray:
        """The first row of each bag."""
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def slots(self) -> np.ndarray:
        """The bag of each row."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """The weighted sum over each bag, of values with one entry or row per point."""
        return np.add.reduceat((values.T * self.weights).T, self.starts)

    def add_sums(self, totals: np.ndarray, rows: slice, values: np.ndarray) -> None:
        """Add to `totals` the part of `sums` that comes from a run of rows."""
        slots = self.slots[rows]
        touched, cuts = np.unique(slots, return_index=True)
        totals[touched] += np.add.reduceat((values.T * self.weights[rows]).T, cuts)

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
        points = self.balanced_points() if kernel is None else self.points
        return choose_kernel(kernel, [points], self.schema, scale=scale)


def read_bags(
    bags: Any, name: str = "bags", like: Schema | None = None, *, weights: Any = None
) -> Bags:
    """Read a 3-d array, or a list of arrays, frames, NumPyro distributions or Embeddings.

    `weights` holds one vector for each bag, and is not normalised. An Embedding brings its own
    weights, but not its kernel. With `like`, the columns come in that schema's order.
    """
    if isinstance(bags, Bags):
        points, aligned = align(bags.points, bags.schema, like or bags.schema, name)
        return replace(bags, points=points, schema=aligned)
    items = _as_list(bags, name)
    if weights is not None:
        one_per_bag(len(weights), len(items), "weights")
    parts, gaussians, schema = [], {}, like
    for i, item in enumerate(items):
        label = f"{name}[{i}]"
        own: Any = None if weights is None else weights[i]
        if type(item).__module__.startswith("numpyro") or hasattr(item, "log_prob"):
            item = embed_distribution(item, kernel=Linear(), num_points=_GAUSSIAN_POINTS)
        if isinstance(item, Embedding):
            if own is not None:
                raise ValueError(f"`{label}` has weights of its own; set `weights[{i}]` to None.")
            if item.covariances is not None:
                gaussians[i] = item
            item = item.discretized(_GAUSSIAN_POINTS)
            points, schema = align(item.points, item.schema, schema or item.schema, label)
            own = item.weights
        else:
            points, schema = read(item, label, schema)
        if np.ndim(own) > 1:
            raise ValueError(f"`{label}` has weights of shape {np.shape(own)}; give one vector.")
        parts.append((points, read_weights(own, len(points), f"weights[{i}]"), own is None))
    rows, masses, sampled = zip(*parts, strict=True)
    return Bags(
        np.concatenate(rows),
        np.concatenate(masses),
        np.array([len(points) for points in rows]),
        np.array(sampled),
        schema or Schema.numeric(0),
        gaussians,
    )


def one_per_bag(length: int, bags: int, name: str = "y") -> None:
    """Refuse labels or weights that do not have one entry for each bag."""
    if length != bags:
        fault = f"bag {length} has none" if length < bags else f"there is no bag {bags}"
        raise ValueError(
            f"`{name}` has {length} entries for {bags} bags: {fault}. Give one for each bag."
        )


def read_targets(y: Any, bags: Bags) -> np.ndarray:
    """One number, or one row of numbers, for each bag: `(len(bags), outputs)`."""
    targets, schema = read(y, "y")
    one_per_bag(len(targets), len(bags))
    if schema.categorical.any():
        raise TypeError("`y` must hold numbers. For classes, use SupportMeasureClassifier.")
    return targets


def split_bags(
    frame: Any, by: Hashable | Sequence[Hashable], *, label: Hashable | None = None
) -> tuple[list[Any], np.ndarray]:
    """Split a long frame into `(bags, labels)`, in order of first appearance.

    `by` names the column, or columns, that say which bag a row is in. `label` names a column
    that is constant within each bag; by default it is the first of `by`. The bags keep the rest.
    """
    table = nw.from_native(frame, eager_only=True, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        raise TypeError(f"`frame` must be a pandas or polars frame, not {type(frame).__name__}.")
    keys: list[Any] = list(by) if isinstance(by, list | tuple) else [by]
    target: Any = keys[0] if label is None else label
    used = list(dict.fromkeys([*keys, target]))
    if missing := [column for column in used if column not in table.columns]:
        raise ValueError(f"`frame` has no column {missing[0]!r}; it has {table.columns}.")
    identities = table.drop([column for column in table.columns if column not in keys])
    (units,) = read_groups({"by": (identities.to_native(), len(table))})
    members = sorted(cell_members(units), key=lambda rows: rows[0])
    labels, rest = table.get_column(target).to_numpy(), table.drop(used)
    (codes,) = read_groups({"label": (labels, len(table))})
    for rows in members:
        if (codes[rows] != codes[rows[0]]).any():
            raise ValueError(
                f"`label` column {target!r} varies within bag {identities.row(int(rows[0]))}. "
                "Give each bag one label."
            )
    return [rest[rows].to_native() for rows in members], labels[[rows[0] for rows in members]]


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
    if isinstance(bags, str | Mapping) or not hasattr(bags, "__iter__"):
        raise TypeError(f"`{name}` must be a list of bags, not {type(bags).__name__}.")
    items = list(bags)
    if not items:
        raise ValueError(f"`{name}` is empty. Give at least one bag.")
    if np.isscalar(items[0]):
        raise TypeError(f"`{name}[0]` is one value, not a bag. For one bag, write `[{name}]`.")
    return items
