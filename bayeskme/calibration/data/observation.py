"""The observed data, and the flat vector by which a method compares a run with it."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import narwhals as nw
import numpy as np

from bayeskme.calibration.data.layout import Layout, as_table, by_length
from bayeskme.calibration.data.records import (
    UNNAMED,
    Record,
    as_frame,
    in_container,
    is_labelled,
    is_text,
    numeric,
    to_record,
)
from bayeskme.calibration.display.labels import Axis, read_axes
from bayeskme.numerics import checks

# The source of measurement error: one generator, or one for each output.
Randomness = np.random.Generator | Mapping[str, np.random.Generator]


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
        titled = UNNAMED in self.record and title is not None and isinstance(title, Hashable)
        self.column = str(title) if titled else ""
        self.noise = _read_noise(noise, numeric(self.record))
        self.axes: dict[str, tuple[Axis, ...]] = read_axes(observed, self.record)
        value = observed if summary is None else summary(_held(self.record, observed))
        self._compared = to_record(value, "observed" if summary is None else "summary(observed)")
        self._describe(numeric(self._compared), read_axes(value, self._compared))

    def _describe(self, parts: Record, axes: Mapping[str, tuple[Axis, ...]]) -> None:
        """Set the flat values and their layout from the numbers that are compared."""
        _require_numbers(parts, self.summary is not None, self.record)
        self.compared, self.compared_axes = parts, axes
        self.layout = Layout.of(parts, {name: own[0].words for name, own in axes.items() if own})
        self._seen = ~np.isnan(_joined(parts))
        self._gaps = {n: np.isnan(a) for n, a in numeric(self.record).items() if np.isnan(a).any()}
        self.flat = _joined(parts)[self._seen]

    @property
    def noisy(self) -> bool:
        return bool(self.noise)

    def measured(self, record: Record, rng: Randomness | None) -> Record:
        """The run as it would be observed: named like the observation, and with its noise."""
        if self.column in record:
            record = {UNNAMED: record[self.column]}
        record = _named_like(record, self.record)
        record = {name: _shaped_like(part, self.record[name]) for name, part in record.items()}
        if isinstance(rng, np.random.Generator):
            rng = dict.fromkeys(self.noise, rng)
        return self.with_noise(record, rng or {})

    def with_noise(self, record: Record, rngs: Mapping[str, np.random.Generator]) -> Record:
        """Add measurement error to each part that has a generator."""
        return record | {
            name: record[name] + np.nan_to_num(sd) * rngs[name].standard_normal(record[name].shape)
            for name, sd in self.noise.items()
            if name in rngs
        }

    def parts(self, measured: Record) -> Record:
        """The numbers of a measured run that stand against `compared`, with the unseen ones."""
        if self.summary is not None:
            gapped = {name: _with_gaps(measured[name], gaps) for name, gaps in self._gaps.items()}
            measured = to_record(self.summary(_held(measured | gapped, self._given)), "summary")
        return self._checked(_named_like(measured, self._compared))

    def vector(self, measured: Record) -> np.ndarray:
        """The summary of a measured run, flat and in the observation's order."""
        return _joined(self.parts(measured))[self._seen]

    def usable(self, record: Record | None, rng: Randomness) -> Record | None:
        """The measured run, or None if it failed."""
        try:
            measured = self.measured(record or {}, rng)
            return measured if np.isfinite(self.vector(measured)).all() else None
        except Exception:  # the user's summary may raise anything
            return None

    def like(self, observed: Any) -> "Observation":
        """Another observation of the same outputs, which may have other dates and other gaps."""
        other = copy.copy(self)
        other.record, other._gaps = self.measured(to_record(observed, "observed"), None), {}
        for name, sd in self.noise.items():
            if np.isnan(sd).any() and (np.isnan(sd) & ~np.isnan(other.record[name])).any():
                raise ValueError(
                    "`observed` has values where `observation_noise` was NaN. Call `calibrate` on "
                    "it, with their noise, `runs=fit.runs` and no simulator."
                )
        other.axes = read_axes(observed, other.record)
        # Other data may have other dates. Only text in another order would be misread.
        ours = {n: a for n, a in self.record.items() if _is_new_text(other.record[n], a)}
        parts = other.parts(other.record if self.summary else other.record | ours)
        other._describe(parts, self.compared_axes if self.summary else other.axes)
        return other

    def has_gaps_of(self, other: "Observation") -> bool:
        """Whether both leave the same values unseen, and so make the same vector of a run."""
        return (
            np.array_equal(self._seen, other._seen)
            and self._gaps.keys() == other._gaps.keys()
            and all(np.array_equal(gaps, other._gaps[name]) for name, gaps in self._gaps.items())
        )

    def renamed(self, record: Record, usual: Collection[str] = ()) -> Record:
        """A changed simulator's run, named like the observation if only its length differs.

        Otherwise it stays as it is, so that no number is lost or takes another quantity's name.
        `usual` are the names that the fitted simulator gives its numbers.
        """
        ours, own = numeric(self.record), numeric(record)
        if UNNAMED in ours and UNNAMED not in own and own.keys() != set(usual):
            return record
        try:
            named = _numbers_like(own, ours)
        except MismatchError:
            return record
        named = {name: _shaped_like(part, ours[name]) for name, part in named.items()}
        if not all(is_continuation(part, ours[name]) for name, part in named.items()):
            return record
        if ours.keys() <= own.keys():
            return record | named
        text = {name: part for name, part in record.items() if is_text(part)}
        return named if UNNAMED in named else text | named

    def _checked(self, record: Record) -> Record:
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
        return {n: record[n].reshape(like.shape) for n, like in numeric(self._compared).items()}


