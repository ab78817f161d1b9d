"""The groups as users know them, in tables and on a plot's axes."""

import datetime
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayeskme.interop.plots import axes, plain
from bayeskme.numerics.partition import ranks_within
from bayeskme.numerics.schema import column_names
from bayeskme.posteriors.pooled.grouping import Grouping

NAMED, _SAMPLED = 60, 25  # the most groups that an axis names in full; of more, it names so many
COLOURS = 10  # in matplotlib's cycle
_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_LONGEST = 28  # characters of a name in a plot
_ROW_HEIGHT, _TEXT_HEIGHT = 0.18, 0.13  # inches for a name: in a new figure, and at the least


@dataclass(frozen=True)
class Display:
    """`times` holds, by position, each group's value of the inputs that are dates or durations."""

    grouping: Grouping
    times: Mapping[int, Any]

    @cached_property
    def labels(self) -> list[str]:
        return [label_of(name) for name in self.grouping.names]

    @property
    def title(self) -> str:
        """What a group is called."""
        return self.grouping.levels[-1].title

    def short(self, group: int) -> str:
        """A group's name for a plot."""
        return shortened(self.labels[group])

    def frame(self, columns: Mapping[str, Any]) -> Any:
        """A pandas frame by group: its rows and inputs, then these columns."""
        import pandas as pd

        titles, names = [level.title for level in self.grouping.levels], self.grouping.names
        nested = len(titles) > 1
        index = (pd.MultiIndex.from_tuples(names) if nested else pd.Index(names)).set_names(titles)
        own = {"rows": self.grouping.counts, **columns}
        taken = {*own, *titles}
        inputs = {f"input {k}" if k in own else k: v for k, v in self.inputs.items()}
        return pd.DataFrame({k: v for k, v in inputs.items() if k not in taken} | own, index)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Each input's value in each group."""
        if self.grouping.inputs is None:
            return {}
        rows, schema = self.grouping.inputs.rows, self.grouping.inputs.schema
        labels = schema.labels if schema.named or schema.width > 1 else [schema.names[0] or "input"]
        decoded = zip(labels, schema.decode(rows).values(), strict=True)
        return {str(label): self.times.get(j, values) for j, (label, values) in enumerate(decoded)}

    @cached_property
    def positions(self) -> list[tuple[str, np.ndarray]]:
        """The label and the plotted values of each input that has an order and varies."""
        if self.grouping.inputs is None:
            return []
        rows, schema = self.grouping.inputs.rows, self.grouping.inputs.schema
        found = []
        for j, label in enumerate(self.inputs):
            values = rows[:, j]
            if schema.categorical[j] or not np.ptp(values):
                continue
            if j in self.times and hasattr(self.times[j][0], "year"):
                values = (values * 1e6).astype("datetime64[us]")
            elif j in self.times:
                unit = next((u for u in _SECONDS if np.ptp(values) > 2 * _SECONDS[u]), "seconds")
                label, values = f"{label} ({unit})", values / _SECONDS[unit]
            found.append((plain(label), values))
        return found

    @cached_property
    def series(self) -> dict[str, np.ndarray]:
        """The groups that differ only along the one ordered input, in its order, by their name."""
        placed, along = self.grouping.inputs, self.positions[0][1]
        keys = [
            [label_of(level.names[member]) for member in level.of_group]
            for level in self.grouping.levels[-2:-1]
            if len(np.unique(np.c_[level.of_group, along.astype(float)], axis=0))
            > len(level.names)  # parents that do not move along it make no curves
        ]
        if placed is not None:
            kinds = zip(self.inputs.values(), placed.schema.categorical, strict=True)
            keys += [values for values, categorical in kinds if categorical]
        members: dict[str, list[int]] = {}
        for group in np.argsort(along, kind="stable"):
            members.setdefault(", ".join(str(key[group]) for key in keys), []).append(group)
        return {name: np.array(groups) for name, groups in sorted(members.items())}

    def mark_input(self, ax: Any) -> None:
        """Label the horizontal axis with the first ordered input."""
        from matplotlib.dates import ConciseDateFormatter

        label, values = self.positions[0]
        ax.set_xlabel(label)
        if values.dtype.kind == "M":
            ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))

    def plot(self, ax: Any, label: str, estimate: Any, bounds: Any, own: Any = None) -> Any:
        """One number for each group: curves over one input, a map over two, else a caterpillar."""
        if len(self.positions) == 1:
            return self._curves(axes(ax), label, estimate, bounds, own)
        if len(self.positions) == 2:
            ax, (first, second) = axes(ax), self.positions
            dots = ax.scatter(first[1], second[1], c=estimate, edgecolors="0.3", linewidths=0.3)
            ax.figure.colorbar(dots, ax=ax, label=label)
            ax.set_ylabel(second[0])
            self.mark_input(ax)
            return ax
        return self._caterpillar(tall_axes(ax, len(estimate)), label, estimate, bounds, own)

    def _curves(self, ax: Any, label: str, estimate: Any, bounds: Any, own: Any) -> Any:
        along, several, entries = self.positions[0][1], len(self.series) > 1, {}
        # Groups that share an input make no curve, so they stand side by side.
        tied = any(len(np.unique(along[groups])) < len(groups) for groups in self.series.values())
        along = _side_by_side(along) if tied else along
        for at, (name, groups) in enumerate(self.series.items()):
            colour = f"C{at}" if len(self.series) <= COLOURS else "C0"
            style = {"color": colour, "ms": 3, "zorder": 3}
            line = ax.plot(along[groups], estimate[groups], "o" if tied else "-", **style)[0]
            ends, shade = (end[groups] for end in bounds), 0.25 / len(self.series) ** 0.5
            if tied:
                band = ax.vlines(along[groups], *ends, color=colour, alpha=0.5)
            else:
                band = ax.fill_between(along[groups], *ends, color=colour, alpha=shade, lw=0)
            entries[shortened(name) if several else "pooled, 95% interval"] = band, line
            if own is not None:
                tint = colour if several else "0.4"
                dots = ax.plot(along[groups], own[groups], "x", color=tint, ms=3, mew=0.6)[0]
        if len(entries) > COLOURS:
            entries = {"pooled, 95% interval": (band, line)}
        legend(ax, entries | ({} if own is None else {"own rows alone": dots}))
        ax.set_ylabel(label)
        self.mark_input(ax)
        return ax

    def _caterpillar(self, ax: Any, label: str, estimate: Any, bounds: Any, own: Any) -> Any:
        order, places = np.argsort(estimate), np.arange(len(estimate))
        few = len(order) <= NAMED
        ends = (end[order] for end in bounds)
        bars = ax.hlines(places, *ends, color="C0", lw=1.5 if few else 1, alpha=1 if few else 0.4)
        line = ax.plot(estimate[order], places, "o", color="C0", ms=4 if few else 1.5, zorder=3)[0]
        entries = {"pooled, 95% interval": (bars, line)}
        if own is not None:
            style = {"color": "C1", "ms": 4 if few else 2, "mew": 1 if few else 0.6}
            entries["own rows alone"] = ax.plot(own[order], places, "x", **style)[0]
        # Axes that the user made may have room for fewer names.
        room = int(ax.bbox.height / ax.figure.dpi / _TEXT_HEIGHT)
        named = len(order) if len(order) <= room else min(max(room, 2), _SAMPLED)
        shown = np.linspace(0, len(order) - 1, named).round().astype(int)
        ax.set_yticks(shown, [self.short(group) for group in order[shown]], fontsize="small")
        some = "" if len(shown) == len(order) else f" ({len(shown)} of {len(order):,} are named)"
        ax.set(xlabel=label, ylabel=plain(self.title) + some)
        ax.margins(y=0.7 / len(shown))
        legend(ax, entries)
        return ax


