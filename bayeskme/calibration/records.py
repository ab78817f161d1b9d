"""One run's output as named arrays, and the flat vector that a method compares."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np

from bayeskme.numerics import checks

Record: TypeAlias = dict[str, np.ndarray]
UNNAMED = "output"  # the name of an output that is a bare array


class MismatchError(ValueError):
    """A run that is shaped unlike the observation."""


def as_frame(value: Any) -> Any:
    """A narwhals view of a pandas or polars frame; None for anything else."""
    if isinstance(value, np.ndarray | np.generic | float | dict):
        return None
    frame = nw.from_native(value, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def to_record(value: Any, name: str) -> Record:
    """Copy a number, array, frame or dict of them into numeric arrays."""
    if (frame := as_frame(value)) is not None:
        value = {column.name: column.to_numpy() for column in frame.iter_columns()}
    elif is_labelled(value):
        value = value.to_dict()
    parts = value if isinstance(value, Mapping) else {UNNAMED: value}
    return {str(label): _numbers(part, name) for label, part in parts.items()}


def is_labelled(value: Any) -> bool:
    """Whether it is a pandas series with names for its entries, as `frame.mean()` gives."""
    if not nw.dependencies.is_pandas_like_series(value):
        return False
    return value.index.is_unique and all(isinstance(label, str) for label in value.index)


def _numbers(value: Any, name: str) -> np.ndarray:
    try:
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(float), np.nan)
        array = np.array(value)
        if array.dtype.kind == "O":  # `pd.NA != pd.NA` is neither true nor false
            items = [np.nan if v is None or str(v != v) != "False" else v for v in array.flat]
            array = np.array(items, float).reshape(array.shape)
        if array.dtype.kind in "biuf":
            return array
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"`{name}` must hold real numbers, as an array, a frame or a dict of arrays, not "
        f"{value!r:.80}. Count or code any categories, and name parts of unlike shapes in a dict."
    )


def from_record(record: Record) -> Any:
    """A bare array again, if it was one."""
    return record[UNNAMED] if list(record) == [UNNAMED] else record


class Observation:
    """The observed data, and the way to turn any run into a vector that is comparable with it."""

    def __init__(self, observed: Any, summary: Callable | None, noise: Any) -> None:
        if summary is not None and not callable(summary):
            raise TypeError(f"`summary` must be a function of one run's output, not {summary!r}.")
        self.record, self.summary = to_record(observed, "observed"), summary
        self._given = observed
        self._noise = _read_noise(noise, self.record)
        value = observed if summary is None else summary(self._as_given(self.record))
        self._compared = to_record(value, "observed" if summary is None else "summary(observed)")
        self._tabular = as_frame(value) is not None
        _require_finite(self._compared, "observed" if summary is None else "summary(observed)")
        self.flat = self._flatten(self._compared)
        self.shape: tuple[int, ...] = self.flat.shape
        if self._tabular:
            self.shape = (len(self.flat) // len(self._compared), len(self._compared))
        elif list(self._compared) == [UNNAMED]:
            self.shape = self._compared[UNNAMED].shape

    @property
    def noisy(self) -> bool:
        return bool(self._noise)

    def measured(self, record: Record, rng: np.random.Generator | None) -> Record:
        """The run as it would be observed: named like the observation, and with its noise."""
        record = _named_like(record, self.record)
        if rng is None:
            return record
        noise = {n: sd * rng.standard_normal(record[n].shape) for n, sd in self._noise.items()}
        return record | {name: record[name] + error for name, error in noise.items()}

    def vector(self, measured: Record) -> np.ndarray:
        """The summary of a measured run, flat and in the observation's order."""
        if self.summary is not None:
            measured = to_record(self.summary(self._as_given(measured)), "summary")
        return self._flatten(_named_like(measured, self._compared))

    def usable(self, record: Record | None, rng: np.random.Generator) -> Record | None:
        """The measured run, or None if it failed."""
        try:
            measured = self.measured(record or {}, rng)
            return measured if np.isfinite(self.vector(measured)).all() else None
        except Exception:  # the user's summary may raise anything
            return None

    def like(self, observed: Any) -> "Observation":
        """Another observation of the same outputs, flattened in the same order."""
        other = copy.copy(self)
        other.record = _named_like(to_record(observed, "observed"), self.record)
        other.flat = self.vector(other.record)
        _require_finite({UNNAMED: other.flat}, "observed")
        return other

    def tabulate(self, records: list[Record]) -> tuple[Record, Record]:
        """The observation and the stacked runs; their summaries, if they differ in shape."""
        records = [_named_like(record, self.record) for record in records]
        if all(r[name].size == like.size for r in records for name, like in self.record.items()):
            return self.record, {
                name: np.stack([record[name].reshape(like.shape) for record in records])
                for name, like in self.record.items()
            }
        return {"summary": self.flat}, {"summary": np.stack([self.vector(r) for r in records])}

    def _as_given(self, record: Record) -> Any:
        """A copy in the observation's own container, which is what `summary` was written for."""
        given, arrays = self._given, [array.copy()[()] for array in record.values()]
        if (frame := as_frame(given)) is not None:
            columns = dict(zip(frame.columns, map(np.atleast_1d, arrays), strict=True))
            return nw.from_dict(columns, backend=nw.get_native_namespace(frame)).to_native()
        if isinstance(given, Mapping):
            return dict(zip(given, arrays, strict=True))
        if is_labelled(given):
            return type(given)(arrays, given.index)
        return type(given)(arrays[0]) if nw.dependencies.is_into_series(given) else arrays[0]

    def _flatten(self, record: Record) -> np.ndarray:
        for name, like in self._compared.items():
            shape = record[name].shape
            if shape != like.shape and record[name].squeeze().shape != like.squeeze().shape:
                label = "observed" if name == UNNAMED else f"observed[{name!r}]"
                raise MismatchError(
                    f"`{label}` has shape {like.shape}, but a run gives shape {shape}"
                    f"{', both after `summary`' if self.summary else ''}. `observed` must look "
                    "like the output of one run."
                )
        parts = [array.ravel() for array in record.values()]
        joined = np.column_stack(parts) if self._tabular else np.concatenate(parts)
        return joined.ravel().astype(float)


