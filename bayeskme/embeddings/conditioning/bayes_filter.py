"""The kernel Bayes filter: track a hidden state with no model, from one recorded sequence."""

from functools import cache, lru_cache
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.arguments import (
    is_column,
    optional_kernel,
    optional_penalty,
    require_given,
)
from bayeskme.embeddings.conditioning.density_ratio import fit_ratio, read_distribution
from bayeskme.embeddings.conditioning.extrapolation import Conditioned, warn
from bayeskme.embeddings.conditioning.filter_step import (
    RATIO_SMOOTHING,
    Recursion,
    forecaster,
    run,
    run_in_numpy,
)
from bayeskme.embeddings.conditioning.problem import regression_problem
from bayeskme.interop.plots import axes, plain
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics import checks
from bayeskme.numerics.folds import consecutive_folds
from bayeskme.numerics.gram import MAX_ENTRIES, Gram
from bayeskme.numerics.inputs import Schema, read, same_length, same_rows
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.precision import Array, broadcasting, is_traced, namespace
from bayeskme.regression.features import Nystrom
from bayeskme.regression.landmarks import traceable_nystrom
from bayeskme.regression.select import Lattice, select
from bayeskme.regression.tuning import kernel_with

_SETTINGS = "kernel_state", "kernel_observation", "transition_regularization", "regularization"
_MAX_RANK, _TOLERANCE = 192, 1e-5  # of each kernel's features; a step is quadratic in the rank
_FEWEST_NEARBY = 0.01  # training observations near a new one, below which it is not used
_TUNING_ROWS = 1000  # the last steps; they bound the cost of the search
_FOLDS = 8  # stretches; each is filtered by a transition learnt from the others
_STRETCH = 64  # steps of each fold that are filtered
_FAINT = 0.02  # a variance, relative to the regularisation, that tuning can ignore
# Multiples of the states' and the observations' median lengthscales, then both penalties nλ. A
# transition needs detail, while a wide kernel makes the correction nearly a Kalman update.
_START, _FACTORS = (0.3, 2, 0.3, 0.5), (1.6, 2, 4, 3)


class Filtered(Conditioned):
    """The state's embedding at each step, given the observations up to it.

    `extrapolated` marks the steps whose observation is far from all the training ones. Those
    are not used: the state there is only a forecast.
    """

    scalar: bool = eqx.field(static=True)

    @property
    def mean(self) -> Array:
        """The filtered mean at each step."""
        if self.schema.categorical.any():
            raise TypeError("`states` holds categories, which have no mean. Use `expect`.")
        return self.weights @ (self.points[:, 0] if self.scalar else self.points)

    def plot(self, ax: Any = None) -> Any:
        """Draw each column's mean, or each category's probability; shade the unreliable steps."""
        ax = axes(ax)
        columns = zip(self.points.T, self.schema.labels, self.schema.levels, strict=True)
        for column, label, levels in columns:
            if levels is None:
                ax.plot(self.weights @ column, label=plain(label))
            for code, level in enumerate(levels or ()):
                ax.plot(self.weights @ (column == code), label=plain(f"P({label} = {level})"))
        for step in np.flatnonzero(self.extrapolated):
            ax.axvspan(step - 0.5, step + 0.5, color="C3", alpha=0.2, linewidth=0)
        ax.set(xlabel="step", ylabel="filtered state")
        ax.legend()
        return ax


class BayesFilter(Summarized, eqx.Module):
    """A learnt filter. Call it on a new sequence of observations. See `bayes_filter`."""

    states: Array
    observations: Array
    kernel_state: Kernel
    transition_regularization: float
    features: Nystrom
    recursion: Recursion
    reach: Kernel  # judges which observations are far from the training ones
    schema_state: Schema = eqx.field(static=True)
    schema_observation: Schema = eqx.field(static=True)
    scalar: bool = eqx.field(static=True)

    __hash__ = object.__hash__  # so that `jax.jit(tracker)` works

    @property
    def kernel_observation(self) -> Kernel:
        """The kernel on observations, given or tuned."""
        return self.features.kernel

    @property
    def regularization(self) -> float:
        """λ for conditioning on an observation, given or tuned."""
        return self.recursion.regularization

    @broadcasting()
    def __call__(self, observations: Any, *, initial: Any = None) -> Filtered:
        """Filter a sequence. `initial` is the first state's prior; None is the training states."""
        z, n = read(observations, "observations", self.schema_observation)[0], len(self.states)
        if len(z) * n > MAX_ENTRIES // 2:
            raise ValueError(
                f"`observations` has {len(z):,} steps, but weights on {n:,} rows are limited to "
                f"{MAX_ENTRIES // 2 // n:,} steps. Filter it in parts."
            )
        far = Gram(self.reach, z, self.observations) @ np.ones(n) < _FEWEST_NEARBY
        if not is_traced(far) and far.any():
            warn(
                f"{far.sum()} of {len(z)} observations lie far outside the training data and were "
                "not used; `extrapolated` marks them."
            )
        prior, covered = self._start(initial)
        weights = run(self.recursion, prior, self.features(z), ~far)
        flags = far | namespace(covered).logical_not(covered)
        return Filtered(
            self.kernel_state, self.states, weights, self.schema_state, flags, self.scalar
        )

    def _start(self, initial: Any) -> tuple[Array, Array]:
        if initial is None:
            return np.full(len(self.states), 1 / len(self.states)), True
        target = read_distribution(initial, "initial", self.states, self.schema_state)
        regularization = RATIO_SMOOTHING * self.transition_regularization  # as in every later step
        ratio = fit_ratio(self.states, target, self.kernel_state, regularization)
        if not is_traced(ratio) and not ratio.reliable:
            warn(f"The training states do not cover `initial`: {ratio.overlap}.")
        return ratio.weights, ratio.reliable

    def _summary(self) -> Summary:
        return Summary(
            f"Kernel Bayes filter for {self.schema_state.width} state column(s) given "
            f"{self.schema_observation.width} observed, from {len(self.states):,} steps",
            {name: getattr(self, name) for name in _SETTINGS},
        )