def _side_by_side(values: np.ndarray) -> np.ndarray:
    """Equal values, spread over half of the usual step between distinct ones."""
    distinct, cells, counts = np.unique(values, return_inverse=True, return_counts=True)
    step = np.sort(np.diff(distinct))[(len(distinct) - 1) // 2]
    return values + step * ((ranks_within(cells) + 0.5) / counts[cells] - 0.5) / 2


def tall_axes(ax: Any, names: int) -> Any:
    """The given axes, or those of a new figure with room for so many names down its side."""
    if ax is None:
        ax = axes(None)
        ax.figure.set_figheight(max(3, 1.2 + _ROW_HEIGHT * (names if names <= NAMED else _SAMPLED)))
    return ax


def legend(ax: Any, entries: Mapping[str, Any]) -> None:
    """Above the plot, where it hides nothing. matplotlib would drop a name that starts with _."""
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": min(len(entries), 4)}
    box = ax.legend([*entries.values()], ["-"] * len(entries), **place, frameon=False, fontsize=8)
    for text, name in zip(box.get_texts(), entries, strict=True):
        text.set_text(name)


def label_of(name: Hashable) -> str:
    """A group's name as text: a path for a nested one, and a date without its midnight."""
    if isinstance(name, tuple):
        return " / ".join(map(label_of, name))
    return str(name).removesuffix(" 00:00:00") if isinstance(name, datetime.date) else str(name)


def shortened(label: str) -> str:
    """Safe for a plot, and with its middle left out if it is long."""
    half = _LONGEST // 2
    return plain(label if len(label) <= _LONGEST else f"{label[: half - 1]}…{label[-half:]}")


def read_times(x: Any, inputs: Any, grouping: Grouping) -> dict[int, Any]:
    """Each group's dates and durations as they were given; the fit knows only their seconds."""
    import pandas as pd

    if grouping.inputs is None or not grouping.inputs.schema.times:
        return {}
    schema, first = grouping.inputs.schema, np.unique(grouping.of_row, return_index=True)[1]
    source = x if column_names(inputs) else inputs
    if schema.named:
        columns = {j: source[schema.names[j]] for j in schema.times}
    else:
        columns = {j: np.asarray(source).reshape(-1, schema.width)[:, j] for j in schema.times}
    return {j: pd.Series(np.ravel(column)[first]).array for j, column in columns.items()}
