"""The kernel Bayes filter: track a hidden state with no model, from one recorded sequence."""

import warnings
from functools import cache, lru_cache
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.arguments import (
    is_column,
    optional_kernel,
    optional_penalty,
    require_concrete,
)
from bayeskme.embeddings.conditioning.conditional import regression_problem
from bayeskme.embeddings.conditioning.density_ratio import fit_ratio, read_distribution
from bayeskme.embeddings.conditioning.extrapolation import Conditioned, ExtrapolationWarning
from bayeskme.embeddings.conditioning.filter_step import (
    Features,
    Recursion,
    forecaster,
    run,
    run_in_numpy,
)
from bayeskme.interop.plots import axes, plain
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import starting_lengthscale
from bayeskme.numerics import checks
from bayeskme.numerics.gram import MAX_ENTRIES, Gram
from bayeskme.numerics.inputs import Schema, read, same_length
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.regression.select import coordinate_search
from bayeskme.regression.tuning import kernel_with

_TUNING_ROWS = 1000
_FOLDS = 8
_STRETCH = 64  # steps of each fold that are filtered
_FAINT = 0.02  # a variance, relative to the regularisation, that tuning can ignore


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


class BayesFilter(eqx.Module):
    """A learnt filter. Call it on a new sequence of observations. See `bayes_filter`."""

    states: np.ndarray
    observations: np.ndarray
    kernel_state: Kernel
    transition_regularization: float
    features: Features
    recursion: Recursion
    reach: Kernel  # judges which observations are far from the training ones
    schema_state: Schema = eqx.field(static=True)
    schema_observation: Schema = eqx.field(static=True)
    scalar: bool = eqx.field(static=True)

    @property
    def kernel_observation(self) -> Kernel:
        """The kernel on observations, given or tuned."""
        return self.features.kernel

    @property
    def regularization(self) -> float:
        """λ for conditioning on an observation, given or tuned."""
        return self.recursion.regularization

    def __call__(self, observations: Any, *, initial: Any = None) -> Filtered:
        """Filter a sequence. `initial` is the first state's prior; None is the training states."""
        z, n = read(observations, "observations", self.schema_observation)[0], len(self.states)
        if len(z) * n > MAX_ENTRIES // 2:
            raise ValueError(
                f"`observations` has {len(z):,} steps, but weights on {n:,} rows are limited to "
                f"{MAX_ENTRIES // 2 // n:,} steps. Filter it in parts."
            )
        far = Gram(self.reach, z, self.observations) @ np.ones(n) < 0.01
        if not is_traced(far) and far.any():
            message = (
                f"{far.sum()} of {len(z)} observations lie far outside the training data and were "
                "not used; `extrapolated` marks them."
            )
            warnings.warn(message, ExtrapolationWarning, stacklevel=2)
        prior, covered = self._start(initial)
        weights = run(self.recursion, prior, self.features.at(z), ~far)
        flags = far | (not covered)
        return Filtered(
            self.kernel_state, self.states, weights, self.schema_state, flags, self.scalar
        )

    def _start(self, initial: Any) -> tuple[np.ndarray, bool]:
        if initial is None:
            return np.full(len(self.states), 1 / len(self.states)), True
        target = read_distribution(initial, "initial", self.states, self.schema_state)
        ratio = fit_ratio(self.states, self.schema_state, target)
        if not ratio.reliable:
            message = f"The training states do not cover `initial`: {ratio.overlap}."
            warnings.warn(message, ExtrapolationWarning, stacklevel=3)
        return ratio.weights, ratio.reliable

    def __repr__(self) -> str:
        return (
            f"Kernel Bayes filter for {self.schema_state.width} state column(s) given "
            f"{self.schema_observation.width} observed, from {len(self.states):,} steps\n"
            f"  kernel_state               {self.kernel_state}\n"
            f"  kernel_observation         {self.kernel_observation}\n"
            f"  transition_regularization  {self.transition_regularization:.3g}\n"
            f"  regularization             {self.regularization:.3g}"
        )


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

    Whatever is left at None is chosen by filtering held-out stretches of the sequence.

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
    (x, schema_x), (y, schema_y) = read(states, "states"), read(observations, "observations")
    require_concrete(x, y, kernel_state, kernel_observation)
    same_length("observations", len(y), len(x))
    checks.enough_rows(len(x), "states", 3 * _FOLDS, "learning a filter")
    given = (
        optional_kernel(kernel_state, "kernel_state", schema_x),
        optional_kernel(kernel_observation, "kernel_observation", schema_y),
        optional_penalty(transition_regularization, "transition_regularization"),
        optional_penalty(regularization, "regularization"),
    )
    kernel_x, kernel_y, transition, correction = _tune(x, schema_x, y, schema_y, given)
    own, seen = Features.of(kernel_x, x).rows, Features.of(kernel_y, y)
    forecast = forecaster(own, np.arange(len(x) - 1), transition)
    recursion = Recursion(own, forecast, seen.rows, correction)
    reach = kernel_with(starting_lengthscale(y, schema_y) / 2, schema_y)
    scalar = is_column(states, schema_x)
    return BayesFilter(
        x, y, kernel_x, transition, seen, recursion, reach, schema_x, schema_y, scalar
    )


def _tune(x: np.ndarray, schema_x: Schema, y: np.ndarray, schema_y: Schema, given: tuple) -> tuple:
    """The two kernels and two regularisations with the least error on held-out stretches."""
    rows, widths = len(x), (starting_lengthscale(x, schema_x), starting_lengthscale(y, schema_y))
    x, y = x[-_TUNING_ROWS:], y[-_TUNING_ROWS:]
    problem, n = regression_problem(y, schema_y, x, schema_x), len(x)
    stretches = np.arange(n - n % _FOLDS).reshape(_FOLDS, -1)
    kept = np.arange(n) // stretches.shape[1] != np.arange(_FOLDS)[:, None]
    steps = stretches[:, :_STRETCH].T

    def kernel(side: int, scale: float) -> Kernel:
        return given[side] or kernel_with(scale * widths[side], (schema_x, schema_y)[side])

    @cache
    def states(scale: float) -> np.ndarray:
        return Features.of(kernel(0, scale), x).rows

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
        centred = (own := Features.of(kernel(1, scale), y).rows) - own.mean(axis=0)
        variances, axes = np.linalg.eigh(centred.T @ centred / n)
        return centred @ axes, variances

    def settings(factors: np.ndarray, size: int) -> tuple[float, float, float, float]:
        transition, correction = (
            given[2] or 0.3 * factors[2] / size,
            given[3] or 0.5 * factors[3] / size,
        )
        return 0.3 * factors[0], 2 * factors[1], transition, correction

    def loss(factors: np.ndarray) -> float:
        scale_x, scale_y, transition, correction = settings(factors, n)
        seen, variances = observed(scale_y)
        seen = seen[:, variances > _FAINT * correction]
        recursion = Recursion(states(scale_x), forecasts(scale_x, transition), seen, correction)
        weights = run_in_numpy(recursion, kept / kept.sum(axis=1)[:, None], seen[steps])
        errors = (weights @ problem.targets - problem.targets[steps]) ** 2
        return problem.importance @ np.log(errors.sum(axis=(0, 1)) + 1e-30)

    moves = [m if fixed is None else 1 for m, fixed in zip((1.6, 2, 4, 3), given, strict=True)]
    scale_x, scale_y, *penalties = settings(coordinate_search(loss, moves, 0.01, 5), rows)
    return kernel(0, scale_x), kernel(1, scale_y), *penalties
