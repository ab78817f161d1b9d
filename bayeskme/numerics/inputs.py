"""The input layer: every kind of table becomes a float matrix and a `Schema`."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from bayeskme.numerics.precision import Array, as_float, is_traced, namespace, to_host
from bayeskme.numerics.row_labels import same_rows as same_rows

Levels = tuple[Hashable, ...] | None
Column = tuple[Array, Levels]  # values with NaN where missing; codes if there are levels


@dataclass(frozen=True)
class Schema:
    """What the columns of a matrix mean.

    `levels[j]` lists the categories that column j's codes stand for, or is None for numbers.
    Only frames are `named`: their columns are matched by name, all others by position.
    """

    names: tuple[Hashable, ...]
    levels: tuple[Levels, ...]
    named: bool = False
    rows: int | None = field(default=None, compare=False)  # of the table first read, for messages

    @classmethod
    def numeric(cls, width: int) -> "Schema":
        return cls(tuple(range(width)), (None,) * width)

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def categorical(self) -> np.ndarray:
        return np.array([levels is not None for levels in self.levels])

    @property
    def labels(self) -> list[str]:
        return [name if isinstance(name, str) else f"column {name}" for name in self.names]

    def position(self, column: Any, name: str) -> int:
        """Where a column is, which the argument `name` gave by its name or position."""
        if isinstance(column, Hashable) and column in self.names:
            return self.names.index(column)
        if isinstance(column, int | np.integer) and -self.width <= column < self.width:
            return int(column) % self.width
        raise ValueError(f"`{name}` reads column {column!r}, but the data has {list(self.names)}.")

    def select(self, columns: Any) -> "Schema":
        names, levels = ([values[j] for j in columns] for values in (self.names, self.levels))
        return Schema(tuple(names), tuple(levels), self.named)

    def beside(self, other: "Schema") -> "Schema":
        """These columns, then the other's: by name if the names allow it, else by position."""
        names = self.names + other.names
        named = self.named and other.named and len(set(names)) == len(names)
        return Schema(
            names if named else tuple(range(len(names))), self.levels + other.levels, named
        )

    def decode(self, points: Array) -> dict[Hashable, Array]:
        """The columns as the user knows them, with categories in place of codes."""
        return {
            name: points[:, j]
            if levels is None
            else np.array(levels, dtype=object)[np.asarray(points[:, j], dtype=int)]
            for j, (name, levels) in enumerate(zip(self.names, self.levels, strict=True))
        }


def read(
    data: Any, name: str, like: Schema | None = None, *, keep_float32: bool = False
) -> tuple[Array, Schema]:
    """Turn an array, list, dict of columns, frame or series into an `(n, d)` float matrix.

    With `like`, the columns come in that schema's order and share its category codes; the
    returned schema adds any new categories. Concrete data is copied.
    """
    points, schema, shape = _read_table(data, name, keep_float32)
    if points.shape[0] == 0 or points.shape[1] == 0:
        raise ValueError(f"`{name}` is empty: it has shape {shape}. Give at least one row.")
    if not is_traced(points) and not np.isfinite(points).all():
        bad = (~np.isfinite(points)).sum(axis=0)
        places = [f"{bad[j]} row(s) of column {schema.names[j]!r}" for j in bad.nonzero()[0][:5]]
        raise ValueError(
            f"`{name}` has missing or infinite values (NaN, NA, inf) in {' and '.join(places)}. "
            "Drop or impute those rows first."
        )
    if like is None:
        return points, replace(schema, rows=len(points))
    return align(points, schema, like, name, shape)


def read_samples(
    samples: Mapping[str, Any], *, keep_float32: bool = False
) -> tuple[list[Array], Schema]:
    """Read several samples of the same columns into one schema."""
    matrices: list[Array] = []
    schema = None
    for name, data in samples.items():
        matrix, schema = read(data, name, schema, keep_float32=keep_float32)
        matrices.append(matrix)
    return matrices, schema or Schema.numeric(0)


