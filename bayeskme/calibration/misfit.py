"""Which outputs are at fault? Plain statistics of the observation, against runs near it."""

import numpy as np

from bayeskme.calibration.features import autoregression
from bayeskme.calibration.layout import Layout
from bayeskme.numerics.robust import z_scores

_LEAST_STEPS, _LAGS, _STEPS_PER_LAG = 8, 6, 10
_NAMED, _USUAL = 3, 0.9


def outputs_at_fault(
    outputs: np.ndarray, observed: np.ndarray, layout: Layout
) -> tuple[float, list[str]]:
    """The conformal p-value of the observation's oddest statistic, and words for the oddest few."""
    rows = np.vstack([outputs, observed]).clip(-1e100, 1e100)
    names, columns = layout.labels, [rows]
    for table in layout.tables:
        if len(table.positions) >= _LEAST_STEPS:
            for channel, values in zip(
                table.channels, table.read(rows).transpose(2, 0, 1), strict=True
            ):
                statistics = _statistics(values)
                names += [f"the {name} {channel}" for name in statistics]
                columns += statistics.values()
    scores = z_scores(np.column_stack(columns)).values
    # Against the others alone, so that one far value cannot hide by widening the spread.
    oddness = np.abs(scores) / np.sqrt(np.maximum(1 - scores**2 / len(outputs), 1e-12))
    # Single values are many and can have long tails, so they get a yardstick of their own.
    parts = [part for part in np.split(oddness, [rows.shape[1]], axis=1) if part.size]
    relative = np.hstack([part / (np.quantile(part.max(axis=1), _USUAL) + 1e-12) for part in parts])
    oddest, excess = relative.max(axis=1), relative[-1]
    worst = [j for j in np.argsort(-excess)[:_NAMED] if excess[j] >= min(1, excess.max())]
    words = [f"{names[j]} is too {'high' if scores[-1, j] > 0 else 'low'}" for j in worst]
    return float(np.mean(oddest >= oddest[-1])), words


def _statistics(values: np.ndarray) -> dict[str, np.ndarray]:
    shape = z_scores(values.T)
    statistics = {"mean of": shape.centre, "spread of": shape.scale}
    squares = shape.values**2
    statistics["skewness of"] = (squares * shape.values).mean(axis=0)
    statistics["kurtosis of"] = np.log((squares**2).mean(axis=0) + 1e-9)
    slopes = autoregression(values[..., None], min(_LAGS, values.shape[1] // _STEPS_PER_LAG))[0]
    lags = enumerate(slopes[..., 0].T, 1)
    return statistics | {f"dependence at lag {lag} in": slope for lag, slope in lags}
