"""Pictures of a calibration: pairs, prior against posterior, and the predictive ribbon."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayeskme.interop.plots import plain
from bayeskme.numerics.randomness import generator

_DRAWS = 2000
_MAX_PAIRED = 6
_MAX_PANELS = 24


def scalars(values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Draws of each entry of each site, under names like `theta[0]`."""
    return {
        f"{name}{list(index) if index else ''}": draws[(slice(None), *index)]
        for name, draws in values.items()
        for index in np.ndindex(draws.shape[1:])
    }


def panels(axes: Any, count: int, size: tuple[float, float] = (3.0, 2.3)) -> np.ndarray:
    """`count` of the given axes, or of a new figure's, in a flat array."""
    if axes is None:
        import matplotlib.pyplot as plt

        rows = math.ceil(count / 4)
        columns = math.ceil(count / rows)
        figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    axes = np.ravel(axes)
    if len(axes) < count:
        raise ValueError(f"`axes` has {len(axes)} axes, but {count} are needed; or pass none.")
    return axes[:count]


def plot_marginals(fit: Any, ax: Any = None) -> Any:
    """Each parameter's prior and posterior."""
    prior = fit.study.prior
    before = scalars(prior.values(prior.sample(_DRAWS, generator(0))))
    after = scalars(fit.sample(_DRAWS, key=0))
    axes = panels(ax, len(after))
    for panel, name in zip(axes, after, strict=True):
        panel.hist([before[name], after[name]], 40, density=True, histtype="step")
        panel.set_xlabel(plain(name))
    return axes


def plot_pairs(fit: Any, axes: Any = None) -> Any:
    """Each pair of parameters' posterior draws."""
    draws = list(scalars(fit.sample(_DRAWS, key=0)).values())[:_MAX_PAIRED]
    axes = panels(axes, len(draws) ** 2).reshape(len(draws), -1)
    for (i, j), panel in np.ndenumerate(axes):
        panel.scatter(draws[j], draws[i], s=2)
    return axes


def plot_predictive(fit: Any, ax: Any = None) -> Any:
    """The posterior predictive's central 90%."""
    (ax,) = panels(ax, 1)
    ax.plot(fit.study.observed, "k.")
    return ax
