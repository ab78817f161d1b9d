"""Minimising the V-statistic, which on kernel features is a small least-squares problem."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import scipy

from bayeskme.causal.moments.conditioning import moments
from bayeskme.causal.moments.linearization import Linearization, column_scales
from bayeskme.causal.moments.model import ResidualModel
from bayeskme.numerics.randomness import generator

_MAX_EVALUATIONS = 600  # in one descent
_MAX_REWEIGHTINGS = 10
_MISFIT = 4.0  # times the V-statistic that noise alone would leave; past it, other starts are tried


def minimize(model: ResidualModel, features: np.ndarray) -> tuple[np.ndarray, Linearization]:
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


def _other_starts(model: ResidualModel) -> Iterator[np.ndarray]:
    """Plain least squares is biased but has fewer traps; shrinking leaves saturated regions."""
    start = model.start
    yield _reweighted(model, lambda values: values.reshape(-1, *values.shape[2:]), start)
    jitter = generator(0).uniform(0.05, 0.5, len(start))
    for other in (start / 10, start / 1000, 0 * start, np.where(start < 0, -jitter, jitter)):
        if (other != start).any() and np.isfinite(model.residuals(other)).all():
            yield other


def _settled(local: Linearization) -> bool:
    """Whether every parameter is determined, and noise explains the moments that remain."""
    absorbed = np.einsum("nqk,nq->nk", local.influence, local.residuals) * local.gains
    noise = max(local.diagonal_sum - (absorbed**2).sum(), 1e-12 * local.diagonal_sum)
    return not local.free.any() and (local.exact or local.misfit <= _MISFIT * noise)


def _improves(
    model: ResidualModel, features: np.ndarray, found: np.ndarray, best: np.ndarray
) -> bool:
    """A tie goes to the earlier start, which is nearer to what the user had in mind."""
    pair = model.residuals(found), model.residuals(best)
    scales = np.minimum(*map(column_scales, pair))
    new, old = (np.linalg.norm(moments(features, values / scales)) for values in pair)
    return bool(new < (1 - 1e-6) * old - 1e-9 * np.linalg.norm(features))


def _reweighted(model: ResidualModel, reduce: Callable, flat: np.ndarray) -> np.ndarray:
    """Measure each residual in its own fitted scale, so that no equation's units dominate."""
    scales = column_scales(model.residuals(flat))
    for _ in range(_MAX_REWEIGHTINGS):
        flat = _descend(model, reduce, scales, flat)
        previous, scales = scales, column_scales(model.residuals(flat))
        # A descent from very far away ends with the rounding error of its start, so it is repeated.
        if np.ptp(np.log(scales / previous)) < 1e-4 and (scales > 1e-4 * previous).all():
            break
    return flat


def _descend(
    model: ResidualModel, reduce: Callable, scales: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Minimise ‖reduce(residuals / scales)‖ by MINPACK's Levenberg-Marquardt.

    It works on the offset from `start`, so that its trust region is free of the parameters' origin.
    """

    @lru_cache(1)  # SciPy asks for the start more than once
    def values(*offset: float) -> np.ndarray:
        found = reduce(model.residuals(start + offset) / scales)
        rejected = np.full_like(found, 1e300)
        return np.append(found if np.isfinite(found).all() else rejected, 0 * start)

    @lru_cache(1)
    def jacobian(*offset: float) -> np.ndarray:
        # The extra rows damp steps that no moment sees, and MINPACK needs as many as parameters.
        slopes = reduce(model.jacobian(start + offset) / scales[:, None])
        return np.vstack([slopes, np.diag(1e-10 * column_scales(slopes))])

    functions = {"func": lambda at: values(*at).copy(), "Dfun": lambda at: jacobian(*at)}
    stops = {"ftol": 1e-11, "xtol": 1e-13, "gtol": 1e-13, "maxfev": _MAX_EVALUATIONS}
    return start + scipy.optimize.leastsq(x0=0 * start, full_output=True, **functions, **stops)[0]
