"""Draws by the name of each entry, and printed tables of them."""

from collections.abc import Mapping

import numpy as np

_SHOWN = 12


def scalars(draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The draws of each entry of each parameter, under names like `theta[0]`."""
    return {
        f"{name}{list(index) if index else ''}": values[(slice(None), *index)]
        for name, values in draws.items()
        for index in np.ndindex(values.shape[1:])
    }


def table(lines: Mapping[str, str]) -> str:
    """Aligned lines for the first few names. A line with an empty name is a heading."""
    shown = list(lines)[: _SHOWN + ("" in lines)]
    width, hidden = max(map(len, shown)), len(lines) - len(shown)
    more = [f"  ... and {hidden:,} more"] if hidden else []
    return "\n".join([*(f"  {name:<{width}}{lines[name]}" for name in shown), *more])
