"""Pictures of a calibration: pairs, prior against posterior, and the predictive ribbon."""

import math
from typing import Any

import numpy as np

from bayeskme.calibration.runs import read_outputs
from bayeskme.calibration.tables import scalars
from bayeskme.interop.plots import plain
from bayeskme.numerics.randomness import generator

_DRAWS = 2000
_MAX_PAIRED = 6
_MAX_PANELS = 16
_MAX_SERIES = 6
_MAX_TICKS = 40
_GREY = "0.75"


def plot_marginals(fit: Any, ax: Any = None) -> Any:
    """Each parameter's prior and posterior, one to a panel. Returns the axes.

    Given one axes, or very many parameters, it draws intervals on a common scale instead.
    """
    before, after = _prior_and_posterior(fit)
    if _must_share(ax, len(after)):
        return _intervals(_panels(ax, 1, (6, 5))[0], before, after)
    panels = _panels(ax, len(after))
    for panel, name in zip(panels, after, strict=True):
        edges = _edges(after[name], before[name])
        _histogram(panel, before[name], edges, color=_GREY, label="prior")
        _histogram(panel, after[name], edges, color="C0", alpha=0.7, label="posterior")
        panel.set(xlabel=plain(name), yticks=[])
    panels[0].legend(fontsize="small")
    return _single_or_all(panels)


def plot_pairs(fit: Any, ax: Any = None) -> Any:
    """A triangle of scatter plots, with marginals on the diagonal. Returns the axes.

    Of many parameters it shows those that the data narrowed most: 6, or as many as the given square
    grid has rows, or 2 on a single axes.
    """
    before, after = _prior_and_posterior(fit)
    single = ax is not None and np.size(ax) == 1
    room = _MAX_PAIRED if ax is None else max(2, math.isqrt(np.size(ax)))
    narrowest = sorted(after, key=lambda name: after[name].std() / (before[name].std() or 1))
    names = [name for name in after if name in narrowest[:room]]
    if len(names) == 1:
        return plot_marginals(fit, ax)
    if single:
        return _scatter(np.ravel(ax)[0], after, *names)
    size = len(names)
    if ax is None:
        ax = _figure(1 + 1.6 * size, 0.8 + 1.5 * size).subplots(size, size)
    grid = np.ravel(ax)[: math.isqrt(np.size(ax)) ** 2].reshape(math.isqrt(np.size(ax)), -1)
    for (i, j), panel in np.ndenumerate(grid):
        if j > i or i >= size:
            panel.set_axis_off()
            continue
        if i == j:
            _histogram(panel, after[names[j]], _edges(after[names[j]]), color="C0", alpha=0.7)
            panel.set(xlabel=plain(names[j]), yticks=[])
        else:
            _scatter(panel, after, names[j], names[i])
        panel.locator_params(nbins=3)
        panel.tick_params(labelbottom=i == size - 1, labelleft=j == 0, labelsize="small")
        panel.xaxis.label.set_visible(i == size - 1)
        panel.yaxis.label.set_visible(j == 0)
    if size < len(after):
        note = f"the {size} of {len(after)} parameters\nthat narrowed most"
        grid[0, -1].text(1, 1, note, ha="right", va="top", transform=grid[0, -1].transAxes)
    return grid


def plot_predictive(fit: Any, ax: Any = None, *, predictive: Any = None) -> Any:
    """The observation on the predictive's 50% and 90% ribbons, one output to a panel.

    The draws are `fit.nearby_outputs`, which cost no runs, unless `predictive` gives the result of
    `fit.posterior_predictive`. Outputs that must share one axes are standardised. Returns the axes.
    """
    observed, draws = _outputs(fit, predictive)
    if _must_share(ax, len(observed)):
        panels = _panels(ax, 1, (6, 4))
        _all_outputs(panels[0], observed, draws)
    else:
        panels = _panels(ax, len(observed), (6, 4) if len(observed) == 1 else (3.4, 2.6))
        for panel, name in zip(panels, observed, strict=True):
            _one_output(panel, plain(name), observed[name], draws[name])
    source = "runs nearest to posterior draws" if predictive is None else "posterior predictive"
    panels[0].set_title(source, fontsize="small", loc="right")
    panels[0].legend(fontsize="small")
    return _single_or_all(panels)


def _prior_and_posterior(fit: Any) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    prior = fit.study.prior
    before = prior.values(prior.sample(10 * _DRAWS, generator(0)))
    return scalars(before), scalars(fit.sample(_DRAWS, key=0))


def _outputs(fit: Any, predictive: Any) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The observed parts and their draws. Runs of unlike lengths are shown by their summaries."""
    predictive = fit.nearby_outputs(_DRAWS // 4, key=0) if predictive is None else predictive
    observed, draws = fit._observation.tabulate(read_outputs(predictive, "predictive"))
    # A part that every run repeats, such as the day's number, is not worth a panel.
    shown = [name for name in observed if (draws[name] != observed[name]).any()] or observed
    return {name: observed[name] for name in shown}, {name: draws[name] for name in shown}


def _figure(width: float, height: float) -> Any:
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


def _must_share(ax: Any, count: int) -> bool:
    return count > _MAX_PANELS if ax is None else np.size(ax) == 1 < count


def _panels(ax: Any, count: int, size: tuple[float, float] = (3.0, 2.3)) -> np.ndarray:
    """`count` of the given axes, or of a new figure's, in a flat array."""
    if ax is None:
        rows = math.ceil(count / 4)
        columns = math.ceil(count / rows)
        figure = _figure(size[0] * columns, size[1] * rows)
        ax = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    if np.size(ax) < count:
        raise ValueError(f"`ax` has {np.size(ax)} axes for {count} panels. Give 1 or {count}.")
    return np.ravel(ax)[:count]