def align(
    points: Array, schema: Schema, like: Schema, name: str, shape: tuple[int, ...] | None = None
) -> tuple[Array, Schema]:
    """Re-express `points` in the column order and category codes of `like`."""
    if schema == like:
        return points, like
    if schema.named and like.named:
        if set(schema.names) != set(like.names):
            raise ValueError(
                f"`{name}` has different columns from the data it is used with: it lacks "
                f"{[n for n in like.names if n not in schema.names]} and adds "
                f"{[n for n in schema.names if n not in like.names]}. Select the same columns."
            )
        order = [schema.names.index(column) for column in like.names]
        points, schema = points[:, order], schema.select(order)
    elif schema.width != like.width:
        raise ValueError(
            f"`{name}` has shape {shape or points.shape}, but the data it is used with has "
            f"shape ({like.rows or 'n'}, {like.width}), so (n, {like.width}) is needed. An (n,) "
            f"array is n scalars; write a single row as shape (1, {like.width})."
        )
    levels = list(like.levels)
    for j, (given, known) in enumerate(zip(schema.levels, like.levels, strict=True)):
        if given == known or is_traced(points):
            continue
        if known is None or (given is None and any(isinstance(v, str) for v in known)):
            raise TypeError(
                f"Column {like.names[j]!r} holds {'numbers' if given is None else 'categories'} "
                f"in `{name}` but not in the data it is used with. Give both the same type."
            )
        values = (
            points[:, j] if given is None else np.array(given, object)[points[:, j].astype(int)]
        )
        points = points.copy()
        points[:, j], levels[j] = _encode(values.tolist(), known)
    names = schema.names if schema.named and not like.named else like.names
    return points, Schema(names, tuple(levels), like.named or schema.named, like.rows)


def read_vector(data: Any, name: str, rows: int | None = None) -> Array:
    """Read one number per row."""
    values, schema = read(data, name)
    if schema.width != 1 or schema.categorical.any():
        raise ValueError(f"`{name}` must be a single column of numbers; got shape {values.shape}.")
    same_length(name, len(values), rows)
    return values[:, 0]


def read_weights(weights: Any, rows: int, name: str = "weights") -> Array:
    """Read signed weights of shape `(..., rows)`; None is 1/n each."""
    if weights is None:
        return np.full(rows, 1 / rows)
    array = read_vector(weights, name) if np.ndim(weights) == 1 else as_float(weights)
    if array.shape[-1:] != (rows,):
        raise ValueError(
            f"`{name}` has shape {array.shape}; its last axis must be the {rows} rows."
        )
    if not is_traced(array) and not np.isfinite(array).all():
        raise ValueError(f"`{name}` has {(~np.isfinite(array)).sum()} missing or infinite values.")
    return array


def read_groups(samples: Mapping[str, tuple[Any, int]]) -> list[np.ndarray]:
    """Number the units 0, 1, ... from `{name: (labels, rows)}`; equal labels share a number.

    Labels may be several columns, such as site and donor. The numbers follow the sorted
    labels, so they do not depend on row order.
    """
    matrices, schema = read_samples({name: labels for name, (labels, _) in samples.items()})
    if is_traced(matrices):
        raise TypeError("`groups` must be concrete: close over it instead of tracing it.")
    for matrix, (name, (_, rows)) in zip(matrices, samples.items(), strict=True):
        same_length(name, len(matrix), rows)
    pooled = np.concatenate(matrices)
    if schema.width == 1 and np.abs(pooled).max() >= 2**53:  # long ids that floats would merge
        pooled = np.concatenate([np.ravel(labels) for labels, _ in samples.values()])[:, None]
    units = np.unique(pooled, axis=0 if schema.width > 1 else None, return_inverse=True)[1]
    return np.split(units.ravel(), np.cumsum([len(matrix) for matrix in matrices])[:-1])


def same_length(name: str, length: int, rows: int | None) -> None:
    """Refuse an argument that does not have one entry per row."""
    if rows is not None and length != rows:
        raise ValueError(f"`{name}` has {length} rows, but the data it goes with has {rows}.")


def _read_table(data: Any, name: str, keep_float32: bool) -> tuple[Array, Schema, tuple[int, ...]]:
    if _is_frame_of_numbers(data):
        schema = Schema(tuple(np.asarray(data.columns, object)), (None,) * data.shape[1], True)
        return _float_copy(data.to_numpy(), keep_float32), schema, data.shape
    try:
        table = (
            data
            if isinstance(data, np.ndarray)
            else nw.from_native(data, pass_through=True, allow_series=True)
        )
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"`{name}` repeats a column name; rename one. {error}") from None
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if isinstance(table, nw.Series):
        label = 0 if table.name in (None, "") else table.name
        return *_stack({label: _read_series(table, name)}, False, keep_float32), (len(table),)
    if isinstance(table, nw.DataFrame):
        columns = {series.name: _read_series(series, name) for series in table.iter_columns()}
        return *_stack(columns, True, keep_float32), table.shape
    if isinstance(data, Mapping):
        return _read_mapping(data, name, keep_float32)
    array = _as_array(data, name)
    if array.ndim > 2:
        raise ValueError(f"`{name}` has shape {array.shape}; reshape it to (n,) or (n, columns).")
    matrix = array if array.ndim == 2 else array.reshape(-1, 1)
    if is_traced(matrix):
        return matrix, Schema.numeric(matrix.shape[1]), array.shape
    if matrix.dtype.kind in "biuf":
        return _float_copy(matrix, keep_float32), Schema.numeric(matrix.shape[1]), array.shape
    by_position = {j: _read_column(column, name) for j, column in enumerate(matrix.T)}
    return *_stack(by_position, False, keep_float32), array.shape


