"""ArviZ export and import. The only file that knows ArviZ's version."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

_SAMPLE_DIMS = ("chain", "draw")
_OUTPUT_GROUPS = ("observed_data", "posterior_predictive")


def to_arviz(
    groups: Mapping[str, Mapping[str, Any]],
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    *,
    outputs: Mapping[str, Sequence[tuple[str, Mapping[str, np.ndarray]]]] | None = None,
) -> Any:
    """An `InferenceData` on ArviZ 0.x, a `DataTree` on 1.x. Draws become one chain.

    `dims` names each variable's axes, and `coords` labels them. For observed and predicted
    variables, `outputs` gives each axis as its name and any number of named labels.

    A name that ArviZ or netCDF cannot hold is changed, and kept as the attribute `long_name`:
    `mg/L` becomes `mg_L`, and `draw` becomes `draw_`.
    """
    import arviz
    import xarray

    labelled = {dim: {dim: values} for dim, values in (coords or {}).items()}
    axes = {name: [(d, labelled.get(d, {})) for d in own] for name, own in (dims or {}).items()}
    # ArviZ calls the stacked chains and draws "sample", so no dimension may be called that.
    taken = {_storable(name) for variables in groups.values() for name in variables} | {"sample"}
    datasets, old = {}, arviz.__version__.startswith("0.")
    for group, variables in groups.items():
        known = outputs if outputs and group in _OUTPUT_GROUPS else axes
        datasets[group] = _dataset(variables, known, not group.endswith("_data"), taken)
        if group in _OUTPUT_GROUPS and not old:
            datasets[group] = datasets[group].map(_with_a_dimension, args=(taken,), keep_attrs=True)
    return arviz.InferenceData(**datasets) if old else xarray.DataTree.from_dict(datasets)


def _with_a_dimension(variable: Any, taken: Collection[str]) -> Any:
    """The predictive plots of ArviZ 1.x need one besides chains and draws, even for a scalar."""
    if set(variable.dims) - set(_SAMPLE_DIMS):
        return variable
    return variable.expand_dims({_unused(f"{variable.name}_dim_0", taken): [0]}, variable.ndim)


def _dataset(
    variables: Mapping[str, Any], axes: Mapping[str, Any], drawn: bool, taken: Collection[str]
) -> Any:
    import xarray

    arrays: dict[str, tuple] = {}
    coords: dict[str, tuple] = {}
    for name, values in variables.items():
        stored, array = _storable(name), _numbers(values)[None] if drawn else _numbers(values)
        if stored in arrays:
            other = next(other for other in variables if _storable(other) == stored)
            raise ValueError(
                f"{other!r} and {name!r} would both be called {stored!r} in ArviZ, whose names "
                "cannot hold a slash or be `chain` or `draw`. Rename one of them."
            )
        own = axes.get(name) or [(f"{name}_dim_{k}", {}) for k in range(array.ndim - 2 * drawn)]
        names = [*_SAMPLE_DIMS] * drawn + [_unused(dim, taken) for dim, _ in own]
        for dim, size in zip(names, array.shape, strict=True):
            coords.setdefault(dim, (dim, np.arange(size)))
        for dim, (title, labels) in zip(names[2 * drawn :], own, strict=True):
            for label, ticks in labels.items():
                coordinate = dim if label == title else _unused(label, {*taken, *names})
                while coords.get(coordinate, (dim,))[0] != dim:
                    coordinate = _unused(coordinate + "_", taken)
                coords[coordinate] = dim, np.asarray(ticks)
        arrays[stored] = names, array, {"long_name": name} if stored != name else {}
    return xarray.Dataset(arrays, coords, {"inference_library": "bayeskme"})


def _numbers(values: Any) -> np.ndarray:
    """ArviZ cannot plot booleans, nor netCDF store half precision."""
    array = np.asarray(values)
    return array.astype({"?": int, "e": np.float32}.get(array.dtype.char, array.dtype))


def _storable(name: str) -> str:
    stored = re.sub(r"[/\x00-\x1f]", "_", str(name))
    return stored + "_" * (stored in (*_SAMPLE_DIMS, "", ".", ".."))


def _unused(name: str, taken: Collection[str]) -> str:
    name = _storable(name)
    while name in taken:
        name += "_"
    return name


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