def _single_or_all(panels: np.ndarray) -> Any:
    return panels[0] if len(panels) == 1 else panels


def _edges(draws: np.ndarray, context: np.ndarray | None = None) -> np.ndarray:
    """Bins over the draws, and over as much of the context as leaves the draws readable."""
    low, high = np.quantile(draws.astype(float), [0.001, 0.999])
    if context is not None:
        first, last = np.quantile(context.astype(float), [0.005, 0.995])
        reach = 1.5 * (high - low) or np.inf
        low, high = min(low, max(first, low - reach)), max(high, min(last, high + reach))
    if draws.dtype.kind != "f":
        step = math.ceil((high - low + 1) / 50)
        return np.arange(math.floor(low) - 0.5, math.ceil(high) + step, step)
    return np.histogram_bin_edges([low, high], 35 if context is None else 60)


def _histogram(
    ax: Any, draws: np.ndarray, edges: np.ndarray, *, color: str, alpha: float = 1, label: str = ""
) -> None:
    shares = np.histogram(draws.astype(float), edges)[0] / len(draws)
    ax.stairs(shares, edges, fill=True, color=color, alpha=alpha, label=label)
    ax.set_xlim(edges[0], edges[-1])
    ax.locator_params(axis="x", nbins=5, integer=draws.dtype.kind != "f")


def _scatter(ax: Any, draws: dict[str, np.ndarray], across: str, up: str) -> Any:
    rng, points = generator(0), []
    for name, axis, set_limits in ((across, "x", ax.set_xlim), (up, "y", ax.set_ylim)):
        discrete = draws[name].dtype.kind != "f"
        points.append(draws[name] + discrete * rng.uniform(-0.3, 0.3, len(draws[name])))
        set_limits(*_edges(draws[name])[[0, -1]])
        ax.locator_params(axis=axis, nbins=5, integer=discrete)
    ax.scatter(*points, s=4, alpha=0.3, linewidths=0, rasterized=True)
    ax.set(xlabel=plain(across), ylabel=plain(up))
    return ax


def _intervals(ax: Any, before: dict[str, np.ndarray], after: dict[str, np.ndarray]) -> Any:
    prior, posterior = (np.column_stack([*side.values()]).astype(float) for side in (before, after))
    centre, scale = _centre_and_scale(prior)
    rows, thickness = np.arange(len(after)), min(6, 90 / len(after))
    for draws, color, label, lw in ((prior, _GREY, "prior", 2), (posterior, "C0", "posterior", 1)):
        low, high = (np.quantile(draws, [0.05, 0.95], axis=0) - centre) / scale
        ax.hlines(rows, low, high, color=color, lw=lw * thickness, label=label)
    ax.plot((np.median(posterior, axis=0) - centre) / scale, rows, "k|", ms=1.5 * thickness)
    step = math.ceil(len(after) / _MAX_TICKS * 1.5)
    ax.set_yticks(rows[::step], [plain(name) for name in after][::step], fontsize="small")
    ax.set(xlabel="90% intervals, in the prior's standard units", ylim=(len(after) - 0.5, -0.5))
    ax.legend(fontsize="small", ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _centre_and_scale(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median, and the standard deviation of a normal with the same 90% interval."""
    low, centre, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=0)
    return centre, np.where(high > low, (high - low) / 3.29, 1.0)


def _one_output(ax: Any, name: str, observed: np.ndarray, draws: np.ndarray) -> None:
    if observed.size == 1:
        _histogram(ax, draws, _edges(draws), color="C0", alpha=0.5, label="predicted")
        ax.axvline(observed.item(), color="k", label="observed")
        ax.set(xlabel=name, yticks=[])
        ax.autoscale(axis="x")
        return
    observed = observed.squeeze()
    draws = draws.reshape(-1, *observed.shape).astype(float)
    if observed.ndim == 2 and min(observed.shape) <= _MAX_SERIES:
        short = int(observed.shape[1] <= observed.shape[0])
        for k in range(observed.shape[short]):
            _ribbon(ax, observed.take(k, short), draws.take(k, short + 1), f"C{k}", f"C{k}", k == 0)
    else:
        _ribbon(ax, observed.ravel(), draws.reshape(len(draws), -1), "C0", "k", True)
    ax.set(xlabel="position", ylabel=name)


def _ribbon(
    ax: Any, observed: np.ndarray, draws: np.ndarray, fill: str, dots: str, labelled: bool
) -> None:
    at, hide = np.arange(len(observed)), "" if labelled else "_"
    for tail, alpha, label in ((0.05, 0.2, "90%"), (0.25, 0.4, "50%")):
        low, high = np.nanquantile(draws, [tail, 1 - tail], axis=0)
        ax.fill_between(at, low, high, color=fill, alpha=alpha, lw=0, label=hide + label)
    ax.plot(at, observed, "o", color=dots, ms=4 if len(at) < 60 else 1.5, label=hide + "observed")
    ax.locator_params(axis="x", integer=True)


def _all_outputs(ax: Any, observed: dict[str, np.ndarray], draws: dict[str, np.ndarray]) -> None:
    flat = np.hstack([part.reshape(len(part), -1) for part in draws.values()]).astype(float)
    centre, scale = _centre_and_scale(flat)
    values = np.concatenate([part.ravel() for part in observed.values()])
    _ribbon(ax, (values - centre) / scale, (flat - centre) / scale, "C0", "k", True)
    starts = np.cumsum([0, *(part.size for part in observed.values())])[:-1]
    step = math.ceil(len(starts) / _MAX_TICKS)
    ax.set_xticks(starts[::step], [plain(name) for name in observed][::step], rotation=90)
    ax.set_ylabel("in the predictive's standard units")
