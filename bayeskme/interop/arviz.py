"""ArviZ export and import. The only file that knows ArviZ's version."""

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


def is_mcmc_output(data: Any) -> bool:
    """Whether it is an `InferenceData`, a `DataTree` or a `Dataset`. Imports nothing."""
    return type(data).__name__ in ("InferenceData", "DataTree", "Dataset")


def stacked_draws(data: Any, name: str) -> dict[str, np.ndarray]:
    """Each posterior variable as a matrix with one row per draw, chain after chain."""
    posterior = getattr(data, "posterior", data)
    if not {"chain", "draw"} <= set(getattr(posterior, "dims", ())):
        raise ValueError(
            f"`{name}` has no posterior group with chain and draw dimensions. Pass the group that "
            "holds the draws, such as `idata.prior`."
        )
    rows = posterior.sizes["chain"] * posterior.sizes["draw"]
    return {
        str(label): values.transpose("chain", "draw", ...).to_numpy().reshape(rows, -1)
        for label, values in posterior.data_vars.items()
        if {"chain", "draw"} <= set(values.dims)
    }
