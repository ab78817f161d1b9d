"""Refusing to pair rows by position where their labels pair them otherwise."""

from collections.abc import Iterator, Mapping
from typing import Any

import narwhals as nw
import numpy as np


def same_rows(**arguments: Any) -> None:
    """Refuse arguments that describe the same rows but label them differently.

    Give every argument that has one entry per row, under its public name, before reading any:
    `same_rows(outcome=outcome, covariates=covariates, groups=groups)`. The labels are a pandas
    index, or the coordinate of a `DataArray`'s first dimension; a dict is searched for them.
    Anything else has none, and goes by position. Unequal lengths are left to `same_length`.

    A fresh 0, 1, 2, ... counts as labels too. It may number a column that was computed from a
    filtered frame, but just as well the frame from which a sorted one was made.
    """
    first: dict[int, tuple[str, Any]] = {}
    for argument, data in arguments.items():
        for name, index in _row_labels(data, argument):
            known_name, known = first.setdefault(len(index), (name, index))
            if index is not known and not index.equals(known):
                _refuse(name, index, known_name, known)


def _row_labels(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from _row_labels(value, f"{name}[{key!r}]")
    elif nw.dependencies.is_pandas_dataframe(data) or nw.dependencies.is_pandas_series(data):
        yield name, data.index
    elif getattr(data, "dims", ()) and data.dims[0] in getattr(data, "indexes", ()):
        yield name, data.indexes[data.dims[0]]


def _refuse(name: str, index: Any, known_name: str, known: Any) -> None:
    ours, theirs = index.tolist(), known.tolist()
    differs = [str(a) != str(b) and a != b for a, b in zip(ours, theirs, strict=True)]
    if not any(differs):  # the same labels in another type of index
        return
    row = int(np.argmax(differs))
    if not (index.is_unique and known.is_unique):
        by_label = "labels repeat, so take both from one table"
    elif set(ours) == set(theirs):
        by_label = f"use `{name}.loc[{known_name}.index]`"
    else:
        by_label = "join them and keep the rows that both have"
    raise ValueError(
        f"`{name}` and `{known_name}` have different indexes: row {row} is labelled "
        f"{ours[row]!r} in `{name}` and {theirs[row]!r} in `{known_name}`. To align the rows by "
        f"label, {by_label}. To match them by position, drop the labels of both with "
        "`.reset_index(drop=True)` or `.to_numpy()`."
    )


def same_length(name: str, length: int, rows: int | None) -> None:
    """Refuse an argument that does not have one entry per row."""
    if rows is not None and length != rows:
        raise ValueError(f"`{name}` has {length} rows, but the data it goes with has {rows}.")
