"""Reading the arguments that the self-tuning fits share."""

from typing import Any

import numpy as np

from bayeskme.kernels.base import Kernel, require_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, is_traced


def require_given(data: Any, **settings: Any) -> None:
    """Refuse to tune under a trace, naming the `settings` that are None."""
    missing = [f"`{name}`" for name, value in settings.items() if value is None]
    if missing and is_traced(data, settings):
        raise TypeError(
            f"Settings cannot be tuned on traced values: pass {' and '.join(missing)}, or make "
            "this call outside `jit`, `grad` and `vmap`."
        )


def optional_kernel(kernel: Any, name: str, schema: Schema) -> Kernel | None:
    """None, or the user's kernel bound to the schema."""
    return None if kernel is None else require_kernel(kernel, name).bind(schema)


def optional_penalty(value: Any, name: str) -> Array | None:
    """None, or one positive number."""
    if value is None:
        return None
    if (number := checks.positive(value, name)).ndim:
        raise ValueError(f"`{name}` must be one number, not {value!r}.")
    return number if is_traced(number) else float(number)


def is_column(data: Any, schema: Schema) -> bool:
    """Whether the user's table came without a column axis."""
    shape = data.shape if hasattr(data, "shape") else np.shape(data)
    return schema.width == 1 and not schema.named and len(shape) < 2
