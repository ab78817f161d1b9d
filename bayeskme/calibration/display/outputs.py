"""Each observed output beside its predictive draws, on labelled axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayeskme.calibration.data.observation import MismatchError, Observation, is_continuation
from bayeskme.calibration.data.records import UNNAMED, Record, is_text, numeric
from bayeskme.calibration.display.labels import Axis, read_axes
from bayeskme.calibration.runs import read_outputs


class Output(NamedTuple):
    """`observed` is NaN where it was not seen. `draws` has one more axis, the first."""

    observed: np.ndarray
    draws: np.ndarray
    axes: tuple[Axis, ...]


def is_blank(run: Record | None) -> bool:
    """Whether a run gave no output, or nothing but NaN."""
    numbers = [part for part in numeric(run or {}).values() if part.size]
    return run is None or (bool(numbers) and all(np.isnan(part).all() for part in numbers))


def read_predictive(predictive: Any) -> list[Record]:
    """The runs in what `posterior_predictive` gave, less any without an output."""
    records = [record for record in read_outputs(predictive, "predictive") if record]
    if all(map(is_blank, records)):
        raise ValueError("`predictive` has no runs. Give what `posterior_predictive` returns.")
    return records


def beside_observed(observation: Observation, records: Sequence[Record]) -> dict[str, Output]:
    """Runs that look like the observation; their summaries, if they differ from it in shape."""
    records = [observation.measured(record, None) for record in records]
    shown, axes = numeric(observation.record), observation.axes
    if shown and all(r[name].shape == a.shape for r in records for name, a in shown.items()):
        return {n: Output(a, _stacked(records, n), axes[n]) for n, a in shown.items()}
    records, outputs = [observation.parts(record) for record in records], {}
    for name, values in observation.compared.items():
        output = Output(values, _stacked(records, name), observation.compared_axes[name])
        outputs["summary" if name == UNNAMED else name] = output
    return outputs


def beside_any(observation: Observation, records: Sequence[Record]) -> dict[str, Output]:
    """As `beside_observed`, but also for a changed simulator's runs, which may be unlike it.

    An output that goes on for longer has the observation in the rows that they share. An output
    of another kind has none.
    """
    records = [observation.renamed(record) for record in records if not is_blank(record)]
    shapes = {tuple((name, part.shape) for name, part in r.items()) for r in records}
    if len(shapes) > 1 or not numeric(records[0]):
        return beside_observed(observation, records)
    first, ours, outputs = records[0], numeric(observation.record), {}
    for name, axes in read_axes(first, first).items():
        known = UNNAMED if name == observation.column else name
        draws, observed = _stacked(records, name), np.full(first[name].shape, np.nan)
        if known in ours and is_continuation(observed, ours[known]):
            before = observation.axes[known]
            if not before:
                observed = ours[known]
            else:
                mine, theirs = _common_rows(
                    observation.record, len(ours[known]), records, len(observed)
                )
                observed[theirs] = ours[known][mine]
                rows = (
                    axes[0]
                    if axes[0].labels
                    else _extended(before[0], len(ours[known]), len(observed))
                )
                axes = rows, *before[1:]
        outputs[name] = Output(observed, draws, axes)
    return outputs


def beside_given(observation: Observation, records: Sequence[Record]) -> dict[str, Output]:
    """`beside_observed` for runs that the user gave."""
    try:
        return beside_observed(observation, records)
    except MismatchError as error:
        raise ValueError(
            "`predictive` must be shaped like the observation to be exported beside it. Keep only "
            "the observed outputs and rows of a changed simulator's runs."
        ) from error


def _stacked(records: Sequence[Record], name: str) -> np.ndarray:
    return np.stack([record[name] for record in records])


def _extended(axis: Axis, size: int, new_size: int) -> Axis:
    """The axis at another length. Dates and numbers go on if they are evenly spaced."""
    if size == new_size:
        return axis
    ticks = axis.coordinate
    if ticks is not None and ticks.dtype.kind in "iufmM" and size > 1:
        if ticks.dtype.kind == "M" and (ticks.astype("M8[M]") == ticks).all():
            ticks = ticks.astype("M8[M]")  # months differ in length, but are evenly spaced
        steps = np.diff(ticks)
        if np.allclose(steps.astype(float), steps.astype(float)[0], rtol=1e-9, atol=0):
            return Axis(axis.name, {axis.name: ticks[0] + np.arange(new_size) * steps[0]})
    return Axis("row", {})


def _common_rows(
    observed: Record, size: int, runs: Sequence[Record], run_size: int
) -> tuple[Any, Any]:
    """The positions, in the observation and in a run, of the rows that both have.

    They are matched by text, or else also by numbers that every run repeats, such as the year. If
    those do not tell the rows apart, both start at the same row.
    """
    shared = [
        name
        for name, part in runs[0].items()
        if (part.shape, np.shape(observed.get(name, 0))) == ((run_size,), (size,))
        and all(np.array_equal(run[name], part) for run in runs)
        and (is_text(part) or len(runs) > 1)
    ]
    for names in ([name for name in shared if is_text(runs[0][name])], shared):
        mine, theirs = (
            {row: k for k, row in enumerate(zip(*(side[n].tolist() for n in names), strict=True))}
            for side in (observed, runs[0])
        )
        if (len(mine), len(theirs)) == (size, run_size):
            both = [row for row in mine if row in theirs]
            return [mine[row] for row in both], [theirs[row] for row in both]
    return (slice(min(size, run_size)),) * 2
