"""Calling a user's function on a table."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, as_float, in_float64, is_traced


class _NamedRows(np.ndarray):
    """A matrix whose columns can also be taken by name, with categories decoded."""

    schema: Schema

    def __getitem__(self, index: Any) -> Any:
        plain = np.asarray(self)
        return self.schema.decode(plain)[index] if isinstance(index, str) else plain[index]


def apply_to_rows(function: Callable[[Array], Array], points: Array, schema: Schema) -> Array:
    """Call a NumPy or JAX function on all rows at once. It must give one value per row."""
    rows = points if is_traced(points) else np.array(points)  # the function may edit its input
    if schema.named and not is_traced(rows):
        rows = rows.view(_NamedRows)
        rows.schema = schema
    traced = is_traced(jax.tree_util.Partial(function))
    values = as_float(function(rows) if traced else in_float64(function, rows))
    if values.shape[:1] != points.shape[:1]:
        raise ValueError(
            f"`f` must give one value per row, but turned shape {points.shape} into "
            f"{values.shape}. It receives all rows at once: take a column with x[:, j]."
        )
    return values
