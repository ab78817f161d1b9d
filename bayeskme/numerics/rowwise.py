"""Calling a user's function on a table, with categories as the user knows them."""

import numbers
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import jax
import numpy as np

from bayeskme.numerics.precision import Array, as_float, in_float64, is_traced, namespace
from bayeskme.numerics.schema import Schema, labels_of
from bayeskme.numerics.tables import parse

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def apply_to_rows(function: Callable[[Array], Array], points: Array, schema: Schema) -> Array:
    """Call a NumPy or JAX function on all rows at once. It must give one value per row.

    It gets an `(n, d)` array that holds labels where `points` holds codes, and whose columns can
    be taken by name if they have names.
    """
    if not callable(function):
        raise TypeError(f"`f` must be a function of the rows, not {function!r}.")
    rows, traced = _as_known(points, schema), is_traced(jax.tree_util.Partial(function), points)
    try:
        values = as_float(function(rows) if traced else in_float64(function, rows))
    except (TypeError, ValueError) as error:
        if text := [schema.names[j] for j in _text_columns(schema)]:
            raise TypeError(
                f"`f` must turn the rows into numbers, and columns {text} hold labels. Take single "
                f'columns, as in `x[:, 0] == "yes"`. It failed with: {error}'
            ) from error
        raise
    if values.shape[:1] != points.shape[:1]:
        raise ValueError(
            f"`f` must give one value per row, but turned shape {points.shape} into "
            f"{values.shape}. It receives all rows at once: take a column with x[:, j]."
        )
    return values


def _text_columns(schema: Schema) -> list[int]:
    """The categorical columns whose labels are not all numbers."""
    return [
        j
        for j, levels in enumerate(schema.levels)
        if not all(isinstance(level, numbers.Real) for level in levels or ())
    ]


def _as_known(points: Array, schema: Schema) -> Any:
    xp, text = namespace(points), _text_columns(schema)
    if any(levels and j not in text for j, levels in enumerate(schema.levels)):
        columns = [
            xp.asarray(levels, float)[column.astype(int)] if levels and j not in text else column
            for j, (column, levels) in enumerate(zip(points.T, schema.levels, strict=True))
        ]
        points = xp.stack(columns, axis=1)
    if is_traced(points):
        return _TracedRows(points, schema, text) if text else points
    rows = np.array(points, object if text else None)  # the function may edit its input
    for j in text:
        rows[:, j] = labels_of(points[:, j], schema.levels[j] or ())
    if not (text or schema.named or schema.times):
        return rows
    known = rows.view(_Rows)
    known.schema, known.text = schema, text
    return known


def _columns_taken(index: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The positions of the columns that an index into a matrix touches."""
    return np.unique(np.broadcast_to(np.arange(shape[1]), shape)[index])


class _Rows(np.ndarray):
    """A matrix, or a part of one, that may hold labels beside numbers.

    Numbers and times come out as floats, and an ordered column as a `pd.Categorical`. Comparisons
    that NumPy would answer wrongly in silence are refused.
    """

    schema: Schema
    text: list[int]

    def __array_finalize__(self, source: Any) -> None:
        self.schema = getattr(source, "schema", Schema.numeric(0))
        self.text = getattr(source, "text", [])

    def __getitem__(self, index: Any) -> Any:
        plain, schema = np.asarray(self), self.schema
        whole = plain.ndim == 2 and plain.shape[1] == schema.width
        if whole and isinstance(index, str):
            index = np.s_[:, schema.position(index, "f")]
        part = plain[index]
        if not (self.text or schema.times) or not whole or not isinstance(part, np.ndarray):
            return part
        taken = _columns_taken(index, plain.shape)
        text = np.flatnonzero(np.isin(taken, self.text)).tolist()
        if not text and not np.isin(taken, schema.times).all():
            return part.astype(float)
        if part.ndim == len(taken) == 1 and taken[0] in schema.ordered:
            import pandas as pd

            return pd.Categorical(part, schema.levels[taken[0]], ordered=True)
        known = (part if text else part.astype(float)).view(_Rows)
        known.schema = schema.select(taken) if len(taken) == 1 else Schema.numeric(0)
        known.text = text
        return known

    def _compared(self, ufunc: np.ufunc, other: Any) -> Any:
        """Times are held in seconds, so a time that they are compared with becomes seconds too."""
        if len(self.schema.times) == self.schema.width > 0 and np.ndim(other) == 0:
            if isinstance(other, str):
                raise TypeError(f"`f` compares times with the text {other!r}. Use `pd.Timestamp`.")
            other = other if is_traced(other) else parse([other], "f", False).points[0, 0]
        if isinstance(other, jax.Array):
            return getattr(jax.numpy, ufunc.__name__)(np.asarray(self), other)
        return ufunc(self, other)

    __eq__: Any = partialmethod(_compared, np.equal)
    __ne__: Any = partialmethod(_compared, np.not_equal)
    __lt__: Any = partialmethod(_compared, np.less)
    __le__: Any = partialmethod(_compared, np.less_equal)
    __gt__: Any = partialmethod(_compared, np.greater)
    __ge__: Any = partialmethod(_compared, np.greater_equal)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if set(self.text) & set(self.schema.ordered) and ufunc in _ORDERINGS:
            raise TypeError("ordered labels compare one column at a time.")
        if self.text and ufunc in (np.equal, np.not_equal):
            is_text = all(isinstance(cell, str) for cell in np.asarray(self).flat)
            if is_text and any(isinstance(other, numbers.Number) for other in inputs):
                raise TypeError("text never equals a number; compare with the label itself.")

        def plain(values: tuple) -> tuple:
            return tuple(np.asarray(v) if isinstance(v, _Rows) else v for v in values)

        if "out" in options:
            options["out"] = plain(options["out"])
        return getattr(ufunc, method)(*plain(inputs), **options)


class _TracedRows:
    """A traced matrix that gives its numeric columns only: a trace cannot hold text."""

    def __init__(self, points: Array, schema: Schema, text: list[int]) -> None:
        self._points, self._schema, self._text, self.shape = points, schema, text, points.shape

    def __len__(self) -> int:
        return len(self._points)

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, str):
            index = np.s_[:, self._schema.position(index, "f")]
        if np.isin(_columns_taken(index, self.shape), self._text).any():
            raise TypeError("traced rows cannot hold text; call this outside `jit` and `grad`.")
        return self._points[index]

    def __eq__(self, other: object) -> Any:
        return self[...] == other
