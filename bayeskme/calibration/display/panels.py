"""Grids of axes, and the histograms that a calibration's pictures share."""

import math
from typing import Any

import numpy as np

MAX_PANELS = 24
_MAX_WHOLE_BINS = 50


def figure(width: float, height: float) -> Any:
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


def must_share(ax: Any, count: int, most: int = MAX_PANELS) -> bool:
    """Whether `count` things have to go on one axes: only one is given, or they are too many."""
    return count > most if ax is None else np.size(ax) == 1 < count


def panels(ax: Any, count: int, size: tuple[float, float] = (3.0, 2.3)) -> np.ndarray:
    """`count` of the given axes, or of a new figure's, in a flat array."""
    if ax is None:
        rows = math.ceil(count / 4)
        columns = math.ceil(count / rows)
        page = figure(size[0] * columns, size[1] * rows + 0.4 * (count > 1))  # and a legend
        ax = [page.add_subplot(rows, columns, k + 1) for k in range(count)]
    if np.size(ax) < count:
        raise ValueError(f"`ax` has {np.size(ax)} axes for {count} panels. Give 1 or {count}.")
    return np.ravel(ax)[:count]


def single_or_all(axes: np.ndarray) -> Any:
    return axes[0] if len(axes) == 1 else axes


def bin_edges(draws: np.ndarray, context: np.ndarray | None = None) -> np.ndarray:
    """Bins over the draws, and over as much of the context as leaves the draws readable."""
    low, high = np.quantile(draws.astype(float), [0.001, 0.999])
    if context is not None:
        first, last = np.quantile(context.astype(float), [0.005, 0.995])
        reach = 1.5 * (high - low) or np.inf
        low, high = min(low, max(first, low - reach)), max(high, min(last, high + reach))
    if draws.dtype.kind != "f":
        step = math.ceil((high - low + 1) / _MAX_WHOLE_BINS)
        return np.arange(math.floor(low) - 0.5, math.ceil(high) + step, step)
    return np.histogram_bin_edges([low, high], 35 if context is None else 60)


def histogram(
    ax: Any, draws: np.ndarray, edges: np.ndarray, *, color: str, alpha: float = 1, label: str = ""
) -> None:
    shares = np.histogram(draws.astype(float), edges)[0] / len(draws)
    ax.stairs(shares, edges, fill=True, color=color, alpha=alpha, label=label)
    ax.set_xlim(edges[0], edges[-1])
    ax.locator_params(axis="x", nbins=5, integer=draws.dtype.kind != "f")


def centre_and_scale(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median, and the standard deviation of a normal with the same 90% interval."""
    low, centre, high = quantiles(draws, [0.05, 0.5, 0.95])
    return centre, np.where(high > low, (high - low) / 3.29, 1.0)


def quantiles(draws: np.ndarray, levels: list[float]) -> np.ndarray:
    """Of each column's finite draws; NaN for a column that has none."""
    finite = np.isfinite(draws)
    if finite.all():
        return np.quantile(draws, levels, axis=0)
    some = finite.any(axis=0)
    found = np.nanquantile(np.where(finite, draws, np.where(some, np.nan, 0.0)), levels, axis=0)
    return np.where(some, found, np.nan)
