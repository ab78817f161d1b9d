"""The highest point of a density that may have walls and discrete columns, and has no gradient."""

import numpy as np

from bayeskme.calibration.smc import LogDensity
from bayeskme.interop.distributions import covariance_root

_STARTS, _MOST_STEPS = 3, 100
_FIRST, _LAST = 0.5, 1e-3  # the probes' distance, in the draws' standard deviations
_LINE = 2.0 ** np.arange(-6, 3)  # multiples of the step that is exact for a Gaussian
_GAIN = 1e-6  # nats; less is rounding


def climb(target: LogDensity, draws: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """The best point that a pattern search finds from the best draws, within their range.

    The range keeps it from a spike of no mass, like the neck of a hierarchical prior's funnel.
    """
    starts = draws[np.argsort(-target(draws))[:_STARTS]]
    ends = np.array([_ascend(target, start, draws, discrete) for start in starts])
    return ends[target(ends).argmax()]


def _ascend(
    target: LogDensity, point: np.ndarray, draws: np.ndarray, discrete: np.ndarray
) -> np.ndarray:
    """Each step probes along the draws' axes, and then along the slope that those probes show."""
    axes, jumps = _moves(draws, discrete)
    # Moves of one column at a time can slide along a bound, where slanted ones cross it.
    single = np.diag(draws.std(axis=0))[~discrete]
    box, radius, height = (draws.min(axis=0), draws.max(axis=0)), _FIRST, target(point[None])[0]
    for _ in range(_MOST_STEPS):
        moves = np.vstack([radius * axes, radius * single, jumps])
        probes = (point + np.vstack([moves, -moves])).clip(*box)
        heights = target(probes)
        ahead, behind = heights.reshape(2, -1)[:, : len(axes)]
        with np.errstate(invalid="ignore"):
            slopes = np.nan_to_num((ahead - behind) / (2 * radius), posinf=0, neginf=0)
        line = (point + np.outer(_LINE, slopes @ axes)).clip(*box)
        probes, heights = np.vstack([probes, line]), np.append(heights, target(line))
        if heights.max() > height + _GAIN:
            point, height = probes[heights.argmax()], heights.max()
        elif (radius := radius / 4) < _LAST:
            break
    return point


def _moves(draws: np.ndarray, discrete: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Axes of the continuous columns given the others; and steps of 1 in each discrete column.

    A step comes both alone and with the change in the continuous columns that usually goes with it.
    """
    centred, unit = draws - draws.mean(axis=0), np.eye(len(discrete))
    slopes = np.linalg.lstsq(centred[:, discrete], centred * ~discrete)[0]
    rest = (centred - centred[:, discrete] @ slopes)[:, ~discrete]
    root = covariance_root(rest.T @ rest / len(rest)) if rest.size else np.empty((0, 0))
    return root.T @ unit[~discrete], np.vstack([unit[discrete], unit[discrete] + slopes])
