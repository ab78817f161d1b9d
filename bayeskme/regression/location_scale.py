"""The distribution of Y given x as a mean, a scale and the shape of what is left.

    Y = mean(x) + exp(log_variance(x) / 2) · z

The scale and the shape are fitted to leave-one-out residuals, so they include the mean's own error.
Any regression can supply the two curves.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, is_traced, namespace
from bayeskme.regression.smoother import Smoother

_LOG_FLOOR = 1e-3  # of the median square: a residual near 0 has a wild logarithm
_SCORING_STEPS = 2
_LARGEST_PULL = 10.0  # squared standard deviations; one outlier must not raise a whole region
_OUTLIER = 100.0  # the same, for the overall level from which those steps start
_TRIMMED = 0.005  # of the held-out variances at each end, which are mostly extrapolations


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Fit:
    """A regression of several targets: intercept + basis(x, slopes), with a column for each."""

    basis: Callable[[Array, Array], Array]
    intercept: Array
    slopes: Array
    held_out: Array  # each row's prediction from the other rows
    flat: bool = field(default=False, metadata={"static": True})  # whether no slope was needed

    def __call__(self, x: Array) -> Array:
        return self.intercept[None] + self.basis(x, self.slopes)

    def __add__(self, other: "Fit") -> "Fit":
        """The sum of two fits on one basis."""
        parts = (getattr(self, n) + getattr(other, n) for n in ("intercept", "slopes", "held_out"))
        return Fit(self.basis, *parts, flat=self.flat and other.flat)  # type: ignore[misc]


def side_by_side(*fits: Fit) -> Fit:
    """Fits on one basis as one, which evaluates that basis once."""
    parts = zip(*((fit.intercept, fit.slopes, fit.held_out) for fit in fits), strict=True)
    intercept, slopes, held_out = map(np.hstack, parts)
    return Fit(fits[0].basis, intercept, slopes, held_out)


Regression = Callable[[Array], Fit]  # from `(n, k)` targets, at fixed settings


class _KernelBasis(eqx.Module):
    kernel: Any
    points: Array

    def __call__(self, x: Array, slopes: Array) -> Array:
        return Gram(self.kernel, x, self.points) @ slopes


def smoother_fit(smoother: Smoother, targets: Array) -> Fit:
    """A smoother as a `Regression`."""
    centre, basis = smoother.shares @ targets, _KernelBasis(smoother.kernel, smoother.basis)
    slopes = smoother.coefficients(targets - centre[None])
    return Fit(basis, centre, slopes, targets - smoother.approximation.residuals(targets))


def smoother_regression(smoother: Smoother) -> Regression:
    """`smoother_fit` for repeated use. A trace caches no factor, so it gets the linear maps."""
    if not is_traced(smoother):
        return partial(smoother_fit, smoother)
    unit = smoother_fit(smoother, np.eye(len(smoother.x)))
    return lambda t: Fit(unit.basis, unit.intercept @ t, unit.slopes @ t, unit.held_out @ t)


class LocationScale(NamedTuple):
    """Y given x. With no `shape` from `shapes`, z follows the `residuals` themselves."""

    mean: Fit
    log_variance: Fit  # a column for each of Y's, or one for all
    residuals: Array  # held out and standardised
    shape: Any = None

    @staticmethod
    def fit(
        y: Array,
        mean: Fit,
        fit_scale: Callable[[Array], Fit],
        refit_mean: Callable[[Array], Fit] | None = None,
    ) -> "LocationScale":
        """Around a first fit of the mean.

        Args:
            y: The `(n, k)` outputs.
            mean: Their regression with equal noise.
            fit_scale: From squared residuals to their log variance, as `fit_log_variance` does.
            refit_mean: The regression of y under a precision for each entry. Where the noise
                varies, the quiet rows then count for more.
        """
        xp, scale = namespace(y, mean), fit_scale((y - mean.held_out) ** 2)
        if refit_mean is not None and not scale.flat:
            return LocationScale.fit(y, refit_mean(xp.exp(-scale.held_out)), fit_scale)
        return LocationScale(mean, scale, (y - mean.held_out) * xp.exp(-scale.held_out / 2))

    def at(self, x: Array) -> tuple[Array, Array]:
        """The means and scales at the rows of x. Scales stay within those that were seen."""
        xp, seen = namespace(self.mean, x), self.log_variance.held_out
        logs = xp.clip(self.log_variance(x), seen.min(axis=0)[None], seen.max(axis=0)[None])
        return self.mean(x), xp.exp(logs / 2)

    def log_density(self, y: Array, x: Array) -> Array:
        """log p(y[i] | x[j]) for every pair, under the `shape`."""
        means, scales = self.at(x)
        xp, z = namespace(y, means), (y[:, None] - means[None]) / scales[None]
        volumes = xp.log(scales).mean(axis=1) * y.shape[1]
        return self.shape.log_prob(z.reshape(-1, y.shape[1])).reshape(len(y), -1) - volumes[None]

    def place(self, z: Array, x: Array) -> Array:
        """Y for standardised values of shape `(..., len(x) or 1, k)`: draws, quantiles or atoms."""
        means, scales = (a.reshape((1,) * (z.ndim - 2) + a.shape) for a in self.at(x))
        return means + scales * z

    def atoms(self, x: Array) -> Array:
        """The points of the conditional embedding at each x; shape `(n, len(x), k)`."""
        return self.place(self.residuals[:, None], x)

    def sample(self, x: Array, num_draws: int, rng: np.random.Generator) -> np.ndarray:
        """Draws, with shape `(num_draws, len(x), k)`."""
        size = num_draws * len(x)
        z = rng.choice(self.residuals, size) if self.shape is None else self.shape.sample(size, rng)
        return self.place(z.reshape(num_draws, len(x), -1), x)


def log_squares(squares: Array) -> Array:
    """The first targets of `fit_log_variance`, on which to tune its regression."""
    xp = namespace(squares)
    floor = _LOG_FLOOR * xp.median(squares, axis=0, keepdims=True)
    return xp.log(squares + floor + xp.finfo(squares.dtype).tiny)


def fit_log_variance(regress: Regression, squares: Array) -> Fit:
    """The log variance of residuals with these squares.

    Regressing log squares is robust but wasteful, so it only starts a Gaussian's Fisher scoring
    (Harvey, 1976). The level is set so that held-out residuals have variance 1.
    """
    xp, fit = namespace(squares), regress(log_squares(squares))
    for _ in range(0 if fit.flat else _SCORING_STEPS):
        level = _trimmed(fit.held_out)
        ratios = squares * xp.exp(-level)
        shift = xp.log(xp.minimum(ratios, _OUTLIER).mean(axis=0, keepdims=True))
        fit = regress(level + shift + xp.minimum(ratios * xp.exp(-shift), _LARGEST_PULL) - 1)
    # Where no slope was found, each row's own residual must not move its scale.
    varies = (fit.slopes != 0).any(axis=0, keepdims=True)
    level = xp.where(varies, _trimmed(fit.held_out), fit.intercept[None])
    shift = xp.log((squares * xp.exp(-level)).mean(axis=0))
    return replace(fit, intercept=fit.intercept + shift, held_out=level + shift[None])


def _trimmed(levels: Array) -> Array:
    xp = namespace(levels)
    return xp.clip(
        levels, *xp.quantile(levels, np.array([_TRIMMED, 1 - _TRIMMED]), axis=0, keepdims=True)
    )
