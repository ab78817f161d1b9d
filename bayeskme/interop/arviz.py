"""ArviZ export. The only file that knows ArviZ's version."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def to_arviz(
    groups: Mapping[str, Mapping[str, Any]],
    dims: Mapping[str, list[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """An `InferenceData` on ArviZ 0.x, a `DataTree` on 1.x. Draws become one chain."""
    import arviz

    arrays = {
        group: {
            name: np.asarray(values) if group.endswith("_data") else np.asarray(values)[None]
            for name, values in variables.items()
        }
        for group, variables in groups.items()
    }
    from_dict: Any = arviz.from_dict
    if arviz.__version__.startswith("0."):
        return from_dict(**arrays, dims=dims, coords=coords)
    return from_dict(arrays, dims=dims, coords=coords)