def is_continuation(array: np.ndarray, like: np.ndarray) -> bool:
    """Whether the two are shaped alike, apart from the length of the first axis."""
    return array.ndim == like.ndim and array.shape[1:] == like.shape[1:]


def _shaped_like(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The array in the other's shape, if they differ only by axes of length one."""
    if array.shape == like.shape or array.squeeze().shape != like.squeeze().shape:
        return array
    return array.reshape(like.shape)


def _with_gaps(array: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """A run with the observation's gaps, so that a summary such as `nansum` treats both alike.

    A channel with NaN of its own is left alone: the simulator then models the gaps, as in padding.
    """
    if array.shape != gaps.shape:
        return array
    own = np.isnan(array).any(axis=0) if array.ndim else np.isnan(array)
    return np.where(gaps & ~own, np.nan, array)


def _held(record: Record, like: Any) -> Any:
    """The record in the user's container, with its gaps marked as that container marks them."""
    held = in_container(record, like)
    if isinstance(like, np.ma.MaskedArray):
        return np.ma.masked_where(np.isnan(held), held)
    if nw.dependencies.is_polars_series(like) and like.null_count():
        return held.fill_nan(None) if held.dtype.is_float() else held
    if nw.dependencies.is_polars_dataframe(like) and any(like.null_count().row(0)):
        return held.fill_nan(None)
    return held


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


def _require_numbers(record: Record, summarized: bool, data: Record) -> None:
    name = "summary(observed)" if summarized else "observed"
    if all(np.isnan(array).all() for array in record.values()):
        if summarized and any(np.isnan(array).any() for array in numeric(data).values()):
            raise ValueError(
                "`summary(observed)` has no numbers, as `observed` has NaN for values that were "
                "not seen. Let `summary` skip them, as `np.nanmean` does."
            )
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
    if as_frame(noise) is not None:
        noise = numeric(to_record(noise, "observation_noise"))
    by_name = isinstance(noise, Mapping) or is_labelled(noise)
    parts = {str(n): sd for n, sd in noise.items()} if by_name else dict.fromkeys(observed, noise)
    if unknown := [name for name in parts if name not in observed]:
        raise ValueError(f"`observation_noise` names {unknown}; `observed` has {list(observed)}.")
    return {name: _read_scale(sd, observed[name]) for name, sd in parts.items()}


def _read_scale(value: Any, observed: np.ndarray) -> np.ndarray:
    """Standard deviations that broadcast to `observed`. They may be NaN where it is."""
    scale = to_record(value, "observation_noise").get(UNNAMED)
    scale = np.asarray(value if scale is None else scale, float)
    try:
        unknown = np.broadcast_to(np.isnan(scale), observed.shape)
    except ValueError:
        raise ValueError(
            f"`observation_noise` has shape {scale.shape}, but `observed` has shape "
            f"{observed.shape}. Give one standard deviation, or one for each entry."
        ) from None
    excused = np.isnan(observed[unknown]).all()
    known = np.where(np.isnan(scale), 0.0, scale) if excused else scale
    checks.positive(known, "observation_noise", or_zero=True)
    return scale
