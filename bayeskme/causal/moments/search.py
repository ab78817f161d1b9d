"""Minimising the V-statistic, which on kernel features is a small least-squares problem."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bayeskme.causal.moments.conditioning import moments
from bayeskme.causal.moments.linearization import Linearization, column_scales
from bayeskme.causal.moments.model import Model
from bayeskme.numerics.randomness import generator

_STEPS = 300
_DAMPINGS = 200
_MISFIT = 4.0  # times the size of the moments that noise alone would leave


def minimize(model: Model, features: np.ndarray) -> tuple[np.ndarray, Linearization]:
    """Descend from the user's start, and from others while the moments stay far from 0."""
    reduce = partial(moments, features)
    with np.errstate(all="ignore"):  # trial steps may overflow; they are then rejected
        best = _reweighted(model, reduce, model.start)
        local, others = Linearization.at(model, best, features), _other_starts(model)
        while not _settled(local) and (start := next(others, None)) is not None:
            found = _reweighted(model, reduce, start)
            if _improves(model, features, found, best):
                best, local = found, Linearization.at(model, found, features)
    return best, local


def _other_starts(model: Model) -> Iterator[np.ndarray]:
    """Plain least squares is biased but has fewer traps; shrinking leaves saturated regions."""
    start = model.start
    yield _reweighted(model, lambda values: values.reshape(-1, *values.shape[2:]), start)
    jitter = generator(0).uniform(0.05, 0.5, len(start))
    for other in (start / 10, start / 1000, 0 * start, np.where(start < 0, -jitter, jitter)):
        if (other != start).any() and np.isfinite(model.residuals(other)).all():
            yield other


def _settled(local: Linearization) -> bool:
    shares = np.einsum("nr,nr->n", local.features, local.features) @ local.residuals**2
    absorbed = np.einsum("nqk,nq->nk", local.influence, local.residuals) * local.gains
    noise = max(shares.sum() - (absorbed**2).sum(), 1e-12 * shares.sum())
    misfit = (moments(local.features, local.residuals) ** 2).sum()
    return not local.free.any() and (local.exact or misfit <= _MISFIT * noise)


def _improves(model: Model, features: np.ndarray, found: np.ndarray, best: np.ndarray) -> bool:
    """A tie goes to the earlier start, which is nearer to what the user had in mind."""
    pair = model.residuals(found), model.residuals(best)
    scales = np.minimum(*map(column_scales, pair))
    new, old = (np.linalg.norm(moments(features, values / scales)) for values in pair)
    return bool(new < (1 - 1e-6) * old - 1e-9 * np.linalg.norm(features))


def _reweighted(model: Model, reduce: Callable, flat: np.ndarray) -> np.ndarray:
    """Measure each residual in its own fitted scale, so that no equation's units dominate."""
    scales = column_scales(model.residuals(flat))
    for _ in range(10):
        flat = _descend(model, reduce, scales, flat)
        previous, scales = scales, column_scales(model.residuals(flat))
        if np.ptp(np.log(scales / previous)) < 1e-4:
            break
    return flat


def _descend(model: Model, reduce: Callable, scales: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Levenberg-Marquardt, with each parameter measured by its effect on the residuals."""
    value, damping = reduce(model.residuals(flat) / scales), 0.0
    for _ in range(_STEPS):
        jacobian = model.jacobian(flat) / scales[:, None]
        sizes = column_scales(jacobian.reshape(-1, len(flat)))
        axes, gains, turn = np.linalg.svd(reduce(jacobian / sizes), full_matrices=False)
        kept, size = gains > 1e-12 * gains[0], column_scales(value)
        gains, turn, pull = gains[kept], turn[kept], axes[:, kept].T @ value
        if np.linalg.norm(pull / size) <= 1e-7 * np.linalg.norm(value / size):
            break
        for _ in range(_DAMPINGS):
            trial = flat - turn.T @ (gains * pull / (gains**2 + damping)) / sizes
            new = reduce(model.residuals(trial) / scales)
            if column_scales(new) < size and np.isfinite(new).all():
                break
            if np.array_equal(new, value):
                return flat
            damping = max(4 * damping, gains[-1] ** 2)
        else:
            break
        flat, value, damping = trial, new, damping / 20
    return flat
