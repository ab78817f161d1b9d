"""Bags as users hold them in frames: one long table, a group-by, or a mapping from ids."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from bayeskme.numerics.inputs import read, read_groups
from bayeskme.numerics.partition import cell_members


def split_bags(
    frame: Any, by: Hashable | Sequence[Hashable], *, label: Any = None
) -> tuple[list[Any], np.ndarray]:
    """Split a long pandas or polars frame into `(bags, labels)`, in order of first appearance.

    Args:
        frame: One row for each point. The bags keep every column but `by` and `label`.
        by: The column, or columns, that say which bag a row is in.
        label: The name of a column that is constant within each bag; or a dict, or a pandas
            Series or frame, whose keys or index are the values of `by`. None gives the values of
            the first of `by`.
    """
    table = nw.from_native(frame, pass_through=True)
    table = table.collect() if isinstance(table, nw.LazyFrame) else table
    if not isinstance(table, nw.DataFrame):
        raise TypeError(f"`frame` must be a pandas or polars frame, not {type(frame).__name__}.")
    keys: list[Any] = list(by) if isinstance(by, list | tuple) else [by]
    keyed = _has_ids(label)
    if not keyed and not isinstance(label, Hashable):
        raise TypeError("`label` must name a column, or be a dict or Series indexed by `by`.")
    target = keys[0] if keyed or label is None else label
    used = list(dict.fromkeys([*keys, target]))
    if missing := [column for column in used if column not in table.columns]:
        raise ValueError(
            f"`frame` has no column {missing[0]!r}; it has {table.columns}. If that is an index, "
            "call `reset_index()` first."
        )
    identities = table[:, [table.columns.index(key) for key in keys]]
    (units,) = read_groups({"by": (identities.to_native(), len(table))})
    members = sorted(cell_members(units), key=lambda rows: rows[0])
    firsts = np.array([rows[0] for rows in members])
    if keyed:
        ids = [row if len(keys) > 1 else row[0] for row in identities[firsts].rows()]
        labels = in_order(label, ids, "label")
    else:
        column = table.get_column(target)
        codes = read(column.to_native(), "label", labels=True)[0][:, 0]
        by_unit = codes[firsts][units[firsts].argsort()]
        if len(varying := np.flatnonzero(codes != by_unit[units])):
            raise ValueError(
                f"`label` column {target!r} varies within bag {identities.row(int(varying[0]))}. "
                "Give each bag one label."
            )
        labels = column.to_numpy()[firsts]
    ordered = table.drop(used)[np.concatenate(members)].to_native()
    rows, ends = getattr(ordered, "iloc", ordered), np.cumsum(list(map(len, members))).tolist()
    return [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)], labels


def by_id(bags: Any, name: str) -> Mapping[Hashable, Any] | None:
    """A group-by, a mapping or a pandas Series of bags as `{id: bag}`. None for anything else."""
    if nw.dependencies.is_pandas_series(bags) and bags.index.is_unique:
        return dict(bags.items())
    if isinstance(bags, Mapping):
        return bags
    if not type(bags).__name__.endswith("GroupBy"):
        return None
    if not vars(bags).get("maintain_order", True):
        raise ValueError(
            f"`{name}` comes in a random order, so labels cannot be matched to it. Use "
            "`group_by(..., maintain_order=True)`, or bk.learning.split_bags."
        )
    groups = {key[0] if isinstance(key, tuple) and len(key) == 1 else key: b for key, b in bags}
    # The grouping columns name a bag, and are no part of its points.
    keys = vars(bags).get("keys", vars(bags).get("by"))
    keys = [keys] if not isinstance(keys, list | tuple) else keys
    names = [
        key if isinstance(key, Hashable) else getattr(key, "name", None)
        for part in keys
        for key in (part if isinstance(part, list) else [part])
    ]
    return {key: _without(bag, names) for key, bag in groups.items()}


def in_order(labels: Any, ids: Sequence[Hashable] | None, name: str = "y") -> Any:
    """The labels in the order of `ids`, if both they and the bags carry ids."""
    if ids is None or not _has_ids(labels):
        return labels
    is_mapping = isinstance(labels, Mapping)
    known = list(labels if is_mapping else labels.index)
    values = np.asarray(list(labels.values()) if is_mapping else labels)
    places = {key: place for place, key in enumerate(known)}
    if len(places) < len(known):
        raise ValueError(f"`{name}` repeats an id in its index. Give one label for each bag.")
    if lacking := [key for key in ids if key not in places]:
        raise ValueError(
            f"`{name}` has no entry for bag {lacking[0]!r}. Index it by the bags' ids, or pass an "
            "array in the bags' order."
        )
    return values[[places[key] for key in ids]]


def _has_ids(labels: Any) -> bool:
    return isinstance(labels, Mapping) or nw.dependencies.is_pandas_like_index(
        getattr(labels, "index", None)
    )


def _without(bag: Any, names: list[Any]) -> Any:
    if not any(name in list(getattr(bag, "columns", ())) for name in names):
        return bag
    return nw.from_native(bag).drop([n for n in names if n in list(bag.columns)]).to_native()
