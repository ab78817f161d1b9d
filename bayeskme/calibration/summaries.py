"""A few learned summaries of long outputs: regressions of the parameters on generic features.

Features are made from the runs and the observation together, and a run's summaries are
leave-one-out predictions, so the observation is summarised just as a run is.
"""

import numpy as np

from bayeskme.calibration.features import describe, standardized

_MAX_SUMMARIES = 31  # before the one for misfit; exceeded only by one for each parameter


def learn_summaries(
    theta: np.ndarray, x: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The runs' summaries and the observation's: up to two for each parameter, and one for misfit.

    The last is large for an output with features that the other summaries do not account for.
    """
    features = describe(np.vstack([x, observed]))
    theta = standardized(theta)
    summaries = np.ones((len(features), 1))
    for j, target in enumerate(np.hstack([theta, standardized(theta**2)]).T):
        is_square = j >= theta.shape[1]
        if is_square and summaries.shape[1] > _MAX_SUMMARIES:
            break
        # A square earns its place only by what the summaries so far do not say about it.
        rest = _unexplained(target, _quadratic(summaries[:-1])) if is_square else target
        prediction = _predict(features, rest) if rest.std() > 0.3 else None
        if prediction is not None and _unexplained(prediction, summaries).std() > 1e-6:
            summaries = np.column_stack([summaries, prediction / prediction.std()])
    summaries = np.column_stack([summaries[:, 1:], _misfit(features, summaries)])
    return summaries[:-1], summaries[-1]


def _quadratic(columns: np.ndarray) -> np.ndarray:
    return np.hstack([columns, columns[:, 1:] ** 2])


def _unexplained(targets: np.ndarray, design: np.ndarray) -> np.ndarray:
    return targets - design @ np.linalg.lstsq(design, targets, rcond=None)[0]


def _predict(features: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Leave-one-out predictions, then the last row's; None if no feature helps."""
    centred = features - features[:-1].mean(axis=0)
    chosen = _select(centred[:-1], target)
    if not chosen:
        return None
    design = centred[:, chosen]
    runs = design[:-1]
    inverse = np.linalg.inv(runs.T @ runs + 1e-8 * len(runs) * np.eye(len(chosen)))
    prediction = design @ (inverse @ (runs.T @ target))
    # The intercept is not left out: that alone would make a weak summary a copy of -θ.
    leverage = np.minimum(((runs @ inverse) * runs).sum(axis=1), 0.9)
    prediction[:-1] -= leverage / (1 - leverage) * (target - prediction[:-1])
    return prediction


def _select(features: np.ndarray, target: np.ndarray) -> list[int]:
    """Forward selection, while a feature explains more than the luckiest useless one would."""
    n, width = features.shape
    rest, chosen = target, list[int]()
    basis, norms = np.empty((n, 0)), (features**2).sum(axis=0)
    while width and len(chosen) < n // 5:
        gains = (rest @ features) ** 2 / np.maximum(norms, 1e-8 * n)
        best = int(gains.argmax())
        threshold = 2 * np.log(width) + (0 if chosen else 6)
        if gains[best] <= threshold * (rest @ rest + 1e-12 * n) / (n - len(chosen)):
            break
        direction = features[:, best] - basis @ (basis.T @ features[:, best])
        direction /= np.linalg.norm(direction)
        rest, norms = rest - direction * (direction @ rest), norms - (direction @ features) ** 2
        basis, chosen = np.column_stack([basis, direction]), [*chosen, best]
    return chosen


def _misfit(features: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    """The log size of what the summaries leave of the features. A few large ones dominate."""
    design = _quadratic(np.clip(summaries, -2.5, 2.5))[:, : len(features) // 4 + 1]
    residuals = _unexplained(features, design)
    scale = np.maximum(np.quantile(np.abs(residuals), 0.9, axis=0), 1e-2)
    return np.log1p(((residuals / scale) ** 4).sum(axis=1))
