"""Outputs split into series that each suit one panel: a channel, a subject, or a set of trials."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.calibration.display.labels import Axis, as_text
from bayeskme.calibration.display.outputs import Output
from bayeskme.calibration.display.panels import MAX_PANELS

_LEAST_STEPS = 5  # an axis with fewer is channels
_LEAST_TRIALS = 20  # fewer are easily read one by one
_SMOOTH = 0.5  # a roughness halfway from a smooth curve to independent values
_ORDER_LEVEL = 1e-3  # of the tests that the order of trials matters
_TESTED_RUNS = 100  # enough for those tests to see any trend that an eye would


class Series(NamedTuple):
    """`observed` and each of the `draws` run along `axis`, or along two axes if it is None."""

    name: str
    title: str
    observed: np.ndarray
    draws: np.ndarray
    axis: Axis | None

    @property
    def is_smooth(self) -> bool:
        """Whether neighbours are alike, so that it makes sense to join them."""
        return roughness(np.nan_to_num(self.draws).mean(axis=0), 0) < _SMOOTH

    @property
    def is_trials(self) -> bool:
        """Whether there are many values, whose order means nothing to the simulator.

        Friedman's test looks for an effect of position, and a t test for serial dependence.
        """
        runs = np.unique(self.draws[np.isfinite(self.draws).all(axis=1)], axis=0)
        runs = runs[np.ptp(runs, axis=1) > 0]
        runs, steps = runs[:: max(1, len(runs) // _TESTED_RUNS)], len(self.observed)
        if steps < _LEAST_TRIALS or len(runs) < 3:
            return False
        ranks = scipy.stats.zscore(scipy.stats.rankdata(runs, axis=1), axis=1, ddof=1)
        position = scipy.stats.chi2.sf(len(runs) * (ranks.mean(axis=0) ** 2).sum(), steps - 1)
        # Under any shuffling, the product of two neighbours has mean -1 / steps.
        products = (ranks[:, 1:] * ranks[:, :-1]).mean(axis=1) + 1 / steps
        t = abs(products.mean()) * len(runs) ** 0.5 / (products.std(ddof=1) + 1e-12)
        return bool(min(position, 2 * scipy.stats.t.sf(t, len(runs) - 1)) > _ORDER_LEVEL)


def roughness(values: np.ndarray, axis: int) -> float:
    """Von Neumann's ratio along an axis, halved: 1 for shuffled values, near 0 for a curve."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    if values.shape[axis] < 2:
        return 1.0
    steps, spread = (np.diff(values, axis=axis) ** 2).mean(axis), values.var(axis, ddof=1)
    return float(np.mean(steps[spread > 0] / spread[spread > 0] / 2)) if spread.any() else 1.0


def split(outputs: dict[str, Output]) -> list[Series]:
    """The outputs' series. One that every run repeats, such as the time, labels the others."""
    fixed = {name: o for name, o in outputs.items() if _is_design(o)}
    if len(fixed) == len(outputs):
        fixed = {}
    series: list[Series] = []
    for name, output in outputs.items():
        if name not in fixed:
            axes = tuple(_with_design(axis, fixed) for axis in output.axes)
            series += _split(name, Output(output.observed, output.draws.astype(float), axes))
    return series


def _is_design(output: Output) -> bool:
    same = (output.observed == output.draws[0]) | np.isnan(output.observed)
    return bool(same.all() and (output.draws == output.draws[0]).all())


def _with_design(axis: Axis, fixed: dict[str, Output]) -> Axis:
    along = {n: o.draws[0] for n, o in fixed.items() if [a.name for a in o.axes] == [axis.name]}
    return axis._replace(labels=axis.labels | along)


def _split(name: str, output: Output) -> Iterator[Series]:
    axes = [axis for axis, size in zip(output.axes, output.observed.shape, strict=True) if size > 1]
    observed = output.observed.squeeze().astype(float)
    draws = output.draws.reshape(len(output.draws), *observed.shape)
    if not observed.size:
        return
    if observed.ndim == 0:
        yield Series(name, "", observed[None], draws[:, None], Axis("", {}))
    elif observed.ndim == 1:
        yield from _by_group(Series(name, "", observed, draws, axes[0]), axes[0])
    else:
        along = _series_axis(draws, axes)
        observed, draws = np.moveaxis(observed, along, -1), np.moveaxis(draws, along + 1, -1)
        axis, cells = axes.pop(along), list(np.ndindex(observed.shape[:-1]))
        if len(cells) > MAX_PANELS:
            shape = len(cells), observed.shape[-1]
            yield Series(name, "", observed.reshape(shape), draws.reshape(-1, *shape), None)
            return
        for cell in cells:
            words = [a.words[k] if a.labels else str(k) for a, k in zip(axes, cell, strict=True)]
            title = ", ".join(words)
            if not any(a.labels for a in axes):
                title = f"{name}[{', '.join([*words[:along], ':', *words[along:]])}]"
            yield Series(name, title, observed[cell], draws[(slice(None), *cell)], axis)


def _series_axis(draws: np.ndarray, axes: list[Axis]) -> int:
    """The axis to draw along: of dates, else one on which runs are smooth, else the longest."""
    shape = draws.shape[1:]
    for k, axis in enumerate(axes):
        if axis.coordinate is not None and axis.coordinate.dtype.kind in "mM":
            return k
    fitting = [k for k, n in enumerate(shape) if _LEAST_STEPS <= n >= draws[0].size / MAX_PANELS]
    rough = {k: roughness(draws, k + 1) for k in fitting}
    smooth = [k for k in fitting if rough[k] < (1 + _SMOOTH) / 2]
    return min(smooth, key=rough.__getitem__) if smooth else int(np.argmax(shape))


def _by_group(series: Series, axis: Axis) -> Iterator[Series]:
    """A long table's rows, split by the label that names their subject or condition."""
    counts = {name: len(np.unique(values)) for name, values in axis.labels.items()}
    kinds = {name: values.dtype.kind for name, values in axis.labels.items()}
    most = min(MAX_PANELS, len(series.observed) // 2)
    text = [n for n in counts if kinds[n] == "U" and 1 < counts[n] <= most]
    numbers = [n for n in counts if kinds[n] in "biuf" and 1 < counts[n] <= most]
    if any(counts[n] == len(series.observed) and kinds[n] != "U" for n in counts):
        # Along one time line, a number that changes rarely marks phases and not conditions.
        numbers = [n for n in numbers if np.count_nonzero(np.diff(axis.labels[n])) > 2 * counts[n]]
    candidates = text or numbers
    if not candidates:
        yield series._replace(axis=_ordering(axis.name, axis.labels))
        return
    by = candidates[0]
    words = np.array(as_text(axis.labels[by]))
    for word in dict.fromkeys(words.tolist()):
        rows = words == word
        rest = {name: values[rows] for name, values in axis.labels.items() if name != by}
        title = word if text else f"{by} {word}"
        yield Series(
            series.name, title, series.observed[rows], series.draws[:, rows], _ordering("", rest)
        )


def _ordering(name: str, labels: dict[str, np.ndarray]) -> Axis:
    """An axis under the labels that best place its rows: dates, then numbers, then text."""
    distinct = [n for n, values in labels.items() if len(np.unique(values)) == len(values)]
    best = min(distinct, key=lambda n: "MmfiubU".find(labels[n].dtype.kind), default=None)
    return Axis(name, {}) if best is None else Axis(best, {best: labels[best]})