@broadcasting()
def bayes_filter(
    states: Any,
    observations: Any,
    *,
    kernel_state: Kernel | None = None,
    kernel_observation: Kernel | None = None,
    transition_regularization: float | None = None,
    regularization: float | None = None,
) -> BayesFilter:
    """Learn to track a state from one sequence in which it was recorded.

    Whatever is left at None is chosen by filtering held-out stretches of the sequence. With all
    four settings given, it works under `jit`, `grad` and `vmap`.

    Args:
        states: The state at each step, in time order.
        observations: What was observed at each step.
        kernel_state: The kernel on states, and of the embeddings that come out.
        kernel_observation: The kernel on observations.
        transition_regularization: λ in K + nλI for the forecast of the next state.
        regularization: The same for conditioning on an observation.

    Returns:
        A `BayesFilter`. Call it on new observations, and read `.mean` of the result.
    """
    same_rows(states=states, observations=observations)
    (x, schema_x), (y, schema_y) = read(states, "states"), read(observations, "observations")
    same_length("observations", len(y), len(x))
    checks.enough_rows(len(x), "states", 3 * _FOLDS, "learning a filter")
    given: tuple = (
        optional_kernel(kernel_state, "kernel_state", schema_x),
        optional_kernel(kernel_observation, "kernel_observation", schema_y),
        optional_penalty(transition_regularization, "transition_regularization"),
        optional_penalty(regularization, "regularization"),
    )
    if any(setting is None for setting in given):
        require_given((x, y), **dict(zip(_SETTINGS, given, strict=True)))
        given = _select(x, schema_x, y, schema_y, given)
    kernel_x, kernel_y, transition, correction = given
    own = traceable_nystrom(kernel_x, x, _MAX_RANK, _TOLERANCE)(x)
    seen = traceable_nystrom(kernel_y, y, _MAX_RANK, _TOLERANCE)
    forecast = forecaster(own, np.arange(len(x) - 1), transition)
    recursion = Recursion(own, forecast, seen(y), correction)
    reach = kernel_with(starting_lengthscale(y, schema_y) / 2, schema_y)
    scalar = is_column(states, schema_x)
    return BayesFilter(
        x, y, kernel_x, transition, seen, recursion, reach, schema_x, schema_y, scalar
    )


def _factor(kernel: Kernel, rows: np.ndarray) -> np.ndarray:
    """The rows' own features. Tuning never traces, so it takes the faster factorisation."""
    return pivoted_cholesky(Gram(kernel, rows), tolerance=_TOLERANCE, max_rank=_MAX_RANK).factor


def _select(
    x: np.ndarray, schema_x: Schema, y: np.ndarray, schema_y: Schema, given: tuple
) -> tuple:
    """The two kernels and two regularisations with the least error on held-out stretches."""
    rows, widths = len(x), (starting_lengthscale(x, schema_x), starting_lengthscale(y, schema_y))
    x, y = x[-_TUNING_ROWS:], y[-_TUNING_ROWS:]
    problem, n = regression_problem(y, schema_y, x, schema_x), len(x)
    kept = consecutive_folds(n, _FOLDS) != np.arange(_FOLDS)[:, None]
    steps = kept.argmin(axis=1) + np.arange(min(_STRETCH, n // _FOLDS))[:, None]

    def kernel(side: int, scale: float) -> Kernel:
        return given[side] or kernel_with(scale * widths[side], (schema_x, schema_y)[side])

    @cache
    def states(scale: float) -> np.ndarray:
        return _factor(kernel(0, scale), x)

    @lru_cache(maxsize=3)
    def forecasts(scale: float, regularization: float) -> np.ndarray:
        """One for each stretch, learnt without it."""
        own = states(scale)
        found = np.zeros((_FOLDS, *own.shape))
        for forecast, used in zip(found, kept, strict=True):
            starts = np.flatnonzero(np.diff(np.flatnonzero(used)) == 1)
            forecast[used] = forecaster(own[used], starts, regularization)
        return found

    @cache
    def observed(scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The features along their principal axes, and the variance along each."""
        centred = (own := _factor(kernel(1, scale), y)) - own.mean(axis=0)
        variances, axes = np.linalg.eigh(centred.T @ centred / n)
        return centred @ axes, variances

    def regularizations(settings: np.ndarray, size: int) -> list[float]:
        return [given[j] or float(settings[j]) / size for j in (2, 3)]

    def loss(settings: np.ndarray) -> float:
        (scale_x, scale_y), (transition, correction) = settings[:2], regularizations(settings, n)
        seen, variances = observed(scale_y)
        seen = seen[:, variances > _FAINT * correction]
        recursion = Recursion(states(scale_x), forecasts(scale_x, transition), seen, correction)
        weights = run_in_numpy(recursion, kept / kept.sum(axis=1)[:, None], seen[steps])
        errors = (weights @ problem.targets - problem.targets[steps]) ** 2
        return problem.importance @ np.log(errors.sum(axis=(0, 1)) + 1e-30)

    factors = [1 if fixed else factor for factor, fixed in zip(_FACTORS, given, strict=True)]
    best = select(loss, Lattice(_START, factors, gain=0.01, reach=5))
    return kernel(0, best[0]), kernel(1, best[1]), *regularizations(best, rows)