def _is_frame_of_numbers(data: Any) -> bool:
    """Whether it converts in one piece, which is far quicker than column by column."""
    if nw.dependencies.is_polars_dataframe(data):
        return all(t.is_float() or t.is_integer() for t in data.dtypes)
    if not nw.dependencies.is_pandas_dataframe(data) or not data.columns.is_unique:
        return False
    return all(isinstance(t, np.dtype) and t.kind in "iuf" for t in set(data.dtypes))


def _float_copy(matrix: np.ndarray, keep_float32: bool) -> np.ndarray:
    single = keep_float32 and matrix.dtype == np.float32
    return np.array(matrix, np.float32 if single else np.float64, order="C")


def _read_mapping(data: Mapping, name: str, keep_float32: bool) -> tuple[Array, Schema, tuple]:
    """Read a dict of columns; an `(n, k)` entry `a` gives columns `a[0]` to `a[k-1]`."""
    columns: dict[Hashable, Column] = {}
    rows = None
    same_rows(**{name: data})
    for key, value in data.items():
        matrix, schema, _ = _read_table(value, f"{name}[{key!r}]", keep_float32)
        same_length(f"{name}[{key!r}]", len(matrix), rows)
        rows = len(matrix)
        for j, levels in enumerate(schema.levels):
            columns[key if schema.width == 1 else f"{key}[{j}]"] = matrix[:, j], levels
    return *_stack(columns, True, keep_float32), (rows or 0, len(columns))


def _as_array(data: Any, name: str) -> Array:
    if is_traced(data):
        return as_float(data)
    if not hasattr(data, "__array__") and not isinstance(data, list | tuple | range | int | float):
        advice = " For an iterator of batches, use `bk.sketch`." * isinstance(data, Iterator)
        raise TypeError(
            f"`{name}` must be an array, list or frame, not {type(data).__name__}.{advice}"
        )
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(to_host(data) if isinstance(data, jax.Array) else data)
    except ValueError:
        raise ValueError(f"`{name}` has rows of different lengths; make it a table.") from None
    if array.dtype.kind in "cV":
        raise TypeError(f"`{name}` has dtype {array.dtype}; split it into real columns.")
    # NumPy would turn the numbers in a list of mixed rows into text.
    return np.asarray(data, dtype=object) if array.dtype.kind in "US" else array


def _read_series(series: nw.Series, name: str) -> Column:
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        codes, levels = _encode(series.to_list())
        return np.where(series.is_null().to_numpy(), np.nan, codes), levels
    if dtype == nw.Datetime and dtype.time_zone:  # type: ignore[attr-defined]
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return _read_column(series.to_numpy(), name)


def _read_column(values: np.ndarray, name: str) -> Column:
    """Numbers stay numbers, times become seconds, and anything else is a category."""
    if values.dtype.kind in "biuf":
        return values, None
    if values.dtype.kind in "mM":
        elapsed = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
        return elapsed / np.timedelta64(1, "s"), None
    if values.ndim > 1 or any(
        isinstance(v, complex) or not isinstance(v, Hashable) for v in values
    ):
        raise TypeError(
            f"`{name}` has complex numbers or lists in its cells; split them into columns."
        )
    # `pd.NA != pd.NA` is neither true nor false.
    items: list = [np.nan if v is None or str(v != v) != "False" else v for v in values.tolist()]
    if all(hasattr(v, "__float__") and not isinstance(v, str) for v in items):
        return np.array(items, dtype=float), None
    if all(hasattr(v, "toordinal") for v in items):
        return _read_column(np.array(items, dtype="datetime64[us]"), name)
    if all(hasattr(v, "total_seconds") for v in items):
        return np.array([v.total_seconds() for v in items]), None
    codes, levels = _encode(items)
    return np.where([v != v for v in items], np.nan, codes), levels


def _encode(values: list, known: tuple[Hashable, ...] = ()) -> Column:
    levels = known + tuple(sorted(set(values) - set(known), key=str))
    codes = {level: code for code, level in enumerate(levels)}
    return np.array([codes[value] for value in values], dtype=np.float32), levels


def _stack(columns: Mapping[Any, Column], named: bool, keep_float32: bool) -> tuple[Array, Schema]:
    values = [column for column, _ in columns.values()]
    schema = Schema(tuple(columns), tuple(levels for _, levels in columns.values()), named)
    if not values:
        return np.empty((0, 0)), schema
    if namespace(values) is jnp:
        return as_float(jnp.stack(values, axis=1)), schema
    single = keep_float32 and all(column.dtype == np.float32 for column in values)
    return np.stack(values, axis=1, dtype=np.float32 if single else np.float64), schema
