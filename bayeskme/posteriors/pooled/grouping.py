"""Which group each row is in, how the groups nest, and where they lie in time or space."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from bayeskme.numerics import checks
from bayeskme.numerics.copies import copy_labels
from bayeskme.numerics.inputs import Schema, read, read_groups, same_length, same_rows
from bayeskme.numerics.partition import renumbered
from bayeskme.numerics.schema import column_names, named_columns
from bayeskme.posteriors.functionals import Domain

_LEAST_GROUPS = 3  # two have one difference, which cannot show how far groups differ


class Level(NamedTuple):
    """One level of nesting: its title, each member's name, and the member that each group is in."""

    title: str
    names: list[Hashable]
    of_group: np.ndarray


class Grouping(NamedTuple):
    """`levels` run from the outermost to the groups themselves.

    `sizes` are in independent rows, so they are below the `counts` where rows are copies.
    """

    of_row: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray
    levels: list[Level]
    inputs: Domain | None  # a row for each group

    @property
    def names(self) -> list[Hashable]:
        return self.levels[-1].names

    @staticmethod
    def flat(sizes: np.ndarray) -> "Grouping":
        """Numbered groups of so many consecutive, independent rows."""
        groups = np.arange(len(sizes))
        level = Level("group", [*range(len(sizes))], groups)
        return Grouping(np.repeat(groups, sizes), sizes, sizes * 1.0, [level], None)


def read_grouped(
    x: Any, by: Any, inputs: Any, any_text: bool
) -> tuple[np.ndarray, Schema, Grouping]:
    """The measured columns of `x`, and its groups. `by` and `inputs` may name columns of `x`."""
    same_rows(x=x, by=by, inputs=inputs)
    table, schema = read(x, "x", labels=column_names(by) - column_names(inputs), any_text=any_text)
    checks.require_concrete(table, by, inputs, what="`pooled_posterior`")
    splitting = named_columns(by, "by", schema, len(table))
    placing = named_columns(inputs, "inputs", schema, len(table))
    measured = np.setdiff1d(np.arange(schema.width), splitting + placing)
    if not len(measured):
        raise ValueError("`x` has no column to describe, besides `by` and `inputs`.")
    if splitting:
        columns = {schema.names[j]: x[schema.names[j]] for j in splitting}
    else:
        columns = _label_columns(by)
    of_row, levels = _nest(columns, len(table))
    placed = None
    if inputs is not None:
        given = (table[:, placing], schema.select(placing)) if placing else read(inputs, "inputs")
        placed = Domain(_by_group(given[0], of_row, levels[-1]), given[1])
    points = table if len(measured) == schema.width else table[:, measured]
    counts = np.bincount(of_row)
    sizes = _independent_sizes(points, of_row, counts)
    grouping = Grouping(of_row, counts, sizes, levels, placed)
    return points, schema.select(measured), grouping


def _label_columns(by: Any) -> dict[Hashable, Any]:
    schema = read(by, "by", labels=True)[1]
    if schema.named:
        return {name: by[name] for name in schema.names}
    if schema.width == 1:
        return {schema.names[0] or "group": by}
    return {f"level {j}": column for j, column in enumerate(np.asarray(by, object).T)}


def _nest(columns: dict[Hashable, Any], rows: int) -> tuple[np.ndarray, list[Level]]:
    """Each row's group. A label counts within its parent, so donors may be numbered anew."""
    cells, members = np.zeros(rows, int), []
    for column in columns.values():
        cells = renumbered(cells * rows + read_groups({"by": (column, rows)})[0])
        members.append(cells)
    first = np.unique(cells, return_index=True)[1]
    if len(first) < _LEAST_GROUPS:
        raise ValueError(
            f"`by` makes {len(first)} group(s), but learning how they differ needs at least "
            f"{_LEAST_GROUPS}. Use `posterior` for one sample, and `compare` for two."
        )
    labels = [_as_names(np.ravel(column)[first]) for column in columns.values()]
    levels = []
    for depth, (title, member) in enumerate(zip(columns, members, strict=True)):
        paths = list(zip(*labels[: depth + 1], strict=True)) if depth else labels[0]
        names = [paths[group] for group in np.unique(member[first], return_index=True)[1]]
        levels.append(Level(str(title), names, member[first]))
    return cells, levels


def _as_names(labels: np.ndarray) -> list[Hashable]:
    if labels.dtype.kind not in "mM":
        return labels.tolist()
    import pandas as pd  # NumPy would turn nanoseconds into integers

    return pd.Series(labels).tolist()


def _by_group(inputs: np.ndarray, of_row: np.ndarray, groups: Level) -> np.ndarray:
    same_length("inputs", len(inputs), len(of_row))
    placed = inputs[np.unique(of_row, return_index=True)[1]].astype(float)
    if (varying := (inputs != placed[of_row]).any(axis=1)).any():
        raise ValueError(
            f"`inputs` must be the same in all rows of a group, but vary in "
            f"{groups.names[of_row[varying.argmax()]]!r}. Add them to `by`, after its own columns."
        )
    if (placed == placed[0]).all():
        raise ValueError(
            "`inputs` are the same for all groups, so they place none. Leave them out."
        )
    return placed


def _independent_sizes(points: np.ndarray, of_row: np.ndarray, counts: np.ndarray) -> np.ndarray:
    copies = copy_labels(points)
    if copies is None:
        return counts * 1.0
    units = renumbered(of_row * len(points) + copies)
    return counts**2 / np.bincount(of_row, np.bincount(units)[units])
