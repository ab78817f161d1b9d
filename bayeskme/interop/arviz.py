"""ArviZ export and import. The only file that knows ArviZ's version."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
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
    chains: int = 1,
) -> Any:
    """An `InferenceData` on ArviZ 0.x, a `DataTree` on 1.x. Draws come chain after chain.

    `dims` names each variable's axes, and `coords` labels them, each with one sequence or a dict
    of several. For observed and predicted variables, `outputs` gives each axis as its name and any
    number of named labels.

    A name that ArviZ or netCDF cannot hold is changed, and kept as the attribute `long_name`:
    `mg/L` becomes `mg_L`, and `draw` becomes `draw_`.
    """
    import arviz
    import xarray

    labelled = {d: v if isinstance(v, Mapping) else {d: v} for d, v in (coords or {}).items()}
    axes = {name: [(d, labelled.get(d, {})) for d in own] for name, own in (dims or {}).items()}
    # ArviZ calls the stacked chains and draws "sample", so no dimension may be called that.
    taken = {_storable(name) for variables in groups.values() for name in variables} | {"sample"}
    datasets, old = {}, arviz.__version__.startswith("0.")
    for group, variables in groups.items():
        known = outputs if outputs and group in _OUTPUT_GROUPS else axes
        datasets[group] = _dataset(
            variables, known, 0 if group.endswith("_data") else chains, taken
        )
        if group in _OUTPUT_GROUPS and not old:
            datasets[group] = datasets[group].map(_with_a_dimension, args=(taken,), keep_attrs=True)
    return arviz.InferenceData(**datasets) if old else xarray.DataTree.from_dict(datasets)


def _with_a_dimension(variable: Any, taken: Collection[str]) -> Any:
    """The predictive plots of ArviZ 1.x need one besides chains and draws, even for a scalar."""
    if set(variable.dims) - set(_SAMPLE_DIMS):
        return variable
    return variable.expand_dims({_unused(f"{variable.name}_dim_0", taken): [0]}, variable.ndim)


def _dataset(
    variables: Mapping[str, Any], axes: Mapping[str, Any], chains: int, taken: Collection[str]
) -> Any:
    """Variables that are not draws have no `chains`."""
    import xarray

    arrays: dict[str, tuple] = {}
    coords: dict[str, tuple] = {}
    drawn = chains > 0
    for name, values in variables.items():
        stored, array = _storable(name), _numbers(values)
        if drawn:
            array = array.reshape(chains, len(array) // chains, *array.shape[1:])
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
                coords[coordinate] = dim, _ticks(ticks)
        arrays[stored] = names, array, {"long_name": name} if stored != name else {}
    return xarray.Dataset(arrays, coords, {"inference_library": "bayeskme"})


def _ticks(labels: Any) -> np.ndarray:
    """Labels that netCDF can store: numbers, times with no zone, or else text."""
    import pandas as pd

    if isinstance(labels, np.ndarray) and labels.dtype != object:
        return labels
    index = pd.Index(list(labels), tupleize_cols=False)
    if index.inferred_type == "date":
        index = pd.DatetimeIndex(index)
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return index.to_numpy()
    text = [_text(label) for label in labels]
    # 1 and "1" are two labels, and must stay so.
    return np.array(text if len(set(text)) == len(set(labels)) else list(map(repr, labels)), str)


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    return str(label).removesuffix(" 00:00:00") if isinstance(label, date) else str(label)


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
