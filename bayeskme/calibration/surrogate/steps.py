"""The step model: one conditional density for every value of every run.

A run of T values is T examples, so a long output is learned from few runs. The network is kept from
round to round, and trains until held-out runs stop improving.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from bayeskme.calibration.surrogate import network
from bayeskme.calibration.surrogate.contexts import Encoder
from bayeskme.calibration.surrogate.training import OBSERVED, Training
from bayeskme.numerics.batching import in_batches
from bayeskme.numerics.precision import in_float64
from bayeskme.numerics.robust import whitening

MAX_VALUES = 20_000  # in a run; the sampler's time grows with them
_KEPT_VALUES = 2_000_000  # of all runs, whose contexts are held at once
_BATCH_RUNS, _BATCH_VALUES, _UPDATES = 32, 16, 125  # updates between looks at the held-out runs
_RATE = 0.005
_EPOCHS = {False: 6, True: 40}  # at most, by whether the fit is final
_STALLS = {False: 2, True: 8}  # epochs that gain under a nat; every second one halves the rate
_BLOCK = 64  # parameters in a compiled call


class StepModel:
    """The network for a layout's largest table."""

    def __init__(self, runs: Training) -> None:
        self.encoder = Encoder(runs.layout.largest, runs.outputs, runs.queries[0])
        context, width = self.encoder(runs.queries[:1]).context.shape[-1], runs.theta.shape[1]
        shape, groups = runs.layout.largest.positions.shape, self.encoder.groups
        self.weights = network.initial_weights(width, context, shape, groups, runs.rng)
        self.centre, self.metric = runs.theta.mean(axis=0), _scaling(runs.theta)

    def train(self, runs: Training, held_theta: np.ndarray) -> "StepLikelihood":
        """Carry on from the last round. The queries after the first were made at `held_theta`."""
        centre, metric = runs.theta.mean(axis=0), _scaling(runs.theta)
        change = (centre - self.centre) @ self.metric, np.linalg.pinv(metric) @ self.metric
        weights = network.with_new_inputs(self.weights, *change)
        self.centre, self.metric = centre, metric
        fit = StepLikelihood(weights, centre, metric, self.encoder, self.encoder(runs.queries))
        inputs, examples = fit.examples(runs)
        held = network.Steps(*(a[1:] for a in fit.queries))
        best = fit.paired(held_theta, held)[0].sum()
        state, stalls = in_float64(network.initial_state, weights), 0
        self._best = state, _RATE * np.linspace(0, 1, _UPDATES)
        for epoch in range(_EPOCHS[runs.final]):
            # Adam's first steps are of full size whatever the gradient, so they are damped.
            ramp = np.ones(_UPDATES) if epoch else np.linspace(0, 1, _UPDATES)
            rates = _RATE / 2 ** (stalls // 2) * ramp
            state = _epoch(state, rates, inputs, examples, runs.rng)
            trial = fit._replace(weights=state[1])
            score = trial.paired(held_theta, held)[0].sum()
            stalls += not score > best + 1
            if score > best:
                best, fit, self._best = score, trial, (state, rates)
            if stalls == _STALLS[runs.final]:
                break
        self.weights = fit.weights
        return fit

    def refitted(self, fit: "StepLikelihood", runs: Training) -> "StepLikelihood":
        """What `train` last gave, after one more epoch on runs that include the held-out ones.

        The model itself stays as it was, so that those runs can be held out from it again.
        """
        return fit._replace(weights=_epoch(*self._best, *fit.examples(runs), runs.rng)[1])


class StepLikelihood(NamedTuple):
    """The sum over a query's values of their log densities."""

    weights: network.Weights
    centre: np.ndarray
    metric: np.ndarray
    encoder: Encoder
    queries: network.Steps

    def __call__(self, theta: np.ndarray, queries: np.ndarray = OBSERVED) -> np.ndarray:
        sets = np.broadcast_to(self.inputs(theta), (len(queries), *theta.shape[1:]))

        def evaluate() -> list[np.ndarray]:
            weights, values = jax.device_put(self.weights), []
            for query, rows in zip(queries, sets, strict=True):
                run = jax.device_put(network.Steps(*(a[query] for a in self.queries)))
                at_run = partial(network.log_likelihoods, weights, run=run)
                values.append(in_batches(at_run, _BLOCK, rows))
            return values

        return np.array(in_float64(evaluate), float)

    def inputs(self, theta: np.ndarray) -> np.ndarray:
        return np.clip((theta - self.centre) @ self.metric, -1e3, 1e3).astype(np.float32)

    def examples(self, runs: Training) -> tuple[np.ndarray, network.Steps]:
        """The inputs and steps of as many of the runs as memory allows."""
        kept = runs.rng.permutation(len(runs.theta))[: _KEPT_VALUES // runs.outputs.shape[1]]
        return self.inputs(runs.theta[kept]), self.encoder(runs.outputs[kept])

    def paired(self, theta: np.ndarray, runs: network.Steps) -> list[np.ndarray]:
        """Each run's log likelihood at its own row of θ, and the gradient."""

        def batch(rows: tuple[np.ndarray, network.Steps]) -> tuple:
            return network.values_and_scores(self.weights, *rows)

        found = in_batches(batch, _BATCH_RUNS, (self.inputs(theta), runs))
        return [array.astype(float) for array in found]

    def scores(self, outputs: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The log likelihoods' gradients at one θ, near which they are sufficient."""
        blocks = np.array_split(outputs, 1 + outputs.size // _KEPT_VALUES)
        return np.vstack(
            [self.paired(np.tile(at, (len(b), 1)), self.encoder(b))[1] for b in blocks]
        )


def _scaling(theta: np.ndarray) -> np.ndarray:
    """The whitening that stays nearest to the parameters' own axes."""
    white, spread = whitening(theta), theta.std(axis=0)
    left, _, right = np.linalg.svd(spread[:, None] * white)
    return white @ right.T @ left.T


def _epoch(
    state: tuple,
    rates: np.ndarray,
    inputs: np.ndarray,
    examples: network.Steps,
    rng: np.random.Generator,
) -> tuple:
    size, batches = np.float32(examples.centre.size), _batches(inputs, examples, rng)
    return in_float64(network.descend, state, size, rates.astype(np.float32), *batches)


def _batches(
    inputs: np.ndarray, examples: network.Steps, rng: np.random.Generator
) -> tuple[np.ndarray, network.Steps]:
    """For each update, a few runs and a few of the steps of each."""
    size, groups, steps = examples.centre.shape
    runs = rng.integers(size, size=(_UPDATES, _BATCH_RUNS))
    chosen = rng.integers(steps, size=(*runs.shape, 1, _BATCH_VALUES // groups))
    at = runs[..., None, None], np.arange(groups)[:, None], chosen
    return inputs[runs], network.Steps(*(a[at] for a in examples))
