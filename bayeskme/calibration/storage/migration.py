"""Reading checkpoints of format version 1, which are NetCDF files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from bayeskme.calibration.data.records import Record, to_record
from bayeskme.calibration.runs import Run
from bayeskme.interop.priors import Prior

FORMAT = "bayeskme-checkpoint"
_LEVEL = 1e-6  # of the test of draws, so that the right prior is as good as never refused
_RESOLVED = 1e-30, 1e30


def read_version_1(path: Path) -> tuple[dict[str, Any], list[Run]]:
    """The problem that the file belongs to, and its runs."""
    import xarray

    try:
        data = xarray.load_dataset(path, engine="h5netcdf", mask_and_scale=False)
    except Exception as error:  # HDF5 reports damage as errors of many types
        raise ValueError(
            f"`checkpoint` {path} cannot be read as a checkpoint: {error}. Give a new path."
        ) from None
    if data.attrs.get("format") != FORMAT:
        raise ValueError(f"`checkpoint` {path} is some other NetCDF file. Give a new path.")
    if data.attrs["version"] != 1:
        raise ValueError(
            f"`checkpoint` {path} is NetCDF of format version {data.attrs['version']}, and this "
            "bayeskme reads only version 1 as NetCDF. Upgrade bayeskme."
        )
    names, reason = json.loads(data.attrs["names"]), json.loads(data.attrs["first_traceback"])

    def group(prefix: str, kind: str) -> Record:
        return {name: data[f"{prefix}_{j}"].to_numpy() for j, name in enumerate(names[kind])}

    parameters = group("parameter", "parameters")
    outputs, shapes = group("output", "outputs"), group("shape", "outputs")

    def output(i: int) -> Record:
        parts = {n: _unpad(outputs[n][i, ...], s[i]) for n, s in shapes.items() if s[i, 0] >= 0}
        return to_record(parts, "checkpoint")

    runs = [
        Run(
            {name: values[i, ...] for name, values in parameters.items()},
            output(i) or None,
            reason if error else "",
            usable=not error,
        )
        for i, error in enumerate(data["error"].to_numpy())
    ]
    problem = {
        "observed": to_record(group("observed", "observed"), "checkpoint"),
        "probes": group("probe", "parameters"),
        "log_prob": data["probe_log_prob"].to_numpy(),
    }
    return problem, runs


def drawn_from(probes: Record, prior: Prior) -> bool:
    """Whether a file's draws may be the prior's, where its densities cannot tell.

    Version 1 has other coordinates, and so other densities, for vague, fixed and mixture sites.
    """
    if not any(site.vague or site.fixed or "Mixture" in site.family for site in prior.sites):
        return False
    for name, stored in probes.items():
        pair = (_comparable(values) for values in (stored, prior.examples[name]))
        if np.any(scipy.stats.ks_2samp(*pair, method="asymp").pvalue < _LEVEL):
            return False
    return True


def _comparable(values: np.ndarray) -> np.ndarray:
    """Draws that differ only by rounding, or beyond where a vague site's are clipped, tie."""
    tiny, huge = _RESOLVED
    return np.where(np.abs(values) < tiny, 0, values.clip(-huge, huge)).astype(np.float32)


def _unpad(block: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """One run's output from its padded block. `shape` is its rank, followed by its lengths."""
    corner: Any = (*map(slice, shape[1:]), ...)
    return block[corner].reshape(shape[1 : 1 + shape[0]])
