"""Finished runs on disk, as NetCDF. docs/checkpoints.md describes the format."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bayeskme.calibration.records import Record, is_text, numeric, to_record
from bayeskme.calibration.runs import Run, Runs
from bayeskme.interop.priors import Prior
from bayeskme.numerics.randomness import generator

FORMAT, VERSION = "bayeskme-checkpoint", 1
_PROBES = 512


class Stored(NamedTuple):
    """What a file holds. A run's index is its place in the plan, or -1 if it predates the plan."""

    runs: list[Run]
    indices: np.ndarray
    plan: str
    observed: Record
    probes: Record  # draws from the prior
    probe_log_prob: np.ndarray


class Checkpoint:
    """A file that belongs to one prior and one observation."""

    def __init__(self, path: Any, prior: Prior, observed: Record, plan: Mapping[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"`checkpoint` must be the path of a file, not {path!r}.")
        self.path, theta = Path(path).expanduser().resolve(), prior.sample(_PROBES, generator(0))
        probes = prior.values(theta)  # a vague site's are clipped, so their density is not theta's
        self._header = json.dumps(plan), observed, probes, prior.log_prob(prior.coordinates(probes))
        self.earlier: list[Run] = []  # made under other settings
        self.replayed: dict[int, Run] = {}
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.save({})  # a path that cannot be written fails before any run
            return
        stored = _read(self.path)
        _require_same_problem(stored, prior, observed, self.path)
        if all(run.traceback for run in stored.runs):
            return  # the simulator was broken, and may have been mended since
        for index, run in zip(stored.indices, stored.runs, strict=True):
            if index >= 0 and stored.plan == self._header[0]:
                self.replayed[int(index)] = run
            else:
                self.earlier.append(run)

    def save(self, finished: Mapping[int, Run]) -> None:
        """Replace the file in one step, so that a kill leaves either the old or the new one."""
        numbered = sorted({**self.replayed, **finished}.items())
        runs = self.earlier + [run for _, run in numbered]
        indices = np.array([-1] * len(self.earlier) + [index for index, _ in numbered], np.int64)
        partial = self.path.with_name(self.path.name + ".partial")
        _encode(Stored(runs, indices, *self._header)).to_netcdf(partial, engine="h5netcdf")
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(self.path)


def load_runs(path: str | os.PathLike) -> Runs:
    """The runs in a checkpoint, to inspect, or to pass as `runs=` with any prior or observation."""
    return Runs.from_rows(_read(Path(path).expanduser()).runs)


def _require_same_problem(stored: Stored, prior: Prior, observed: Record, path: Path) -> None:
    # Densities at the stored points identify the prior, whatever JAX's random numbers become.
    same_prior = {n: v.shape[1:] for n, v in stored.probes.items()} == {
        site.name: site.shape for site in prior.sites
    } and np.allclose(
        prior.log_prob(prior.coordinates(stored.probes)), stored.probe_log_prob, 1e-6, 1e-5
    )
    same_observed = numeric(observed).keys() == numeric(stored.observed).keys() and all(
        np.array_equal(array, stored.observed.get(name, ()), equal_nan=not is_text(array))
        for name, array in observed.items()
    )
    if not (same_prior and same_observed):
        raise ValueError(
            f"`checkpoint` {path} was made for another {'observation' if same_prior else 'prior'}. "
            "Give a new path; to reuse its runs, also pass `runs=bk.load_runs(old_path)`."
        )


def _encode(stored: Stored) -> Any:
    import xarray

    reasons = [run.traceback for run in stored.runs]
    variables: dict[str, Any] = {
        "index": ("run", stored.indices),
        "error": ("run", np.array([bool(reason) for reason in reasons], np.int8)),
        "probe_log_prob": ("probe", stored.probe_log_prob),
    }

    def add(label: str, rows: list[str], array: np.ndarray) -> None:
        variables[label] = rows + [f"{label}_dim_{k}" for k in range(array.ndim - len(rows))], array

    for j, (name, probes) in enumerate(stored.probes.items()):
        values = np.array([run.parameters[name] for run in stored.runs], probes.dtype)
        add(f"parameter_{j}", ["run"], values.reshape(-1, *probes.shape[1:]))
        add(f"probe_{j}", ["probe"], probes)
    for j, array in enumerate(stored.observed.values()):
        add(f"observed_{j}", [], array)
    outputs = list(dict.fromkeys(name for run in stored.runs for name in run.output or ()))
    for j, name in enumerate(outputs):
        values, shapes = _pad([(run.output or {}).get(name) for run in stored.runs])
        add(f"output_{j}", ["run"], values)
        add(f"shape_{j}", ["run"], shapes)
    names = {"parameters": [*stored.probes], "outputs": outputs, "observed": [*stored.observed]}
    attributes = {
        "format": FORMAT,
        "version": VERSION,
        "names": json.dumps(names),
        "plan": stored.plan,
        "first_traceback": json.dumps(next(filter(None, reasons), "")),
    }
    return xarray.Dataset(variables, attrs=attributes)


def _read(path: Path) -> Stored:
    import xarray

    try:
        data = xarray.load_dataset(path, engine="h5netcdf", mask_and_scale=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"`checkpoint` {path} cannot be read as a checkpoint: {error}") from None
    if data.attrs.get("format") != FORMAT:
        raise ValueError(f"`checkpoint` {path} is some other NetCDF file. Give a new path.")
    if data.attrs["version"] > VERSION:
        raise ValueError(
            f"`checkpoint` {path} has format version {data.attrs['version']}, and this bayeskme "
            f"reads up to {VERSION}. Upgrade bayeskme."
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
        )
        for i, error in enumerate(data["error"].to_numpy())
    ]
    observed = to_record(group("observed", "observed"), "checkpoint")
    header = data.attrs["plan"], observed, group("probe", "parameters")
    return Stored(runs, data["index"].to_numpy(), *header, data["probe_log_prob"].to_numpy())


def _pad(arrays: Sequence[np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
    """The arrays in one block, and each one's rank (-1 if absent) followed by its lengths."""
    present = {i: array for i, array in enumerate(arrays) if array is not None}
    rank = max(array.ndim for array in present.values())
    shapes = np.full((len(arrays), 1 + rank), -1)
    shapes[list(present)] = [(a.ndim, *a.shape, *[1] * (rank - a.ndim)) for a in present.values()]
    dtype = np.result_type(*{array.dtype for array in present.values()})
    block = np.zeros((len(arrays), *shapes[:, 1:].max(axis=0)), dtype)
    for i, array in present.items():
        lengths = shapes[i, 1:].tolist()
        block[i, ...][_corner(lengths)] = array.reshape(lengths)
    return block, shapes


def _corner(lengths: Any) -> Any:
    return (*map(slice, lengths), ...)


def _unpad(block: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return block[_corner(shape[1:])].reshape(shape[1 : 1 + shape[0]])
