"""Applying a function that was written for NumPy to rows that are traced."""

from collections.abc import Callable

import jax
import numpy as np

from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.numerics.rowwise import apply_to_rows

_STEP = 1e-6  # of central differences, in standard deviations: near the cube root of float64's eps


def apply_anywhere(f: Callable[[Array], Array], rows: Array, seen: Array, schema: Schema) -> Array:
    """`apply_to_rows`. If f takes the `seen` rows but not traced ones, it runs on the host."""
    try:
        return apply_to_rows(f, rows, schema)
    except (TypeError, IndexError, AttributeError):
        if not is_traced(rows) or is_traced(seen):
            raise
        if is_traced(example := apply_to_rows(f, seen, schema)):
            raise
    shape, steps = (len(rows), *example.shape[1:]), _STEP * seen.std(axis=0) * ~schema.categorical

    def values(at: np.ndarray) -> np.ndarray:
        return apply_to_rows(f, at, schema)

    def slopes(at: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # a step may leave f's domain, at a value that never moves
            found = [(values(at + h) - values(at - h)) / (2 * h.sum()) for h in np.diag(steps)]
        return np.nan_to_num(np.stack(found, axis=-1), posinf=0, neginf=0)

    def on_host(function: Callable, at: Array, *extra: int) -> Array:
        # Floats travel as bytes: the host's thread may be outside the caller's `enable_x64`.
        def on_bytes(raw: Array) -> np.ndarray:
            found = function(np.array(raw).view(at.dtype)[..., 0].astype(float))
            return np.ascontiguousarray(found, at.dtype)[..., None].view(np.uint8)

        result = jax.ShapeDtypeStruct((*shape, *extra, at.dtype.itemsize), np.uint8)
        raw = jax.lax.bitcast_convert_type(at, np.uint8)
        raw = jax.pure_callback(on_bytes, result, raw, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(raw, at.dtype)

    @jax.custom_jvp
    def call(at: Array) -> Array:
        return on_host(values, at)

    @call.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        jacobian = on_host(slopes, jax.lax.stop_gradient(primals[0]), schema.width)
        return call(*primals), jax.numpy.einsum("i...j,ij->i...", jacobian, *tangents)

    return call(rows)
