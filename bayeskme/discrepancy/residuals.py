"""What is left of two variables' kernel features once a third has explained what it can."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayeskme.discrepancy.design import MAX_PIECES
from bayeskme.discrepancy.features import KernelFeatures
from bayeskme.discrepancy.hsic import Variable
from bayeskme.numerics.partition import cell_members, centre_within
from bayeskme.numerics.randomness import generator
from bayeskme.numerics.robust import squash, standardize
from bayeskme.regression.smoother import Smoother, fit_smoother
from bayeskme.regression.tuning import Problem, tuned_smoother

Step = Callable[[np.ndarray], np.ndarray]  # a linear map from targets to residuals

_SCALES = {1.0: 12, 0.4: 20}  # fewer and wider than a plain test's, since each must be regressed
_UNDERSMOOTHING = 8.0  # divides the penalty that predicts best
_MAX_PENALTY = 0.3  # of the kernel's height; where z explains little, tuning would fit nothing
_FEW_VALUES = 20  # shifting so coarse a grid would make its features vary faster with z
_PROBES = 48  # sign-flipped copies of each side's residuals, for `variance_inflation`


class Residuals(NamedTuple):
    """Residual features, and the regressions that they have been through."""

    features: KernelFeatures
    steps: list[Step]


def squashed(variable: Variable) -> np.ndarray:
    """The rows with far values drawn in, smoothly and invertibly, so that none rules a fit."""
    values: np.ndarray = squash(standardize(variable.rows).values)
    return np.where(variable.schema.categorical, variable.rows, values)


def residualize(
    x: Variable, y: Variable, z: Variable, strata: np.ndarray | None
) -> tuple[Residuals, Residuals]:
    """Each side's features less their conditional embedding, or their mean within `strata`.

    With both sides residualised, the bias of their covariance is a product of two errors.
    """

    def regression(targets: np.ndarray, pooled: bool = False) -> Step:
        if strata is not None:
            return partial(centre_within, cells=strata)
        return partial(_studentized, _undersmoothed(z, targets, pooled))

    sides = [_centred_features(variable, regression) for variable in (x, y)]
    # Only what both sides share can bias the test, so one smoother is tuned on both.
    shared = regression(np.hstack([_unit_variance(side.features.values) for side in sides]), True)
    first, second = (
        Residuals(f._replace(values=shared(f.values).astype(np.float32)), [*steps, shared])
        for f, steps in sides
    )
    return first, second


def variance_inflation(first: Residuals, second: Residuals, units: np.ndarray) -> float:
    """How far sign flips understate the variance of the residuals' covariance.

    A regression makes its residuals depend on each other, which flips ignore. The factor is
    measured on copies of the residuals, made independent by flips and then regressed again.
    """
    size, rng = int(units.max()) + 1, generator(0)
    probes = []
    for features, steps in (first, second):
        magnitudes = np.linalg.norm(features.values, axis=0).astype(float)
        leading = features.values[:, np.argsort(-magnitudes)[:2]]
        probe = rng.choice([-1.0, 1.0], (size, _PROBES))[units]
        probe *= leading[:, np.arange(_PROBES) % leading.shape[1]]
        for step in steps:
            probe = step(probe)
        probes.append(probe)
    left, right = probes
    if size == len(units):
        flipped = (left**2).sum(axis=1) @ (right**2).sum(axis=1)
    else:
        cells = cell_members(units % MAX_PIECES)
        flipped = sum(((left[at].T @ right[at]) ** 2).sum() for at in cells)
    return max(((left.T @ right) ** 2).sum() / flipped, 1.0) if flipped else 1.0


def _centred_features(variable: Variable, regression: Callable[[np.ndarray], Step]) -> Residuals:
    """KernelFeatures of the variable less its conditional mean, a shift that keeps the hypothesis.

    KernelFeatures of a variable that follows z closely would vary too fast in z to be regressed.
    """
    if variable.given is not None:
        return Residuals(KernelFeatures.of(variable), [])
    rows, steps = squashed(variable), []
    shifted = ~variable.schema.categorical & [len(np.unique(c)) > _FEW_VALUES for c in rows.T]
    if shifted.any():
        steps.append(regression(rows[:, shifted]))
        rows[:, shifted] = steps[0](rows[:, shifted])
    return Residuals(KernelFeatures.of(variable._replace(rows=rows), _SCALES), steps)


def _undersmoothed(z: Variable, targets: np.ndarray, pooled: bool) -> Smoother:
    """A closer fit than predicts best: noise in a fit averages out in the test, bias adds up."""
    tuned = tuned_smoother(Problem.of(z.rows, z.schema, targets, pooled=pooled), None, None)
    penalty = min(tuned.penalty / _UNDERSMOOTHING, _MAX_PENALTY)
    return fit_smoother(tuned.kernel, z.rows, penalty / len(z.rows), slack=0.3)


def _studentized(smoother: Smoother, targets: np.ndarray) -> np.ndarray:
    """Leave-one-out residuals, scaled down where few neighbours make them uncertain."""
    weights = np.sqrt(np.maximum(1 - smoother.leverage, 0))
    return smoother.residuals(targets.astype(float)) * weights[:, None]


def _unit_variance(values: np.ndarray) -> np.ndarray:
    return values.astype(float) / np.sqrt(float(values.var(axis=0).sum()) + 1e-30)
