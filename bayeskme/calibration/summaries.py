"""A few learned summaries of long outputs: regressions of the parameters on generic features.

Features are made from the runs and the observation together, and a run's summaries are
leave-one-out predictions, so the observation is summarised just as a run is.
"""

import numpy as np

from bayeskme.calibration.features import describe, standardized

MAX_OUTPUTS = 32  # longer outputs are replaced by learned summaries
_MAX_SUMMARIES = 31  # before the one for misfit; exceeded only by one for each parameter


def learn_summaries(
    theta: np.ndarray, x: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The runs' summaries and the observation's: up to two for each parameter, and one for misfit.

    The last is large for an output with features that the other summaries do not account for.
    """
    components, features = describe(np.vstack([x, observed]))
    theta, summaries = standardized(theta), _Summaries(len(features))
    room = min(2 * theta.shape[1], _MAX_SUMMARIES)
    for target in theta.T:
        summaries.offer(*_predict(features, target))
    # A square earns its place only by what the summaries so far do not say about it.
    for square in standardized(theta**2).T:
        rest = _unexplained(square, _quadratic(summaries.values[:-1]))
        if summaries.size < room and rest.std() > 0.3:
            summaries.offer(*_predict(features, rest))
    # Where the output bends with the parameters, a linear prediction of them is not sufficient.
    trend = _quadratic(np.column_stack([np.ones(len(theta)), theta]))
    for component in components.T[_unexplained(components[:-1], trend).var(axis=0) < 0.5]:
        if summaries.size < room:
            summaries.offer(component, np.zeros_like(component))
    values = np.column_stack([summaries.values[:, 1:], _misfit(features, summaries.values)])
    return values[:-1], values[-1]


class _Summaries:
    """A constant, then summaries that are each far from a combination of the others.

    Two predictions from the same features would differ only by their leave-one-out corrections,
    which the observation lacks, and which give away a run's parameters.
    """

    def __init__(self, rows: int) -> None:
        self._fitted, self._corrections = np.ones((rows, 1)), np.zeros((rows, 1))

    @property
    def size(self) -> int:
        return self._fitted.shape[1] - 1

    @property
    def values(self) -> np.ndarray:
        return self._fitted + self._corrections

    def offer(self, fitted: np.ndarray, correction: np.ndarray) -> None:
        overlap = np.linalg.lstsq(self._fitted, fitted, rcond=None)[0]
        new, artefact = fitted - self._fitted @ overlap, correction - self._corrections @ overlap
        if new.std() > 4 * artefact.std() + 1e-3 * fitted.std():
            self._fitted = np.column_stack([self._fitted, fitted / fitted.std()])
            self._corrections = np.column_stack([self._corrections, correction / fitted.std()])


def _quadratic(columns: np.ndarray) -> np.ndarray:
    return np.hstack([columns, columns[:, 1:] ** 2])


def _unexplained(targets: np.ndarray, design: np.ndarray) -> np.ndarray:
    return targets - design @ np.linalg.lstsq(design, targets, rcond=None)[0]


def _predict(features: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every row's prediction, and the correction that leaves a run out of its own."""
    centred = features - features[:-1].mean(axis=0)
    design = centred[:, _select(centred[:-1], target)]
    runs = design[:-1]
    inverse = np.linalg.inv(runs.T @ runs + 1e-8 * len(runs) * np.eye(runs.shape[1]))
    fitted = design @ (inverse @ (runs.T @ target))
    # The intercept is not left out: that alone would make a weak summary a copy of -θ.
    leverage = np.minimum(((runs @ inverse) * runs).sum(axis=1), 0.9)
    return fitted, np.append(leverage / (1 - leverage) * (fitted[:-1] - target), 0)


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
    """The size of what the summaries leave of the features. A few large ones dominate."""
    design = _quadratic(np.clip(summaries, -2.5, 2.5))[:, : len(features) // 4 + 1]
    residuals = _unexplained(features, design)
    scale = np.maximum(np.quantile(np.abs(residuals), 0.98, axis=0), 1e-2)
    return ((residuals / scale) ** 4).sum(axis=1) ** 0.25
