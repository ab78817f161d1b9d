"""Keeping our conversions of NumPy arrays apart from the caller's.

JAX 0.10 to 0.12 remember each NumPy array's conversion by the array's identity alone, for as long
as any traced program holds it. An array that was read in float64 then crashes float32 code, and
the reverse. Copies cannot prevent that, since a user's function may reach an array through any
global or attribute. So we replace JAX's converter, through its private registry, by one that
converts in the same way but has a separate memory for each `separate_conversions` block.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import jax
import numpy as np

# By an array's id and new type: weak references to the array and to its conversion.
_Memory = dict[tuple[int, np.dtype], tuple[weakref.ref, weakref.ref]]
_CALLERS: _Memory = {}
_memory: ContextVar[_Memory] = ContextVar("conversions", default=_CALLERS)


@contextmanager
def separate_conversions() -> Iterator[None]:
    """Let JAX read NumPy arrays as they are now, and leave no conversion for other code to find."""
    replace_converter()
    token = _memory.set({})
    try:
        yield
    finally:
        _memory.reset(token)


@cache
def replace_converter() -> None:
    """Make JAX remember conversions by float mode too. Importing the package does not call it."""
    try:
        from jax._src import dtypes
        from jax._src.literals import TypedNdArray

        register = getattr(dtypes, "register_canonicalize_value_handler", None)
        register = register or dtypes.canonicalize_value_handlers.__setitem__  # JAX 0.10.0
    except (ImportError, AttributeError):
        return  # a JAX that converts in another way

    def convert(array: np.ndarray) -> np.ndarray:
        # A trace stores a constant once only if every use of it gives the same object.
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        memory, key = _memory.get(), (id(array), dtype)
        known = memory.get(key)
        if known is None or known[0]() is not array or (converted := known[1]()) is None:
            converted = TypedNdArray(np.asarray(array, dtype))
            memory[key] = weakref.ref(array), weakref.ref(converted, lambda _: memory.pop(key, 0))
        return converted

    register(np.ndarray, convert)