def _named_like(record: Record, like: Record) -> Record:
    """Match parts by name. A bare array matches a single part, or a table's columns in order."""
    if like.keys() <= record.keys():
        return {name: record[name] for name in like}
    if len(record) == len(like) == 1 and UNNAMED in (*record, *like):
        return dict(zip(like, record.values(), strict=True))
    if list(record) == [UNNAMED] and record[UNNAMED].shape[-1:] == (len(like),):
        return dict(zip(like, np.moveaxis(record[UNNAMED], -1, 0), strict=True))
    alike = len({array.shape for array in record.values()}) == 1
    if alike and list(like) == [UNNAMED] and like[UNNAMED].shape[-1:] == (len(record),):
        return {UNNAMED: np.stack(list(record.values()), axis=-1)}
    raise MismatchError(
        f"`observed` has parts {_describe(like)}, but a run gives {_describe(record)}. "
        "`observed` must look like the output of one run."
    )


def _describe(record: Record) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in record.items()}


def _require_finite(record: Record, name: str) -> None:
    if not sum(array.size for array in record.values()):
        raise ValueError(f"`{name}` is empty. Give data shaped like the output of one run.")
    for label, array in record.items():
        if bad := np.sum(~np.isfinite(array)):
            raise ValueError(
                f"`{name}` has {bad} missing or infinite value(s)"
                f"{'' if label == UNNAMED else f' in {label!r}'}. Leave those entries out of "
                "both it and the runs, for instance with `summary`."
            )


def _read_noise(noise: Any, observed: Record) -> Record:
    if noise is None:
        return {}
    parts = dict(noise) if isinstance(noise, Mapping) else dict.fromkeys(observed, noise)
    if unknown := [name for name in parts if name not in observed]:
        raise ValueError(f"`observation_noise` names {unknown}; `observed` has {list(observed)}.")
    scales = {n: checks.positive(v, "observation_noise", or_zero=True) for n, v in parts.items()}
    for name, scale in scales.items():
        try:
            np.broadcast_to(scale, observed[name].shape)
        except ValueError:
            raise ValueError(
                f"`observation_noise` has shape {scale.shape}, but `observed` has shape "
                f"{observed[name].shape}. Give one standard deviation, or one for each entry."
            ) from None
    return scales
