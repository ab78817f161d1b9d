"""Draws by the name of each entry, and tables of their statistics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def scalars(draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The draws of each entry of each parameter, under names like `theta[0]`."""
    return {
        f"{name}{list(index) if index else ''}": values[(slice(None), *index)]
        for name, values in draws.items()
        for index in np.ndindex(values.shape[1:])
    }


def table(draws: Mapping[str, np.ndarray], columns: Mapping[str, Callable]) -> dict[str, list[Any]]:
    """A `Summary`'s table, with a row for each entry and these statistics of its draws."""
    entries = {name: values.astype(float) for name, values in scalars(draws).items()}
    return {"": [*entries]} | {head: [*map(f, entries.values())] for head, f in columns.items()}
