"""The observed data, and the flat vector by which a method compares a run with it."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from bayeskme.calibration.layout import Layout, as_table, by_length
from bayeskme.calibration.records import (
    UNNAMED,
    Record,
    in_container,
    is_labelled,
    is_text,
    numeric,
    to_record,
)
from bayeskme.numerics import checks


class MismatchError(ValueError):
    """A run that is shaped or labelled unlike the observation."""


class Observation:
    """The observed data, and the way to turn any run into a vector that is comparable with it."""

    def __init__(self, observed: Any, summary: Callable | None, noise: Any) -> None:
        if summary is not None and not callable(summary):
            raise TypeError(f"`summary` must be a function of one run's output, not {summary!r}.")
        self.record, self.summary = to_record(observed, "observed"), summary
        self._given = observed
        title = getattr(observed, "name", None)  # a series stands for the column of its name
        self._column = str(title) if UNNAMED in self.record and isinstance(title, Hashable) else ""
        self._noise = _read_noise(noise, numeric(self.record))
        value = observed if summary is None else summary(in_container(self.record, observed))
        name = "observed" if summary is None else "summary(observed)"
        self._compared = to_record(value, name)
        _require_numbers(self._compared, "observed" if summary is None else "summary(observed)")
        self.layout = Layout.of(numeric(self._compared))
        self._seen = ~np.isnan(_joined(numeric(self._compared)))
        self.flat = self._flatten(self._compared)

    @property
    def noisy(self) -> bool:
        return bool(self._noise)

    def measured(self, record: Record, rng: np.random.Generator | None) -> Record:
        """The run as it would be observed: named like the observation, and with its noise."""
        if self._column in record:
            record = {UNNAMED: record[self._column]}
        record = _named_like(record, self.record)
        if rng is None:
            return record
        noise = {n: sd * rng.standard_normal(record[n].shape) for n, sd in self._noise.items()}
        return record | {name: record[name] + error for name, error in noise.items()}

    def vector(self, measured: Record) -> np.ndarray:
        """The summary of a measured run, flat and in the observation's order."""
        if self.summary is not None:
            measured = to_record(self.summary(in_container(measured, self._given)), "summary")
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
        other.record = self.measured(to_record(observed, "observed"), None)
        # Other data may have other dates. Only text in another order would be misread.
        ours = {n: a for n, a in self.record.items() if _is_new_text(other.record[n], a)}
        other.flat = self.vector(other.record if self.summary else other.record | ours)
        if bad := np.sum(~np.isfinite(other.flat)):
            raise ValueError(
                f"`observed` has {bad} missing or infinite value(s) where the first observation "
                "has numbers. Call `calibrate` on it, with `runs=fit.runs` and no simulator."
            )
        return other

    def tabulate(self, records: list[Record]) -> tuple[Record, Record]:
        """The observation and the stacked runs; their summaries, if they differ in shape."""
        records, shown = [self.measured(record, None) for record in records], numeric(self.record)
        if shown and all(r[name].size == a.size for r in records for name, a in shown.items()):
            return shown, {
                name: np.stack([record[name].reshape(like.shape) for record in records])
                for name, like in shown.items()
            }
        return {"summary": self.flat}, {"summary": np.stack([self.vector(r) for r in records])}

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
            if is_text(like) and not np.array_equal(record[name], like):
                raise MismatchError(
                    f"`observed[{name!r}]` is {like!s:.80}, but a run gives {record[name]!s:.80}. "
                    "Dates and text label the rows, so sort both alike. To compare simulated "
                    "categories, count them with `summary`."
                )
        parts = {n: record[n].reshape(like.shape) for n, like in numeric(self._compared).items()}
        return _joined(parts)[self._seen]


def _joined(parts: Record) -> np.ndarray:
    return np.concatenate([as_table(group).ravel() for group in by_length(parts)])


def _is_new_text(array: np.ndarray, like: np.ndarray) -> bool:
    return is_text(like) and array.shape == like.shape and set(array.flat) != set(like.flat)


def _named_like(record: Record, like: Record) -> Record:
    """The parts that `like` has, in its order. A run may leave out text that labels numbers."""
    numbers = _numbers_like(numeric(record), numeric(like))
    if len(numbers) == len(like):
        return numbers
    text = {name: array for name, array in record.items() if is_text(array)}
    if not numbers and not like.keys() <= text.keys():  # the text is then the data itself
        raise _mismatch(record, like)
    parts = like | text | numbers
    return {name: parts[name] for name in like}


def _numbers_like(record: Record, like: Record) -> Record:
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
    raise _mismatch(record, like)


def _mismatch(record: Record, like: Record) -> MismatchError:
    return MismatchError(
        f"`observed` has parts {_describe(like)}, but a run gives {_describe(record)}. "
        "`observed` must look like the output of one run: keep only what the simulator makes."
    )


def _describe(record: Record) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in record.items()}


def _require_numbers(record: Record, name: str) -> None:
    if all(np.isnan(array).all() for array in numeric(record).values()):
        raise ValueError(
            f"`{name}` is empty, or has no numbers. Give data shaped like the output of one run, "
            "and count any categories with `summary`."
        )
    for label, array in numeric(record).items():
        if bad := np.isinf(array).sum():
            raise ValueError(
                f"`{name}` has {bad} infinite value(s)"
                f"{'' if label == UNNAMED else f' in {label!r}'}. Write NaN for a value that was "
                "not seen."
            )


def _read_noise(noise: Any, observed: Record) -> Record:
    if noise is None:
        return {}
    by_name = isinstance(noise, Mapping) or is_labelled(noise)
    parts = dict(noise) if by_name else dict.fromkeys(observed, noise)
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
