"""Runs as examples for the step model: each value, and a fixed-size account of those before it."""

import numpy as np
import scipy

from bayeskme.calibration.data.layout import Table
from bayeskme.calibration.surrogate.network import Steps
from bayeskme.numerics.robust import squash

_LAGS = 6
_NEIGHBOURS = 3  # other channels that a value sees; with more channels, all share one network
_LEVEL_MEMORIES, _ENERGY_MEMORIES = (0.8, 0.95), (0.0, 0.5, 0.8)  # of running averages
_LEAST_ENERGY = 0.02  # of the observed variance, under the logarithm
_LEAST_VARIANCE = 0.02  # of a direction among the contexts; few steps leave more doubt
_REACH = 4.0  # observed standard deviations, beyond which values are drawn in
_POINT, _OPEN = 1e-4, 30.0  # the widths that stand for a continuous value, and for "or beyond"


class Encoder:
    """Puts every channel on the observation's scale, so that one network lasts through all rounds.

    What kind of values a channel has is read from the first `outputs`, with the observation.
    """

    def __init__(self, table: Table, outputs: np.ndarray, observed: np.ndarray) -> None:
        self.table, own = table, table.read(observed)
        values = table.read(np.vstack([outputs, observed])).reshape(-1, own.shape[1])
        self.whole = (values == values.round()).all(axis=0)
        self.lowest, self.highest = values.min(axis=0), values.max(axis=0)
        # A bound that a hundredth of the values sit on is an atom: none can lie beyond it.
        self.closed = [(values == end).mean(axis=0) > 0.01 for end in (self.lowest, self.highest)]
        least = np.where(values > 0, values, np.inf).min(axis=0, initial=1e300)
        self.offset = np.where(self.whole, 1.0, np.where(self.lowest == 0, least, 0))
        self.logged = self.lowest >= 0
        self.logged &= _log_fit(own, self._warp(own)) >= _log_fit(own, None)
        warped, spread = self._warp(own), self._warp(values).std(axis=0)
        self.centre, self.scale = warped.mean(axis=0), warped.std(axis=0)
        self.scale = np.where(np.ptp(warped, axis=0) > 0, self.scale, spread + (spread == 0))
        self.mean, self.size = own.mean(axis=0), np.abs(own - own.mean(axis=0)).sum(axis=0)
        self.size = np.where(self.size > 0, self.size, len(own) * values.std(axis=0) + 1e-300)
        self.groups = own.shape[1] if own.shape[1] <= 1 + _NEIGHBOURS else 1
        # A network learns slowly from collinear lags, so contexts are whitened as the observed are.
        context = self._steps(observed[None]).context[0]
        self.offsets = context.mean(axis=1, keepdims=True)
        spread = (centred := context - self.offsets).swapaxes(1, 2) @ centred / context.shape[1]
        doubt = _LEAST_VARIANCE + context.shape[2] / context.shape[1] / 4
        values, axes = np.linalg.eigh(spread + doubt * np.eye(context.shape[2]))
        self.whitener = np.float32(axes / np.sqrt(values[:, None]) @ axes.swapaxes(1, 2))

    def __call__(self, outputs: np.ndarray) -> Steps:
        """Arrays of shape `(runs, groups, steps, ...)`."""
        steps = self._steps(outputs)
        return steps._replace(context=(steps.context - self.offsets) @ self.whitener)

    def _steps(self, outputs: np.ndarray) -> Steps:
        values = self.table.read(outputs)
        z = self._standardize(values)
        half = np.where(self.whole, 0.5, 0)
        low, high = (self._standardize(values + side * half) for side in (-1, 1))
        low = np.where(self.closed[0] & (values <= self.lowest), high - _OPEN, low)
        high = np.where(self.closed[1] & (values >= self.highest), low + _OPEN, high)
        widths = np.maximum(high - low, _POINT) * self.table.seen
        step, channel = (np.broadcast_to(i, z.shape) for i in np.indices(z.shape[1:], np.int32))
        arrays = self._contexts(values, z), step, channel, (low + high) / 2, widths
        shape = len(z), -1, self.groups
        return Steps(*(a.reshape(*shape, *a.shape[3:]).swapaxes(1, 2) for a in arrays))

    def _warp(self, values: np.ndarray) -> np.ndarray:
        if not self.logged.any():
            return values
        return np.where(self.logged, np.log(np.maximum(values + self.offset, 1e-300)), values)

    def _standardize(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scaled = np.clip((self._warp(values) - self.centre) / self.scale, -1e30, 1e30)
        return squash(scaled.astype(np.float32), _REACH)

    def _contexts(self, values: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Lags, running levels, energies and totals: the channel's own, and its neighbours'."""
        channels, steps = z.shape[2], np.arange(z.shape[1])[:, None]
        levels = [_running(z, memory) for memory in _LEVEL_MEMORIES]
        totals = np.clip((values - self.mean).cumsum(axis=1) / self.size, -1e30, 1e30)
        totals = squash(4 * totals.astype(np.float32), 1.0)
        energies = [np.log(_running(z**2, m) + _LEAST_ENERGY) / 2 for m in _ENERGY_MEMORIES]
        parts = [_earlier(z, lag * channels) for lag in range(1, _LAGS + 1)]
        parts += [_earlier(a, channels) for a in (*levels, *energies, totals)]
        for back in range(1, min(channels, 1 + _NEIGHBOURS)):
            parts += [_earlier(a, back) for a in (z, _earlier(z, channels), levels[0], totals)]
        if channels > 2:
            parts.append((z.cumsum(axis=2) - z) / np.maximum(np.arange(channels), 1) ** 0.5)
        # The first steps have no past to speak of, and a step after a gap has a stale one.
        parts += [np.exp(-steps / 1.0), np.exp(-steps / _LAGS), 2 * steps / len(steps) - 1]
        if not self.table.seen.all():
            parts.append(_earlier(~self.table.seen[None], channels))
        return np.stack(np.broadcast_arrays(*parts), axis=-1, dtype=np.float32)


def _earlier(values: np.ndarray, places: int) -> np.ndarray:
    """The value so many places before, reading each run's table row by row; 0 before the first."""
    flat = values.reshape(len(values), -1)
    return np.pad(flat, ((0, 0), (places, 0)))[:, : flat.shape[1]].reshape(values.shape)


def _running(values: np.ndarray, memory: float) -> np.ndarray:
    taps = np.array([[1 - memory, 0], [1, -memory]], np.float32)
    return scipy.signal.lfilter(*taps, values, axis=1) if memory else values


def _log_fit(values: np.ndarray, logs: np.ndarray | None) -> np.ndarray:
    """Each channel's Gaussian log likelihood per step as a random walk, in its values or logs."""
    jumps = np.diff(values if logs is None else logs, axis=0)
    return -np.log(jumps.std(axis=0) + 1e-300) - (0 if logs is None else logs.mean(axis=0))
