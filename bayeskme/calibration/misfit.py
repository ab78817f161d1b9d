"""Which outputs are at fault? Plain statistics of the observation, against runs near it."""

import numpy as np

from bayeskme.calibration.data.features import autoregression
from bayeskme.calibration.data.layout import Layout
from bayeskme.numerics.robust import z_scores

_LEAST_STEPS, _LAGS, _STEPS_PER_LAG = 8, 6, 10
_NAMED, _USUAL = 3, 0.9


def outputs_at_fault(
    outputs: np.ndarray, observed: np.ndarray, layout: Layout
) -> tuple[float, list[str]]:
    """The conformal p-value of the observation's oddest statistic, and words for the oddest few."""
    rows = np.vstack([outputs, observed]).clip(-1e100, 1e100)
    levels, patterns = dict(zip(layout.labels, rows.T, strict=True)), dict[str, np.ndarray]()
    for table in layout.tables:
        if len(table.positions) >= _LEAST_STEPS:
            channels = table.read(rows).transpose(2, 0, 1)
            for name, values in zip(table.channels, channels, strict=True):
                levels[f"the mean of {name}"] = values.mean(axis=1)
                levels[f"the spread of {name}"] = values.std(axis=1)
                patterns |= {f"the {word} {name}": v for word, v in _patterns(values).items()}
    names, columns = [*levels, *patterns], [*levels.values(), *patterns.values()]
    scores = z_scores(np.column_stack(columns)).values
    # Against the others alone, so that one far value cannot hide by widening the spread.
    oddness = np.abs(scores) / np.sqrt(np.maximum(1 - scores**2 / len(outputs), 1e-12))
    # Levels can have long tails, which would hide any pattern, so the two are ranked apart.
    parts = [part for part in np.split(oddness, [len(levels)], axis=1) if part.size]
    oddest = [part.max(axis=1) for part in parts]
    p_value = len(parts) * min(np.mean(top >= top[-1]) for top in oddest)
    yardsticks = [np.quantile(top, _USUAL) + 1e-12 for top in oddest]
    excess = np.hstack([part[-1] / usual for part, usual in zip(parts, yardsticks, strict=True)])
    worst = [j for j in np.argsort(-excess)[:_NAMED] if excess[j] >= min(1, excess.max())]
    words = [f"{names[j]} is too {'high' if scores[-1, j] > 0 else 'low'}" for j in worst]
    return min(float(p_value), 1.0), words


def _patterns(values: np.ndarray) -> dict[str, np.ndarray]:
    """What does not depend on a channel's level and spread."""
    z = z_scores(values.T).values
    squares = z * z
    statistics = {"skewness of": (squares * z).mean(axis=0)}
    statistics["kurtosis of"] = np.log((squares * squares).mean(axis=0) + 1e-9)
    slopes = autoregression(values[..., None], min(_LAGS, values.shape[1] // _STEPS_PER_LAG))[0]
    lags = enumerate(slopes[..., 0].T, 1)
    return statistics | {f"dependence at lag {lag} in": slope for lag, slope in lags}
